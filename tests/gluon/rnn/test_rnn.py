import numpy as np
import pytest

import nbtensor as mx
import recurrent_reference as reference
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import rnn
from nbtensor.gluon.contrib.rnn import LSTMPCell, VariationalDropoutCell

X = np.random.default_rng(0).normal(size=(4, 2, 3))
LENGTHS = [2, 4]


def ready(block):
    mx.random.seed(0)
    block.collect_params().setattr("init", None)
    block.initialize(mx.init.Normal(0.5))
    for parameter in block.collect_params(".*bias").values():
        parameter.set_data(nd.random.normal(shape=parameter.shape))
    return block


def weights_of(block, prefix=""):
    return {key.removeprefix(prefix): p.data().asnumpy() for key, p in block.params.items() if key.startswith(prefix)}


def close(got, want):
    for array, expected in zip(got, want, strict=True):
        np.testing.assert_allclose(array.asnumpy(), expected, atol=1e-5, strict=False)
        assert array.shape == expected.shape


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize(
    "mode,make",
    [
        ("rnn_relu", lambda **options: rnn.RNN(5, 2, **options)),
        ("gru", lambda **options: rnn.GRU(5, 2, **options)),
        ("lstm", lambda **options: rnn.LSTM(5, 2, **options)),
        ("lstm", lambda **options: rnn.LSTM(5, 2, projection_size=2, **options)),
    ],
)
def test_layers(mode, make, hybrid):
    layer = ready(make(layout="NTC", bidirectional=True))
    layer.hybridize(hybrid)
    x, states = nd.array(X.swapaxes(0, 1)), layer.begin_state(2, nd.random.normal)
    out, final = layer(x, states)
    weights = [weights_of(layer, sweep) for sweep in ("l0_", "r0_", "l1_", "r1_")]
    values = [state.asnumpy() for state in states]
    close([out.swapaxes(0, 1), *final], reference.stack(mode, weights, X, *values, sides=2))
    close([layer(x).swapaxes(0, 1)], reference.stack(mode, weights, X, *[value * 0 for value in values], sides=2)[:1])


def test_a_layer_with_lengths():
    layer = ready(rnn.GRU(5, use_sequence_length=True))
    out = layer(nd.array(X), sequence_length=nd.array(LENGTHS))
    close([out], reference.stack("gru", [weights_of(layer, "l0_")], X, np.zeros((1, 2, 5)), lengths=LENGTHS)[:1])


def test_second_derivatives_through_a_hybridized_layer():
    layer, found = ready(rnn.LSTM(3, input_size=3)), []
    for hybrid in (False, True):
        layer.hybridize(hybrid)
        x = nd.array(X)
        x.attach_grad()
        with autograd.record():
            penalty = autograd.grad(layer(x), [x], create_graph=True)[0].square().sum()
        penalty.backward()
        found.append([p.grad().copy() for p in layer.collect_params().values()])
    assert all(grad.asnumpy().any() for grad in found[0])
    close(found[1], [grad.asnumpy() for grad in found[0]])


def test_layers_are_saved_under_the_names_of_unfused_cells(tmp_path):
    layer, path = ready(rnn.LSTM(2, bidirectional=True, input_size=3)), tmp_path / "lstm.params"
    layer.save_parameters(path)
    cells = gluon.Block()
    cells._unfused = rnn.SequentialRNNCell()
    cells._unfused.add(rnn.BidirectionalCell(rnn.LSTMCell(2), rnn.LSTMCell(2)))
    cells.load_parameters(path)
    close([cells._unfused.unroll(4, nd.array(X), layout="TNC", merge_outputs=True)[0]], [layer(nd.array(X)).asnumpy()])


class Unrolling(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.layer, self.cell = rnn.LSTM(3), rnn.GRUCell(2)

    def hybrid_forward(self, F, x):
        return self.cell.unroll(4, self.layer(x), layout="TNC", merge_outputs=True)[0]


def test_an_export_takes_another_batch_size(tmp_path):
    net = ready(Unrolling())
    expected = net(nd.array(X)).asnumpy()
    graph, parameters = net.export(tmp_path / "net")
    close([gluon.SymbolBlock.imports(graph, "data", parameters)(nd.array(X[:, :1]))], [expected[:, :1]])


@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize(
    "mode,make",
    [
        ("rnn_tanh", lambda: rnn.RNNCell(5)),
        ("gru", lambda: rnn.GRUCell(5)),
        ("lstm", lambda: rnn.LSTMCell(5)),
        ("lstm", lambda: LSTMPCell(5, 2)),
    ],
)
def test_cells_both_ways(mode, make, lengths):
    cell = ready(rnn.BidirectionalCell(make(), make()))
    cell.hybridize()
    valid = lengths and nd.array(lengths)
    steps, final = cell.unroll(4, nd.array(X.swapaxes(0, 1)), merge_outputs=False, valid_length=valid)
    zeros = [np.zeros((2, *info["shape"])) for info in cell.l_cell.state_info(2)]
    weights = [weights_of(cell.l_cell), weights_of(cell.r_cell)]
    out, *states = reference.stack(mode, weights, X, *zeros, sides=2, lengths=lengths)
    close([*steps, *final], [*out, *[state[side] for side in (0, 1) for state in states]])


@pytest.mark.parametrize("kind", [rnn.SequentialRNNCell, rnn.HybridSequentialRNNCell])
def test_a_stack_gives_the_same_by_steps_and_unrolled(kind):
    stack = kind()
    for cell in (rnn.ResidualCell(rnn.GRUCell(3)), rnn.DropoutCell(0.5), rnn.ZoneoutCell(rnn.LSTMCell(2), 0.5, 0.5)):
        stack.add(cell)
    ready(stack).hybridize()
    outputs, states = [], stack.begin_state(batch_size=2)
    for x in nd.array(X):
        output, states = stack(x, states)
        outputs.append(output)
    first = reference.stack("gru", [weights_of(stack[0].base_cell)], X, np.zeros((1, 2, 3)))[0] + X
    expected = reference.stack("lstm", [weights_of(stack[2].base_cell)], first, *np.zeros((2, 1, 2, 2)))
    close(outputs, expected[0])
    unrolled, final = stack.unroll(4, list(nd.array(X)), layout="TNC", merge_outputs=True)
    close([unrolled, *final], [expected[0], states[0].asnumpy(), expected[1][0], expected[2][0]])


@pytest.mark.parametrize("hybrid", [False, True])
def test_zoneout_keeps_previous_outputs_in_training(hybrid):
    cell = ready(rnn.ZoneoutCell(rnn.RNNCell(200), zoneout_outputs=0.3))
    cell.hybridize(hybrid)
    plain = cell.unroll(4, nd.array(X), layout="TNC", merge_outputs=True)[0].asnumpy()
    with autograd.train_mode():
        out = cell.unroll(4, nd.array(X), layout="TNC", merge_outputs=True)[0].asnumpy()
    is_kept = out != plain
    np.testing.assert_array_equal(out[is_kept], np.concatenate([out[:1] * 0, out[:-1]])[is_kept])
    assert is_kept.mean() == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize("drop_states", [0, 0.5])
def test_variational_dropout_keeps_its_choices_for_one_sequence(drop_states):
    cell = ready(VariationalDropoutCell(rnn.RNNCell(200), 0.2, drop_states, 0.5))
    with autograd.train_mode():
        first, second = (cell.unroll(4, nd.array(X), None, "TNC", True)[0].asnumpy() == 0 for _ in range(2))
    assert (first == first[0]).all()
    assert first.mean() == pytest.approx(0.5, abs=0.1)
    assert (first != second).any()


@pytest.mark.parametrize(
    "call,cause",
    [
        (lambda x: rnn.LSTM(0), "state size must be positive"),
        (lambda x: rnn.GRU(2, layout="NCT"), "layout"),
        (lambda x: ready(rnn.GRU(2, input_size=5))(x), "with 5 features"),
        (lambda x: ready(rnn.LSTM(2))(x, [nd.zeros((1, 2, 2))]), "list of 2 states"),
        (lambda x: ready(rnn.GRU(2))(x, None, nd.ones(2)), "use_sequence_length"),
        (lambda x: ready(rnn.GRUCell(2)).unroll(4, x), "is 4 for 2 steps"),
        (lambda x: rnn.BidirectionalCell(rnn.GRUCell(2), rnn.GRUCell(2))(x[0], []), "use unroll"),
        (lambda x: rnn.SequentialRNNCell().add(rnn.GRU(2)), "recurrent cell"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call(nd.array(X))


def test_a_stack_prints_as_in_mxnet():
    stack = mx.gluon.rnn.SequentialRNNCell()
    stack.add(mx.gluon.rnn.GRUCell(2))
    assert repr(stack) == "SequentialRNNCell(\n(0): GRUCell(None -> 6)\n)"
