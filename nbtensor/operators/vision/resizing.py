"""Changing the resolution of (batch, channels, height, width) images."""

from collections.abc import Callable
from typing import ClassVar, Unpack

import numpy as np

from nbtensor.core.arguments import Shape, ShapeLike, as_bool, as_choice, as_float, as_int, as_ints
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds
from nbtensor.operators.elementwise.binary import count_inputs, sum_of
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.shape.broadcasting import repeat
from nbtensor.operators.shape.creation import arange, zeros
from nbtensor.operators.shape.joining import concat
from nbtensor.operators.shape.reshaping import move_axis, view_as
from nbtensor.operators.vision.borders import check_images
from nbtensor.operators.vision.convolution import deconvolution
from nbtensor.operators.vision.pooling import pooling
from nbtensor.operators.vision.sliding import as_count, per_axis, widened, within_reach
from nbtensor_ops.windows import MAX_EXTENT


class _UpSampling(Op):
    name = "UpSampling"
    input_names = ("data", "weight")
    scale: int
    num_filter: int
    sample_type: str
    multi_input_mode: str
    num_args: int

    def _kernel(self) -> Shape:
        return (2 * self.scale - self.scale % 2,) * 2

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if self.sample_type == "bilinear":
            channels = inputs[0][1] if inputs[0] and len(inputs[0]) == 4 else self.num_filter
            inputs[1] = unify(inputs[1], (channels, 1, *self._kernel()))

    def expand(self, *inputs: Tensor) -> Tensor:
        check_images(*inputs)
        if self.sample_type == "bilinear":
            return self._bilinear(*inputs)
        height, width = within_reach(tuple([length * self.scale for length in inputs[0].shape[2:]]), "the output size")
        parts = []
        for x in inputs:
            factor = height // (x.shape[2] or 1)
            if (x.shape[2] * factor, x.shape[3] * factor) != (height, width):
                raise InvalidArgument(f"no whole scale takes images of size {x.shape[2:]} to {(height, width)}")
            parts.append(repeat(repeat(x, factor, 3), factor, 2))
        if len(parts) == 1:
            return parts[0]
        return sum_of(parts) if self.multi_input_mode == "sum" else concat(*parts, dim=1)

    def _bilinear(self, x: Tensor, weight: Tensor) -> Tensor:
        channels, stride, pad = x.shape[1], (self.scale,) * 2, (self.scale // 2,) * 2
        if self.num_filter not in (0, channels):
            raise InvalidArgument(f"num_filter {self.num_filter} must equal the data's {channels} channels")
        return deconvolution(x, weight, None, self._kernel(), stride, pad=pad, num_filter=channels, num_group=channels)


@builds("UpSampling")
def up_sampling(
    *inputs: T,
    data: T | None = None,
    weight: T | None = None,
    scale: int = OMITTED,
    num_filter: int = 0,
    sample_type: str = OMITTED,
    multi_input_mode: str = "concat",
    num_args: int | None = None,
    workspace: int = 512,
    **common: Unpack[Common],
) -> T:
    """Enlarge images `scale` times.

    `nearest` repeats pixels. It takes further inputs to the size of the first one's result, and joins them
    by `concat` or `sum`. `bilinear` is a depthwise `Deconvolution` with a weight of shape (channels, 1, k, k),
    where `k = 2 * scale - scale % 2`. `workspace` is a tuning hint, and unused.
    """
    arrays: list[T | None] = [x for x in (data, *inputs, weight) if x is not None]
    if as_choice(sample_type, "UpSampling: sample_type", ("nearest", "bilinear")) == "nearest":
        if weight is not None:
            raise InvalidArgument("UpSampling: got a weight although sample_type is 'nearest'")
        count = count_inputs("UpSampling", arrays, num_args)
    else:
        # MXNet's count may or may not include the weight.
        as_choice(num_args, "UpSampling: num_args", (None, 1, 2))
        count = as_choice(len(arrays), "UpSampling: the number of inputs", (1, 2))
        arrays, count = arrays + [None] * (2 - count), 2
    op = _UpSampling(
        scale=as_count(scale, "UpSampling: scale"),
        num_filter=as_int(num_filter, "UpSampling: num_filter"),
        sample_type=sample_type,
        multi_input_mode=as_choice(multi_input_mode, "UpSampling: multi_input_mode", ("concat", "sum")),
        num_args=count,
    )
    return apply(op, arrays, common)


def _check_pixels(x: Tensor) -> None:
    check_images(x)
    if not all(x.shape[1:]):
        raise InvalidArgument(f"the images of shape {x.shape} are empty")


def _by_axis(resize: Callable[[Tensor, int, int], Tensor], x: Tensor, size: Shape) -> Tensor:
    """Images of `size`, from `resize(images, axis, count)`. Nothing on the way is larger than both ends."""
    out = widened(x)
    for axis in (2, 3) if size[1] > x.shape[3] and size[0] < x.shape[2] else (3, 2):
        out = resize(out, axis, size[axis - 2])
    return out.astype(x.dtype, copy=False)


_PARITY_MODES = {"to_even_down": (0, -1), "to_even_up": (0, 1), "to_odd_down": (1, -1), "to_odd_up": (1, 1)}


class _BilinearResize(Op):
    name = "_contrib_BilinearResize2D"
    input_names = ("data", "like")
    free_inputs = follows_data = (1,)
    float_only = True
    height: int
    width: int
    scale_height: float | None
    scale_width: float | None
    mode: str
    align_corners: bool

    def _length(self, length: int, given: int, scale: float | None) -> int:
        if self.mode in _PARITY_MODES:
            parity, change = _PARITY_MODES[self.mode]
            return length if length % 2 == parity else length + change
        if scale is None:
            return given
        odd = length % 2 if self.mode == "odd_scale" else 0
        if length * scale > MAX_EXTENT:
            raise InvalidArgument(f"the scale {scale} is too large: the limit is 2**60 pixels along each axis")
        return int(np.float32(length - odd) * np.float32(scale)) + odd  # MXNet rounds the product to float32

    def _resized(self, x: Tensor, axis: int, count: int) -> Tensor:
        length = x.shape[axis]
        if count == length:
            return x
        index = arange(count, ctx=x.ctx, dtype="float64")
        if self.align_corners or count == 1:  # MXNet gives a single pixel the first one's value
            position = index * (length - 1) / max(count - 1, 1)
        else:
            position = (((2 * index + 1) * length - count) / (2 * count)).clip(0, length - 1)
        below, above = position.floor(), position.ceil()
        # A position that is on a pixel takes half of it twice, since no share of an infinite neighbour is zero.
        share = view_as(position - below + 0.5 * (1 - (above - below)), (count,) + (1,) * (3 - axis))
        return x.take(below, axis) * (1 - share).astype(x.dtype) + x.take(above, axis) * share.astype(x.dtype)

    def expand(self, x: Tensor, *like: Tensor) -> Tensor:
        _check_pixels(x)
        check_images(*like)
        height = like[0].shape[2] if like else self._length(x.shape[2], self.height, self.scale_height)
        width = like[0].shape[3] if like else self._length(x.shape[3], self.width, self.scale_width)
        if min(height, width) < 1:
            raise InvalidArgument(f"cannot resize images of size {x.shape[2:]} to {(height, width)}")
        return _by_axis(self._resized, x, within_reach((height, width), "the output size"))


@builds("_contrib_BilinearResize2D")
def bilinear_resize(
    data: T = OMITTED,
    like: T | None = None,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
    **common: Unpack[Common],
) -> T:
    """Resize images by linear interpolation, between pixel centres that meet at the corners if `align_corners`.

    In mode `size` each length is scaled if it has a scale, and otherwise given. `odd_scale` takes an odd length `n`
    to `(n - 1) * scale + 1`. `like` uses the size of that input. `to_even_down`, `to_even_up`, `to_odd_down` and
    `to_odd_up` change a length by at most 1.
    """
    name = "BilinearResize2D"
    op = _BilinearResize(
        height=as_count(height, f"{name}: height"),
        width=as_count(width, f"{name}: width"),
        scale_height=None if scale_height is None else as_float(scale_height, f"{name}: scale_height"),
        scale_width=None if scale_width is None else as_float(scale_width, f"{name}: scale_width"),
        mode=as_choice(mode, f"{name}: mode", ("size", "odd_scale", "like", *_PARITY_MODES)),
        align_corners=as_bool(align_corners, f"{name}: align_corners"),
    )
    if mode == "odd_scale" and None in (scale_height, scale_width):
        raise InvalidArgument(f"{name}: mode 'odd_scale' needs scale_height and scale_width")
    if not all(scale is None or 0 < scale < np.inf for scale in (op.scale_height, op.scale_width)):
        raise InvalidArgument(f"{name}: the scales must be positive and finite, not {scale_height} and {scale_width}")
    if like is not None and mode != "like":
        raise InvalidArgument(f"{name}: got the input 'like' although mode is {mode!r}")
    return apply(op, (data, like) if mode == "like" else (data,), common)


class _AdaptiveAverage(Op):
    name = "_contrib_AdaptiveAvgPooling2D"
    float_only = True
    output_size: Shape

    def _averaged(self, x: Tensor, axis: int, count: int) -> Tensor:
        """The means of `count` spans of an axis."""
        length, lines = x.shape[axis], move_axis(x, axis, 0)
        cell = view_as(arange(count, ctx=x.ctx, dtype="float64"), (count, 1))
        start, stop = (cell * length / count).floor(), ((cell + 1) * length / count).ceil()
        pixel = start + arange(-(-length // count) + 1, ctx=x.ctx, dtype="float64")
        # Shorter spans are filled up from a line of zeros, since no weight would cancel an infinite pixel.
        lines = concat(lines, zeros((1, *lines.shape[1:]), x.ctx, x.dtype), dim=0)
        terms = lines.take(pixel + length * (pixel - stop + 1).relu(), 0, "clip")
        return move_axis((terms / view_as(stop - start, (count, 1, 1, 1, 1)).astype(x.dtype)).sum(1), 0, axis)

    def expand(self, x: Tensor) -> Tensor:
        _check_pixels(x)
        height, width = self.output_size
        if x.shape[2] % height == 0 and x.shape[3] % width == 0:
            cell = (x.shape[2] // height, x.shape[3] // width)
            return pooling(x, cell, "avg", global_pool=height == width == 1, stride=cell)
        return _by_axis(self._averaged, x, self.output_size)


@builds("_contrib_AdaptiveAvgPooling2D")
def adaptive_avg_pooling(data: T = OMITTED, output_size: ShapeLike = (), **common: Unpack[Common]) -> T:
    """Divide images into `output_size` equal cells (by default one), and average the pixels that each touches."""
    what = "AdaptiveAvgPooling2D: output_size"
    size = as_ints(output_size, what)
    return apply1(
        _AdaptiveAverage(output_size=per_axis(size * 2 if len(size) == 1 else size, what, 2, 1)), data, common
    )


class _DepthToSpace(Op):
    name = "depth_to_space"
    order: ClassVar[Shape] = (0, 3, 4, 1, 5, 2)
    block_size: int

    def _shapes(self, batch: int, channels: int, height: int, width: int) -> tuple[Shape, Shape]:
        """The six axes that `order` permutes, and the result's four."""
        block, depth = self.block_size, channels // self.block_size**2
        if channels % block**2:
            raise InvalidArgument(f"the square of block_size {block} must divide the data's {channels} channels")
        return (batch, block, block, depth, height, width), (batch, depth, height * block, width * block)

    def expand(self, x: Tensor) -> Tensor:
        check_images(x)
        blocks, shape = self._shapes(*x.shape)
        return view_as(view_as(x, blocks).transpose(self.order), shape)


class _SpaceToDepth(_DepthToSpace):
    name = "space_to_depth"
    order = (0, 3, 5, 1, 2, 4)

    def _shapes(self, batch: int, channels: int, height: int, width: int) -> tuple[Shape, Shape]:
        block, rows, columns = self.block_size, height // self.block_size, width // self.block_size
        if height % block or width % block:
            raise InvalidArgument(f"block_size {block} must divide the image size {(height, width)}")
        return (batch, channels, rows, block, columns, block), (batch, channels * block**2, rows, columns)


@builds()
def depth_to_space(data: T = OMITTED, block_size: int = OMITTED, **common: Unpack[Common]) -> T:
    """Turn each pixel into a square block. The channel axis is read as (row in block, column in block, channel)."""
    return apply1(_DepthToSpace(block_size=as_count(block_size, "depth_to_space: block_size")), data, common)


@builds()
def space_to_depth(data: T = OMITTED, block_size: int = OMITTED, **common: Unpack[Common]) -> T:
    """The inverse of `depth_to_space`."""
    return apply1(_SpaceToDepth(block_size=as_count(block_size, "space_to_depth: block_size")), data, common)
