"""The distinct elements of an array. Only the values tell their number, so no graph can hold this."""

from typing import Any

from nbtensor.core.arguments import FLOAT16, FLOAT32, INT64, as_bool
from nbtensor.core.array import Array, Tensor, adopt
from nbtensor.core.context import Backend, backend_of
from nbtensor.core.errors import WrongType
from nbtensor.core.fallback import report_fallback
from nbtensor.core.modes import refuse_tracing
from nbtensor.core.plan import missing_kernel
from nbtensor.core.spec import DENSE
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.lookup.take import take
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


def _run_bounds(backend: Backend, ordered: Buffer) -> Buffer:
    """Where each run of equal elements starts, followed by the end of the last. NaNs come last, and are one run."""
    if not len(ordered):
        return backend.zeros((1,), INT64)
    before, after = ordered[:-1], ordered[1:]
    if ordered.dtype.kind == "f":
        is_number = backend.binary(formulas.equal, before, before)
        changes = backend.binary(formulas.masked, backend.binary(formulas.not_equal, before, after), is_number)
    else:
        changes = backend.binary(formulas.subtract, after, before)  # even if it wraps around
    starts = backend.binary(formulas.add, backend.nonzero_rows(changes), backend.scalar(1, INT64))
    return backend.concatenate([backend.zeros((1,), INT64), starts, backend.full((1,), INT64, len(ordered))], 0)


def unique(x: Tensor, return_inverse: bool = False, return_counts: bool = False) -> Any:
    """The distinct elements of `x` in ascending order, as in NumPy. It is for arrays only.

    `return_inverse` adds the position of each element among them, in the shape of `x`, and `return_counts` how often
    each occurs; both are int64. All NaNs count as one, which comes last. A gradient goes to each first occurrence.
    The size of the result depends on the values, so a hybridized block or compiled step that calls this runs eagerly.
    """
    wants_inverse, wants_counts = as_bool(return_inverse, "return_inverse"), as_bool(return_counts, "return_counts")
    refuse_tracing("the size of what unique gives")
    if not isinstance(x, Array):
        raise WrongType(f"unique: the input must be an NDArray, not {type(x).__name__}")
    if x.stype != DENSE:
        report_fallback(f"unique {missing_kernel([x._spec])} and falls back on dense copies")
    backend, flat, dtype = backend_of(x.ctx), view_as(densely(x), (x.size,)), x._spec.dtype
    order = backend.argsort(flat._data, 0, True, x.size)
    compared = INT64 if dtype.kind != "f" else FLOAT32 if dtype == FLOAT16 else dtype
    keys = flat._data if dtype == compared else backend.cast(flat._data, compared)
    bounds = _run_bounds(backend, backend.gather_rows(keys, order))
    results = [take(flat, adopt(backend.gather_rows(order, bounds[:-1]), x.ctx))]
    if wants_inverse:
        inverse = backend.empty((x.size,), INT64)
        backend.put_rows(inverse, order, backend.entry_rows(bounds, x.size))
        results.append(adopt(inverse.reshape(x.shape), x.ctx))
    if wants_counts:
        results.append(adopt(backend.binary(formulas.subtract, bounds[1:], bounds[:-1]), x.ctx))
    return tuple(results) if len(results) > 1 else results[0]
