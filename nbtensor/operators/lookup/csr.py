"""Choosing columns and single elements of a CSR matrix."""

import numpy as np

from nbtensor.core.arguments import Shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Backend
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.lookup.rows import scatter_rows
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer, HostArray


def elements_at(backend: Backend, x: Csr, rows: HostArray, columns: HostArray) -> Buffer:
    """The element of `x` at each pair of checked coordinates, which broadcast."""
    rows, columns = np.broadcast_arrays(rows, columns)
    if not rows.size:
        return backend.empty(rows.shape, x.values.dtype)
    return backend.from_host(x.as_scipy(backend)[rows.ravel(), columns.ravel()].reshape(rows.shape), x.values.dtype)


def columns_at(plan: Plan, x: Csr, positions: Buffer) -> Csr:
    """The matrix made of the columns at checked `positions`."""
    backend = plan.backend
    if plan.spec.ctx.device_type == "gpu":
        return x.transposed(backend).take_rows(backend, positions).transposed(backend)
    return Csr.from_scipy(backend, x.as_scipy(backend)[:, backend.to_host(positions)], plan.dtype)


class GatherColumns(Op):
    """`x[:, ids]` for a CSR matrix and a vector of ids. `mode` and `caller` are those of `GatherRows`."""

    name = "_gather_columns"
    rearranges = True
    free_inputs = (1,)
    mode: str
    caller: str

    def infer_shape(self, x: Spec, ids: Spec) -> Shape:
        return x.shape[0], ids.size

    @kernel(CSR, DENSE, gives=CSR)
    def csr_columns(self, plan: Plan, x: Csr, ids: Buffer) -> Csr:
        return columns_at(plan, x, positions_of(plan.backend, ids, x.shape[1], self.mode, self.caller))

    def gradient(self, step: Step, grad: Tensor, x: Tensor, ids: Tensor) -> list[Tensor | None]:
        return [scatter_rows(densely(grad).T, ids, x.shape[::-1], self.mode, DENSE).T, None]


class GatherElements(Op):
    """The elements of a CSR matrix at checked int64 positions in its flattened dense form."""

    name = "_gather_elements"
    rearranges = True
    free_inputs = (1,)

    def infer_shape(self, x: Spec, positions: Spec) -> Shape:
        return positions.shape

    @kernel(CSR, DENSE)
    def with_scipy_on_host(self, plan: Plan, x: Csr, positions: Buffer) -> Buffer:
        return elements_at(plan.backend, x, *np.divmod(plan.backend.to_host(positions), x.shape[1]))

    def gradient(self, step: Step, grad: Tensor, x: Tensor, positions: Tensor) -> list[Tensor | None]:
        return [view_as(scatter_rows(grad, positions, (x.size,), "raise", DENSE), x.shape), None]


def has_flat_positions(x: Spec) -> bool:
    """Whether `GatherElements` takes this array."""
    return x.stype == CSR and x.size < 2**63
