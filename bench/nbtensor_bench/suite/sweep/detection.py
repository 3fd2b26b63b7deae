"""The sweep's cases for detectors. PyTorch's own operators for these are in torchvision, so it gets compositions."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.sweep.case import Case

_CELLS, _SAMPLES, _SIDE = 7, 2, 48


def _boxes(data: Data, count: int, scale: float = 1) -> Callable[[], Any]:
    def make() -> Any:
        starts = data.rng.uniform(0, 0.6, (count, 2))
        return (scale * np.hstack([starts, starts + data.rng.uniform(0.05, 0.35, (count, 2))])).astype(data.dtype)

    return make


def cases(data: Data, mx: Any, torch: Any) -> Iterator[Case]:
    """Overlaps, decoding and `ROIAlign`."""
    n, nd = data.count, mx and mx.nd

    def overlaps(a: Any, b: Any) -> Any:
        shared = (a[:, None, 2:].minimum(b[:, 2:]) - a[:, None, :2].maximum(b[:, :2])).clamp(min=0).prod(2)
        return shared / ((a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - shared)

    def decoded(x: Any, anchors: Any) -> Any:
        centres, halves = x[..., :2] * anchors[:, 2:] + anchors[:, :2], x[..., 2:].exp() * anchors[:, 2:] / 2
        return torch.cat([centres - halves, centres + halves], -1)

    def aligned(x: Any, rois: Any) -> Any:
        count = _CELLS * _SAMPLES
        starts, sizes = rois[:, None, 1:3], rois[:, None, 3:] - rois[:, None, 1:3]
        points = (starts + sizes * (torch.arange(count, device=x.device)[:, None] + 0.5) / count).to(x.dtype)
        grid = torch.stack(torch.broadcast_tensors(points[:, None, :, 0], points[:, :, None, 1]), -1)
        grid = grid.reshape(1, -1, count, 2) * (2 / (_SIDE - 1)) - 1
        means = torch.nn.functional.avg_pool2d(torch.nn.functional.grid_sample(x, grid, align_corners=True), _SAMPLES)
        return means.reshape(x.shape[1], -1, _CELLS, _CELLS).transpose(0, 1).contiguous()

    def rois() -> Any:
        """Whole numbers, so that neither library is asked for their gradient."""
        return np.pad(_boxes(data, n(128), _SIDE - 1)(), ((0, 0), (1, 0))).astype(np.int64)

    pairs, anchors = [_boxes(data, n(2000)), _boxes(data, 100)], _boxes(data, n(30_000))
    yield Case("box_iou", pairs, lambda a, b: nd.contrib.box_iou(a, b), overlaps, None)
    yield Case(
        "box_decode", [(2, n(30_000), 4), anchors], lambda x, a: nd.contrib.box_decode(x, a[None]), decoded, None
    )
    yield Case(
        "ROIAlign",
        [(1, 256, _SIDE, _SIDE), rois],
        lambda x, rois: nd.contrib.ROIAlign(x, rois.astype(x.dtype), (_CELLS, _CELLS), 1, _SAMPLES),
        aligned,
    )
