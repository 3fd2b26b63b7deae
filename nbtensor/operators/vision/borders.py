"""Adding and removing the borders of images: Pad and Crop."""

import itertools
from typing import Any, Unpack

from nbtensor.core.arguments import Shape, ShapeLike, as_bool, as_choice, as_float, as_ints, fit_number
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.binary import count_inputs
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.shape.slicing import Region, take_region
from nbtensor.operators.vision.sliding import per_axis
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


def check_images(*arrays: Tensor) -> None:
    """Check that each array is (batch, channels, height, width)."""
    for x in arrays:
        if x.ndim != 4:
            raise InvalidArgument(f"needs data with the axes NCHW, not of shape {x.shape}")


class _Bordering(Op):
    mode: str
    pad_width: Shape

    def widths(self) -> list[tuple[int, int]]:
        return list(zip(self.pad_width[::2], self.pad_width[1::2], strict=True))

    def inside(self, padded: Shape) -> Region:
        return tuple([range(before, size - after) for size, (before, after) in zip(padded, self.widths(), strict=True)])


class _Pad(_Bordering):
    name = "Pad"
    constant_value: float

    def infer_shape(self, x: Spec) -> Shape:
        if len(self.pad_width) != 2 * x.ndim:
            raise InvalidArgument(f"pad_width needs two numbers for each axis of {x.shape}, not {self.pad_width}")
        for axis, (length, width) in enumerate(zip(x.shape, map(max, self.widths()), strict=True)):
            if width and self.mode != "constant" and length <= (width if self.mode == "reflect" else 0):
                raise InvalidArgument(f"axis {axis} has size {length}, too small for {self.mode} padding of {width}")
        return tuple([size + sum(widths) for size, widths in zip(x.shape, self.widths(), strict=True)])

    def _adds_constants(self) -> bool:
        return self.mode == "constant" and any(self.pad_width)

    def gives_mask(self, x: Spec) -> bool:
        return x.is_mask and not self._adds_constants()

    def __post_init__(self) -> None:
        self.key = _Pad, self.mode, self.pad_width, self.constant_value.hex()  # 0.0 equals -0.0, and NaN nothing

    @kernel(prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Any:
        value = fit_number(self.constant_value, x.dtype) if self._adds_constants() else 0
        return plan.backend.prepare_pad(x.shape, self.widths(), self.mode, value, x.dtype)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        if self.mode == "constant":
            return [take_region(grad, self.inside(grad.shape))]
        return [apply1(_FoldBorders(mode=self.mode, pad_width=self.pad_width), densely(grad))]


class _FoldBorders(_Bordering):
    """The gradient of `edge` and `reflect` padding: each border is added to the elements that it repeats."""

    name = "_fold_borders"

    def infer_shape(self, x: Spec) -> Shape:
        return tuple(map(len, self.inside(x.shape)))

    def _pieces(self, length: int, before: int, after: int) -> list[tuple[range, range]]:
        """The inside and the borders of one axis, each with the positions that it is added to."""
        if self.mode == "edge":
            leading, trailing = range(1), range(length - 1, length)
        else:
            leading, trailing = range(before, 0, -1), range(length - 2, length - 2 - after, -1)
        borders = (range(before), leading), (range(before + length, before + length + after), trailing)
        return [(range(before, before + length), range(length)), *[pair for pair in borders if pair[0]]]

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Buffer:
        backend, out = plan.backend, plan.backend.take_region(x, self.inside(x.shape))
        axes = [self._pieces(length, *widths) for length, widths in zip(plan.shape, self.widths(), strict=True)]
        for piece in itertools.islice(itertools.product(*axes), 1, None) if out.size else ():
            border, region = zip(*piece, strict=True)
            terms = backend.take_region(x, border)
            if repeated := tuple([axis for axis, span in enumerate(region) if len(span) < terms.shape[axis]]):
                terms = backend.reduce(formulas.add, terms, repeated)
            backend.put_region(out, region, terms, True)
        return out

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [pad(densely(grad), self.mode, self.pad_width)]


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
