"""Reading batches ahead, in processes or threads, and in order."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import pickle
import queue
import random
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from nbtensor.core import random_keys
from nbtensor.core.context import cpu
from nbtensor.core.errors import MXNetError
from nbtensor.core.modes import Mode, local
from nbtensor.runtime import set_num_threads

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Reader = Callable[[Any], Any]
_Item = TypeVar("_Item")


def _too_slow(timeout: float) -> MXNetError:
    return MXNetError(f"a DataLoader worker gave no batch within the timeout of {timeout} seconds")


def _ahead(tickets: Iterable[_Item], prefetch: int) -> Iterator[_Item]:
    """`tickets`, each given once `prefetch` more have been drawn."""
    waiting: collections.deque[_Item] = collections.deque()
    for ticket in tickets:
        waiting.append(ticket)
        if len(waiting) > prefetch:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def read_in_threads(read: Reader, batches: Iterable[Any], count: int, prefetch: int, timeout: float) -> Iterator[Any]:
    """`map(read, batches)` on `count` threads."""
    pool = ThreadPoolExecutor(count, "DataLoader")
    try:
        for future in _ahead((pool.submit(read, indices) for indices in batches), prefetch):
            if not wait([future], timeout).done:
                raise _too_slow(timeout)
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _portable(error: Exception) -> Exception:
    """`error` with its traceback as a note, or a stand-in if it would not survive pickling."""
    note = "In a DataLoader worker:\n" + "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = MXNetError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return copy


def _serve(read: Reader, connection: Connection, parent_ends: list[Connection]) -> None:
    """A worker's life: answer each request, until the parent goes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for end in parent_ends:
        end.close()
    set_num_threads(1)
    local.mode = Mode()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive() -> None:  # always reading, so that the two ends cannot both block in send
        with contextlib.suppress(EOFError, OSError):
            while True:
                requests.put(connection.recv())
        requests.put(None)

    threading.Thread(target=receive, daemon=True).start()
    for seed, indices in iter(requests.get, None):
        random.seed(seed)
        np.random.seed([seed % 2**32, seed >> 32])
        random_keys.seed(seed)
        try:
            reply = pickle.dumps((read(indices), None), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            reply = pickle.dumps((None, _portable(error)))
        with contextlib.suppress(OSError):
            connection.send_bytes(reply)


class _Worker:
    def __init__(self, read: Reader, others: list[_Worker]) -> None:
        # Fork needs no pickling of the dataset, and the kernels' thread pool is safe across it.
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        self.connection, far_end = context.Pipe()
        inherited = [worker.connection for worker in (self, *others)] if can_fork else []
        self.process = context.Process(target=_serve, args=(read, far_end, inherited), daemon=True)
        self.process.start()
        far_end.close()

    def request(self, seed: int, indices: object) -> _Worker:
        with contextlib.suppress(OSError):  # `result` reports a death, after the batches that came before it
            self.connection.send((seed, indices))
        return self

    def result(self, timeout: float) -> Any:
        if not self.connection.poll(timeout):
            raise _too_slow(timeout)
        try:
            reply = self.connection.recv_bytes()
        except (EOFError, OSError):
            self.process.join(1)
            raise MXNetError(f"a DataLoader worker died with exit code {self.process.exitcode}") from None
        batch, error = pickle.loads(reply)
        if error is not None:
            raise error
        return batch

    def stop(self) -> None:
        self.connection.close()
        self.process.terminate()
        self.process.join()


def read_in_processes(read: Reader, batches: Iterable[Any], count: int, prefetch: int, timeout: float) -> Iterator[Any]:
    """`map(read, batches)` in `count` new processes. Each batch has a seed of its own, whichever of them reads it."""
    workers: list[_Worker] = []
    seed = random_keys.next_key(cpu())
    try:
        for _ in range(count):
            workers.append(_Worker(read, workers))
        requests = (workers[number % count].request(seed + number, indices) for number, indices in enumerate(batches))
        for worker in _ahead(requests, prefetch):
            yield worker.result(timeout)
    finally:
        for worker in workers:
            worker.stop()
