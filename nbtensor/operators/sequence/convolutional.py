"""The two convolutions of a convolutional recurrent cell, which `rnn` and `gluon.contrib.rnn` share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import Shape, ShapeLike, as_choice, as_ints, as_shape
from nbtensor.core.array import T
from nbtensor.core.errors import InvalidArgument
from nbtensor.operators.sequence.cells import named
from nbtensor.operators.vision.convolution import convolution
from nbtensor.operators.vision.sliding import LAYOUTS, per_axis, window_counts
from nbtensor_ops.windows import Window


class Convolutions(NamedTuple):
    """The windows on the input and on the state, and the channels of each. Make one with `convolutions_of`."""

    i2h: Window
    h2h: Window
    layout: str
    in_channels: int
    units: int
    size: Shape  # the state's spatial shape

    @property
    def axis(self) -> int:
        """The axis of the channels."""
        return self.layout.index("C")

    def laid_out(self, first: int, channels: int, size: Shape) -> Shape:
        """The shape of images, or of a weight, in this layout."""
        return (first, channels, *size) if self.axis == 1 else (first, *size, channels)

    def state_info(self, batch_size: int, count: int) -> list[dict[str, Any]]:
        """The `shape` and `__layout__` of `count` states."""
        shape = self.laid_out(batch_size, self.units, self.size)
        return [{"shape": shape, "__layout__": self.layout} for _ in range(count)]

    def project(self, x: T, state: T, parameters: Sequence[T], gates: int, prefix: str | None) -> tuple[T, T]:
        """`i2h` and `h2h`, from the parameters: the weights of each, then their biases."""
        shared: dict[str, Any] = {"num_filter": gates * self.units, "layout": self.layout}
        return (
            convolution(x, parameters[0], parameters[2], **self.i2h._asdict(), **shared, **named(prefix, "i2h")),
            convolution(state, parameters[1], parameters[3], **self.h2h._asdict(), **shared, **named(prefix, "h2h")),
        )


def convolutions_of(rank: int, sample_shape: ShapeLike, units: int, layout: str, **sizes: ShapeLike) -> Convolutions:
    """Check a cell's arguments. `sample_shape` is that of one input, and `sizes` has `i2h_kernel` and the like."""

    def along_axes(key: str, least: int = 1) -> Shape:
        numbers = as_ints(sizes.get(key, least), key)
        return per_axis(numbers * rank if len(numbers) == 1 else numbers, key, rank, least)

    shape, layout = as_shape(sample_shape, "input_shape"), as_choice(layout, "conv_layout", LAYOUTS[rank])
    channels, size = (shape[:1], shape[1:]) if layout[1] == "C" else (shape[-1:], shape[:-1])
    if len(size) != rank or not all(size):
        raise InvalidArgument(f"input_shape must give the sizes along {layout[1:]}, but gives {shape}")
    i2h = Window(along_axes("i2h_kernel"), along_axes("i2h_stride"), along_axes("i2h_dilate"), along_axes("i2h_pad", 0))
    h2h = Window(along_axes("h2h_kernel"), (1,) * rank, along_axes("h2h_dilate"), ())
    if not all(taps % 2 for taps in h2h.kernel):
        raise InvalidArgument(f"h2h_kernel must be odd, so that the state keeps its shape, but is {h2h.kernel}")
    h2h = h2h._replace(pad=tuple([span // 2 for span in h2h.spans()]))
    return Convolutions(i2h, h2h, layout, channels[0], units, window_counts(i2h, size))
