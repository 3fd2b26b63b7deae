"""Writes through views reach every array on that memory, with their gradients, whether traced or not."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.gluon import nn


def random_program(seed):
    """A function of a (4, 2) array, NumPy's or ours, that takes views and writes to them. It is linear."""

    def program(x, zeros):
        rng, arrays = np.random.default_rng(seed), [x * 2, zeros((4, 2))]
        for _ in range(8):
            target, kind, scale = arrays[rng.integers(len(arrays))], rng.integers(6), float(rng.integers(1, 4))
            start = int(rng.integers(len(target)))
            source = x.reshape(-1)[8 - target.size :].reshape(target.shape)
            if kind == 0:
                arrays.append(target[start:])
            elif kind == 1:
                arrays.append(target[start] if target.ndim == 2 else target.reshape(-1, 1))
            elif kind == 2:
                target += source * scale
            elif kind == 3:
                target[:] = source if scale > 1 else 5
            elif kind == 4:
                target[start] = scale
            else:
                target[[start]] = target[:1] * scale
        return [array * 1 for array in arrays]

    return program


def total(arrays):
    return sum((place + 1) * array.sum() for place, array in enumerate(arrays))


@pytest.mark.parametrize("seed", range(40))
def test_random_writes_agree_with_numpy(seed):
    program, values, traces = random_program(seed), np.arange(8.0).reshape(4, 2), []
    want = program(values, np.zeros)
    slopes = [total(program(values + step.reshape(4, 2), np.zeros)) - total(want) for step in np.eye(8)]
    block = nn.HybridLambda(lambda F, x: traces.append(1) or program(x, nd.zeros))
    for is_hybridized in (False, True):
        block.hybridize(is_hybridized)
        x = nd.array(values)
        assert [part.tolist() for part in block(x)] == [part.tolist() for part in want]
        x.attach_grad()
        for _ in range(2):
            with autograd.record():
                loss = total(block(x))
            loss.backward()
            assert x.grad.reshape(-1).tolist() == slopes
    assert len(traces) == 3 + 2


def write_to_input(x, state):
    x[0] += 1
    return x * 2


def write_to_state(x, state):
    state[1:] += x[1:]
    return x * state


def write_through_detach(x, state):
    y = x * 2
    y.detach()[:] = 7
    return y


@pytest.mark.parametrize("function", [write_to_input, write_to_state, write_through_detach])
def test_hybridize_keeps_writes_that_reach_beyond_the_graph(function):
    class Block(mx.gluon.HybridBlock):
        def forward(self, x):
            return function(x, self.state)

    results = []
    for is_hybridized in (False, True):
        block, x = Block(), nd.array([1, 2])
        block.state = nd.ones(2)
        block.hybridize(is_hybridized)
        results.append([array.tolist() for array in (block(x), block(x), x, block.state)])
    assert results[0] == results[1]


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_a_paused_write_leaves_the_history_alone(is_hybridized):
    def straight_through(F, x):
        y = x * 3
        with autograd.pause():
            y[:] = y.round()
        return y

    block, x = nn.HybridLambda(straight_through), nd.array([0.4])
    block.hybridize(is_hybridized)
    x.attach_grad()
    with autograd.record():
        y = block(x)
    y.backward()
    assert (y.item(), x.grad.item()) == (1, 3)


def test_dead_views_are_forgotten():
    table = nd.zeros((5000, 2))
    for row in table:
        row.reshape(1, 2)
    assert len(table._stamp[1]) < 100


def test_a_write_to_a_region_adds_no_history_to_views_outside_it():
    """A loop that fills a buffer row by row, and keeps the rows, would otherwise record a quadratic graph."""
    x = nd.array([1, 2])
    x.attach_grad()
    with autograd.record():
        buffer, rows = nd.zeros((4, 2)), []
        for row in range(4):
            buffer[row] = x * row
            rows.append(buffer[row])
        entries = [row._entry for row in rows]
        buffer[2:0:-1, 1] = x[0] * 10
        assert [row._entry is entry for row, entry in zip(rows, entries, strict=True)] == [True, False, False, True]
        loss = sum(rows).sum()
    loss.backward()
    assert x.grad.tolist() == [26, 3]
