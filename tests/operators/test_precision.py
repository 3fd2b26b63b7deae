"""float16 and float32 results and gradients stay close to float64's, on long axes and at extreme inputs.

`test_table.py` checks float64 itself against NumPy. The inputs here are the same numbers in every dtype.
"""

import functools
import sys

import numpy as np
import pytest

from long_cases import LONG_CASES, Terms, repeating
from nbtensor import MXNetError, autograd, nd
from nbtensor.core import plan
from nbtensor.core.op import Op
from nbtensor.core.step import Step
from nbtensor_ops import cpu, formulas
from nbtensor_ops.products import Product
from operator_table import Floats, all_cases, as_list, sparse_variants

TOLERANCE = {"float16": 4e-3, "float32": 3e-5}


def assert_close(got, want, dtype, what, floor=0, factor=1):
    """Within the tolerance of each number, or of `floor`. A number that is too large must become infinite."""
    limits, tolerance = np.finfo(dtype), TOLERANCE[dtype] * factor
    with np.errstate(all="ignore"):
        bound = tolerance * np.maximum(np.abs(want), max(floor, float(limits.tiny)))
        is_close = (np.abs(got - want) <= bound) & np.isfinite(want) | (got == want.astype(dtype))
    wrong = np.flatnonzero(~is_close & ~np.isnan(want))
    assert not len(wrong), f"{what} in {dtype}: {got.flat[wrong[:5]]} at {wrong[:5]}, not {want.flat[wrong[:5]]}"


def labelled(outputs, grads):
    found = {f"output {at}": out for at, out in enumerate(outputs)} | {
        f"gradient {at}": g for at, g in enumerate(grads)
    }
    return {what: array.asnumpy() for what, array in found.items()}


# ---- long axes


def run_long(case, length, dtype):
    arrays = [spec.array(max(length // case.shorter, 20), dtype) for spec in case.inputs]
    variables = [array for array, spec in zip(arrays, case.inputs, strict=True) if isinstance(spec, Terms)]
    for variable in variables:
        variable.attach_grad()
    with autograd.record():
        outputs = as_list(case.call(*arrays))
    pattern = (np.array([0.3, 1.3, 1.1]) * case.head).astype("float16").astype(dtype)
    autograd.backward(outputs, [nd.array(repeating(pattern, out.shape), dtype=out.dtype) for out in outputs])
    return labelled(outputs, [variable.grad for variable in variables])


@pytest.mark.parametrize("length", [300_000, pytest.param(10**7, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", LONG_CASES, ids=lambda case: case.name)
def test_long_axes(case, length):
    expected = run_long(case, length, "float64")
    sizes = {what: max(want.max(), -want.min()) for what, want in expected.items()}
    assert all(np.isfinite(list(sizes.values())))
    for dtype in TOLERANCE:
        for what, got in run_long(case, length, dtype).items():
            errors = got - expected[what]
            if not max(errors.max(), -errors.min()) <= TOLERANCE[dtype] * sizes[what]:  # spares most the slower check
                assert_close(got, expected[what], dtype, what, sizes[what])


SUMMING_FUNCTIONS = (
    *("reduce", "prepare_reduce", "softmax", "matmul", "csr_dot", "sampled_dot", "csr_transposed_dot"),
    *(
        "prepare_matmul",
        "sum_by_position",
        "scatter_slices",
        "channel_moments",
        "channel_sums",
        "convolve",
        "convolve_transposed",
    ),
    *("reduce_product", "square_sums", "running_totals", "softmax_gradient", "standardise_rows"),
    *("standardise_rows_gradient", "convolve_weight_gradient", "recurrent_forward", "recurrent_backward"),
)


def operators_that_sum(action):
    """The names of the operators that are running, or being differentiated, when `action` makes the backend sum."""
    names = set()

    def watched(function, *arguments):
        frame = sys._getframe()
        while frame and arguments[0] is not formulas.maximum and arguments[0] is not formulas.minimum:
            for value in (frame.f_locals.get("op"), frame.f_locals.get("self")):
                op = value.node.op if isinstance(value, Step) else value
                names.update([op.name] if isinstance(op, Op) else [])
            frame = frame.f_back
        result = function(*arguments)
        is_prepared_sum = callable(result) and (arguments[0] is formulas.add or isinstance(arguments[0], Product))
        return functools.partial(watched, result) if is_prepared_sum else result

    with pytest.MonkeyPatch.context() as patch:
        for name in SUMMING_FUNCTIONS:
            patch.setattr(cpu, name, functools.partial(watched, getattr(cpu, name)))
        plan.forget_plans()
        try:
            action()
        finally:
            plan.forget_plans()
    return names


def summed_by(case, stypes=None):
    return operators_that_sum(lambda: case.run(case.arrays("float64", stypes)))


def test_every_operator_that_sums_has_a_long_case():
    variants = [(case, None) for case in all_cases()] + [variant[:2] for variant in sparse_variants()]
    needed = set().union(*[summed_by(*variant) for variant in variants])
    covered = operators_that_sum(lambda: [run_long(case, 100, "float64") for case in LONG_CASES])
    assert {"sum", "dot", "BatchNorm", "broadcast_add", "_scatter_rows"} <= needed
    assert not needed - covered, f"add cases to long_cases.py for {' '.join(sorted(needed - covered))}"


# ---- extreme inputs

MAGNITUDES = {
    "float16": [2**-24, 1e-4, 0.01, 0.4995, 0.9995, 1.001, 5, 9, 12, 20, 300, 5000, 60_000],
    "float32": [1e-36, 1e-25, 1e-10, 1e-4, 0.49999997, 0.9998, 1.0002, 9, 20, 80, 1e5, 1e12, 1e22, 1e36],
}
# With these, a square overflows or vanishes.
SCALES = {"float16": [1e-4, 300], "float32": [1e-24, 1e22]}
# These add or subtract whole arrays, or sum in kernels of their own, so `operators_that_sum` does not see them.
ELEMENTWISE_SUMS = ("add_n", "update_", "LogisticRegressionOutput")
ELEMENTWISE_SUMS += ("BilinearSampler", "Correlation", "GridGenerator", "col2im", "im2col")
DETERMINISTIC = [case for case in all_cases() if not case.random]


def run_on(case, values, dtype):
    """The results for these values of the inputs that get gradients."""
    arrays = case.arrays(dtype)
    for position, value in values.items():
        arrays[position] = nd.array(value, dtype=dtype)
    return labelled(*case.run(arrays))


def compare(case, values, dtype, is_sum):
    rounded = {position: value.astype(dtype) for position, value in values.items()}
    try:
        expected = run_on(case, rounded, "float64")
    except MXNetError as error:  # as when a cast to integers does not fit
        with pytest.raises(type(error)):
            run_on(case, rounded, dtype)
        return
    for what, got in run_on(case, rounded, dtype).items():
        want = expected[what].astype("float64")
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        if not is_sum:
            assert_close(got, want, dtype, what, factor=case.tolerance)
        elif largest < float(np.finfo(dtype).max):  # otherwise its terms overflow too, and may cancel
            assert_close(got, want, dtype, what, largest, case.tolerance)


def floats_of(case):
    return {position: spec for position, spec in enumerate(case.specs) if isinstance(spec, Floats)}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", [case for case in DETERMINISTIC if floats_of(case)], ids=str)
def test_extreme_inputs(case):
    """Terms that are summed grow or shrink together, lest they cancel. Other inputs mix huge and tiny numbers."""
    rng, specs = case.rng(), floats_of(case)
    is_sum = case.name.startswith(ELEMENTWISE_SUMS) or bool(summed_by(case))
    for dtype in TOLERANCE:
        if is_sum:
            for scale in SCALES[dtype]:
                values = {at: spec.draw(rng) for at, spec in specs.items()}
                compare(case, values | {min(values): np.abs(values[min(values)]) * scale}, dtype, True)
        else:
            numbers = np.outer(MAGNITUDES[dtype], [1, -1]).ravel()
            for _ in range(12):
                compare(case, {at: rng.choice(numbers, spec.shape) for at, spec in specs.items()}, dtype, False)
