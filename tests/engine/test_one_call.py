"""A backward pass over one call of a hybridized block, which takes a short cut, against the same pass without one."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.gluon import nn


def block(function, hybrid=True):
    net = nn.HybridLambda(lambda F, *inputs: function(*inputs))
    net.hybridize(hybrid)
    return net


def variables(size, grad_req="write", stype=None):
    rng = np.random.RandomState(0)
    arrays = [nd.array(rng.randn(size, 2)) for _ in range(3)]
    for array in arrays:
        array.attach_grad(grad_req, stype)
        array.grad[:] = nd.ones(array.shape)
    return arrays


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("stype", [None, "row_sparse"])
@pytest.mark.parametrize("grad_req", ["write", "add", "null"])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 1, 0)])
def test_gradients_are_those_of_the_operators(size, stype, grad_req, order):
    def gradients(hybrid):
        arrays, seen = variables(size, grad_req, stype), []
        net = block(lambda a, b, c: (a + b + nd.zeros_like(c), a * b * c), hybrid)
        dense = nd.array(np.random.RandomState(1).randn(size, 2))
        for index, head in [
            (1, None),
            (0, None),
            (0, None),
            (0, dense),
            (1, dense.tostype("csr")),
            (0, arrays[0].grad),
        ]:
            with autograd.record():
                outputs = net(*[arrays[at] for at in order])
            outputs[index].backward(head)
            seen += [array.grad.asnumpy() for array in arrays]
            arrays[1].grad[:] = arrays[1].grad * 2  # it must share memory with nothing
        return seen

    np.testing.assert_allclose(gradients(True), gradients(False), rtol=1e-5, atol=1e-5)


def test_errors_change_no_gradient_and_no_flag():
    x, y, _ = variables(3)
    with autograd.record():
        out = block(lambda a, b: a * b)(x, y)
    for head, message in [(nd.ones(3), "has shape"), (out.astype("float64"), "dtype"), (1.0, "must be NDArrays")]:
        with pytest.raises(mx.MXNetError, match=message):
            out.backward(head)
    y[:] = 0
    with pytest.raises(mx.MXNetError, match="modified in place"):
        out.backward()
    assert (x.grad.asnumpy() == 1).all() and (y.grad.asnumpy() == 1).all()
    assert not autograd.is_training() and not autograd.is_recording()


def test_the_graph_is_freed_unless_it_is_retained():
    x, _, _ = variables(3, "add")
    with autograd.record():
        out = block(nd.square)(x)
    out.backward(retain_graph=True)
    out.backward()
    np.testing.assert_allclose(x.grad.asnumpy(), 1 + 4 * x.asnumpy(), atol=1e-6)
    with pytest.raises(mx.MXNetError, match="freed"):
        out.backward()


def test_a_stored_gradient_counts_as_a_write():
    x, y, _ = variables(3)
    with autograd.record():
        product, out = y * x.grad, block(nd.square)(x)
    out.backward()
    with pytest.raises(mx.MXNetError, match="modified in place"):
        product.backward()
