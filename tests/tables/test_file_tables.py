"""A table in a file trains as one in memory does, and nothing takes it out of its file."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import nn
from nbtensor.tables import read_ahead
from nbtensor.tables.mapped import Mapping, mapping_of

ROWS, WIDTH = 600, 32  # more elements than a load reads at once
IDS = np.random.RandomState(0).randint(0, ROWS, (6, 20, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table"


def ready(path, optimizer="adam", kind=nn.Embedding, dtype="float32", **options):
    mx.random.seed(0)
    table = kind(ROWS, WIDTH, dtype=dtype, sparse_grad=True, path=path)
    table.initialize(mx.init.Normal(1))
    return table, gluon.Trainer(table.collect_params(), optimizer, {"learning_rate": 0.1, **options})


def learn(table, trainer, batches=IDS):
    for batch in batches:
        with autograd.record():
            loss = table(nd.array(batch, dtype="int64")).square()
        loss.backward()
        trainer.step(1)


def on_disk(path, dtype="float32"):
    return np.fromfile(path, dtype, offset=4096).reshape(-1, WIDTH)


def values(table):
    return table.weight.data().asnumpy()


def arrays_in(state):
    return [x for item in state for x in arrays_in(item)] if type(state) is tuple else [state] * (state is not None)


def is_state_in_files(trainer):
    return {mapping_of(array) is not None for array in arrays_in(trainer._updater.states[0])} == {True}


def in_fork(action):
    """What `action` returns in a forked process, or the message of its error."""
    context = multiprocessing.get_context("fork")
    near, far = context.Pipe()

    def run():
        try:
            far.send(action())
        except Exception as error:
            far.send(str(error))

    (child := context.Process(target=run)).start()
    child.join()
    return near.recv() if near.poll() else child.exitcode


class OwnState(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return nd.ones(weight.shape)

    def update(self, index, weight, grad, state):
        state += grad.tostype("default").square()
        weight -= grad.tostype("default") / state


@pytest.mark.parametrize("optimizer", ["adam", "groupadagrad", "rmsprop", "lamb", "dcasgd", "ownstate"])
def test_it_trains_and_resumes_like_a_table_in_memory(optimizer, path, tmp_path, monkeypatch):
    monkeypatch.setitem(mx.optimizer.Optimizer.opt_registry, "ownstate", OwnState)
    (table, trainer), (plain, reference) = ready(path, optimizer), ready(None, optimizer)
    learn(table, trainer, IDS[:3])
    assert is_state_in_files(trainer) and os.listdir(tmp_path) == ["table"]
    trainer.save_states(tmp_path / "states")
    table, trainer = ready(path, optimizer)
    trainer.load_states(tmp_path / "states")
    assert is_state_in_files(trainer)
    learn(table, trainer, IDS[3:])
    learn(plain, reference)
    assert_array_equal(on_disk(path), values(plain))


@pytest.mark.slow
def test_a_master_copy_is_in_a_file_too(path):
    pairs = [ready(where, dtype="float16", multi_precision=True) for where in (path, None)]
    for pair in pairs:
        learn(*pair)
    assert is_state_in_files(pairs[0][1])
    assert_array_equal(on_disk(path, "float16"), values(pairs[1][0]))


@pytest.mark.parametrize("form", ["ids", "bags", "csr"])
@pytest.mark.parametrize("route", ["eager", "hybridized", pytest.param("compiled", marks=pytest.mark.slow)])
def test_every_route_asks_for_the_pages_of_its_rows(route, form, path, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(read_ahead, "SMALLEST_TABLE", 0)
    monkeypatch.setattr(read_ahead, "_waits_before", type("NothingKnown", (dict,), {"get": lambda *_: -(10**9)})())
    monkeypatch.setattr(Mapping, "request_bytes", lambda *request: asked.append(request))
    results = []
    for where in (None, path):
        table, trainer = ready(where, "adagrad", nn.Embedding if form == "ids" else nn.EmbeddingBag)
        table.hybridize(route == "hybridized")
        step = trainer.compile(lambda batch, table=table: table(batch).square())
        for ids in IDS[:, :1]:
            asked.clear()
            batch = nd.array(ids, dtype="int64")
            batch = nd.one_hot(batch, ROWS).sum(1).tostype("csr") if form == "csr" else batch
            if route == "compiled":
                step(batch, batch_size=1)
            else:
                with autograd.record():
                    loss = table(batch).square()
                loss.backward()
                trainer.step(1)
        results.append(values(table))
    assert_allclose(on_disk(path), results[0], atol=1e-6)
    for array, start in ((table.weight.data(), 4096), (trainer._updater.states[0], 0)):
        pages = {page for of, *span in asked if of is mapping_of(array) for page in range(*span, 4096)}
        assert pages == {start + row * 4 * WIDTH // 4096 * 4096 for row in ids.flat}
    if route == "compiled":
        assert "Updates, replayed natively" in step.explain() and "From Python: read_ahead" in step.explain()
    else:
        files = table.export(tmp_path / "model")
        assert "read_ahead" not in mx.sym.load(files[0]).tojson()
        assert_array_equal(*[x.asnumpy() for x in nd.load(files[1]).values()], results[1])
    if form != "csr":
        with pytest.raises(IndexError):
            table(nd.array([[ROWS, -5, 0]], dtype="int64"))


@pytest.mark.slow
def test_a_small_table_compiles_with_no_python(path):
    table, trainer = ready(path, "adagrad")
    step = trainer.compile(lambda batch: table(batch).square())
    step(nd.array(IDS[0, :1], dtype="int64"), batch_size=1)
    assert "From Python" not in step.explain()


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_setting_and_loading_write_into_the_file(stype, path, tmp_path):
    wanted = np.random.RandomState(1).randn(ROWS, WIDTH) * (np.arange(ROWS) % 50 > 0)[:, None]
    nd.save(tmp_path / "saved", {"weight": nd.array(wanted, dtype="float64").tostype(stype)})
    for _ in ("creates the file", "overwrites it"):
        table = nn.Embedding(ROWS, WIDTH, path=path)
        table.load_parameters(tmp_path / "saved", cast_dtype=True)
        assert_array_equal(on_disk(path), wanted.astype("float32"))
        table.weight.set_data(nd.array(2 * wanted).tostype(stype))
        assert_array_equal(on_disk(path), 2 * wanted.astype("float32"))
    table.weight.data()[3] = 5
    table.weight.flush()
    table.save_parameters(tmp_path / "saved")
    assert_array_equal(nd.load(tmp_path / "saved")["weight"].asnumpy(), on_disk(path))
    assert (on_disk(path)[3] == 5).all()


def test_force_reinit_draws_into_the_same_file_or_changes_nothing(path):
    (table, trainer), (other, _) = ready(path, "sgd"), ready(path)
    learn(table, trainer)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="cannot fill"):
        table.initialize(mx.init.Constant([1, 2]), force_reinit=True)
    assert path.read_bytes() == before
    table.initialize("ones", force_reinit=True)
    learn(table, trainer, [[4]])
    assert_allclose(values(other), 1 - 0.2 * (np.arange(ROWS) == 4)[:, None] * np.ones(WIDTH), 1e-6)


def test_the_path_does_not_follow_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = nn.Embedding(ROWS, WIDTH, path="table")
    monkeypatch.chdir(tmp_path.parent)
    table.initialize("ones")
    table.reset_ctx(mx.cpu(1))
    table.weight.data(mx.cpu(1))[:] = 2
    assert (on_disk(tmp_path / "table") == 2).all()


@pytest.mark.parametrize(
    "action, cause",
    [
        (lambda net, saved: net.cast("float64"), "cannot be cast"),
        (lambda net, saved: net.load_parameters(saved, cast_dtype=True, dtype_source="saved"), "cannot be cast"),
        (lambda net, saved: net.load_parameters(saved, [mx.cpu(0), mx.cpu(1)], cast_dtype=True), "one CPU"),
        (lambda net, saved: net.reset_ctx([mx.cpu(0), mx.cpu(1)]), "one CPU"),
        (lambda net, saved: net.initialize(ctx=[mx.cpu(0), mx.cpu(1)], force_reinit=True), "one CPU"),
        (lambda net, saved: net[1].weight._check_change(contexts=[mx.gpu(0)]), "one CPU"),
        (lambda net, saved: copy.deepcopy(net), "cannot be copied"),
        (lambda net, saved: pickle.dumps(net), "cannot be copied"),
        (lambda net, saved: net[1].share_parameters(ready(None)[0].params), "cannot be replaced"),
        (lambda net, saved: nn.Embedding(ROWS, WIDTH, path=saved, params=ready(None)[0].params), "cannot be replaced"),
        (lambda net, saved: nn.Embedding(ROWS, WIDTH, path=saved, sparse_grad=False), "sparse_grad=True"),
        (
            lambda net, saved: gluon.Trainer(net.collect_params(), "sgd", kvstore=Distributed("local")),
            "lives in a file",
        ),
        (lambda net, saved: net.save_parameters(net[1].weight.path), "table in use"),
    ],
)
def test_what_would_leave_the_file_is_refused_and_changes_nothing(action, cause, path, tmp_path):
    net = nn.HybridSequential()
    net.add(nn.Dense(2, in_units=2, use_bias=False), nn.Embedding(ROWS, WIDTH, path=path))
    net.initialize("ones")
    arrays = [parameter.data() for parameter in net.collect_params().values()]
    nd.save(tmp_path / "saved", {f"{at}.weight": nd.zeros(x.shape, dtype="float64") for at, x in enumerate(arrays)})
    with pytest.raises(ValueError, match=cause):
        action(net, tmp_path / "saved")
    for parameter, array in zip(net.collect_params().values(), arrays, strict=True):
        assert parameter.data() is array and (array.asnumpy() == 1).all()
    assert (on_disk(path) == 1).all()


class Distributed(mx.kv.KVStore):
    """Is refused before MPI would start."""

    type = "dist_sync"


def test_saving_asks_for_every_page_ahead(path, tmp_path, monkeypatch):
    table, trainer = ready(path, "adagrad")
    learn(table, trainer)
    asked, size = [], 4 * ROWS * WIDTH
    monkeypatch.setattr(Mapping, "request_bytes", lambda mapping, *span: asked.append(span))
    table.save_parameters(tmp_path / "params")
    trainer.save_states(tmp_path / "states")
    assert asked == [(4096, 4096 + 2 * size), (0, 2 * size)]


def test_a_hybridized_product_follows_the_writes_of_another_process(path):
    scores = nn.Dense(ROWS, in_units=WIDTH, use_bias=False)
    scores.share_parameters(ready(path)[0].params).hybridize()
    scores(queries := nd.ones((16, WIDTH)))
    assert in_fork(lambda: ready(path)[0].weight.set_data(nd.ones((ROWS, WIDTH)))) is None
    assert (scores(queries).asnumpy() == WIDTH).all()


def test_states_are_not_saved_over_the_table(path):
    with pytest.raises(ValueError, match="table in use"):
        ready(path)[1].save_states(path)


def test_layers_on_one_file_notice_each_others_writes(path):
    (table, trainer), (other, _), sharing = ready(path), ready(path), nn.Embedding(ROWS, WIDTH, sparse_grad=True)
    sharing.share_parameters(table.params)
    with autograd.record():
        loss = other.weight.data().square()
    learn(sharing, trainer)
    assert_array_equal(values(other), values(table))
    with pytest.raises(mx.MXNetError, match="modified in place"):
        loss.backward()


def test_one_process_trains_while_others_read(path):
    table, trainer = ready(path)
    learn(table, trainer)
    before = values(table)
    assert in_fork(lambda: float(values(ready(path)[0]).sum())) == before.sum()
    assert "another process" in in_fork(lambda: learn(*ready(path)))
    assert "another process" in in_fork(lambda: ready(path)[0].weight.set_data(0 * before))
    assert "forked" in in_fork(lambda: learn(table, trainer))
    dataset = gluon.data.SimpleDataset(range(4)).transform(lambda row: table(nd.array([row]))[0])
    assert_array_equal(next(iter(gluon.data.DataLoader(dataset, 4, num_workers=1))).asnumpy(), before[:4])
    assert_array_equal(on_disk(path), before)
    trainer = None
    assert in_fork(lambda: learn(*ready(path))) is None
    assert (values(table) != before).any()


def test_a_removed_file_is_not_trained(path):
    pair = ready(path)
    path.unlink()
    with pytest.raises(mx.MXNetError, match="removed or replaced"):
        learn(*pair)


def test_a_read_only_file_serves_and_refuses_writes(path):
    before = values(ready(path)[0])
    path.chmod(0o444)
    table, trainer = ready(path)
    for active in (False, True):
        table.hybridize(active)
        assert_array_equal(table(nd.array(IDS)).asnumpy(), before[IDS])
    weight = table.weight
    for write in (lambda: learn(table, trainer), lambda: weight.set_data(before), lambda: weight.data().__imul__(2)):
        with pytest.raises(mx.MXNetError, match="read-only"):
            write()
    assert_array_equal(on_disk(path), before)


def test_a_table_that_a_failed_load_has_barred_loads_again(path, tmp_path, monkeypatch):
    table, trainer = ready(path)
    table.save_parameters(tmp_path / "saved")
    before = values(table)
    learn(table, trainer)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Mapping, "request_bytes", lambda *_: 1 / 0)
        table.load_parameters(tmp_path / "saved")
    with pytest.raises(mx.MXNetError, match="load them again"):
        table.save_parameters(tmp_path / "other")
    table.load_parameters(tmp_path / "saved")
    assert_array_equal(on_disk(path), before)
    learn(table, trainer)
    assert (on_disk(path) != before).any()


@pytest.mark.slow
def test_nothing_brings_the_table_or_its_state_into_the_memory_of_the_process(tmp_path):
    script = """
        import resource, numpy as np, nbtensor as mx
        for rows in (1000, 400_000):  # the second has 98 MiB, and so has its state
            table = mx.gluon.nn.Embedding(rows, 64, path=f"{rows}.table")
            table.initialize(mx.init.Normal())
            trainer = mx.gluon.Trainer(table.collect_params(), "adagrad")
            for _ in range(2):
                with mx.autograd.record():
                    out = table(mx.nd.array(np.arange(0, rows, 100)))
                out.backward()
                trainer.step(1)
                if _ == 0:
                    table.save_parameters("params"), trainer.save_states("states")
                    table.initialize(force_reinit=True)
                    table.load_parameters("params"), trainer.load_states("states")
            used = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) << 10
            resource.setrlimit(resource.RLIMIT_DATA, (used + (64 << 20), -1))
        try:
            table.weight.data().asnumpy()
        except MemoryError:
            print("limited")"""
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "limited\n", done.stderr
