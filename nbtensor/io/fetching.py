"""Making an iterator's next batch in a thread, in a way that outlasts a fork."""

import os
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait

from nbtensor.core.context import Context, current_context
from nbtensor.core.errors import MXNetError
from nbtensor.io.batches import DataBatch, DataIter, next_or_none

FORK_PATIENCE = 10.0  # in seconds. It has a limit because an iterator may be waiting for the very child to be forked.
_THREAD_NAME = "nbtensor-prefetch"


def _fetch(source: DataIter, ctx: Context) -> DataBatch | None:
    with ctx:
        return next_or_none(source)


class Fetcher:
    """A thread that makes one batch of `source` at a time. It ends when this object is dropped."""

    def __init__(self, source: DataIter) -> None:
        self._source = source
        self._thread = ThreadPoolExecutor(1, _THREAD_NAME)
        self._coming: Future[DataBatch | None] | None = None
        self._is_settled = self._was_awaited = self._has_failed = False
        _fetchers[id(self)] = self

    def start(self) -> None:
        """Begin on the next batch, unless one is under way or ready."""
        if self._has_failed:
            raise MXNetError("making a batch failed earlier; call reset to start again")
        if self._coming is None:
            self._is_settled = self._was_awaited = False
            self._coming = self._thread.submit(_fetch, self._source, current_context())

    def result(self) -> DataBatch | None:
        """The batch that `start` began, or None at the end of the epoch. It stays until `forget`."""
        assert self._coming is not None
        self._has_failed = self._coming.exception() is not None
        try:
            return self._coming.result()
        finally:
            if self._has_failed:  # the error's traceback leads back here, so keeping it would make a cycle
                self._coming = None

    def forget(self) -> None:
        """Drop the batch, once the thread has left the iterator."""
        if self._coming is not None:
            self._coming.exception()
        self._coming, self._has_failed = None, False

    def _settle(self, may_wait: bool) -> None:
        if (coming := self._coming) is not None:
            self._is_settled = bool(wait([coming], FORK_PATIENCE if may_wait and not self._was_awaited else 0).done)
            self._was_awaited |= may_wait

    def _restart(self) -> None:
        self._thread = ThreadPoolExecutor(1, _THREAD_NAME)
        if self._coming is not None and not self._is_settled:
            self._coming = Future()
            cause = "this process was forked while a prefetching thread was in the middle of a batch"
            self._coming.set_exception(MXNetError(f"{cause}; call reset to start again"))


_fetchers: weakref.WeakValueDictionary[int, Fetcher] = weakref.WeakValueDictionary()


def _before_fork() -> None:
    """Let the threads finish their batches, so that the child gets no iterator in the middle of a step."""
    may_wait = not threading.current_thread().name.startswith(_THREAD_NAME)  # else it might wait for itself
    # A wrapper starts those that it wraps, so it must come first. It may be newer than they are, or older.
    for order in (-1, 1):
        for reference in _fetchers.valuerefs()[::order]:
            if (fetcher := reference()) is not None:
                fetcher._settle(may_wait)


def _in_child() -> None:
    for fetcher in list(_fetchers.values()):
        fetcher._restart()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
