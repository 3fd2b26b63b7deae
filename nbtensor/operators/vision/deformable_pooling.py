"""Position-sensitive pooling of regions, whose bins move by learned offsets."""

import math
from typing import Unpack

from nbtensor.core.arguments import INT64, as_bool, as_float, as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.op import OMITTED, Common, Op, builds
from nbtensor.operators.elementwise.casting import stop_gradient
from nbtensor.operators.shape.creation import arange, zeros
from nbtensor.operators.shape.joining import concat
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.vision.borders import check_images
from nbtensor.operators.vision.deformable import OUTSIDE, replaced
from nbtensor.operators.vision.detection.host import as_scale, expect_axes
from nbtensor.operators.vision.grids import counting, sample_at
from nbtensor.operators.vision.sliding import as_count, widened

_LEAST_EXTENT = 0.1


class _DeformablePooling(Op):
    """Its `bins` axis runs over the regions, and over the rows and columns of each."""

    name = "_contrib_DeformablePSROIPooling"
    input_names = ("data", "rois", "trans")
    float_only = True
    spatial_scale: float
    output_dim: int
    group_size: int
    pooled_size: int
    part_size: int
    sample_per_part: int
    trans_std: float
    no_trans: bool

    def _check(self, x: Tensor, rois: Tensor, *trans: Tensor) -> None:
        check_images(x)
        channels, parts = self.output_dim * self.group_size**2, self.part_size or self.pooled_size
        if x.shape[1] != channels or not all(x.shape[2:]):
            raise InvalidArgument(f"needs images with output_dim * group_size**2 = {channels} channels, not {x.shape}")
        expect_axes(rois._spec, "rois", "regions", 5)
        for shape in [array.shape for array in trans]:
            if (*shape[:1], *shape[2:]) != (len(rois), parts, parts) or not shape[1] or shape[1] % 2:
                raise InvalidArgument(
                    f"trans must have shape ({len(rois)}, 2 * classes, {parts}, {parts}), not {shape}"
                )
            if self.output_dim % (shape[1] // 2):
                raise InvalidArgument(f"the {shape[1] // 2} classes of trans must divide output_dim {self.output_dim}")

    def _for_each_bin(self, cells: Tensor, like: Tensor) -> Tensor:
        """From a square on the last two axes, the cell in which each bin of a region begins."""
        chosen = ((counting(self.pooled_size, like) * cells.shape[-1] + 0.5) / self.pooled_size).floor()
        return cells.take(chosen, axis=-2).take(chosen, axis=-1)

    def _positions(self, low: Tensor, high: Tensor, moves: Tensor, axis: int, length: int) -> tuple[Tensor, Tensor]:
        """Where the samples lie along an axis, as (classes, samples, bins), and how many in each bin count."""
        start = low.round() * self.spatial_scale - 0.5
        extent = ((high.round() + 1) * self.spatial_scale - 0.5 - start).clip(_LEAST_EXTENT, math.inf)
        size, samples = extent / self.pooled_size, self.sample_per_part
        numbers = view_as(counting(self.pooled_size, low), (self.pooled_size, *[1] * (1 - axis)))
        steps = view_as(counting(samples, low), (samples, 1, 1, 1)) * (size / samples)
        position = (numbers * size + start + moves * extent) + steps
        position = view_as(position, (len(moves), samples, math.prod(moves.shape[2:])))
        is_outside = (position < -0.5) + (position > length - 0.5)
        position = replaced(position.clip(0, length - 1), position >= length - 1, length - 1)
        return replaced(position, is_outside, OUTSIDE), samples - is_outside.sum(1, keepdims=True)

    def expand(self, x: Tensor, rois: Tensor, *trans: Tensor) -> Tensor:
        self._check(x, rois, *trans)
        (batch, _, height, width), regions, group, side = x.shape, len(rois), self.group_size, self.pooled_size
        samples, bins = self.sample_per_part, regions * side * side
        image, left, top, right, bottom = view_as(stop_gradient(widened(rois)), (regions, 5, 1)).split(5, axis=1)
        moves = widened(trans[0]) * self.trans_std if trans else zeros((regions, 2, 1, 1), x.ctx, image.dtype)
        classes = moves.shape[1] // 2
        moves = view_as(self._for_each_bin(moves, image), (regions, classes, 2, side, side))
        along_x, along_y = moves.transpose((1, 2, 0, 3, 4)).split(2, axis=1)
        xs, columns = self._positions(left, right, along_x, 1, width)
        ys, rows = self._positions(top, bottom, along_y, 0, height)
        square = classes, samples, samples, bins
        points = concat(xs.expand_dims(1).broadcast_to(square), ys.expand_dims(2).broadcast_to(square), dim=1)
        # Each class becomes one image, with a layer for every cell of the group in every image of the batch.
        layers = view_as(arange(batch * group**2, ctx=x.ctx, dtype=INT64), (batch, group, group))
        try:
            layers = self._for_each_bin(layers, image).take(view_as(image, (regions,)), mode="raise")
        except MXNetError as error:
            raise InvalidArgument(f"the first column of rois must name one of the {batch} images ({error})") from None
        planes = view_as(widened(x), (batch, self.output_dim, group**2 * height * width)).swapaxes(0, 1)
        values = sample_at(
            view_as(planes, (classes, self.output_dim // classes, batch * group**2, height, width)),
            view_as(points, (classes, 2, samples**2 * bins)),
            view_as(layers, (bins,)).tile(samples**2),
        )
        totals = view_as(values, (*values.shape[:2], samples**2, bins)).sum(2)
        means = view_as(totals / (rows * columns).clip(1, math.inf), (self.output_dim, regions, side, side))
        return means.swapaxes(0, 1).astype(x.dtype, copy=False)


@builds("_contrib_DeformablePSROIPooling")
def deformable_psroi_pooling(
    data: T = OMITTED,
    rois: T = OMITTED,
    trans: T | None = None,
    spatial_scale: float = OMITTED,
    output_dim: int = OMITTED,
    group_size: int = OMITTED,
    pooled_size: int = OMITTED,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float = 0.0,
    no_trans: bool = False,
    **common: Unpack[Common],
) -> T:
    """Average bilinear samples in `pooled_size` by `pooled_size` movable bins of each region.

    A row of `rois` is `(image, x1, y1, x2, y2)`; the corners are rounded, and multiplied by `spatial_scale`. Each of
    the `output_dim` outputs has a square of `group_size` channels of `data`, and a bin reads the one at its own place.
    A bin has `sample_per_part` samples along each axis, of which those off the image do not count. Unless `no_trans`
    is set, `trans` is (regions, 2 * classes, part_size, part_size), and moves the bins along x and y by `trans_std`
    times the region's size. The classes share the outputs equally. A `part_size` of 0 means `pooled_size`.
    """
    name = "DeformablePSROIPooling"
    counts = {"output_dim": output_dim, "group_size": group_size, "pooled_size": pooled_size}
    op = _DeformablePooling(
        spatial_scale=as_scale(spatial_scale, name),
        part_size=as_int(part_size, f"{name}: part_size") and as_count(part_size, f"{name}: part_size"),
        sample_per_part=as_count(sample_per_part, f"{name}: sample_per_part"),
        trans_std=as_float(trans_std, f"{name}: trans_std"),
        no_trans=as_bool(no_trans, f"{name}: no_trans"),
        **{key: as_count(value, f"{name}: {key}") for key, value in counts.items()},
    )
    if op.no_trans and trans is not None:
        raise InvalidArgument(f"{name}: got trans although no_trans is set")
    return apply(op, (data, rois) if op.no_trans else (data, rois, trans), common)
