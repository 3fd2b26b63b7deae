import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtensor as mx
import recurrent_reference as reference
from nbtensor import autograd, nd, sym


def operands(rng, mode, steps, batch, units, layers, sides):
    states = [rng.normal(size=(layers * sides, batch, units)) for _ in range(1 + (mode == "lstm"))]
    vector = rng.normal(size=reference.count(mode, 3, units, layers, sides)) / np.sqrt(units + 3)
    return [rng.normal(size=(steps, batch, 3)), vector, *states]


def run(values, heads, dtype="float64", lengths=None, **options):
    """The outputs and then the gradients."""
    arrays = [nd.array(value, dtype=dtype) for value in values]
    for array in arrays:
        array.attach_grad()
    more = {} if lengths is None else {"sequence_length": nd.array(lengths), "use_sequence_length": True}
    with autograd.record():
        outputs = nd.RNN(*arrays, state_size=values[2].shape[2], state_outputs=True, **options, **more)
    autograd.backward(outputs, [nd.array(head, dtype=dtype) for head in heads])
    return [out.asnumpy() for out in outputs], [array.grad.asnumpy() for array in arrays]


@settings(max_examples=30)
@given(
    mode=st.sampled_from(list(reference.GATES)),
    steps=st.integers(1, 3),
    batch=st.sampled_from([1, 5, 7, 38]),
    units=st.sampled_from([1, 15, 17, 40, 64, 70, 131]),
    layers=st.integers(1, 2),
    sides=st.integers(1, 2),
    ragged=st.booleans(),
)
def test_kernels_at_sizes_that_cross_their_tiles(mode, steps, batch, units, layers, sides, ragged):
    rng = np.random.default_rng(0)
    values, lengths = operands(rng, mode, steps, batch, units, layers, sides), None
    if ragged:
        lengths = rng.integers(0, steps + 1, batch)
        values[0][np.arange(steps)[:, None] >= lengths] = np.nan
    expected = reference.rnn(mode, *values, sides=sides, lengths=lengths)
    heads = [rng.normal(size=out.shape) for out in expected]
    outputs, grads = run(values, heads, lengths=lengths, mode=mode, num_layers=layers, bidirectional=sides == 2)
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-10)
    directions, ends = [rng.normal(size=value.shape) for value in values], []
    for distance in (1e-8, -1e-8):
        moved = [value + distance * direction for value, direction in zip(values, directions, strict=True)]
        ends.append(sum(map(np.vdot, reference.rnn(mode, *moved, sides=sides, lengths=lengths), heads)))
    assert sum(map(np.vdot, grads, directions)) == pytest.approx((ends[0] - ends[1]) / 2e-8, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_results_do_not_depend_on_the_number_of_threads(mode):
    values = operands(np.random.default_rng(1), mode, 4, 40, 150, 1, 1)
    heads, results, before = [np.ones((4, 40, 150)), *values[2:]], [], mx.get_num_threads()
    try:
        for threads in (1, 2):
            mx.set_num_threads(threads)
            outputs, grads = run(values, heads, "float32", mode=mode, num_layers=1)
            results.append([array.tobytes() for array in outputs + grads])
    finally:
        mx.set_num_threads(before)
    assert results[0] == results[1]


@pytest.mark.parametrize("mode", list(reference.GATES))
def test_a_recorded_gradient_equals_the_fused_one(mode):
    arrays = [nd.array(value, dtype="float64") for value in operands(np.random.default_rng(2), mode, 3, 2, 4, 2, 2)]
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        outputs = nd.RNN(
            *arrays,
            sequence_length=nd.array([2, 3]),
            use_sequence_length=True,
            state_size=4,
            num_layers=2,
            bidirectional=True,
            mode=mode,
            state_outputs=True,
        )
        loss = nd.add_n(*[out.square().sum() for out in outputs])
        recorded = autograd.grad(loss, arrays, create_graph=True)
    loss.backward()
    for got, array in zip(recorded, arrays, strict=True):
        np.testing.assert_allclose(got.asnumpy(), array.grad.asnumpy(), atol=1e-12)


def test_dropout_acts_between_layers_and_only_in_training():
    x, vector, state = operands(np.random.default_rng(3), "gru", 3, 2, 4, 2, 1)
    arrays = [nd.array(value) for value in (x, vector, state)]
    options = {"state_size": 4, "num_layers": 2, "mode": "gru", "p": 1, "state_outputs": True}
    expected = reference.rnn("gru", x, vector, state)
    np.testing.assert_allclose(nd.RNN(*arrays, **options)[0].asnumpy(), expected[0], atol=1e-5)
    with autograd.train_mode():
        out, final = nd.RNN(*arrays, **options)
        blind, _ = nd.RNN(arrays[0] * 0, *arrays[1:], **options)
    np.testing.assert_allclose(final.asnumpy()[0], expected[1][0], atol=1e-5)
    assert out.asnumpy().all()
    np.testing.assert_array_equal(out.asnumpy(), blind.asnumpy())


def test_a_cell_of_nan_can_be_clipped():
    x, vector, state, cell = operands(np.random.default_rng(4), "lstm", 1, 1, 2, 1, 1)
    options = {"lstm_state_clip_min": -2, "lstm_state_clip_max": 2, "lstm_state_clip_nan": True, "state_outputs": True}
    outputs = nd.RNN(
        *map(nd.array, (x, vector, state, cell * np.nan)), state_size=2, num_layers=1, mode="lstm", **options
    )
    assert outputs[2].asnumpy().tolist() == [[[-2, -2]]]


def test_shapes_are_inferred_backwards():
    parts = [sym.var("i2h"), sym.var("rest", shape=(4 * 5 * (5 + 2),))]
    net = sym.RNN(
        sym.var("x"),
        sym._internal._rnn_param_concat(*parts, dim=0),
        sym.zeros((1, 0, 5)),
        state_size=5,
        num_layers=1,
        mode="lstm",
        name="r",
    )
    arguments, outputs, _ = net.infer_shape(x=(7, 2, 3))
    assert dict(zip(net.list_arguments(), arguments, strict=True)) == {
        "x": (7, 2, 3),
        "i2h": (60,),
        "rest": (140,),
        "r_state_cell": (1, 2, 5),
    }
    assert outputs == [(7, 2, 5)]


@pytest.mark.parametrize(
    "changes,cause",
    [
        ({"parameters": nd.zeros(5)}, r"'parameters' must have shape \(14,\)"),
        ({"state": nd.zeros((1, 3, 2))}, r"'state' must have shape \(1, 2, 2\)"),
        ({"state": nd.zeros((1, 2, 2), dtype="float64")}, "one dtype"),
        ({"data": nd.zeros((2, 3))}, "steps, batch, size"),
        ({"mode": "elman"}, "mode must be one of"),
        ({"mode": "lstm"}, "'state_cell' is missing"),
        ({"state_cell": nd.zeros((1, 2, 2))}, "only lstm"),
        ({"projection_size": 1}, "needs the mode lstm"),
        ({"lstm_state_clip_min": 0}, "clipping needs"),
        ({"p": 2}, "p must be from 0 to 1"),
        ({"sequence_length": nd.array([5, 1]), "use_sequence_length": True}, "must be from 0 to 4"),
    ],
)
def test_bad_input_is_named(changes, cause):
    arguments = {"data": nd.zeros((4, 2, 3)), "parameters": nd.zeros(14), "state": nd.zeros((1, 2, 2))}
    with pytest.raises(mx.MXNetError, match=cause):
        nd.RNN(**arguments | {"state_size": 2, "num_layers": 1, "mode": "rnn_tanh"} | changes)
