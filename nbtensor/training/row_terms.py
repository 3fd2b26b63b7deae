"""Finding the terms of a traced row-sparse gradient, so that an update can sum them itself."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.graph import Entry
from nbtensor.core.spec import DENSE, ROW_SPARSE
from nbtensor.engine.fusion.graph import array_at, spec_at
from nbtensor.engine.lowering.bags import CheckedBags
from nbtensor.engine.lowering.lookups import Positions
from nbtensor.engine.lowering.sparse import LONGEST_FORMULA, as_formula, stored_values
from nbtensor.engine.tracing import Trace
from nbtensor.operators.elementwise.binary import AddN, Binary
from nbtensor.operators.elementwise.casting import _Cast
from nbtensor.operators.linalg.dot import BatchDot, Dot
from nbtensor.operators.lookup.bags import _Spread
from nbtensor.operators.lookup.padded import SumsAtSlots
from nbtensor.operators.lookup.rows import ScatterRows
from nbtensor.operators.shape.broadcasting import _Broadcasting
from nbtensor.operators.shape.reshaping import Reshaping
from nbtensor_ops import formulas
from nbtensor_ops.codegen.buckets import MOST_ROWS
from nbtensor_ops.codegen.entries import OWN, Applied, Entries, Scales
from nbtensor_ops.codegen.row_steps import Sum, Term
from nbtensor_ops.dtypes import computing_dtype

# For the elementwise kernels that store just the rows of one input, the position of the other, which is read there.
_READS_AT_STORED_ROWS = {"left_entries": 1, "left_rows": 1, "right_entries": 0}


class Read(NamedTuple):
    """Stands in a term for the `Place` of an entry's value, or of one buffer of a CSR matrix."""

    entry: Entry
    attribute: str | None = None


def with_places(found: Any, place_of: Callable[[Read], Any]) -> Any:
    """`found`, which is made of tuples, with a place for each `Read`."""
    if type(found) is Read:
        return place_of(found)
    if not isinstance(found, tuple):
        return found
    parts = [with_places(part, place_of) for part in found]
    return tuple(parts) if type(found) is tuple else type(found)(*parts)


def _before(entry: Entry, kind: type) -> Entry:
    """The dense array that operators of one `kind` have turned into `entry`."""
    while isinstance(entry[0].op, kind) and spec_at(entry[0].inputs[0]).stype == DENSE:
        entry = entry[0].inputs[0]
    return entry


def _repeat(rows: Entry, shape: tuple[int, ...]) -> int | None:
    """How many consecutive rows of `shape` each of `rows` becomes in a broadcast, if that is what happens."""
    own = spec_at(rows).shape
    if len(own) == len(shape) > 1 and own[0] == shape[0] and own[-1] == shape[-1]:
        kept = next((at for at, size in enumerate(shape[:-1]) if own[at] != size), len(shape) - 1)
        repeat = math.prod(shape[kept:-1])
        if math.prod(own[kept:-1]) == 1 and repeat * math.prod(shape[:-1]) < 2**32:
            return repeat
    return None


def _factored(product: Entry, count: int) -> tuple[Entry, Entry | None, int] | None:
    """The rows, the scales and the repeat of a `Term` that equals the `count` rows of `product`."""
    node, shape = product[0], spec_at(product).shape
    if math.prod(shape[:-1]) != count or any(spec.stype != DENSE for spec in node.plan.inputs):
        return None
    if isinstance(node.op, _Broadcasting):
        rows = _before(product, _Broadcasting)
        return (rows, None, repeat) if (repeat := _repeat(rows, shape)) else None
    if type(node.op) is BatchDot and spec_at(node.inputs[0]).size == count and count * shape[-2] < 2**32:
        return node.inputs[1], node.inputs[0], shape[-2]  # each matrix is a column times a row
    if isinstance(node.op, Binary) and node.op.formula is formulas.multiply:
        factors = [_before(factor, _Broadcasting) for factor in node.inputs]
        for rows, scales in (factors, factors[::-1]):
            if spec_at(scales).shape == (*shape[:-1], 1) and (repeat := _repeat(rows, shape)):
                return rows, scales, repeat
    return None


def _added(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return None
    are_sums = type(first) is type(second) is Sum
    return Sum(first.terms + second.terms) if are_sums else Applied(formulas.add, (first, second))


class TermFinder:
    """Finds gradients in the active `trace`, to which it adds what their terms read."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._known: dict[Any, Any] = {}

    def _once(self, op: Any, inputs: Sequence[Entry], *key: Any) -> Any:
        """The outputs of a check, which tables with the same ids share."""
        if (key := (*inputs, *key)) not in self._known:
            outputs = apply(op, [*map(array_at, inputs)])
            self._known[key] = [Read(x._entry) for x in (outputs if isinstance(outputs, list) else [outputs])]
        return self._known[key]

    def _computed(self, entry: Entry) -> Any:
        """A `Read` of the value of `entry`, in memory that no update writes."""
        owner = entry
        while owner[0].plan.aliases:
            owner = owner[0].inputs[0]
        return Read(self._trace.entry_of(array_at(entry) * 1) if owner[0].op is None else entry)

    def _scattered(self, op: ScatterRows | SumsAtSlots, rows: Entry, ids: Entry) -> Term | None:
        count = spec_at(ids).size
        if count > MOST_ROWS:
            return None
        if isinstance(op, SumsAtSlots):
            entries = Entries(self._computed(ids), None, True)
        elif op.mode in ("absent", "optional"):
            return None
        else:
            check = Positions(limit=op.shape[0], mode=op.mode, caller=op.name)
            entries = Entries(*self._once(check, [ids], op.shape[0], op.mode))
        rows, scales, repeat = _factored(_before(rows, Reshaping), count) or (rows, None, 1)
        return Term(entries, self._computed(rows), Scales(self._computed(scales)) if scales else None, repeat)

    def _term(self, entry: Entry) -> Term | None:
        op, plan, inputs = entry[0].op, entry[0].plan, entry[0].inputs
        parts: Any
        if type(op) is ScatterRows or type(op) is SumsAtSlots:
            return self._scattered(op, *inputs)
        if type(op) is _Spread:
            parts = (
                *self._once(op._like(CheckedBags), inputs[:2], op.table_shape[0], op.padding),
                op.padding is not None,
            )
            values: Any = self._computed(inputs[2]), OWN
        elif isinstance(op, Dot) and plan.kernel_name == "transposed_csr_times_dense" and not op.transpose_b:
            matrix, formula = stored_values(inputs[0], lambda entry: entry[0].op and entry[0])
            parts, values = (Read(matrix, "indices"), Read(matrix, "indptr")), (Read(matrix, "values"), formula)
        else:
            return None
        if plan.inputs[-1].stype != DENSE or plan.inputs[-1].shape[0] > MOST_ROWS:
            return None
        return Term(Entries(*parts), self._computed(inputs[-1]), Scales(*values))

    def _is_weight(self, entry: Entry, weight: Tensor) -> bool:
        return self._trace.captured.get(entry[0]) is weight

    def gradient(self, entry: Entry, weight: Tensor, depth: int = LONGEST_FORMULA) -> Any:
        """The gradient of a `RowUpdate` of `weight` that equals the row-sparse `entry`, with `Read`s; or None."""
        node = entry[0]
        op, plan = node.op, node.plan
        is_alike = computing_dtype(plan.dtype) == computing_dtype(weight._spec.dtype)
        if op is None or plan.is_fallback or not depth or plan.spec.stype != ROW_SPARSE or not is_alike:
            return None
        if term := self._term(entry):
            return Sum((term,))
        if isinstance(op, Reshaping | _Cast):
            return self.gradient(node.inputs[0], weight, depth)
        own = _READS_AT_STORED_ROWS.get(plan.kernel_name)
        if own is None and plan.kernel_name not in ("union_of_rows", "union_of_entries", "stored_entries"):
            return None
        operands = [
            (OWN if self._is_weight(x, weight) else None) if at == own else self.gradient(x, weight, depth - 1)
            for at, x in enumerate(node.inputs)
        ]
        if type(op) is AddN or (isinstance(op, Binary) and op.formula is formulas.add):
            return functools.reduce(_added, operands)
        return as_formula(op, plan, operands)
