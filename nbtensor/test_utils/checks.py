"""Checking the outputs and gradients of symbols."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtensor import autograd
from nbtensor import ndarray as nd
from nbtensor.core.arguments import DTypeLike
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument, user_frame
from nbtensor.core.spec import DENSE
from nbtensor.executor import Executor
from nbtensor.symbol import Symbol
from nbtensor.symbol.evaluation import evaluate
from nbtensor.symbol.symbol import GradReq
from nbtensor.test_utils.comparisons import assert_almost_equal
from nbtensor_ops.backend import HostArray

# The inputs of a symbol or function: in order, or by name.
Location = Sequence[Any] | Mapping[str, Any]
# One tolerance, or one for each dtype.
Tolerance = float | Mapping[Any, float] | None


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


def _differences(function: Callable[[HostArray], float], values: HostArray, step: float) -> HostArray:
    """The gradient of `function` at `values`, by central differences."""
    gradient = np.zeros(values.shape)
    for index in np.ndindex(values.shape):
        above, below = values.copy(), values.copy()
        above[index], below[index] = values[index] + step, values[index] - step
        if above[index] == below[index]:
            raise InvalidArgument(f"a step of {step} does not change the {values.dtype} number {values[index]}")
        gradient[index] = (function(above) - function(below)) / (float(above[index]) - float(below[index]))
    return gradient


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
        numeric = _differences(functools.partial(total, name), inputs[name].asnumpy(), step)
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


def numeric_grad(
    executor: Executor,
    location: Location,
    aux_states: Location | None = None,
    eps: float = 1e-4,
    use_forward_train: bool = True,
    dtype: DTypeLike = np.float32,
) -> dict[str, HostArray]:
    """For each argument in `location`, the gradient of the sum of the first output, by central differences.

    The two points are `eps` apart. An argument of integers gets zeros. The executor is left holding `location`.
    """
    given = _by_name(list(executor.arg_dict), location)
    states = _by_name(list(executor.aux_dict), aux_states or {})
    states = {name: np.array(states.get(name, array)) for name, array in executor.aux_dict.items()}
    executor.copy_params_from({name: nd.array(x, dtype=np.asarray(x).dtype) for name, x in given.items()})

    def reset(name: str, values: HostArray) -> None:
        executor.arg_dict[name][:] = values
        for state, saved in states.items():
            executor.aux_dict[state][:] = saved

    def total(name: str, values: HostArray) -> float:
        reset(name, values)
        return float(np.asarray(executor.forward(use_forward_train)[0]).sum(dtype=np.float64))

    gradients = {}
    for name, value in given.items():
        values = executor.arg_dict[name].asnumpy()
        if np.asarray(value).dtype.kind == values.dtype.kind == "f":
            gradients[name] = _differences(functools.partial(total, name), values, eps / 2).astype(dtype)
        else:
            gradients[name] = np.zeros(values.shape, dtype)
        reset(name, values)
    return gradients


def _results(executor: Executor, names: Sequence[str], is_train: bool) -> dict[str, nd.NDArray]:
    """The outputs under `names`. In training they also serve as their own gradients, and the arguments' are added."""
    outputs = [output.copy() for output in executor.forward(is_train)]
    if is_train:
        executor.backward(outputs)
    gradients = {name: grad for name, grad in executor.grad_dict.items() if is_train and grad is not None}
    return dict(zip(names, outputs, strict=True)) | gradients


def _for_dtype(tolerance: Tolerance, dtype: DTypeLike) -> float | None:
    if isinstance(tolerance, Mapping):
        return {np.dtype(key): value for key, value in tolerance.items()}.get(np.dtype(dtype))
    return tolerance


def check_consistency(
    sym: Symbol | Sequence[Symbol],
    ctx_list: Sequence[Mapping[str, Any]],
    scale: float = 1.0,
    grad_req: GradReq = "write",
    arg_params: Mapping[str, Any] | None = None,
    aux_params: Mapping[str, Any] | None = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    raise_on_err: bool = True,
    ground_truth: Mapping[str, Any] | None = None,
    equal_nan: bool = False,
    use_uniform: bool = False,
    rand_type: DTypeLike = np.float64,
) -> Mapping[str, Any]:
    """Assert that a symbol, or one for each binding, gives the same results when it is bound in several ways.

    Each item of `ctx_list` holds the keywords of `simple_bind`. Arguments that `arg_params` lacks are normal numbers,
    or uniform ones, of size `scale`; states that `aux_params` lacks are zero. The outputs and gradients are compared
    with `ground_truth`, or else with those of the widest dtype, which are returned. Without `raise_on_err`, it warns.
    """
    symbols = [sym] * len(ctx_list) if isinstance(sym, Symbol) else list(sym)
    if len(symbols) != len(ctx_list) or len(ctx_list) < (2 if ground_truth is None else 1):
        raise InvalidArgument(
            f"needs two or more bindings and a symbol for each, not {len(ctx_list)} and {len(symbols)}"
        )
    names = symbols[0].list_outputs()
    if any((other.list_arguments(), other.list_outputs()) != (symbols[0].list_arguments(), names) for other in symbols):
        raise InvalidArgument("the symbols must have the same arguments and outputs")
    executors = [
        each.simple_bind(grad_req=grad_req, **binding) for each, binding in zip(symbols, ctx_list, strict=True)
    ]
    inputs = {**(arg_params or {}), **(aux_params or {})}
    for name, array in executors[0].arg_dict.items():
        if name not in inputs:
            draw = np.random.uniform(-1, 1, array.shape) if use_uniform else np.random.normal(size=array.shape)
            inputs[name] = (scale * draw).astype(rand_type)
    for executor in executors:
        arrays = executor.arg_dict | executor.aux_dict
        if unknown := sorted(inputs.keys() - arrays.keys()):
            raise InvalidArgument(f"the symbol has no inputs called {unknown}")
        for name, value in inputs.items():
            arrays[name][:] = value
    widest = int(np.argmax([np.dtype(executor.outputs[0].dtype).itemsize for executor in executors]))
    has_gradients = any(grad is not None for grad in executors[0].grad_dict.values())
    for is_train in (False, True)[: 1 + has_gradients]:
        results = [_results(executor, names, is_train) for executor in executors]
        truth = results[widest] if ground_truth is None else ground_truth
        if is_train == has_gradients and not results[0].keys() & truth.keys():
            raise InvalidArgument(f"ground_truth has none of the results {list(results[0])}")
        for number, name, result in [(at, *item) for at, found in enumerate(results) for item in found.items()]:
            labels = f"{name} of binding {number} in {'training' if is_train else 'prediction'}", "the reference"
            try:
                if name in truth:
                    tolerances = _for_dtype(rtol, result.dtype), _for_dtype(atol, result.dtype)
                    assert_almost_equal(result, truth[name], *tolerances, labels, equal_nan)
            except AssertionError as error:
                if raise_on_err:
                    raise
                warnings.warn(str(error), stacklevel=user_frame()[2])
    return truth
