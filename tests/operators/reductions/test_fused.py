"""The fused routes of reductions and normalisations, where they differ from the composed ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from nbtensor import MXNetError, autograd, nd
from nbtensor.operators.reductions.factors import unbroadcast_product


def variables(*shapes):
    rng = np.random.default_rng(0)
    arrays = [nd.array(rng.normal(size=shape), dtype="float64") for shape in shapes]
    for array in arrays:
        array.attach_grad()
    return arrays


LAYERS = {
    "softmax": (lambda x: nd.softmax(x, axis=1, temperature=0.3), [(3, 5, 2)]),
    "log_softmax": (lambda x: nd.log_softmax(x, temperature=-2), [(3, 40)]),
    "norm": (lambda x: nd.norm(x, axis=(0, 2)), [(3, 5, 2)]),
    "LayerNorm": (nd.LayerNorm, [(2, 3, 20), (20,), (20,)]),
    "GroupNorm": (lambda *x: nd.GroupNorm(*x, num_groups=2), [(3, 4, 5), (2,), (2,)]),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_fused_and_recorded_gradients_match_finite_differences(name, create_graph):
    function, shapes = LAYERS[name]
    inputs, steps = variables(*shapes), [x.sin() * 1e-6 for x in variables(*shapes)]
    with autograd.record():
        grads = autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=create_graph)
    for at, (grad, step) in enumerate(zip(grads, steps, strict=True)):
        up, down = (function(*inputs[:at], inputs[at] + move, *inputs[at + 1 :]).sin().sum() for move in (step, -step))
        assert (grad * step).sum().asscalar() == pytest.approx((up - down).asscalar() / 2, rel=1e-5)


@pytest.mark.parametrize("shapes", [((4, 1), (4, 5)), ((5,), (4, 1)), ((2, 3, 1, 4), (2, 1, 5, 4))])
def test_the_summed_product_and_its_gradients(shapes):
    grad, factor = variables(np.broadcast_shapes(*shapes), shapes[1])
    (head,) = variables(shapes[0])
    with autograd.record():
        total = unbroadcast_product(grad, factor, shapes[0])
    total.backward(head)
    g, f, h = (x.asnumpy() for x in (grad, factor, head))
    assert total.shape == shapes[0]
    assert_allclose(grad.grad, f * h)
    assert_allclose([(total * head).sum().asscalar(), (factor.grad * factor).sum().asscalar()], (g * f * h).sum())


@pytest.mark.parametrize("temperature", [10, 1e35])
def test_a_temperature_brings_distant_scores_into_range(temperature):
    x = np.array([3e38, -3e38], "f")
    want = special.log_softmax(x.astype("f8") / temperature)
    assert_allclose(nd.log_softmax(nd.array(x), temperature=temperature), want, 1e-6)


@pytest.mark.parametrize("scale", [8e37, 2.0**-149])
def test_the_gradient_of_a_norm_that_float32_cannot_hold(scale):
    x = nd.array(np.array([3, 4, 0]) * scale)
    x.attach_grad()
    with autograd.record():
        length = x.norm()
    length.backward()
    assert_allclose(x.grad, [0.6, 0.8, 0], 1e-6)


def test_standardising_where_the_squares_vanish():
    x = np.array([[1.0, 2, 4, 9]])
    got = nd.LayerNorm(nd.array(x * 1e-25), nd.ones(4), nd.zeros(4), eps=0)
    assert_allclose(got, (x - x.mean()) / x.std(), atol=1e-6)


def test_training_leaves_the_gradient_of_an_earlier_prediction_intact():
    x, gamma, beta = variables((4, 2), (2,), (2,))
    statistics = nd.zeros(2, dtype="float64"), nd.full(2, 4, dtype="float64")
    with autograd.record(train_mode=False):
        out = nd.BatchNorm(x, gamma, beta, *statistics, eps=0, fix_gamma=False)
    with autograd.train_mode():
        nd.BatchNorm(x, gamma, beta, *statistics, fix_gamma=False)
    out.backward()
    assert_array_equal(x.grad, np.tile(gamma.asnumpy() / 2, (4, 1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nd.softmax(x, axis=2), "^softmax: .*axis"),
        (lambda x: nd.norm(x, axis=2), "^norm: .*axis"),
        (lambda x: nd.cumsum(x, axis=2), "cumsum: .*axis"),
        (lambda x: nd.LayerNorm(x, x[0], x[:, 0]), "^LayerNorm: .*beta"),
        (lambda x: nd.LayerNorm(x, x[0], None), "^LayerNorm: .*beta"),
    ],
)
def test_errors_name_the_operator_that_was_called(call, message):
    with pytest.raises(MXNetError, match=message):
        call(nd.ones((2, 3)))
