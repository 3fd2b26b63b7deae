"""Steps and loads that are cut short by Ctrl-C or by a lack of memory."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nbtensor as mx
from interruption import ERRORS, LIBRARY, interrupted_everywhere
from nbtensor import gluon, nd
from optimizer_cases import OPTIMIZERS, arrays_in, optimizer, updater


class Run:
    """A dense weight and a table, on `contexts`, after one step and with the gradients for the next."""

    def __init__(self, case, contexts=1, dtype="float32", shape=(4, 2), **options):
        mx.random.seed(0)
        self.params = [
            gluon.Parameter("dense", shape=(2, 2), dtype=dtype),
            gluon.Parameter("table", shape=shape, dtype=dtype, grad_stype="row_sparse"),
        ]
        for param in self.params:
            param.initialize(mx.init.One(), [mx.cpu(k) for k in range(contexts)])
        self.trainer = gluon.Trainer(self.params, optimizer(case, learning_rate=0.1, **options))
        self.backward()
        self.step()
        self.backward()

    def backward(self):
        for dense, table in zip(*[param.list_data() for param in self.params], strict=True):
            with mx.autograd.record():
                loss = nd.Embedding(nd.array([0, 3], table.ctx), table, *table.shape, table.dtype, True).sum()
                loss = loss + dense.sum()
            loss.backward()

    def step(self):
        self.trainer.step(1)

    def contents(self):
        weights = [array.asnumpy().tobytes() for param in self.params for array in param.list_data()]
        return weights, self.trainer._updater.get_states()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("case", "contexts"), [("adam", 2), ("nadam", 1)])
def test_a_signal_finds_a_step_complete_or_not_begun(case, contexts, number):
    run = Run(case, contexts)
    before, _, after = run.contents(), run.step(), run.contents()
    previous, seen = signal.signal(number, signal.default_int_handler), set()
    try:
        for moment in itertools.count():
            run, calls = Run(case, contexts), itertools.count()

            def hook(frame, event, argument, calls=calls, moment=moment):
                code = frame.f_code  # Python would swallow an error in a generator that it is closing
                is_counted = code.co_filename.startswith(LIBRARY) and code.co_name != "<genexpr>"
                if is_counted and event in ("call", "c_return") and next(calls) == moment:
                    signal.raise_signal(number)

            try:
                sys.setprofile(hook)
                run.step()
            except KeyboardInterrupt:
                pass
            else:
                assert next(calls) <= moment, "the signal was lost"
                break
            finally:
                sys.setprofile(None)
            assert signal.getsignal(number) is signal.default_int_handler
            assert run.contents() in (before, after), moment
            seen.add(run.contents() == after)
            if run.contents() == after:
                with pytest.raises(UserWarning, match="stale"):
                    run.step()
    finally:
        signal.signal(number, previous)
    assert seen == {False, True}


def test_a_second_ctrl_c_stops_a_step_that_hangs():
    class Stuck(mx.optimizer.Optimizer):
        def update(self, index, weight, grad, state):
            for _ in range(3):
                signal.raise_signal(signal.SIGINT)
                weight += 1

    weight, previous = nd.zeros(1), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        mx.optimizer.get_updater(Stuck())(0, nd.ones(1), weight)
    signal.signal(signal.SIGINT, previous)
    assert weight.asscalar() == 1


def check_usable(run, path, handler):
    assert signal.getsignal(signal.SIGINT) is handler
    run.trainer.save_states(path)
    run.trainer.load_states(path)
    run.backward()
    run.step()
    arrays = [run.params[1].data(), *arrays_in(list(run.trainer._updater.states.values()))]
    assert all(np.isfinite(array.asnumpy()).all() for array in arrays)


@pytest.mark.slow
@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize(
    ("case", "options"),
    [("adam", {"dtype": "float16", "multi_precision": True}), ("adamax", {}), ("lbsgd sums", {})],
    ids=["master weights", "all rows", "sums"],
)
def test_training_goes_on_after_an_error_at_any_line_of_a_step(case, options, error, tmp_path, monkeypatch):
    def prepare():
        run = Run(case, **options)
        return run.step, run

    monkeypatch.setattr(os, "fsync", lambda _: None)  # it would take most of the time
    handler = signal.getsignal(signal.SIGINT)
    for run in interrupted_everywhere(prepare, error):
        check_usable(run, tmp_path / "states", handler)


@pytest.mark.slow
@pytest.mark.parametrize("error", ERRORS)
def test_training_goes_on_after_an_error_at_any_line_of_a_load(error, tmp_path, monkeypatch):
    def prepare():
        run = Run("adagrad")
        return lambda: run.trainer.load_states(tmp_path / "saved"), run

    monkeypatch.setattr(os, "fsync", lambda _: None)
    Run("adagrad").trainer.save_states(tmp_path / "saved")
    handler = signal.getsignal(signal.SIGINT)
    for run in interrupted_everywhere(prepare, error):
        check_usable(run, tmp_path / "states", handler)


@pytest.mark.parametrize("stype", ["row_sparse", "csr"])
def test_sparse_weights_and_states_stay_well_formed_after_an_error_at_any_line(stype):
    def prepare():
        step, weight = updater("adagrad"), nd.array([[1, 0], [0, 0], [2, 3]]).tostype(stype)
        return lambda: step(0, grad, weight), (step, weight)

    grad = nd.array([[0, 0], [1, 1], [1, 1]]).tostype("row_sparse")
    for step, weight in interrupted_everywhere(prepare, MemoryError):
        for array in (weight, *step.states.values()):
            array.check_format()
        step.set_states(step.get_states())
        step(0, grad, weight)
        assert 1.97 < weight.asnumpy()[2, 0] < 2


def step_with_ever_more_memory(case, layout):
    """Returns how often the step was refused."""
    import resource

    def everything():
        states = [array.asnumpy().tobytes() for array in arrays_in(list(step.states.values()))]
        return [weight.asnumpy().tobytes() for weight in weights], states, dict(step.optimizer._index_update_count)

    dtype, shape = "float16" if layout == "master" else "float32", (1 << 19, 2)
    step = updater(case, multi_precision=True, learning_rate=0.1, lazy_update=layout == "growing")
    weights, grads = ([nd.ones(size, dtype=dtype) for size in ((2, 2), shape)] for _ in range(2))
    if layout in ("rows", "growing"):
        grads[1] = nd.sparse.row_sparse_array((np.ones((1, 2), "f"), [5]), shape)
    if layout == "growing":
        weights[1] = grads[1].copy()
    step([0, 1], grads, weights)
    if layout == "growing":
        grads[1] = nd.ones(shape).tostype("row_sparse")
    before, limits = everything(), resource.getrlimit(resource.RLIMIT_AS)
    for refusals in itertools.count():
        mx.cpu().empty_cache()
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (int(2 * 1.5**refusals) << 20), limits[1]))
        try:
            step([0, 1], grads, weights)
            return refusals
        except MemoryError:
            pass
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert everything() == before, (case, layout, refusals)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_step_without_enough_memory_changes_nothing():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MALLOC_MMAP_THRESHOLD_": "65536"}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    for case in OPTIMIZERS:
        is_in_place = case != "lbsgd sums"
        assert (step_with_ever_more_memory(case, "dense") == 0) == is_in_place, case
        for layout in ("rows", "growing", "master"):
            assert step_with_ever_more_memory(case, layout), (case, layout)
