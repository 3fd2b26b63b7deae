"""The overlaps of boxes, their offsets from anchors, and the matching of one set with another."""

import math
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import DType, Shape, as_bool, as_float, as_int
from nbtensor.core.array import T
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.core.spec import Spec, expect_shape
from nbtensor.operators.reductions.ordering import widened_for_positions
from nbtensor.operators.vision.detection.host import (
    HostOp,
    as_format,
    boxes_at,
    centred,
    coordinates,
    cornered,
    corners_and_areas,
    expect_axes,
    lowest_first,
)
from nbtensor_ops.backend import HostArray

# So many overlaps are worked out at a time, to keep the terms in the cache.
_PAIRS_PER_BLOCK = 1 << 15
# The matching drops the pairs whose row or column is taken from this many candidates at a time.
_CANDIDATES_PER_BLOCK = 256


def overlaps(first: HostArray, second: HostArray, format: str = "corner") -> HostArray:
    """The intersection over union of each of the boxes (4, n) with each of (4, m)."""
    if first.shape[1] > second.shape[1]:  # NumPy is quick along a long last axis
        return overlaps(second, first, format).T
    (a, a_areas), (b, b_areas) = corners_and_areas(first, format), corners_and_areas(second, format)
    out = np.empty((len(a_areas), len(b_areas)), a.dtype)
    step = _PAIRS_PER_BLOCK // (len(b_areas) + 1) + 1
    for start in range(0, len(out), step):
        rows = slice(start, start + step)
        lengths = np.minimum(a[2:, rows, None], b[2:, None])
        lengths -= np.maximum(a[:2, rows, None], b[:2, None])
        lengths.clip(0, np.inf, out=lengths)
        shared = lengths[0] * lengths[1]
        union = a_areas[rows, None] + b_areas
        union -= shared
        np.divide(shared, union.clip(np.finfo(a.dtype).smallest_normal, np.inf, out=union), out=out[rows])
    return out


class _BoxIou(HostOp):
    name = "_contrib_box_iou"
    input_names = ("lhs", "rhs")
    format: str

    def infer_shape(self, lhs: Spec, rhs: Spec) -> Shape:
        if any(boxes.ndim < 2 or boxes.shape[-1] != 4 for boxes in (lhs, rhs)):
            raise InvalidArgument(f"needs boxes of shape (..., n, 4), not {lhs.shape} and {rhs.shape}")
        return lhs.shape[:-1] + rhs.shape[:-1]

    def compute(self, lhs: HostArray, rhs: HostArray) -> HostArray:
        return overlaps(coordinates(lhs.reshape(-1, 4)), coordinates(rhs.reshape(-1, 4)), self.format)


@builds("_contrib_box_iou")
def box_iou(lhs: T = OMITTED, rhs: T = OMITTED, format: str = "corner", **common: Unpack[Common]) -> T:
    """The intersection over union of every box of `lhs` with every box of `rhs`. Its gradient is zero.

    A box lies along the last axis, as `corner` (left, top, right, bottom) or `center` (x, y, width, height).
    """
    return apply(_BoxIou(format=as_format(format, "box_iou: format")), (lhs, rhs), common)


def offsets_from(anchors: HostArray, boxes: HostArray) -> HostArray:
    """The shift of each box's centre and the logarithm of its size, in units of its anchor's size."""
    anchors, boxes = centred(anchors), centred(boxes)
    return np.concatenate([(boxes[:2] - anchors[:2]) / anchors[2:], np.log(boxes[2:] / anchors[2:])])


def moved_by(anchors: HostArray, offsets: HostArray) -> HostArray:
    """The inverse of `offsets_from`, for anchors that are `centred`."""
    return cornered(offsets[:2] * anchors[2:] + anchors[:2], np.exp(offsets[2:]) * anchors[2:])


class _BoxEncode(HostOp):
    name = "_contrib_box_encode"
    input_names = ("samples", "matches", "anchors", "refs", "means", "stds")
    free_inputs = follows_data = (0, 1)

    def output_names(self) -> tuple[str, ...]:
        return "output0", "output1"

    def infer_shape(self, samples: Spec, matches: Spec, anchors: Spec, refs: Spec, means: Spec, stds: Spec) -> Any:
        expect_axes(samples, "samples", "batch", "anchors")
        expect_shape(matches, samples.shape, "matches")
        expect_shape(anchors, (*samples.shape, 4), "anchors")
        expect_axes(refs, "refs", samples.shape[0], "boxes", 4)
        expect_shape(means, (4,), "means")
        expect_shape(stds, (4,), "stds")
        return [anchors.shape] * 2

    def compute(self, *inputs: HostArray) -> list[HostArray]:
        samples, matches, anchors, refs, means, stds = inputs
        positives = np.flatnonzero(samples > 0.5)
        chosen = matches.take(positives)
        if (wrong := chosen[~((chosen >= 0) & (chosen < refs.shape[1]))]).size:
            raise OutOfRange(f"{self.name}: a positive sample matches box {wrong[0]:g} of only {refs.shape[1]} refs")
        rows = positives // samples.shape[1] * refs.shape[1] + chosen.astype(np.int64)
        offsets = offsets_from(boxes_at(anchors, positives), boxes_at(refs, rows))
        targets, masks = np.zeros((2, samples.size, 4), anchors.dtype)
        for axis, values in enumerate(offsets):
            targets[:, axis][positives], masks[:, axis][positives] = (values - means[axis]) / stds[axis], 1
        return [targets, masks]


@builds("_contrib_box_encode")
def box_encode(
    samples: T = OMITTED,
    matches: T = OMITTED,
    anchors: T = OMITTED,
    refs: T = OMITTED,
    means: T = OMITTED,
    stds: T = OMITTED,
    **common: Unpack[Common],
) -> Any:
    """The targets of box regression, and a mask that is 1 where `samples` is above 0.5. The gradient is zero.

    Each such anchor gets the offsets of the box of `refs` that `matches` names, less `means` and over `stds`.
    The other targets are 0. Anchors and `refs` are corners.
    """
    return apply(_BoxEncode(), (samples, matches, anchors, refs, means, stds), common)


class _BoxDecode(HostOp):
    name = "_contrib_box_decode"
    input_names = ("data", "anchors")
    std0: float
    std1: float
    std2: float
    std3: float
    clip: float
    format: str

    def infer_shape(self, data: Spec, anchors: Spec) -> Shape:
        expect_axes(data, "data", "batch", "anchors", 4)
        if anchors.shape != data.shape:
            expect_shape(anchors, (1, *data.shape[1:]), "anchors")
        return data.shape

    def compute(self, data: HostArray, anchors: HostArray) -> HostArray:
        offsets, anchors = coordinates(data), coordinates(anchors)
        offsets *= np.array([self.std0, self.std1, self.std2, self.std3], data.dtype)[:, None, None]
        if self.clip > 0:
            np.minimum(offsets[2:], self.clip, out=offsets[2:])
        return np.stack(list(moved_by(centred(anchors) if self.format == "corner" else anchors, offsets)), -1)


@builds("_contrib_box_decode")
def box_decode(
    data: T = OMITTED,
    anchors: T = OMITTED,
    std0: float = 1.0,
    std1: float = 1.0,
    std2: float = 1.0,
    std3: float = 1.0,
    clip: float = -1.0,
    format: str = "center",
    **common: Unpack[Common],
) -> T:
    """The corners of the boxes whose offsets from `anchors` are `data` times the four `std`. The gradient is zero.

    `format` is that of the anchors. A positive `clip` limits the logarithm of a box's size over its anchor's.
    """
    numbers = {"std0": std0, "std1": std1, "std2": std2, "std3": std3, "clip": clip}
    checked = {key: as_float(value, f"box_decode: {key}") for key, value in numbers.items()}
    return apply(_BoxDecode(**checked, format=as_format(format, "box_decode: format")), (data, anchors), common)


def match_greedily(costs: HostArray, threshold: float, limit: int) -> tuple[HostArray, HostArray]:
    """Each row's column and each column's row, or -1, after up to `limit` times pairing the cheapest free two.

    Only costs below `threshold` count, and the first of equal costs wins.
    """
    columns, rows = np.full(costs.shape[0], -1), np.full(costs.shape[1], -1)
    places = np.flatnonzero(costs < threshold)
    keys, left = costs.reshape(-1)[places], min(limit, *costs.shape)
    while left and len(places):
        # Most pairs are ruled out by the first few matches, so they are never sorted.
        order = places[lowest_first(keys, min(len(keys), max(len(keys) // 16, _CANDIDATES_PER_BLOCK)))]
        for start in range(0, len(order), _CANDIDATES_PER_BLOCK):
            block = np.array(np.divmod(order[start : start + _CANDIDATES_PER_BLOCK], len(rows)))
            for row, column in block[:, (columns[block[0]] < 0) & (rows[block[1]] < 0)].T.tolist():
                if left and columns[row] < 0 and rows[column] < 0:
                    columns[row], rows[column], left = column, row, left - 1
        is_free = ((columns < 0)[:, None] & (rows < 0)).reshape(-1)[places]
        places, keys = places[is_free], keys[is_free]
    return columns, rows


class _BipartiteMatching(HostOp):
    name = "_contrib_bipartite_matching"
    is_ascend: bool
    threshold: float
    topk: int

    def output_names(self) -> tuple[str, ...]:
        return "output0", "output1"

    def infer_shape(self, x: Spec) -> list[Shape]:
        if x.ndim < 2:
            raise InvalidArgument(f"needs scores of shape (..., rows, columns), not {x.shape}")
        return [x.shape[:-1], x.shape[:-2] + x.shape[-1:]]

    def output_dtypes(self, x: Spec) -> DType | list[DType]:
        dtype = self.infer_dtype(x.dtype)
        assert not isinstance(dtype, list)
        return widened_for_positions(dtype, max(x.shape[-2:], default=0))

    def compute(self, x: HostArray) -> list[HostArray]:
        sign, count = 1 if self.is_ascend else -1, math.prod(x.shape[:-2])
        columns, rows = (np.empty((count, size), np.int64) for size in x.shape[-2:])
        for at, scores in enumerate(x.reshape(count, *x.shape[-2:])):
            limit = self.topk if self.topk > 0 else len(scores)
            columns[at], rows[at] = match_greedily(sign * scores, sign * self.threshold, limit)
        return [columns, rows]


@builds("_contrib_bipartite_matching")
def bipartite_matching(
    data: T = OMITTED, is_ascend: bool = False, threshold: float = OMITTED, topk: int = -1, **common: Unpack[Common]
) -> Any:
    """Pair the rows and columns of each matrix of scores, always taking the best score whose two are still free.

    The results are each row's column and each column's row, or -1. A score must be above `threshold`, or below it if
    `is_ascend` makes low scores the best. A positive `topk` limits the number of pairs.
    """
    op = _BipartiteMatching(
        is_ascend=as_bool(is_ascend, "bipartite_matching: is_ascend"),
        threshold=as_float(threshold, "bipartite_matching: threshold"),
        topk=as_int(topk, "bipartite_matching: topk"),
    )
    return apply(op, (data,), common)
