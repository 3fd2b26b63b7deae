"""The convolutional cells of Gluon and of `rnn`, against their formulas in NumPy."""

import numpy as np
import pytest
from scipy.special import expit

import nbtensor as mx
from nbtensor import MXNetError, nd, sym
from nbtensor.gluon.contrib import rnn
from network_reference import convolution

KINDS = ["RNN", "LSTM", "GRU"]
NAMES = ["i2h_weight", "i2h_bias", "h2h_weight", "h2h_bias"]


def unrolled(kind, steps, parameters, activation, i2h, h2h):
    """The outputs, with the channels first."""
    outputs, state, cell = [], None, 0
    for x in steps.swapaxes(0, 1):
        given = convolution(x, *parameters[:2], **i2h)
        state = np.zeros_like(given[:, : parameters[2].shape[1]]) if state is None else state
        recalled = convolution(state, *parameters[2:], **h2h)
        if kind == "LSTM":
            admit, keep, candidate, emit = np.split(given + recalled, 4, 1)
            cell = expit(keep) * cell + expit(admit) * activation(candidate)
            state = expit(emit) * activation(cell)
        elif kind == "GRU":
            reset, update, _ = np.split(expit(given + recalled), 3, 1)
            candidate = activation(np.split(given, 3, 1)[2] + reset * np.split(recalled, 3, 1)[2])
            state = (1 - update) * candidate + update * state
        else:
            state = activation(given + recalled)
        outputs.append(state)
    return np.stack(outputs, 1)


def channels_first(x, layout, axis=1):
    return np.moveaxis(x, -1, axis) if layout.endswith("C") and x.ndim > 1 else x


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["NCW", "NHWC", "NCDHW"])
def test_gluon_cells(kind, layout):
    rng, rank = np.random.default_rng(0), len(layout) - 2
    shape = tuple(2 if axis == "C" else 4 for axis in layout[1:])
    cell = getattr(rnn, f"Conv{rank}D{kind}Cell")(
        shape, 3, 2, 3, i2h_pad=1, h2h_dilate=2, conv_layout=layout, activation="softsign", i2h_bias_initializer="ones"
    )
    cell.initialize(mx.init.Normal(0.3))
    cell.hybridize()
    steps = rng.normal(size=(2, 3, *shape))
    outputs, states = cell.unroll(3, nd.array(steps), merge_outputs=True)
    parameters = [channels_first(getattr(cell, name).data().asnumpy(), layout) for name in NAMES]
    windows = {"pad": (1,) * rank}, {"pad": (2,) * rank, "dilate": (2,) * rank}
    expected = unrolled(kind, channels_first(steps, layout, 2), parameters, lambda x: x / (1 + abs(x)), *windows)
    np.testing.assert_allclose(channels_first(outputs.asnumpy(), layout, 2), expected, atol=1e-5)
    assert [state.shape for state in states] == [info["shape"] for info in cell.state_info(2)]
    assert cell.i2h_weight.name.startswith(f"conv_{kind.lower()}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("layout", "shape"), [("NCHW", (2, 5, 6)), ("NHWC", (5, 6, 2))])
def test_symbolic_cells(kind, layout, shape):
    rng, cell = np.random.default_rng(0), getattr(mx.rnn, f"Conv{kind}Cell")
    graph = cell((1, *shape), 3, i2h_stride=(2, 1), conv_layout=layout).unroll(2, sym.var("x"), merge_outputs=True)[0]
    assert graph.list_arguments() == ["x", *[f"Conv{kind}_{name}" for name in NAMES]]
    values = [rng.normal(0, 0.3, size) for size in graph.infer_shape(x=(2, 2, *shape))[0]]
    (outputs,) = graph.bind(mx.cpu(), [nd.array(value) for value in values]).forward()
    steps, parameters = channels_first(values[0], layout, 2), [channels_first(x, layout) for x in values[1:]]
    windows = {"pad": (1, 1), "stride": (2, 1)}, {"pad": (1, 1)}
    expected = unrolled(kind, steps, parameters, lambda x: np.maximum(x, 0.2 * x), *windows)
    np.testing.assert_allclose(channels_first(outputs.asnumpy(), layout, 2), expected, atol=1e-5)


def test_a_cell_takes_valid_lengths():
    cell = rnn.Conv2DLSTMCell((1, 3, 3), 2, 1, 1)
    cell.initialize()
    steps = nd.random.normal(shape=(2, 3, 1, 3, 3))
    outputs, (state, _) = cell.unroll(3, steps, merge_outputs=True, valid_length=nd.array([3, 1]))
    assert state[1].asnumpy().any() and not outputs[1, 1:].asnumpy().any()
    np.testing.assert_array_equal(state[1].asnumpy(), outputs[1, 0].asnumpy())


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"h2h_kernel": 2}, "must be odd"), ({"input_shape": (2, 4)}, "along CHW"), ({"i2h_kernel": 5}, "kernel spans")],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(MXNetError, match=message):
        rnn.Conv2DRNNCell(
            **{"input_shape": (2, 4, 4), "hidden_channels": 3, "i2h_kernel": 1, "h2h_kernel": 1} | changes
        )
