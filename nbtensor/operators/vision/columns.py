"""`im2col` and `col2im`, each of which is the gradient of the other."""

import math
from typing import Unpack

from nbtensor.core.arguments import Shape, ShapeLike
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.vision.hosted import Hosted
from nbtensor.operators.vision.sliding import LAYOUTS, as_kernel, per_axis, window_counts, window_fields
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.columns import fold, unfold
from nbtensor_ops.windows import Window


class _Columns(Hosted):
    kernel: Shape
    stride: Shape
    dilate: Shape
    pad: Shape

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.stride, self.dilate, self.pad)


class _Unfold(_Columns):
    name = "im2col"

    def infer_shape(self, x: Spec) -> Shape:
        rank = len(self.kernel)
        if x.ndim != rank + 2:
            raise InvalidArgument(
                f"a {rank}-d window needs data with the axes {LAYOUTS[rank][0]}, not of shape {x.shape}"
            )
        return x.shape[0], x.shape[1] * math.prod(self.kernel), math.prod(window_counts(self.window, x.shape[2:]))

    def compute(self, x: Buffer) -> Buffer:
        return unfold(x, self.window, window_counts(self.window, x.shape[2:]))

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [apply1(_Fold(output_size=x.shape[2:], **self.window._asdict()), densely(grad))]


class _Fold(_Columns):
    name = "col2im"
    output_size: Shape

    def infer_shape(self, x: Spec) -> Shape:
        taps, windows = math.prod(self.kernel), math.prod(window_counts(self.window, self.output_size))
        if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != windows:
            raise InvalidArgument(f"needs data of shape (batch, channels * {taps}, {windows}), not {x.shape}")
        return (x.shape[0], x.shape[1] // taps, *self.output_size)

    def compute(self, x: Buffer) -> Buffer:
        return fold(x, self.window, window_counts(self.window, self.output_size), self.output_size)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [apply1(_Unfold(**self.window._asdict()), densely(grad))]


@builds()
def im2col(
    data: T = OMITTED,
    kernel: ShapeLike = OMITTED,
    stride: ShapeLike = (),
    dilate: ShapeLike = (),
    pad: ShapeLike = (),
    **common: Unpack[Common],
) -> T:
    """The windows of a convolution as columns: (batch, channels, *spatial) gives (batch, channels * taps, windows)."""
    return apply1(_Unfold(**window_fields("im2col", kernel, stride, dilate, pad)), data, common)


@builds()
def col2im(
    data: T = OMITTED,
    output_size: ShapeLike = OMITTED,
    kernel: ShapeLike = OMITTED,
    stride: ShapeLike = (),
    dilate: ShapeLike = (),
    pad: ShapeLike = (),
    **common: Unpack[Common],
) -> T:
    """Put the columns of `im2col` back on images whose spatial shape is `output_size`, adding where they overlap."""
    fields, size = window_fields("col2im", kernel, stride, dilate, pad), as_kernel(output_size, "col2im: output_size")
    size = per_axis(size, "col2im: output_size", len(fields["kernel"]), 1)
    return apply1(_Fold(output_size=size, **fields), data, common)
