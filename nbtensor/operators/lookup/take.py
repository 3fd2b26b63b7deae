"""Choosing whole slices by their position along any axis."""

from typing import Unpack

from nbtensor.core.arguments import DType, Shape, as_choice, as_int, resolve_axis
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ONLY_STORED, ROW_SPARSE, Spec
from nbtensor.core.step import Patch, Step
from nbtensor.core.storage import Csr, RowSparse, Storage, as_dense
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.lookup.csr import columns_at
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.lookup.rows import look_up, table_gradient
from nbtensor_ops.backend import Buffer
from nbtensor_ops.dtypes import is_bfloat16, working_dtype

# From this width on, rows go through the kernel of embeddings, which fetches them far ahead.
_WIDE_ROW = 8


class Take(Op):
    """See `take`."""

    name = "take"
    input_names = ("a", "indices")
    rearranges = True
    bfloat16_inputs = (0,)
    free_inputs = (1,)
    axis: int
    mode: str | None

    def infer_shape(self, x: Spec, ids: Spec) -> Shape:
        axis = resolve_axis(self.axis, x.ndim)
        if axis and is_bfloat16(x.dtype):
            raise InvalidArgument(ONLY_STORED)
        return x.shape[:axis] + ids.shape + x.shape[axis + 1 :]

    def infer_dtype(self, x: DType, ids: DType) -> DType:
        return working_dtype(x)

    def _positions(self, plan: Plan, ids: Buffer) -> Buffer:
        return positions_of(plan.backend, ids, plan.inputs[0].shape[self.axis], self.mode or "padded", self.name)

    @kernel(CSR, DENSE, gives=CSR, when=lambda op, x, ids: ids.ndim == 1 and op.axis % 2 == 0)
    def csr_rows(self, plan: Plan, x: Csr, ids: Buffer) -> Csr:
        return x.take_rows(plan.backend, self._positions(plan, ids))

    @kernel(CSR, ANY, gives=CSR, when=lambda op, x, ids: ids.ndim == 1 and op.axis % 2 == 1)
    def csr_columns(self, plan: Plan, x: Csr, ids: Storage) -> Csr:
        return columns_at(plan, x, self._positions(plan, as_dense(plan.backend, ids)))

    @kernel(DENSE, DENSE, when=lambda op, x, ids: op.axis % x.ndim == 0 and x.size >= _WIDE_ROW * x.shape[0])
    @kernel(DENSE, DENSE, when=lambda op, x, ids: is_bfloat16(x.dtype))
    @kernel(ROW_SPARSE, DENSE, when=lambda op, x, ids: op.axis % x.ndim == 0)
    def rows(self, plan: Plan, x: Buffer | RowSparse, ids: Buffer) -> Buffer:
        return look_up(plan.backend, x, self._positions(plan, ids))

    @kernel()
    def slices(self, plan: Plan, x: Buffer, ids: Buffer) -> Buffer:
        positions = self._positions(plan, ids).reshape(ids.size)
        return plan.backend.gather_slices(x, positions, self.axis % x.ndim).reshape(plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, ids: Tensor) -> list[Tensor | Patch | None]:
        axis, is_sparse = self.axis % x.ndim, step.wants(0) == ROW_SPARSE
        # Grouping the ids pays unless they name single elements, and a good share of them.
        if axis == 0 and (is_sparse or x.ndim > 1 or 16 * ids.size < x.size):
            return [table_gradient(grad, ids, x.shape, self.mode or "padded", is_sparse), None]
        scatter = cached_op(ScatterSlices, shape=x.shape, axis=axis, mode=self.mode)
        return [apply2(scatter, densely(grad), densely(ids)), None]


class ScatterSlices(Op):
    """Zeros of `shape`, with each slice added where `take` has found it."""

    name = "_scatter_slices"
    free_inputs = (1,)
    shape: Shape
    axis: int
    mode: str | None

    def infer_shape(self, values: Spec, ids: Spec) -> Shape:
        if values.shape != self.shape[: self.axis] + ids.shape + self.shape[self.axis + 1 :]:
            raise InvalidArgument(f"slices of shape {values.shape} do not fit the shape {self.shape}")
        return self.shape

    @kernel()
    def dense(self, plan: Plan, values: Buffer, ids: Buffer) -> Buffer:
        shape, axis = self.shape, self.axis
        positions = positions_of(plan.backend, ids, shape[axis], self.mode or "padded", self.name, known=True)
        slices = values.reshape((*shape[:axis], ids.size, *shape[axis + 1 :]))
        return plan.backend.scatter_slices(slices, positions.reshape(ids.size), axis, shape[axis])

    def gradient(self, step: Step, grad: Tensor, values: Tensor, ids: Tensor) -> list[Tensor | None]:
        return [apply2(Take(axis=self.axis, mode=self.mode), grad, ids), None]


@builds()
def take(a: T = OMITTED, indices: T = OMITTED, axis: int = 0, mode: str | None = None, **common: Unpack[Common]) -> T:
    """The slices of `a` at `indices` along `axis`. One out of range is an error, unless `mode` is `clip` or `wrap`.

    Without a `mode`, the padding -1 takes the first slice; `raise` refuses that too.
    Rows of a CSR matrix stay CSR. If `a` has a row-sparse gradient buffer, its gradient never becomes dense.
    """
    op = cached_op(Take, axis=as_int(axis, "axis"), mode=as_choice(mode, "mode", (None, "clip", "wrap", "raise")))
    return apply2(op, a, indices, common)
