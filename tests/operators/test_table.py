"""Every operator against NumPy, finite differences and, when sparse, its dense equivalent."""

import warnings

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd, on_demand
from nbtensor.core import dispatch, plan
from nbtensor.core.op import OPERATORS
from nbtensor.operators.reductions import shortcuts
from operator_table import D, all_cases, as_list, sparse_variants

TOLERANCE = {"float16": 3e-2, "float32": 2e-4, "float64": 1e-9}
STEP = 1e-6

every_case = pytest.mark.parametrize("case", all_cases(), ids=str)
DIFFERENTIATED = [case for case in all_cases() if case.differentiable and not case.random]


def close(got, want, tolerance):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got.asnumpy().astype("f8"), np.asarray(want, "f8"), rtol=tolerance, atol=tolerance)


def check_outputs(case, outputs, before, dtype):
    if case.random:
        assert case.reference(outputs[0].asnumpy(), *before)
        return
    for got, want in zip(outputs, as_list(case.reference(*before)), strict=True):
        close(got, want, TOLERANCE[dtype] * case.tolerance)


def as_reference_inputs(case, arrays):
    """The inputs as the arrays hold them, rounded to their dtype."""
    values = [array.asnumpy() for array in arrays]
    return [value.astype("f8") if value.dtype.kind == "f" else value for value in values]


def differences(function, values, position):
    """The gradient of a scalar function, by central differences."""
    grad = np.zeros(values[position].shape)
    for index in np.ndindex(grad.shape):
        for sign in (1, -1):
            moved = [value.copy() for value in values]
            moved[position][index] += sign * STEP
            grad[index] += sign * function(moved) / (2 * STEP)
    return grad


def expected_gradients(case, values, heads):
    if case.gradient:
        return case.gradient(heads, *values)

    def total(moved):
        return sum(np.sum(out * head) for out, head in zip(as_list(case.reference(*moved)), heads, strict=True))

    return [differences(total, values, position) for position in case.differentiable]


def assert_canonical(array):
    if array.stype != D:
        array.check_format()


@every_case
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_values_and_gradients(case, dtype):
    mx.random.seed(0)
    arrays = case.arrays(dtype)
    values = as_reference_inputs(case, arrays)
    outputs, grads = case.run(arrays)
    check_outputs(case, outputs, values, dtype)
    assert all(grad.dtype == np.dtype(dtype) for grad in grads)
    if case in DIFFERENTIATED:
        for got, want in zip(grads, expected_gradients(case, values, case.heads(outputs)), strict=True):
            close(got, want, max(TOLERANCE[dtype], 1e-5) * case.tolerance)


def weighted_gradient_sum(case, arrays):
    """A scalar made of the first gradients, recorded. Squaring the outputs brings in each backward operator."""
    variables = [arrays[position] for position in case.differentiable]
    for variable in variables:
        variable.attach_grad()
    with autograd.record(train_mode=case.training):
        outputs = as_list(case.call(nd, *arrays))
        heads = [
            nd.array(head, dtype=out.dtype) * (out + 1) for head, out in zip(case.heads(outputs), outputs, strict=True)
        ]
        grads = autograd.grad(outputs, variables, heads, create_graph=True)
        weighted = zip([*grads, *variables], 2 * case.heads(grads), strict=True)
        return nd.add_n(*[(term * nd.array(weight, dtype="f8")).sum() for term, weight in weighted])


@pytest.mark.parametrize("case", [case for case in DIFFERENTIATED if case.second_order and not case.gradient], ids=str)
def test_second_derivatives(case):
    arrays, rng = case.arrays("float64"), case.rng()
    weighted_gradient_sum(case, arrays).backward()
    for position in case.differentiable:
        direction, ends = rng.normal(size=arrays[position].shape), []
        for sign in (1, -1):
            moved = case.arrays("float64")
            moved[position] += nd.array(sign * STEP * direction, dtype="f8")
            ends.append(weighted_gradient_sum(case, moved).asscalar())
        slope = np.sum(arrays[position].grad.asnumpy() * direction)
        assert slope == pytest.approx(
            (ends[0] - ends[1]) / (2 * STEP), rel=1e-4 * case.tolerance, abs=1e-4 * case.tolerance
        )


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "case,stypes,stype", sparse_variants(), ids=lambda part: "-".join(part) if isinstance(part, tuple) else str(part)
)
def test_sparse_kernels_match_dense_ones(case, stypes, stype, dtype):
    mx.random.seed(0)
    arrays = case.arrays(dtype, stypes)
    dense = [array.tostype(D) for array in arrays]
    values = as_reference_inputs(case, arrays)
    with nd.sparse.strict_mode():
        outputs, grads = case.run(arrays)
    assert outputs[0].stype == stype
    check_outputs(case, outputs, values, dtype)
    for array in (*outputs, *grads):
        assert_canonical(array)
    for position, got, want in zip(case.differentiable, grads, case.run(dense)[1], strict=True):
        # A CSR operand's gradient is promised on its own pattern, and a slope at 0 may be infinite.
        required = np.isfinite(want.asnumpy()) & ((values[position] != 0) | (stypes[position] != "csr"))
        tolerance = TOLERANCE[dtype] * case.tolerance
        np.testing.assert_allclose(got.asnumpy()[required], want.asnumpy()[required], rtol=tolerance, atol=tolerance)


def test_every_operator_has_a_case(monkeypatch):
    reached = set()

    def watch(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda op, *rest: reached.add(getattr(op, "name", None)) or function(op, *rest)
        )

    watch(plan, "_make_plan")
    watch(dispatch, "expand")
    watch(shortcuts, "_primitive")
    plan.forget_plans()
    for case, stypes in [(case, None) for case in all_cases()] + [variant[:2] for variant in sparse_variants()]:
        case.run(case.arrays("float64", stypes))
        if case in DIFFERENTIATED and case.second_order and not case.gradient:
            with warnings.catch_warnings(action="ignore"):
                weighted_gradient_sum(case, case.arrays("float64", stypes)).backward()
    for case in all_cases():
        if case.name in ("exp", "sqrt", "reciprocal"):  # these have slopes of their own in float16
            case.run(case.arrays("float16"))
    on_demand.load_operators()
    elsewhere = ("nbtensor.engine", "nbtensor.symbol.control_flow")  # made by fusion, or only in symbols
    expected = {name for name, kind in OPERATORS.items() if not kind.__module__.startswith(elsewhere)}
    assert sorted(expected - reached) == []
