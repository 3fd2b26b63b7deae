"""The updates of a compiled step, as one native replay."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.arguments import FLOAT64, INT64
from nbtensor.core.array import Tensor
from nbtensor.core.context import cpu
from nbtensor.core.graph import Entry
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.fusion.graph import spec_at
from nbtensor.engine.lowering.jit import generates_kernels
from nbtensor.engine.lowering.machines import machine_of
from nbtensor.engine.tracing import Trace
from nbtensor.operators.elementwise.pointwise import Rule
from nbtensor.training.row_terms import Read, TermFinder, with_places
from nbtensor_ops import update_rules
from nbtensor_ops.backend import HostArray
from nbtensor_ops.codegen.row_steps import RowUpdate, sums_in
from nbtensor_ops.codegen.row_updates import can_fuse, in_groups
from nbtensor_ops.recording import Place, Recording


class Target(NamedTuple):
    """A floating-point weight that stores every row, with states that do too, and its traced gradient.

    A row-sparse gradient steps only its own rows.
    """

    name: str
    rule: Rule
    gradient: Tensor
    arrays: Sequence[Tensor]  # the weight, then its states


class Updates(NamedTuple):
    """`run` takes the values of `reads`, the storage of each target's arrays, and a row of hyperparameters for each.

    `launches` has the name of each launch's kernel, and of the weights that it serves.
    """

    targets: Sequence[Target]
    gradients: list[Any]
    reads: list[Entry]
    run: Callable[..., Any]
    launches: list[tuple[str, str]]

    def recorded_again(self) -> "Updates":
        """The same updates, for arrays whose heights have changed."""
        return _recorded(self.targets, self.gradients)

    def rows_of(self, target: int, values: Sequence[Any]) -> HostArray | None:
        """The rows that a target's update changes, with repeats, given the `values` of `reads`. None is all."""
        gradient = self.gradients[target]
        if type(gradient) is _Stored:
            reads: set[Any] = {gradient.rows}
        else:
            reads = {term.entries.positions for total in sums_in(gradient) for term in total.terms}
        if None in reads:
            return None
        found = [(values[self.reads.index(entry)], attribute) for entry, attribute in reads]
        rows = np.concatenate([getattr(x, attribute) if attribute else x for x, attribute in found], axis=None)
        return rows[rows >= 0]


class _Stored(NamedTuple):
    """A gradient that the Program computes: its values, and if it is row-sparse, their rows."""

    values: Read
    rows: Read | None


def _place_of(recording: Recording, argument: int, spec: Spec, attribute: str | None) -> Place:
    if attribute is None:
        return recording.input(argument, None, spec.shape, spec.dtype)
    if attribute == "indptr":
        return recording.input(argument, attribute, (spec.shape[0] + 1,), INT64)
    return recording.input(argument, attribute, None, INT64 if attribute == "indices" else spec.dtype)


def _all_rows(recording: Recording, argument: int, spec: Spec) -> Place:
    return recording.input(argument, None if spec.stype == DENSE else "values", spec.shape, spec.dtype)


def _gradient(finder: TermFinder, entry: Entry, weight: Tensor) -> Any:
    """The terms of a gradient, or else a `_Stored` one."""
    if spec_at(entry).stype == DENSE:
        return _Stored(Read(entry), None)
    terms = finder.gradient(entry, weight) if generates_kernels() else None
    if terms is not None and can_fuse(terms, weight.shape, weight._spec.dtype):
        return terms
    return _Stored(Read(entry, "values"), Read(entry, "indices"))


def record_updates(trace: Trace, targets: Sequence[Target]) -> Updates:
    """The updates of `targets`. Call it in the active `trace`, to which it may add what the updates read."""
    finder = TermFinder(trace)
    return _recorded(targets, [_gradient(finder, trace.entry_of(x.gradient), x.arrays[0]) for x in targets])


def _recorded(targets: Sequence[Target], gradients: list[Any]) -> Updates:
    wanted = list[Read]()
    with_places((*gradients,), wanted.append)
    reads = {entry: at for at, entry in enumerate(dict.fromkeys(read.entry for read in wanted))}
    machine = machine_of(targets[0].arrays[0].ctx if targets else cpu())
    recording, arguments, count = machine.recording(), itertools.count(len(reads)), update_rules.STEP_NUMBERS
    places = {x: _place_of(recording, reads[x.entry], spec_at(x.entry), x.attribute) for x in dict.fromkeys(wanted)}
    tables = [[_all_rows(recording, next(arguments), array._spec) for array in target.arrays] for target in targets]
    hyper = recording.input(next(arguments), None, (len(targets), count), FLOAT64)
    steps = [
        RowUpdate(target.rule, weight, states, hyper.view((count,), at * count), with_places(gradient, places.get))
        for at, (target, gradient, (weight, *states)) in enumerate(zip(targets, gradients, tables, strict=True))
    ]
    names = {step.weight: target.name for step, target in zip(steps, targets, strict=True)}
    groups = in_groups([step for step in steps if type(step.gradient) is not _Stored])
    launches: list[tuple[str, str]] = []
    for group in [*groups, *[[step] for step in steps if type(step.gradient) is _Stored]]:
        if type(group[0].gradient) is _Stored:
            stored: Any = group[0].gradient  # it now has places
            machine.record_stored(recording, group[0], *stored)
        else:
            machine.record_row_updates(recording, group)
        served = ", ".join([names[step.weight] for step in group])
        launches += [(kernel, served) for kernel in recording.kernel_names[len(launches) :]]
    return Updates(targets, gradients, [*reads], recording.finish(), launches)
