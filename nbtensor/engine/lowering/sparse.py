"""Products of CSR matrices and of bags with tables, as generated kernels. Those with one pattern share a kernel."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import FLOAT32, FLOAT64, INT64
from nbtensor.core.graph import Entry
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan, traced_plan
from nbtensor.core.spec import CSR, DENSE
from nbtensor.engine.fusion.graph import spec_at
from nbtensor.engine.fusion.past_lookups.functions import Function
from nbtensor.engine.fusion.past_lookups.operators import MappedDot
from nbtensor.engine.lowering.bags import CheckedBags
from nbtensor.engine.lowering.calls import Call, joined, new_entry
from nbtensor.engine.lowering.lookups import AllRows, all_rows
from nbtensor.engine.lowering.machines import machine_of
from nbtensor.engine.lowering.rules import CsrPlace, Lowered, Lowering, lowering_of
from nbtensor.operators.elementwise.binary import Binary
from nbtensor.operators.elementwise.scalar import WithScalar
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.linalg.dot import Dot
from nbtensor.operators.lookup.bags import _OnBags, _Pool, _PoolCsr, _Sizes
from nbtensor.operators.lookup.rows import _CountEntries
from nbtensor_ops.codegen.entries import OWN, Applied, Entries, Scales
from nbtensor_ops.codegen.pooling import Pooling
from nbtensor_ops.cpu.lookup.bags import count_ids
from nbtensor_ops.cpu.lookup.grouping import NO_IDS
from nbtensor_ops.dtypes import computing_dtype
from nbtensor_ops.kernel import grain_for
from nbtensor_ops.recording import Place, Recording

# These bound the length of a kernel. A formula's may double with each step.
_MOST_PRODUCTS, LONGEST_FORMULA = 4, 6
# The kernels that give a CSR matrix the pattern which all their inputs have.
_ON_ONE_PATTERN = ("stored_entries", "union_of_entries")


def as_formula(op: Op, plan: Plan, operands: Sequence[Any]) -> Applied | None:
    """What an elementwise call on floats of one shape does to each element, given the formulas of its inputs."""
    is_plain = all((spec.shape, spec.dtype) == (plan.shape, plan.dtype) for spec in plan.inputs)
    if not is_plain or plan.dtype not in (FLOAT32, FLOAT64) or plan.is_fallback or None in operands:
        return None
    if isinstance(op, Unary | Binary):
        return Applied(op.formula, (*operands,))
    if not isinstance(op, WithScalar) or op._computing_dtype(plan) != plan.dtype:
        return None
    if op._of_one:
        return Applied(op._of_one, (*operands,))
    return Applied(op.formula, (operands[0], float(op.scalar))[:: -1 if op.is_reversed else 1])


def stored_values(matrix: Entry, maker: Callable[[Entry], Any], depth: int = LONGEST_FORMULA) -> tuple[Entry, Any]:
    """The first CSR matrix with the pattern of `matrix`, and the formula of its values that gives those of `matrix`.

    `maker` gives the call or the node behind an entry, or None.
    """
    call = maker(matrix)
    if depth and call and call.plan.kernel_name in _ON_ONE_PATTERN:
        origins, operands = zip(*[stored_values(entry, maker, depth - 1) for entry in call.inputs], strict=True)
        if len({*origins}) == 1 and (formula := as_formula(call.op, call.plan, operands)):
            return origins[0], formula
    return matrix, OWN


def _formula_of(function: Function) -> Any:
    """The formula of a short elementwise function of one table, or None."""
    if len(function.operands) > 1 or len(function.calls) > LONGEST_FORMULA:
        return None
    values: list[Any] = [OWN]
    for op, plan, reads, _ in function.calls:
        if not (formula := as_formula(op, plan, [values[number] for number in reads])):
            return None
        values.append(formula)
    return values[function.result]


class _Product(NamedTuple):
    """`weights` is a vector for bags, and otherwise the CSR matrix. Each has a formula, as the table does."""

    call: Call
    weights: Entry
    of_weights: Any
    table: Entry
    of_table: Any


class _Products(NamedTuple):
    """`pattern` is a CSR matrix, or what `CheckedBags` gives."""

    pattern: tuple[Entry, ...]
    has_padding: bool
    members: list[_Product]

    def as_call(self) -> Call:
        inputs = [*dict.fromkeys([*self.pattern, *[entry for x in self.members for entry in (x.weights, x.table)]])]

        def lower(recording: Recording, outputs: list[Place], *arguments: Any) -> None:
            places, first = dict(zip(inputs, arguments, strict=True)), arguments[0]
            if isinstance(first, CsrPlace):
                entries, places[inputs[0]] = Entries(first.indices, first.indptr), first.values
            else:
                entries = Entries(first, arguments[1], self.has_padding)
            poolings = [
                Pooling(out, places[x.table], Scales(places[x.weights], x.of_weights), x.of_table)
                for out, x in zip(outputs, self.members, strict=True)
            ]
            machine_of(self.members[0].call.plan.spec.ctx).record_poolings(recording, entries, poolings)

        calls = [member.call for member in self.members]
        op = Lowered(name="_sparse_products", lowering=lower, parts=tuple(call.op.name for call in calls))
        return joined(op, inputs, [call.outputs[0] for call in calls], calls[0].label)


@lowering_of.register
def _lower_row_sizes(op: _CountEntries, plan: Plan) -> Lowering | None:
    def lower(recording: Recording, outputs: list[Place], x: CsrPlace) -> None:
        recording.launch(count_ids[INT64], x.shape[0], grain_for(1), x.indptr, NO_IDS, outputs[0])

    return lower if op.axis in (1, -1) else None


class _Gatherer:
    def __init__(self, calls: Sequence[Call], full_tables: Collection[Entry]) -> None:
        self.first: list[Call] = []
        self.steps: list[Call | _Products] = []
        self._makers = {entry: call for call in calls for entry in call.outputs}
        self._full_tables = full_tables
        self._dense = {call.inputs[0]: call.outputs[0] for call in calls if type(call.op) is AllRows}
        self._checked: dict[Any, tuple[Entry, ...]] = {}
        self._open: dict[Any, _Products] = {}
        # For each output of a repeated check, that of the first.
        self.same: dict[Entry, Entry] = {}

    def _planned(self, op: Op, inputs: Sequence[Entry], label: str) -> Call:
        plan = traced_plan(op, [*map(spec_at, inputs)])
        node, _ = new_entry(op, plan, inputs)
        return Call(op, plan, inputs, [(node, at) for at in range(len(plan.outputs))], label)

    def _all_rows(self, table: Entry, label: str) -> Entry:
        if table in self._full_tables and table not in self._dense:
            self.first.append(all_rows(table, label))
            self._dense[table] = self.first[-1].outputs[0]
        return self._dense.get(table, table)

    def _bags(self, call: Call) -> tuple[Entry, ...]:
        """The outputs of the one check of the bags that `call` reads."""
        assert isinstance(call.op, _OnBags)
        check = call.op._like(CheckedBags)
        if (key := (check.key, *call.inputs[:2])) not in self._checked:
            self.steps.append(planned := self._planned(check, call.inputs[:2], call.label))
            self._checked[key] = (*planned.outputs,)
        return self._checked[key]

    def _product(self, call: Call) -> _Product | None:
        op, plan, inputs = call.op, call.plan, call.inputs
        is_plain_dot = type(op) is Dot and not (op.transpose_a or op.transpose_b)
        if type(op) is _Pool:
            weights, table, formula = (inputs[2], OWN), inputs[3], OWN
        elif type(op) is MappedDot or type(op) is _PoolCsr or is_plain_dot:
            if plan.inputs[0].stype != CSR:
                return None
            weights, table = stored_values(inputs[0], self._makers.get), inputs[1]
            formula = _formula_of(op.function) if type(op) is MappedDot else OWN
        else:
            return None
        spec = spec_at(table)
        dtypes = {computing_dtype(dtype) for dtype in (plan.dtype, spec.dtype, spec_at(weights[0]).dtype)}
        is_float = dtypes in ({FLOAT32}, {FLOAT64})
        has_rows = plan.spec.size and (spec.stype == DENSE or table in self._full_tables)
        if formula is None or plan.is_fallback or not (is_float and has_rows):
            return None
        return _Product(call, *weights, self._all_rows(table, call.label), formula)

    def _add_product(self, product: _Product) -> None:
        call = product.call
        padding = getattr(call.op, "padding", None)
        pattern = self._bags(call) if type(call.op) is _Pool else (product.weights,)
        earlier = self._open.get(key := (pattern, product.weights))
        is_ready = product.table[0].op is None or type(product.table[0].op) is AllRows
        if earlier and is_ready and len(earlier.members) < _MOST_PRODUCTS:
            earlier.members.append(product)
        else:
            self._open[key] = _Products(pattern, padding is not None, [product])
            self.steps.append(self._open[key])

    def _add_sizes(self, call: Call, has_padding: bool) -> None:
        def lower(recording: Recording, outputs: list[Place], positions: Place, indptr: Place) -> None:
            machine_of(call.plan.spec.ctx).record_sizes(recording, indptr, positions if has_padding else None, *outputs)

        op = Lowered(name=call.op.name, lowering=lower, parts=(call.op.name,))
        self.steps.append(joined(op, self._bags(call), call.outputs, call.label))

    def add(self, call: Call) -> None:
        """Take the next call."""
        op = call.op
        if op.writes:  # no product may move past it
            self._open.clear()
        if product := self._product(call):
            self._add_product(product)
        elif type(op) is CheckedBags and not call.plan.is_fallback:
            self.same.update(zip(call.outputs, self._bags(call), strict=True))
        elif type(op) is _Sizes and not call.plan.is_fallback:
            self._add_sizes(call, op.padding is not None)
        else:
            self.steps.append(call)


def gather_products(
    calls: Sequence[Call], needed: Sequence[Entry], full_tables: Collection[Entry]
) -> tuple[list[Call], dict[Entry, Entry]]:
    """Calls that give the `needed` entries, and for each of those that goes by a new name, that name."""
    gatherer = _Gatherer(calls, full_tables)
    for call in calls:
        gatherer.add(call)
    kept, read = [], {*needed}
    for step in reversed(gatherer.steps):
        call = step if isinstance(step, Call) else step.as_call()
        if call.plan.kernel_name not in _ON_ONE_PATTERN or call.outputs[0] in read:  # else it is now a formula
            kept.append(call)
            read.update(call.inputs)
    return gatherer.first + kept[::-1], gatherer.same
