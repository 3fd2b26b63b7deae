"""The cells that are made of other cells."""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from nbtensor import ndarray as nd
from nbtensor.core.array import T, Value
from nbtensor.core.errors import MXNetError, WrongType
from nbtensor.gluon.parameter_dict import ParameterDict
from nbtensor.gluon.rnn.base_cell import HybridRecurrentCell, RecurrentCell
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


def _checked_cell(cell: RecurrentCell) -> RecurrentCell:
    if not isinstance(cell, RecurrentCell):
        raise WrongType(f"expected a recurrent cell, not {type(cell).__name__}")
    return cell


class _Wrapper(RecurrentCell):
    """Its states are those of its cells, in order."""

    def _cells(self) -> list[RecurrentCell]:
        return [child for child in self._children.values() if isinstance(child, RecurrentCell)]

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        """The `shape` and `__layout__` of each state."""
        return [info for cell in self._cells() for info in cell.state_info(batch_size)]

    def begin_state(self, batch_size: int = 0, func: Callable[..., Value] = nd.zeros, **kwargs: object) -> list[Any]:
        """The initial states, each made by `func(name=..., shape=..., **kwargs)`."""
        return [
            state for cell in self._cells() for state in cell.begin_state(batch_size=batch_size, func=func, **kwargs)
        ]


class SequentialRNNCell(_Wrapper):
    """A stack of cells, each of which takes the output of the one before."""

    def add(self, cell: RecurrentCell) -> None:
        """Put a cell on top."""
        self.register_child(_checked_cell(cell))

    def __repr__(self) -> str:
        rows = "\n".join(f"({name}): " + repr(cell).replace("\n", "\n  ") for name, cell in self._children.items())
        return f"{type(self).__name__}(\n{rows}\n)"

    def __getitem__(self, position: int) -> RecurrentCell:
        return self._cells()[position]

    def __iter__(self) -> Iterator[RecurrentCell]:
        return iter(self._cells())

    def __len__(self) -> int:
        return len(self._cells())

    def forward(self, inputs: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        """The top cell's output, and the new states of all."""
        return step_stack(self._cells(), inputs, states)

    def _unroll(
        self, timeline: Timeline, inputs: T | Sequence[T], states: list[T] | None, merged: bool | None
    ) -> Unrolled[T]:
        return unroll_stack(self._cells(), timeline, inputs, states, merged)


class HybridSequentialRNNCell(SequentialRNNCell, HybridRecurrentCell):
    """A stack of cells that can be hybridized as a whole."""


class BidirectionalCell(_Wrapper, HybridRecurrentCell):
    """Unrolls one cell forwards and one backwards, and joins their outputs."""

    def __init__(self, l_cell: RecurrentCell, r_cell: RecurrentCell, output_prefix: str = "bi_") -> None:
        super().__init__(prefix="")
        self.l_cell, self.r_cell, self._output_prefix = _checked_cell(l_cell), _checked_cell(r_cell), output_prefix

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise MXNetError("a BidirectionalCell needs the whole sequence, so it cannot take one step; use unroll")

    def _unroll(
        self, timeline: Timeline, inputs: T | Sequence[T], states: list[T] | None, merged: bool | None
    ) -> Unrolled[T]:
        outputs, forward, backward = unroll_both_ways(
            self._cells(), timeline, inputs, states, merged, self._output_prefix
        )
        return outputs, [*forward, *backward]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(forward={self.l_cell}, backward={self.r_cell})"


class Modifying(_Wrapper):
    """Changes what `base_cell` does. It is no HybridBlock, so it may keep arrays from one step for the next."""

    def __init__(self, base_cell: RecurrentCell) -> None:
        super().__init__(prefix=_checked_cell(base_cell).prefix + self._alias())
        self.base_cell = base_cell

    @property
    def params(self) -> ParameterDict:
        """Those of `base_cell`, for another cell to share."""
        return self.base_cell.params

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_cell})"


class ModifierCell(Modifying, HybridRecurrentCell):
    """The base of cells that change what `base_cell` does, and have its states."""


class ResidualCell(ModifierCell):
    """Adds the input to the output of `base_cell`."""

    def hybrid_forward(self, F: ModuleType, inputs: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        """The sum, and the new states."""
        output, states = self.base_cell(inputs, states)
        return F.elemwise_add(output, inputs), states

    def _unroll(
        self, timeline: Timeline, inputs: T | Sequence[T], states: list[T] | None, merged: bool | None
    ) -> Unrolled[T]:
        return unroll_residual(self.base_cell, timeline, inputs, states, merged)


class ZoneoutCell(Modifying):
    """In training, each element of the output or of the states keeps its previous value with the given probability."""

    def __init__(self, base_cell: RecurrentCell, zoneout_outputs: float = 0.0, zoneout_states: float = 0.0) -> None:
        if isinstance(base_cell, BidirectionalCell):
            raise WrongType("zoneout works step by step: apply it to the cells inside the BidirectionalCell")
        super().__init__(base_cell)
        self.zoneout_outputs = as_rate(zoneout_outputs, "zoneout_outputs")
        self.zoneout_states = as_rate(zoneout_states, "zoneout_states")
        self._prev_output: Value | None = None

    def _alias(self) -> str:
        return "zoneout"

    def reset(self) -> None:
        """Forget the previous output."""
        super().reset()
        self._remember(_prev_output=None)

    def forward(self, inputs: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        """The output and the new states."""
        output, new_states = self.base_cell(inputs, states)
        output = zoneout(output, self._prev_output, self.zoneout_outputs)
        self._remember(_prev_output=output)
        return output, [zoneout(new, old, self.zoneout_states) for new, old in zip(new_states, states, strict=True)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(p_out={self.zoneout_outputs}, p_state={self.zoneout_states}, {self.base_cell})"
