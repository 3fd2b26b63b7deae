"""The updates of a compiled step, as one native replay."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import FLOAT64, INT64
from nbtensor.core.array import Tensor
from nbtensor.core.graph import Entry
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.fusion.graph import spec_at
from nbtensor.engine.tracing import Trace
from nbtensor.operators.elementwise.pointwise import Rule
from nbtensor_ops import update_rules
from nbtensor_ops.cpu import updates
from nbtensor_ops.cpu.lookup.grouping import NO_IDS
from nbtensor_ops.kernel import grain_for
from nbtensor_ops.recording import Place, Recording


class Target(NamedTuple):
    """A float32 or float64 weight on the CPU that stores every row, with states that do too, and its traced gradient.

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

    reads: list[Entry]
    run: Callable[..., Any]
    launches: list[tuple[str, str]]


def _all_rows(recording: Recording, argument: int, spec: Spec) -> Place:
    return recording.input(argument, None if spec.stype == DENSE else "values", spec.shape, spec.dtype)


def _record_update(
    recording: Recording, rule: Rule, argument: int, spec: Spec, tables: list[Place], hyper: Place
) -> None:
    weight, *states = tables
    numbers, width = [hyper.cell(at) for at in range(update_rules.HYPERPARAMETERS)], spec.size // spec.shape[0]
    rows: Any = NO_IDS
    if spec.stype == DENSE:
        gradient = recording.input(argument, None, spec.shape, spec.dtype)
    else:
        rows = recording.input(argument, "indices", None, INT64)
        gradient = recording.input(argument, "values", None, spec.dtype).view((rows.size, width))
    size, grain = gradient.shape[0], grain_for(2 * width + 16)
    if rule is update_rules.row_adagrad:
        recording.launch(updates._update_by_row[spec.dtype], size, grain, rows, gradient, *tables, *numbers[:5])
        return
    if spec.stype == DENSE:
        size, grain = -(-spec.size // updates._DENSE_SPAN), 16
    launch, spare = updates._update[spec.dtype, rule, len(states)], [states[0] if states else weight] * 3
    recording.launch(launch, size, grain, rows, gradient, weight, *[*states, *spare][:3], *numbers)


def record_updates(trace: Trace, targets: Sequence[Target]) -> Updates:
    """The updates of `targets`. Call it in the active `trace`, to which it may add what the updates read."""
    reads = [trace.entry_of(target.gradient) for target in targets]
    recording, launches, argument = Recording(), [], len(reads)
    shape = len(targets), update_rules.HYPERPARAMETERS
    hyper = recording.input(len(reads) + sum(len(target.arrays) for target in targets), None, shape, FLOAT64)
    for number, target in enumerate(targets):
        tables = [_all_rows(recording, argument + at, array._spec) for at, array in enumerate(target.arrays)]
        own = hyper.view(shape[1:], number * shape[1])
        _record_update(recording, target.rule, number, spec_at(reads[number]), tables, own)
        launches += [(kernel, target.name) for kernel in recording.kernel_names[len(launches) :]]
        argument += len(tables)
    return Updates(reads, recording.finish(), launches)
