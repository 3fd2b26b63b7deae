"""The recurrent cells that MXNet keeps under `contrib`."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from nbtensor import ndarray as nd
from nbtensor.core.array import T, Tensor
from nbtensor.core.errors import WrongType
from nbtensor.gluon.contrib.conv_cells import (
    Conv1DGRUCell,
    Conv1DLSTMCell,
    Conv1DRNNCell,
    Conv2DGRUCell,
    Conv2DLSTMCell,
    Conv2DRNNCell,
    Conv3DGRUCell,
    Conv3DLSTMCell,
    Conv3DRNNCell,
)
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.rnn.base_cell import RecurrentCell
from nbtensor.gluon.rnn.cells import GatedCell, Shared
from nbtensor.gluon.rnn.wrappers import BidirectionalCell, Modifying
from nbtensor.missing import explain_missing
from nbtensor.operators.sequence import cells
from nbtensor.operators.sequence.recurrent import architecture_of
from nbtensor.operators.sequence.unrolling import Timeline, Unrolled, as_rate

__all__ = [
    "Conv1DGRUCell", "Conv1DLSTMCell", "Conv1DRNNCell", "Conv2DGRUCell", "Conv2DLSTMCell", "Conv2DRNNCell",
    "Conv3DGRUCell", "Conv3DLSTMCell", "Conv3DRNNCell", "LSTMPCell", "VariationalDropoutCell",
]  # fmt: skip


class LSTMPCell(GatedCell):
    """An LSTM cell whose output, which is also its first state, is projected to `projection_size`."""

    def __init__(
        self,
        hidden_size: int,
        projection_size: int,
        i2h_weight_initializer: InitLike = None,
        h2h_weight_initializer: InitLike = None,
        h2r_weight_initializer: InitLike = None,
        i2h_bias_initializer: InitLike = "zeros",
        h2h_bias_initializer: InitLike = "zeros",
        input_size: int = 0,
        prefix: str | None = None,
        params: Shared = None,
    ) -> None:
        if projection_size is None:
            raise WrongType("LSTMPCell needs a projection_size")
        architecture = architecture_of("lstm", hidden_size, 1, False, projection_size)
        super().__init__(
            architecture,
            input_size,
            prefix,
            params,
            i2h_weight=i2h_weight_initializer,
            h2h_weight=h2h_weight_initializer,
            i2h_bias=i2h_bias_initializer,
            h2h_bias=h2h_bias_initializer,
            h2r_weight=h2r_weight_initializer,
        )

    def hybrid_forward(
        self,
        F: ModuleType,
        inputs: Any,
        states: list[Any],
        i2h_weight: Any,
        h2h_weight: Any,
        h2r_weight: Any,
        i2h_bias: Any,
        h2h_bias: Any,
    ) -> tuple[Any, list[Any]]:
        """The output, and a list of it and the new cell."""
        i2h, h2h, cell = self._project(F, inputs, states, [i2h_weight, h2h_weight, i2h_bias, h2h_bias])
        prefix, width = self._prefix_of_step(F), self._architecture.projection
        state, _, cell = cells.lstm(i2h, h2h, cell, prefix, state_name="hidden")
        output = F.FullyConnected(state, h2r_weight, num_hidden=width, no_bias=True, **cells.named(prefix, "out"))
        return output, [output, cell]

    def _details(self) -> str:
        return f" -> {self._architecture.projection}"


class VariationalDropoutCell(Modifying):
    """Dropout on the inputs, the first state and the outputs of `base_cell`, with the same choices at every step.

    `unroll` makes new choices. When calling step by step, call `reset` between sequences.
    """

    def __init__(
        self, base_cell: RecurrentCell, drop_inputs: float = 0.0, drop_states: float = 0.0, drop_outputs: float = 0.0
    ) -> None:
        if drop_states and isinstance(base_cell, BidirectionalCell):
            raise WrongType("drop_states works step by step: apply it to the cells inside the BidirectionalCell")
        super().__init__(base_cell)
        self.drop_inputs = as_rate(drop_inputs, "drop_inputs")
        self.drop_states = as_rate(drop_states, "drop_states")
        self.drop_outputs = as_rate(drop_outputs, "drop_outputs")
        self._masks: dict[str, Tensor] = {}

    def _alias(self) -> str:
        return "vardrop"

    def reset(self) -> None:
        """Forget the choices."""
        super().reset()
        self._masks.clear()

    def _thinned(self, x: Tensor, role: str, rate: float) -> Tensor:
        if rate and role not in self._masks:
            self._masks[role] = cells.dropout_mask(x, rate)
        return x * self._masks[role] if rate else x

    def forward(self, inputs: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        """The output and the new states."""
        states = [*[self._thinned(first, "state", self.drop_states) for first in states[:1]], *states[1:]]
        output, states = self.base_cell(self._thinned(inputs, "input", self.drop_inputs), states)
        return self._thinned(output, "output", self.drop_outputs), states

    def _unroll(
        self, timeline: Timeline, inputs: T | Sequence[T], states: list[T] | None, merged: bool | None
    ) -> Unrolled[T]:
        if self.drop_states:
            return super()._unroll(timeline, inputs, states, merged)
        inputs = nd.Dropout(timeline.arranged(inputs, True), self.drop_inputs, axes=timeline.axis)
        outputs, states = timeline.through(self.base_cell, inputs, states, True)
        return timeline.arranged(nd.Dropout(outputs, self.drop_outputs, axes=timeline.axis), merged), states

    def __repr__(self) -> str:
        return f"{type(self).__name__}(p_out = {self.drop_outputs}, p_state = {self.drop_states})"


explain_missing(__name__)
