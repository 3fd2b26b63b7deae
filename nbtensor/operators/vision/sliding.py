"""What convolution and pooling share: window arguments, layouts and the precision that they compute in."""

from collections.abc import Callable
from typing import Any

from nbtensor.core.arguments import FLOAT16, FLOAT32, Shape, as_choice, as_int, as_ints
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import Op, PartialShape
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.shape.reshaping import move_axis
from nbtensor_ops.windows import MAX_EXTENT, Window

# For each number of spatial axes, the layouts with the channels first and last.
LAYOUTS = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def as_count(value: Any, what: str) -> int:
    """A whole number of at least 1."""
    if as_int(value, what) < 1:
        raise InvalidArgument(f"{what} must be at least 1, not {value}")
    return int(value)


def within_reach(sizes: Shape, what: str) -> Shape:
    """Sizes along axes, none so large that a position would overflow."""
    if max(sizes) > MAX_EXTENT:
        raise InvalidArgument(f"{what} {sizes} is too large: the limit is 2**60 along each axis")
    return sizes


def as_kernel(sizes: Any, what: str) -> Shape:
    """The size of a window along each of one to three axes."""
    kernel = as_ints(sizes, what)
    if len(kernel) not in LAYOUTS or min(kernel) < 1:
        raise InvalidArgument(f"{what} must be one to three sizes of at least 1, not {sizes!r}")
    return within_reach(kernel, what)


def per_axis(values: Any, what: str, rank: int, least: int) -> Shape:
    """One number for each spatial axis. `least` is both the smallest allowed and the default."""
    numbers = as_ints(values, what) or (least,) * rank
    if len(numbers) != rank or min(numbers) < least:
        raise InvalidArgument(f"{what} must have a number of at least {least} for each of {rank} axes, not {values!r}")
    return within_reach(numbers, what)


def window_fields(name: str, kernel: Any, stride: Any, dilate: Any, pad: Any) -> dict[str, Shape]:
    """The checked fields of a `Window`, for the operator `name`."""
    kernel = as_kernel(kernel, f"{name}: kernel")
    others = {"stride": (stride, 1), "dilate": (dilate, 1), "pad": (pad, 0)}
    return {"kernel": kernel} | {
        key: per_axis(value, f"{name}: {key}", len(kernel), least) for key, (value, least) in others.items()
    }


def window_counts(window: Window, size: Shape) -> Shape:
    """How many windows fit along each axis of a plane of `size`."""
    slack = [length + 2 * pad - span for length, pad, span in zip(size, window.pad, window.spans(), strict=True)]
    if min(slack) < 0:
        raise InvalidArgument(f"the kernel spans {window.spans()}, more than the input's {size} with pad {window.pad}")
    return tuple([room // step + 1 for room, step in zip(slack, window.stride, strict=True)])


def as_layout(layout: str | None, what: str, rank: int) -> str | None:
    """A layout for `rank` spatial axes, or None, which puts the channels first."""
    choice: str | None = as_choice(layout, what, (None, *LAYOUTS[rank]))
    return choice


def widened(x: Tensor) -> Tensor:
    """`x` in a dtype that the network kernels take: float16 becomes float32."""
    return x.astype(FLOAT32) if x._spec.dtype == FLOAT16 else x


class Sliding(Op):
    """An operator on (batch, channels, *spatial) data, which `layout` may store with the channels last."""

    layout: str | None = None

    @property
    def channels_last(self) -> bool:
        """Whether the channels are the last axis of the data, and of any weight."""
        return self.layout is not None and self.layout.endswith("C")

    def standard_shape(self, shape: Shape) -> Shape:
        """A shape in this layout, with the channels moved to axis 1."""
        return (shape[0], shape[-1], *shape[1:-1]) if self.channels_last else shape

    def stored_shape(self, shape: Shape) -> Shape:
        """The inverse of `standard_shape`."""
        return (shape[0], *shape[2:], shape[1]) if self.channels_last else shape

    def standard(self, x: Tensor) -> Tensor:
        """`x` as kernels take it."""
        return widened(move_axis(x, x.ndim - 1, 1) if self.channels_last else x)

    def stored(self, out: Tensor, x: Tensor) -> Tensor:
        """A kernel's result in the layout and dtype of the data `x`."""
        return (move_axis(out, 1, out.ndim - 1) if self.channels_last else out).astype(x.dtype, copy=False)

    def check_rank(self, shape: Shape, rank: int) -> None:
        """Check that data of `shape` has `rank` spatial axes."""
        if len(shape) != rank + 2:
            layout = self.layout or LAYOUTS[rank][0]
            raise InvalidArgument(f"a {rank}-d window needs data with the axes {layout}, not of shape {shape}")

    def complete_output(
        self, data: Shape, outputs: list[PartialShape], channels: int, sizes: Callable[[Shape], Shape]
    ) -> Shape:
        """Fill in the output from `data`, a standard shape, and return `data` with the output's batch size."""
        spatial = sizes(data[2:]) if all(data[2:]) else (0,) * len(data[2:])
        out = outputs[0] = unify(outputs[0], self.stored_shape((data[0], channels, *spatial))) or ()
        return (out[0], *data[1:])
