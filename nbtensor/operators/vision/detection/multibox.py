"""The anchors of a single-shot detector, its training targets and its detections."""

from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import Shape, as_bool, as_float, as_int
from nbtensor.core.array import T
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, computing_dtype, expect_shape
from nbtensor.operators.vision.detection.boxes import match_greedily, moved_by, offsets_from, overlaps
from nbtensor.operators.vision.detection.host import (
    HostOp,
    Numbers,
    as_floats,
    best_valid,
    boxes_at,
    centred,
    coordinates,
    corners_and_areas,
    expect_axes,
    lowest_first,
)
from nbtensor_ops.backend import Buffer, HostArray
from nbtensor_ops.cpu.vision.suppression import survivors

_VARIANCES = (0.1, 0.1, 0.2, 0.2)
# A true box claims no anchor that it overlaps less than this.
_LEAST_OVERLAP = 1e-6


class _MultiBoxPrior(Op):
    name = "_contrib_MultiBoxPrior"
    float_only = True
    sizes: tuple[float, ...]
    ratios: tuple[float, ...]
    clip: bool
    steps: tuple[float, ...]
    offsets: tuple[float, ...]

    def infer_shape(self, x: Spec) -> Shape:
        if x.ndim != 4 or not all(x.shape[2:]):
            raise InvalidArgument(f"needs images with the axes NCHW and at least one pixel, not of shape {x.shape}")
        return 1, x.shape[2] * x.shape[3] * (len(self.sizes) + len(self.ratios) - 1), 4

    @kernel()
    def on_host(self, plan: Plan, x: Buffer) -> Buffer:
        (height, width), dtype = x.shape[2:], computing_dtype(plan.dtype)
        pairs = [(size, self.ratios[0]) for size in self.sizes] + [(self.sizes[0], ratio) for ratio in self.ratios[1:]]
        sizes, ratios = np.array(pairs, dtype).T
        across, down = sizes * height / width * np.sqrt(ratios) / 2, sizes / np.sqrt(ratios) / 2
        ys, xs = (
            (np.arange(count, dtype=dtype)[:, None] + offset) * (step if step > 0 else 1 / count)
            for count, offset, step in zip((height, width), self.offsets, self.steps, strict=True)
        )
        sides = xs - across, (ys - down)[:, None], xs + across, (ys + down)[:, None]
        boxes = np.stack(np.broadcast_arrays(*[side.clip(0, 1) if self.clip else side for side in sides]), -1)
        return plan.backend.from_host(boxes.reshape(plan.shape), plan.dtype)


@builds("_contrib_MultiBoxPrior")
def multibox_prior(
    data: T = OMITTED,
    sizes: Numbers = (1.0,),
    ratios: Numbers = (1.0,),
    clip: bool = False,
    steps: Numbers = (-1.0, -1.0),
    offsets: Numbers = (0.5, 0.5),
    **common: Unpack[Common],
) -> T:
    """The corners (1, anchors, 4) of anchors around each pixel of `data`, in an image whose sides are 1.

    A pixel has one anchor for each size with the first ratio of width to height, then one for each further ratio with
    the first size. Its centre is `(index + offset) * step`, each given as (y, x). Steps that are not positive spread
    the pixels over the image, and `clip` cuts the anchors off at its edges.
    """
    name = "MultiBoxPrior"
    op = _MultiBoxPrior(
        sizes=as_floats(sizes, f"{name}: sizes"),
        ratios=as_floats(ratios, f"{name}: ratios", above=0),
        clip=as_bool(clip, f"{name}: clip"),
        steps=as_floats(steps, f"{name}: steps", 2),
        offsets=as_floats(offsets, f"{name}: offsets", 2),
    )
    if (op.steps[0] > 0) != (op.steps[1] > 0):
        raise InvalidArgument(f"{name}: both steps must be positive, or neither, but they are {steps}")
    if not all(0 <= offset <= 1 for offset in op.offsets):
        raise InvalidArgument(f"{name}: the offsets must be from 0 to 1, not {offsets}")
    return apply(op, (data,), common)


def _check_predictions(anchor: Spec, scores: Spec, what: str) -> tuple[int, int]:
    """The numbers of images and of anchors."""
    expect_axes(anchor, "anchor", 1, "anchors", 4)
    expect_axes(scores, what, "batch", "classes", anchor.shape[1])
    if not scores.shape[1]:
        raise InvalidArgument(f"{what} of shape {scores.shape} has no classes")
    return scores.shape[0], anchor.shape[1]


class _MultiBoxTarget(HostOp):
    name = "_contrib_MultiBoxTarget"
    input_names = ("anchor", "label", "cls_pred")
    overlap_threshold: float
    ignore_label: float
    negative_mining_ratio: float
    negative_mining_thresh: float
    minimum_negative_samples: int
    variances: tuple[float, ...]

    def output_names(self) -> tuple[str, ...]:
        return "loc_target", "loc_mask", "cls_target"

    def infer_shape(self, anchor: Spec, label: Spec, cls_pred: Spec) -> list[Shape]:
        images, count = _check_predictions(anchor, cls_pred, "cls_pred")
        expect_axes(label, "label", images, "objects", "columns")
        if label.shape[2] < 5:
            raise InvalidArgument(f"each label needs a class and four corners, but label has shape {label.shape}")
        return [(images, 4 * count), (images, 4 * count), (images, count)]

    def _matches(self, table: HostArray) -> HostArray:
        """Each anchor's object or -1, given the overlaps (objects, anchors)."""
        matches = match_greedily(np.negative(table.T, order="C"), -_LEAST_OVERLAP, len(table))[0]
        if self.overlap_threshold > 0 and len(table):
            close = np.flatnonzero((matches < 0) & (table.max(0) > self.overlap_threshold))
            matches[close] = table[:, close].argmax(0)
        return matches

    def _hard_negatives(self, table: HostArray, matches: HostArray, scores: HostArray) -> HostArray:
        """The anchors far from every object for which `scores` (classes, anchors) give the background least weight."""
        candidates = np.flatnonzero((matches < 0) & (table.max(0, initial=0) < self.negative_mining_thresh))
        wanted = float(np.float32(np.count_nonzero(matches >= 0)) * self.negative_mining_ratio)
        weights = np.exp(scores - scores.max(0))
        count = int(min(len(candidates), max(self.minimum_negative_samples, wanted, 0)))
        return candidates[lowest_first((weights[0] / weights.sum(0))[candidates], count)]

    def compute(self, anchor: HostArray, label: HostArray, cls_pred: HostArray) -> list[HostArray]:
        anchors, (images, _, count) = coordinates(anchor[0]), cls_pred.shape
        offsets, masks = np.zeros((2, images, count, 4), anchor.dtype)
        is_mining = self.negative_mining_ratio > 0
        classes = np.full((images, count), self.ignore_label if is_mining else 0, anchor.dtype)
        for image, rows in enumerate(label):
            objects = coordinates(rows[np.logical_and.accumulate(rows[:, 0] != -1), :5])
            if not np.isfinite(objects).all():
                raise InvalidArgument(f"{self.name}: the label of image {image} holds NaN or an infinity")
            if not objects.size:
                classes[image] = self.ignore_label
                continue
            table = overlaps(objects[1:], anchors)
            matches = self._matches(table)
            if is_mining:
                classes[image, self._hard_negatives(table, matches, cls_pred[image])] = 0
            positives = np.flatnonzero(matches >= 0)
            matched = objects[:, matches[positives]]
            offsets[image, positives] = offsets_from(anchors[:, positives], matched[1:]).T / self.variances
            masks[image, positives], classes[image, positives] = 1, matched[0] + 1
        return [offsets, masks, classes]


@builds("_contrib_MultiBoxTarget")
def multibox_target(
    anchor: T = OMITTED,
    label: T = OMITTED,
    cls_pred: T = OMITTED,
    overlap_threshold: float = 0.5,
    ignore_label: float = -1.0,
    negative_mining_ratio: float = -1.0,
    negative_mining_thresh: float = 0.5,
    minimum_negative_samples: int = 0,
    variances: Numbers = _VARIANCES,
    **common: Unpack[Common],
) -> Any:
    """Each anchor's target offsets over `variances`, their mask, and its class plus 1, or 0 for the background.

    A row of `label` is a class and four corners, and an image's objects end at the first class of -1. Each object
    claims its best free anchor, and other anchors take their best object if they overlap it above a positive
    `overlap_threshold`. A positive `negative_mining_ratio` keeps only so many background anchors for each matched one,
    but at least `minimum_negative_samples`: those below `negative_mining_thresh` that `cls_pred` (batch, classes,
    anchors) gets most wrong. The rest, and all anchors of an image without objects, get `ignore_label`.
    The gradient is zero.
    """
    name = "MultiBoxTarget"
    op = _MultiBoxTarget(
        overlap_threshold=as_float(overlap_threshold, f"{name}: overlap_threshold"),
        ignore_label=as_float(ignore_label, f"{name}: ignore_label"),
        negative_mining_ratio=as_float(negative_mining_ratio, f"{name}: negative_mining_ratio"),
        negative_mining_thresh=as_float(negative_mining_thresh, f"{name}: negative_mining_thresh"),
        minimum_negative_samples=as_int(minimum_negative_samples, f"{name}: minimum_negative_samples"),
        variances=as_floats(variances, f"{name}: variances", 4, above=0),
    )
    if op.negative_mining_ratio > 0 and not op.negative_mining_thresh > 0:
        raise InvalidArgument(f"{name}: mining needs a positive negative_mining_thresh, not {negative_mining_thresh}")
    return apply(op, (anchor, label, cls_pred), common)


class _MultiBoxDetection(HostOp):
    name = "_contrib_MultiBoxDetection"
    input_names = ("cls_prob", "loc_pred", "anchor")
    clip: bool
    threshold: float
    background_id: int
    nms_threshold: float
    force_suppress: bool
    variances: tuple[float, ...]
    nms_topk: int

    def infer_shape(self, cls_prob: Spec, loc_pred: Spec, anchor: Spec) -> Shape:
        images, count = _check_predictions(anchor, cls_prob, "cls_prob")
        expect_shape(loc_pred, (images, 4 * count), "loc_pred")
        if not -1 <= self.background_id < cls_prob.shape[1]:
            raise InvalidArgument(f"background_id {self.background_id} is not -1 or one of {cls_prob.shape[1]} classes")
        return images, count, 6

    def _candidates(self, scores: HostArray, offsets: HostArray, anchors: HostArray) -> HostArray:
        """The class, score and corners (6, n) of each anchor of one image whose best score is high enough."""
        if self.background_id >= 0:
            scores = np.delete(scores, self.background_id, 0)
        best = np.fmax.reduce(scores, 0, initial=-1)
        found = np.flatnonzero((best >= self.threshold) & (best > -1))
        classes = np.empty(len(found), scores.dtype)
        for number in reversed(range(len(scores))):  # `argmax` would stop at NaN
            classes[(scores[number] == best)[found]] = number
        scaled = boxes_at(offsets, found) * np.array(self.variances, offsets.dtype)[:, None]
        boxes = moved_by(anchors.take(found, 1), scaled)
        return np.vstack([classes, best[found], boxes.clip(0, 1) if self.clip else boxes])

    def _suppress(self, rows: HostArray) -> None:
        """Put the best of one image's candidates first, and give the class -1 to all that do not survive."""
        count = min(self.nms_topk, rows.shape[1]) if self.nms_topk > 0 else rows.shape[1]
        order, counts = best_valid(rows[1:2], rows[:1] >= 0, count)
        best = rows[:, order]
        below = float(np.nextafter(rows.dtype.type(self.nms_threshold), -1))  # here an equal overlap suppresses too
        alive = survivors(*corners_and_areas(best[2:]), 0 if self.force_suppress else best[0], counts, below)
        best[0, ~alive] = -1
        rows[:, :count], rows[0, count:] = best[:, 0], -1

    def compute(self, cls_prob: HostArray, loc_pred: HostArray, anchor: HostArray) -> HostArray:
        anchors = centred(coordinates(anchor[0]))
        out = np.full((len(cls_prob), anchor.shape[1], 6), -1, anchor.dtype)
        for image, scores in enumerate(cls_prob):
            rows = self._candidates(scores, loc_pred[image], anchors)
            if 0 < self.nms_threshold <= 1:
                self._suppress(rows)
            out[image, : rows.shape[1]] = rows.T
        return out


@builds("_contrib_MultiBoxDetection")
def multibox_detection(
    cls_prob: T = OMITTED,
    loc_pred: T = OMITTED,
    anchor: T = OMITTED,
    clip: bool = True,
    threshold: float = 0.01,
    background_id: int = 0,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Numbers = _VARIANCES,
    nms_topk: int = -1,
    **common: Unpack[Common],
) -> T:
    """Rows of a class, a score and four corners, best first. A row whose class is -1 is no detection.

    Each anchor proposes its best class in `cls_prob` (batch, classes, anchors) if that score reaches `threshold`.
    Classes are counted without `background_id`, which is -1 if there is none. Of the `nms_topk` best, a box that
    overlaps a better survivor by `nms_threshold` or more is dropped, if it has that one's class or `force_suppress` is
    set. With an `nms_threshold` outside (0, 1], nothing is sorted or dropped. The gradient is zero.
    """
    name = "MultiBoxDetection"
    op = _MultiBoxDetection(
        clip=as_bool(clip, f"{name}: clip"),
        threshold=as_float(threshold, f"{name}: threshold"),
        background_id=as_int(background_id, f"{name}: background_id"),
        nms_threshold=as_float(nms_threshold, f"{name}: nms_threshold"),
        force_suppress=as_bool(force_suppress, f"{name}: force_suppress"),
        variances=as_floats(variances, f"{name}: variances", 4),
        nms_topk=as_int(nms_topk, f"{name}: nms_topk"),
    )
    return apply(op, (cls_prob, loc_pred, anchor), common)
