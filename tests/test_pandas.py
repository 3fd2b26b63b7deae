"""pandas objects work wherever arrays do, by position and whatever their index says."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import gluon, nd

pd = pytest.importorskip("pandas")

INTEGERS = ["int64", "uint8", "Int64", "UInt8", "category"]
NUMBERS = [*INTEGERS, "float32", "float64", "Float32", "Float64", "object", pd.SparseDtype("float64", 0)]
TABLE = np.arange(12.0).reshape(4, 3)


def column(values, dtype):
    return pd.Series(values, index=range(len(values), 0, -1)).astype(dtype)


def frame():
    """A column of each kind, which NumPy alone would turn into objects."""
    parts = {"a": column([1, 2, 3, 4], "Int64"), "b": column([0.5, 0, 1, 2], "Float32")}
    return pd.DataFrame(parts | {"c": column([1, 0, 0, 1], "boolean"), "d": column([5, 6, 7, 8], "float64")})


FRAME = np.array([[1, 0.5, 1, 5], [2, 0, 0, 6], [3, 1, 0, 7], [4, 2, 1, 8]])


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_a_column_is_a_source_of_values(dtype):
    values = column([2, 0, 1], dtype)
    for source in (values, values.array):
        assert nd.array(source).dtype is np.float32
        assert_array_equal(nd.array(source).asnumpy(), [2, 0, 1])
    x = nd.zeros((2, 3))
    x[1] = values
    assert_array_equal(x.asnumpy(), [[0, 0, 0], [2, 0, 1]])


def test_a_frame_is_a_matrix():
    assert_array_equal(nd.array(frame()).asnumpy(), FRAME)
    assert_array_equal(nd.sparse.csr_matrix(frame()).asnumpy(), FRAME)
    assert_array_equal(nd.sparse.row_sparse_array(frame()).asnumpy(), FRAME)
    assert_array_equal(pd.DataFrame(nd.array(FRAME).asnumpy()), FRAME)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_columns_make_sparse_arrays(dtype):
    values, rows, columns = column([3, 4], dtype), column([1, 0], "Int64"), column([0, 2], "int32")
    assert_array_equal(nd.sparse.csr_matrix((values, (rows, columns))).asnumpy(), [[0, 0, 4], [3, 0, 0]])
    assert_array_equal(nd.sparse.row_sparse_array((values, columns), shape=(3,)).asnumpy(), [3, 0, 4])
    assert_array_equal(nd.sparse.row_sparse_array(values).asnumpy(), [3, 4])


def test_large_ids_stay_exact():
    big = 2**60 + 1
    ids = pd.DataFrame({"a": column([big], "Int64"), "b": column([1], "int32")})
    assert nd.array(ids["a"], dtype="int64").asnumpy().tolist() == [big]
    assert nd.array(ids, dtype="int64").asnumpy().tolist() == [[big, 1]]
    with pytest.warns(UserWarning, match="rounds the integer"):
        nd.array(ids)


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "boolean"])
def test_a_missing_value_is_nan(dtype):
    values = pd.Series([1, None], dtype=dtype)
    assert_array_equal(nd.array(values).asnumpy(), [1, np.nan])
    assert_array_equal(nd.array(pd.DataFrame({"a": values, "b": [2, 3]})).asnumpy(), [[1, 2], [np.nan, 3]])
    with pytest.raises(mx.MXNetError, match="nan"):
        nd.array(values, dtype="int64")
    with pytest.raises(mx.MXNetError, match="NaN"):
        nd.array(TABLE[:2])[values]


@pytest.mark.parametrize("values", [["1", "2"], pd.to_datetime(["2020", "2021"]), pd.Categorical(["a", "b"])])
def test_a_column_of_something_else_is_refused_by_name(values):
    with pytest.raises(mx.MXNetError, match="'when'"):
        nd.array(pd.DataFrame({"x": [1, 2], "when": values}))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("stype", ["default", "csr", "row_sparse"])
def test_a_column_chooses_rows(dtype, stype):
    assert_array_equal(nd.array(TABLE).tostype(stype)[column([3, 0], dtype)].asnumpy(), TABLE[[3, 0]])


@pytest.mark.parametrize("dtype", ["bool", "boolean"])
def test_a_column_masks_rows(dtype):
    x, mask = nd.array(TABLE), column([False, True, False, True], dtype)
    assert_array_equal(x[mask].asnumpy(), TABLE[1::2])
    x[mask] = -1
    assert_array_equal(x[:, 0].asnumpy(), [0, -1, 6, -1])


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_batches(dtype):
    labels = column([3, 2, 1, 0], dtype)
    from_iterator = [(*batch.data, *batch.label) for batch in mx.io.NDArrayIter(frame(), labels, batch_size=2)]
    from_loader = list(gluon.data.DataLoader(gluon.data.ArrayDataset(frame(), labels), batch_size=2))
    for batches in (from_iterator, from_loader):
        assert_array_equal([data.asnumpy() for data, _ in batches], FRAME.reshape(2, 2, 4))
        assert_array_equal([label.asnumpy() for _, label in batches], [[3, 2], [1, 0]])


def test_a_dataset_keeps_text_and_reads_missing_numbers_as_nan():
    numbers = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [2.0, 3.0]})
    text, row = gluon.data.ArrayDataset(column(["x", "y"], "string"), numbers)[1]
    assert text == "y"
    assert_array_equal(row.astype(float), [np.nan, 3])


def test_a_simple_dataset_goes_by_position():
    assert list(gluon.data.SimpleDataset(column([5, 6, 7], "Int64"))) == [5, 6, 7]


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_metrics(dtype):
    labels = column([3, 3, 0, 3], dtype)
    for name, predictions, expected in [("acc", frame(), 0.75), ("mae", column([3, 1, 0, 2], dtype), 0.75)]:
        for arguments in [(labels, predictions), ([labels], [predictions])]:
            metric = mx.metric.create(name)
            metric.update(*arguments)
            assert_allclose(metric.get()[1], expected)


def test_a_column_is_a_list_of_attributes():
    sizes = column([6, 2], "Int64")
    assert nd.array(TABLE).reshape(sizes).shape == nd.zeros(sizes).shape == (6, 2)
    assert mx.sym.Reshape(mx.sym.var("x"), shape=sizes).infer_shape(x=(12,))[1] == [(6, 2)]
    schedule = mx.lr_scheduler.MultiFactorScheduler(column([2, 4], "Int64"), factor=0.5, base_lr=1)
    assert [schedule(update) for update in (1, 3, 5)] == [1, 0.5, 0.25]


def test_a_parameter_takes_a_frame():
    assert_array_equal(gluon.Constant("table", frame()).value.asnumpy(), FRAME)
    layer = gluon.nn.Embedding(4, 4)
    layer.initialize(mx.init.Constant(frame()))
    assert_array_equal(layer.weight.data().asnumpy(), FRAME)
