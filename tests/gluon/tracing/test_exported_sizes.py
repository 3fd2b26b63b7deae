"""An exported graph computes what its block does at every size that it accepts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.gluon import SymbolBlock, nn, rnn

pytestmark = pytest.mark.filterwarnings("ignore:the forward of")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Computing(gluon.HybridBlock):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def hybrid_forward(self, F, *inputs):
        return self.function(F, *inputs)


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [nd.array(rng.uniform(1, 2, shape)) for shape in shapes]


def served(block, *shapes):
    block.initialize()
    block(*arrays(*shapes))
    graph, parameters = block.export("m")
    return SymbolBlock.imports(graph, [f"data{at}" for at in range(len(shapes))] if shapes[1:] else "data", parameters)


def assert_agree(imported, block, *shapes):
    assert_allclose(imported(*arrays(*shapes)), block(*arrays(*shapes)), rtol=1e-5, atol=1e-6)


def with_first_column_doubled(F, x):
    y = x + 0
    y[:, 0] = 2 * x[:, 0]
    return y


# Each with another shape that the graph must take, and one at which it would be wrong.
@pytest.mark.parametrize(
    ("function", "example", "taken", "refused"),
    [
        (lambda F, x: x / len(x), (3, 2), (3, 5), (4, 2)),
        (lambda F, x: x / len(x), (1, 2), (1, 5), (4, 2)),
        (lambda F, x: x / x.size, (3, 2), (3, 2), (2, 3)),
        (lambda F, x: x / x.shape[1], (2, 2), (7, 2), (2, 3)),
        (lambda F, x: x * x.ndim, (3, 2), (4, 5), (3, 2, 1)),
        (lambda F, x: x * (len(x) // 64 + 1), (3, 2), (3, 5), (64, 2)),
        (lambda F, x: x * 2 if len(x) > 5000 else x + 1, (3, 2), (3, 5), (5001, 2)),
        (lambda F, x: x + nd.array([len(x)]), (3, 2), (3, 5), (4, 2)),
        (lambda F, x: x + F.arange(x.shape[1]), (3, 2), (5, 2), (3, 1)),
        (lambda F, x: sum(row for row in x), (3, 2), (3, 5), (4, 2)),
        (lambda F, x: x / (x.shape[0] if F is nd else 3), (3, 2), (3, 5), (4, 2)),
    ],
)
def test_a_size_that_stays_in_the_graph_is_required(function, example, taken, refused):
    block = Computing(function)
    imported = served(block, example)
    assert_agree(imported, block, example)
    assert_agree(imported, block, taken)
    with pytest.raises(ValueError, match="exported for the shape"):
        imported(*arrays(refused))
    with pytest.raises(ValueError, match="exported for the shape"):
        mx.sym.load("m-symbol.json").simple_bind(mx.cpu(), data=refused)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [1, 2, 6])
@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: x.reshape((len(x), -1)),
        lambda F, x: x.reshape((x.shape[0] * x.shape[1], x.shape[2])),
        lambda F, x: x - x[0],
        lambda F, x: x[:, -1] * 2,
        lambda F, x: x[:3] + 1,
        lambda F, x: x[:, 1:] - x[:, :-1],
        lambda F, x: x * F.ones((1, 1, 4)),
        lambda F, x: F.concat(x, F.zeros((len(x), x.shape[1], 1)), dim=2),
        with_first_column_doubled,
    ],
)
def test_a_size_that_only_shapes_arrays_stays_open(function, rows):
    block = Computing(function)
    imported = served(block, (rows, 3, 4))
    for shape in [(1, 3, 4), (2, 3, 4), (9, 3, 4)]:
        assert_agree(imported, block, shape)


def test_other_axes_stay_open_too():
    block = Computing(lambda F, x: F.concat(x[:, 1:], F.zeros((len(x), 1, x.shape[2])), dim=1))
    assert_agree(served(block, (2, 3, 4)), block, (5, 7, 2))


def test_a_forward_that_takes_only_even_batches_keeps_them():
    block = Computing(lambda F, x: x.reshape((len(x) // 2, 6)))
    assert_agree(served(block, (4, 3)), block, (10, 3))


def test_an_input_that_is_used_only_for_its_size_is_checked():
    block = Computing(lambda F, x, y: x / len(y))
    imported = served(block, (2, 3), (4,))
    assert_agree(imported, block, (7, 3), (4,))
    with pytest.raises(ValueError, match="exported for the shape"):
        imported(*arrays((2, 3), (5,)))


def test_inputs_with_the_batch_on_different_axes_stay_open():
    block = Computing(lambda F, x, y: F.elemwise_add(x[0, :, 0], y))
    assert_agree(served(block, (5, 2, 3), (2,)), block, (5, 7, 3), (7,))


def test_the_check_survives_another_export():
    outer = nn.HybridSequential()
    outer.add(nn.Activation("relu"), served(Computing(lambda F, x: x / len(x)), (3, 2)))
    with pytest.raises(ValueError, match="exported for the shape"):
        served(outer, (3, 2))(*arrays((4, 2)))


def test_a_sparse_input_is_checked_and_stays_sparse():
    block, x = Computing(lambda F, x: x / x.shape[0]), nd.eye(4).tostype("csr")
    block(x)
    imported = SymbolBlock.imports(block.export("m")[0], "data")
    assert imported(x).stype == "csr"
    with pytest.raises(ValueError, match="exported for the shape"):
        imported(x[:2])


@pytest.mark.parametrize(
    ("make", "example", "other"),
    [
        (lambda: nn.Dense(3, "relu"), [(2, 3, 4)], [(5, 12)]),
        (lambda: nn.Dense(3, flatten=False), [(1, 3, 4)], [(5, 2, 4)]),
        (lambda: nn.Conv2D(2, 3), [(1, 1, 5, 5)], [(2, 1, 6, 8)]),
        (lambda: nn.Conv1DTranspose(2, 3), [(1, 1, 5)], [(2, 1, 6)]),
        (nn.MaxPool2D, [(1, 1, 4, 4)], [(2, 3, 6, 8)]),
        (nn.GlobalAvgPool2D, [(1, 1, 4, 4)], [(2, 3, 6, 8)]),
        (nn.BatchNorm, [(2, 3)], [(5, 3, 2)]),
        (nn.LayerNorm, [(2, 3)], [(5, 2, 3)]),
        (nn.InstanceNorm, [(2, 3, 4)], [(5, 3, 2)]),
        (nn.GroupNorm, [(2, 3, 4)], [(5, 3, 2)]),
        (nn.Flatten, [(2, 3, 4)], [(5, 2)]),
        (nn.PReLU, [(2, 3)], [(5, 2, 2)]),
        (nn.Swish, [(2, 3)], [(5,)]),
        (lambda: nn.Dropout(0.5), [(2, 3)], [(5,)]),
        (lambda: rnn.LSTM(3, 2, bidirectional=True), [(4, 2, 3)], [(6, 5, 3)]),
        (lambda: rnn.GRU(3, layout="NTC"), [(1, 4, 3)], [(6, 5, 3)]),
        (gluon.loss.L2Loss, [(2, 3), (2, 3)], [(5, 2, 2), (5, 2, 2)]),
        (gluon.loss.SigmoidBCELoss, [(2, 1), (2,)], [(5, 1), (5,)]),
        (lambda: gluon.loss.SoftmaxCELoss(sparse_label=False), [(2, 3), (2, 3)], [(5, 4), (5, 4)]),
        (gluon.loss.CosineEmbeddingLoss, [(2, 3), (2, 3), (2,)], [(5, 4), (5, 4), (5,)]),
    ],
)
def test_our_layers_are_exported_without_checks(make, example, other):
    block = make()
    imported = served(block, *example)
    assert not any("as_exported" in name for name in mx.sym.load("m-symbol.json").get_internals().list_outputs())
    assert_agree(imported, block, *other)


def test_a_model_with_its_loss_keeps_the_names_of_its_layers():
    block = Computing(lambda F, x, y: block.loss(block.layer(x), y))
    block.layer, block.loss = nn.Dense(1, prefix="fit_"), gluon.loss.HuberLoss()
    assert_agree(served(block, (2, 3), (2,)), block, (5, 3), (5,))
    assert "fit_fwd_output" in mx.sym.load("m-symbol.json").get_internals().list_outputs()
