"""Whatever stops a save or a load, files and parameters that belong together stay together."""

import itertools
import os
import random
import shutil
import signal
import sys

import numpy as np
import pytest

import nbtensor as mx
from interruption import ERRORS, interrupted_everywhere
from nbtensor import gluon, nd, sym
from nbtensor.core.errors import FormatError
from nbtensor.gluon.contrib import estimator
from nbtensor.ndarray import file_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore::ResourceWarning")


def graph(version):
    return sym.MakeLoss(sym.FullyConnected(sym.var("data"), num_hidden=version, name="fc"), name="loss")


def trained(module, version):
    module.bind([("data", (1, 2))])
    module.init_params(mx.init.Constant(version))
    module.init_optimizer(optimizer="adam")
    module.forward_backward(mx.io.DataBatch([nd.ones((1, 2))], bucket_key=2))
    module.update()
    return module


def module_saver(version):
    module = trained(mx.mod.Module(graph(version), label_names=None), version)
    return lambda folder: module.save_checkpoint(folder / "m", 0, save_optimizer_states=True)


def bucket_saver(version):
    module = trained(mx.mod.BucketingModule(lambda _: (graph(version), ["data"], None), version), version)
    return lambda folder: module.save_checkpoint(folder / "m", 0, save_optimizer_states=True)


def rnn_saver(version):
    return lambda folder: mx.rnn.save_rnn_checkpoint([], folder / "m", 0, graph(version), {"w": nd.ones(version)}, {})


def dense(version):
    net = gluon.nn.Dense(version, in_units=2, prefix="dense_")
    net.initialize(mx.init.Constant(version))
    net.hybridize()
    net(nd.ones((1, 2)))
    return net


def export_saver(version):
    net = dense(version)
    return lambda folder: net.export(folder / "m")


def estimator_saver(version):
    def save(folder):
        random.seed(0)  # a fork reseeds it, and a checkpoint holds its state
        loop = estimator.Estimator(dense(version), gluon.loss.L2Loss())
        saver = estimator.CheckpointHandler(folder, monitor=loop.train_metrics[0], save_best=True)
        loop.fit([(nd.ones((1, 2)), nd.zeros((1, version)))], epochs=1, event_handlers=[saver])

    return save


def visible(folder):
    """Each file's contents. Of a graph, whose nodes are numbered anew each time, only the layer's width."""
    files = {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}
    return {name: b'"num_hidden": "1"' in x if name.endswith(".json") else x for name, x in files.items()}


def before_and_after(saver, tmp_path):
    folder, save = tmp_path / "old", saver(2)
    folder.mkdir()
    saver(1)(folder)
    save(shutil.copytree(folder, tmp_path / "new"))
    old, new = visible(folder), visible(tmp_path / "new")
    assert sum(old.get(name) != content for name, content in new.items()) > 1

    def fresh_copy():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return shutil.copytree(folder, tmp_path / "run")

    return save, fresh_copy, old, new


def is_killed(action, moment):
    """Runs `action` in a child that is killed after its `moment`-th change to a folder."""
    if (child := os.fork()) == 0:
        changes = itertools.count()

        def hook(frame, event, function):
            is_change = event == "c_return" and function in (os.replace, os.unlink, os.fsync, os.open)
            if is_change and next(changes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.setprofile(hook)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.parametrize("saver", [module_saver, bucket_saver, rnn_saver, export_saver, estimator_saver])
def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path, saver):
    save, fresh_copy, old, new = before_and_after(saver, tmp_path)
    outcomes = set()
    for moment in itertools.count():
        folder = fresh_copy()
        if not is_killed(lambda folder=folder: save(folder), moment):
            break
        # What another library sees may be incomplete, but is never mixed.
        assert visible(folder).items() <= old.items() or visible(folder).items() <= new.items(), moment
        name = next(name for name in old if name.endswith(".json" if moment % 2 else ".params"))
        (sym.load if moment % 2 else nd.load)(folder / name)
        assert visible(folder) in (old, new), moment
        outcomes.add(visible(folder) == new)
        nd.save(folder / "other", [])
        assert len(os.listdir(folder)) == len(visible(folder)), moment
    assert outcomes == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("error", ERRORS)
def test_an_exception_at_any_line_leaves_the_old_checkpoint_or_the_new(tmp_path, monkeypatch, error):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    save, fresh_copy, old, new = before_and_after(module_saver, tmp_path)

    def prepare():
        folder = fresh_copy()
        return lambda: save(folder), folder

    for folder in interrupted_everywhere(prepare, error):
        assert visible(folder) in (old, new)
        nd.save(folder / "next", [])
        assert (folder / "next").exists()


def test_states_are_refused_beside_weights_that_were_saved_without_them(tmp_path):
    module = trained(mx.mod.Module(graph(1), label_names=None), 1)
    module.save_checkpoint(tmp_path / "m", 0, save_optimizer_states=True)
    early = mx.mod.Module.load(tmp_path / "m", 0, True, label_names=None)
    module.update()
    module.save_checkpoint(tmp_path / "m", 0)
    with pytest.raises(FormatError, match=r"m-0000\.states does not match"):
        mx.mod.Module.load(tmp_path / "m", 0, True, label_names=None)
    module.save_optimizer_states(tmp_path / "m-0000.states")
    os.utime(tmp_path / "m-0000.states", (0, 0))  # the clock may not have ticked
    mx.mod.Module.load(tmp_path / "m", 0, True, label_names=None)
    early.bind([("data", (1, 2))])
    with pytest.raises(mx.MXNetError, match="has changed since"):
        early.init_optimizer(optimizer="adam")


# ---- loading


def layer(name):
    return sym.FullyConnected(sym.var("data"), num_hidden=2, no_bias=True, name=name)


def block(value):
    net = gluon.nn.Sequential()
    net.add(*[gluon.nn.Dense(2, in_units=2, use_bias=False) for _ in range(2)])
    net.initialize(mx.init.Constant(value))
    return net.save_parameters, net.load_parameters


def started(module, value, kvstore="local"):
    module.bind([("data", (1, 2))])
    module.init_params(mx.init.Constant(value))
    module.init_optimizer(kvstore)
    return module.save_params, module.load_params


def module_with_store(value):
    return started(mx.mod.Module(layer("b")(data=layer("a")), label_names=None), value, mx.kv.create())


def chain(value):
    modules = mx.mod.SequentialModule()
    for name in "ab":
        modules.add(mx.mod.Module(layer(name), label_names=None), auto_wiring=True)
    return started(modules, value)


def saved_values(save, path):
    save(path)
    return np.unique([array.asnumpy() for array in nd.load(path).values()]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("largest_read_at_once", "error"), list(zip([0, 100], ERRORS, strict=True)))
@pytest.mark.parametrize("model", [block, module_with_store, chain])
def test_an_interrupted_load_sets_all_or_nothing(tmp_path, monkeypatch, model, largest_read_at_once, error):
    monkeypatch.setattr(file_rows, "_LARGEST_READ_AT_ONCE", largest_read_at_once)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    model(2)[0](tmp_path / "new")

    def prepare():
        save, load = model(1)
        return lambda: load(tmp_path / "new"), save

    outcomes = {tuple(saved_values(save, tmp_path / "p")) for save in interrupted_everywhere(prepare, error)}
    assert outcomes == {(1,), (2,)}


@pytest.mark.parametrize("model", [block, module_with_store, chain])
def test_a_load_that_cannot_finish_bars_the_model_until_the_next(tmp_path, monkeypatch, model):
    monkeypatch.setattr(file_rows, "_LARGEST_READ_AT_ONCE", 0)
    model(2)[0](tmp_path / "new")
    (save, load), reads, read = model(1), itertools.count(), os.preadv

    def failing_disk(*arguments):
        if next(reads):
            raise OSError("Input/output error")
        return read(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, "preadv", failing_disk)
        load(tmp_path / "new")
    for use in (lambda: save(tmp_path / "p"), lambda: save.__self__.forward(nd.ones((1, 2)))):
        with pytest.raises(mx.MXNetError, match="load them again"):
            use()
    load(tmp_path / "new")
    assert saved_values(save, tmp_path / "p") == [2]
