"""The symbolic cells that are made of other cells."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nbtensor import symbol as sym
from nbtensor.core.array import Tensor
from nbtensor.core.errors import MXNetError, WrongType
from nbtensor.operators.sequence.cells import zoneout
from nbtensor.operators.sequence.unrolling import (
    Timeline,
    Unrolled,
    as_rate,
    step_stack,
    unroll_both_ways,
    unroll_residual,
    unroll_stack,
)
from nbtensor.rnn.cells import BaseRNNCell, RNNParams, States, Step, Weights
from nbtensor.symbol import Symbol


class _Wrapper(BaseRNNCell):
    """Its states and parameters are those of its cells, in order."""

    def __init__(self, cells: Iterable[BaseRNNCell], params: RNNParams | None) -> None:
        super().__init__("", params)
        self._cells: list[BaseRNNCell] = []
        for cell in cells:
            self._add(cell)

    def _add(self, cell: BaseRNNCell) -> None:
        if not isinstance(cell, BaseRNNCell):
            raise WrongType(f"expected a recurrent cell, not {type(cell).__name__}")
        self._cells.append(cell)
        self._params._params.update(cell.params._params)

    def reset(self) -> None:
        """Number the steps and states of all cells from 0 again."""
        super().reset()
        for cell in self._cells:
            cell.reset()

    @property
    def state_info(self) -> list[dict[str, Any]]:
        """The `shape`, with 0 for the batch size, and the `__layout__` of each state."""
        return [info for cell in self._cells for info in cell.state_info]

    def begin_state(self, func: Callable[..., Symbol] = sym.zeros, **kwargs: object) -> States:
        """The initial states of all cells."""
        return [state for cell in self._cells for state in cell.begin_state(func=func, **kwargs)]

    def unpack_weights(self, args: Mapping[str, Tensor]) -> Weights:
        """A copy of a dict of parameters in which those of all cells are split by gate."""
        for cell in self._cells:
            args = cell.unpack_weights(args)
        return dict(args)

    def pack_weights(self, args: Mapping[str, Tensor]) -> Weights:
        """The inverse of `unpack_weights`."""
        for cell in self._cells:
            args = cell.pack_weights(args)
        return dict(args)


class SequentialRNNCell(_Wrapper):
    """A stack of cells, each of which takes the output of the one before."""

    def __init__(self, params: RNNParams | None = None) -> None:
        super().__init__((), params)

    def add(self, cell: BaseRNNCell) -> None:
        """Put a cell on top."""
        self._add(cell)

    def __call__(self, inputs: Symbol, states: States) -> Step:
        return step_stack(self._cells, inputs, states)

    def _unroll(
        self, timeline: Timeline, inputs: Symbol | Sequence[Symbol], states: States | None, merged: bool | None
    ) -> Unrolled[Symbol]:
        return unroll_stack(self._cells, timeline, inputs, states, merged)


class BidirectionalCell(_Wrapper):
    """Unrolls one cell forwards and one backwards, and joins their outputs. Each gives a list of final states."""

    def __init__(
        self, l_cell: BaseRNNCell, r_cell: BaseRNNCell, params: RNNParams | None = None, output_prefix: str = "bi_"
    ) -> None:
        super().__init__((l_cell, r_cell), params)
        self._output_prefix = output_prefix

    def __call__(self, inputs: Symbol, states: States) -> Step:
        raise MXNetError("a BidirectionalCell needs the whole sequence, so it cannot take one step; use unroll")

    def _unroll(
        self, timeline: Timeline, inputs: Symbol | Sequence[Symbol], states: States | None, merged: bool | None
    ) -> Unrolled[Any]:
        outputs, *final = unroll_both_ways(self._cells, timeline, inputs, states, merged, self._output_prefix)
        return outputs, final


class ModifierCell(_Wrapper):
    """The base of cells that change what `base_cell` does, and have its states and parameters."""

    def __init__(self, base_cell: BaseRNNCell) -> None:
        super().__init__((base_cell,), getattr(base_cell, "params", None))
        self.base_cell = base_cell


class ResidualCell(ModifierCell):
    """Adds the input to the output of `base_cell`."""

    def __call__(self, inputs: Symbol, states: States) -> Step:
        output, states = self.base_cell(inputs, states)
        return sym.elemwise_add(output, inputs, name=f"{output.name}_plus_residual"), states

    def _unroll(
        self, timeline: Timeline, inputs: Symbol | Sequence[Symbol], states: States | None, merged: bool | None
    ) -> Unrolled[Symbol]:
        return unroll_residual(self.base_cell, timeline, inputs, states, merged)


class ZoneoutCell(ModifierCell):
    """In training, each element of the output or of the states keeps its previous value with the given probability."""

    def __init__(self, base_cell: BaseRNNCell, zoneout_outputs: float = 0.0, zoneout_states: float = 0.0) -> None:
        super().__init__(base_cell)
        self.zoneout_outputs = as_rate(zoneout_outputs, "zoneout_outputs")
        self.zoneout_states = as_rate(zoneout_states, "zoneout_states")
        self.prev_output: Symbol | None = None

    def reset(self) -> None:
        """Forget the previous output."""
        super().reset()
        self.prev_output = None

    def __call__(self, inputs: Symbol, states: States) -> Step:
        output, new_states = self.base_cell(inputs, states)
        output = self.prev_output = zoneout(output, self.prev_output, self.zoneout_outputs)
        return output, [zoneout(new, old, self.zoneout_states) for new, old in zip(new_states, states, strict=True)]
