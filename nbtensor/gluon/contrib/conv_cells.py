"""Cells whose inputs and states are images, and whose projections are convolutions."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from nbtensor import ndarray as nd
from nbtensor.core.arguments import ShapeLike
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.rnn.base_cell import HybridRecurrentCell
from nbtensor.gluon.rnn.cells import Shared, checked_activation, unnamed
from nbtensor.operators.sequence import cells
from nbtensor.operators.sequence.convolutional import convolutions_of
from nbtensor.operators.sequence.unrolling import checked_states
from nbtensor.operators.vision.sliding import LAYOUTS, as_count

_GATES = {"rnn": 1, "lstm": 4, "gru": 3}


class _ConvCell(HybridRecurrentCell):
    _rank: int
    _mode: str
    i2h_weight: Parameter

    def __init__(
        self, input_shape: Sequence[int], hidden_channels: int, i2h_kernel: ShapeLike, h2h_kernel: ShapeLike,
        i2h_pad: ShapeLike = 0, i2h_dilate: ShapeLike = 1, h2h_dilate: ShapeLike = 1,
        i2h_weight_initializer: InitLike = None, h2h_weight_initializer: InitLike = None,
        i2h_bias_initializer: InitLike = "zeros", h2h_bias_initializer: InitLike = "zeros",
        conv_layout: str | None = None, activation: cells.Activation = "tanh", prefix: str | None = None,
        params: Shared = None,
    ) -> None:  # fmt: skip
        """`input_shape` is that of one sample at one step, in `conv_layout`, which by default has the channels first.

        The `i2h` window applies to the input. The state has `hidden_channels`, and is padded to keep its shape.
        """
        super().__init__(prefix, params)
        self._activation = checked_activation(activation, "activation")
        self._convolutions = both = convolutions_of(
            self._rank, input_shape, as_count(hidden_channels, "hidden_channels"),
            LAYOUTS[self._rank][0] if conv_layout is None else conv_layout, i2h_kernel=i2h_kernel,
            h2h_kernel=h2h_kernel, i2h_pad=i2h_pad, i2h_dilate=i2h_dilate, h2h_dilate=h2h_dilate,
        )  # fmt: skip
        filters = _GATES[self._mode] * both.units
        for name, shape, init in (
            ("i2h_weight", both.laid_out(filters, both.in_channels, both.i2h.kernel), i2h_weight_initializer),
            ("h2h_weight", both.laid_out(filters, both.units, both.h2h.kernel), h2h_weight_initializer),
            ("i2h_bias", (filters,), i2h_bias_initializer),
            ("h2h_bias", (filters,), h2h_bias_initializer),
        ):
            setattr(self, name, Parameter(name, shape=shape, init=init, allow_deferred_init=True))

    def _alias(self) -> str:
        return f"conv_{self._mode}"

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        """The `shape` and `__layout__` of each state."""
        return self._convolutions.state_info(batch_size, 2 if self._mode == "lstm" else 1)

    def hybrid_forward(
        self, F: ModuleType, inputs: Any, states: list[Any], i2h_weight: Any, h2h_weight: Any, i2h_bias: Any,
        h2h_bias: Any,
    ) -> tuple[Any, list[Any]]:  # fmt: skip
        """The output, and a list of the new states."""
        states, both = checked_states(states, len(self.state_info()), self), self._convolutions
        prefix, activation = None if F is nd else f"t{self._counter}_", unnamed(self._activation)
        parameters = i2h_weight, h2h_weight, i2h_bias, h2h_bias
        i2h, h2h = both.project(inputs, states[0], parameters, _GATES[self._mode], prefix)
        if self._mode == "lstm":
            state, _, cell = cells.lstm(i2h, h2h, states[1], prefix, activation, axis=both.axis)
            return state, [state, cell]
        if self._mode == "gru":
            state = cells.gru(i2h, h2h, states[0], prefix, activation, both.axis).state
        else:
            state = cells.plain(i2h, h2h, activation, prefix).state
        return state, [state]

    def __repr__(self) -> str:
        shape, both = self.i2h_weight.shape, self._convolutions
        return f"{type(self).__name__}({shape[both.axis] or None} -> {shape[0]}, {self._activation}, {both.layout})"


class Conv1DRNNCell(_ConvCell):
    """A convolutional Elman cell for (batch, channels, width) inputs."""

    _rank, _mode = 1, "rnn"


class Conv1DLSTMCell(_ConvCell):
    """A convolutional LSTM cell for (batch, channels, width) inputs."""

    _rank, _mode = 1, "lstm"


class Conv1DGRUCell(_ConvCell):
    """A convolutional gated recurrent unit for (batch, channels, width) inputs."""

    _rank, _mode = 1, "gru"


class Conv2DRNNCell(_ConvCell):
    """A convolutional Elman cell for (batch, channels, height, width) inputs."""

    _rank, _mode = 2, "rnn"


class Conv2DLSTMCell(_ConvCell):
    """A convolutional LSTM cell for (batch, channels, height, width) inputs."""

    _rank, _mode = 2, "lstm"


class Conv2DGRUCell(_ConvCell):
    """A convolutional gated recurrent unit for (batch, channels, height, width) inputs."""

    _rank, _mode = 2, "gru"


class Conv3DRNNCell(_ConvCell):
    """A convolutional Elman cell for (batch, channels, depth, height, width) inputs."""

    _rank, _mode = 3, "rnn"


class Conv3DLSTMCell(_ConvCell):
    """A convolutional LSTM cell for (batch, channels, depth, height, width) inputs."""

    _rank, _mode = 3, "lstm"


class Conv3DGRUCell(_ConvCell):
    """A convolutional gated recurrent unit for (batch, channels, depth, height, width) inputs."""

    _rank, _mode = 3, "gru"
