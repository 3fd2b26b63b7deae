import numpy as np
import pytest

import nbtensor as mx
from nbtensor import sym

X, STATE = sym.var("x"), sym.var("state", shape=(0, 4))


def shapes_of(symbol, **given):
    return dict(zip(symbol.list_arguments(), symbol.infer_shape(**given)[0], strict=True))


def test_weights_labels_and_states_follow_from_the_data():
    net = sym.BatchNorm(sym.Convolution(X, kernel=(3, 3), num_filter=4))
    net = sym.SoftmaxOutput(sym.FullyConnected(net, num_hidden=2))
    arguments, outputs, states = net.infer_shape(x=(5, 3, 8, 8))
    assert arguments == [(5, 3, 8, 8), (4, 3, 3, 3), (4,), (4,), (4,), (2, 144), (2,), (5,)]
    assert (outputs, states) == ([(5, 2)], [(4,), (4,)])
    assert net.infer_shape((5, 3, 8, 8))[0] == arguments
    assert net.infer_shape_partial(x=(0, 3, 8, 8))[:2] == ([(0, 3, 8, 8), *arguments[1:-1], (0,)], [(0, 2)])


@pytest.mark.parametrize(
    ("between", "shape"),
    [
        (lambda s: sym.FullyConnected(s, num_hidden=3), (6, 3)),
        (lambda s: s.transpose(), (4, 6)),
        (lambda s: s.reshape((-1, 2)), (12, 2)),
        (lambda s: s.reshape((3, 8)), (3, 8)),
        (lambda s: s.expand_dims(0).tile((2, 1, 1)), (2, 6, 4)),
        (lambda s: s.split(2)[1], (6, 2)),
        (lambda s: sym.concat(s, s, dim=1), (6, 8)),
        (lambda s: sym.concat(s, sym.ones((2, 4)), dim=0), (8, 4)),
        (lambda s: sym.broadcast_mul(s, sym.ones((1, 4))).sum(axis=1), (6,)),
    ],
)
def test_a_batch_size_is_inferred_backwards(between, shape):
    assert shapes_of(between(STATE) + X, x=shape)["state"] == (6, 4)


def test_a_batch_size_is_inferred_sideways():
    assert shapes_of(sym.concat(STATE, X, dim=1), x=(6, 9))["state"] == (6, 4)
    assert shapes_of(sym.dot(X, STATE), x=(2, 6))["state"] == (6, 4)


def test_recurrent_states_get_the_batch_size():
    state = sym.zeros((2, 0, 5))
    net = sym.RNN(X, state=state, state_size=5, num_layers=2, mode="gru", state_outputs=True)
    assert net.infer_shape(x=(7, 3, 4))[1] == [(7, 3, 5), (2, 3, 5)]


@pytest.mark.parametrize(
    ("symbol", "shape"),
    [
        (sym.broadcast_add(STATE, X), (6, 4)),  # 1 would do as well
        (sym.concat(STATE, sym.var("other", shape=(0, 4)), dim=0) + X, (6, 4)),
        (sym.slice(STATE, begin=(0,), end=(None,), step=(2,)) + X, (3, 4)),
    ],
)
def test_a_size_with_several_answers_stays_open(symbol, shape):
    assert symbol.infer_shape_partial(x=shape)[0][0] == (0, 4)
    with pytest.warns(UserWarning, match=r"state \(0, 4\)"):
        assert symbol.infer_shape(x=shape) == (None, None, None)


def test_a_given_shape_overrides_the_declared_one():
    assert sym.var("v", shape=(2,)).infer_shape(v=(3,))[1] == [(3,)]


def test_conflicts_name_the_node_and_the_shapes():
    with pytest.raises(mx.MXNetError, match=r"'sum'.*\(2, 3\).*\(0, 4\)"):
        sym.elemwise_add(X, STATE, name="sum").infer_shape(x=(2, 3))
    with pytest.raises(mx.MXNetError, match=r"'fc'.*weight"):
        sym.FullyConnected(X, num_hidden=2, name="fc").infer_shape(x=(1, 3), fc_weight=(2, 4))
    with pytest.raises(mx.MXNetError, match="no input 'y'"):
        X.infer_shape(y=(1,))


def test_dtypes_spread_both_ways_but_not_through_ids_or_casts():
    table = sym.Embedding(sym.var("ids"), input_dim=3, output_dim=2)
    net = sym.FullyConnected(table.astype("float64"), num_hidden=1) + X
    assert net.infer_type(ids="int32")[:2] == ([np.int32, np.float32, *[np.float64] * 3], [np.float64])
    assert net.infer_type_partial()[0][0] is None
    assert sym.BatchNorm(X).infer_type(x="float16") == (
        [np.float16, np.float32, np.float32], [np.float16], [np.float32] * 2,
    )  # fmt: skip


def test_open_and_conflicting_dtypes():
    with pytest.warns(UserWarning, match="dtypes of x, state"):
        assert (X + STATE).infer_type() == (None, None, None)
    with pytest.raises(mx.MXNetError, match="float32 and float64"):
        (X + STATE).infer_type(x="float32", state="float64")


def test_storage_types_need_no_shapes_for_matrices():
    net = sym.Group([sym.dot(X, sym.var("w", shape=(7, 2)), transpose_a=True), X * 2, X + 1])
    assert net.infer_storage_type(x="csr") == (["csr", "default"], ["row_sparse", "csr", "default"], [])
    assert net.infer_storage_type()[1] == ["default"] * 3


def test_storage_types_ask_for_shapes_where_matrices_do_not_fit():
    net = X.transpose((0, 2, 1))
    assert net.infer_storage_type()[1] == ["default"]
    assert net.infer_storage_type(x="row_sparse", shapes={"x": (2, 3, 4)})[1] == ["row_sparse"]
    with pytest.raises(mx.MXNetError, match="pass shapes"):
        net.infer_storage_type(x="row_sparse")
