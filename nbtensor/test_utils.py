"""Helpers for testing models and operators of your own. They draw from `numpy.random`, so seed that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor import autograd
from nbtensor import ndarray as nd
from nbtensor.core.arguments import DTypeLike, ShapeLike, as_choice, as_shape
from nbtensor.core.context import Context, current_context, num_gpus
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.spec import CSR, DENSE, STYPES
from nbtensor.missing import explain_missing
from nbtensor.symbol import Symbol
from nbtensor.symbol.evaluation import evaluate
from nbtensor_ops.backend import HostArray

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = [
    "almost_equal", "assert_allclose", "assert_almost_equal", "check_numeric_gradient", "check_symbolic_backward",
    "check_symbolic_forward", "default_context", "list_gpus", "rand_ndarray", "rand_shape_2d", "rand_shape_3d",
    "rand_shape_nd", "same",
]  # fmt: skip

# The inputs of a symbol or function: in order, or by name.
Location = Sequence[Any] | Mapping[str, Any]

# The default relative and absolute tolerances for floats of each size.
_TOLERANCES = {2: (1e-2, 1e-1), 4: (1e-4, 1e-3), 8: (1e-5, 1e-20)}


def default_context() -> Context:
    """The context that tests run on: the current one."""
    return current_context()


def list_gpus() -> range:
    """The ids of the usable GPUs."""
    return range(num_gpus())


def rand_shape_nd(num_dim: int, dim: int = 10, allow_zero_size: bool = False) -> tuple[int, ...]:
    """A random shape with `num_dim` sizes of at most `dim`."""
    return tuple(np.random.randint(not allow_zero_size, dim + 1, num_dim).tolist())


def rand_shape_2d(dim0: int = 10, dim1: int = 10, allow_zero_size: bool = False) -> tuple[int, ...]:
    """A random shape of at most `(dim0, dim1)`."""
    return rand_shape_nd(1, dim0, allow_zero_size) + rand_shape_nd(1, dim1, allow_zero_size)


def rand_shape_3d(dim0: int = 10, dim1: int = 10, dim2: int = 10, allow_zero_size: bool = False) -> tuple[int, ...]:
    """A random shape of at most `(dim0, dim1, dim2)`."""
    return rand_shape_2d(dim0, dim1, allow_zero_size) + rand_shape_nd(1, dim2, allow_zero_size)


def rand_ndarray(
    shape: ShapeLike,
    stype: str = DENSE,
    density: float | None = None,
    dtype: DTypeLike = None,
    *,
    ctx: Context | None = None,
) -> nd.NDArray:
    """Uniform numbers in [0, 1). A sparse array stores a share `density`, by default random, of entries or rows."""
    shape, dtype = as_shape(shape), dtype or np.float32
    if as_choice(stype, "stype", STYPES) == DENSE:
        return nd.array(np.random.rand(*shape), ctx, dtype)
    density = np.random.rand() if density is None else density
    if not 0 <= density <= 1:
        raise InvalidArgument(f"density must be from 0 to 1, not {density}")
    slots = shape[0] * shape[1] if stype == CSR else shape[0]
    chosen = np.random.default_rng(np.random.randint(2**31)).choice(slots, round(density * slots), replace=False)
    if stype == CSR:
        return nd.sparse.csr_matrix((np.random.rand(len(chosen)), np.divmod(chosen, shape[1] or 1)), shape, ctx, dtype)
    return nd.sparse.row_sparse_array((np.random.rand(len(chosen), *shape[1:]), chosen), shape, ctx, dtype)


def same(a: ArrayLike, b: ArrayLike) -> bool:
    """Whether two arrays have one shape and equal elements."""
    return np.array_equal(a, b)


def _tolerances(a: HostArray, b: HostArray, rtol: float | None, atol: float | None) -> dict[str, Any]:
    sizes = [x.dtype.itemsize for x in (a, b) if x.dtype.kind == "f"]
    defaults = _TOLERANCES[min(sizes)] if sizes else (0, 0)
    return {"rtol": defaults[0] if rtol is None else rtol, "atol": defaults[1] if atol is None else atol}


def almost_equal(
    a: ArrayLike, b: ArrayLike, rtol: float | None = None, atol: float | None = None, equal_nan: bool = False
) -> bool:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` throughout. The defaults suit the narrower dtype."""
    a, b = np.asarray(a), np.asarray(b)
    return bool(np.allclose(a, b, equal_nan=equal_nan, **_tolerances(a, b, rtol, atol)))


def assert_almost_equal(
    a: ArrayLike,
    b: ArrayLike,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
) -> None:
    """Raise an AssertionError that shows the differences unless `almost_equal` holds."""
    a, b = np.broadcast_arrays(np.asarray(a), np.asarray(b))
    message = f"{names[0]} and {names[1]} differ"
    np.testing.assert_allclose(a, b, equal_nan=equal_nan, err_msg=message, **_tolerances(a, b, rtol, atol))


def assert_allclose(a: ArrayLike, b: ArrayLike, rtol: float = 1e-7, atol: float = 0, equal_nan: bool = True) -> None:
    """`assert_almost_equal` with NumPy's defaults."""
    assert_almost_equal(a, b, rtol, atol, equal_nan=equal_nan)


def _by_name(names: Sequence[str], values: Location) -> dict[str, Any]:
    return dict(values) if isinstance(values, Mapping) else dict(zip(names, values, strict=True))


def _arrays(
    names: Sequence[str], values: Location | None, ctx: Context | None, dtype: DTypeLike
) -> dict[str, nd.NDArray]:
    return {name: nd.array(value, ctx, dtype) for name, value in _by_name(names, values or {}).items()}


def _outputs(
    sym: Symbol | Callable[..., Any],
    inputs: dict[str, nd.NDArray],
    aux_states: Location | None,
    ctx: Context | None,
    dtype: DTypeLike,
) -> list[nd.NDArray]:
    if isinstance(sym, Symbol):
        return evaluate(sym, inputs | _arrays(sym.list_auxiliary_states(), aux_states, ctx, dtype))
    result = sym(*inputs.values())
    return list(result) if isinstance(result, list | tuple) else [result]


def check_numeric_gradient(
    sym: Symbol | Callable[..., Any],
    location: Location,
    aux_states: Location | None = None,
    numeric_eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    grad_nodes: Sequence[str] | None = None,
    use_forward_train: bool = True,
    ctx: Context | None = None,
    grad_stype_dict: Mapping[str, str] | None = None,
    dtype: DTypeLike = np.float32,
) -> None:
    """Assert that the gradients of a symbol, or of a function of arrays, agree with central differences.

    `location` holds the inputs, which for a function are named "0", "1" and so on. `grad_nodes` names
    those to check, by default all. The default step and tolerances suit `dtype`.
    """
    names = sym.list_arguments() if isinstance(sym, Symbol) else [str(i) for i in range(len(location))]
    inputs = _arrays(names, location, ctx, dtype)
    step, tolerance = {2: (6e-2, 1e-1), 4: (2e-3, 1e-2), 8: (1e-6, 1e-5)}[np.dtype(dtype).itemsize]
    step = numeric_eps or step
    checked = list(inputs if grad_nodes is None else grad_nodes)
    for name in checked:
        inputs[name].attach_grad(stype=(grad_stype_dict or {}).get(name, DENSE))
    with autograd.record(use_forward_train):
        outputs = _outputs(sym, inputs, aux_states, ctx, dtype)
    heads = [nd.array(np.random.uniform(0.5, 1.5, out.shape), out.ctx, out.dtype) for out in outputs]
    autograd.backward(outputs, heads)

    def total(name: str, values: HostArray) -> float:
        moved = inputs | {name: nd.array(values, ctx, dtype).tostype(inputs[name].stype)}
        with autograd.pause(use_forward_train):
            pairs = zip(_outputs(sym, moved, aux_states, ctx, dtype), heads, strict=True)
            return sum(float(np.sum(np.asarray(out, np.float64) * np.asarray(head))) for out, head in pairs)

    for name in checked:
        values, numeric = inputs[name].asnumpy(), np.zeros(inputs[name].shape)
        for index in np.ndindex(values.shape):
            above, below = values.copy(), values.copy()
            above[index], below[index] = values[index] + step, values[index] - step
            numeric[index] = (total(name, above) - total(name, below)) / (float(above[index]) - float(below[index]))
        labels = f"the gradient of {name}", "its finite differences"
        assert_almost_equal(
            inputs[name].grad, numeric, tolerance if rtol is None else rtol, tolerance if atol is None else atol, labels
        )


def check_symbolic_forward(
    sym: Symbol,
    location: Location,
    expected: Location,
    rtol: float | None = None,
    atol: float | None = None,
    aux_states: Location | None = None,
    ctx: Context | None = None,
    equal_nan: bool = False,
    dtype: DTypeLike = np.float32,
) -> list[nd.NDArray]:
    """Assert that a symbol gives the `expected` outputs in predict mode, and return them."""
    with autograd.pause():
        outputs = _outputs(sym, _arrays(sym.list_arguments(), location, ctx, dtype), aux_states, ctx, dtype)
    for name, want in _by_name(sym.list_outputs(), expected).items():
        assert_almost_equal(outputs[sym.list_outputs().index(name)], want, rtol, atol, (name, "expected"), equal_nan)
    return outputs


def check_symbolic_backward(
    sym: Symbol,
    location: Location,
    out_grads: Location,
    expected: Location,
    rtol: float | None = None,
    atol: float | None = None,
    aux_states: Location | None = None,
    *,
    ctx: Context | None = None,
    dtype: DTypeLike = np.float32,
) -> dict[str, nd.NDArray]:
    """Assert that a symbol's arguments get the `expected` gradients under `out_grads`, and return them."""
    inputs, wanted = _arrays(sym.list_arguments(), location, ctx, dtype), _by_name(sym.list_arguments(), expected)
    for name in wanted:
        inputs[name].attach_grad()
    with autograd.record():
        outputs = _outputs(sym, inputs, aux_states, ctx, dtype)
    heads = _arrays(sym.list_outputs(), out_grads, ctx, dtype)
    autograd.backward(outputs, [heads[name] for name in sym.list_outputs()])
    for name, want in wanted.items():
        assert_almost_equal(inputs[name].grad, want, rtol, atol, (f"the gradient of {name}", "expected"))
    return {name: inputs[name].grad for name in wanted}


explain_missing(__name__)
