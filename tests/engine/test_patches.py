"""The gradient of a part of an array costs that part, and gradient buffers stay the arrays that users know."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor_ops import launcher

SHAPE = (9, 5, 4)


def random_key(rng):
    if rng.random() < 0.25:
        return rng.integers(0, SHAPE[0], 4)
    bounds = [(*sorted(map(int, rng.integers(0, size + 1, 2))), int(rng.integers(1, 3))) for size in SHAPE]
    parts = [
        low % size if rng.random() < 0.3 else slice(low, high, step)
        for (low, high, step), size in zip(bounds, SHAPE, strict=True)
    ]
    return (*parts[: rng.integers(0, 3)], slice(None, None, int(rng.choice([1, -1, 2]))))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("how", ["write", "add", "row_sparse", "hybridized", "create_graph"])
def test_many_parts_of_one_array(how, dtype):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        keys = [random_key(rng) for _ in range(rng.integers(1, 25))]
        expected = np.full(SHAPE, float(seed % 2))
        heads = [rng.integers(-3, 4, expected[key].shape) for key in keys]
        for key, head in zip(keys, heads, strict=True):
            np.add.at(expected, key, head)

        def loss(F, x, keys=keys, heads=heads, seed=seed):
            parts = [(x[key] * nd.array(head, dtype=dtype)).sum() for key, head in zip(keys, heads, strict=True)]
            return nd.add_n(*parts, *[x.sum()][: seed % 2])

        x, block = nd.ones(SHAPE, dtype=dtype), mx.gluon.nn.HybridLambda(loss)
        x.attach_grad("add" if how == "add" else "write", "row_sparse" if how == "row_sparse" else None)
        block.hybridize(how == "hybridized")
        for _ in range(2):
            with autograd.record():
                y = block(x)
                grad = autograd.grad(y, [x], create_graph=True)[0] if how == "create_graph" else x.grad
            if how != "create_graph":
                y.backward()
        np.testing.assert_array_equal(grad.asnumpy(), expected * (2 if how == "add" else 1))


def large_blocks_taken(action, size):
    """How many buffers of at least `size` bytes the CPU backend gives out during `action`."""
    sizes = []
    with pytest.MonkeyPatch.context() as patched:
        for name in ("zeros", "copy", "place_region", "add_all"):

            def counting(*arguments, original=getattr(mx.core.context.cpu_functions, name)):
                out = original(*arguments)
                sizes.append(out.nbytes)
                return out

            patched.setattr(mx.core.context.cpu_functions, name, counting)
        action()
    return sum(taken >= size for taken in sizes)


@pytest.mark.parametrize("grad_req, stype, buffers", [("write", None, 1), ("add", None, 0), ("write", "row_sparse", 0)])
def test_slices_of_a_table_share_at_most_one_dense_buffer(grad_req, stype, buffers):
    table = nd.ones((5000, 8))
    table.attach_grad(grad_req, stype)
    with autograd.record():
        loss = nd.add_n(*[table[i : i + 3, 2:].sum() + table[nd.array([i])].sum() for i in range(0, 4000, 100)])
    assert large_blocks_taken(loss.backward, 5000 * 8 * 4) == buffers
    assert table.grad.sum().item() == 40 * (3 * 6 + 8)
    assert stype is None or len(table.grad.indices) == 120


def test_a_head_gradient_that_is_another_buffer_is_read_before_it_changes():
    a, b = nd.ones((2, 3)), nd.ones((4, 3))
    a.attach_grad()
    b.attach_grad("add")
    a.grad[:] = 5
    with autograd.record():
        y = a * 2 + b[1:3]
    y.backward(a.grad)
    assert a.grad.tolist() == [[10] * 3] * 2 and b.grad[:, 0].tolist() == [0, 5, 5, 0]


@pytest.mark.parametrize(
    "share",
    [
        lambda grad: grad,
        lambda grad: grad.detach(),
        lambda grad: grad[3:],
        lambda grad: grad.reshape(-1),
        np.asarray,
        np.from_dlpack,
        lambda grad: np.asarray(grad)[5:, 1:],
    ],
)
@pytest.mark.parametrize("passes_before", [0, 1])
def test_whatever_shares_a_large_gradient_buffer_sees_the_next_gradient(share, passes_before):
    x = nd.ones((200, 100))
    x.attach_grad()

    def differentiate(factor):
        with autograd.record():
            y = x.reshape(-1) * factor
        y.backward()

    for _ in range(passes_before):
        differentiate(2)
    shared = share(x.grad)
    differentiate(3)
    assert (np.asarray(shared) == 3).all()


def test_two_buffers_and_a_head_gradient_never_share_memory():
    a, b, head = nd.ones((200, 100)), nd.ones((200, 100)), nd.ones((200, 100))
    for leaf in (a, b):
        leaf.attach_grad()
    for scale in (None, 2):
        with autograd.record():
            y = a + b if scale is None else (a + b) * scale
        y.backward(head)
        a.grad[:] = 7
        assert (b.grad.asnumpy() == (scale or 1)).all() and (head.asnumpy() == 1).all()


def test_a_gradient_that_nobody_shares_is_not_copied():
    x = nd.ones((200, 100))
    x.attach_grad()
    with autograd.record():
        y = x * 3
    before, live = np.asarray(x.grad).ctypes.data, launcher.pool_statistics()[0]
    y.backward()
    assert np.asarray(x.grad).ctypes.data != before and launcher.pool_statistics()[0] == live
