import csv
import io
import json

import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd, profiler, sym
from nbtensor.gluon import nn
from nbtensor.profiler.recorder import Recorder
from nbtensor.profiler.timeline import as_table
from nbtensor_ops import launcher


@pytest.fixture(autouse=True)
def fresh_profiler(tmp_path):
    profiler.set_config(filename=tmp_path / "trace.json")
    yield
    profiler.dumps(reset=True)
    profiler.dump()
    profiler.set_config()


def memory():
    return {row["Attribute Name"]: row for row in csv.DictReader(io.StringIO(profiler.dumps(format="csv")))}


def sizes():
    return {name: int(row["Requested Size"]) for name, row in memory().items()}


def counts():
    return {name: row["Count"] for name, row in json.loads(profiler.dumps(format="json"))["Time"]["operator"].items()}


def network(hybridize):
    net, head = nn.HybridSequential(), nn.HybridSequential()
    head.add(nn.Dense(5, use_bias=False))
    net.add(nn.Embedding(100, 4, sparse_grad=True), head)
    net.initialize()
    net.hybridize(hybridize)
    return net


@pytest.mark.parametrize("hybridize", [False, True])
def test_blocks_are_attributed_by_path(hybridize):
    net, ids = network(hybridize), nd.array([[1, 2, 2]] * 2)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9})
    profiler.set_state("run")
    for _ in range(3):
        with autograd.record():
            out = net(ids)
        out.backward()
        trainer.step(1)
    expected = {
        "in_arg:0.weight": 100 * 4 * 4,
        "arg_grad:0.weight": 2 * (4 * 4 + 8),
        "in_arg:1.0.weight": 5 * 12 * 4,
        "arg_grad:1.0.weight": 5 * 12 * 4,
        "optimizer_state:1.0.weight:0": 5 * 12 * 4,
        "activation:0:Embedding": 6 * 4 * 4,
        "activation:1.0:FullyConnected": 2 * 5 * 4,
        "activation_grad:0:_scatter_rows": 2 * (4 * 4 + 8),
    }
    assert {name: sizes().get(f"HybridSequential:{name}") for name in expected} == expected
    assert [name for name in sizes() if not name.startswith("HybridSequential:")] == ["imperative:activation:_full"]
    assert counts()["Embedding"] == 3


def test_executors_are_attributed_by_node_and_traced(tmp_path):
    executor = sym.FullyConnected(sym.var("x"), num_hidden=3, no_bias=True, name="fc").simple_bind(mx.cpu(), x=(2, 4))
    profiler.set_state("run")
    with profiler.scope("=model"), profiler.Domain("mine").new_task("step"):
        executor.forward(True)
        executor.backward()
    expected = {"in_arg:x": 32, "in_arg:fc_weight": 48, "arg_grad:fc_weight": 48, "activation:fc:FullyConnected": 24}
    assert {name: sizes().get(f"'=model:Executor:{name}") for name in expected} == expected
    text = profiler.dumps(format="csv")
    profiler.dump()
    assert next(tmp_path.glob("*.csv")).read_text() == text
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    dots, step = [event for event in events if event["name"] in ("FullyConnected", "dot")], events[-1]
    assert [event["args"]["pass"] for event in dots] == ["forward", "backward", "backward"]
    assert all(event["args"]["place"] == "=model:Executor:fc" for event in dots)
    assert step["ts"] <= dots[0]["ts"] < dots[-1]["ts"] + dots[-1]["dur"] <= step["ts"] + step["dur"]


@pytest.mark.skipif(not launcher.IS_NATIVE, reason="only the C launcher has a pool")
@pytest.mark.parametrize("count", [257, 1000, 4096, 70001])
def test_actual_size_and_reuse_agree_with_the_pool(count):
    x = nd.ones(count)
    profiler.set_state("run")
    live = launcher.pool_statistics()[0]
    y = x.exp()
    taken = launcher.pool_statistics()[0] - live
    del y
    x.sqrt()
    first, second = (memory()[f"imperative:activation:{name}"] for name in ("exp", "sqrt"))
    assert (int(first["Actual Size"]), first["Reuse?"], second["Reuse?"]) == (taken, "0", "1")


def test_nothing_is_observed_once_stopped_or_while_paused(monkeypatch):
    net, ids = network(True), nd.ones((1, 2))
    profiler.set_state("run")
    net(ids).exp()
    profiler.pause()
    ids.sqrt()
    profiler.resume()
    ids.exp()
    profiler.set_state("stop")
    assert counts()["exp"] == 2
    assert "sqrt" not in counts()
    for method in ("_record", "call_block", "observed_instructions"):
        monkeypatch.delattr(Recorder, method)
    assert net(ids).exp().shape == (1, 5)


def test_kinds_can_be_left_out_and_the_table_is_sorted(tmp_path):
    profiler.set_config(filename=tmp_path / "t.json", profile_symbolic=False, profile_memory=False)
    net, ids = network(True), nd.ones((1, 2))
    net(ids)
    profiler.set_state("run")
    net(ids).exp().sqrt().sqrt()
    assert [line.split()[:2] for line in profiler.dumps(sort_by="count").splitlines()[3:]] == [
        ["sqrt", "2"],
        ["exp", "1"],
    ]
    assert not memory()


def test_the_table_prints_names_as_they_are():
    row = {"Count": 12345678, "Total": 3.0, "Min": 1e-5, "Max": 2.0, "Avg": 1.5}
    rows = [line.split() for line in as_table({"tasks": {"1e5": row, "007": row}}).splitlines()[3:]]
    assert rows == [[name, "12345678", "3.0000", "0.0000", "2.0000", "1.5000"] for name in ("1e5", "007")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: profiler.set_state("go"), "state"),
        (lambda: profiler.set_config(filename="no/such/folder/p.json"), "folder"),
        (lambda: profiler.dumps(sort_by="name"), "sort_by"),
        (lambda: profiler.Event("e").stop(), "started"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call()


def test_a_counter_leaves_out_what_json_cannot_hold(tmp_path):
    profiler.set_state("run")
    counter = profiler.Domain("run").new_counter("loss", 3)
    for value in ("inf", "-inf", "nan", "0.5"):
        counter.set_value(float(value))
    profiler.dump()
    events = json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]
    assert [event["args"]["loss"] for event in events] == [3, 0.5]
