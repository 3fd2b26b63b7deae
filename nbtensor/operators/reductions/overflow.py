"""Finding results that have left the range of their dtype, by computing them again in float64."""

import functools
from collections.abc import Callable
from typing import Any

from nbtensor.core.alignment import values_at
from nbtensor.core.arguments import FLOAT64, INT64, DType
from nbtensor.core.context import Backend
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import KernelEntry, Op
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, spec_of
from nbtensor.core.storage import Sparse, Storage, values_of, with_values
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer

Run = Callable[..., Any]
# Gives a kernel's function for a plan.
Prepare = Callable[[Plan], Run]

# A generous bound on the error of a float64 sum, as a share of the sum of its terms' magnitudes.
_ROUNDING = 1e-12


def total_dtype(dtype: DType) -> DType:
    """The dtype of a sum. Bools and integers of 8 or 16 bits would overflow at once, so they give int64."""
    return INT64 if dtype.kind != "f" and dtype.itemsize < 4 else dtype


def largest_magnitude(backend: Backend, x: Buffer) -> float:
    """The largest absolute value in `x`: NaN if it has one, and -inf if it is empty. Waits for the device."""
    sizes = backend.unary(formulas.absolute, x).reshape(x.size)
    return float(backend.to_host(backend.reduce(formulas.maximum, sizes, (0,)))[0])


def in_float64(plan: Plan, prepare: Prepare) -> Run:
    """The kernel of `plan`, run on float64 copies of its inputs and giving float64."""

    def wide(spec: Spec) -> Spec:
        return spec_of(spec.shape, FLOAT64, spec.stype, spec.ctx)

    run, cast = prepare(Plan([*map(wide, plan.inputs)], [wide(plan.spec)], False)), plan.backend.cast
    return lambda *inputs: run(*[with_values(x, cast(values_of(x), FLOAT64)) for x in inputs])


def _refusing_overflow(name: str, plan: Plan, prepare: Prepare) -> Run:
    backend, run, estimate = plan.backend, prepare(plan), in_float64(plan, prepare)
    dtype, half_range = plan.dtype, 2 ** (8 * plan.dtype.itemsize - 1)

    def magnitudes(x: Storage) -> Storage:
        return with_values(x, backend.unary(formulas.absolute, backend.cast(values_of(x), FLOAT64)))

    def checked(*inputs: Storage) -> Any:
        result, bounds = run(*inputs), estimate(*map(magnitudes, inputs))
        bound = largest_magnitude(backend, values_of(bounds))
        if not bound < half_range / 2:
            found, estimates = result, estimate(*inputs)
            if isinstance(bounds, Sparse):  # terms that cancel may leave no entry in the other two
                found, estimates = values_at(backend, found, bounds), values_at(backend, estimates, bounds)
            # Wrapping around moves a number by the dtype's whole range, so half of that tells it from rounding.
            errors = backend.binary(formulas.subtract, backend.cast(found, FLOAT64), estimates)
            if not largest_magnitude(backend, errors) + bound * _ROUNDING < half_range:
                wider = "float64" if dtype.itemsize == 8 else "int64"
                raise InvalidArgument(f"{name}: the result overflows {dtype}; cast the input to {wider} with astype")
        return result

    return checked


class Guarded(Op):
    """An operator that adds or multiplies many numbers. `guard` wraps each of its kernels as a plan is made."""

    def __init_subclass__(cls) -> None:
        inherited = len(cls.kernels)
        super().__init_subclass__()
        own = len(cls.kernels) - inherited
        cls.kernels = (*map(_guarded, cls.kernels[:own]), *cls.kernels[own:])

    def guard(self, plan: Plan, prepare: Prepare) -> Run:
        """The function that `plan` runs. By default floats run as they are, and integers refuse to wrap around."""
        if plan.dtype.kind in "iu":
            return _refusing_overflow(self.name, plan, prepare)
        return prepare(plan)


def _guarded(entry: KernelEntry) -> KernelEntry:
    def prepare(op: Guarded, plan: Plan) -> Any:
        return entry.function(op, plan, *plan.inputs) if entry.prepares else functools.partial(entry.function, op, plan)

    @functools.wraps(entry.function)
    def function(op: Guarded, plan: Plan, *specs: Spec) -> Run:
        return op.guard(plan, functools.partial(prepare, op))

    return entry._replace(function=function, prepares=True)
