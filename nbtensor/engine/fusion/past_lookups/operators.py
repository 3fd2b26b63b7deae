"""The operators that look rows up before a function of them is applied."""

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.array import Tensor, wrap
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply
from nbtensor.core.graph import Node
from nbtensor.core.modes import Scope, building, local
from nbtensor.core.op import ANY, Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec, spec_of
from nbtensor.core.step import Patch, Step
from nbtensor.core.storage import Csr, RowSparse, Storage, as_dense, read_rows, stype_of
from nbtensor.engine.fusion.past_lookups.functions import Function
from nbtensor.engine.fusion.past_lookups.gradient_rows import IN_USE, NOTHING, Flow, stored_as_before
from nbtensor.operators.elementwise.casting import identity
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.linalg.dot import Dot, dot, operand_gradient
from nbtensor.operators.lookup.bags import _Pool
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.lookup.rows import GatherRows, scatter_rows, table_gradient
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.dtypes import working_dtype


class GatherFirst(GatherRows):
    """The lookup of a table that a function was applied to. Its gradient is stored as that function's would be."""

    stores: str

    def gradient(self, step: Step, grad: Tensor, table: Tensor, ids: Tensor) -> list[Tensor | Patch | None]:
        if not step.needs[0]:
            return [None, None]
        if self.stores != IN_USE and step.wants(0) != ROW_SPARSE:
            return [table_gradient(grad, ids, table.shape, self.mode, False), None]
        rows = scatter_rows(grad, ids, table.shape, self.mode, ROW_SPARSE)
        return [stored_as_before(rows, self.stores, ROW_SPARSE), None]


def _padded(backend: Backend, rows: Buffer) -> Buffer:
    """`rows`, with the first repeated up to one of a few lengths, so that the plans for that length serve again."""
    missing = -len(rows) % (1 << max(len(rows).bit_length() - 4, 0))
    return backend.concatenate([rows, backend.broadcast(rows[:1], (missing,))], 0) if missing else rows


def _stored_among(backend: Backend, table: RowSparse, rows: Buffer) -> RowSparse:
    """`table[rows]`, which stores only the rows that the table does."""
    slots = backend.search(table.indices, rows, True)  # -1 for a row that is not stored
    stored = backend.nonzero_rows(backend.binary(formulas.add, slots, backend.scalar(1, slots.dtype)))
    values = backend.gather_rows(table.values, backend.gather_rows(slots, stored))
    return RowSparse(values, stored, (len(rows), *table.shape[1:]))


def _variable(data: Storage, like: Spec) -> Tensor:
    node = Node(None, ())
    node.plan = Plan((), (spec_of(data.shape, like.dtype, stype_of(data), like.ctx, like.is_mask),), False)
    return wrap(data, node.plan.spec, None, (node, 0))


class _OnSomeRows(Op):
    """Applies `function` to rows whose number only the data tell. The last inputs are its operands, tables first.

    With `keeps_storage`, it sees which of the rows a row-sparse table stores.
    """

    bfloat16_inputs = tuple(range(1, 64))  # the function's own operators have accepted them
    function: Function
    flows: tuple[Flow, ...]
    keeps_storage: bool

    def _like(self, kind: type["_OnSomeRows"], **fields: object) -> Op:
        return kind(function=self.function, flows=self.flows, keeps_storage=self.keeps_storage, **fields)

    def infer_dtype(self, *inputs: DType) -> Any:
        return self.function.spec.dtype

    def _operands_at(self, backend: Backend, rows: Buffer, operands: Sequence[Storage]) -> list[Tensor]:
        chosen = list(operands)
        for at, table in enumerate(operands[: self.function.table_count]):
            is_sparse = self.keeps_storage and type(table) is RowSparse
            take: Callable[..., Storage] = _stored_among if is_sparse else read_rows
            chosen[at] = take(backend, table, rows)
        return [_variable(data, spec) for data, spec in zip(chosen, self.function.operands, strict=True)]

    def _mapped(self, backend: Backend, rows: Buffer, operands: Sequence[Storage]) -> Buffer:
        with building(None), Scope(False, None):
            result = self.function(self._operands_at(backend, _padded(backend, rows), operands))
        return as_dense(backend, result._data)[: len(rows)]

    def _gradients(self, step: Step, grad: Tensor, operands: Sequence[Tensor]) -> list[Tensor | None]:
        """The operands' gradients, given that of the function, which stores the rows in use."""
        first = len(step.needs) - len(operands)
        wanted = [step.wants(at) if step.needs[at] else None for at in range(first, len(step.needs))]
        found: list[Tensor | None] = [None] * len(operands)
        for at, flow in enumerate(self.flows):
            if wanted[at] and flow.rule:
                found[at], wanted[at] = flow.rule([grad, *operands]), None
        rest = [at for at, stype in enumerate(wanted) if stype and self.flows[at].stores != NOTHING]
        if rest and local.mode.recording:  # only the function of whole tables can be differentiated again
            whole = self.function.gradients([identity(x) for x in operands], grad, wanted)
            return [whole[at] if at in rest else each for at, each in enumerate(found)]
        if rest:
            results = apply(self._like(_Gradients, positions=tuple(rest)), [grad, *operands])
            for at, result in zip(rest, results if len(rest) > 1 else [results], strict=True):
                is_table = at < self.function.table_count
                found[at] = (
                    stored_as_before(result, self.flows[at].stores, step.wants(first + at)) if is_table else result
                )
        return found


class _Gradients(_OnSomeRows):
    """The gradients of the operands at `positions`. It computes the function again, and is never recorded."""

    name = "_mapped_rows_gradient"
    positions: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        stypes = tuple([ROW_SPARSE if at < self.function.table_count else DENSE for at in self.positions])
        self.kernels = (type(self).kernels[0]._replace(gives=stypes),)  # type: ignore[misc]

    def output_names(self) -> tuple[str, ...]:
        return tuple([f"output{at}" for at in self.positions])

    def infer_shape(self, grad: Spec, *operands: Spec) -> list[Shape]:
        return [operands[at].shape for at in self.positions]

    def infer_dtype(self, *inputs: DType) -> list[DType]:
        return [working_dtype(inputs[1 + at]) for at in self.positions]

    @kernel(ROW_SPARSE, ANY, ...)
    def on_stored_rows(self, plan: Plan, grad: RowSparse, *operands: Storage) -> list[Storage]:
        backend, count = plan.backend, len(grad.indices)
        arrays = self._operands_at(backend, _padded(backend, grad.indices), operands)
        padding = backend.zeros((len(arrays[0]) - count, *grad.shape[1:]), grad.values.dtype)
        head = _variable(backend.concatenate([grad.values, padding], 0), plan.inputs[0])
        wanted = [DENSE if at in self.positions else None for at in range(len(operands))]
        with building(None), Scope(False, None):
            found = self.function.gradients(arrays, head, wanted)
        results: list[Storage] = []
        for at, spec in zip(self.positions, plan.outputs, strict=True):
            each = found[at]
            # A copy, since a rule may give several operands one array.
            values = backend.zeros(arrays[at].shape, spec.dtype) if each is None else as_dense(backend, each._data)
            is_table = spec.stype == ROW_SPARSE
            results.append(
                RowSparse(backend.copy(values[:count]), grad.indices, spec.shape) if is_table else backend.copy(values)
            )
        return results


class MappedRows(_OnSomeRows):
    """The function's result, storing only the rows that `lookup` reads. The first inputs tell it which."""

    name = "_mapped_rows"
    lookup: Op

    def __post_init__(self) -> None:
        self.key = type(self), self.function, self.flows, self.keeps_storage, self.lookup.key

    def infer_shape(self, *inputs: Spec) -> Shape:
        return self.function.spec.shape

    def gives_mask(self, *inputs: Spec) -> bool:
        return self.function.spec.is_mask

    def _positions(self, plan: Plan, first: Any, *others: Any) -> Buffer:
        lookup = self.lookup
        if isinstance(lookup, GatherRows):
            return positions_of(plan.backend, first, plan.shape[0], lookup.mode, lookup.caller).reshape(first.size)
        return lookup._bags(plan, first, others[0]).rows if isinstance(lookup, _Pool) else first.indices

    @kernel(ANY, ..., gives=ROW_SPARSE)
    def rows_in_use(self, plan: Plan, *inputs: Storage) -> RowSparse:
        rows, _ = plan.backend.group(self._positions(plan, *inputs), plan.shape[0])
        return RowSparse(self._mapped(plan.backend, rows, inputs[-len(self.function.operands) :]), rows, plan.shape)

    def gradient(self, step: Step, grad: Tensor, *inputs: Tensor) -> list[Tensor | None]:
        first = len(inputs) - len(self.function.operands)
        return [*[None] * first, *self._gradients(step, grad, inputs[first:])]


class MappedDot(_OnSomeRows):
    """The product of a CSR matrix and the function's result."""

    name = "_mapped_dot"

    def infer_shape(self, matrix: Spec, *operands: Spec) -> Shape:
        return (matrix.shape[0], *self.function.spec.shape[1:])

    @kernel(CSR, ANY, ...)
    def on_rows_in_use(self, plan: Plan, matrix: Csr, *operands: Storage) -> Buffer:
        rows, slots = plan.backend.group(matrix.indices, matrix.shape[1])
        return plan.backend.csr_dot(matrix.indptr, slots, matrix.values, self._mapped(plan.backend, rows, operands))

    def gradient(self, step: Step, grad: Tensor, matrix: Tensor, *operands: Tensor) -> list[Tensor | None]:
        shape, for_matrix = self.function.spec.shape, None
        width = self.function.spec.size // shape[0]
        grad = view_as(densely(grad), (len(matrix), width))
        if step.needs[0]:
            in_use = self._like(MappedRows, lookup=Dot(transpose_a=False, transpose_b=False))
            is_on_pattern = step.wants(0) == CSR and not local.mode.recording
            table = apply(in_use, [matrix, *operands]) if is_on_pattern else self.function(operands)
            for_matrix = operand_gradient(matrix, step.wants(0), grad, view_as(table, (shape[0], width)), False, True)
        if not any(step.needs[1:]):
            return [for_matrix, *[None] * len(operands)]
        return [for_matrix, *self._gradients(step, view_as(dot(matrix, grad, transpose_a=True), shape), operands)]


class PoolMapped(_Pool):
    """Pools the result of `MappedRows`, without a dense copy of it."""

    @kernel(DENSE, DENSE, DENSE, ROW_SPARSE)
    def of_stored_rows(self, plan: Plan, ids: Buffer, offsets: Buffer, weights: Buffer, table: RowSparse) -> Buffer:
        backend, bags = plan.backend, self._bags(plan, ids, offsets)
        values = table.values if table.values.dtype == plan.dtype else backend.cast(table.values, plan.dtype)
        slots = backend.search(table.indices, bags.rows, True)
        return backend.csr_dot(bags.indptr, slots, self._weights(plan, bags, weights), values)
