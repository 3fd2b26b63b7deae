"""Broadcasts whose rows are shorter than a vector, or end within one, cut into chunks at any place."""

import numpy as np
import pytest

from nbtensor_ops import cpu, formulas, launcher


@pytest.fixture(params=[1, 3], autouse=True)
def threads(request):
    before = launcher.get_num_threads()
    launcher.set_num_threads(request.param)
    yield
    launcher.set_num_threads(before)


def check(rng, shapes, dtype):
    a, b = (rng.integers(-99, 99, shape).astype(dtype) for shape in shapes)
    np.testing.assert_array_equal(cpu.binary(formulas.subtract, a, b), a - b, strict=True)
    np.testing.assert_array_equal(cpu.binary(formulas.subtract, b, a), b - a, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("width", [2, 3, 8, 15, 16, 17, 32, 33, 99, 100])
def test_many_short_rows(width, dtype):
    rng, rows = np.random.default_rng(width), 150_000 // width + 2001
    for other in [(width,), (1, 1, width), (rows, 1)]:
        check(rng, [(rows, width), other], dtype)
    check(rng, [(rows, 1), (width,)], dtype)


def test_any_axes_of_either_operand_may_be_missing():
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = rng.choice([2, 3, 5, 16, 19, 40], 4)
        check(rng, [tuple(np.where(rng.random(4) < 0.4, 1, shape)) for _ in range(2)], "float32")
