import numpy as np
import pytest

import nbtensor as mx
import recurrent_reference as reference
from nbtensor import nd, rnn, sym

X = np.random.default_rng(0).normal(size=(2, 4, 3))


def unrolled(cell):
    return cell.unroll(4, sym.var("data"), merge_outputs=True)[0]


def evaluate(net, weights):
    return net.bind(mx.cpu(), {"data": nd.array(X), **weights}).forward()[0].asnumpy()


@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("mode", list(reference.GATES))
def test_a_fused_checkpoint_runs_in_unfused_cells(mode, sides, tmp_path):
    fused = rnn.FusedRNNCell(5, 2, mode, sides == 2, dropout=0.5)
    vector = np.random.default_rng(1).normal(size=reference.count(mode, 3, 5, 2, sides)) / 2
    weights, zeros = {f"{mode}_parameters": nd.array(vector)}, np.zeros((1 + (mode == "lstm"), 2 * sides, 2, 5))
    expected = reference.rnn(mode, X.swapaxes(0, 1), vector, *zeros, sides=sides)[0].swapaxes(0, 1)
    rnn.do_rnn_checkpoint(fused, tmp_path / "net")(0, unrolled(fused), weights, {})
    saved, repacked, _ = rnn.load_rnn_checkpoint(fused, tmp_path / "net", 1)
    np.testing.assert_allclose(evaluate(saved, repacked), expected, atol=1e-5)
    stack = fused.unfuse()
    _, separate, _ = rnn.load_rnn_checkpoint([stack], tmp_path / "net", 1)
    np.testing.assert_allclose(evaluate(unrolled(stack), separate), expected, atol=1e-5)


@pytest.mark.parametrize("kind,name", [(rnn.FusedRNNCell, "lstm_l0_i2h_f_bias"), (rnn.LSTMCell, "lstm_i2h_f_bias")])
def test_the_forget_bias_is_an_initial_value(kind, name):
    cell = kind(5, forget_bias=2)
    module = mx.mod.Module(unrolled(cell), label_names=None)
    module.bind([("data", X.shape)])
    module.init_params(mx.init.Constant(0.5))
    weights = cell.unpack_weights(module.get_params()[0])
    found = [weights[key].asnumpy() for key in (name, name.replace("_f_", "_c_"), name.replace("bias", "weight"))]
    assert [set(values.ravel()) for values in found] == [{2}, {0}, {0.5}]


def test_names_and_sharing():
    cell = rnn.LSTMCell(5, "a_")
    twin = rnn.ResidualCell(rnn.LSTMCell(5, "b_", cell.params))
    outputs, states = cell.unroll(2, sym.var("data"), cell.begin_state(func=sym.Variable))
    assert [x.name for x in (*outputs, states[1])] == ["a_t0_out", "a_t1_out", "a_t1_state"]
    names = set(twin.unroll(2, outputs, merge_outputs=True)[0].list_arguments())
    assert names == {
        "data",
        "a_begin_state_0",
        "a_begin_state_1",
        "a_i2h_weight",
        "a_i2h_bias",
        "a_h2h_weight",
        "a_h2h_bias",
    }


def test_zoneout_and_residual_cells_in_prediction():
    shapes = {name: shape for _, name, shape in reference.layout("gru", 3, 3)}
    weights = {name: np.random.default_rng(len(name)).normal(size=shape) for name, shape in shapes.items()}
    net = unrolled(rnn.ResidualCell(rnn.ZoneoutCell(rnn.GRUCell(3, ""), 0.5, 0.5)))
    expected = reference.stack("gru", [weights], X.swapaxes(0, 1), np.zeros((1, 2, 3)))[0].swapaxes(0, 1) + X
    np.testing.assert_allclose(evaluate(net, {k: nd.array(v) for k, v in weights.items()}), expected, atol=1e-5)


def test_parameters_that_do_not_fit_are_named():
    with pytest.raises(mx.MXNetError, match="'lstm_parameters' is missing"):
        rnn.FusedRNNCell(2).unpack_weights({})
    with pytest.raises(mx.MXNetError, match="41 parameters fit no input size"):
        rnn.FusedRNNCell(2).unpack_weights({"lstm_parameters": nd.zeros(41)})
