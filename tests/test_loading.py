"""Loading checks the whole file, and only then reads large arrays into their place."""

import itertools
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym
from nbtensor.gluon.contrib import estimator
from nbtensor.ndarray import streamed
from nbtensor.ndarray.files import read_file
from nbtensor.ndarray.streamed import source_of

SHAPE = 9000, 4
FORMS = ["dense", "every row", "some rows"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streamed, "BLOCK_ELEMENTS", 1000)


def table(form, seed=0, dtype="float32"):
    """An array that is large enough to be left in its file, and its values."""
    random = np.random.RandomState(seed)
    values = random.randint(1, 100, SHAPE).astype(dtype)
    if form == "some rows":
        values[random.rand(len(values)) < 0.3] = values[:300] = 0
    return nd.array(values, dtype=dtype).tostype("default" if form == "dense" else "row_sparse"), values


def parameters(stype="default", names=("a",)):
    params = gluon.ParameterDict()
    for name in names:
        params.get(name, shape=SHAPE, stype=stype)
    return params


def lookup(stype):
    return sym.MakeLoss(sym.Embedding(sym.var("data"), sym.var("weight", stype=stype), *SHAPE, sparse_grad=True))


def bound(module):
    module.bind([("data", (2,))])
    return module


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("is_initialized", [False, True])
@pytest.mark.parametrize("stype", ["default", "row_sparse", "csr"])
def test_gluon_takes_any_form(tmp_path, form, dtype, is_initialized, stype):
    saved, values = table(form, dtype=dtype)
    nd.save(tmp_path / "p", {"a": saved})
    assert source_of(read_file(tmp_path / "p", is_for_refill=True)["a"]) is not None
    params, contexts = parameters(stype), [mx.cpu(0), mx.cpu(1)]
    if is_initialized:
        params.initialize(mx.init.One(), contexts)
    held = params["a"].list_data() if is_initialized else None
    params.load(tmp_path / "p", contexts, cast_dtype=True)
    (tmp_path / "p").write_bytes(b"")
    first, second = held or params["a"].list_data()
    assert first.stype == stype and (stype != "row_sparse" or len(first.indices) == SHAPE[0])
    assert_array_equal(first.asnumpy(), values.astype("f"), strict=True)
    first[:] = 0
    assert_array_equal(second.asnumpy(), values)


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("store", [lambda: "local", mx.kv.create])
def test_a_module_takes_any_form_after_any_other(tmp_path, stype, store):
    module = bound(mx.mod.Module(lookup(stype), label_names=None, context=[mx.cpu(1), mx.cpu(0)]))
    module.init_params()
    module.init_optimizer(store())
    for seed, form in enumerate(itertools.chain(*itertools.product(FORMS, repeat=2))):
        saved, values = table(form, seed, ["float32", "float64"][seed % 2])
        nd.save(tmp_path / "p", {"arg:weight": saved})
        module.load_params(tmp_path / "p")
        (tmp_path / "p").write_bytes(b"")
        module.forward(mx.io.DataBatch([nd.array([400, 8999])]))
        assert_array_equal(module.get_outputs()[0].asnumpy(), values[[400, 8999]])
        module.save_params(tmp_path / "q")
        again = nd.load(tmp_path / "q")["arg:weight"]
        assert again.stype == stype and (stype == "default" or len(again.indices) == values.any(1).sum())
        assert_array_equal(again.asnumpy(), values.astype("f"), strict=True)


@pytest.mark.parametrize("form", FORMS)
def test_arrays_that_a_user_holds_do_not_become_a_modules_weights(tmp_path, form):
    saved, values = table(form)
    mx.model.save_checkpoint(tmp_path / "net", 1, lookup(saved.stype), {"weight": saved}, {})
    module, seen = mx.mod.Module.load(tmp_path / "net", 1, label_names=None), []
    held = module.get_params()[0]["weight"]
    callbacks = [mx.callback.do_checkpoint(tmp_path / "net"), lambda _, __, arg, ___: seen.append(arg["weight"])]
    data = mx.io.NDArrayIter(np.array([400, 8999]), batch_size=2)
    module.fit(data, eval_metric=mx.metric.Loss(), num_epoch=2, epoch_end_callback=callbacks)
    assert_array_equal(held.asnumpy(), values)
    assert_array_equal(seen[0].asnumpy(), mx.model.load_params(tmp_path / "net", 1)[0]["weight"].asnumpy())
    assert (seen[0].asnumpy() != seen[1].asnumpy()).sum() == 8


def test_a_subclass_decides_what_is_saved(tmp_path):
    class Doubling(mx.mod.Module):
        def get_params(self):
            return {"weight": 2 * super().get_params()[0]["weight"]}, {}

    module = bound(Doubling(lookup("default"), label_names=None))
    module.init_params(mx.init.One())
    module.save_params(tmp_path / "p")
    assert (nd.load(tmp_path / "p")["arg:weight"].asnumpy() == 2).all()


def test_a_sequence_of_modules_takes_all_or_nothing(tmp_path):
    last = sym.FullyConnected(sym.var("data"), sym.var("last_weight"), num_hidden=1, no_bias=True)
    chain = mx.mod.SequentialModule().add(mx.mod.Module(lookup("default"), label_names=None))
    bound(chain.add(mx.mod.Module(last, label_names=None), auto_wiring=True)).init_params(mx.init.One())
    saved, values = table("dense")
    nd.save(tmp_path / "p", {"arg:weight": saved, "arg:last_weight": nd.zeros((1, 5))})
    with pytest.raises(mx.MXNetError, match="last_weight"):
        chain.load_params(tmp_path / "p")
    assert (chain.get_params()[0]["weight"].asnumpy() == 1).all()
    nd.save(tmp_path / "p", {"arg:weight": saved, "arg:last_weight": nd.zeros((1, 4))})
    chain.load_params(tmp_path / "p")
    chain.save_params(tmp_path / "q")
    assert_array_equal(nd.load(tmp_path / "q")["arg:weight"].asnumpy(), values)


def with_last_rows(content, *rows):
    """A file of the arrays `a` and `b`, with other numbers for the last rows of `b`."""
    end = len(content) - 26
    return content[: end - 8 * len(rows)] + struct.pack(f"<{len(rows)}q", *rows) + content[end:]


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_fault_at_the_end_of_the_file_changes_nothing(tmp_path, form):
    path, params = tmp_path / "p", parameters(names="ab")
    params.initialize(mx.init.One())
    nd.save(path, {"a": table("dense")[0], "b": nd.ones((9001, 4))})
    misshapen = path.read_bytes()
    nd.save(path, {"a": table("dense")[0], "b": table(form)[0]})
    good = path.read_bytes()
    faults = [good[:-1], good[:-100], good[:200_000], good + b"\0", good[:-1] + b"c", misshapen]
    for content in [*faults, with_last_rows(good, 9000), with_last_rows(good, -1)]:
        path.write_bytes(content)
        with pytest.raises(mx.MXNetError, match=str(path)):
            params.load(path)
        assert all((param.data().asnumpy() == 1).all() for param in params.values())


def test_unsorted_rows_are_sorted(tmp_path):
    path, params, (saved, values) = tmp_path / "p", parameters(names="ab"), table("every row")
    nd.save(path, {"a": saved, "b": saved})
    path.write_bytes(with_last_rows(path.read_bytes(), 8999, 8998))
    params.load(path)
    assert_array_equal(params["b"].data().asnumpy(), values[[*range(8998), 8999, 8998]])


def test_tied_parameters_are_compared_to_the_last_row(tmp_path):
    net, (saved, values) = gluon.nn.Sequential(), table("some rows")
    net.add(gluon.nn.Embedding(*SHAPE), gluon.nn.Embedding(*SHAPE))
    net[1].share_parameters(net[0].collect_params())
    nd.save(tmp_path / "p", {"0.weight": saved, "1.weight": nd.array(values)})
    net.load_parameters(tmp_path / "p")
    assert_array_equal(net[1].weight.data().asnumpy(), values)
    values[-1, -1] += 1
    nd.save(tmp_path / "p", {"0.weight": saved, "1.weight": nd.array(values)})
    with pytest.raises(mx.MXNetError, match="tied"):
        net.load_parameters(tmp_path / "p")


def test_a_file_that_is_written_to_after_its_check_is_noticed(tmp_path):
    nd.save(tmp_path / "p", [table("dense")[0]])
    (left,) = read_file(tmp_path / "p", is_for_refill=True)
    with open(tmp_path / "p", "r+b") as file:
        file.write(b"other")
    os.utime(tmp_path / "p", (0, 0))  # the clock may not have ticked
    with pytest.raises(mx.MXNetError, match="written to while"):
        left.asnumpy()


@pytest.mark.parametrize("form", FORMS)
def test_large_state_is_restored_whole_or_not_at_all(tmp_path, form):
    def stepped(seed):
        store = mx.kv.create()
        store.init(0, table(form)[0])
        store.set_optimizer(mx.optimizer.Adam())
        store.push(0, table("some rows", seed)[0])
        return store

    source, target, path = stepped(1), stepped(2), tmp_path / "s"
    source.save_optimizer_states(path)
    good, before = path.read_bytes(), target._updater.get_states()
    path.write_bytes(good[:-5] + bytes([good[-5] ^ 1]) + good[-4:])
    with pytest.raises(mx.MXNetError, match="damaged"):
        target.load_optimizer_states(path)
    assert target._updater.get_states() == before != good
    path.write_bytes(good)
    target.load_optimizer_states(path)
    path.write_bytes(b"")
    assert target._updater.get_states() == good


def test_a_resume_with_damaged_states_leaves_the_weights(tmp_path):
    def fit(net):
        saver = estimator.CheckpointHandler(tmp_path, resume_from_checkpoint=True)
        loop = estimator.Estimator(net, gluon.loss.L2Loss(), initializer=mx.init.One())
        loop.fit([(nd.ones((2, 3)), nd.zeros(2))], epochs=1, event_handlers=[saver])

    fit(gluon.nn.Dense(1, in_units=3))
    next(tmp_path.glob("*.states")).write_bytes(b"")
    net = gluon.nn.Dense(1, in_units=3)
    with pytest.raises(mx.MXNetError, match="empty"):
        fit(net)
    assert net.weight.data().asnumpy().tolist() == [[1, 1, 1]]


def test_a_gradient_that_needs_the_old_values_is_refused(tmp_path):
    params = parameters()
    params.initialize()
    params.save(tmp_path / "p")
    with autograd.record():
        loss = params["a"].data().square()
    params.load(tmp_path / "p")
    with pytest.raises(mx.MXNetError, match="modified in place"):
        loss.backward()


def test_a_file_for_another_reader_is_named_as_such(tmp_path):
    trainer = gluon.Trainer([], "sgd")
    nd.save(tmp_path / "arrays", nd.ones(1))
    trainer.save_states(tmp_path / "optimizer state")
    sym.var("x").save(tmp_path / "symbol")
    (tmp_path / "LFS pointer").write_text("version 1\noid sha256:0\n")
    for own, load in {"arrays": nd.load, "optimizer state": trainer.load_states, "symbol": sym.load}.items():
        for path in set(tmp_path.iterdir()) - {tmp_path / own}:
            with pytest.raises(mx.MXNetError, match=f"looks like .*{path.name}"):
                load(path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("family", ["gluon", "estimator", "module", "row_sparse_module"])
def test_no_route_holds_a_table_twice(tmp_path, family):
    rows = 2_000_000
    table_megabytes = rows * 32 * 4 / 1e6
    for stage in ["resumed"] if family == "estimator" else ["running", "fresh"]:
        command = [sys.executable, Path(__file__).with_name("memory_routes.py"), f"{family}_{stage}", str(rows)]
        peak = int(subprocess.check_output([*command, tmp_path], timeout=240).split()[-1])
        assert 3 * table_megabytes < peak < 1.1 * 3 * table_megabytes + 150, stage
