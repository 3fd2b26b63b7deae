"""Network operators in float16, on padding that holds anything, and on wide CSR data."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym
from nbtensor.core.errors import StorageFallbackError, StorageFallbackWarning
from nbtensor.gluon import nn, rnn
from routes import ROUTES, value_and_gradient

every_route = pytest.mark.parametrize("route", ROUTES)


def half(values):
    return nd.array(values, dtype="float16")


@every_route
def test_float16_log_softmax_of_a_long_axis(route):
    x = np.tile([0.0, 1.0], (1, 100_000))
    got, grad = value_and_gradient(route, lambda F, x: F.log_softmax(x), half(x))
    assert_allclose(got, special.log_softmax(x), rtol=1e-3)
    assert_allclose(grad, 1 - x.size * special.softmax(x), rtol=2e-3)


def test_neither_a_temperature_nor_a_dtype_makes_softmax_overflow():
    assert_array_equal(nd.softmax(half([60000, 0]), temperature=0.01), [1, 0])
    assert_allclose(nd.softmax(nd.array([1e5, 1e5 + 1]), dtype="float16"), special.softmax([0, 1]), rtol=1e-3)


@every_route
@pytest.mark.parametrize(
    "call,label,want",
    [
        (lambda F, x, y: F.SoftmaxOutput(x, y, grad_scale=1e5, use_ignore=True), [0], [[-12.34, 12.34]]),
        (lambda F, x, y: F.LogisticRegressionOutput(x, y), [[1, 0]], [[-6.17e-5, 0.25]]),
        (lambda F, x, y: F.LinearRegressionOutput(x, y), [[1e5, 0]], [[-49996, 0]]),
        (lambda F, x, y: F.softmax_cross_entropy(x, y), [0], [[-1.234e-4, 1.234e-4]]),
    ],
)
def test_float16_output_layers_round_only_their_gradient(call, label, want, route):
    assert_allclose(value_and_gradient(route, call, half([[9, 0]]), nd.array(label))[1], want, rtol=3e-3)


@every_route
@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_l2_normalization_where_the_squares_do_not_fit(scale, route):
    got, grad = value_and_gradient(route, lambda F, x: F.L2Normalization(x, eps=0), nd.array([[3 * scale, 4 * scale]]))
    assert_allclose(got, [[0.6, 0.8]], rtol=1e-6)
    assert_allclose(grad * scale, [[0.032, -0.024]], rtol=1e-4)


@every_route
@pytest.mark.parametrize("name,shape", [("LayerNorm", (1, 4)), ("InstanceNorm", (1, 1, 4)), ("GroupNorm", (1, 2, 2))])
def test_standardising_where_the_variance_does_not_fit(name, shape, route):
    x, size = np.array([1.0, 2, 4, 9]), 4 if name == "LayerNorm" else 1
    inputs = nd.array(x.reshape(shape) * 1e25), nd.ones(size), nd.zeros(size)
    got, grad = value_and_gradient(route, lambda F, *x: getattr(F, name)(*x), *inputs)
    assert_allclose(got.ravel(), (x - x.mean()) / x.std(), atol=1e-6)
    assert_allclose(grad * 1e25, 0, atol=1e-6)


PADDED = {
    "CTCLoss": lambda F, x, n: F.CTCLoss(x, F.reshape(F.ones_like(n), (-1, 1)), n, use_data_lengths=True),
    "SequenceMask": lambda F, x, n: F.SequenceMask(x, n, True, value=2),
    "SequenceLast": lambda F, x, n: F.SequenceLast(x, n, True),
    "softmax": lambda F, x, n: F.softmax(F.sum(x, axis=2), n - 1, axis=0, use_length=True).square(),
}


def padded_batch(filler):
    x = np.random.default_rng(0).normal(size=(4, 3, 2))
    x[1:, 1] = x[3:, 2] = filler
    return nd.array(x), nd.array([4, 1, 3])


@every_route
@pytest.mark.parametrize("filler", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", PADDED)
def test_padding_reaches_neither_result_nor_gradient(name, filler, route):
    results = [value_and_gradient(route, PADDED[name], *padded_batch(each)) for each in (filler, 0)]
    for got, want in zip(*results, strict=True):
        assert np.isfinite(want).all() and want.any()
        assert_array_equal(got, want)


def test_ctc_passes_on_a_nan_within_a_length():
    assert np.isnan(nd.CTCLoss(nd.full((2, 1, 3), np.nan), nd.ones((1, 1))).asscalar())


@pytest.mark.parametrize("form", ["merged", "listed", "csr"])
@pytest.mark.parametrize(
    "make",
    [lambda: rnn.GRUCell(2), lambda: rnn.ZoneoutCell(rnn.LSTMCell(2)), lambda: gluon.contrib.rnn.LSTMPCell(3, 2)],
)
def test_padding_does_not_reach_the_weights_of_a_cell(make, form):
    cell, results = make(), []
    cell.initialize(mx.init.Normal(1))
    for filler in (np.nan, 0):
        x, lengths = padded_batch(filler)
        steps = x if form == "merged" else [step.tostype("csr" if form == "csr" else "default") for step in x]
        with autograd.record():
            outputs, states = cell.unroll(4, steps, layout="TNC", merge_outputs=True, valid_length=lengths)
        autograd.backward([outputs, *states])
        results.append([weight.grad().asnumpy() for weight in cell.collect_params().values()])
    for got, want in zip(*results, strict=True):
        assert np.isfinite(want).all() and want.any()
        assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("options", [{}, {"projection_size": 2}])
def test_padding_does_not_reach_the_weights_of_a_layer(options, dtype):
    layer = rnn.LSTM(3, bidirectional=True, use_sequence_length=True, dtype=dtype, **options)
    layer.initialize()
    x, lengths = padded_batch(np.nan)
    with autograd.record():
        outputs, states = layer(x.astype(dtype), layer.begin_state(3, dtype=dtype), lengths)
    autograd.backward([outputs, *states])
    assert all(np.isfinite(weight.grad().asnumpy()).all() for weight in layer.collect_params().values())


@pytest.mark.parametrize(
    "given,aligned", [((3,), (1, 3, 1)), ((2,), (2, 1, 1)), ((2, 3), (2, 3, 1)), ((1, 3), (1, 3, 1))]
)
def test_slopes_of_prelu_lie_along_the_batch_and_the_channels(given, aligned):
    slopes = np.arange(1.0, 1 + np.prod(given)).reshape(given)
    got = nd.LeakyReLU(-nd.ones((2, 3, 3)), nd.array(slopes), "prelu")
    assert_array_equal(got, np.broadcast_to(-slopes.reshape(aligned), (2, 3, 3)))


@pytest.mark.parametrize("is_train", [False, True])
@pytest.mark.parametrize("route", ["eager", "hybridized", "symbol"])
def test_a_fixed_gamma_is_reset_to_ones(route, is_train):
    x = nd.array([[1, 2], [3, 6]])
    if route == "symbol":
        executor = sym.BatchNorm(sym.var("x"), name="norm").simple_bind(mx.cpu(), x=x.shape)
        gamma = executor.arg_dict["norm_gamma"]
        gamma[:] = 5
        executor.forward(is_train, x=x)
        executor.backward()
    else:
        layer = nn.BatchNorm(scale=False, gamma_initializer=mx.init.Constant(5), in_channels=2)
        layer.initialize()
        layer.hybridize(route == "hybridized")
        with autograd.record(is_train):
            out = layer(x) + layer(x)
        out.backward()
        gamma = layer.gamma.data()
    assert_array_equal(gamma, [1, 1])


def test_states_of_a_symbolic_bidirectional_cell_can_be_fed_back():
    cell = mx.rnn.SequentialRNNCell()
    cell.add(mx.rnn.BidirectionalCell(mx.rnn.LSTMCell(2, "l_"), mx.rnn.GRUCell(2, "r_")))
    cell.add(mx.rnn.RNNCell(2, prefix="top_"))
    _, states = cell.unroll(2, sym.var("first"))
    graphs = [
        cell.unroll(2, sym.var("second"), given, merge_outputs=True)[0]
        for given in (states, [*states[0], *states[1], states[2]])
    ]
    shapes = graphs[0].infer_shape(first=(1, 2, 3), second=(1, 2, 3))[0]
    arrays = {
        name: nd.random.normal(shape=shape) for name, shape in zip(graphs[0].list_arguments(), shapes, strict=True)
    }
    assert_array_equal(*[graph.eval(**arrays)[0] for graph in graphs])


@pytest.mark.parametrize(
    "cell,name", [(gluon.contrib.rnn.LSTMPCell(3, 2, prefix="c_"), "out"), (rnn.DropoutCell(0.5, prefix="c_"), "fwd")]
)
def test_the_outputs_of_a_cell_are_named_by_step(cell, name):
    outputs, _ = cell.unroll(3, [sym.var(f"x{step}") for step in range(3)])
    assert [output.name for output in outputs] == [f"c_t{step}_{name}" for step in range(3)]


def test_a_plain_sequential_warns_only_if_it_could_be_one_graph(recwarn):
    net = nn.Sequential()
    net.add(nn.Dense(1))
    with pytest.warns(UserWarning, match="HybridSequential"):
        net.hybridize()
    net.hybridize(False)
    net.add(nn.Lambda("relu"))
    net.hybridize()
    assert not recwarn


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("entries", [0, 12])
def test_dense_on_wide_csr_data_reports_its_dense_gradient(entries, hybridize):
    rng, width = np.random.default_rng(0), 5000
    matrix = sparse.random(4, width, entries / (4 * width), "csr", "float32", rng)
    x, weight, head = nd.array(matrix), rng.normal(size=(3, width)), rng.normal(size=(4, 3))
    layer, bag = nn.Dense(3, use_bias=False, in_units=width), nn.EmbeddingBag(width, 3)
    layer.weight.set_data(nd.array(weight))
    bag.weight.set_data(nd.array(weight.T))
    layer.hybridize(hybridize)
    with nd.sparse.strict_mode():
        with autograd.record():
            out, alternative = layer(x), bag(x)
        alternative.backward(nd.array(head))
        with pytest.raises(StorageFallbackError, match="EmbeddingBag"):
            out.backward(nd.array(head), retain_graph=True)
    with warnings.catch_warnings(action="ignore", category=StorageFallbackWarning):
        out.backward(nd.array(head))
    for got in (out, alternative):
        assert_allclose(got, matrix @ weight.T, atol=1e-5)
    for got in (layer.weight.grad(), bag.weight.grad().asnumpy().T):
        assert_allclose(got, head.T @ matrix, atol=1e-5)
