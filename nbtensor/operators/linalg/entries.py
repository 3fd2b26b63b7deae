"""CSR matrices whose values are computed. Neither they nor their gradients ever leave the pattern."""

from typing import Any, Unpack

from nbtensor.core.alignment import values_at
from nbtensor.core.arguments import Shape
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.graph import Entry
from nbtensor.core.op import ANY, OMITTED, Common, Op, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, Spec, computing_dtype
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, Storage, to_dense
from nbtensor.operators.elementwise.pointwise import SameShape
from nbtensor.operators.linalg.dot import restricted
from nbtensor_ops.backend import Buffer

# The inputs whose entries each elementwise kernel keeps. Elsewhere, its result does not depend on the other inputs.
_PATTERN_INPUTS = {
    "stored_entries": slice(1), "left_entries": slice(1), "right_entries": slice(1, 2), "union_of_entries": slice(None),
}  # fmt: skip


class _OfCsr(Op):
    """An operator that has no meaning unless its first input is CSR. Symbols infer shapes before that is known."""

    def infer(self, *inputs: Spec) -> Any:
        if inputs[0].stype != CSR:
            raise InvalidArgument(f"needs a csr array, not a {inputs[0].stype} one; convert it with tostype('csr')")
        return super().infer(*inputs)


def needs_only_stored_gradient(matrix: Entry | None) -> bool:
    """Whether a CSR matrix comes elementwise from operators of this module, which read no other part of a gradient."""
    waiting, seen = [matrix], set()
    for entry in waiting:
        if entry is None or entry in seen or entry[0].cut_at or isinstance(entry[0].op, _OfCsr):
            continue
        seen.add(entry)
        node = entry[0]
        if node.op is None or node.plan.kernel_name not in _PATTERN_INPUTS:
            return False
        waiting += node.inputs[_PATTERN_INPUTS[node.plan.kernel_name]]
    return True


class _WithData(_OfCsr):
    name = "_sparse_with_data"
    input_names = ("data", "values")
    free_inputs = (0,)

    def infer_shape(self, pattern: Spec, values: Spec) -> Shape:
        if values.ndim != 1:
            raise InvalidArgument(f"the values must be a vector with one for each entry, but have shape {values.shape}")
        return pattern.shape

    @kernel(CSR, ANY, gives=CSR)
    def on_pattern(self, plan: Plan, pattern: Csr, values: Storage) -> Csr:
        if (given := values.shape[0]) != len(pattern.indices):
            raise InvalidArgument(
                f"with_data: the matrix stores {len(pattern.indices)} entries, but got {given} values"
            )
        dense = to_dense(plan.backend, values)
        return pattern.with_values(plan.backend.copy(dense) if dense is values else dense)

    def gradient(self, step: Step, grad: Tensor, pattern: Tensor, values: Tensor) -> list[Tensor | None]:
        return [None, apply2(cached_op(_DataAt, count=values.size), grad, pattern) if step.needs[1] else None]


class _DataAt(Op):
    """An array's values at the `count` entries of a CSR matrix, as a vector."""

    name = "_data_at"
    free_inputs = (1,)
    count: int

    def infer_shape(self, x: Spec, pattern: Spec) -> Shape:
        return (self.count,)

    @kernel(ANY, CSR)
    def on_pattern(self, plan: Plan, x: Storage, pattern: Csr) -> Buffer:
        return plan.backend.broadcast(values_at(plan.backend, x, pattern), plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, pattern: Tensor) -> list[Tensor | None]:
        return [with_data(pattern, grad), None]


_WITH_DATA = _WithData()


@builds("_sparse_with_data")
def with_data(data: T = OMITTED, values: T = OMITTED, **common: Unpack[Common]) -> T:
    """The CSR matrix that stores the vector `values`, zeros included, in place of the entries of `data`.

    The values come row by row, as in `data.data`. They give the result its dtype, and get its gradient.
    """
    return apply2(_WITH_DATA, data, values, common)


class _RowSoftmax(_OfCsr, SameShape):
    name = "_sparse_row_softmax"
    float_only = True

    @kernel(CSR, gives=CSR)
    def on_pattern(self, plan: Plan, x: Csr) -> Csr:
        backend, dtype = plan.backend, computing_dtype(plan.dtype)
        if dtype == plan.dtype:
            return x.with_values(backend.csr_softmax(x.indptr, x.values))
        return x.with_values(backend.cast(backend.csr_softmax(x.indptr, backend.cast(x.values, dtype)), plan.dtype))

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        dtype = computing_dtype(x._spec.dtype)
        # float16 keeps too few digits of the small shares of a long row.
        shares = step.result() if dtype == x._spec.dtype else row_softmax(x.astype(dtype))
        weighted = shares * restricted(grad, shares).astype(dtype, copy=False)
        return [(weighted - shares * weighted.sum(1, keepdims=True)).astype(x.dtype, copy=False)]


_ROW_SOFTMAX = _RowSoftmax()


@builds("_sparse_row_softmax")
def row_softmax(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The softmax of the entries that each row of a CSR matrix stores. A stored zero counts, and the pattern stays."""
    return apply1(_ROW_SOFTMAX, data, common)
