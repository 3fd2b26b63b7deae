import copy
import pickle
import threading

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd, sym
from nbtensor.symbol.evaluation import evaluate


@pytest.fixture(autouse=True)
def fresh_names():
    with mx.name.NameManager():
        yield


def network():
    hidden = sym.BatchNorm(sym.FullyConnected(sym.var("data"), num_hidden=3), name="bn")
    return sym.SoftmaxOutput(sym.FullyConnected(hidden, num_hidden=2, no_bias=True), name="softmax")


def test_omitted_inputs_become_variables_in_depth_first_order():
    net = network()
    assert net.list_arguments() == [
        "data", "fullyconnected0_weight", "fullyconnected0_bias", "bn_gamma", "bn_beta", "fullyconnected1_weight",
        "softmax_label",
    ]  # fmt: skip
    assert net.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    assert net.list_inputs()[5:7] == ["bn_moving_mean", "bn_moving_var"]
    assert net.list_outputs() == ["softmax_output"]


def test_automatic_names_follow_the_function_that_was_called():
    a, b = sym.var("a"), sym.var("b")
    made = [a + b, sym.elemwise_add(a, b), 1 - a, sym.split(a, 2), sym.SliceChannel(a, 2), sym.ones(1), a + b]
    names = ["_plus0", "elemwise_add0", "_rminusscalar0", "split0", "slicechannel0", "_ones0", "_plus1"]
    assert [symbol.name for symbol in made] == names


def test_prefix_applies_to_operators_in_its_own_thread():
    names = []
    with mx.name.Prefix("p_"):
        layer = sym.FullyConnected(sym.var("x"), num_hidden=1, name="fc")
        thread = threading.Thread(target=lambda: names.append(sym.relu(sym.var("x")).name))
        thread.start()
        thread.join()
    assert layer.list_arguments() == ["x", "p_fc_weight", "p_fc_bias"]
    assert names == ["relu0"]


def test_attributes_come_from_scopes_and_keywords_and_reach_new_variables():
    with mx.AttrScope(lr_mult="2", group="a"), mx.AttrScope(group="b"):
        x = sym.var("x", lr_mult=3, shape=(0, 2), init=mx.init.One(), attr={"mood": "calm"})
        layer = sym.FullyConnected(x, num_hidden=4, name="fc", wd_mult=0.5)
    assert (x.attr("lr_mult"), x.attr("mood"), x.attr("group"), x.attr("absent")) == ("3", "calm", "b", None)
    assert x.attr("__init__") == mx.init.One().dumps()
    assert layer.attr("num_hidden") == "4"
    weight = layer.attr_dict()["fc_weight"]
    assert (weight["__lr_mult__"], weight["__wd_mult__"]) == ("2", "0.5")
    assert sym.var("y").list_attr() == {}
    layer._set_attr(ctx_group="first")
    assert layer.list_attr()["__ctx_group__"] == "first"


def test_attributes_may_be_given_as_text():
    layer = sym.Convolution(sym.var("x"), kernel="(3, 3)", num_filter="2", no_bias="True")
    assert layer.infer_shape(x=(1, 4, 5, 5))[0] == [(1, 4, 5, 5), (2, 4, 3, 3)]


def test_outputs_are_picked_by_number_name_or_slice():
    parts = sym.split(sym.var("x"), 3, name="s")
    group = sym.Group([parts, sym.var("y")])
    assert [part.list_outputs() for part in group] == [["s_output0"], ["s_output1"], ["s_output2"], ["y"]]
    assert (group[-1].name, group[1:3].name, group.name, len(group)) == ("y", "s", None, 4)
    assert network().get_internals()["bn_output"].list_arguments()[-1] == "bn_beta"
    assert parts.get_children().list_outputs() == ["x"]
    assert sym.var("x").get_children() is None
    assert "s = SliceChannel" in group.debug_str()


def test_composition_replaces_variables_in_a_copy():
    inner = sym.var("a") * sym.var("b")
    outer = inner(a=sym.var("c") + 1, name="product")
    assert (outer.list_arguments(), outer.name) == (["c", "b"], "product")
    assert (inner.list_arguments(), inner.name) == (["a", "b"], "_mul0")
    assert outer.eval(c=nd.array([2]), b=nd.array([5]))[0].asscalar() == 15


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_equal_and_independent(duplicate):
    net = network()
    twin = duplicate(net)
    assert twin.tojson() == net.tojson()
    twin.get_internals()["data"]._set_attr(note="changed")
    assert "data" not in net.attr_dict()


def test_sources_take_open_sizes_from_the_graph():
    x = sym.var("x")
    total = sym.broadcast_add(x + sym.ones((0, 3)) + sym.full((0, 0), 2), sym.arange(3)) + sym.eye(2, 3)
    np.testing.assert_array_equal(total.eval(x=nd.zeros((2, 3)))[0].asnumpy(), 3 + np.arange(3) + np.eye(2, 3))
    with pytest.raises(mx.MXNetError, match="cannot infer"):
        sym.zeros((0, 3)).eval()


def test_random_symbols_draw_anew_in_each_pass():
    executor = sym.random.uniform(2, 3, shape=50).bind(mx.cpu(), {})
    first, second = executor.forward()[0].asnumpy(), executor.forward()[0].asnumpy()
    assert (first != second).all()
    assert 2 <= first.min() < first.max() < 3


def test_evaluate_is_recorded_like_imperative_code():
    x = nd.array([1, 2])
    x.attach_grad()
    with autograd.record():
        (y,) = evaluate(sym.square(sym.var("x")) + sym.zeros(0), {"x": x})
    y.backward()
    np.testing.assert_array_equal(x.grad.asnumpy(), [2, 4])


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda x: sym.relu(sym.split(x, 2)), "one output"),
        (lambda x: sym.relu(nd.ones(1)), "must be a Symbol"),
        (lambda x: sym.relu(x, colour="red"), "colour"),
        (lambda x: sym.relu(x, out=x), "out"),
        (lambda x: sym.var("y", attr={"a": 1}), "strings"),
        (lambda x: sym.clip(x, 0, 1, attr={"a_min": "5"}), "a_min"),
        (lambda x: sym.var(3), "string"),
        (lambda x: sym.var("v", stype="coo"), "stype"),
        (lambda x: sym.var("v", colour="red"), "__colour__"),
        (lambda x: sym.Group([x, 1]), "symbols"),
        (lambda x: x[1], "no output 1"),
        (lambda x: x["y"], "'y'"),
        (lambda x: x[:, 0], "sym.slice"),
        (lambda x: x(y=x), "no input 'y'"),
        (bool, "no value"),
        (lambda x: mx.AttrScope(lr_mult=2), "string"),
    ],
)
def test_misuse_is_refused(action, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        action(sym.var("x"))


@pytest.mark.parametrize("depth", [5_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_deep_graphs_need_no_recursion(depth):
    y = sym.var("x")
    for _ in range(depth):
        y = y + 1
    y = pickle.loads(pickle.dumps(copy.deepcopy(y + sym.var("z"))))
    assert y.infer_shape(z=(2,))[0] == [(2,), (2,)]  # backwards through the whole chain
    assert y.infer_type(z="float64")[0] == [np.float64] * 2
    executor = y.simple_bind(mx.cpu(), x=(2,))
    assert executor.forward(True)[0].asnumpy().tolist() == [depth, depth]
    executor.backward()
    assert executor.grad_dict["x"].asnumpy().tolist() == [1, 1]
