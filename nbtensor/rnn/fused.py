"""The symbolic cell on the fused `RNN` operator."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor import initializer
from nbtensor import ndarray as nd
from nbtensor import symbol as sym
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.operators.sequence.recurrent import architecture_of
from nbtensor.operators.sequence.unrolling import Timeline, Unrolled, as_rate, checked_states
from nbtensor.rnn.cells import (
    BaseRNNCell,
    DropoutCell,
    GRUCell,
    LSTMCell,
    RNNCell,
    RNNParams,
    States,
    Step,
    Weights,
    take_weight,
)
from nbtensor.rnn.wrappers import BidirectionalCell, SequentialRNNCell
from nbtensor.symbol import Symbol


class FusedRNNCell(BaseRNNCell):
    """Layers of cells as one operator with one parameter vector. It can only be unrolled.

    `unroll` gives the final states only with `get_next_state`.
    """

    def __init__(
        self,
        num_hidden: int,
        num_layers: int = 1,
        mode: str = "lstm",
        bidirectional: bool = False,
        dropout: float = 0.0,
        get_next_state: bool = False,
        forget_bias: float = 1.0,
        prefix: str | None = None,
        params: RNNParams | None = None,
    ) -> None:
        super().__init__(f"{mode}_" if prefix is None else prefix, params)
        self._architecture = architecture_of(mode, num_hidden, num_layers, bidirectional)
        self._dropout, self._get_next_state, self._forget_bias = (
            as_rate(dropout, "dropout"),
            get_next_state,
            forget_bias,
        )
        init = initializer.FusedRNN(None, num_hidden, num_layers, mode, bidirectional, forget_bias)
        self._parameter = self.params.get("parameters", init=init)

    @property
    def state_info(self) -> list[dict[str, Any]]:
        """The `shape`, with 0 for the batch size, and the `__layout__` of each state."""
        return [{"shape": shape, "__layout__": "LNC"} for shape in self._architecture.state_shapes(0)]

    def __call__(self, inputs: Symbol, states: States) -> Step:
        raise MXNetError("a FusedRNNCell cannot take one step; use unroll, or unfuse it")

    def _pieces(self, input_size: int) -> dict[str, tuple[int, ...]]:
        """The name and shape of each gate's share of each parameter, in the order of the vector."""
        return {self._prefix + name: shape for name, shape in self._architecture.gate_shapes(input_size).items()}

    def unpack_weights(self, args: Mapping[str, Tensor]) -> Weights:
        """A copy of a dict of parameters in which the vector is split by sweep and gate, as in `lstm_l0_i2h_f_bias`."""
        weights, start = dict(args), 0
        vector = take_weight(weights, self._parameter.name)
        for name, shape in self._pieces(self._architecture.input_size(vector.size)).items():
            weights[name] = vector[start : start + math.prod(shape)].reshape(shape).copy()
            start += math.prod(shape)
        return weights

    def pack_weights(self, args: Mapping[str, Tensor]) -> Weights:
        """The inverse of `unpack_weights`."""
        weights, parts = dict(args), []
        first = take_weight(dict(args), next(iter(self._pieces(0))))
        for name, shape in self._pieces(first.shape[-1]).items():
            part = take_weight(weights, name)
            if part.shape != shape:
                raise InvalidArgument(f"the parameter {name!r} must have shape {shape}, not {part.shape}")
            parts.append(part.reshape(-1))
        return weights | {self._parameter.name: nd.concat(*parts, dim=0)}

    def _unroll(
        self, timeline: Timeline, inputs: Symbol | Sequence[Symbol], states: States | None, merged: bool | None
    ) -> Unrolled[Symbol]:
        net, x = self._architecture, timeline.arranged(inputs, True)
        states = checked_states(self.begin_state() if states is None else states, len(self.state_info), self)
        result = sym.RNN(
            sym.swapaxes(x, 0, 1) if timeline.axis else x,
            self._parameter,
            states[0],
            states[1] if net.mode == "lstm" else None,
            state_size=net.units,
            num_layers=net.layers,
            bidirectional=net.directions == 2,
            mode=net.mode,
            p=self._dropout,
            state_outputs=self._get_next_state,
            name=f"{self._prefix}rnn",
        )
        outputs, *states = result if self._get_next_state else [result]
        return timeline.arranged(sym.swapaxes(outputs, 0, 1) if timeline.axis else outputs, merged), states

    def _single(self, prefix: str) -> BaseRNNCell:
        mode, units = self._architecture[:2]
        if mode == "lstm":
            return LSTMCell(units, prefix, forget_bias=self._forget_bias)
        return GRUCell(units, prefix) if mode == "gru" else RNNCell(units, mode.removeprefix("rnn_"), prefix)

    def unfuse(self) -> SequentialRNNCell:
        """The same layers as a stack of single cells. Its `pack_weights` takes what our `unpack_weights` gives."""
        net, prefix, stack = self._architecture, self._prefix, SequentialRNNCell()
        for layer in range(net.layers):
            if layer and self._dropout:
                stack.add(DropoutCell(self._dropout, f"{prefix}_dropout{layer - 1}_"))
            cell = self._single(f"{prefix}l{layer}_")
            if net.directions == 2:
                cell = BidirectionalCell(cell, self._single(f"{prefix}r{layer}_"), None, f"{prefix}bi_l{layer}_")
            stack.add(cell)
        return stack
