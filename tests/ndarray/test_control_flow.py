import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd

ROWS = np.arange(1, 7, dtype="f").reshape(3, 2)


class RunningProduct(gluon.HybridBlock):
    def hybrid_forward(self, F, x, start):
        return F.contrib.foreach(lambda row, states: (row * states[0], [row * states[0]]), x, [start])


@pytest.mark.parametrize("hybridized", [False, True])
def test_foreach_carries_states_and_gradients(hybridized):
    net, x = RunningProduct(), nd.array(ROWS)
    net.hybridize(hybridized)
    x.attach_grad()
    with autograd.record():
        outputs, (last,) = net(x, nd.ones(2))
    last.backward()
    np.testing.assert_array_equal(outputs.asnumpy(), ROWS.cumprod(0))
    np.testing.assert_allclose(x.grad.asnumpy(), ROWS.prod(0) / ROWS)


def test_foreach_keeps_nesting_and_checks_lengths():
    x = nd.array(ROWS)
    (total, [first]), states = nd.contrib.foreach(lambda row, _: ([row[0] + row[1], [row[0]]], []), [x, x * 2], [])
    assert (total.asnumpy().tolist(), first.asnumpy().tolist(), states) == ((3 * ROWS).tolist(), ROWS.tolist(), [])
    with pytest.raises(mx.MXNetError, match=r"one length.*\[2, 3\]"):
        nd.contrib.foreach(lambda row, states: (row, states), [x, x[:2]], [])


@pytest.mark.parametrize(("limit", "expected"), [(2, [1, 2]), (5, [1, 2, 4, 0, 0])])
def test_while_loop_stops_at_the_condition_or_the_limit(limit, expected):
    outputs, (last,) = nd.contrib.while_loop(lambda x: x < 5, lambda x: (x, [x * 2]), [nd.ones(1)], limit)
    assert outputs.asnumpy().ravel().tolist() == expected
    assert last.asscalar() == 2 * max(expected)


def test_cond_runs_one_branch():
    assert [nd.contrib.cond(nd.array([flag]), lambda: "then", lambda: "else") for flag in (2, 0)] == ["then", "else"]


def test_boolean_mask():
    x = nd.array(ROWS)
    x.attach_grad()
    with autograd.record():
        kept = nd.contrib.boolean_mask(x, nd.array([1, 0, -2]))
    kept.backward()
    assert kept.asnumpy().tolist() == ROWS[[0, 2]].tolist()
    assert x.grad.asnumpy().tolist() == [[1, 1], [0, 0], [1, 1]]
    assert nd.contrib.boolean_mask(x, nd.array([0, 1]), axis=1).asnumpy().tolist() == ROWS[:, 1:].tolist()
    assert nd.contrib.boolean_mask(x, nd.zeros(3)).shape == (0, 2)
    with pytest.raises(mx.MXNetError, match=r"shape \(3,\)"):
        nd.contrib.boolean_mask(x, nd.ones(2))


def test_a_hybridized_block_branches_on_each_input():
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.HybridLambda(lambda F, x: F.contrib.cond(x.sum() > 0, lambda: x * 2, lambda: x * 3)))
    net.hybridize()
    assert [net(nd.array([x])).asscalar() for x in (1, -1, 2)] == [2, -3, 4]
