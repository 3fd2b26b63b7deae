"""Later saves are small, miss no write, and keep the folder bounded."""

import gc
import shutil

import numpy as np
import pytest

import nbtensor as mx
from checkpoint_runs import Run, assert_holds, bytes_saved, everything, sizes
from nbtensor import nd
from nbtensor.core.array import WATCHERS
from nbtensor.training.checkpoints import row_files, saving


@pytest.mark.parametrize(
    ("optimizer", "shape", "options"),
    [
        ("adam", (20_000, 16), {}),
        ("sgd", (200_000, 1), {}),
        ("sgd", (200_000, 1), {"dtype": "float16"}),
        ("adagrad", (20_000, 16), {"dtype": "float16", "multi_precision": True}),
        ("sgd", (20_000, 16), {"grad_stype": "default"}),
    ],
)
def test_a_hundredth_of_the_rows_costs_at_most_three_hundredths(tmp_path, optimizer, shape, options):
    run, resumed = Run(optimizer, shape, **options), Run(optimizer, shape, **options)
    full = bytes_saved(run.step(shape[0]), tmp_path)
    assert bytes_saved(run.step(shape[0] // 100, 1), tmp_path) <= 0.03 * full
    assert_holds(tmp_path, run, resumed)
    assert bytes_saved(resumed.step(shape[0] // 100, 2), tmp_path) <= 0.03 * full
    assert_holds(tmp_path, resumed, run)


def test_followed_rows_are_saved_without_reading_the_others(tmp_path, monkeypatch):
    run, resumed, read = Run().step(5), Run(), []
    run.save(tmp_path)
    resumed.load(tmp_path)
    monkeypatch.setattr(saving, "stacked_blocks", lambda *x: read.append(x) or row_files.stacked_blocks(*x))
    resumed.step(5, 1).save(tmp_path)
    resumed.step(5, 2).save(tmp_path)
    assert not read
    run.save(tmp_path)
    assert read


def lend(run):
    np.from_dlpack(run.param.data()[100:])[np.random.randint(100)] += 1


def load_states(run):
    run.trainer._updater.set_states(Run().step(7, 9).trainer._updater.get_states())


WRITES = {
    "row": lambda run: run.param.data().__setitem__([7, -1], nd.random.normal(shape=(2, 8))),
    "view": lambda run: run.param.data()[500:].__setitem__([3], nd.random.normal(shape=(1, 8))),
    "reshaped": lambda run: run.param.data().reshape((-1, 4)).__setitem__([9], nd.random.normal(shape=(1, 4))),
    "out": lambda run: nd.exp(-run.param.data().abs(), out=run.param.data()),
    "set_data": lambda run: run.param.set_data(nd.random.normal(shape=(2000, 8))),
    "initialize": lambda run: run.param.initialize(force_reinit=True),
    "cast": lambda run: (run.param.cast("float16"), run.param.cast("float32")),
    "lent": lend,
    "state": lambda run: run.trainer._updater.states[0].__iadd__(1),
    "load_states": load_states,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_kind_of_write_is_missed(tmp_path, write):
    run = Run().step(5)
    run.save(tmp_path)
    write(run)
    run.step(5, 1).save(tmp_path)
    assert_holds(tmp_path, run, Run())


def test_memory_that_was_lent_earlier_is_compared_at_every_save(tmp_path):
    run = Run()
    lent = np.from_dlpack(run.param.data())
    full = bytes_saved(run, tmp_path)
    lent[3] = 5
    assert bytes_saved(run, tmp_path) < full / 20
    assert_holds(tmp_path, run, Run())


def test_a_master_weight_that_is_refreshed_beyond_the_rows_of_its_step(tmp_path):
    options = {"dtype": "float16", "multi_precision": True, "warmup_strategy": "lars"}
    run = Run("lbsgd", **options).step(5)
    run.save(tmp_path)
    run.param.data()[:] = 2
    run.step(5, 1).save(tmp_path)
    assert_holds(tmp_path, run, Run("lbsgd", **options))


@pytest.mark.parametrize("seed", range(2))
def test_any_history_of_trainers_folders_and_writes(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(saving, "MOST_FILES", 4)
    rng, runs, checker = np.random.default_rng(seed), [Run().step(5), Run().step(5)], Run()
    mx.random.seed(seed)
    folders, held = [tmp_path / "a", tmp_path / "b"], {}
    for turn in range(60):
        run, (folder, other) = runs[int(rng.random() < 0.2)], folders[:: 1 if rng.random() < 0.8 else -1]
        event = rng.choice(["step", "write", "load", "delete", "replace"], p=[0.65, 0.15, 0.1, 0.05, 0.05])
        if event == "step":
            run.step(rng.choice([1, 20, 20, 600]), turn)
        elif event == "write":
            rng.choice([*WRITES.values()])(run)
        elif event == "load" and other in held:
            run.load(other)
            assert everything(run.trainer) == held[other]
        elif event in ("delete", "replace") and other in held:
            shutil.rmtree(folder, ignore_errors=True)
            if event == "replace":
                shutil.copytree(other, folder)
        run.save(folder)
        held[folder] = everything(run.trainer)
        assert_holds(folder, run, checker)
        assert len(sizes(folder)) <= 4 + 1 and sum(sizes(folder).values()) < 2.1 * 2 * 2000 * 8 * 4


def test_many_small_saves_are_merged_without_rewriting_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MOST_FILES", 5)
    run = Run(shape=(20_000, 8)).step(5)
    full = bytes_saved(run, tmp_path)
    assert max(bytes_saved(run.step(5, seed), tmp_path) for seed in range(30)) < full / 50
    assert len(sizes(tmp_path)) <= 5 + 1
    assert_holds(tmp_path, run, Run(shape=(20_000, 8)))


def test_watchers_do_not_pile_up_or_outlive_their_trainer(tmp_path):
    run = Run()
    weight = run.param.data()
    for _ in range(3):
        run.save(tmp_path)
    assert len(weight._stamp) == WATCHERS + 1
    del run
    gc.collect()
    assert len(weight._stamp) == WATCHERS
