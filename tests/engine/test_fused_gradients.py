"""Fusion drops values that a first gradient does not need. Every other use of a recorded block must still work."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.gluon import nn


class Residual(nn.HybridSequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def stacked(*layers, kind=nn.HybridSequential):
    net = kind()
    net.add(*layers)
    return net


NETWORKS = {
    "dense": lambda: stacked(nn.Dense(8, "tanh"), stacked(nn.Dense(8), kind=Residual), nn.Dense(3, "sigmoid")),
    "norms": lambda: stacked(nn.Dense(8), nn.LayerNorm(), nn.GELU(), nn.HybridLambda("softmax"), nn.Dense(2)),
    "images": lambda: stacked(
        nn.Conv2D(16, 3, padding=1),
        nn.BatchNorm(),
        nn.Activation("relu"),
        stacked(nn.Conv2D(16, 1), nn.BatchNorm(), kind=Residual),
        nn.MaxPool2D(2),
        nn.Dense(3, "tanh"),
    ),
}


def derivatives(net, values, of_input):
    x = nd.array(values)
    x.attach_grad()
    variables = [x] * of_input + [p.data() for p in net.collect_params().values() if p.grad_req != "null"]
    with autograd.record(train_mode=False):
        first = autograd.grad(net(x if of_input else x.detach()).square().sum(), variables, create_graph=True)
        size = nd.add_n(*[grad.square().sum() for grad in first])
    return [array.asnumpy() for array in (*first, *autograd.grad(size, variables))]


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("of_input, trained", [(True, "all"), (True, "none"), (False, "last")])
def test_two_orders_of_derivatives_with_any_parameters_frozen(name, of_input, trained):
    mx.random.seed(0)
    net, values = NETWORKS[name](), np.random.default_rng(0).normal(size=(2, 16, 6, 6))
    net.initialize(mx.init.Xavier())
    net(nd.array(values))
    for layer in {"all": [], "none": [net], "last": [net[:-1]]}[trained]:
        layer.collect_params().setattr("grad_req", "null")
    expected = derivatives(net, values, of_input)
    net.hybridize()
    for got, want in zip(derivatives(net, values, of_input), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(want).max())
