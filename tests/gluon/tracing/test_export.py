"""Saving and loading parameters, export, and SymbolBlock."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import SymbolBlock, nn


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mx.random.seed(0)


def plain():
    net = nn.HybridSequential()
    net.add(nn.Dense(4, "tanh"), nn.BatchNorm(), nn.Dropout(0.5), nn.Dense(2))
    return net


def scoped(prefix=None):
    net = nn.HybridSequential(prefix)
    with net.name_scope():
        net.add(nn.Dense(4, "tanh"), nn.BatchNorm(), nn.Dropout(0.5), nn.Dense(2))
    return net


class Broadcasting(gluon.HybridBlock):
    """Runs on symbols too, but there `*` would not broadcast."""

    def __init__(self):
        super().__init__()
        self.gain = gluon.Parameter("gain", shape=(4,))

    def forward(self, x):
        return x * self.gain.data()


class ReadingShapes(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.layer, self.offsets = nn.Dense(6, flatten=False), nd.arange(6)

    def forward(self, x):
        h = self.layer(x) + self.offsets
        left, right = nd.split(h, 2, axis=2)
        return nd.concat(nd.ones((len(x), 6)) + h[:, -1], (left * right).reshape(len(x), -1), dim=1)


def batch(rows=2):
    return nd.array(np.sin(np.arange(rows * 12)).reshape(rows, 3, 4))


def ready(net):
    net.initialize(mx.init.Normal(1))
    with autograd.train_mode():
        net(batch())
    return net


def snapshot(net):
    return {key: parameter.data().asnumpy().tolist() for key, parameter in net.collect_params().items()}


@pytest.mark.parametrize("save", ["save_parameters", "save_params"])
def test_a_fresh_block_loads_either_kind_of_name(save):
    net, fresh = ready(scoped()), scoped()
    getattr(net, save)("p")
    assert next(iter(nd.load("p"))) == {"save_parameters": "0.weight", "save_params": "dense0_weight"}[save]
    fresh.load_parameters("p")
    assert snapshot(fresh) == snapshot(net)


@pytest.mark.parametrize(
    "damage,message",
    [
        (lambda values: values.pop("3.bias"), "'3.bias' is missing"),
        (lambda values: values.update(more=nd.ones(1)), "extra parameter 'more'"),
        (lambda values: values.update({"3.bias": nd.ones(3)}), r"'3.bias' has shape \(2,\)"),
        (lambda values: values.update({"3.bias": nd.ones(2, dtype="float64")}), "'3.bias' has dtype"),
    ],
)
def test_a_failed_load_names_the_parameter_and_changes_nothing(damage, message):
    net, values = ready(plain()), {key: p.data() for key, p in ready(plain()).collect_params().items()}
    before = snapshot(net)
    damage(values)
    nd.save("bad.params", values)
    with pytest.raises(ValueError, match=message) as failure:
        net.load_parameters("bad.params")
    assert "bad.params" in str(failure.value) and snapshot(net) == before


@pytest.mark.parametrize("source,dtype", [("current", np.float32), ("saved", np.float16)])
def test_cast_dtype(source, dtype):
    net = nn.Dense(1, use_bias=False)
    net.load_dict({"weight": nd.array([[1, 2]], dtype="float16")}, cast_dtype=True, dtype_source=source)
    assert net.weight.data().dtype == net.weight.grad().dtype == dtype
    assert_array_equal(net.weight.data(), [[1, 2]])


def test_load_dict_can_swap_two_parameters():
    net = nn.HybridSequential()
    net.add(*[nn.Dense(1, in_units=1, use_bias=False, weight_initializer=mx.init.Constant(x)) for x in (1, 2)])
    net.initialize()
    net.load_dict({"0.weight": net[1].weight.data(), "1.weight": net[0].weight.data()})
    assert snapshot(net) == {"0.weight": [[2]], "1.weight": [[1]]}


def test_tied_parameters_are_saved_once_on_request_and_must_agree():
    net = nn.HybridSequential()
    net.add(*[nn.Dense(1, in_units=1, use_bias=False)] * 2)
    net.initialize()
    net.save_parameters("p", deduplicate=True)
    assert list(nd.load("p")) == ["0.weight"]
    net.load_parameters("p")
    with pytest.raises(ValueError, match="tied"):
        net.load_dict({"0.weight": nd.ones((1, 1)), "1.weight": nd.zeros((1, 1))})


def test_a_row_sparse_table_is_saved_as_such_and_gets_all_rows_back():
    nd.save("p", {"weight": nd.array([[0, 0], [1, 2], [0, 0]]).tostype("row_sparse")})
    net = gluon.contrib.nn.SparseEmbedding(3, 2)
    net.load_parameters("p")
    assert_array_equal(net.weight.data().indices, [0, 1, 2])
    net.save_parameters("p")
    assert nd.load("p")["weight"].stype == "row_sparse"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("build", [plain, scoped, Broadcasting, ReadingShapes])
def test_an_export_takes_any_batch_size_and_loads_into_a_fresh_block(build):
    net, fresh = ready(build()), build()
    assert net.export("m", 7) == ("m-symbol.json", "m-0007.params")
    imported = SymbolBlock.imports("m-symbol.json", "data", "m-0007.params")
    fresh.load_parameters("m-0007.params")
    for rows in (1, 5):
        assert_allclose(imported(batch(rows)), net(batch(rows)), atol=1e-5)
        assert_allclose(fresh(batch(rows)), net(batch(rows)), atol=1e-5)


def test_exported_names():
    for net, weight, mean in [(plain(), "0.weight", "1."), (scoped("n_"), "n_dense0_weight", "n_batchnorm0_")]:
        ready(net).export("m")
        assert {f"arg:{weight}", f"aux:{mean}running_mean"} < nd.load("m-0000.params").keys()
    assert "n_dense0_fwd_output" in mx.sym.load("m-symbol.json").get_internals().list_outputs()


def test_export_warns_when_the_batch_size_stays_in_the_graph():
    net = nn.HybridLambda(lambda F, x: x / x.shape[0])
    with pytest.raises(mx.MXNetError, match="call this"):
        net.export("m")
    assert not os.listdir()
    net(batch())
    with pytest.warns(UserWarning, match=r"batch size.*\(2, any, any\)"):
        net.export("m")


def test_export_after_a_cast():
    net = ready(plain())
    net.cast("float64")
    net.export("m")
    x = batch().astype("float64")
    assert_allclose(SymbolBlock.imports("m-symbol.json", ["data"], "m-0000.params")(x), net(x), atol=1e-12)


def test_an_imported_model_trains_with_sparse_gradients_and_exports_again():
    class Two(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 2, sparse_grad=True)

        def hybrid_forward(self, F, ids, scale):
            return self.table(ids) * scale, scale + 1

    net, inputs = Two(), (nd.array([7, 2]), nd.full((2, 2), 3))
    net.initialize()
    net(*inputs)
    for _ in range(2):
        net.export("m")
        net = SymbolBlock.imports("m-symbol.json", ["data0", "data1"], "m-0000.params")
        with autograd.record():
            scaled, shifted = net(*inputs)
        scaled.backward()
        grad = net.collect_params()["table.weight"].grad()
        assert_array_equal(grad.indices, [2, 7])
        assert_array_equal(grad.data, np.full((2, 2), 3))
        assert_array_equal(shifted, np.full((2, 2), 4))


def test_a_symbol_block_shares_parameters_with_the_block_it_was_cut_from():
    net, data = ready(scoped("n_")), mx.sym.var("data")
    features = SymbolBlock(net(data).get_internals()["n_dense0_tanh_fwd_output"], data, params=net.collect_params())
    net[0].bias.set_data(nd.ones(4))
    assert_allclose(features(batch()), net[0](batch()), atol=1e-6)


def test_a_symbol_block_infers_shapes_inside_another_block():
    data, net = mx.sym.var("data"), nn.HybridSequential()
    net.add(SymbolBlock(mx.sym.FullyConnected(data, num_hidden=2, name="fc"), data), nn.Dense(1))
    net.initialize(mx.init.One())
    net.hybridize()
    assert_array_equal(net(nd.ones((1, 3))), [[8]])
    assert list(net.collect_params()) == ["0.fc_weight", "0.fc_bias", "1.weight", "1.bias"]
    with pytest.raises(TypeError, match="data"):
        net[0](nd.ones((1, 3)), nd.ones(1))
    with pytest.raises(ValueError, match="variables"):
        SymbolBlock(data + 2, data + 1)


def test_a_module_checkpoint_needs_its_label_only_for_training():
    graph = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc"), name="softmax")
    graph.save("m.json")
    nd.save("m.params", {"arg:fc_weight": nd.zeros((2, 12)), "arg:fc_bias": nd.array(np.log([1, 3]))})
    predictor, learner = (SymbolBlock.imports("m.json", x, "m.params") for x in ("data", ["data", "softmax_label"]))
    assert_allclose(predictor(batch(1)), [[0.25, 0.75]], rtol=1e-6)
    with autograd.record():
        with pytest.raises(ValueError, match="softmax_label"):
            predictor(batch(1))
        out = learner(batch(1), nd.array([1]))
    out.backward()
    assert_allclose(learner.params["fc_bias"].grad(), [0.25, -0.25], rtol=1e-6)


def test_an_input_of_a_symbol_block_may_be_called_name():
    name = mx.sym.var("name")
    block = SymbolBlock(name * 2, name)
    result = block(mx.sym.var("other") + 1)
    assert result.list_inputs() == ["other"]
    assert_array_equal(result.eval(other=nd.array([3]))[0], [8])
