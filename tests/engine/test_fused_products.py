"""Programs join what follows a dense product to it and pack its weight, and no bit changes."""

import numpy as np
import pytest

from nbtensor import autograd, nd
from nbtensor.engine.differentiable import Differentiable
from nbtensor.engine.tracing import Trace
from nbtensor_ops import cpu

X, WEIGHT, BIAS, OUT = (3, 7, 20), (18, 20), (18,), (3, 7, 18)


def layer(x, weight, bias):
    return nd.FullyConnected(x, weight, bias, num_hidden=18, flatten=False)


def product(x, weight):
    return nd.dot(x, weight, transpose_b=True)


def arrays_of(shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [nd.array(rng.normal(size=shape), dtype=dtype) for shape in shapes]


def compiled(function, arrays, weights=()):
    trace = Trace()
    with autograd.record(), trace.active():
        out = function(*[trace.variable(array._spec) for array in arrays])
    wanted = [None if array.grad is None else "default" for array in arrays]
    return Differentiable(trace, [out], wanted, [list(trace.variables)[at] for at in weights])


def names(program):
    return [node.op.name for node in program.forward.nodes]


# The function, the shapes of its inputs, and what a Program without gradients runs.
CHAINS = {
    "relu": (lambda *inputs: layer(*inputs).relu(), [X, WEIGHT, BIAS], ["_FullyConnected_relu"]),
    "sigmoid": (lambda *inputs: layer(*inputs).sigmoid(), [X, WEIGHT, BIAS], ["_FullyConnected_sigmoid"]),
    "clip": (lambda *inputs: layer(*inputs).clip(-1, 0.3), [X, WEIGHT, BIAS], ["_FullyConnected_clip"]),
    "residual": (lambda x, w, b, r: (r + layer(x, w, b)).relu(), [X, WEIGHT, BIAS, OUT], ["_FullyConnected_add_relu"]),
    "reshaped": (
        lambda x, w, b, r: (layer(x, w, b).reshape(3, -1) + r).tanh(),
        [X, WEIGHT, BIAS, (3, 126)],
        ["_FullyConnected_add_tanh"],
    ),
    "dot": (lambda x, w, b, r: product(x, w) + b + r, [X, WEIGHT, BIAS, OUT], ["_dot_add_add"]),
    "stack": (lambda x, r: nd.batch_dot(x, x, transpose_b=True) + r, [X, (3, 7, 7)], ["_batch_dot_add"]),
    "late_bias": (lambda x, w, b, r: product(x, w) + r + b, [X, WEIGHT, BIAS, OUT], ["_dot_add", "broadcast_add"]),
    "late_sum": (lambda x, w, r: product(x, w).relu() + r, [X, WEIGHT, OUT], ["_dot_relu", "broadcast_add"]),
    "by_row": (lambda x, w, c: product(x, w) + c, [(18, 20), WEIGHT, (18, 1)], ["dot", "broadcast_add"]),
    "stretched": (lambda x, w, r: product(x, w) + r, [(1, 20), WEIGHT, (5, 18)], ["dot", "broadcast_add"]),
    "shared": (lambda x, w: (lambda y: y.relu() * y)(product(x, w)), [X, WEIGHT], ["dot", "relu", "broadcast_mul"]),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_fused_product_has_the_bits_of_its_operators(name, dtype):
    function, shapes, expected = CHAINS[name]
    arrays = arrays_of(shapes, dtype)
    arrays[0].reshape(-1)[-1] = np.nan
    for weights in ((), (1,)):
        program = compiled(function, arrays, weights)
        assert names(program) == expected
        np.testing.assert_array_equal(program(arrays)[0].asnumpy(), function(*arrays).asnumpy())


@pytest.mark.parametrize("name", CHAINS)
def test_fusion_leaves_the_gradients_as_they_are(name):
    function, shapes, _ = CHAINS[name]
    arrays, found = arrays_of(shapes), []
    for array in arrays:
        array.attach_grad()
    program = compiled(function, arrays)
    for run in (lambda: function(*arrays), lambda: program(arrays)[0]):
        with autograd.record():
            loss = run().square()
        loss.backward()
        found.append([array.grad.asnumpy() for array in arrays])
    for eager, fused in zip(*found, strict=True):
        np.testing.assert_allclose(fused, eager, 1e-5, 1e-5)
    if name in ("relu", "residual"):  # their gradient reads only the output
        assert names(program) == CHAINS[name][2]


def test_a_weight_is_packed_once_for_all_batches_until_it_is_written(monkeypatch):
    packings, pack = [], cpu.pack_factor
    monkeypatch.setattr(cpu, "pack_factor", lambda *arguments: packings.append(1) or pack(*arguments))
    weight, bias = arrays_of([WEIGHT, BIAS])
    batches = [[x, weight, bias] for x in arrays_of([(9, 20), (30, 20)])]
    programs = [compiled(layer, arrays, (1, 2)) for arrays in batches]
    for writes in (1, 2):
        for program, arrays in 2 * list(zip(programs, batches, strict=True)):
            expected = arrays[0].asnumpy() @ weight.asnumpy().T + bias.asnumpy()
            np.testing.assert_allclose(program(arrays)[0].asnumpy(), expected, atol=1e-4)
        assert len(packings) == writes
        weight[3] = 2
