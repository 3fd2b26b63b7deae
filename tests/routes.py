"""Running one function of `F` and arrays in each way that the library can."""

import numpy as np

import nbtensor as mx
from nbtensor import autograd, nd, sym
from nbtensor.gluon import nn

ROUTES = ("eager", "hybridized", "saved symbol")


def value_and_gradient(route, function, *arrays, wrt=0):
    """`function(F, *arrays)` in training, and the gradient of its sum for the array at `wrt`, in NumPy."""
    if route == "saved symbol":
        names = [f"in{position}" for position in range(len(arrays))]
        graph = sym.load_json(function(sym, *map(sym.var, names)).tojson())
        grad = nd.full(arrays[wrt].shape, np.nan, dtype=arrays[wrt].dtype)
        executor = graph.bind(mx.cpu(), dict(zip(names, arrays, strict=True)), {names[wrt]: grad})
        (out,) = executor.forward(is_train=True)
        executor.backward()
        return out.asnumpy(), grad.asnumpy()
    block = nn.HybridLambda(function)
    block.hybridize(route == "hybridized")
    arrays[wrt].attach_grad()
    with autograd.record():
        out = block(*arrays)
    out.backward()
    return out.asnumpy(), arrays[wrt].grad.asnumpy()
