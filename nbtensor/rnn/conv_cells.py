"""Symbolic cells whose inputs and states are images, and whose projections are convolutions."""

import functools
from collections.abc import Sequence
from typing import Any

from nbtensor import symbol as sym
from nbtensor.core.arguments import ShapeLike, as_shape
from nbtensor.operators.sequence import cells
from nbtensor.operators.sequence.convolutional import convolutions_of
from nbtensor.operators.sequence.recurrent import GATE_NAMES
from nbtensor.operators.sequence.unrolling import checked_states
from nbtensor.operators.vision.sliding import as_count
from nbtensor.rnn.cells import BaseRNNCell, RNNParams, States, Step
from nbtensor.symbol import Symbol

_LEAKY_RELU = functools.partial(sym.LeakyReLU, act_type="leaky", slope=0.2)


class BaseConvRNNCell(BaseRNNCell):
    """The base of the convolutional cells. `input_shape` is that of one step, with the batch axis, in `conv_layout`.

    The `i2h` window applies to the input. The state has `num_hidden` channels, and is padded to keep its shape.
    """

    _mode = "rnn_tanh"

    def __init__(
        self, input_shape: Sequence[int], num_hidden: int, h2h_kernel: ShapeLike, h2h_dilate: ShapeLike,
        i2h_kernel: ShapeLike, i2h_stride: ShapeLike, i2h_pad: ShapeLike, i2h_dilate: ShapeLike,
        i2h_weight_initializer: Any, h2h_weight_initializer: Any, i2h_bias_initializer: Any, h2h_bias_initializer: Any,
        activation: cells.Activation, prefix: str = "", params: RNNParams | None = None, conv_layout: str = "NCHW",
    ) -> None:  # fmt: skip
        super().__init__(prefix, params)
        self._num_hidden, self._activation = as_count(num_hidden, "num_hidden"), activation
        self._convolutions = convolutions_of(
            2, as_shape(input_shape, "input_shape")[1:], self._num_hidden, conv_layout, h2h_kernel=h2h_kernel,
            h2h_dilate=h2h_dilate, i2h_kernel=i2h_kernel, i2h_stride=i2h_stride, i2h_pad=i2h_pad, i2h_dilate=i2h_dilate,
        )  # fmt: skip
        self._iW = self.params.get("i2h_weight", init=i2h_weight_initializer)
        self._hW = self.params.get("h2h_weight", init=h2h_weight_initializer)
        self._iB = self.params.get("i2h_bias", init=i2h_bias_initializer)
        self._hB = self.params.get("h2h_bias", init=h2h_bias_initializer)

    @property
    def state_info(self) -> list[dict[str, Any]]:
        """The `shape`, with 0 for the batch size, and the `__layout__` of each state."""
        return self._convolutions.state_info(0, 2 if self._mode == "lstm" else 1)

    @property
    def _gate_names(self) -> tuple[str, ...]:
        return GATE_NAMES[self._mode]

    def _start_step(self, inputs: Symbol, states: States) -> tuple[Symbol, Symbol, Symbol, str]:
        """The projections of the input and of the first state, the last state, and the prefix of the step."""
        states = checked_states(states, len(self.state_info), self)
        self._counter += 1
        prefix, parameters = f"{self._prefix}t{self._counter}_", (self._iW, self._hW, self._iB, self._hB)
        i2h, h2h = self._convolutions.project(inputs, states[0], parameters, len(self._gate_names), prefix)
        return i2h, h2h, states[-1], prefix


class _WithDefaults(BaseConvRNNCell):
    _default_prefix: str

    def __init__(
        self, input_shape: Sequence[int], num_hidden: int, h2h_kernel: ShapeLike = (3, 3),
        h2h_dilate: ShapeLike = (1, 1), i2h_kernel: ShapeLike = (3, 3), i2h_stride: ShapeLike = (1, 1),
        i2h_pad: ShapeLike = (1, 1), i2h_dilate: ShapeLike = (1, 1), i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None, i2h_bias_initializer: Any = "zeros", h2h_bias_initializer: Any = "zeros",
        activation: cells.Activation = _LEAKY_RELU, prefix: str | None = None, params: RNNParams | None = None,
        conv_layout: str = "NCHW",
    ) -> None:  # fmt: skip
        super().__init__(
            input_shape, num_hidden, h2h_kernel, h2h_dilate, i2h_kernel, i2h_stride, i2h_pad, i2h_dilate,
            i2h_weight_initializer, h2h_weight_initializer, i2h_bias_initializer, h2h_bias_initializer, activation,
            self._default_prefix if prefix is None else prefix, params, conv_layout,
        )  # fmt: skip


class ConvRNNCell(_WithDefaults):
    """A convolutional Elman cell. The activation is by default a leaky ReLU with the slope 0.2."""

    _default_prefix = "ConvRNN_"

    def __call__(self, inputs: Symbol, states: States) -> Step:
        i2h, h2h, _, prefix = self._start_step(inputs, states)
        state = cells.plain(i2h, h2h, self._activation, prefix).state
        return state, [state]


class ConvLSTMCell(_WithDefaults):
    """A convolutional LSTM cell, with `activation` in place of tanh."""

    _mode, _default_prefix = "lstm", "ConvLSTM_"

    def __call__(self, inputs: Symbol, states: States) -> Step:
        state, _, cell = cells.lstm(*self._start_step(inputs, states), self._activation, axis=self._convolutions.axis)
        return state, [state, cell]


class ConvGRUCell(_WithDefaults):
    """A convolutional gated recurrent unit, with `activation` in place of tanh."""

    _mode, _default_prefix = "gru", "ConvGRU_"

    def __call__(self, inputs: Symbol, states: States) -> Step:
        state = cells.gru(*self._start_step(inputs, states), self._activation, self._convolutions.axis).state
        return state, [state]
