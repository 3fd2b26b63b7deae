"""Correlation, the layer with which FlowNet matches two images."""

from typing import Unpack

from nbtensor.core.arguments import Shape, as_bool, as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds
from nbtensor.core.spec import Spec, common_shape
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.vision.borders import check_images, pad
from nbtensor.operators.vision.hosted import Hosted, HostedGradient
from nbtensor.operators.vision.pooling import window_sums
from nbtensor.operators.vision.sliding import as_count, widened, window_counts, within_reach
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.displacements import compare, compare_gradients
from nbtensor_ops.windows import Window


class _Compare(Hosted):
    name = "_compare_displaced"
    side: int
    step: int
    multiplies: bool

    def infer_shape(self, a: Spec, b: Spec) -> Shape:
        return (a.shape[0], self.side**2, *a.shape[2:])

    def compute(self, a: Buffer, b: Buffer) -> Buffer:
        return compare(a, b, self.side, self.step, self.multiplies)

    def gradient(self, step: Step, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        return list(apply(_CompareGradients(**self.attributes()), (densely(grad), a, b)))


class _CompareGradients(HostedGradient):
    name = "_compare_displaced_gradients"
    side: int
    step: int
    multiplies: bool

    def output_names(self) -> tuple[str, ...]:
        return ("first", "second")

    def infer_shape(self, grad: Spec, a: Spec, b: Spec) -> list[Shape]:
        return [a.shape, b.shape]

    def compute(self, grad: Buffer, a: Buffer, b: Buffer) -> list[Buffer]:
        return compare_gradients(grad, a, b, self.side, self.step, self.multiplies)


def _with_margin(x: Tensor, margin: int) -> Tensor:
    """Images with so many zeros added at each edge, or with a negative `margin` so many pixels cut off."""
    if margin < 0:
        return x.slice((None, None, -margin, -margin), (None, None, margin, margin))
    return pad(x, "constant", (0,) * 4 + (margin,) * 4) if margin else x


class _Correlation(Op):
    name = "Correlation"
    input_names = ("data1", "data2")
    float_only = True
    kernel_size: int
    max_displacement: int
    stride1: int
    stride2: int
    pad_size: int
    is_multiply: bool

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[:] = [unify(*inputs)] * 2

    def expand(self, first: Tensor, second: Tensor) -> Tensor:
        check_images(first)
        _, channels, *size = common_shape([first._spec, second._spec])
        margin, radius = self.pad_size - self.max_displacement, self.max_displacement // self.stride2
        if not channels or min(size) + 2 * margin < self.kernel_size:
            raise InvalidArgument(
                f"data of shape {first.shape} with pad_size {self.pad_size} is too small for kernel_size "
                f"{self.kernel_size} and max_displacement {self.max_displacement}"
            )
        a, b = _with_margin(widened(first), margin), _with_margin(widened(second), margin + radius * self.stride2)
        out = apply2(_Compare(side=2 * radius + 1, step=self.stride2, multiplies=self.is_multiply), a, b)
        factor = 1 / (channels * self.kernel_size**2)
        window = Window((self.kernel_size,) * 2, (self.stride1,) * 2, (1, 1), (0, 0))
        is_pointwise = self.kernel_size == self.stride1 == 1
        out = out * factor if is_pointwise else window_sums(out, window, window_counts(window, a.shape[2:]), factor)
        return out.astype(first.dtype, copy=False)


@builds("Correlation")
def correlation(
    data1: T = OMITTED,
    data2: T = OMITTED,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
    **common: Unpack[Common],
) -> T:
    """Compare square patches of `data1` with displaced patches of `data2`, both padded with `pad_size` zeros.

    Patches are `stride1` apart. Each output channel stands for one displacement, a multiple of `stride2` along each
    axis up to `max_displacement`. It holds the mean product, or without `is_multiply` the mean absolute difference.
    """
    counts = {"kernel_size": kernel_size, "stride1": stride1, "stride2": stride2}
    sizes = {key: as_count(value, f"Correlation: {key}") for key, value in counts.items()}
    for key, value in {"max_displacement": max_displacement, "pad_size": pad_size}.items():
        sizes[key] = as_int(value, f"Correlation: {key}")
        if sizes[key] < 0:
            raise InvalidArgument(f"Correlation: {key} must not be negative, but is {value}")
    within_reach(tuple(sizes.values()), "Correlation: one of the sizes")
    if sizes["kernel_size"] % 2 == 0:
        raise InvalidArgument(f"Correlation: kernel_size must be odd, so that a patch has a centre, not {kernel_size}")
    op = _Correlation(is_multiply=as_bool(is_multiply, "Correlation: is_multiply"), **sizes)
    return apply2(op, data1, data2, common)
