"""A Program ranks the rows of a product without storing it, and gives what the separate operators do."""

import numpy as np
import pytest

from nbtensor import autograd, nd
from nbtensor.engine.differentiable import Differentiable
from nbtensor.engine.tracing import Trace


def compiled(function, arrays, weights=()):
    trace = Trace()
    with autograd.record(), trace.active():
        out = function(*[trace.variable(array._spec) for array in arrays])
    wanted = [None if array.grad is None else "default" for array in arrays]
    return Differentiable(trace, as_list(out), wanted, [list(trace.variables)[at] for at in weights])


def as_list(out):
    return out if isinstance(out, list) else [out]


def check(function, arrays, weights=(), is_fused=True):
    program = compiled(function, arrays, weights)
    assert ("running_best" in [node.plan.kernel_name for node in program.forward.nodes]) == is_fused
    for got, want in zip(program.forward.call(arrays)[0], as_list(function(*arrays)), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_array_equal(got.asnumpy(), want.asnumpy())


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [nd.array(rng.normal(size=shape)) for shape in shapes]


def scores(x, items, *bias):
    return nd.FullyConnected(x, items, *bias, num_hidden=len(items), no_bias=not bias, flatten=False)


ENDINGS = {
    "indices": lambda s: s.topk(k=5),
    "narrow": lambda s: s.topk(k=5, dtype="uint16"),
    "value": lambda s: s.topk(k=3, ret_typ="value", is_ascend=True),
    "both": lambda s: s.sigmoid().topk(k=4, ret_typ="both", dtype="int64"),
    "zeros": lambda s: s.relu().topk(k=4, ret_typ="both", is_ascend=True),
    "argmax": lambda s: s.argmax(2),
    "argmin": lambda s: s.argmin(-1, keepdims=True),
    "max": lambda s: s.max(-1),
    "min": lambda s: s.min(2),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("weights", [(), (1,)])
def test_each_ending_with_and_without_nan(ending, weights):
    x, items, bias = normal((3, 5, 20), (2601, 20), (2601,))
    check(lambda *inputs: ENDINGS[ending](scores(*inputs)), [x, items, bias], weights)
    x[1, 2, 3], items[700, 1], items[2600, 2], bias[1900], bias[33] = np.nan, np.inf, -np.inf, np.nan, np.nan
    check(lambda *inputs: ENDINGS[ending](scores(*inputs)), [x, items, bias], weights)


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 50])
@pytest.mark.parametrize("depth", [1, 33, 530])
@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_scores_have_the_bits_of_every_route(rows, depth, flips):
    shapes = (rows, depth)[:: -1 if flips[0] else 1], (depth, 2100)[:: -1 if flips[1] else 1]
    has_spans = rows <= 4 and depth > 512 and not flips[1]
    check(lambda a, b: nd.dot(a, b, *flips).topk(k=4, ret_typ="both"), normal(*shapes), is_fused=not has_spans)


@pytest.mark.parametrize(
    "function",
    [
        lambda s: s.topk(k=2, ret_typ="mask"),
        lambda s: s.topk(k=2, axis=0),
        lambda s: s.topk(k=0),
        lambda s: s.reshape(2, -1).topk(k=2),
        lambda s: [s.topk(k=2), s],
        lambda s: s.max(),
    ],
)
def test_other_uses_store_the_scores(function):
    check(lambda *inputs: function(scores(*inputs)), normal((8, 4), (2100, 4)), is_fused=False)


def test_the_values_have_their_gradient():
    def best(x, items):
        return scores(x, items).topk(k=3, ret_typ="value")

    x, items = arrays = normal((6, 8), (2100, 8))
    x.attach_grad()
    program = compiled(best, arrays)
    with autograd.record():
        (out,) = program(arrays)
    out.backward()
    chosen = np.argsort(-x.asnumpy() @ items.asnumpy().T)[:, :3]
    assert [node.plan.kernel_name for node in program.forward.nodes] == ["running_best"]
    np.testing.assert_allclose(x.grad.asnumpy(), items.asnumpy()[chosen].sum(1), atol=1e-5)
