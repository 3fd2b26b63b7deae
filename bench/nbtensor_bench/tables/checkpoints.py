"""What a Trainer's checkpoints cost, and whether they survive being killed. `size` scales the tables."""

import itertools
import multiprocessing
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import nbtensor as mx
from nbtensor import gluon, nd

_RATE, _MOMENTUM = 0.125, 0.5
# The shares of the rows that successive steps change, so that saves of a few rows and of everything are both killed.
_SHARES = (0.01, 0.3, 0.01, 0.6, 0.1)


class _Run:
    """A table of ones, and its trainer."""

    def __init__(self, shape: tuple[int, int], optimizer: str, **options: float) -> None:
        self.table = gluon.nn.Embedding(*shape, sparse_grad=True)
        self.table.initialize(mx.init.One())
        self.trainer = gluon.Trainer(self.table.collect_params(), optimizer, {"learning_rate": _RATE, **options})

    def step(self, rows: NDArray[np.int64]) -> None:
        """Give each of `rows` a gradient of ones."""
        with mx.autograd.record():
            found = self.table(nd.array(rows, dtype="int64"))
        found.backward()
        self.trainer.step(1)


def _timed_save(trainer: gluon.Trainer, folder: Path) -> tuple[int, float]:
    """The bytes of the files that a save makes or changes, and its seconds."""

    def files() -> set[tuple[int, int, int]]:
        return {(file.st_ino, file.st_mtime_ns, file.st_size) for file in map(Path.stat, folder.iterdir())}

    before, started = files(), time.perf_counter()
    trainer.save_checkpoint(folder)
    seconds = time.perf_counter() - started
    return sum(size for _, _, size in files() - before), seconds


def checkpoint_share(size: float) -> dict[str, float]:
    """A full save of a million rows of width 64 with AdaGrad, and one after a step on a random 1% of them."""
    count = max(int(1_000_000 * size), 10_000)
    run, rng = _Run((count, 64), "adagrad"), np.random.default_rng(0)
    for rows in np.array_split(np.arange(count), 100):
        run.step(rows)
    with tempfile.TemporaryDirectory() as folder:
        full_bytes, full_seconds = _timed_save(run.trainer, Path(folder))
        run.step(rng.choice(count, count // 100, replace=False))
        later_bytes, later_seconds = _timed_save(run.trainer, Path(folder))
    return {
        "full_bytes": full_bytes,
        "full_seconds": full_seconds,
        "later_bytes": later_bytes,
        "later_seconds": later_seconds,
        "share": later_bytes / full_bytes,
    }


def _rows_of_step(step: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng(step).choice(count, int(count * _SHARES[step % len(_SHARES)]), replace=False)


def _train_until_killed(folder: str, shape: tuple[int, int], reports: Connection) -> None:
    """Report each step's number, and whether it is saved, before and after its save."""
    run = _Run(shape, "sgd", momentum=_MOMENTUM)
    for step in itertools.count(run.trainer.load_checkpoint(folder) + 1):
        run.step(_rows_of_step(step, shape[0]))
        reports.send((step, False))
        run.trainer.save_checkpoint(folder, extra=step)
        reports.send((step, True))


def _kill_while_training(folder: str, shape: tuple[int, int], delay: float) -> tuple[int, bool]:
    """The last report of a process that resumes, and is killed `delay` seconds after its first save begins."""
    processes = multiprocessing.get_context("fork")  # a new interpreter would take longer than all the rest
    reports, sender = processes.Pipe(duplex=False)
    child = processes.Process(target=_train_until_killed, args=(folder, shape, sender))
    child.start()
    sender.close()
    try:
        last = reports.recv()
        time.sleep(delay)
    finally:
        child.kill()
        child.join()
    with reports:
        while True:
            try:
                last = reports.recv()
            except EOFError:
                return last


class _Reference:
    """The same training in NumPy. All of a row's numbers are equal, so it keeps one."""

    def __init__(self, count: int) -> None:
        self.steps, self.weight, self.momentum = 0, np.ones(count, np.float32), np.zeros(count, np.float32)

    def agrees_with(self, run: _Run, steps: int) -> bool:
        """Whether `run` has the weights of step `steps`, and the momentum too, which one more step shows."""
        while self.steps < steps:
            self.steps += 1
            rows = _rows_of_step(self.steps, len(self.weight))
            self.momentum[rows] = _MOMENTUM * self.momentum[rows] - _RATE
            self.weight[rows] += self.momentum[rows]
        loaded = run.table.weight.data().asnumpy()
        run.step(np.arange(len(self.weight)))
        stepped, following = run.table.weight.data().asnumpy(), self.weight + (_MOMENTUM * self.momentum - _RATE)
        return np.allclose(loaded, self.weight[:, None], 0, 1e-4) and np.allclose(stepped, following[:, None], 0, 1e-4)


def killed_saves(size: float, kills: int = 200) -> dict[str, float]:
    """Kill a training process with SIGKILL until `kills` have struck within a save, and load after every kill.

    A load is `consistent` if it gives the last finished save or the one under way, with the weights and momentum that
    NumPy computes for that step. The count stops at the first that is not. The table has 20,000 rows of width 32.
    """
    shape, rng = (max(int(20_000 * size), 1000), 32), np.random.default_rng(0)
    reference, struck, consistent, largest = _Reference(shape[0]), 0, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        run = _Run(shape, "sgd", momentum=_MOMENTUM)
        run.trainer.save_checkpoint(folder, extra=0)
        run.step(np.arange(shape[0]))
        with tempfile.TemporaryDirectory() as other:
            full_bytes, full_seconds = _timed_save(run.trainer, Path(other))
        while consistent == struck < kills:
            step, is_saved = _kill_while_training(folder, shape, rng.uniform(0, 3 * full_seconds))
            largest = max(largest, sum(path.stat().st_size for path in Path(folder).iterdir()))
            run = _Run(shape, "sgd", momentum=_MOMENTUM)
            try:
                reached = run.trainer.load_checkpoint(folder)
            except (mx.MXNetError, OSError):
                reached = None
            is_sound = reached in (step, step - (not is_saved)) and reference.agrees_with(run, reached)
            if not (is_saved and is_sound):
                struck, consistent = struck + 1, consistent + is_sound
    return {"kills": struck, "consistent": consistent, "largest_folder_share": largest / full_bytes}
