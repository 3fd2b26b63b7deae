"""Reading batches ahead, in processes or threads, and in order."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import pickle
import queue
import random
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor.core import random_keys
from nbtensor.core.context import cpu
from nbtensor.core.errors import MXNetError
from nbtensor.core.modes import Mode, local
from nbtensor.runtime import set_num_threads

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Reader = Callable[[Any], Any]
# Waits for a batch, for some seconds at most.
_Ticket = Callable[[float], Any]


def too_slow(timeout: float) -> MXNetError:
    """The error for a batch that did not come in time."""
    return MXNetError(f"a DataLoader worker gave no batch within the timeout of {timeout} seconds")


def _in_order(
    start: Callable[[], _Threads | _Processes], batches: Iterable[Any], prefetch: int, timeout: float
) -> Iterator[Any]:
    """Each batch from the pool that `start` makes, once `prefetch` more have been asked for. Reading begins now."""
    results = _results(start, enumerate(batches), prefetch, timeout)
    next(results)
    return results


def _results(
    start: Callable[[], _Threads | _Processes], requests: Iterator[tuple[int, Any]], prefetch: int, timeout: float
) -> Iterator[Any]:
    pool, owner = start(), os.getpid()
    waiting: collections.deque[tuple[tuple[int, Any], _Ticket]] = collections.deque()
    try:
        waiting.extend((request, pool.submit(*request)) for request in itertools.islice(requests, prefetch))
        yield None  # from here on, dropping the generator stops the pool
        while True:
            if owner != os.getpid():  # a forked child has none of its parent's workers, so it asks its own
                pool, owner = start(), os.getpid()
                waiting = collections.deque((request, pool.submit(*request)) for request, _ in waiting)
            waiting.extend((request, pool.submit(*request)) for request in itertools.islice(requests, 1))
            if not waiting:
                return
            yield waiting.popleft()[1](timeout)
    finally:
        if owner == os.getpid():
            pool.stop()


def _result(future: Future[Any], timeout: float) -> Any:
    if not wait([future], timeout).done:
        raise too_slow(timeout)
    return future.result()


class _Threads:
    def __init__(self, read: Reader, count: int) -> None:
        self.read, self.executor = read, ThreadPoolExecutor(count, "DataLoader")

    def submit(self, number: int, indices: object) -> _Ticket:
        return functools.partial(_result, self.executor.submit(self.read, indices))

    def stop(self) -> None:
        self.executor.shutdown(wait=False, cancel_futures=True)


def read_in_threads(read: Reader, batches: Iterable[Any], count: int, prefetch: int, timeout: float) -> Iterator[Any]:
    """`map(read, batches)` on `count` threads."""
    return _in_order(lambda: _Threads(read, count), batches, prefetch, timeout)


def _portable(error: Exception) -> Exception:
    """`error` with its traceback as a note, or a stand-in if it would not survive pickling."""
    note = "In a DataLoader worker:\n" + "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = MXNetError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return copy


def _serve(read: Reader, connection: Connection) -> None:
    """A worker's life: answer each request, until the parent goes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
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
    def __init__(self, read: Reader) -> None:
        # Fork needs no pickling of the dataset, and the kernels' thread pool is safe across it.
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(read, far_end), daemon=True)
        _workers.add(self)
        self.process.start()
        far_end.close()

    def request(self, seed: int, indices: object) -> _Ticket:
        with contextlib.suppress(OSError):  # `result` reports a death, after the batches that came before it
            self.connection.send((seed, indices))
        return self.result

    def result(self, timeout: float) -> Any:
        if not self.connection.poll(timeout):
            raise too_slow(timeout)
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


_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()


def _disown_workers() -> None:
    """A forked child must not hold the workers' pipes open, nor have multiprocessing end them when it exits."""
    for worker in _workers:
        worker.connection.close()
        multiprocessing.process._children.discard(worker.process)  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_disown_workers)


class _Processes:
    def __init__(self, read: Reader, count: int, seed: int) -> None:
        self.seed = seed
        with contextlib.ExitStack() as started:
            self.workers = []
            for _ in range(count):
                self.workers.append(_Worker(read))
                started.callback(self.workers[-1].stop)
            self.stop = started.pop_all().close

    def submit(self, number: int, indices: object) -> _Ticket:
        return self.workers[number % len(self.workers)].request(self.seed + number, indices)


def read_in_processes(read: Reader, batches: Iterable[Any], count: int, prefetch: int, timeout: float) -> Iterator[Any]:
    """`map(read, batches)` in `count` new processes. Each batch has a seed of its own, whichever of them reads it."""
    seed = random_keys.next_key(cpu())
    return _in_order(lambda: _Processes(read, count, seed), batches, prefetch, timeout)
