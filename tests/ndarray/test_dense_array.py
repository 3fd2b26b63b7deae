import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import nbtensor as mx
from nbtensor import nd

DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "uint64", "bool"]
SHAPES = hnp.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=4)


def equal(array, want):
    np.testing.assert_array_equal(array.asnumpy(), np.atleast_1d(want), strict=False)
    assert array.shape == np.atleast_1d(want).shape


@st.composite
def indexed(draw):
    shape = draw(SHAPES)
    keys = hnp.basic_indices(shape, allow_newaxis=True)
    if all(shape):
        keys |= hnp.integer_array_indices(shape) | hnp.arrays(bool, shape[:1]) | hnp.arrays(bool, shape)
    return np.arange(np.prod(shape), dtype="f").reshape(shape), draw(keys)


@given(indexed())
def test_indexing_follows_numpy(case):
    values, key = case
    array = nd.array(values)
    equal(array[key], values[key])
    new = -1 - np.arange(values[key].size).reshape(values[key].shape)
    array[key] = values[key] = new
    equal(array, values)


def test_arrays_as_indices():
    values = np.arange(12.0).reshape(3, 4)
    x, rows = nd.array(values), nd.array([2, -3])
    equal(x[rows], values[[2, 0]])
    equal(x[rows, rows], values[[2, -3], [2, -3]])
    equal(x[:, rows], values[:, [2, -3]])
    equal(x[(x > 8).astype("bool")], [9, 10, 11])


@pytest.mark.parametrize("key", [3, -4, (0, 4), (0, 0, 0), [0, 3], [np.nan], np.ones(2, bool)], ids=str)
def test_a_bad_index_is_refused_and_writes_nothing(key):
    x = nd.ones((3, 4))
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 0
    equal(x, np.ones((3, 4)))


def test_views_and_copies():
    x = nd.zeros((3, 2))
    x[1][:] = 1
    x[2:][:] = 2
    x.reshape(-1)[0] = 3
    x.detach()[0, 1] = 4
    for separate in (x.copy(), nd.reshape(x, (6,)), x.flatten(), x.expand_dims(0), x.T, x[:, 1], x.slice((0,), (2,))):
        separate[:] = 9
    x.asnumpy()[:] = 9
    equal(x, [[3, 4], [1, 1], [2, 2]])


def test_overlapping_assignment():
    x = nd.arange(5)
    x[1:] = x[:-1]
    equal(x, [0, 0, 1, 2, 3])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_stored_indexed_compared_and_pickled(dtype):
    values = np.array([[0, 1], [1, 0]], dtype)
    x = nd.array(values, ctx=mx.cpu(1), dtype=dtype)
    for twin in (
        pickle.loads(pickle.dumps(x)),
        copy.deepcopy(x),
        x[[0, 1]],
        x == 1,
        x.tostype("csr").tostype("default"),
    ):
        assert (twin.dtype, twin.context) == (np.dtype(dtype).type, mx.cpu(1))
        equal(twin, values)
    assert x.sum().asscalar() == 2


def test_rounding_at_halves():
    x = nd.array([-1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997])
    equal(x.round(), [-2, -1, 1, 2, 3, 0])
    equal(x.rint(), [-2, -1, 0, 1, 2, 0])


def test_numbers_are_never_silently_changed():
    with pytest.warns(UserWarning, match="float32.*16777217") as caught:
        nd.array([1, 2**24 + 1])
    assert caught[0].filename == __file__
    for action in (lambda: nd.array([300], dtype="uint8"), lambda: nd.ones(1, dtype="int8") + 300):
        with pytest.raises(mx.MXNetError, match="300"):
            action()
    scores = nd.zeros((1, 3000), dtype="float16")
    scores[0, 2501] = 1
    assert scores.argmax(axis=1).asscalar() == scores.topk().asscalar() == 2501
    assert nd.ones(70_000, dtype="float16").mean().asscalar() == 1


@pytest.mark.parametrize(
    "action,cause",
    [
        (lambda: nd.ones(2) + nd.ones(2, dtype="float64"), "float32 and float64"),
        (lambda: nd.ones(2) + nd.ones(3), r"\(2,\) and \(3,\)"),
        (lambda: nd.ones(2) + np.ones(2), "ndarray"),
        (lambda: nd.exp([1.0]), "'data' must be an NDArray"),
        (lambda: nd.exp(nd.ones(2), output=None), "output"),
        (lambda: nd.exp(nd.ones(2), out=nd.ones(3)), "out has shape"),
        (lambda: nd.ones(6).reshape(2, 2), r"\(6,\)"),
        (lambda: nd.ones(6).sum(axis=1), "axis 1"),
        (lambda: nd.zeros(-1), "-1"),
        (lambda: nd.array([[1], [2, 3]]), "rectangular"),
        (lambda: nd.array(["a"]), "real numbers"),
        (lambda: nd.array([None]), "real numbers"),
        (lambda: nd.zeros(1, dtype="complex64"), "complex64"),
        (lambda: bool(nd.ones(2)), "ambiguous"),
        (lambda: nd.take(nd.ones(2), nd.array([0, np.nan])), "position 1 is NaN"),
        (lambda: nd.pick(nd.ones((1, 2)), nd.array([np.nan])), "NaN"),
        (lambda: nd.take(nd.ones(0), nd.array([0])), "out of range"),
    ],
)
def test_bad_input_names_its_cause(action, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        action()


def test_an_impossible_size_is_a_memory_error():
    with pytest.raises((MemoryError, ValueError)):
        nd.zeros((2**40, 2**40))


def test_numpy_sees_a_read_only_view_and_its_scalars_are_numbers():
    x = nd.ones(2)
    seen = np.asarray(x)
    x[:] = 3
    assert seen.tolist() == [3, 3] and not seen.flags.writeable
    assert np.array(x).flags.writeable
    equal(np.float64(2) * x + np.int8(1), [7, 7])


def test_contexts_nest():
    with mx.cpu(1):
        with mx.Context("cpu", 2):
            assert nd.zeros(1).context == mx.cpu(2)
        x = nd.ones(1)
    assert (x.context, mx.current_context()) == (mx.cpu(1), mx.cpu())
    assert x.as_in_context(mx.cpu(1)) is x
    assert x.as_in_context(mx.cpu()).context == mx.cpu()


@pytest.mark.parametrize("stype", ["default", "csr"])
@pytest.mark.parametrize("name", ["round", "rint", "floor", "ceil", "trunc", "fix"])
def test_rounding_keeps_every_bit_of_an_integer(name, stype):
    values = [[2**53 + 1, 0, -(2**63) + 1]]
    assert getattr(nd, name)(nd.array(values, dtype="int64").tostype(stype)).asnumpy().tolist() == values


def test_an_error_names_its_operator_once():
    with pytest.raises(mx.MXNetError, match=r"^one_hot: the index"):
        nd.one_hot(nd.array([np.nan]), 2)


@pytest.mark.parametrize(
    "key", [np.s_[0, 1], np.s_[1, 2, 3], np.s_[1, 1:3], np.s_[-1, 1, 1:3], np.s_[:1, 1:], np.s_[0, :1:2]], ids=str
)
def test_every_contiguous_slice_is_a_view(key):
    want = np.arange(24, dtype="float32").reshape(2, 3, 4)
    x = nd.array(want)
    part = x[key]
    part += 100
    want[key] += 100
    np.testing.assert_array_equal(x.asnumpy(), want)


@pytest.mark.parametrize(
    ("target", "source"),
    [(np.s_[1, 1:], np.s_[1, :-1]), (np.s_[1, :-1], np.s_[1, 1:]), (np.s_[:, 5], np.s_[0, 4:6]), (np.s_[0, ::-1], 0)],
    ids=str,
)
def test_assigning_an_overlapping_view(target, source):
    want = np.arange(200, dtype="float32").reshape(2, 100)
    x = nd.array(want)
    x[target] = x[source]
    want[target] = want[source].copy()
    np.testing.assert_array_equal(x.asnumpy(), want)


def test_methods_take_the_keywords_of_mxnet():
    x = nd.zeros((2, 1))
    x.squeeze(inplace=True)[0] = 5
    x.squeeze(axis=1)[1] = 7
    assert x.broadcast_like(other=nd.ones((2, 2))).asnumpy().tolist() == [[5, 5], [0, 0]]


def test_a_copy_made_by_array_passes_gradients():
    x = nd.array([3])
    x.attach_grad()
    with mx.autograd.record():
        y = nd.array(x) * x
    y.backward()
    assert x.grad.asscalar() == 6
