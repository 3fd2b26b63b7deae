"""Whole blocks, and the sizes that their files leave free."""

import math
import pickle

import numpy as np
import pytest

from nbtensor import MXNetError, autograd, gluon, init, nd, sym
from nbtensor.gluon import nn, rnn
from onnx_files import Calling, Exported

RNG = np.random.default_rng(0)


def floats(*shape):
    return nd.array(RNG.normal(size=shape))


def chain(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def ready(block):
    block.initialize(init.Normal(0.3))
    return block


def test_a_convolutional_network_takes_any_batch_and_image_size(tmp_path):
    layers = nn.Conv2D(4, 3, 2, 1), nn.BatchNorm(), nn.PReLU(), nn.MaxPool2D(2, ceil_mode=True), nn.Dropout(0.5)
    net = ready(chain(*layers, nn.Conv2DTranspose(2, 3, 2, output_padding=1), nn.InstanceNorm(), nn.Flatten()))
    with autograd.train_mode():
        net(floats(3, 2, 9, 9))
    net.hybridize()
    with autograd.record():
        file = Exported(net, floats(1, 2, 9, 9), tmp_path)
    assert file.shapes == [["data_axis0", 2, "data_axis2", "data_axis3"]]
    for shape in (1, 2, 9, 9), (5, 2, 12, 23), (2, 2, 31, 6), (0, 2, 9, 9):
        file.check(floats(*shape), tolerance=1e-4)


@pytest.mark.parametrize("kind", ["max", "avg", "sum"])
@pytest.mark.parametrize("convention", ["valid", "full"])
def test_pooling_with_random_windows(kind, convention, tmp_path):
    rng = np.random.default_rng(1)
    for _ in range(6):
        kernel, stride, pad = (tuple(rng.integers(low, 4, 2).tolist()) for low in (1, 1, 0))
        options = {"stride": stride, "pad": pad, "pooling_convention": convention}
        options["count_include_pad"] = bool(rng.integers(2))
        file = Exported(lambda x, k=kernel, o=options: nd.Pooling(x, k, kind, **o), floats(2, 2, 5, 6), tmp_path)
        for size in (5, 6), (7, 7), (8, 3):
            file.check(floats(3, 2, *size) - 1)


def with_weights(x):
    return nd.dot(x.reshape(len(x), -1), nd.arange(16).reshape(4, 4))


def with_writes(x):
    y = nd.zeros_like(x)
    y[:, 0], y[0], y[1:, 2] = x[:, 1], 3, nd.array([5])
    y *= 2
    return y


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "forward",
    [
        with_weights,
        with_writes,
        lambda x: x.sum(axis=0) / len(x) + 1 / math.sqrt(len(x)) - 1 / (len(x) + 1) + math.log(len(x)),
        lambda x: x + nd.ones((x.shape[0], 1)) + nd.arange(len(x)).reshape(-1, 1) + nd.array([len(x) / 3]),
        lambda x: nd.dot(x, x.T) * (1 - nd.eye(len(x))),
        lambda x: [x[:3], x[::-1], x[::2], x[-2:], x[-1], x[:, 1], x[: len(x) // 2], x[1:]],
        lambda x: [x[-7:], x[:-30], x[:1000], x[len(x) // 8 :], x[(len(x) + 2) // 3 :], x[5:1:-2]],
        lambda x: nd.tile(x, (2, 1)).reshape(2 * len(x), 2, 2).repeat(len(x), 2),
        lambda x: x[nd.arange(len(x)), x.argmax(axis=1)],
        lambda x: x.sum(axis=1, keepdims=True).squeeze(),
    ],
    ids=["reshape", "writes", "scalars", "sources", "square", "slices", "bounds", "repeats", "pairs", "squeeze"],
)
def test_forward_may_read_the_batch_size(forward, rows, tmp_path):
    file = Exported(forward, floats(rows, 4), tmp_path)
    for count in 1, 2, 6, 37:
        file.check(floats(count, 4), tolerance=1e-4)


@pytest.mark.parametrize(
    "forward, cause",
    [
        (lambda x: nd.stack(*[row * 2 for row in x]), "the operators"),
        (lambda x: x * 2 if len(x) > 5000 else x + 2, "the operators"),
        (lambda x: x * 2 if len(x) == 1 else x + 2, "the operators"),
        (lambda x: x * (2 if len(x) > 50 else 1), "no simple formula"),
        (lambda x: x * (len(x) % 3), "no simple formula"),
        (lambda x: x + nd.array(np.ones(x.shape)), "NumPy"),
        (lambda x: x.expand_dims(1).squeeze(), "ranks"),
    ],
)
def test_a_forward_that_changes_with_the_batch_is_refused(forward, cause, tmp_path):
    with pytest.raises(MXNetError, match=f"free batch size.*{cause}"):
        Exported(forward, floats(4, 3), tmp_path)
    assert not list(tmp_path.iterdir())


def test_another_size_that_changes_the_graph_is_fixed(tmp_path):
    file = Exported(lambda x: sum(x[:, at] * at for at in range(x.shape[1])), floats(3, 3), tmp_path)
    assert file.shapes == [["data_axis0", 3]]
    file.check(floats(7, 3))


def test_inputs_of_one_row_are_not_taken_to_be_broadcast(tmp_path):
    file = Exported(lambda x, y: (x * y).sum(axis=0) / len(y), (floats(1, 3), floats(1, 1)), tmp_path)
    assert file.shapes[0][0] == file.shapes[1][0] == "data0_axis0"
    file.check(floats(5, 3), floats(5, 1))


@pytest.mark.parametrize("rows", [1, 2])
def test_an_input_may_have_a_multiple_of_the_batch_size(rows, tmp_path):
    file = Exported(lambda x, y: x * y.reshape(len(x), 3), (floats(rows, 3), floats(3 * rows)), tmp_path)
    file.check(floats(5, 3), floats(15))


def test_a_block_that_takes_one_batch_size_gives_a_file_that_does(tmp_path):
    with pytest.warns(UserWarning, match="only the size of the example.*forward fails"):
        assert Exported(lambda x: x + nd.ones((4, 3)), floats(4, 3), tmp_path).shapes == [[4, 3]]


def test_a_loop_over_what_may_be_time_fixes_that_axis(tmp_path):
    with pytest.warns(UserWarning, match="only the size of the example.*the operators"):
        file = Exported(lambda x: sum(step * at for at, step in enumerate(x)), floats(3, 2, 2), tmp_path)
    assert file.shapes[0][0] == 3
    file.check(floats(3, 5, 2))


def test_two_batches_are_independent(tmp_path):
    file = Exported(lambda x, y: nd.dot(x, y.T).reshape(len(x) * len(y)), (floats(3, 3), floats(3, 3)), tmp_path)
    file.check(floats(2, 5), floats(7, 5))


@pytest.mark.parametrize("kind", [rnn.RNN, rnn.LSTM, rnn.GRU])
def test_recurrent_layers_with_states_and_lengths(kind, tmp_path):
    layer = ready(kind(2, 2, bidirectional=True, input_size=2, use_sequence_length=True))

    def inputs(steps, rows):
        states = [floats(4, rows, 2) for _ in layer.state_info(rows)]
        return floats(steps, rows, 2), states, nd.arange(rows) % (steps + 1)

    file = Exported(layer, inputs(2, 2), tmp_path)
    for sizes in (1, 1), (3, 6), (7, 2):
        file.check(*inputs(*sizes))


@pytest.mark.filterwarnings("ignore:the first axis of this LSTM")  # a projection unrolls the steps
@pytest.mark.parametrize("layout", ["TNC", "NTC"])
def test_recurrent_layers_and_unrolled_cells_without_states(layout, tmp_path):
    def batch(steps, rows):
        return floats(*((steps, rows) if layout == "TNC" else (rows, steps)), 3)

    Exported(ready(rnn.GRU(4, layout=layout)), batch(3, 1), tmp_path).check(batch(6, 5))
    Exported(ready(rnn.LSTM(4, layout=layout, projection_size=2)), batch(3, 1), tmp_path).check(batch(3, 5))
    block = Calling(lambda x: block.cell.unroll(x.shape[layout.index("T")], x, layout=layout, merge_outputs=True))
    block.cell = rnn.LSTMCell(4)
    Exported(ready(block), batch(3, 3), tmp_path).check(batch(3, 5))


def test_a_symbol_block_needs_no_label(tmp_path):
    image = sym.var("image")
    block = ready(gluon.SymbolBlock(sym.SoftmaxOutput(sym.FullyConnected(image, num_hidden=3)), [image]))
    file = Exported(block, floats(1, 2, 2), tmp_path)
    assert [port.name for port in file.session.get_inputs()] == ["image"]
    file.check(floats(5, 2, 2))


def test_a_forward_that_runs_only_on_symbols(tmp_path):
    net = nn.HybridLambda(lambda F, x: F.Group([F.relu(x), -x]))
    net.hybridize()
    Exported(net, floats(2, 3), tmp_path).check(floats(5, 3))


def test_a_loss(tmp_path):
    file = Exported(gluon.loss.SoftmaxCELoss(), (floats(2, 3), nd.array([0, 2])), tmp_path)
    file.check(floats(4, 3), nd.array([1, 2, 0, 1]))


def test_outputs_may_repeat_and_inputs_be_unused(tmp_path):
    inputs = floats(2, 3), nd.array([1, 2], dtype="int32"), floats(2)
    Exported(lambda x, ids, unused: (ids, x, [x, x > 0]), inputs, tmp_path).check(*inputs)


def test_the_block_stays_as_it_was(tmp_path):
    class Remembering(gluon.Block):
        def __init__(self):
            super().__init__()
            self.norm, self.rows = nn.BatchNorm(in_channels=3, scale=False), 0

        def forward(self, x):
            self.rows, self.last = len(x), x
            return self.norm(x)

    block = ready(Remembering())
    block.norm.gamma.set_data(nd.full(3, 5))
    before = pickle.dumps([parameter.data() for parameter in block.collect_params().values()])
    Exported(block, floats(2, 3), tmp_path)
    assert pickle.dumps([parameter.data() for parameter in block.collect_params().values()]) == before
    assert block.rows == 0 and not hasattr(block, "last")


EDGES = [math.nan, math.inf, -math.inf, 0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 1, -1, -3, 1e-9, 30, -30, 0.9999999]
FUNCTIONS = "abs sign relu round rint fix sigmoid softsign tanh cbrt expm1 log1p log2 gamma gammaln erfinv sort argsort"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ties_and_numbers_that_are_not_finite(dtype, tmp_path):
    def forward(x):
        pair = x.reshape(-1, 1), x.reshape(1, -1)
        grid = nd.broadcast_add(*pair)
        results = [getattr(nd, name)(x) for name in FUNCTIONS.split()]
        results += [getattr(nd, f"broadcast_{name}")(*pair) for name in ("mod", "maximum", "minimum", "greater_equal")]
        results += [nd.Activation(x, "softrelu"), x.clip(-1, 1), x.clip(0, math.inf), nd.topk(x, k=1)]
        return [*results, grid.max(1), grid[1:].min(0), grid[1:].argmax(0), grid[1:].argmin(0)]

    x = nd.array(EDGES, dtype=dtype)
    Exported(forward, x, tmp_path).check(x)


def test_large_integers_stay_exact(tmp_path):
    x = nd.array([[2**62 + 1, 2**31 + 5, -(2**40), 3], [2**31, 1, 2**32 - 1, -7]], dtype="int64")

    def forward(x):
        return x * 2654435761 % 1000, x / 7, x.sum(1), x.max(1), x.min(0), nd.maximum(x, 2), x.clip(0, 2**33), x.sign()

    Exported(forward, x, tmp_path).check(x)
    x = nd.array([[2**63 + 5, 3], [2**64 - 1, 2**63 - 1]], dtype="uint64")
    Exported(lambda x: (x % 7, x[0].sum(), x.max(1), nd.maximum(x, 4), x.sort()), x, tmp_path).check(x)
