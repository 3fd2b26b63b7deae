"""Quantized tables, against the layers that they were made from."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import nn

RNG = np.random.default_rng(0)
GOLDEN = Path(__file__).parents[1] / "golden" / "compact-1"


def filled(layer, values):
    layer.weight.set_data(values)
    return layer


def ids(values):
    return nd.array(values, dtype="int64")


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize("width", [1, 16, 37])
def test_each_value_is_near_on_the_scale_of_its_row(dtype, width):
    scales = np.logspace(*((-8, 4) if dtype == "float16" else (-46, 38)), 400)[:, None]
    table = filled(nn.Embedding(400, width, dtype), RNG.uniform(-3, 3, (400, width)) * scales)
    want = table.weight.data().asnumpy().astype("f").astype("f8")
    got = table.quantize("int8")(ids(range(400))).asnumpy()
    peaks, errors = abs(want).max(1), abs(got - want).max(1)
    assert got.dtype == np.float32 and (errors <= peaks / np.where(peaks > 1e-37, 253.9, 127)).all()
    assert_array_equal(abs(got).max(1), peaks)


def test_a_table_of_several_blocks_and_the_largest_number():
    values = np.repeat(np.arange(9000, dtype="f")[:, None], 256, 1)
    values[-1] = np.finfo("f").max
    assert_array_equal(filled(nn.Embedding(9000, 256), values).quantize()(ids(range(9000))).asnumpy(), values)


@pytest.mark.parametrize(("dtype", "number"), [("float32", np.nan), ("bfloat16", -np.inf), ("float64", 1e300)])
def test_a_row_that_is_not_finite_is_named(dtype, number):
    values = np.zeros((5000, 256))
    values[4500, 3] = number
    with pytest.raises(mx.MXNetError, match="row 4500 holds NaN or an infinity"):
        filled(nn.Embedding(5000, 256, dtype), values).quantize("int8")


def test_bad_requests_are_refused():
    table = filled(nn.Embedding(3, 2, sparse_grad=True), np.ones((3, 2)))
    for call, words in (
        (lambda: table.quantize("uint8"), "only be quantized to int8"),
        (lambda: nn.Embedding(3, 2).quantize(), "not been initialized"),
        (lambda: filled(nn.Embedding(3, 2, "int32"), np.ones((3, 2))).quantize(), "table of floats"),
        (lambda: table.quantize().cast("float16"), "gives float32"),
        (lambda: table.quantize()(ids([0, 3])), "position 1 is 3"),
        (lambda: table.quantize()(ids([-1])), "out of range"),
    ):
        with pytest.raises(mx.MXNetError, match=words):
            call()


def test_minus_one_reads_the_first_row_where_it_did_before():
    assert filled(nn.Embedding(2, 1), [[5], [6]]).quantize()(ids([-1])).item() == 5


@pytest.mark.parametrize("padding", [-1, 0, 2])
@pytest.mark.parametrize("id_dtype", ["int64", "float32"])
def test_padding_reads_zeros(padding, id_dtype):
    served = nn.QuantizedEmbedding(3, 1, padding)
    served.load_dict({"codes_v1": nd.full((3, 1), 127, dtype="int8"), "peaks_v1": nd.array([1, 2, 3])})
    assert served(nd.array([1, padding, 1], dtype=id_dtype)).tolist() == [[2], [0], [2]]
    with pytest.raises(IndexError):
        served(nd.array([-2], dtype=id_dtype))


GRID = RNG.integers(0, 9, (5, 4))
BAGS = {
    "matrix": lambda: [ids(GRID)],
    "offsets": lambda: [ids(GRID.ravel()), ids([0, 0, 7]), nd.array(np.linspace(-1, 1, 20))],
    "csr": lambda: [nd.array(np.arange(45).reshape(5, 9) % 3 / 2).tostype("csr")],
}


@pytest.mark.parametrize("form", BAGS)
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("hybridize", [False, True])
def test_bags_pool_the_decoded_rows(form, mode, hybridize):
    bag = nn.EmbeddingBag(9, 20, mode, padding_idx=None if form == "csr" else int(GRID[0, 0]))
    served = filled(bag, RNG.normal(size=(9, 20))).quantize("int8")
    served.hybridize(hybridize)
    filled(bag, served.codes_v1.data().asnumpy() / 127 * served.peaks_v1.data().asnumpy()[:, None])
    assert_allclose(served(*BAGS[form]()).asnumpy(), bag(*BAGS[form]()).asnumpy(), rtol=1e-5, atol=1e-5)


def test_the_weights_of_a_bag_are_refused_a_gradient():
    served, (*bags, weights) = filled(nn.EmbeddingBag(9, 2), np.ones((9, 2))).quantize(), BAGS["offsets"]()
    weights.attach_grad()
    with autograd.record():
        out = served(*bags, weights)
    with pytest.raises(mx.MXNetError, match="gives no gradient"):
        out.backward()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_it_stays_fixed_in_a_model_that_trains_and_is_exported(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("NBTENSOR_FUSION", "off")
    net, x = nn.HybridSequential(), ids(GRID)
    net.add(filled(kind(9, 4), RNG.normal(size=(9, 4))).quantize(), nn.Dense(1))
    net[1].initialize()
    rows, before = net[0](x).asnumpy(), net(x).square().sum()
    step = gluon.Trainer(net.collect_params(), "sgd").compile(lambda x: (net(x) ** 2).sum())
    for _ in range(4):
        step(x, batch_size=5)
    assert net(x).square().sum() < before and (net[0](x).asnumpy() == rows).all()
    net.hybridize()
    want = net(x).asnumpy()
    net.export(str(tmp_path / "net"))
    block = gluon.SymbolBlock.imports(tmp_path / "net-symbol.json", ["data"], tmp_path / "net-0000.params")
    assert_array_equal(block(x).asnumpy(), want)


def test_the_golden_file_loads():
    served = nn.QuantizedEmbedding(3, 2)
    served.load_parameters(GOLDEN / "int8.params")
    assert_allclose(served(ids([0, 1, 2])).asnumpy(), [[127, -64], [0, 0], [-0.5, 32 / 254]], rtol=1e-6)
