"""The regions that a region proposal network suggests."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import Shape, as_bool, as_float, as_int
from nbtensor.core.array import T
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.core.spec import Spec, expect_shape
from nbtensor.operators.vision.detection.host import HostOp, Numbers, as_floats, cornered, expect_axes, lowest_first
from nbtensor.operators.vision.sliding import as_count
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.vision.suppression import survivors


class _MultiProposal(HostOp):
    """Both corners of a box here are pixels inside it, so its sides are longer by 1 than their differences."""

    name = "_contrib_MultiProposal"
    input_names = ("cls_prob", "bbox_pred", "im_info")
    rpn_pre_nms_top_n: int
    rpn_post_nms_top_n: int
    threshold: float
    rpn_min_size: int
    scales: tuple[float, ...]
    ratios: tuple[float, ...]
    feature_stride: int
    output_score: bool
    iou_loss: bool

    def output_names(self) -> tuple[str, ...]:
        return ("output", "score") if self.output_score else ("output",)

    def complete(self, inputs: list[Shape | None], outputs: list[Shape | None]) -> None:
        if inputs[0] and len(inputs[0]) == 4:
            images, channels, *size = inputs[0]
            inputs[1:] = inputs[1] or (images, 2 * channels, *size), inputs[2] or (images, 3)

    def infer_shape(self, cls_prob: Spec, bbox_pred: Spec, im_info: Spec) -> Shape | list[Shape]:
        kinds = len(self.scales) * len(self.ratios)
        expect_axes(cls_prob, "cls_prob", "batch", 2 * kinds, "height", "width")
        images, _, *size = cls_prob.shape
        if not all(size):
            raise InvalidArgument(f"cls_prob of shape {cls_prob.shape} has no pixels")
        expect_shape(bbox_pred, (images, 4 * kinds, *size), "bbox_pred")
        expect_shape(im_info, (images, 3), "im_info")
        count = images * self.rpn_post_nms_top_n
        return [(count, 5), (count, 1)] if self.output_score else (count, 5)

    def _anchors(self, height: int, width: int, dtype: Any) -> HostArray:
        """The corners (4, kinds, height, width), with whole sizes before they are scaled."""
        stride, ratios = self.feature_stride, np.array(self.ratios, dtype)[:, None]
        widths = np.floor(np.sqrt(np.floor(stride**2 / ratios)) + 0.5)
        sizes = np.array([widths, np.floor(widths * ratios + 0.5)]) * np.array(self.scales, dtype)
        first = cornered(np.full((2, 1), (stride - 1) / 2, dtype), sizes.reshape(2, -1) - 1)
        shifts = (stride * np.indices((height, width))[[1, 0, 1, 0]]).astype(dtype)
        return first[..., None, None] + shifts[:, None]

    def _boxes(self, anchors: HostArray, offsets: HostArray) -> HostArray:
        if self.iou_loss:
            return anchors + offsets
        sizes = anchors[2:] - anchors[:2] + 1
        return cornered(offsets[:2] * sizes + (anchors[:2] + 0.5 * (sizes - 1)), np.exp(offsets[2:]) * sizes - 1)

    def _propose(self, anchors: HostArray, scores: HostArray, offsets: HostArray, info: HostArray) -> HostArray:
        """The corners and the score (5, n) of one image's proposals."""
        boxes = self._boxes(anchors, offsets.reshape(len(scores), 4, *scores.shape[1:]).swapaxes(0, 1))
        for axis, side in enumerate(boxes):
            side.clip(0, max(info[1 - axis % 2] - 1, 0), out=side)
        # Boxes that are too small, or whose pixel is padding, come last.
        least, (rows, columns) = self.rpn_min_size * info[2], (info[:2] / self.feature_stride).astype(np.int64)
        is_small = (boxes[2:] - boxes[:2] + 1 < least).any(0)
        scores = np.where(is_small, -1, scores)
        scores[:, rows:] = scores[:, :, columns:] = -1
        count = min(self.rpn_pre_nms_top_n, scores.size) if self.rpn_pre_nms_top_n > 0 else scores.size
        pixels, kinds = np.divmod(lowest_first(-np.moveaxis(scores, 0, -1).reshape(-1), count), len(scores))
        order = kinds * scores[0].size + pixels
        best = np.vstack([boxes.reshape(4, -1).take(order, 1), scores.take(order)])
        best[:4, is_small.take(order)] += least / 2 * np.array([[-1], [-1], [1], [1]], best.dtype)
        sizes, wanted = best[2:4] - best[:2] + 1, self.rpn_post_nms_top_n
        alive = survivors(best[:4, None], sizes[:1] * sizes[1:], 0, np.array([count]), self.threshold, 1.0, wanted)
        return best[:, np.resize(np.flatnonzero(alive), wanted)]

    def compute(self, cls_prob: HostArray, bbox_pred: HostArray, im_info: HostArray) -> HostArray | list[HostArray]:
        if not ((im_info >= 0) & (im_info < 2**31)).all():
            raise InvalidArgument(f"{self.name}: im_info must hold sizes and scales from 0 to 2**31, not {im_info}")
        anchors = self._anchors(cls_prob.shape[2], cls_prob.shape[3], cls_prob.dtype)
        out = np.empty((len(cls_prob), self.rpn_post_nms_top_n, 6), cls_prob.dtype)
        for image, scores in enumerate(cls_prob[:, anchors.shape[1] :]):
            out[image, :, 0] = image
            out[image, :, 1:] = self._propose(anchors, scores, bbox_pred[image], im_info[image]).T
        return [out[..., :5], out[..., 5]] if self.output_score else out[..., :5]


class _Proposal(_MultiProposal):
    name = "_contrib_Proposal"

    def infer_shape(self, cls_prob: Spec, bbox_pred: Spec, im_info: Spec) -> Shape | list[Shape]:
        if cls_prob.shape[:1] != (1,):
            raise InvalidArgument(f"takes one image, not cls_prob of shape {cls_prob.shape}; use MultiProposal")
        return super().infer_shape(cls_prob, bbox_pred, im_info)


def _function_for(kind: type[_MultiProposal]) -> Callable[..., Any]:
    name = kind.name.removeprefix("_contrib_")

    @builds(kind.name)
    def propose(
        cls_prob: T = OMITTED,
        bbox_pred: T = OMITTED,
        im_info: T = OMITTED,
        rpn_pre_nms_top_n: int = 6000,
        rpn_post_nms_top_n: int = 300,
        threshold: float = 0.7,
        rpn_min_size: int = 16,
        scales: Numbers = (4.0, 8.0, 16.0, 32.0),
        ratios: Numbers = (0.5, 1.0, 2.0),
        feature_stride: int = 16,
        output_score: bool = False,
        iou_loss: bool = False,
        **common: Unpack[Common],
    ) -> Any:
        """`rpn_post_nms_top_n` regions for each image, as its index and four corners. `Proposal` takes one image.

        Each pixel has an anchor for every ratio and scale. The second half of the channels of `cls_prob` scores them,
        and `bbox_pred` moves them: by their corners with `iou_loss`. `im_info` has each image's height, width and
        scale. A box below `rpn_min_size` times that scale scores -1. The `rpn_pre_nms_top_n` best go through
        non-maximum suppression at `threshold`, and too few survivors are repeated. `output_score` also gives their
        scores. The gradient is zero.
        """
        op = kind(
            rpn_pre_nms_top_n=as_int(rpn_pre_nms_top_n, f"{name}: rpn_pre_nms_top_n"),
            rpn_post_nms_top_n=as_count(rpn_post_nms_top_n, f"{name}: rpn_post_nms_top_n"),
            threshold=as_float(threshold, f"{name}: threshold"),
            rpn_min_size=as_int(rpn_min_size, f"{name}: rpn_min_size"),
            scales=as_floats(scales, f"{name}: scales", above=0),
            ratios=as_floats(ratios, f"{name}: ratios", above=0),
            feature_stride=as_count(feature_stride, f"{name}: feature_stride"),
            output_score=as_bool(output_score, f"{name}: output_score"),
            iou_loss=as_bool(iou_loss, f"{name}: iou_loss"),
        )
        return apply(op, (cls_prob, bbox_pred, im_info), common)

    propose.__name__ = propose.__qualname__ = name
    return propose


proposal, multi_proposal = _function_for(_Proposal), _function_for(_MultiProposal)
