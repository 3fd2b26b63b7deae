"""The cells that compute a step themselves."""

import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from nbtensor import ndarray as nd
from nbtensor.core.arguments import Axes, as_choice, as_ints
from nbtensor.core.array import T, Tensor
from nbtensor.core.errors import WrongType
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.rnn.base_cell import HybridRecurrentCell
from nbtensor.operators.sequence import cells
from nbtensor.operators.sequence.recurrent import Architecture, architecture_of
from nbtensor.operators.sequence.unrolling import Timeline, Unrolled, as_rate, checked_states, unroll_stateless

Shared = Mapping[str, Parameter] | None


def checked_activation(activation: cells.Activation, what: str) -> cells.Activation:
    """The name of an activation, or a function."""
    if isinstance(activation, str):
        as_choice(activation, what, ("relu", "sigmoid", "tanh", "softrelu", "softsign"))
    elif not callable(activation):
        raise WrongType(f"{what} must be a name or a function, not {activation!r}")
    return activation


def unnamed(activation: cells.Activation) -> cells.Activation:
    """A block or a function is not told the name of its node."""
    return activation if isinstance(activation, str) else lambda x, **_: activation(x)


class GatedCell(HybridRecurrentCell):
    """A cell with the parameters of one sweep of `architecture`. `initializers` is keyed by their names."""

    i2h_weight: Parameter
    h2h_weight: Parameter
    i2h_bias: Parameter
    h2h_bias: Parameter

    def __init__(
        self, architecture: Architecture, input_size: int, prefix: str | None, params: Shared, **initializers: InitLike
    ) -> None:
        self._architecture, self._hidden_size = architecture, architecture.units  # the prefix depends on it
        self._input_size, self._projection_size = input_size, architecture.projection
        super().__init__(prefix, params)
        for key, shape in architecture.parameter_shapes(input_size).items():
            name = key.removeprefix("l0_")
            setattr(self, name, Parameter(name, shape=shape, init=initializers[name], allow_deferred_init=True))

    def _alias(self) -> str:
        net = self._architecture
        return net.mode.partition("_")[0] + ("p" if net.projection else "")

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        """The `shape` and `__layout__` of each state."""
        return [{"shape": shape[1:], "__layout__": "NC"} for shape in self._architecture.state_shapes(batch_size)]

    def infer_shape(self, inputs: Tensor, *_: object, **__: object) -> None:
        """Take the input size from `inputs`."""
        self.i2h_weight.shape = self.i2h_weight.shape[0], math.prod(inputs.shape[1:])

    def _prefix_of_step(self, F: ModuleType) -> str | None:
        return None if F is nd else f"t{self._counter}_"

    def _project(self, F: ModuleType, inputs: T, states: list[T], parameters: list[T]) -> tuple[T, T, T]:
        """The projections of the input and of the first state, and the last state."""
        states = checked_states(states, 2 if self._architecture.mode == "lstm" else 1, self)
        width = self.i2h_weight.shape[0]
        return *cells.projections(inputs, states[0], parameters, width, self._prefix_of_step(F)), states[-1]

    def _details(self) -> str:
        return ""

    def __repr__(self) -> str:
        rows, columns = self.i2h_weight.shape
        return f"{type(self).__name__}({columns or None} -> {rows}{self._details()})"


class RNNCell(GatedCell):
    """An Elman cell: the new state is `activation(i2h(inputs) + h2h(state))`."""

    def __init__(
        self,
        hidden_size: int,
        activation: cells.Activation = "tanh",
        i2h_weight_initializer: InitLike = None,
        h2h_weight_initializer: InitLike = None,
        i2h_bias_initializer: InitLike = "zeros",
        h2h_bias_initializer: InitLike = "zeros",
        input_size: int = 0,
        prefix: str | None = None,
        params: Shared = None,
    ) -> None:
        super().__init__(
            architecture_of("rnn_tanh", hidden_size, 1, False),
            input_size,
            prefix,
            params,
            i2h_weight=i2h_weight_initializer,
            h2h_weight=h2h_weight_initializer,
            i2h_bias=i2h_bias_initializer,
            h2h_bias=h2h_bias_initializer,
        )
        self._activation = checked_activation(activation, "activation")

    def hybrid_forward(
        self,
        F: ModuleType,
        inputs: Any,
        states: list[Any],
        i2h_weight: Any,
        h2h_weight: Any,
        i2h_bias: Any,
        h2h_bias: Any,
    ) -> tuple[Any, list[Any]]:
        """The output, and a list that holds it as the new state."""
        i2h, h2h, _ = self._project(F, inputs, states, [i2h_weight, h2h_weight, i2h_bias, h2h_bias])
        state = cells.plain(i2h, h2h, unnamed(self._activation), self._prefix_of_step(F)).state
        return state, [state]

    def _details(self) -> str:
        return f", {self._activation}"


class LSTMCell(GatedCell):
    """A long short-term memory cell. Its gates are in the order input, forget, candidate, output."""

    def __init__(
        self,
        hidden_size: int,
        i2h_weight_initializer: InitLike = None,
        h2h_weight_initializer: InitLike = None,
        i2h_bias_initializer: InitLike = "zeros",
        h2h_bias_initializer: InitLike = "zeros",
        input_size: int = 0,
        prefix: str | None = None,
        params: Shared = None,
        activation: cells.Activation = "tanh",
        recurrent_activation: cells.Activation = "sigmoid",
    ) -> None:
        super().__init__(
            architecture_of("lstm", hidden_size, 1, False),
            input_size,
            prefix,
            params,
            i2h_weight=i2h_weight_initializer,
            h2h_weight=h2h_weight_initializer,
            i2h_bias=i2h_bias_initializer,
            h2h_bias=h2h_bias_initializer,
        )
        self._activation = checked_activation(activation, "activation")
        self._recurrent_activation = checked_activation(recurrent_activation, "recurrent_activation")

    def hybrid_forward(
        self,
        F: ModuleType,
        inputs: Any,
        states: list[Any],
        i2h_weight: Any,
        h2h_weight: Any,
        i2h_bias: Any,
        h2h_bias: Any,
    ) -> tuple[Any, list[Any]]:
        """The output, and a list of it and the new cell."""
        i2h, h2h, cell = self._project(F, inputs, states, [i2h_weight, h2h_weight, i2h_bias, h2h_bias])
        activations = unnamed(self._activation), unnamed(self._recurrent_activation)
        state, _, cell = cells.lstm(i2h, h2h, cell, self._prefix_of_step(F), *activations)
        return state, [state, cell]


class GRUCell(GatedCell):
    """A gated recurrent unit. Its gates are in the order reset, update, candidate."""

    def __init__(
        self,
        hidden_size: int,
        i2h_weight_initializer: InitLike = None,
        h2h_weight_initializer: InitLike = None,
        i2h_bias_initializer: InitLike = "zeros",
        h2h_bias_initializer: InitLike = "zeros",
        input_size: int = 0,
        prefix: str | None = None,
        params: Shared = None,
    ) -> None:
        super().__init__(
            architecture_of("gru", hidden_size, 1, False),
            input_size,
            prefix,
            params,
            i2h_weight=i2h_weight_initializer,
            h2h_weight=h2h_weight_initializer,
            i2h_bias=i2h_bias_initializer,
            h2h_bias=h2h_bias_initializer,
        )

    def hybrid_forward(
        self,
        F: ModuleType,
        inputs: Any,
        states: list[Any],
        i2h_weight: Any,
        h2h_weight: Any,
        i2h_bias: Any,
        h2h_bias: Any,
    ) -> tuple[Any, list[Any]]:
        """The output, and a list that holds it as the new state."""
        i2h, h2h, state = self._project(F, inputs, states, [i2h_weight, h2h_weight, i2h_bias, h2h_bias])
        state = cells.gru(i2h, h2h, state, self._prefix_of_step(F)).state
        return state, [state]


class DropoutCell(HybridRecurrentCell):
    """Dropout on the input, with no states. One choice is shared along `axes`."""

    def __init__(self, rate: float, axes: Axes = (), prefix: str | None = None, params: Shared = None) -> None:
        super().__init__(prefix, params)
        self._rate, self._axes = as_rate(rate, "rate"), as_ints(axes, "axes")

    def _alias(self) -> str:
        return "dropout"

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        """An empty list."""
        return []

    def hybrid_forward(self, F: ModuleType, inputs: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        """The input, thinned out if in training, and the states as they came."""
        name = cells.named(None if F is nd else f"t{self._counter}_", "fwd")
        return F.Dropout(inputs, p=self._rate, axes=self._axes, **name) if self._rate else inputs, states

    def _unroll(
        self, timeline: Timeline, inputs: T | Sequence[T], states: list[T] | None, merged: bool | None
    ) -> Unrolled[T]:
        return unroll_stateless(self, timeline, inputs, merged)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rate={self._rate}, axes={self._axes})"
