import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.gluon import contrib, nn

X = np.linspace(-2, 2, 24).reshape(2, 3, 4)
TABLE = np.sin(np.arange(21.0)).reshape(7, 3)

ELEMENTWISE = [
    (nn.Activation("softsign"), X / (1 + abs(X))),
    (nn.LeakyReLU(0.1), np.where(X > 0, X, 0.1 * X)),
    (nn.PReLU(), np.where(X > 0, X, 0.25 * X)),
    (nn.PReLU(mx.init.Constant(np.array([1, 2, 3])), 3), np.where(X > 0, X, X * [[1], [2], [3]])),
    (nn.ELU(0.5), np.where(X > 0, X, 0.5 * np.expm1(X))),
    (nn.SELU(), 1.0507009873554805 * np.where(X > 0, X, 1.6732632423543772 * np.expm1(X))),
    (nn.GELU(), X * (1 + np.vectorize(math.erf)(X / math.sqrt(2))) / 2),
    (nn.Swish(2), X / (1 + np.exp(-2 * X))),
    (nn.Flatten(), X.reshape(2, 12)),
    (nn.Dropout(0.9), X),
    (nn.Lambda("abs"), abs(X)),
    (nn.HybridLambda(lambda F, x: F.sum(x, axis=1)), X.sum(1)),
    (contrib.nn.Identity(), X),
]


@pytest.mark.parametrize("layer,want", ELEMENTWISE, ids=lambda x: type(x).__name__)
def test_simple_layers(layer, want):
    layer.initialize()
    for active in (False, True):
        layer.hybridize(active)
        assert_allclose(layer(nd.array(X)), want, atol=1e-5)


@pytest.mark.parametrize("flatten", [True, False])
def test_dense(flatten):
    layer = nn.Dense(5, "relu", flatten=flatten, bias_initializer="ones")
    layer.initialize(mx.init.Normal(1))
    got, x = layer(nd.array(X)), X.reshape(2, 12) if flatten else X
    assert_allclose(got, np.maximum(x @ layer.weight.data().asnumpy().T + 1, 0), atol=1e-5)
    assert repr(layer) == f"Dense({x.shape[-1]} -> 5, Activation(relu))"


def test_dropout_shares_its_choice_along_axes():
    mx.random.seed(0)
    with autograd.train_mode():
        y = nn.Dropout(0.5, axes=(1,))(nd.ones((50, 4))).asnumpy()
    assert {tuple(row) for row in y} == {(0,) * 4, (2,) * 4}


@pytest.mark.parametrize("kind", [nn.Sequential, nn.HybridSequential])
def test_sequential_is_a_sequence(kind):
    net, layers = kind(), [nn.Flatten(), nn.Activation("relu"), nn.HybridLambda("square")]
    net.add(*layers)
    assert list(net) == layers and net[-1] is layers[2] and type(net[1:]) is kind
    assert_allclose(net[::2](nd.array(X)), X.reshape(2, 12) ** 2, atol=1e-5)
    with pytest.raises(IndexError):
        net[3]
    with pytest.raises(TypeError, match="Blocks"):
        net.add(nn.Flatten(), nn.Flatten)
    assert len(net) == 3


@pytest.mark.parametrize("kind", [contrib.nn.Concurrent, contrib.nn.HybridConcurrent])
def test_concurrent(kind):
    net = kind(axis=1)
    net.add(contrib.nn.Identity(), nn.Activation("relu"))
    assert_allclose(net(nd.array(X)), np.concatenate([X, X.clip(0)], 1), atol=1e-6)


@pytest.mark.parametrize("factors", [(3,), (2, 3), (2, 1, 3)])
def test_pixel_shuffle(factors):
    sizes = (2, 3, 4)[: len(factors)]
    x = np.random.default_rng(0).integers(99, size=(2, 2, *factors, *sizes))
    got = getattr(contrib.nn, f"PixelShuffle{len(factors)}D")(factors)(nd.array(x.reshape(2, -1, *sizes))).asnumpy()
    for offsets in np.ndindex(factors):
        strided = [slice(offset, None, factor) for offset, factor in zip(offsets, factors, strict=True)]
        assert_array_equal(got[..., *strided], x[:, :, *offsets])


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Dense(0),
        lambda: nn.Dense(2, "gelu"),
        lambda: nn.Dropout(2),
        lambda: nn.LeakyReLU(-1),
        lambda: nn.Lambda("no_such_operator"),
        lambda: nn.EmbeddingBag(3, 2, mode="max"),
        lambda: contrib.nn.PixelShuffle2D((1, 2, 3)),
    ],
)
def test_bad_settings_are_refused_at_once(build):
    with pytest.raises(ValueError):
        build()


def bag_layer(**options):
    layer = nn.EmbeddingBag(*TABLE.shape, **options)
    layer.weight.set_data(TABLE)
    return layer


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.integers(-1, 6), max_size=4), min_size=1, max_size=4),
    st.sampled_from(["sum", "mean"]),
    st.sampled_from(["int32", "int64", "float32"]),
    st.booleans(),
)
def test_embedding_bag_equals_a_matrix_product(bags, mode, dtype, hybridize):
    ids = np.array([item for bag in bags for item in bag], int)
    owners, weights = np.repeat(range(len(bags)), [len(bag) for bag in bags]), np.cos(np.arange(len(ids)))
    counts = np.array([max(1, sum(item >= 0 for item in bag)) if mode == "mean" else 1 for bag in bags])
    matrix = np.zeros((len(bags), len(TABLE)))
    np.add.at(matrix, (owners, ids), weights * (ids >= 0) / counts[owners])
    layer, offsets = bag_layer(mode=mode, padding_idx=-1), np.searchsorted(owners, range(len(bags)))
    layer.hybridize(hybridize)
    with autograd.record():
        out = layer(nd.array(ids, dtype=dtype), nd.array(offsets, dtype=dtype), weights=nd.array(weights))
    out.backward()
    assert_allclose(out, matrix @ TABLE, atol=1e-5)
    assert_array_equal(layer.weight.grad().indices, np.unique(ids[ids >= 0]))
    assert_allclose(layer.weight.grad().asnumpy(), matrix.T @ np.ones(out.shape), atol=1e-5)


def test_embedding_bag_takes_a_csr_batch():
    layer, matrix = bag_layer(mode="mean"), np.array([[0, 2, 0, 0, 0, 1, 0], [0] * 7])
    with autograd.record():
        out = layer(nd.array(matrix).tostype("csr"))
    out.backward()
    assert_allclose(out, matrix @ TABLE / 2, atol=1e-6)
    assert_array_equal(layer.weight.grad().indices, [1, 5])


@pytest.mark.parametrize(
    "inputs,message",
    [
        (([[0, 7]],), "position 1 is 7"),
        (([[0, -1]],), "out of range"),
        (([[np.nan]],), "NaN"),
        (([1, 2],), "without offsets"),
        (([1, 2], [1]), "start at 0"),
        (([1, 2], [0, 2, 1]), "never decrease"),
        (([1, 2], [0, 3]), "offsets"),
        (([1, 2], [0], [1]), "weights"),
    ],
)
def test_embedding_bag_refuses_bad_bags(inputs, message):
    with pytest.raises(mx.MXNetError, match=message):
        bag_layer(padding_idx=3)(*map(nd.array, inputs))
