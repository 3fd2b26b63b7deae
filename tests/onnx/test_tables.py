"""Tables of every kind, CSR inputs, the ready models, and ids that must not pass."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument as RuntimeRefusal
from scipy import sparse

from nbtensor import autograd, init, models, nd
from nbtensor.gluon import nn
from nbtensor.tables import read_ahead
from onnx_files import Exported

RNG = np.random.default_rng(0)


def ids(*shape, low=0, high=9, dtype="int64"):
    return nd.array(RNG.integers(low, high, shape), dtype=dtype)


def csr(rows, columns):
    return nd.array(RNG.normal(size=(rows, columns)) * (RNG.random((rows, columns)) < 0.3)).tostype("csr")


def ready(block):
    block.initialize()
    for parameter in block.collect_params().values():
        if parameter.grad_req != "null":
            parameter.set_data(nd.array(RNG.normal(size=parameter.shape) / 2).astype(parameter.dtype))
    return block


def table(kind, dtype, *sizes, **options):
    block = ready(kind(*sizes, dtype="float32" if dtype == "int8" else dtype, **options))
    return block.quantize() if dtype == "int8" else block


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
def test_tables_keep_their_dtype(dtype, tmp_path):
    file = Exported(table(nn.Embedding, dtype, 2000, 16), ids(2, 3), tmp_path)
    file.check(ids(5, 1, low=-1, high=2000))
    assert file.path.stat().st_size < 2000 * 16 * {"float32": 4, "int8": 1.25}.get(dtype, 2) + 3000
    if dtype != "int8":
        Exported(table(nn.EmbeddingCollection, dtype, [9, 12], 4), ids(2, 2), tmp_path).check(ids(7, 2))
    bag = table(nn.EmbeddingBag, dtype, 9, 4, mode="mean", padding_idx=-1)
    Exported(bag, ids(1, 3, dtype="float32"), tmp_path).check(ids(30, 2, low=-1, high=2, dtype="float32"))
    Exported(bag, (ids(2), nd.array([0, 1])), tmp_path).check(ids(6, low=-1), nd.array([0, 0, 2, 6]))


def test_a_collection_of_csr_fields(tmp_path):
    block = ready(nn.EmbeddingCollection([5, 7], 3))
    Exported(block, ([csr(1, 5), csr(1, 7)],), tmp_path).check([csr(6, 5), csr(6, 7)])


def test_a_table_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "SMALLEST_TABLE", 0)
    block = ready(nn.EmbeddingBag(9, 4, path=tmp_path / "rows.table"))
    Exported(block, ids(2, 3), tmp_path).check(ids(5, 2))
    Exported(block, csr(2, 9), tmp_path).check(csr(5, 9))


@pytest.mark.parametrize("rows", [[], [3, 7, 10**11]])
def test_a_row_sparse_table_stores_only_its_rows(rows, tmp_path):
    weight = nd.sparse.row_sparse_array((RNG.normal(size=(len(rows), 4)), np.array(rows, "int64")), (10**12, 4))
    file = Exported(lambda x: weight.take(x), ids(2), tmp_path)
    file.check(nd.array([0, 3, 4, 7, 10**11, 10**12 - 1], dtype="int64"))


@pytest.mark.parametrize("count", [0, 1, 100])
def test_a_hashed_table_takes_its_map_along(count, tmp_path):
    block, known = nn.HashEmbedding(3), RNG.integers(-(2**63), 2**63, count)
    block.initialize(init.Normal(1))
    with autograd.train_mode():
        block(nd.array(known, dtype="int64"))
        file = Exported(block, ids(2), tmp_path)
    file.check(nd.array(np.concatenate([known, known + 1, [0, 2**63 - 1, -(2**63)]]), dtype="int64"))
    assert len(block) == count


@pytest.mark.parametrize("name", ["Linear", "FM", "FFM", "DeepFM", "DCN", "DLRM"])
def test_ready_models(name, tmp_path):
    net = ready(getattr(models, name)([9, 10, 11], numbers=3, outputs=2))
    numbers = nd.array(RNG.normal(size=(6, 3)))
    Exported(net, (ids(3, 3), numbers[:3]), tmp_path).check(ids(6, 3), numbers, tolerance=1e-4)
    net = ready(getattr(models, name)([9, 10, 11]))
    file = Exported(net, (csr(1, 30), None), tmp_path)
    for batch in csr(6, 30), nd.sparse.zeros("csr", (2, 30)):
        file.check(batch, tolerance=1e-4)


@pytest.mark.parametrize("name", ["MatrixFactorization", "CosineFactorization"])
def test_factorizations(name, tmp_path):
    Exported(ready(getattr(models, name)([9, 10], 2)), ids(2, 2), tmp_path).check(ids(5, 2))


def test_a_csr_product_never_makes_the_matrix_or_a_function_of_the_table_dense(tmp_path):
    width = 10**12
    weight = nd.sparse.row_sparse_array((np.array([[1, 2], [3, 4]], "float32"), [5, width - 1]), (width, 2))
    x = nd.sparse.csr_matrix((np.array([2, 1, 3], "float32"), [5, 6, width - 1], [0, 2, 2, 3]), (3, width))
    file = Exported(lambda x: nd.dot(x.square(), weight.square()), x, tmp_path)
    assert [port.name for port in file.session.get_inputs()] == ["data_data", "data_indices", "data_indptr"]
    assert file(x)[0].tolist() == [[4, 16], [0, 0], [81, 144]]


def test_csr_entries_may_be_unsorted_and_repeated(tmp_path):
    file = Exported(lambda x: x.square().sum(axis=1), csr(2, 4), tmp_path)
    parts = np.array([1, 2, 3, 4], "float32"), np.array([3, 0, 3, 1]), np.array([0, 3, 4])
    assert file.run(*parts)[0].tolist() == (sparse.csr_array(parts).toarray() ** 2).sum(axis=1).tolist()


@pytest.mark.parametrize(
    "indices, indptr", [([0, -1], [0, 2]), ([0, 4], [0, 2]), ([0, 1], [0, 1]), ([0, 1], [1, 2]), ([0, 1], [0, 2, 1, 2])]
)
def test_a_damaged_csr_input_fails(indices, indptr, tmp_path):
    file = Exported(lambda x: nd.dot(x, nd.ones((4, 2))), csr(2, 4), tmp_path)
    with pytest.raises(RuntimeRefusal, match=r"data: a column is out of range|data_indptr must ascend"):
        file.run(np.ones(2, "float32"), np.array(indices), np.array(indptr))


LOOKUPS = {
    **{mode: lambda x, mode=mode: nd.arange(5).take(x, mode=mode) for mode in ("clip", "wrap", "raise", None)},
    "index": lambda x: nd.arange(5)[x],
    "embedding": lambda x: nd.Embedding(x, nd.eye(5), 5, 5),
    "sparse embedding": lambda x: nd.Embedding(x, nd.eye(5), 5, 5, sparse_grad=True),
    "one_hot": lambda x: nd.one_hot(x, 5),
    "pick": lambda x: nd.pick(nd.arange(5).reshape(1, 5).repeat(len(x), 0), x),
    "field": lambda x: FIELDS(nd.stack(x, x.zeros_like(), axis=1)),
    "length": lambda x: nd.SequenceLast(nd.arange(5).reshape(5, 1).repeat(len(x), 1), x, True),
}
FIELDS = ready(nn.EmbeddingCollection([5, 9], 2))


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_an_id_gives_the_same_result_or_fails_in_both(name, dtype, tmp_path):
    file = Exported(LOOKUPS[name], nd.ones(1, dtype=dtype), tmp_path)
    for number in [-6, -5, -2, -1, 0, 4, 5, 6, 2**31, 2**40] + [-0.5, 2.7, -1.5, np.nan, np.inf] * (dtype == "float32"):
        x = nd.array(np.array([number], dtype), dtype=dtype)
        try:
            file.block(x)
        except (IndexError, ValueError):
            with pytest.raises(RuntimeRefusal, match=r"an id is|too short"):
                file(x)
        else:
            file.check(x)
