"""Pooling each region of interest of a batch of images to a fixed size.

The channels go last while the cells are pooled, so that the kernels work on vectors of them.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Unpack

import numpy as np

from nbtensor.core.arguments import INT64, DType, Shape, ShapeLike, as_bool, as_int, as_ints
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, require_float
from nbtensor.core.step import Patch, Step
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.lookup.indexing import PlaceAlong
from nbtensor.operators.patches import patch
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.vision.borders import check_images
from nbtensor.operators.vision.detection.cells import Layout, aligned_taps, averaging_taps, rectangles, rotated_taps
from nbtensor.operators.vision.detection.host import as_scale, expect_axes, host_values
from nbtensor.operators.vision.sliding import as_count, widened
from nbtensor_ops import cpu
from nbtensor_ops.backend import Buffer, HostArray
from nbtensor_ops.cpu.vision.regions import Taps, largest_in_cells, spread_cells, sum_cells

_MOST_SAMPLES = 256

TapRule = Callable[[Layout, HostArray], Iterator[Taps]]


def _on_device(plan: Plan, x: HostArray) -> Buffer:
    return x if plan.backend is cpu else plan.backend.from_host(x, x.dtype)


class _OnCells(Op):
    """An operator on a matrix with a column for each channel, and on the regions."""

    free_inputs = (1,)
    layout: Layout

    def infer_shape(self, x: Spec, rois: Spec) -> Any:
        return rois.shape[0] * self.layout.cells[0] * self.layout.cells[1], x.shape[1]


class _SumCells(_OnCells):
    name = "_sum_cells"
    rule: TapRule

    def blocks(self, plan: Plan, rois: Buffer) -> Iterator[tuple[slice, Taps]]:
        """Runs of cells, with their taps."""
        start = 0
        for taps in self.rule(self.layout, host_values(plan, rois)):
            yield slice(start, start + len(taps.cells)), taps
            start += len(taps.cells)

    @kernel()
    def on_host(self, plan: Plan, x: Buffer, rois: Buffer) -> Buffer:
        pixels, out = plan.backend.to_host(x), cpu.empty(plan.shape, plan.dtype)
        with np.errstate(all="ignore"):
            for cells, taps in self.blocks(plan, rois):
                sum_cells(pixels, taps, out[cells])
        return _on_device(plan, out)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, rois: Tensor) -> list[Tensor | None]:
        return [apply2(_SpreadCells(**self.attributes()), densely(grad), rois), None]


class _SpreadCells(_SumCells):
    name = "_spread_cells"

    def infer_shape(self, grad: Spec, rois: Spec) -> Shape:
        return self.layout.pixels, grad.shape[1]

    @kernel()
    def on_host(self, plan: Plan, grad: Buffer, rois: Buffer) -> Buffer:
        terms, out = plan.backend.to_host(grad), cpu.zeros(plan.shape, plan.dtype)
        with np.errstate(all="ignore"):
            for cells, taps in self.blocks(plan, rois):
                spread_cells(terms[cells], taps, out)
        return _on_device(plan, out)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, rois: Tensor) -> list[Tensor | None]:
        return [apply2(_SumCells(**self.attributes()), densely(grad), rois), None]


class _LargestInCells(_OnCells):
    name = "_largest_in_cells"

    def output_names(self) -> tuple[str, ...]:
        return "output", "pixels", "is_filled"

    def infer_shape(self, x: Spec, rois: Spec) -> list[Shape]:
        shape = super().infer_shape(x, rois)
        return [shape, shape, (shape[0], 1)]

    def infer_dtype(self, x: DType, rois: DType) -> list[DType]:
        return [x, INT64, x]

    @kernel()
    def on_host(self, plan: Plan, x: Buffer, rois: Buffer) -> list[Buffer]:
        with np.errstate(all="ignore"):
            cells = rectangles(self.layout, host_values(plan, rois))
        out, pixels = cpu.empty(plan.shape, plan.dtype), cpu.empty(plan.shape, INT64)
        largest_in_cells(plan.backend.to_host(x), cells, self.layout.width, out, pixels)
        return [_on_device(plan, out), _on_device(plan, pixels), plan.backend.from_host(cells[:, 1:2] > 0, plan.dtype)]

    def gradient(self, step: Step, grads: list[Tensor], x: Tensor, rois: Tensor) -> list[Tensor | Patch | None]:
        place = PlaceAlong(shape=x.shape, axis=0, chosen=len(grads[0]), mode="clip")
        return [patch(place, masked(densely(grads[0]), step.result(2)), step.result(1)), None]


class _RegionPooling(Op):
    input_names = ("data", "rois")
    free_inputs = follows_data = (1,)
    float_only = True
    columns: ClassVar[int] = 5
    spatial_scale: float

    def pooled(self, x: Tensor, rois: Tensor, rule: TapRule | None, cells: Shape, **options: Any) -> Tensor:
        """The cells' sums by `rule`, or without one their maxima. `options` complete the `Layout`."""
        check_images(x)
        expect_axes(rois._spec, "rois", "regions", self.columns)
        require_float(rois._spec.dtype)
        images, channels, height, width = x.shape
        layout = Layout(images, height, width, cells, self.spatial_scale, **options)
        groups = layout.groups[0] * layout.groups[1]
        if not height * width or (len(rois) and not images):
            raise InvalidArgument(f"the images of shape {x.shape} have no pixels")
        if channels % groups:
            raise InvalidArgument(f"the data's {channels} channels do not divide into {groups} groups")
        depth = channels // groups
        planes = view_as(widened(x), (images, depth, groups * height * width))
        pixels = view_as(planes if depth == 1 else planes.swapaxes(1, 2), (layout.pixels, depth))
        if rule is None:
            out = apply2(_LargestInCells(layout=layout), pixels, rois)[0]
        else:
            out = apply2(_SumCells(layout=layout, rule=rule), pixels, rois)
        out = view_as(out, (len(rois), cells[0] * cells[1], depth)).swapaxes(1, 2)
        return view_as(out, (len(rois), depth, *cells)).astype(x.dtype, copy=False)


def _sizes(name: str, pooled_size: Any, spatial_scale: Any) -> dict[str, Any]:
    cells = as_ints(pooled_size, f"{name}: pooled_size")
    if len(cells) != 2 or min(cells) < 1:
        raise InvalidArgument(f"{name}: pooled_size must be a height and a width of at least 1, not {pooled_size!r}")
    return {"pooled_size": cells, "spatial_scale": as_scale(spatial_scale, name)}


def _as_samples(count: Any, what: str) -> int:
    if as_int(count, what) > _MOST_SAMPLES:
        raise InvalidArgument(f"{what} {count} is above the limit of {_MOST_SAMPLES}")
    return int(count)


class _RoiPooling(_RegionPooling):
    name = "ROIPooling"
    pooled_size: Shape

    def expand(self, x: Tensor, rois: Tensor) -> Tensor:
        return self.pooled(x, rois, None, self.pooled_size)


@builds("ROIPooling")
def roi_pooling(
    data: T = OMITTED,
    rois: T = OMITTED,
    pooled_size: ShapeLike = OMITTED,
    spatial_scale: float = OMITTED,
    **common: Unpack[Common],
) -> T:
    """Cut each region into `pooled_size` cells of whole pixels, and take each cell's maximum.

    A row of `rois` is an image's index and four corners, which are multiplied by `spatial_scale` and rounded.
    A cell off the image gives 0, as does an index outside the batch. Only `data` gets a gradient.
    """
    return apply(_RoiPooling(**_sizes("ROIPooling", pooled_size, spatial_scale)), (data, rois), common)


class _RoiAlign(_RegionPooling):
    name = "_contrib_ROIAlign"
    pooled_size: Shape
    sample_ratio: int
    position_sensitive: bool
    aligned: bool

    def expand(self, x: Tensor, rois: Tensor) -> Tensor:
        cells, groups = self.pooled_size, self.pooled_size if self.position_sensitive else (1, 1)
        return self.pooled(x, rois, aligned_taps, cells, groups=groups, samples=self.sample_ratio, aligned=self.aligned)


@builds("_contrib_ROIAlign")
def roi_align(
    data: T = OMITTED,
    rois: T = OMITTED,
    pooled_size: ShapeLike = OMITTED,
    spatial_scale: float = OMITTED,
    sample_ratio: int = -1,
    position_sensitive: bool = False,
    aligned: bool = False,
    **common: Unpack[Common],
) -> T:
    """Cut each region into `pooled_size` cells, and average points in each that are interpolated between pixels.

    A row of `rois` is an image's index, or a negative number to get zeros, and four corners, which are multiplied by
    `spatial_scale`. `aligned` then moves them back by half a pixel. A cell has `sample_ratio` points along each axis,
    or by default about one for each pixel. With `position_sensitive`, each output channel has one input channel for
    each cell. Only `data` gets a gradient.
    """
    op = _RoiAlign(
        **_sizes("ROIAlign", pooled_size, spatial_scale),
        sample_ratio=_as_samples(sample_ratio, "ROIAlign: sample_ratio"),
        position_sensitive=as_bool(position_sensitive, "ROIAlign: position_sensitive"),
        aligned=as_bool(aligned, "ROIAlign: aligned"),
    )
    return apply(op, (data, rois), common)


class _RotatedRoiAlign(_RegionPooling):
    name = "_contrib_RROIAlign"
    columns = 6
    pooled_size: Shape
    sampling_ratio: int

    def expand(self, x: Tensor, rois: Tensor) -> Tensor:
        return self.pooled(x, rois, rotated_taps, self.pooled_size, samples=self.sampling_ratio)


@builds("_contrib_RROIAlign")
def rotated_roi_align(
    data: T = OMITTED,
    rois: T = OMITTED,
    pooled_size: ShapeLike = OMITTED,
    spatial_scale: float = OMITTED,
    sampling_ratio: int = -1,
    **common: Unpack[Common],
) -> T:
    """`ROIAlign` for rows of an image's index, a centre (x, y), a width, a height and degrees anticlockwise."""
    op = _RotatedRoiAlign(
        **_sizes("RROIAlign", pooled_size, spatial_scale),
        sampling_ratio=_as_samples(sampling_ratio, "RROIAlign: sampling_ratio"),
    )
    return apply(op, (data, rois), common)


class _PositionSensitivePooling(_RegionPooling):
    name = "_contrib_PSROIPooling"
    output_dim: int
    pooled_size: int
    group_size: int

    def expand(self, x: Tensor, rois: Tensor) -> Tensor:
        side = self.group_size or self.pooled_size
        expect_axes(x._spec, "data", "batch", self.output_dim * side**2, "height", "width")
        return self.pooled(x, rois, averaging_taps, (self.pooled_size,) * 2, groups=(side, side))


@builds("_contrib_PSROIPooling")
def position_sensitive_pooling(
    data: T = OMITTED,
    rois: T = OMITTED,
    spatial_scale: float = OMITTED,
    output_dim: int = OMITTED,
    pooled_size: int = OMITTED,
    group_size: int = 0,
    **common: Unpack[Common],
) -> T:
    """Cut each region into `pooled_size` squared cells of whole pixels, and average each in channels of its own.

    Each of the `output_dim` channels has `group_size` squared input channels, one for each part of the region, and by
    default one for each cell. `rois` is as for `ROIAlign`. Only `data` gets a gradient.
    """
    name = "PSROIPooling"
    op = _PositionSensitivePooling(
        spatial_scale=as_scale(spatial_scale, name),
        output_dim=as_count(output_dim, f"{name}: output_dim"),
        pooled_size=as_count(pooled_size, f"{name}: pooled_size"),
        group_size=0 if group_size == 0 else as_count(group_size, f"{name}: group_size"),
    )
    return apply(op, (data, rois), common)
