import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbtensor as mx
from nbtensor import nd, sym
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import FormatError
from nbtensor.core.op import BUILDERS
from nbtensor.engine.tracing import Trace
from nbtensor.operators.elementwise.binary import relu_slope
from nbtensor.symbol import reading


def network():
    weight = sym.var("wéight", shape=(2, 0), dtype="float64", stype="row_sparse", lr_mult=0.5)
    net = sym.FullyConnected(sym.var("x"), weight, num_hidden=2, name="fc", attr={"mood": "calm"})
    return sym.slice_axis(sym.BatchNorm(net, name="bn"), axis=1, begin=1, name="last")


def node(op, name, inputs=(), key="attrs", **attrs):
    return {"op": op, "name": name, key: attrs, "inputs": [[source, 0] for source in inputs]}


def graph(*nodes, version=10901):
    versioned = {"attrs": {"mxnet_version": ["int", version]}} if version else {}
    return json.dumps({"nodes": [node("null", "x"), *nodes], "heads": [[len(nodes), 0]], **versioned})


def test_the_written_layout():
    saved = json.loads(network().tojson())
    nodes = {record["name"]: record for record in saved["nodes"]}
    assert nodes["wéight"]["attrs"] == {
        "__dtype__": "1", "__lr_mult__": "0.5", "__shape__": "(2, 0)", "__storage_type__": "1",
    }  # fmt: skip
    assert nodes["fc"]["attrs"] == {"__mood__": "calm", "flatten": "True", "no_bias": "False", "num_hidden": "2"}
    assert nodes["bn"]["inputs"] == [[3, 0, 0], [4, 0, 0], [5, 0, 0], [6, 0, 1], [7, 0, 1]]
    assert nodes["last"]["attrs"] == {"axis": "1", "begin": "1", "end": "None"}
    assert saved["arg_nodes"] == [0, 1, 2, 4, 5, 6, 7]
    assert saved["node_row_ptr"][-3:] == [8, 11, 12]
    assert (saved["heads"], saved["attrs"]) == ([[9, 0, 0]], {"mxnet_version": ["int", 10901]})


def test_files_round_trip_whatever_scopes_are_open(tmp_path):
    net = network()
    net.save(tmp_path / "net.json")
    with mx.name.Prefix("p_"), mx.AttrScope(lr_mult="9"):
        loaded = sym.load(tmp_path / "net.json")
    assert loaded.tojson() == net.tojson()
    assert loaded.get_internals()["fc_output"].attr("mood") == "calm"


def test_the_oldest_layout():
    layer = node("FullyConnected", "fc", [0, 1, 2], "param", num_hidden="2", no_bias="False")
    layer["attr"] = {"bias_wd_mult": "0", "ctx_group": "a", "mood": "calm"}
    variables = [node("null", name, key="attr", lr_mult="0.5") for name in ("w", "b", "gamma", "beta", "label")]
    norm, output = node("BatchNorm", "bn", [6, 3, 4], "param"), node("Softmax", "out", [7, 5], "param")
    net = sym.load_json(graph(*variables, layer, norm, output, version=None))
    assert net.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    attributes = net.attr_dict()
    assert (attributes["w"]["__lr_mult__"], attributes["b"]["__wd_mult__"]) == ("0.5", "0")
    assert "__wd_mult__" not in attributes["w"]
    assert json.loads(net.tojson())["nodes"][-1]["op"] == "SoftmaxOutput"


@pytest.mark.parametrize(("version", "expected"), [(None, [2]), (904, [2]), (905, [1, 0])])
def test_argmax_over_axis_minus_one_once_meant_all_axes(version, expected):
    net = sym.load_json(graph(node("argmax", "top", [0], "attr", axis="-1"), version=version))
    assert net.eval(x=nd.array([[1, 2], [4, 3]]))[0].asnumpy().tolist() == expected


@pytest.mark.parametrize("text", ["(3, 2)", "(3,2)", "[3, 2]", "(3L, 2L)", " (3, 2,) ", "(+3, 2.0)"])
def test_spellings_of_a_tuple(text):
    assert sym.load_json(graph(node("Reshape", "r", [0], shape=text))).infer_shape(x=(6,))[1] == [(3, 2)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ('{"nodes": [', "not valid JSON"),
        ("[" * 100_000, "nested"),
        ("[]", "object"),
        ('{"nodes": [], "heads": []}', "no heads"),
        ('{"nodes": [1], "heads": []}', "node 0"),
        (graph(node("Mystery", "m", [0])), r"node 1 \('m'\).*Mystery"),
        (graph(node("relu", "r", [1])), "earlier"),
        (graph(node("relu", "r", [-1])), "earlier"),
        (graph(node("relu", "r", [])), "takes 1 inputs"),
        (graph(node("relu", "r", [0, 0])), "inputs"),
        (graph(node("sum", "s", [0, 0])), "axis"),
        (graph(node("null", "v", [0])), "variable"),
        (graph(node("sum", "s", [0], colour="red")), "colour"),
        (graph(node("sum", "s", [0], axis=1)), "string"),
        (graph(node("sum", "s", [0], axis="__import__('os').getpid()")), "axis"),
        (graph(node("sum", "s", [0], axis="((((1))))")), "flat"),
        (graph(node("Reshape", "r", [0], shape=str((1,) * 1000))), "more than 64"),
        (graph(node("null", "v", __shape__=str((1,) * 33))), "at most 32"),
        (graph(node("null", "v", __shape__=str((2**30, 2**30)))), "limit"),
        (graph(node("null", "v", __dtype__="99")), "__dtype__"),
        (graph(node("_zeros", "z", shape=str((2**30, 2**30)))), "limit"),
        (graph(node("_arange", "a", start="0", stop="1e18")), "limit"),
        (graph(node("SliceChannel", "s", [0], num_outputs=str(10**12))), "num_outputs"),
        (graph(node("Custom", "c", [0], op_type="never_registered")), "never_registered"),
    ],
    ids=lambda value: value[:20],
)
def test_damage_is_refused_with_the_file_and_the_cause(tmp_path, text, cause):
    path = tmp_path / "bad.json"
    path.write_text(text)
    with pytest.raises(FormatError, match=f"{re.escape(str(path))}: .*{cause}"):
        sym.load(path)


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 100), ("MAX_OUTPUTS", 5)])
def test_limits_on_the_whole_graph(monkeypatch, tmp_path, limit, value):
    network().save(tmp_path / "net.json")
    monkeypatch.setattr(reading, limit, value)
    for load in (lambda: sym.load(tmp_path / "net.json"), lambda: sym.load_json(network().tojson())):
        with pytest.raises(FormatError, match=r"larger|more than"):
            load()


TEXTS = ["0", "1", "-1", "2.5", "nan", "None", "True", "()", "(2, 2)", "(0, -9)", "relu", "float32", str(2**62), ""]


@given(st.data())
def test_any_node_loads_and_saves_again_or_is_refused(data):
    kind = data.draw(st.sampled_from(sorted(BUILDERS)))
    keys = st.sampled_from([*reading.keyword_defaults(BUILDERS[kind]), "name"])
    record = node(kind, "n", [0] * data.draw(st.integers(0, 3)))
    record["attrs"] = data.draw(st.dictionaries(keys, st.sampled_from(TEXTS), max_size=3))
    try:
        text = sym.load_json(graph(record)).tojson()
    except FormatError:
        return
    assert sym.load_json(text).tojson() == text


def write_block(x, ids):
    y = x * 1
    y[::-2, 1:] = x[0, :2]
    return y


def write_rows(x, ids):
    y = x * 1
    y[ids] = x[:1]
    return y


@pytest.mark.parametrize("function", [lambda x, ids: x[ids], write_block, write_rows])
def test_traced_indexing_is_saved(function):
    arrays = {"x": nd.arange(12).reshape(4, 3), "ids": nd.array([-1, 1])}
    trace = Trace(keeps_composites=True)
    with trace.active():
        result = function(*[trace.variable(array._spec) for array in arrays.values()])
    symbols = dict(zip(trace.variables, map(sym.var, arrays), strict=True))
    for step in trace.nodes:
        symbols[step] = apply(step.op, [symbols[source][index] for source, index in step.inputs])
    loaded = sym.load_json(symbols[result._entry[0]].tojson())
    np.testing.assert_array_equal(loaded.eval(**arrays)[0].asnumpy(), function(*arrays.values()).asnumpy())


def test_an_operator_without_a_saved_form_leaves_the_old_file(tmp_path):
    (tmp_path / "net.json").write_text("old")
    with pytest.raises(mx.MXNetError, match="_relu_slope"):
        relu_slope(sym.var("a"), sym.var("b")).save(tmp_path / "net.json")
    assert (tmp_path / "net.json").read_text() == "old"


@pytest.mark.parametrize("name", ["topk", "sort", "argsort"])
def test_an_axis_of_none_is_not_saved_as_the_default(name):
    graph, values = getattr(sym, name)(sym.var("x"), axis=None), nd.array([[3, 1], [0, 2]])
    (result,) = sym.load_json(graph.tojson()).eval(x=values)
    assert result.asnumpy().tolist() == {"topk": [0], "sort": [0, 1, 2, 3], "argsort": [2, 1, 3, 0]}[name]


def test_a_graph_whose_arrays_could_not_be_addressed_is_refused():
    graph = sym.load_json(sym.broadcast_add(sym.var("a"), sym.var("b")).tojson())
    with pytest.raises(mx.MXNetError, match="more elements than can be addressed"):
        graph.infer_storage_type(a="default", b="default", shapes={"a": (2**40, 1), "b": (1, 2**40)})
