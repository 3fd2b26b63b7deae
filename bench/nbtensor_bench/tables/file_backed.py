"""Training a table in a file that is four times the memory which the process may use, beside one in memory.

Each run is a child process that takes AdaGrad steps on the same Zipf-distributed ids. It needs Linux, but not root.

Two things bound the limited run. `RLIMIT_DATA` caps its own memory. And whenever its resident size, which counts the
mapped pages of the table and its state, nears the budget, it writes those pages back and drops all of them from its
maps and from the page cache. That time counts, and it is harsher than a system short of memory, which would keep
the frequent rows. Not bounded are the creation of the table and its state, which comes before the limit, the system's
own tables for the pages, and any cache below the file system, such as a virtual machine's host.
"""

import contextlib
import ctypes
import json
import mmap
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import nbtensor as mx

_MIB = 1 << 20
_BUDGET, _TIMES_THE_BUDGET = 384 * _MIB, 4
_WIDTH, _BATCH, _SKEW, _SECONDS = 64, 4096, 1.1, 8.0
# The most that a step can bring in: for each id, a page of the table and one of its state.
_STEP_BYTES = 2 * _BATCH * mmap.PAGESIZE
_WARM_UP_STEPS = 20
_PRIME = 2_147_483_647  # multiplying by it scatters the frequent ids over the table


def _status(key: str) -> int:
    """A size in bytes, from what Linux says of this process."""
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) << 10


class _FilePages:
    """The pages of the files in `folder` that this process has mapped."""

    def __init__(self, folder: str) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if folder + os.sep in line]
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
        self._spans = [(start, stop - start) for start, stop in spans]
        self._descriptors = []
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):  # the listing's own descriptor
                if os.readlink(f"/proc/self/fd/{name}").startswith(folder + os.sep):
                    self._descriptors.append(int(name))

    def _call(self, name: str, start: int, size: int, argument: object) -> None:
        if getattr(self._libc, name)(ctypes.c_void_p(start), ctypes.c_size_t(size), argument):
            raise OSError(ctypes.get_errno(), f"{name} failed")

    def cached_bytes(self) -> int:
        """How much of the files the page cache holds, whether it is mapped or not."""
        pages = 0
        for start, size in self._spans:
            flags = np.zeros(size // mmap.PAGESIZE, np.uint8)
            self._call("mincore", start, size, ctypes.c_void_p(flags.ctypes.data))
            pages += int(np.count_nonzero(flags & 1))
        return pages * mmap.PAGESIZE

    def evict(self) -> None:
        """Write every page back, and drop it from memory."""
        for start, size in self._spans:
            self._call("madvise", start, size, mmap.MADV_DONTNEED)
        for descriptor in self._descriptors:
            os.fdatasync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _batch(rng: np.random.Generator, rows: int) -> mx.nd.NDArray:
    """Ids whose rank r has a chance of about r to the power of minus the skew."""
    ranks = (1 + rng.random(_BATCH) * (rows ** (1 - _SKEW) - 1)) ** (1 / (1 - _SKEW))
    return mx.nd.array(ranks.astype(np.int64) * _PRIME % rows, dtype="int64")


def _table(rows: int, folder: str | None) -> mx.gluon.nn.Embedding:
    table = mx.gluon.nn.Embedding(rows, _WIDTH, sparse_grad=True, path=folder and os.path.join(folder, "table"))
    table.initialize(mx.init.Normal(0.01))
    return table


def _train(rows: int, seconds: float, folder: str | None, budget: int) -> dict[str, float]:
    """Train for some seconds: the table in `folder` within `budget` bytes, or else one in memory with no limit."""
    table = _table(rows, folder)
    trainer, rng = mx.gluon.Trainer(table.collect_params(), "adagrad", {"learning_rate": 0.1}), np.random.default_rng(0)

    def step(ids: mx.nd.NDArray) -> mx.nd.NDArray:
        with mx.autograd.record():
            loss = (table(ids) - 1).square().sum()
        loss.backward()
        trainer.step(1)
        return loss

    first_loss, pages = step(_batch(rng, rows)).asscalar(), _FilePages(folder) if folder else None
    for _ in range(0 if pages else _WARM_UP_STEPS):  # the first write to a page of the state takes long
        step(_batch(rng, rows))
    if pages is not None:
        pages.evict()
        budget = max(budget, _status("VmData"), _status("VmRSS") + 2 * _STEP_BYTES)  # a small size leaves too little
        resource.setrlimit(resource.RLIMIT_DATA, (budget, budget))
    Path("/proc/self/clear_refs").write_text("5")  # this process's peak starts again from its present size
    steps, spent, cached, is_over = 0, 0.0, 0, False
    while not is_over:
        ids, start = _batch(rng, rows), time.perf_counter()
        loss, steps = step(ids), steps + 1
        spent += time.perf_counter() - start
        is_over = pages is None and spent >= seconds
        if pages is not None and _status("VmRSS") + _STEP_BYTES > budget:
            cached, start = max(cached, pages.cached_bytes()), time.perf_counter()
            pages.evict()
            spent += time.perf_counter() - start
            is_over = spent >= seconds  # only here, so that the time covers writing all that was changed
        is_over = is_over or spent >= 2 * seconds
    if not loss.asscalar() < first_loss:
        raise RuntimeError(f"the table did not learn: its loss went from {first_loss} to {loss.asscalar()}")
    cached = max(cached, pages.cached_bytes()) if pages else 0
    return {"rate": steps * _BATCH / spent, "budget": budget, "peak": _status("VmHWM"), "cached": cached}


def _in_child(*arguments: object) -> dict[str, float]:
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # its idle threads' buffers would count against the limit
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def file_backed(size: float) -> dict[str, float]:
    """Ids a second on a table in memory and on one in a file, with the budget and the peaks of the second.

    The files go in the temporary folder, which must be on a disk, and take 3 GiB at size 1.
    """
    budget, seconds = int(_BUDGET * size), _SECONDS * min(size, 1)
    rows = max(_TIMES_THE_BUDGET * budget // (4 * _WIDTH), _BATCH)
    in_memory = _in_child(rows, seconds / 2, None, 0)
    with tempfile.TemporaryDirectory() as folder:
        _table(rows, folder)
        limited = _in_child(rows, seconds, os.path.realpath(folder), budget)
    return {
        "table_mib": rows * 4 * _WIDTH / _MIB,
        "budget_mib": limited["budget"] / _MIB,
        "peak_resident_mib": limited["peak"] / _MIB,
        "peak_cached_mib": limited["cached"] / _MIB,
        "in_memory_ids_per_second": in_memory["rate"],
        "file_ids_per_second": limited["rate"],
        "rate_over_in_memory": limited["rate"] / in_memory["rate"],
    }


if __name__ == "__main__":
    print(json.dumps(_train(*json.loads(sys.argv[1]))))
