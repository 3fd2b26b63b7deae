"""The lengths and the noise of optimizer steps, against NumPy."""

import numpy as np
import pytest

from nbtensor_ops import cpu, random_bits, update_rules

DTYPES = ["float32", "float64", pytest.param("float16", marks=pytest.mark.slow)]
SHAPES = [(3, 0), (7, 1), (9000, 1), (3000, 17), (5, 5000)]
HYPER = 0.1, 0.01, 0.5, 0.4, 0.1, 0.01, 1e-3, 0.7


def problem(shape, dtype, is_lazy):
    rng = np.random.default_rng(0)
    rows = np.flatnonzero(np.arange(shape[0]) % 3) if is_lazy else None
    chosen = slice(None) if rows is None else rows
    weight, grad = rng.normal(size=(2, *shape)).astype(dtype)
    return rows, chosen, grad[chosen].copy(), weight, list(rng.uniform(1, 2, (2, *shape)).astype(wide(dtype)))


def wide(dtype):
    return np.promote_types(dtype, "float32")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_lengths(shape, dtype, is_lazy):
    rows, chosen, grad, weight, states = problem(shape, dtype, is_lazy)
    w, g = weight[chosen].astype("f8"), (0.5 * grad.astype("f8")).clip(-0.4, 0.4)
    mean, variance = 0.9 * states[0][chosen] + 0.1 * g, 0.99 * states[1][chosen] + 0.01 * g * g
    direction = 0.7 * mean / (np.sqrt(variance) + 1e-3) + 0.01 * w
    got = cpu.step_lengths(update_rules.lamb_direction, rows, grad, weight, states, HYPER)
    assert got == pytest.approx((np.linalg.norm(w), np.linalg.norm(direction)), 1e-12 if dtype == "float64" else 1e-6)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float64", 1e250)])
def test_lengths_whose_squares_are_out_of_range(dtype, size):
    huge, tiny = np.full(10_000, size, dtype), np.full(10_000, 1 / size, dtype)
    got = cpu.step_lengths(update_rules.raw_gradient, None, tiny, huge, (), HYPER)
    np.testing.assert_allclose(got, (100 * size, 100 / size), 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_langevin_step_adds_consecutive_normal_draws(shape, dtype, is_lazy):
    rows, chosen, grad, weight, _ = problem(shape, dtype, is_lazy)
    noise = cpu.sample(random_bits.normal, 77, (5 + grad.size,), wide(dtype), 0, 0.1)[5:].reshape(grad.shape)
    want = weight.astype("f8")
    want[chosen] += noise - 0.1 * ((0.5 * grad.astype("f8")).clip(-0.4, 0.4) + 0.01 * want[chosen])
    cpu.langevin_step(rows, grad, weight, 77, 5, HYPER)
    np.testing.assert_allclose(weight, want, 0, 4 * np.finfo(dtype).eps)
