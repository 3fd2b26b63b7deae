"""Convolutions whose taps move by learned offsets. The taps are sampled as columns, which a 1x1 convolution weighs."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

from nbtensor.core.arguments import Shape, ShapeLike, as_bool, as_choice
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import Keywords, apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds
from nbtensor.core.spec import expect_shape
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.shape.creation import full
from nbtensor.operators.shape.joining import concat
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.vision.borders import check_images
from nbtensor.operators.vision.convolution import Convolve
from nbtensor.operators.vision.grids import counting, sample_at
from nbtensor.operators.vision.sliding import as_count, widened, window_counts, window_fields
from nbtensor_ops.windows import Window

# A coordinate whose sample is zero, as are its gradients.
OUTSIDE = -2
_POINTWISE = Window((1, 1), (1, 1), (1, 1), (0, 0))


def replaced(x: Tensor, condition: Tensor, value: float) -> Tensor:
    """`x` with `value` wherever the condition holds."""
    return where(condition, full(x.shape, value, x.ctx, x.dtype), x)


class _DeformableConvolution(Op):
    name = "_contrib_DeformableConvolution"
    input_names: ClassVar[tuple[str, ...]] = ("data", "offset", "weight", "bias")
    float_only = True
    kernel: Shape
    stride: Shape
    dilate: Shape
    pad: Shape
    num_filter: int
    num_group: int
    num_deformable_group: int
    no_bias: bool
    layout: str | None

    def _shapes(self, data: Shape) -> dict[str, Shape]:
        """The shapes of the other inputs and of the output. A size of 0 in `data` makes those that follow from it 0."""
        for key in ("num_group", "num_deformable_group"):
            if data[1] % getattr(self, key):
                raise InvalidArgument(f"{key} {getattr(self, key)} must divide the data's {data[1]} channels")
        window, taps = Window(self.kernel, self.stride, self.dilate, self.pad), math.prod(self.kernel)
        size = window_counts(window, data[2:]) if all(data[2:]) else (0, 0)
        return {
            "offset": (data[0], 2 * taps * self.num_deformable_group, *size),
            "mask": (data[0], taps * self.num_deformable_group, *size),
            "weight": (self.num_filter, data[1] // self.num_group, *self.kernel),
            "bias": (self.num_filter,),
            "output": (data[0], self.num_filter, *size),
        }

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        shapes = self._shapes(unify(inputs[0], (0,) * 4) or ())
        inputs[1:] = [unify(shape, shapes[name]) for shape, name in zip(inputs[1:], self.input_names[1:], strict=False)]
        outputs[0] = unify(outputs[0], shapes["output"])

    def _bordered(self, position: Tensor, length: int) -> Tensor:
        """An image begins at its first pixel, and its last pixel extends up to the next whole number."""
        is_outside = (position < 0) + (position >= length)
        return replaced(replaced(position, position >= length - 1, length - 1), is_outside, OUTSIDE)

    def _positions(self, offset: Tensor, axis: int, length: int) -> Tensor:
        """Where the taps lie along an axis, given their offsets as (images, *kernel, *output size)."""
        taps, windows = [counting(offset.shape[at + axis], offset) for at in (1, 3)]
        taps = view_as(taps * self.dilate[axis] - self.pad[axis], (taps.size, *[1] * (3 - axis)))
        windows = view_as(windows * self.stride[axis], (windows.size, *[1] * (1 - axis)))
        return self._bordered(offset + (taps + windows), length)

    def expand(self, x: Tensor, *others: Tensor) -> Tensor:
        check_images(x)
        if not all(x.shape[2:]):
            raise InvalidArgument(f"the data of shape {x.shape} has an empty spatial axis")
        shapes, given = self._shapes(x.shape), dict(zip(self.input_names[1:], map(widened, others), strict=False))
        for name, array in given.items():
            expect_shape(array._spec, shapes[name], f"for data of shape {x.shape}, the {name}")
        (batch, channels, height, width), size, taps = x.shape, shapes["output"][2:], math.prod(self.kernel)
        images = batch * self.num_deformable_group
        along_y, along_x = view_as(given["offset"], (images, *self.kernel, 2, *size)).split(2, 3, squeeze_axis=True)
        rows = [self._positions(along_x, 1, width), self._positions(along_y, 0, height)]
        rows += [given["mask"]] if "mask" in given else []
        points = concat(*[view_as(row, (images, 1, taps * math.prod(size))) for row in rows], dim=1)
        planes = view_as(widened(x), (images, channels // self.num_deformable_group, 1, height, width))
        columns = view_as(sample_at(planes, points), (batch, channels * taps, *size))
        weight = view_as(given["weight"], (self.num_filter, channels // self.num_group * taps, 1, 1))
        inputs = (columns, weight) if self.no_bias else (columns, weight, given["bias"])
        out = apply(Convolve(window=_POINTWISE, groups=self.num_group, size=size), inputs)
        return out.astype(x.dtype, copy=False)


class _ModulatedDeformableConvolution(_DeformableConvolution):
    name = "_contrib_ModulatedDeformableConvolution"
    input_names = ("data", "offset", "mask", "weight", "bias")

    def _bordered(self, position: Tensor, length: int) -> Tensor:
        """An image fades out over one pixel. A tap that rests on the padding has no slope, at either end."""
        return replaced(position, position <= -1, OUTSIDE)


def _apply(
    kind: type[Op], inputs: Sequence[Any], window: Sequence[Any], counts: Sequence[Any], no_bias: Any, layout: Any,
    common: Keywords,
) -> Any:  # fmt: skip
    name = kind.name.removeprefix("_contrib_")
    fields, keys = window_fields(name, *window), ("num_filter", "num_group", "num_deformable_group")
    numbers = {key: as_count(count, f"{name}: {key}") for key, count in zip(keys, counts, strict=True)}
    no_bias, layout = as_bool(no_bias, f"{name}: no_bias"), as_choice(layout, f"{name}: layout", (None, "NCHW"))
    if len(fields["kernel"]) != 2:
        raise InvalidArgument(f"{name}: kernel must have a height and a width, but is {fields['kernel']}")
    if numbers["num_filter"] % numbers["num_group"]:
        raise InvalidArgument(f"{name}: num_group {counts[1]} must divide num_filter {counts[0]}")
    if no_bias and inputs[-1] is not None:
        raise InvalidArgument(f"{name}: got a bias although no_bias is set")
    return apply(kind(no_bias=no_bias, layout=layout, **fields, **numbers), inputs[:-1] if no_bias else inputs, common)


@builds("_contrib_DeformableConvolution")
def deformable_convolution(
    data: T = OMITTED,
    offset: T = OMITTED,
    weight: T = OMITTED,
    bias: T | None = None,
    kernel: ShapeLike = OMITTED,
    stride: ShapeLike = (),
    dilate: ShapeLike = (),
    pad: ShapeLike = (),
    num_filter: int = OMITTED,
    num_group: int = 1,
    num_deformable_group: int = 1,
    workspace: int = 1024,
    no_bias: bool = False,
    layout: str | None = None,
    **common: Unpack[Common],
) -> T:
    """A two-dimensional `Convolution` in which each tap of each window is moved, and interpolated bilinearly.

    `offset` has the output's height and width. Its channels hold a y and then an x, in pixels, for each tap of each of
    `num_deformable_group` groups of the data's channels. `workspace` is a tuning hint, and unused.
    """
    window, counts = (kernel, stride, dilate, pad), (num_filter, num_group, num_deformable_group)
    return _apply(_DeformableConvolution, (data, offset, weight, bias), window, counts, no_bias, layout, common)


@builds("_contrib_ModulatedDeformableConvolution")
def modulated_deformable_convolution(
    data: T = OMITTED,
    offset: T = OMITTED,
    mask: T = OMITTED,
    weight: T = OMITTED,
    bias: T | None = None,
    kernel: ShapeLike = OMITTED,
    stride: ShapeLike = (),
    dilate: ShapeLike = (),
    pad: ShapeLike = (),
    num_filter: int = OMITTED,
    num_group: int = 1,
    num_deformable_group: int = 1,
    workspace: int = 1024,
    no_bias: bool = False,
    im2col_step: int = 64,
    layout: str | None = None,
    **common: Unpack[Common],
) -> T:
    """A `DeformableConvolution` that also multiplies each tap by `mask`, which has half the channels of `offset`.

    Here the image fades to zero over one pixel beyond its edges. `workspace` and `im2col_step` are unused tuning hints.
    """
    window, counts = (kernel, stride, dilate, pad), (num_filter, num_group, num_deformable_group)
    inputs = data, offset, mask, weight, bias
    return _apply(_ModulatedDeformableConvolution, inputs, window, counts, no_bias, layout, common)
