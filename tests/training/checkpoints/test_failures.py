"""Interrupted saves and loads, full disks, and damaged folders."""

import errno
import itertools
import os
import resource
import shutil
import signal
import threading

import numpy as np
import pytest

import nbtensor as mx
from checkpoint_runs import Run, assert_holds, everything, sizes
from interruption import interrupt, interrupted_everywhere
from nbtensor.gluon import checkpoints
from nbtensor.optimizer import archive
from nbtensor.training.checkpoints import row_files
from nbtensor.training.checkpoints.folder import INDEX_NAME
from nbtensor.training.checkpoints.tracking import Tracker
from nbtensor_bench.tables.checkpoints import checkpoint_share, killed_saves

# Every line would take minutes, so the slow tier tries a share of them.
strides = pytest.mark.parametrize("stride", [67, pytest.param(17, marks=pytest.mark.slow)])


@pytest.fixture
def saved(tmp_path):
    """A run whose folder has a full save and a later one."""
    run = Run().step(50)
    run.save(tmp_path / "run")
    run.step(50, 1).save(tmp_path / "run", "old")
    return run, tmp_path / "run"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@strides
def test_an_interrupted_save_leaves_the_old_checkpoint_or_the_new(saved, stride):
    (run, folder), twin, outcomes = saved, Run(), set()
    for moment in itertools.count(0, stride):
        states = {"old": everything(run.trainer), "new": everything(run.step(20, moment).trainer)}
        was_reached = interrupt(lambda: run.save(folder, "new"), moment, KeyboardInterrupt)
        outcomes.add(outcome := twin.load(folder))
        assert everything(twin.trainer) == states[outcome]
        run.step(20, moment + 1).save(folder, "old")
        if not was_reached:
            break
    assert outcomes == {"old", "new"}
    assert_holds(folder, run, twin)


@strides
def test_an_interrupted_load_changes_all_or_nothing(saved, stride):
    (run, folder), changed = saved, set()
    for moment in itertools.count(0, stride):
        twin = Run().step(5) if moment % 2 else Run()
        before = everything(twin.trainer)
        was_reached = interrupt(lambda twin=twin: twin.load(folder), moment, KeyboardInterrupt)
        changed.add([before, everything(run.trainer)].index(everything(twin.trainer)))
        if not was_reached:
            break
    assert changed == {0, 1}


def test_an_interrupted_tracker_neither_breaks_nor_misses_later_writes():
    def prepare():
        tracker, group = Tracker(), {"weight": mx.nd.zeros((1000, 8))}
        tracker.restart([group])
        return lambda: tracker.restart([group]), (tracker, group)

    for tracker, group in interrupted_everywhere(prepare, KeyboardInterrupt):
        group["weight"][:] = 1
        assert tracker.restart([group]).marks == {}


def test_a_load_that_cannot_end_bars_the_model_and_keeps_its_memory(saved, monkeypatch):
    (run, folder), twin = saved, Run()
    memory = twin.param.data()._data

    def fail(*_):
        raise OSError(errno.EIO, "the disk is gone")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "arrays_to_fill", fail)
        with pytest.raises(OSError, match="disk is gone"):
            twin.load(folder)
    for use in (twin.param.data().asnumpy, lambda: twin.save(folder)):
        with pytest.raises(mx.MXNetError, match="load them again"):
            use()
    assert_holds(folder, run, twin)
    assert twin.param.data()._data is memory


@pytest.mark.parametrize(("limit", "rows"), [(5000, 1000), (500, 1)], ids=["rows", "index"])
def test_a_full_disk_leaves_the_folder_as_it_was(saved, limit, rows):
    run, folder = saved
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    run.step(rows, 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(OSError, match=str(folder)):
            run.save(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before
    run.step(5, 3).save(folder)
    assert_holds(folder, run, Run())


def test_there_is_no_checkpoint_until_the_first_save_has_ended(tmp_path, monkeypatch):
    run, finish = Run(), row_files.RowWriter.finish

    def copy_as_if_killed(writer):
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        return finish(writer)

    with monkeypatch.context() as patch:
        patch.setattr(row_files.RowWriter, "finish", copy_as_if_killed)
        run.save(tmp_path / "run")
    for folder in (tmp_path / "killed", tmp_path / "absent", tmp_path):
        with pytest.raises(FileNotFoundError):
            run.load(folder)
    run.save(tmp_path / "killed")
    assert len(sizes(tmp_path / "killed")) == 2 and not (tmp_path / "absent").exists()


DAMAGES = {
    "flipped": lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:],
    "cut": lambda data: data[:-1],
    "empty": lambda data: b"",
    "longer": lambda data: data + b"\n",
    "missing": None,
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("which", range(3))
def test_damage_is_named_and_the_next_save_mends_it(saved, damage, which):
    (run, folder), twin = saved, Run().step(5)
    path, before = sorted(folder.iterdir(), key=os.path.getsize)[which], everything(twin.trainer)
    path.unlink() if damage is None else path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{folder} is {'damaged' if damage else 'incomplete'}: .*{path.name}"):
        twin.load(folder)
    assert everything(twin.trainer) == before
    run.save(folder)
    assert_holds(folder, run, twin)
    assert len(sizes(folder)) == 2


def test_a_newer_checkpoint_is_neither_loaded_nor_overwritten(saved):
    run, folder = saved
    archive.write_file(folder / INDEX_NAME, {"checkpoint_version": 2})
    before = contents(folder)
    for use in (run.load, run.save):
        with pytest.raises(ValueError, match="newer nbtensor: it has format version 2"):
            use(folder)
    assert contents(folder) == before


def test_other_files_and_permissions_are_kept(saved):
    run, folder = saved
    (row_file, *_), kept = folder.glob("*.rows"), {}
    for name in ("notes.txt", "model.rows", f"{row_file.name}.bak", f"{INDEX_NAME}.old", "checkpoint.json"):
        kept[name] = (folder / name).write_bytes(name.encode()) and name.encode()
    (folder / INDEX_NAME).chmod(0o600)
    run.step(2000).save(folder)
    assert kept.items() <= contents(folder).items() and not row_file.exists()
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir() if path.name not in kept} == {0o600}


def test_a_signal_handler_may_save_while_a_save_is_under_way(saved, monkeypatch):
    (run, folder), finish, signals = saved, row_files.RowWriter.finish, [signal.SIGTERM]

    def finish_after_signal(writer):
        if signals:
            signal.raise_signal(signals.pop())
        return finish(writer)

    monkeypatch.setattr(row_files.RowWriter, "finish", finish_after_signal)
    previous = [signal.signal(x, lambda *_: run.save(folder, "handler")) for x in (signal.SIGTERM, signal.SIGUSR1)]
    try:
        run.step(5).save(folder)
        assert run.load(folder) == "handler"
        signals.append(signal.SIGUSR1)  # this one is not put off
        with pytest.raises(mx.MXNetError, match="interrupted a save"):
            run.step(5).save(folder)
    finally:
        signal.signal(signal.SIGTERM, previous[0]), signal.signal(signal.SIGUSR1, previous[1])
    run.save(folder)
    assert_holds(folder, run, Run())


def test_saves_and_loads_at_the_same_time_see_whole_checkpoints(tmp_path):
    writers, reader = [Run(), Run()], Run()

    def keep_saving(run, first):
        for value in range(first, first + 15):
            run.param.data()[:] = value
            run.save(tmp_path, value)

    keep_saving(reader, 0)
    threads = [threading.Thread(target=keep_saving, args=pair) for pair in zip(writers, (100, 200), strict=True)]
    [thread.start() for thread in threads]
    while any(thread.is_alive() for thread in threads):
        value = reader.load(tmp_path)
        np.testing.assert_array_equal(reader.param.data().asnumpy(), value)
    assert reader.load(tmp_path) in (114, 214)


@pytest.mark.slow
def test_the_benchmarks_find_small_saves_that_survive_kills():
    assert 0.01 < checkpoint_share(0.01)["share"] < 0.03
    outcome = killed_saves(0.1, kills=30)
    assert outcome["consistent"] == outcome["kills"] == 30 and outcome["largest_folder_share"] < 3.1
