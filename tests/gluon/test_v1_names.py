"""What Gluon does under the alias, and the private names that libraries built on MXNet use."""

import copy
import pickle
import sys

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym
from nbtensor.gluon import nn
from nbtensor.gluon.block import _flatten, _regroup


@pytest.fixture
def alias(monkeypatch):
    monkeypatch.setitem(sys.modules, "mxnet", mx)


class Net(gluon.HybridBlock):
    """Its paths and its names sort differently, and one layer is there twice."""

    def __init__(self, **options):
        super().__init__(**options)
        with self.name_scope():
            self.output = nn.Dense(2, in_units=2)
            self.features = nn.Dense(2, in_units=2)
            self.again = nn.Dense(2, in_units=2, params=self.features.params)
            self.scale = self.params.get("gain", shape=(1,), init="ones")

    def hybrid_forward(self, F, x, scale):
        return F.broadcast_mul(self.output(self.again(self.features(x))), scale)


def made(prefix="net_"):
    net = Net(prefix=prefix)
    net.initialize()
    return net


def step(net, trainer):
    with autograd.record():
        loss = net(nd.array([[1, 2]])).square().sum()
    loss.backward()
    trainer.step(1)


def test_parameters_are_keyed_and_selected_by_name(alias):
    net = made()
    names = ["net_gain", "net_dense0_weight", "net_dense0_bias", "net_dense1_weight", "net_dense1_bias"]
    assert list(net.collect_params()) == list(pickle.loads(pickle.dumps(net)).collect_params()) == names
    assert list(net.params) == ["net_gain"]
    assert {type(key) for key in net.collect_params()} == {str}
    assert list(net.again.params) == names[3:]
    assert list(net.collect_params(".*dense0|.*gain")) == names[:3]
    assert list(net.collect_params("output|.*features")) == []
    assert net.collect_params()["output.bias"] is net.output.bias
    net.output.bias = net.features.bias
    del net.scale
    assert list(net.collect_params()) == [names[1], names[4], names[3]]


def test_parameters_of_one_name_are_all_collected(alias):
    net = nn.Sequential()
    net.add(*[nn.Dense(1, use_bias=False, prefix="same_") for _ in range(2)])
    assert list(net.collect_params()) == ["same_weight", "1.weight"]


def test_name_scope_prefixes_symbols_only_under_the_alias(monkeypatch):
    def names():
        with nn.Sequential(prefix="outer_").name_scope(), nn.Sequential(prefix="").name_scope():
            return [sym.relu(sym.var("x"), name="act").name, sym.var("x").name]

    assert names() == ["act", "x"]
    monkeypatch.setitem(sys.modules, "mxnet", mx)
    assert names() == ["outer_act", "x"]
    assert sym.relu(sym.var("x"), name="act").name == "act"


@pytest.mark.parametrize("kind", [lambda collected: collected, dict], ids=["collected", "plain"])
def test_files_saved_by_paths_open_under_the_alias(kind, monkeypatch, tmp_path):
    first = made()
    trainer = gluon.Trainer(first.collect_params(), "adam")
    step(first, trainer)
    first.collect_params().save(tmp_path / "by_path")
    trainer.save_states(tmp_path / "states")
    step(first, trainer)
    monkeypatch.setitem(sys.modules, "mxnet", mx)
    second = made("other_")
    second.collect_params().load(tmp_path / "by_path")
    trainer = gluon.Trainer(kind(second.collect_params()), "adam")
    trainer.load_states(tmp_path / "states")
    step(second, trainer)
    for path, parameter in first._collected().items():
        np.testing.assert_array_equal(second.collect_params()[path].data().asnumpy(), parameter.data().asnumpy())
    second.save_parameters(tmp_path / "saved")
    assert list(nd.load(tmp_path / "saved")) == list(first._collected())
    assert made().share_parameters(second.collect_params()).again.weight is second.features.weight


def test_a_block_chooses_the_names_that_it_saves(tmp_path):
    class Renamed(nn.Dense):
        def _collect_params_with_prefix(self, prefix=""):
            return {f"{prefix}.old.{key}": item for key, item in self._reg_params.items()}

    nets = [nn.Sequential(), nn.Sequential()]
    for net in nets:
        net.add(Renamed(1, in_units=1))
    nets[0].initialize()
    nets[0].save_parameters(tmp_path / "net")
    assert list(nd.load(tmp_path / "net")) == ["0.old.weight", "0.old.bias"]
    nets[1].load_parameters(tmp_path / "net")
    assert nets[1][0].weight.data() == nets[0][0].weight.data()


def test_a_cut_network_is_saved_without_its_prefix(alias, tmp_path):
    def cut(prefix):
        whole, data, net = made(prefix), sym.var("data"), nn.Sequential()
        net.add(
            gluon.SymbolBlock(whole(data).get_internals()[f"{prefix}dense1_fwd_output"], data, whole.collect_params())
        )
        return net

    first, second = cut("a_"), cut("b_")
    first.save_parameters(tmp_path / "cut")
    assert list(nd.load(tmp_path / "cut")) == ["0.weight", "0.bias"]
    second.load_parameters(tmp_path / "cut")
    np.testing.assert_array_equal(second(nd.ones((1, 2))).asnumpy(), first(nd.ones((1, 2))).asnumpy())


class Doubled(gluon.Parameter):
    def __init__(self, original):
        super().__init__(original.name, shape=original._shape, allow_deferred_init=True, init=original.init)
        for name in ("_data", "_grad", "_ctx_list", "_ctx_map", "_trainer", "_deferred_init"):
            setattr(self, name, getattr(original, name))

    def data(self, ctx=None):
        return 2 * self._check_and_get(self._data, ctx)


@pytest.mark.parametrize("in_units", [0, 2])
@pytest.mark.parametrize("hybridize", [False, True])
def test_a_parameter_may_override_data(alias, in_units, hybridize):
    net = nn.Dense(1, in_units=in_units, use_bias=False, weight_initializer="ones")
    net.initialize()
    net._reg_params["weight"] = net._params._params[net.weight.name] = vars(net)["weight"] = Doubled(net.weight)
    net.hybridize(hybridize)
    step(net, gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01}))
    np.testing.assert_allclose(net.weight._data[0].asnumpy(), [[0.76, 0.52]], rtol=1e-6)
    np.testing.assert_allclose(net.weight._check_and_get(net.weight._grad, mx.cpu()).asnumpy(), [[24, 48]])


def test_a_layer_can_be_pruned_through_load_init():
    net = nn.Dense(1, in_units=3, use_bias=False)
    net.initialize()
    with pytest.raises(mx.MXNetError, match="shape"):
        net.weight._load_init(nd.ones((1, 2)), mx.cpu())
    net.weight._shape = None
    net.weight._load_init(nd.ones((1, 2)), mx.cpu())
    assert net(nd.array([[3, 4]])).asscalar() == 7


def test_a_subclass_keeps_private_attributes_of_its_own():
    net = nn.Dense(1, prefix="dense_")
    assert (net._active, net._prefix, net._name) == (False, "dense_", "dense")
    net.hybridize()
    assert net._active
    net._name = "mine"
    assert (net._name, net.name) == ("mine", "dense")


def test_formats_restore_the_nesting_of_an_exported_block(tmp_path):
    net = nn.HybridLambda(lambda F, x, pair: (x + pair[0], [None, pair[1] * 2]))
    one = nd.ones(1)
    net(one, [one, one])
    assert (net._in_format, net._out_format) == ([0, [0, 0]], [0, [-1, 0]])
    loaded = gluon.SymbolBlock.imports(net.export(tmp_path / "net")[0], ["data0", "data1", "data2"], ctx=mx.cpu())
    loaded._in_format, loaded._out_format = net._in_format, net._out_format
    assert loaded(one, [one, one * 3]) == [2, [None, 6]]
    items, form = _flatten([one, [None, sym.Group([sym.var("a"), sym.var("b")])]], "input")
    assert (len(items), form, _regroup("wxyz", form)) == (3, [0, [-1, 2]], ["w", ["x", ["y", "z"]]])


def test_save_and_load_restore_parameters_and_hybridizing(tmp_path):
    first, second = made(), Net()
    first.features.hybridize()
    first.save(tmp_path / "net")
    second.load(tmp_path / "net")
    assert (second._active, second.features._active) == (False, True)
    np.testing.assert_array_equal(second(nd.ones((1, 2))).asnumpy(), first(nd.ones((1, 2))).asnumpy())
    other = copy.deepcopy(first)
    other.extra = nn.Activation("relu")
    with pytest.raises(mx.MXNetError, match="another model, which lacks the block activation4"):
        other.load(tmp_path / "net")
    (tmp_path / "net-model.json").write_text("{")
    with pytest.raises(mx.MXNetError, match=r"net-model\.json is not the JSON"):
        second.load(tmp_path / "net")


def test_an_operator_hook_sees_each_array_of_a_hybridized_block():
    net, seen = nn.Dense(1, "relu", in_units=2, weight_initializer="ones", prefix="fc_"), []
    net.initialize()
    net.hybridize()
    net.register_op_hook(lambda name, op, array: seen.append((name, op, array.asnumpy().sum())))
    with autograd.record():
        out = net(nd.array([[1, 2]]))
    out.backward()
    assert seen == [("fc_fwd_output", "FullyConnected", 3), ("fc_relu_fwd_output", "Activation", 3)]
    assert net.weight.grad().asnumpy().tolist() == [[1, 2]]


def test_an_executor_calls_its_monitor_callback():
    executor, seen = sym.relu(sym.var("x"), name="act").simple_bind(mx.cpu(), x=(1,)), []
    executor.set_monitor_callback(seen.append)
    executor.set_monitor_callback(lambda name, array: seen.append((name, array.asscalar())), monitor_all=True)
    executor.forward(x=nd.array([-2]))
    assert seen == [("act_data", -2), ("act_output", 0)]


def test_infer_type_follows_the_inputs():
    net = nn.HybridSequential()
    net.add(nn.Dense(2), nn.BatchNorm())
    net.infer_type(nd.ones((1, 3), dtype="float16"))
    assert [item.dtype for item in net.collect_params().values()] == ["float16"] * 2 + ["float32"] * 4


def test_the_symbol_of_a_recorded_array_computes_it():
    x, constant = nd.array([1, 2]), nd.array([3, 4])
    x.attach_grad()
    with autograd.record():
        y = nd.exp(x) * constant + x * constant
    graph = sym.load_json(autograd.get_symbol(y).tojson())
    assert graph.list_arguments() == ["var0", "null0"]
    np.testing.assert_allclose(
        graph.eval(var0=constant, null0=x)[0].asnumpy(), [np.exp(3) + 3, 2 * np.exp(4) + 8], 1e-6
    )
    y.backward()
    with pytest.raises(mx.MXNetError, match="freed"):
        autograd.get_symbol(y)


def test_the_bulk_size_is_restored():
    before = mx.engine.set_bulk_size(3)
    with mx.engine.bulk(8):
        assert mx.engine.set_bulk_size(9) == 8
    assert mx.engine.set_bulk_size(before) == 3


def test_an_initializer_among_a_layers_attributes_is_for_its_weight():
    data = sym.var("data")
    layer = sym.FullyConnected(data, num_hidden=2, name="fc", attr={"__init__": mx.init.Constant(3), "group": 1})
    net = gluon.SymbolBlock(layer, data)
    net.initialize("zeros")
    assert (layer.attr("group"), net(nd.ones((1, 2))).asnumpy().tolist()) == ("1", [[6, 6]])


@pytest.mark.parametrize("x", [nd.ones(1), sym.var("x")], ids=["array", "symbol"])
def test_only_the_alias_lets_an_operator_without_attributes_take_any_keyword(x, monkeypatch):
    F = nd if isinstance(x, nd.NDArray) else sym
    with pytest.raises(TypeError, match="axis"):
        F.broadcast_mul(x, x, axis=-1)
    monkeypatch.setitem(sys.modules, "mxnet", mx)
    with pytest.warns(UserWarning, match="'axis', which has no effect"):
        assert type(F.broadcast_mul(x, x, axis=-1)) is type(x)
    with pytest.raises(TypeError, match="axes"):
        F.sum(x, axes=0)
