"""Adding and removing the borders of images: Pad and Crop."""

from typing import Unpack

from nbtensor.core.arguments import Shape, ShapeLike, as_bool, as_choice, as_float, as_ints, fit_number
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, builds
from nbtensor.operators.elementwise.binary import count_inputs
from nbtensor.operators.shape.broadcasting import stretch
from nbtensor.operators.shape.creation import full
from nbtensor.operators.shape.joining import concat
from nbtensor.operators.shape.slicing import along, take_region
from nbtensor.operators.vision.sliding import per_axis


def check_images(*arrays: Tensor) -> None:
    """Check that each array is (batch, channels, height, width)."""
    for x in arrays:
        if x.ndim != 4:
            raise InvalidArgument(f"needs data with the axes NCHW, not of shape {x.shape}")


class _Pad(Op):
    name = "Pad"
    mode: str
    pad_width: Shape
    constant_value: float

    def _border(self, x: Tensor, axis: int, width: int, is_leading: bool) -> Tensor:
        length, shape = x.shape[axis], (*x.shape[:axis], width, *x.shape[axis + 1 :])
        if self.mode == "constant":
            return full(shape, fit_number(self.constant_value, x._spec.dtype), x.ctx, x.dtype)
        if length <= (width if self.mode == "reflect" else 0):
            raise InvalidArgument(f"axis {axis} has size {length}, too small for {self.mode} padding of {width}")
        if self.mode == "edge":
            edge = range(1) if is_leading else range(length - 1, length)
            return stretch(take_region(x, along(x.shape, axis, edge)), shape)
        mirrored = range(width, 0, -1) if is_leading else range(length - 2, length - 2 - width, -1)
        return take_region(x, along(x.shape, axis, mirrored))

    def expand(self, x: Tensor) -> Tensor:
        if len(self.pad_width) != 2 * x.ndim:
            raise InvalidArgument(f"pad_width needs two numbers for each axis of {x.shape}, not {self.pad_width}")
        for axis in reversed(range(x.ndim)):
            before, after = self.pad_width[2 * axis : 2 * axis + 2]
            leading = [self._border(x, axis, before, True)] if before else []
            trailing = [self._border(x, axis, after, False)] if after else []
            x = concat(*leading, x, *trailing, dim=axis) if before or after else x
        return x


@builds("Pad", "pad")
def pad(
    data: T = OMITTED,
    mode: str = OMITTED,
    pad_width: ShapeLike = OMITTED,
    constant_value: float = 0.0,
    **common: Unpack[Common],
) -> T:
    """Extend each axis with a `constant`, its `edge` element, or its elements `reflect`ed about that one.

    `pad_width` is flat: the widths before and after the first axis, then those of the second, and so on.
    """
    op = _Pad(
        mode=as_choice(mode, "Pad: mode", ("constant", "edge", "reflect")),
        pad_width=as_ints(pad_width, "Pad: pad_width"),
        constant_value=as_float(constant_value, "Pad: constant_value"),
    )
    if min(op.pad_width, default=-1) < 0:
        raise InvalidArgument(f"Pad: pad_width must be widths of at least 0, not {pad_width!r}")
    return apply1(op, data, common)


class _Crop(Op):
    name = "Crop"
    input_names = ("data", "crop_like")
    free_inputs = follows_data = (1,)
    num_args: int
    offset: Shape
    h_w: Shape
    center_crop: bool

    def expand(self, x: Tensor, *like: Tensor) -> Tensor:
        check_images(x, *like)
        size = like[0].shape[2:] if like else self.h_w
        slack = [length - wanted for length, wanted in zip(x.shape[2:], size, strict=True)]
        offset = tuple([room // 2 for room in slack]) if self.center_crop else self.offset
        if not all(0 <= start <= room for start, room in zip(offset, slack, strict=True)):
            raise InvalidArgument(f"a crop of size {size} at {offset} does not fit in images of size {x.shape[2:]}")
        spans = [range(start, start + length) for start, length in zip(offset, size, strict=True)]
        return take_region(x, (*map(range, x.shape[:2]), *spans))


@builds("Crop")
def crop(
    *inputs: T,
    data: T | None = None,
    crop_like: T | None = None,
    offset: ShapeLike = (0, 0),
    h_w: ShapeLike = (0, 0),
    center_crop: bool = False,
    num_args: int | None = None,
    **common: Unpack[Common],
) -> T:
    """Cut images to the height and width of a second input, or else to `h_w`, from `offset` or around the centre."""
    arrays = [x for x in (data, *inputs, crop_like) if x is not None]
    op = _Crop(
        num_args=as_choice(count_inputs("Crop", arrays, num_args), "Crop: the number of inputs", (1, 2)),
        offset=per_axis(offset, "Crop: offset", 2, 0),
        h_w=per_axis(h_w, "Crop: h_w", 2, 1 if len(arrays) == 1 else 0),
        center_crop=as_bool(center_crop, "Crop: center_crop"),
    )
    return apply(op, arrays, common)
