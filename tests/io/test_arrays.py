import copy
import pickle

import numpy as np
import pytest
from scipy import sparse

import nbtensor as mx
from nbtensor import nd
from nbtensor.io import DataBatch, DataDesc, DataIter, NDArrayIter, PrefetchingIter, ResizeIter


def epochs(batches, count):
    result = []
    for _ in range(count):
        result.append([(batch.data[0].asnumpy().tolist(), batch.pad) for batch in batches])
        batches.reset()
    return result


@pytest.mark.parametrize(
    ("rows", "handle", "wanted"),
    [
        (5, "pad", [[([0, 1, 2], 0), ([3, 4, 0], 1)]] * 2),
        (1, "pad", [[([0, 0, 0], 2)]] * 2),
        (0, "pad", [[], []]),
        (5, "discard", [[([0, 1, 2], 0)]] * 2),
        (5, "roll_over", [[([0, 1, 2], 0)], [([3, 4, 0], 0), ([1, 2, 3], 0)], [([4, 0, 1], 0), ([2, 3, 4], 0)]]),
        (1, "roll_over", [[], [], [([0, 0, 0], 0)]]),
    ],
)
def test_last_batch(rows, handle, wanted):
    assert epochs(NDArrayIter(np.arange(rows), batch_size=3, last_batch_handle=handle), len(wanted)) == wanted


def test_hard_reset_forgets_rolled_over_rows():
    batches = NDArrayIter(np.arange(5), batch_size=3, last_batch_handle="roll_over")
    list(batches)
    batches.hard_reset()
    assert epochs(batches, 1) == [[([0, 1, 2], 0)]]


@pytest.mark.parametrize("wrap", [lambda inner: inner, PrefetchingIter])
def test_spare_resets_lose_no_rolled_over_rows(wrap):
    batches = wrap(NDArrayIter(np.arange(5), batch_size=3, last_batch_handle="roll_over"))
    list(batches)
    for _ in range(3):
        batches.reset()
    assert epochs(batches, 1) == [[([3, 4, 0], 0), ([1, 2, 3], 0)]]


def test_prefetching_takes_nothing_before_it_is_asked():
    batches = PrefetchingIter(ResizeIter(NDArrayIter(np.arange(3)), 1, reset_internal=False))
    batches.reset()
    assert epochs(batches, 3) == [[([row], 0)] for row in range(3)]


@pytest.mark.parametrize("dtype", ["int64", "uint32", "float64"])
def test_a_whole_number_that_float32_rounds_is_warned_of(dtype):
    with pytest.warns(UserWarning, match="float32 rounds the integer 33554433 in user") as caught:
        NDArrayIter({"user": np.array([1, 2**25 + 1], dtype)})
    assert [warning.filename for warning in caught] == [__file__]


def test_a_seed_gives_mxnets_orders():
    np.random.seed(0)
    wanted = [[([2, 0, 1], 0), ([3, 4, 2], 1)], [([1, 0, 2], 0), ([4, 3, 1], 1)]]
    assert epochs(NDArrayIter(np.arange(5), batch_size=3, shuffle=True), 2) == wanted


@pytest.mark.parametrize("stype", ["default", "csr", "row_sparse", "scipy"])
def test_shuffled_batches_keep_their_storage_and_labels(stype):
    table = sparse.random(23, 7, 0.3, "csr", "f4", 0)
    data = table if stype == "scipy" else nd.array(table.toarray()).tostype(stype)
    seen = []
    for batch in NDArrayIter(data, np.arange(23), 5, shuffle=True):
        rows = batch.label[0].asnumpy().astype(int)
        assert batch.data[0].stype == stype.replace("scipy", "csr")
        np.testing.assert_array_equal(batch.data[0].asnumpy(), table[rows].toarray())
        seen += rows[: 5 - batch.pad].tolist()
    assert sorted(seen) == list(range(23)) != seen


def test_names_dtypes_and_layout():
    values = np.arange(12).reshape(2, 6)
    batches = NDArrayIter({"z": values, "a": nd.array(values, dtype="int64")}, [values, values], 4, layout="TN")
    assert batches.provide_data == [("a", (2, 4)), ("z", (2, 4))]
    assert [description.dtype for description in batches.provide_data] == [np.int64, np.float32]
    assert [name for name, _ in batches.provide_label] == ["_0_softmax_label", "_1_softmax_label"]
    np.testing.assert_array_equal(list(batches)[1].data[0].asnumpy(), values[:, [4, 5, 0, 1]])


def test_writing_to_a_batch_leaves_the_data():
    batches = NDArrayIter(nd.ones(4), batch_size=4)
    next(batches).data[0][:] = 0
    batches.reset()
    assert epochs(batches, 1) == [[([1] * 4, 0)]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"label": np.ones(3)}, r"softmax_label has shape \(3,\)"),
        ({"batch_size": 0}, "batch_size"),
        ({"last_batch_handle": "keep"}, "last_batch_handle"),
        ({"layout": "TC"}, "layout"),
        ({"data": []}, "at least one"),
        ({"data": [1, 2]}, "list of numbers"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        NDArrayIter(**{"data": np.ones(4), **arguments})


def test_descriptions_survive_copies():
    description = DataDesc("x", (2, 3), "int32", "TN")
    for other in (copy.deepcopy(description), pickle.loads(pickle.dumps(description))):
        assert (*other, other.dtype, DataDesc.get_batch_axis(other.layout)) == ("x", (2, 3), "int32", 1)
    assert DataDesc.get_list([("x", (1,))], [("x", "f2")])[0].dtype == "f2"


def test_resize():
    inner = NDArrayIter(np.arange(4), batch_size=2)
    first, second = ([0, 1], 0), ([2, 3], 0)
    assert epochs(ResizeIter(inner, 3), 2) == [[first, second, first]] * 2
    assert epochs(ResizeIter(inner, 1, reset_internal=False), 3) == [[first], [second], [first]]
    with pytest.raises(mx.MXNetError, match="no batches"):
        next(ResizeIter(NDArrayIter(np.ones(0)), 1))


def test_prefetching_joins_and_renames():
    sources = [NDArrayIter(sign * np.arange(3), batch_size=2) for sign in (1, -1)]
    batches = PrefetchingIter(sources, rename_data=[{"data": "up"}, {"data": "down"}])
    assert batches.provide_data == [("up", (2,)), ("down", (2,))]
    assert next(batches).data[1].asnumpy().tolist() == [0, -1]
    batches.reset()
    assert epochs(batches, 2) == [[([0, 1], 0), ([2, 0], 1)]] * 2


def test_prefetching_refuses_unequal_iterators():
    with pytest.raises(mx.MXNetError, match="same number"):
        list(PrefetchingIter([NDArrayIter(np.ones(size)) for size in (2, 3)]))


class FailsSecond(DataIter):
    provide_data, provide_label, calls = [("data", (1,))], None, 0

    def next(self):
        self.calls += 1
        return DataBatch([nd.ones(1) * (1 / (2 - self.calls))], bucket_key=7)


def test_prefetching_raises_errors_with_their_batch():
    batches = PrefetchingIter(FailsSecond())
    assert next(batches).bucket_key == 7
    with pytest.raises(ZeroDivisionError):
        next(batches)
