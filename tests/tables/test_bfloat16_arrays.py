"""bfloat16 as a way to store numbers: conversions against ml_dtypes, files, and what refuses it."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import nn

VALUES = np.random.default_rng(0).normal(size=(7, 5)).astype(bfloat16)
GOLDEN = Path(__file__).parents[1] / "golden" / "compact-1"


def same(array, want):
    assert array.dtype == want.dtype
    assert_array_equal(array.asnumpy().astype("f8"), want.astype("f8"))


def test_casts_round_to_the_nearest_even():
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000, "u4")
    bits[::2] = bits[::2] & 0xFFFF0000 | 0x8000  # ties
    numbers = np.r_[bits, np.uint32([0x7F800001, 0x7FFFFFFF, 0x7F7FFFFF, 0xFF800000])].view("f")
    with np.errstate(all="ignore"):
        want, got = numbers.astype(bfloat16), nd.array(numbers).astype("bfloat16")
        same(got, want)
        same(got.astype("float32"), want.astype("f"))


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "uint8", "bool"])
def test_casts_to_and_from_other_dtypes(dtype):
    numbers = np.array([0, 1, 3, 200]).astype(dtype)
    same(nd.array(numbers, dtype=dtype).astype(bfloat16), numbers.astype(bfloat16))
    same(nd.array(numbers, dtype="bfloat16").astype(dtype), numbers)


def test_a_cast_refuses_what_an_integer_cannot_hold():
    with pytest.raises(mx.MXNetError, match="300"):
        nd.full(2, 300, dtype="bfloat16").astype("uint8")


def test_values_can_be_moved_read_and_written():
    x, want = nd.array(VALUES, dtype="bfloat16"), VALUES.copy()
    for copy in (
        x.copy(),
        pickle.loads(pickle.dumps(x)),
        x.T.T,
        x.as_in_context(mx.cpu(1)),
        x.reshape(-1).reshape(7, 5),
    ):
        same(copy, want)
    same(pickle.loads(pickle.dumps(nd.sparse.retain(x, nd.arange(7)))), want)
    same(x[1:6:2, 2:], want[1:6:2, 2:])
    same(x[[4, 1]], want[[4, 1]].astype("f"))
    same(nd.array(VALUES), want.astype("f"))
    for key, value in ((2, 0.1), ([0, 5], np.arange(5) / 3), ((slice(None), 1), 7)):
        x[key] = want[key] = value
    same(x, want)
    assert x[0, 1].item() == 7


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + 1,
        lambda x: x * x,
        lambda x: x.sum(),
        lambda x: x.argmax(1),
        lambda x: x.softmax(),
        lambda x: nd.dot(nd.ones((2, 7)), x),
        lambda x: nd.dot(nd.ones((2, 5)).tostype("csr"), x, transpose_b=True),
        lambda x: nd.take(x, nd.zeros(1), axis=1),
        lambda x: nd.take(nd.ones((3, 2)), x),
        lambda x: nd.sgd_update(x, nd.ones(x.shape), lr=1, out=x),
        lambda x: x.tostype("csr"),
        lambda x: nd.arange(300, dtype="bfloat16"),
        lambda x: mx.sym.take(mx.sym.var("w", dtype="bfloat16"), mx.sym.var("i")).simple_bind(
            mx.cpu(), w=(3, 2), i=(1,)
        ),
    ],
)
def test_other_operators_refuse_it(call):
    x = nd.array(VALUES, dtype="bfloat16")
    with pytest.raises(mx.MXNetError, match="bfloat16"):
        call(x)
    same(x, VALUES)


@pytest.mark.parametrize("hybridize", [False, True])
def test_gradients_through_moves_and_casts_are_float32(hybridize):
    block = nn.HybridLambda(lambda F, x: [x[1:3].T, x.astype("float64") * 1.001])
    block.hybridize(hybridize)
    x = nd.array(VALUES, dtype="bfloat16")
    x.attach_grad()
    with autograd.record():
        outputs = block(x)
    autograd.backward(outputs)
    same(x.grad, np.float32(1.001) + np.isin(range(7), [1, 2])[:, None] * np.ones((7, 5), "f"))


@pytest.mark.parametrize("init", [mx.init.Normal(1), mx.init.Xavier(), mx.init.Constant(0.1), mx.init.Orthogonal()])
def test_initializers_and_cast_give_the_float32_values_rounded(init):
    tables = [nn.Embedding(6, 6, dtype) for dtype in ("bfloat16", "float32")]
    for table in tables:
        mx.random.seed(0)
        table.initialize(init)
    want = tables[1].weight.data().asnumpy().astype(bfloat16)
    tables[1].cast("bfloat16")
    for table in tables:
        same(table.weight.data(), want)
        assert table.weight.grad().dtype == np.float32


@pytest.mark.parametrize("kind", [nn.Embedding, gluon.contrib.nn.SparseEmbedding])
@pytest.mark.parametrize("rows", [7, 7000])  # large arrays stay in the file until they are written to their place
def test_files_have_two_bytes_a_value_and_load_as_either_dtype(kind, rows, tmp_path):
    table, path, want = kind(rows, 5, "bfloat16"), tmp_path / "table.params", np.resize(VALUES, (rows, 5))
    table.weight.set_data(want)
    table.save_parameters(path)
    assert path.stat().st_size < rows * (10 + 8 * (kind is not nn.Embedding)) + 200
    same(nd.load(path)["weight"], want.astype("f"))
    for dtype in (bfloat16, np.float32):
        fresh, used, from_dict = (kind(rows, 5, dtype) for _ in range(3))
        used.initialize()
        from_dict.load_dict(nd.load(path))
        for block in (fresh, used):
            block.load_parameters(path)
        for block in (fresh, used, from_dict):
            same(block.weight.data(), want.astype(dtype))
    nd.save(path, {"weight": nd.full((rows, 5), 0.1)})
    with pytest.raises(mx.MXNetError, match="cast_dtype=True"):
        table.load_parameters(path)
    table.load_parameters(path, cast_dtype=True)
    same(table.weight.data(), np.full((rows, 5), 0.1, bfloat16))


def test_loading_makes_no_copy(tmp_path):
    table = nn.Embedding(100_000, 16, "bfloat16", sparse_grad=True)
    table.initialize()
    table.save_parameters(tmp_path / "table.params")
    launcher = pytest.importorskip("nbtensor_ops.native._launcher")
    launcher.empty_pool()
    tracemalloc.start()
    table.load_parameters(tmp_path / "table.params")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + launcher.pool_statistics()[1] < 500_000  # a copy would be NumPy's, or be idle in the pool by now


def test_an_exported_table_stays_bfloat16(tmp_path):
    table, ids = nn.Embedding(7, 5, "bfloat16"), nd.array([3, 0])
    table.weight.set_data(VALUES)
    table.hybridize()
    table(ids)
    table.export(str(tmp_path / "net"))
    block = gluon.SymbolBlock.imports(tmp_path / "net-symbol.json", ["data"], tmp_path / "net-0000.params")
    same(block(ids), VALUES[[3, 0]].astype("f"))
    assert [param.dtype for param in block.collect_params().values()] == [bfloat16]
    module = mx.mod.Module.load(str(tmp_path / "net"), 0, label_names=None)
    module.bind([("data", (2,))], for_training=False)
    same(module.predict(ids), VALUES[[3, 0]].astype("f"))


def test_the_golden_file_loads():
    table = nn.Embedding(2, 3, "bfloat16")
    table.load_parameters(GOLDEN / "bfloat16.params")
    same(table.weight.data(), np.array([[1, -2.5, 2.0**100], [0, 2.0**-130, 255]], bfloat16))
