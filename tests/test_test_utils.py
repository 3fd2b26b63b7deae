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


def test_sparse_arrays_come_with_their_parts():
    matrix, (indptr, _, values) = test_utils.rand_sparse_ndarray((5, 16), "csr", 0.5, distribution="powerlaw")
    assert np.diff(indptr).tolist() == np.count_nonzero(matrix.asnumpy(), 1).tolist() == [2, 4, 8, 16, 10]
    assert values.size == 40
    rows, (values, indices) = test_utils.rand_sparse_ndarray(
        (3, 2), "row_sparse", data_init=3, rsp_indices=[2, 0], modifier_func=lambda x: 2 * x
    )
    assert rows.asnumpy().tolist() == [[6, 6], [0, 0], [6, 6]] and indices.tolist() == [0, 2] and values.shape == (2, 2)
    for options in ({"distribution": "powerlaw", "density": 0.9}, {"shuffle_csr_indices": True}, {"rsp_indices": [0]}):
        with pytest.raises(ValueError, match=r"room for 38|sorted|only for row_sparse"):
            test_utils.rand_sparse_ndarray((6, 8), "csr", **options)


def test_same_array_means_the_same_memory():
    x = nd.zeros((2, 3))
    assert test_utils.same_array(x, x.reshape(2, 3)) and test_utils.same_array(x[1], x[1])
    assert not any(test_utils.same_array(*pair) for pair in ((x, x.copy()), (x[0], x[1]), (x, x.reshape(3, 2))))


def test_assert_exception():
    test_utils.assert_exception(int, ValueError, "z", base=10)
    with pytest.raises(AssertionError, match="did not raise"):
        test_utils.assert_exception(int, ValueError, "z", base=36)
    with pytest.raises(TypeError):
        test_utils.assert_exception(int, ValueError, None)


def test_the_defaults():
    with mx.cpu(0):
        test_utils.set_default_context(mx.cpu(2))
        x = nd.zeros(1)
        assert (x.ctx, x.dtype) == (test_utils.default_context(), test_utils.default_dtype()) == (mx.cpu(2), np.float32)


def test_a_dummy_iterator_repeats_its_first_batch():
    dummy = test_utils.DummyIter(mx.io.NDArrayIter(X, batch_size=1))
    assert [next(dummy).data[0].asnumpy().tolist() for _ in range(3)] == [[[0.5, -1]]] * 3
    assert dummy.provide_data[0].shape == (dummy.batch_size, 2)


def test_numeric_grad_is_of_the_first_outputs_sum():
    a, b = mx.sym.var("a"), mx.sym.var("b")
    executor = mx.sym.Group([a * a * b, a * 10]).simple_bind(mx.cpu(), a=X.shape, b=X.shape)
    found = test_utils.numeric_grad(executor, [X, np.full(X.shape, 3)], eps=1e-2)
    np.testing.assert_allclose(found["a"], 6 * X, rtol=1e-3)
    assert not found["b"].any() and np.array_equal(executor.arg_dict["a"], X)
    with pytest.raises(ValueError, match="does not change"):
        test_utils.numeric_grad(executor, {"a": X}, eps=1e-12)


def test_check_consistency():
    a = mx.sym.var("a")
    square = mx.sym.square(a, name="y")
    bindings = [{"ctx": mx.cpu(), "a": X.shape, "type_dict": {"a": dtype}} for dtype in ("float32", "float64")]
    truth = test_utils.check_consistency(square, bindings, arg_params={"a": X})
    assert truth["y_output"].dtype == np.float64 and np.array_equal(truth["a"], 2 * X**3)
    other_slope = mx.sym.broadcast_mul(a, mx.sym.BlockGrad(a), name="y")
    assert list(test_utils.check_consistency([square, other_slope], bindings, grad_req="null")) == ["y_output"]
    test_utils.check_consistency([square, other_slope], bindings, rtol={np.float32: 1.1})
    with pytest.raises(AssertionError, match="a of binding 0 in training"):
        test_utils.check_consistency([square, other_slope], bindings)
    with pytest.warns(UserWarning, match="y_output of binding"):
        test_utils.check_consistency(square, bindings, ground_truth={"y_output": X}, raise_on_err=False)
    with pytest.raises(ValueError, match="has none of the results"):
        test_utils.check_consistency(square, bindings, ground_truth={"z": X})
