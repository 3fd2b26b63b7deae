"""`box_nms`, which sorts boxes by score and drops those that a better one overlaps."""

import itertools
import math
from typing import Unpack

import numpy as np

from nbtensor.core.arguments import INT64, DType, Shape, as_bool, as_float, as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.core.spec import Spec
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.lookup.take import take
from nbtensor.operators.shape.creation import full
from nbtensor.operators.shape.joining import concat
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.shape.slicing import along, take_region
from nbtensor.operators.vision.detection.host import HostOp, as_format, best_valid, coordinates, corners_and_areas
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.vision.suppression import survivors


class _Suppressing(HostOp):
    overlap_thresh: float
    valid_thresh: float
    topk: int
    coord_start: int
    score_index: int
    id_index: int
    background_id: int
    force_suppress: bool
    in_format: str
    out_format: str

    def considered(self, count: int) -> int:
        """How many of an image's `count` boxes can survive."""
        return count if self.topk < 0 else min(self.topk, count)


class _SurvivingBoxes(_Suppressing):
    """For each place in the output that can hold a box, that box's row among all images', and whether there is one."""

    name = "_surviving_boxes"

    def output_names(self) -> tuple[str, ...]:
        return "rows", "is_filled"

    def infer_shape(self, x: Spec) -> list[Shape]:
        return [(x.shape[0] * self.considered(x.shape[1]),)] * 2

    def infer_dtype(self, x: DType) -> list[DType]:
        return [INT64, x]

    def compute(self, x: HostArray) -> list[HostArray]:
        images, count, _ = x.shape
        scores = x[..., self.score_index].copy()
        is_valid = scores > self.valid_thresh
        if self.id_index >= 0:
            is_valid &= x[..., self.id_index] != self.background_id
        order, counts = best_valid(scores, is_valid, self.considered(count))
        image = np.arange(images)[:, None]
        best = coordinates(x[image, order[:, : counts.max(initial=0)]])
        classes = 0 if self.force_suppress or self.id_index < 0 else np.trunc(best[self.id_index])
        boxes = corners_and_areas(best[self.coord_start : self.coord_start + 4], self.in_format)
        alive = survivors(*boxes, classes, counts, self.overlap_thresh)
        rows, is_filled = np.zeros_like(order), np.arange(order.shape[1]) < alive.sum(1)[:, None]
        rows[is_filled] = (image * count + order[:, : alive.shape[1]])[alive]
        return [rows, is_filled]


class _BoxNms(_Suppressing):
    name = "_contrib_box_nms"

    def output_names(self) -> tuple[str, ...]:
        return ("output0",)

    def _check(self, shape: Shape) -> None:
        if len(shape) < 2:
            raise InvalidArgument(f"needs data of shape (..., boxes, columns), not {shape}")
        columns = [self.score_index, *range(self.coord_start, self.coord_start + 4)]
        columns += [self.id_index] * (self.id_index >= 0)
        if min(columns) < 0 or max(columns) >= shape[-1] or len(set(columns)) < len(columns):
            raise InvalidArgument(
                f"score_index {self.score_index}, id_index {self.id_index} and the four columns from coord_start "
                f"{self.coord_start} must be different ones of the data's {shape[-1]} columns"
            )

    def _in_output_format(self, rows: Tensor) -> Tensor:
        if self.in_format == self.out_format:
            return rows
        start = self.coord_start
        spans = itertools.pairwise([0, start, start + 2, start + 4, rows.shape[1]])
        before, a, b, after = (take_region(rows, along(rows.shape, 1, range(*span))) for span in spans)
        box = (a * 0.5 + b * 0.5, b - a) if self.out_format == "center" else (a - b * 0.5, a + b * 0.5)
        return concat(before, *box, after, dim=1)

    def expand(self, x: Tensor) -> Tensor:
        self._check(x.shape)
        images, (count, width) = math.prod(x.shape[:-2]), x.shape[-2:]
        if not x.size or not self.topk:
            return x
        rows, is_filled = apply1(_SurvivingBoxes(**self.attributes()), view_as(x, (images, count, width)))
        chosen = self._in_output_format(take(view_as(x, (images * count, width)), rows, mode="clip"))
        chosen = where(is_filled, chosen, full(chosen.shape, -1, x.ctx, x.dtype))
        out = view_as(chosen, (images, self.considered(count), width))
        if rest := count - out.shape[1]:
            out = concat(out, full((images, rest, width), -1, x.ctx, x.dtype), dim=1)
        return view_as(out, x.shape)


@builds("_contrib_box_nms", "_contrib_box_non_maximum_suppression")
def box_nms(
    data: T = OMITTED,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0.0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: str = "corner",
    out_format: str = "corner",
    **common: Unpack[Common],
) -> T:
    """The rows of `data` (..., boxes, columns) that survive non-maximum suppression, best first, then rows of -1.

    The candidates are the `topk` best rows whose score is above `valid_thresh` and whose class, in column `id_index`
    if there is one, is not `background_id`. A survivor removes later ones whose `box_iou` with it is above
    `overlap_thresh`, but only of its own class unless `force_suppress` is set. Gradients return to the survivors' rows.
    A negative `topk` sets no limit, and 0 gives the data unchanged.
    """
    whole = {"topk": topk, "coord_start": coord_start, "score_index": score_index, "id_index": id_index}
    op = _BoxNms(
        **{key: as_int(value, f"box_nms: {key}") for key, value in whole.items()},
        background_id=as_int(background_id, "box_nms: background_id"),
        overlap_thresh=as_float(overlap_thresh, "box_nms: overlap_thresh"),
        valid_thresh=as_float(valid_thresh, "box_nms: valid_thresh"),
        force_suppress=as_bool(force_suppress, "box_nms: force_suppress"),
        in_format=as_format(in_format, "box_nms: in_format"),
        out_format=as_format(out_format, "box_nms: out_format"),
    )
    return apply(op, (data,), common)
