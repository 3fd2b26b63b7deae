"""The updates of a compiled step. They read their numbers from the device, and do nothing if the status is set."""

import math
import struct
from collections.abc import Callable, Sequence

from nbtensor_ops import update_rules
from nbtensor_ops.backend import HostArray
from nbtensor_ops.codegen.entries import written_out
from nbtensor_ops.codegen.row_steps import RowUpdate, sums_in
from nbtensor_ops.cuda.generated.columns import Columns
from nbtensor_ops.cuda.generated.parts import PartSource
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.cuda.generated.row_sums import RowSums
from nbtensor_ops.cuda.generated.sorting import Sorted, sort_entries
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.workspace import workspace
from nbtensor_ops.dtypes import computing_dtype
from nbtensor_ops.kernel import FLOAT32, INT64
from nbtensor_ops.recording import DType, Place
from nbtensor_ops.rounding import rounding_for, unrounded
from nbtensor_ops.update_rules import HYPERPARAMETERS

# Takes the columns that a thread holds. Gives a function from the number of one, and its weight, to its gradient.
_Gradients = Callable[[Sequence[str]], Callable[[int, str], str]]


def numbers_layout(dtypes: Sequence[DType]) -> struct.Struct:
    """How the `STEP_NUMBERS` of weights of `dtypes` fill their rows of words: as they compute, and then the key."""
    singles = f"{HYPERPARAMETERS}f{4 * HYPERPARAMETERS}xq"
    return struct.Struct("".join(singles if computing_dtype(x) == FLOAT32 else f"{HYPERPARAMETERS}dq" for x in dtypes))


def uploaded(numbers: HostArray) -> Buffer:
    """The numbers of a step, on the current device."""
    space = workspace()
    space.device.upload(out := space.result(numbers.shape, numbers.dtype), numbers)
    return out


class _Stepper:
    """Writes the part that steps the row `position` of one weight, taken as rows of `width`."""

    def __init__(self, recording: DeviceRecording, update: RowUpdate, width: int, name: str) -> None:
        self._update, self.columns = update, Columns(width, recording.device.warp)
        self.source = source = PartSource(name, computing_dtype(update.weight.dtype))
        with source.block(f"if {source.buffer('status', recording.status)}[0]"):
            source.line("return")
        self._weight = source.buffer("weight", update.weight, True)
        self._states = [source.buffer("state", state, True) for state in update.states]
        self._rounding = rounding_for(update.weight.dtype)

    def _read_numbers(self) -> None:
        source, hyper = self.source, self._update.hyper
        numbers = source.buffer("numbers", hyper._replace(dtype=source.dtype))
        source.line(f"h = {', '.join(f'{numbers}[{at}]' for at in range(HYPERPARAMETERS))}")
        if self._rounding is not unrounded:
            key = hyper.view((1,), HYPERPARAMETERS)._replace(dtype=INT64)
            source.line(f"key = int({source.buffer('key', key)}[0])")

    def _load(self, array: str, at: str, k: int) -> str:
        condition = self.columns.reaches(k)
        return self.source.let(
            "x", f"{array}[{at}]" + (f" if {condition} else element({array}, 0)" if condition else "")
        )

    def _for_each_element(self, gradients: _Gradients, write: Callable[..., None], states: Sequence[str] = ()) -> None:
        """Have `write` append statements, given the names of the index, the gradient, the weight and the `states`.

        All loads come first. They then overlap with the sums, and none has to wait for a store.
        """
        source = self.source
        with self.columns.rounds(source) as columns:
            indices = [source.let("index", f"position * {self.columns.width} + {column}") for column in columns]
            old = [[self._load(array, at, k) for array in (self._weight, *states)] for k, at in enumerate(indices)]
            gradient = gradients(columns)
            for k, at in enumerate(indices):
                with self.columns.own(source, k):
                    write(at, source.let("g", gradient(k, old[k][0])), *old[k])

    def _store_weight(self, at: str, new: str) -> None:
        rounded = new if self._rounding is unrounded else f"{self.source.use(self._rounding)}({new}, {at}, key)"
        self.source.line(f"{self._weight}[{at}] = {rounded}")

    def _apply_rule(self, at: str, gradient: str, own: str, *old: str) -> None:
        source = self.source
        states = ", ".join([*old, own, own, own][:3])
        new = source.let("new", f"{source.use(self._update.rule)}({own}, {gradient}, {states}, h)")
        self._store_weight(at, f"{new}[0]")
        for number, state in enumerate(self._states, 1):
            source.line(f"{state}[{at}] = {new}[{number}]")

    def _add_square(self, at: str, gradient: str, own: str) -> None:
        clipped = self.source.let("g", f"{self.source.use(update_rules.clipped)}(h[2] * {gradient}, h[3])")
        self.source.line(f"squares = fma({clipped}, {clipped}, squares)")

    def _apply_by_row(self, at: str, gradient: str, own: str) -> None:
        self._store_weight(at, f"{self.source.use(update_rules.row_adagrad)}({own}, {gradient}, history, h)")

    def _step_by_row(self, gradients: _Gradients) -> None:
        source, lanes, history = self.source, self.columns.lanes, f"{self._states[0]}[position]"
        known: list[Callable[[int, str], str]] = []

        def kept(columns: Sequence[str]) -> Callable[[int, str], str]:
            if not (known and self.columns.is_one_round):  # a wider row does not fit the registers
                known.append(gradients(columns))
            return known[-1]

        source.line("squares = like(h[0], 0)")
        # Only the lane that writes the history reads it: a shuffle does not order memory accesses.
        source.line(f"previous = {history} if lane == 0 else squares")
        self._for_each_element(kept, self._add_square)
        mean = f"fold(add, squares, {lanes}) / like(squares, {self.columns.width})"
        source.line(f"history = fold(add, previous, {lanes}) + {mean}")
        with source.block("if lane == 0"):
            source.line(f"{history} = history")
        self._for_each_element(kept, self._apply_by_row)

    def step(self, gradients: _Gradients) -> None:
        """Append the step."""
        self._read_numbers()
        if self._update.rule is update_rules.row_adagrad:
            self._step_by_row(gradients)
        else:
            self._for_each_element(gradients, self._apply_rule, self._states)


def record_stored(recording: DeviceRecording, update: RowUpdate, values: Place, rows: Place | None) -> None:
    """Record an update from the `values` of a gradient, for some distinct `rows` or else for all."""
    is_flat = rows is None and update.rule is not update_rules.row_adagrad
    width = 1 if is_flat else math.prod(update.weight.shape[1:])
    stepper = _Stepper(recording, update, width, "update")
    source, lanes = stepper.source, stepper.columns.lanes
    source.line(f"i, lane = split(task, {lanes})")
    source.line("position = i" if rows is None else f"position = {source.buffer('rows', rows)}[i]")
    gradient = source.buffer("gradient", values)

    def gradients(columns: Sequence[str]) -> Callable[[int, str], str]:
        loaded = [source.let("g", f"{gradient}[i * {width} + {column}]") for column in columns]
        return lambda k, own: loaded[k]

    stepper.step(gradients)
    recording.add(source.part(update.weight.size // width if rows is None else rows.size, lanes))


def _record_fused(recording: DeviceRecording, update: RowUpdate, entries: Sorted) -> None:
    stepper = _Stepper(recording, update, math.prod(update.weight.shape[1:]), "update_rows")
    source = stepper.source
    sums = RowSums(recording, entries, sums_in(update.gradient), stepper.columns, source.dtype)
    sums.find_row(source)

    def gradients(columns: Sequence[str]) -> Callable[[int, str], str]:
        held = sums.sum_row(source, columns)
        return lambda k, own: written_out(source, update.gradient, own, lambda total: held[total][k])

    stepper.step(gradients)
    recording.add(source.part(entries.size, stepper.columns.lanes))


def record_row_updates(recording: DeviceRecording, updates: Sequence[RowUpdate]) -> None:
    """Record one of the groups that `in_groups` gives, with one sort. No term may read an array that is updated."""
    lookups = dict.fromkeys(term.entries for total in sums_in(updates[0].gradient) for term in total.terms)
    entries = sort_entries(recording, [*lookups])
    for update in updates:
        _record_fused(recording, update, entries)
