"""What a hybridized block keeps between calls never changes a result, and does not outlive the block."""

import gc
import weakref

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.core import spec
from nbtensor.gluon import nn


class Batch:
    def __init__(self):
        self.data = None


@pytest.mark.parametrize("route", ["argument", "closure", "list attribute"])
def test_arrays_inside_other_objects_are_read_at_each_call(route):
    batch, arrays = Batch(), [nd.array([1]), nd.array([50])]

    class Block(mx.gluon.HybridBlock):
        def forward(self, x, given=None):
            return x + {"argument": given, "closure": batch, "list attribute": self.batches[0]}[route].data

    block = Block()
    block.batches = [batch]
    block.hybridize()
    for batch.data in arrays:
        assert block(nd.ones(1), *[batch][: route == "argument"]).item() == 1 + batch.data.item()


def test_parameters_attributes_and_constants_are_traced_once():
    class Block(mx.gluon.HybridBlock):
        def forward(self, x, act):
            calls.append(1)
            return act(self.layer(x) + self.offset + nd.array([10]))

    block, calls = Block(), []
    block.layer, block.offset = nn.Dense(1, in_units=1), nd.array([100])
    block.initialize(mx.init.One())
    block.hybridize()
    assert [block(nd.array([[x]]), nd.relu).item() for x in (1, 2)] == [111, 112] and len(calls) == 1


@pytest.mark.parametrize("trains", [False, True])
def test_a_deleted_block_frees_its_tables_at_once(trains):
    gc.collect()
    gc.disable()
    try:
        net = nn.HybridSequential()
        net.add(nn.Embedding(10, 4, sparse_grad=True), nn.Dense(2, in_units=4), nn.BatchNorm(in_channels=2))
        net.initialize()
        net.hybridize()
        with autograd.record() if trains else autograd.pause():
            y = net(nd.array([1, 7]))
        if trains:
            y.backward()
        table = weakref.ref(net[0].weight.data())
        del net, y
        assert table() is None
    finally:
        gc.enable()


def test_the_constants_of_old_graphs_take_bounded_memory():
    block = nn.HybridLambda(lambda F, x: x + nd.array(np.ones(2**22, "f4"))[: len(x)])  # 16 MB in each graph
    block.hybridize()
    for length in range(1, 12):
        assert block(nd.ones(length)).tolist() == [2] * length
    assert 2 <= len(block._graphs._graphs) <= 5


def test_a_spec_in_use_survives_any_number_of_others():
    x = nd.ones((3, 5))
    for length in range(2 * spec._MAX_INTERNED):
        spec.spec_of((length,), x._spec.dtype, "default", x.ctx)
    assert nd.ones((3, 5))._spec is x._spec and len(spec._retired) < spec._MAX_INTERNED


def test_hundreds_of_shapes_are_each_traced_once():
    calls = []
    block = nn.HybridLambda(lambda F, x: calls.append(1) or x + 1)
    block.hybridize()
    for length in [*range(1, 301)] * 2:
        assert block(nd.ones(length)).shape == (length,)
    assert len(calls) == 300
