"""The base of the symbolic cells, and those that compute a step themselves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbtensor import initializer
from nbtensor import ndarray as nd
from nbtensor import symbol as sym
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.operators.sequence import cells
from nbtensor.operators.sequence.recurrent import GATE_NAMES, architecture_of
from nbtensor.operators.sequence.unrolling import (
    Timeline,
    Unrolled,
    as_rate,
    checked_states,
    make_state,
    step_by_step,
    timeline_of,
    unroll_stateless,
)
from nbtensor.symbol import Symbol

Weights = dict[str, Tensor]
States = list[Symbol]
# The output and the new states.
Step = tuple[Symbol, States]


def take_weight(weights: Weights, name: str) -> Tensor:
    """Remove one parameter from a dict."""
    if name not in weights:
        raise InvalidArgument(f"the parameter {name!r} is missing")
    return weights.pop(name)


def _flat(states: Any) -> States:
    """One list of states, where a BidirectionalCell has given a list for each direction."""
    return [state for part in states for state in (_flat(part) if isinstance(part, list | tuple) else [part])]


class RNNParams:
    """The variables of one or more cells. Cells that get the same RNNParams share their parameters."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._params: dict[str, Symbol] = {}

    def get(self, name: str, **kwargs: Any) -> Symbol:
        """The variable `prefix + name`, created with `kwargs` if absent."""
        name = self._prefix + name
        if name not in self._params:
            self._params[name] = sym.Variable(name, **kwargs)
        return self._params[name]


class BaseRNNCell:
    """Called with an input and a list of states, a cell gives the symbols of the output and the next states."""

    def __init__(self, prefix: str = "", params: RNNParams | None = None) -> None:
        self._prefix, self._params = prefix, RNNParams(prefix) if params is None else params
        self._init_counter = self._counter = -1

    def reset(self) -> None:
        """Number the steps and states from 0 again, before building another graph."""
        self._init_counter = self._counter = -1

    def __call__(self, inputs: Symbol, states: States) -> Step:
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")

    @property
    def params(self) -> RNNParams:
        """The cell's variables."""
        return self._params

    @property
    def state_info(self) -> list[dict[str, Any]]:
        """The `shape`, with 0 for the batch size, and the `__layout__` of each state."""
        raise NotImplementedError(f"{type(self).__name__} does not define state_info")

    @property
    def state_shape(self) -> list[tuple[int, ...]]:
        """The shape of each state."""
        return [info["shape"] for info in self.state_info]

    @property
    def _gate_names(self) -> tuple[str, ...]:
        return ()

    def begin_state(self, func: Callable[..., Symbol] = sym.zeros, **kwargs: object) -> States:
        """The initial states, each made by `func(name=..., shape=..., **kwargs)`, such as `sym.Variable`."""
        states = []
        for info in self.state_info:
            self._init_counter += 1
            states.append(make_state(func, f"{self._prefix}begin_state_{self._init_counter}", info, kwargs))
        return states

    def _names_by_gate(self) -> dict[str, list[str]]:
        stems = [(f"{self._prefix}{link}", kind) for link in ("i2h", "h2h") for kind in ("weight", "bias")]
        gates = self._gate_names
        return {f"{stem}_{kind}": [f"{stem}{gate}_{kind}" for gate in gates] for stem, kind in stems if gates}

    def unpack_weights(self, args: Mapping[str, Tensor]) -> Weights:
        """A copy of a dict of parameters in which this cell's are split by gate, as in `lstm_i2h_f_bias`."""
        weights = dict(args)
        for name, parts in self._names_by_gate().items():
            whole = take_weight(weights, name)
            rows, rest = divmod(whole.shape[0], len(parts))
            if rest:
                raise InvalidArgument(f"{name!r} has the shape {whole.shape}, which is not that of {len(parts)} gates")
            weights |= {part: whole[at * rows : (at + 1) * rows].copy() for at, part in enumerate(parts)}
        return weights

    def pack_weights(self, args: Mapping[str, Tensor]) -> Weights:
        """The inverse of `unpack_weights`."""
        weights = dict(args)
        for name, parts in self._names_by_gate().items():
            weights[name] = nd.concat(*[take_weight(weights, part) for part in parts], dim=0)
        return weights

    def unroll(
        self,
        length: int,
        inputs: Symbol | Sequence[Symbol],
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
    ) -> tuple[Any, list[Any]]:
        """The outputs for `length` steps, and the final states. The states start from zeros unless given.

        `inputs` is a list of steps, or is merged in `layout`; `merge_outputs` chooses the same for the outputs.
        """
        timeline = timeline_of(length, inputs, layout)
        self.reset()
        return self._unroll(timeline, inputs, None if begin_state is None else _flat(begin_state), merge_outputs)

    def _unroll(
        self, timeline: Timeline, inputs: Symbol | Sequence[Symbol], states: States | None, merged: bool | None
    ) -> Unrolled[Symbol]:
        return step_by_step(self, timeline, inputs, self.begin_state() if states is None else states, merged)


class _GatedCell(BaseRNNCell):
    def __init__(self, mode: str, num_hidden: int, prefix: str, params: RNNParams | None, **for_bias: Any) -> None:
        super().__init__(prefix, params)
        self._architecture, self._num_hidden = architecture_of(mode, num_hidden, 1, False), num_hidden
        self._iW, self._hW = self.params.get("i2h_weight"), self.params.get("h2h_weight")
        self._iB, self._hB = self.params.get("i2h_bias", **for_bias), self.params.get("h2h_bias")

    @property
    def state_info(self) -> list[dict[str, Any]]:
        """The `shape`, with 0 for the batch size, and the `__layout__` of each state."""
        return [{"shape": shape[1:], "__layout__": "NC"} for shape in self._architecture.state_shapes(0)]

    @property
    def _gate_names(self) -> tuple[str, ...]:
        return GATE_NAMES[self._architecture.mode]

    def _start_step(self, inputs: Symbol, states: States, infix: str = "") -> tuple[Symbol, Symbol, Symbol, str]:
        """The projections of the input and of the first state, the last state, and the prefix of the step."""
        states = checked_states(states, len(self.state_info), self)
        self._counter += 1
        prefix, width = f"{self._prefix}t{self._counter}_", self._num_hidden * len(self._gate_names)
        parameters = self._iW, self._hW, self._iB, self._hB
        return *cells.projections(inputs, states[0], parameters, width, prefix + infix), states[-1], prefix


class RNNCell(_GatedCell):
    """An Elman cell: the new state is `activation(i2h(inputs) + h2h(state))`."""

    def __init__(
        self,
        num_hidden: int,
        activation: cells.Activation = "tanh",
        prefix: str = "rnn_",
        params: RNNParams | None = None,
    ) -> None:
        super().__init__("rnn_tanh", num_hidden, prefix, params)
        self._activation = activation

    def __call__(self, inputs: Symbol, states: States) -> Step:
        i2h, h2h, _, prefix = self._start_step(inputs, states)
        state = cells.plain(i2h, h2h, self._activation, prefix).state
        return state, [state]


class LSTMCell(_GatedCell):
    """A long short-term memory cell. `forget_bias` is the initial value of the forget gate's i2h bias."""

    def __init__(
        self, num_hidden: int, prefix: str = "lstm_", params: RNNParams | None = None, forget_bias: float = 1.0
    ) -> None:
        super().__init__("lstm", num_hidden, prefix, params, init=initializer.LSTMBias(forget_bias=forget_bias))

    def __call__(self, inputs: Symbol, states: States) -> Step:
        state, _, cell = cells.lstm(*self._start_step(inputs, states))
        return state, [state, cell]


class GRUCell(_GatedCell):
    """A gated recurrent unit."""

    def __init__(self, num_hidden: int, prefix: str = "gru_", params: RNNParams | None = None) -> None:
        super().__init__("gru", num_hidden, prefix, params)

    def __call__(self, inputs: Symbol, states: States) -> Step:
        state = cells.gru(*self._start_step(inputs, states, "_")).state
        return state, [state]


class DropoutCell(BaseRNNCell):
    """Dropout on the input, with no states."""

    def __init__(self, dropout: float, prefix: str = "dropout_", params: RNNParams | None = None) -> None:
        super().__init__(prefix, params)
        self.dropout = as_rate(dropout, "dropout")

    @property
    def state_info(self) -> list[dict[str, Any]]:
        """An empty list."""
        return []

    def __call__(self, inputs: Symbol, states: States) -> Step:
        return sym.Dropout(inputs, p=self.dropout) if self.dropout else inputs, states

    def _unroll(
        self, timeline: Timeline, inputs: Symbol | Sequence[Symbol], states: States | None, merged: bool | None
    ) -> Unrolled[Symbol]:
        return unroll_stateless(self, timeline, inputs, merged)
