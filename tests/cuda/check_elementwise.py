"""Formulas with numbers, and the lengths and noise of optimizer steps, against the CPU's."""

import numpy as np
import pytest

from nbtensor_ops import cpu, formulas, parametric_formulas, update_rules

TOLERANCE = {"f2": 4e-3, "f4": 2e-5, "f8": 1e-12}
HYPER = 0.1, 0.01, 0.5, 0.4, 0.1, 0.01, 1e-3, 0.7


def sent(gpu, *arrays):
    return [None if x is None else gpu.from_host(x, x.dtype) for x in arrays]


def close(got, want, dtype):
    np.testing.assert_allclose(got, want, TOLERANCE[dtype], TOLERANCE[dtype])


@pytest.mark.parametrize(("dtype", "size"), [("f2", 5), ("f4", 7), ("f4", 24), ("f8", 6)])
def test_formulas_with_numbers(gpu, dtype, size):
    a, b = np.random.default_rng(0).normal(size=(2, size)).astype(dtype)
    for formula in parametric_formulas.ALL:
        for numbers in [(0.3, 0.9), (-1e300, 1e300)][: 1 + (formula is parametric_formulas.clip)]:
            got = gpu.prepare_parametric(formula, a.shape, a.dtype)(*sent(gpu, a, b), *numbers)
            close(gpu.to_host(got), cpu.prepare_parametric(formula, a.shape, a.dtype)(a, b, *numbers), dtype)
    for is_reversed in (False, True):
        got = gpu.prepare_with_number(formulas.subtract, a.shape, a.dtype, is_reversed)(*sent(gpu, a), 0.3)
        close(gpu.to_host(got), 0.3 - a if is_reversed else a - 0.3, dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("rows", [None, [1, 4], []])
def test_lengths_and_noise(gpu, dtype, rows):
    rng, rows = np.random.default_rng(0), None if rows is None else np.array(rows, "i8")
    weight, grad = (rng.normal(size=(count, 55)).astype(dtype) for count in (5, 5 if rows is None else len(rows)))
    states = list(rng.uniform(1, 2, (2, 5, 55)).astype(np.promote_types(dtype, "f4")))
    on_device = sent(gpu, rows, grad, weight)
    for direction, own in ((update_rules.lamb_direction, states), (update_rules.raw_gradient, [])):
        got = gpu.step_lengths(direction, *on_device, sent(gpu, *own), HYPER)
        close(got, cpu.step_lengths(direction, rows, grad, weight, own, HYPER), dtype)
    gpu.langevin_step(*on_device, 2**63 - 5, 3, HYPER)
    cpu.langevin_step(rows, grad, weight, 2**63 - 5, 3, HYPER)
    close(gpu.to_host(on_device[2]), weight, dtype)
