import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd, test_utils

X = np.array([[0.5, -1], [2, 1.5]])


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


@pytest.mark.parametrize("stype,stored", [("csr", 10), ("row_sparse", 2)])
def test_rand_ndarray_has_the_density_asked_for(stype, stored):
    array = test_utils.rand_ndarray((8, 5), stype, 0.25, "float64")
    assert (array.stype, array.dtype, array.indices.size) == (stype, np.float64, stored)


def test_comparisons_take_arrays_of_any_storage():
    test_utils.assert_almost_equal(nd.array(X).tostype("csr"), X + 1e-5)
    assert test_utils.same(nd.array(X), X) and not test_utils.almost_equal(X, X + 1e-3)
    with pytest.raises(AssertionError, match="ours and theirs"):
        test_utils.assert_almost_equal(nd.array(X), X + 0.1, names=("ours", "theirs"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_numeric_gradients_pass_a_right_rule_and_catch_a_wrong_one(dtype):
    a, b = mx.sym.var("a"), mx.sym.var("b")
    test_utils.check_numeric_gradient(mx.sym.dot(a, b).tanh(), {"a": X, "b": X.T}, dtype=dtype)
    with pytest.raises(AssertionError, match="gradient of 0"):
        test_utils.check_numeric_gradient(lambda x: x * x.detach(), [X], dtype=dtype)


def test_symbolic_checks():
    square = mx.sym.var("x").square()
    test_utils.check_symbolic_forward(square, [X], [X * X])
    test_utils.check_symbolic_backward(square, [X], [np.ones((2, 2))], [2 * X])
    with pytest.raises(AssertionError):
        test_utils.check_symbolic_backward(square, [X], [np.ones((2, 2))], [X])
