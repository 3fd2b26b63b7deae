"""Running recurrent cells along sequences of arrays or symbols: what `rnn` and `gluon.rnn` share.

A cell is called with an input and a list of states, and gives an output and new states. A sequence is either merged,
with a time axis, or a list of steps.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import as_float, as_int
from nbtensor.core.array import Array, T, Value
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.spec import CSR
from nbtensor.operators.elementwise.arithmetic import elemwise_add
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.sequence.sequences import sequence_last, sequence_mask, sequence_reverse
from nbtensor.operators.shape.joining import concat, split, stack

# A sequence, merged or not, and the states after it.
Unrolled = tuple[Any, list[T]]


def as_rate(rate: float, what: str) -> float:
    """A probability."""
    if not 0 <= as_float(rate, what) <= 1:
        raise InvalidArgument(f"{what} must be from 0 to 1, not {rate}")
    return rate


class Timeline(NamedTuple):
    """The arguments of `unroll` that describe the sequences. Make one with `timeline_of`."""

    length: int
    layout: str
    valid_length: Any  # None, or of the same kind as the sequences

    @property
    def axis(self) -> int:
        """The time axis of a merged sequence."""
        return self.layout.index("T")

    def arranged(self, sequence: Any, merged: bool | None) -> Any:
        """`sequence` merged, as a list, or with None as it is."""
        if merged is None or isinstance(sequence, Value) == bool(merged):
            return sequence
        if merged:
            return stack(*sequence, axis=self.axis)
        parts = split(sequence, self.length, self.axis, True)
        return [parts] if self.length == 1 else list(parts)

    def masked(self, sequence: Any) -> Any:
        """`sequence`, but merged and with zeros for its padding if there are valid lengths."""
        if self.valid_length is None:
            return sequence
        return sequence_mask(self.arranged(sequence, True), self.valid_length, True, axis=self.axis)

    def cleared_steps(self, sequence: Any) -> Any:
        """A list of the steps, with zeros for the padding: a NaN in it would reach the weights' gradient."""
        is_listed = self.valid_length is not None and not isinstance(sequence, Value)
        if is_listed and any(isinstance(step, Array) and step.stype == CSR for step in sequence):  # they do not stack
            lengths = self.valid_length.reshape((-1, 1))
            return [masked(step, (lengths >= time + 1).astype(step.dtype)) for time, step in enumerate(sequence)]
        return self.arranged(self.masked(sequence), False)

    def backwards(self, sequence: T | Sequence[T]) -> list[T]:
        """The valid steps in reverse order, followed by the padding."""
        steps = self.arranged(sequence, False)
        if self.valid_length is None:
            return list(reversed(steps))
        return self._replace(layout="TN").arranged(sequence_reverse(stack(*steps), self.valid_length, True), False)

    def through(self, cell: Any, inputs: T | Sequence[T], states: list[T] | None, merged: bool | None) -> Unrolled[T]:
        """Call `cell.unroll`. Only Gluon's cells know of valid lengths."""
        more = {} if self.valid_length is None else {"valid_length": self.valid_length}
        return cell.unroll(self.length, inputs, begin_state=states, layout=self.layout, merge_outputs=merged, **more)


def timeline_of(length: int, inputs: Any, layout: str, valid_length: Value | None = None) -> Timeline:
    """Check the arguments of `unroll`."""
    if not isinstance(layout, str) or sorted(layout[:2]) != ["N", "T"]:
        raise InvalidArgument(f"layout must start with NT or TN, as NTC does, but is {layout!r}")
    is_listed = isinstance(inputs, list | tuple) and all(isinstance(step, Value) for step in inputs)
    if not is_listed and not isinstance(inputs, Value):
        raise WrongType(f"inputs must be an NDArray, a Symbol or a list of them, not {type(inputs).__name__}")
    if isinstance(inputs, Array) and inputs.ndim < 2:
        raise InvalidArgument(f"inputs of shape {inputs.shape} do not have the layout {layout}")
    found = len(inputs) if is_listed else inputs.shape[layout.index("T")] if isinstance(inputs, Array) else length
    length = as_int(found if length is None else length, "length")
    if length != found or length < 1:
        raise InvalidArgument(f"length must be positive and match the inputs, but is {length} for {found} steps")
    return Timeline(length, layout, valid_length)


def make_state(func: Callable[..., T], name: str, info: Mapping[str, object] | None, given: Mapping[str, object]) -> T:
    """One initial state for `begin_state`. Only a variable has a use for the layout."""
    arguments = {**(info or {}), **given}
    if getattr(func, "__name__", "") not in ("var", "Variable"):
        arguments.pop("__layout__", None)
    return func(name=name, **arguments)


def checked_states(states: T | list[T] | tuple[T, ...], count: int, cell: object) -> list[T]:
    """The states that a user passed, as a list."""
    listed = list(states) if isinstance(states, list | tuple) else [states]
    if len(listed) != count:
        raise InvalidArgument(f"{type(cell).__name__} takes a list of {count} states, but got {len(listed)}")
    return listed


def _shares(cells: Sequence[Any], states: list[T] | None) -> list[Any]:
    """The states that belong to each cell."""
    if states is None:
        return [None] * len(cells)
    counts = [len(cell.state_info() if callable(cell.state_info) else cell.state_info) for cell in cells]
    if len(states) != sum(counts):
        raise InvalidArgument(f"the cells take a list of {sum(counts)} states, but got {len(states)}")
    return [list(states[start:stop]) for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def step_by_step(
    cell: Any, timeline: Timeline, inputs: T | Sequence[T], states: list[T], merged: bool | None
) -> Unrolled[T]:
    """Call a cell at each step. With valid lengths, each sample's states are those after its last valid step."""
    outputs, visited = [], []
    for x in timeline.cleared_steps(inputs):
        output, states = cell(x, states)
        outputs.append(output)
        visited.append(states)
    if timeline.valid_length is not None:
        states = [sequence_last(stack(*steps), timeline.valid_length, True) for steps in zip(*visited, strict=True)]
    return timeline.arranged(timeline.masked(outputs), merged), states


def step_stack(cells: Sequence[Any], x: T, states: list[T]) -> tuple[T, list[T]]:
    """One step of stacked cells."""
    new_states = []
    for cell, own in zip(cells, _shares(cells, states), strict=True):
        x, own = cell(x, own)
        new_states += own
    return x, new_states


def unroll_stack(
    cells: Sequence[Any], timeline: Timeline, inputs: T | Sequence[T], states: list[T] | None, merged: bool | None
) -> Unrolled[T]:
    """Unroll each cell over the outputs of the one before."""
    new_states = []
    for position, (cell, own) in enumerate(zip(cells, _shares(cells, states), strict=True), 1):
        inputs, own = timeline.through(cell, inputs, own, merged if position == len(cells) else None)
        new_states += own
    return timeline.arranged(inputs, merged), new_states


def unroll_both_ways(
    cells: Sequence[Any],
    timeline: Timeline,
    inputs: T | Sequence[T],
    states: list[T] | None,
    merged: bool | None,
    prefix: str,
) -> tuple[Any, list[T], list[T]]:
    """The joined outputs of a forward and a backward cell, and the final states of each."""
    steps, (forward, backward) = timeline.arranged(inputs, False), _shares(cells, states)
    left, forward = timeline.through(cells[0], steps, forward, merged)
    right, backward = timeline.through(cells[1], timeline.backwards(steps), backward, False)
    right = timeline.backwards(right)
    if isinstance(left, Value):
        return concat(left, timeline.arranged(right, True), dim=2, name=f"{prefix}out"), forward, backward
    pairs = enumerate(zip(left, right, strict=True))
    return [concat(*pair, dim=1, name=f"{prefix}t{time}") for time, pair in pairs], forward, backward


def unroll_residual(
    cell: Any, timeline: Timeline, inputs: T | Sequence[T], states: list[T] | None, merged: bool | None
) -> Unrolled[T]:
    """Unroll a cell, and add its inputs to its outputs."""
    outputs, states = timeline.through(cell, inputs, states, merged)
    inputs = timeline.arranged(timeline.masked(inputs), isinstance(outputs, Value))
    if isinstance(outputs, Value):
        return elemwise_add(outputs, inputs), states
    return list(map(elemwise_add, outputs, inputs)), states


def unroll_stateless(cell: Any, timeline: Timeline, inputs: T | Sequence[T], merged: bool | None) -> Unrolled[T]:
    """Unroll an elementwise cell, in a single call if the sequence is merged."""
    inputs = timeline.arranged(inputs, merged)
    if isinstance(inputs, Value):
        return timeline.masked(cell(inputs, [])[0]), []
    return step_by_step(cell, timeline, inputs, [], merged)
