"""The private parts of MXNet's loader, from which libraries build loaders of their own on a `multiprocessing` pool.

Our DataLoader uses none of this. Subclasses rely on the names of the attributes.
"""

import multiprocessing
import pickle
from collections.abc import Callable, Iterable
from multiprocessing.pool import AsyncResult, Pool
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

from nbtensor.core.context import Context, cpu_pinned
from nbtensor.gluon.data.batchify import moved_to
from nbtensor.gluon.data.workers import too_slow
from nbtensor.util import set_np

__all__ = [
    "ForkingPickler", "_MultiWorkerIter", "_as_in_context", "_thread_worker_fn", "_worker_fn", "_worker_initializer",
]  # fmt: skip

_Batchify = Callable[[list[Any]], Any]
_worker_dataset: Any = None


def _as_in_context(data: Any, ctx: Context) -> Any:
    return moved_to(ctx, data)


def _worker_initializer(dataset: Any, active_shape: bool = False, active_array: bool = False) -> None:
    """Hand a pool's process its dataset once, so that no request has to carry it."""
    global _worker_dataset
    set_np(active_shape, active_array)
    _worker_dataset = dataset


def _thread_worker_fn(samples: Iterable[Any], batchify_fn: _Batchify, dataset: Any) -> Any:
    return batchify_fn([dataset[index] for index in samples])


def _worker_fn(samples: Iterable[Any], batchify_fn: _Batchify, dataset: None = None) -> bytes:
    return pickle.dumps(_thread_worker_fn(samples, batchify_fn, _worker_dataset), pickle.HIGHEST_PROTOCOL)


class _MultiWorkerIter:
    """One pass over the batches that `worker_fn` makes in a pool. They come pickled, unless `dataset` is given."""

    def __init__(
        self,
        worker_pool: Pool,
        batchify_fn: _Batchify,
        batch_sampler: Any,
        pin_memory: bool = False,
        pin_device_id: int = 0,
        worker_fn: Callable[..., Any] = _worker_fn,
        prefetch: int = 0,
        dataset: Any = None,
        data_loader: object = None,
        timeout: float = 120,
    ) -> None:
        self._worker_pool, self._worker_fn, self._timeout = worker_pool, worker_fn, timeout
        self._dataset, self._batchify_fn = dataset, batchify_fn
        self._batch_sampler, self._iter = batch_sampler, iter(batch_sampler)
        self._pin_memory, self._pin_device_id = pin_memory, pin_device_id
        self._data_loader = data_loader  # which would end its pool if it were collected
        self._data_buffer: dict[int, AsyncResult[Any]] = {}
        self._sent_idx = self._rcvd_idx = 0
        for _ in range(prefetch):
            self._push_next()

    def _push_next(self) -> None:
        if (indices := next(self._iter, None)) is not None:
            request = indices, self._batchify_fn, self._dataset
            self._data_buffer[self._sent_idx] = self._worker_pool.apply_async(self._worker_fn, request)
            self._sent_idx += 1

    def __next__(self) -> Any:
        self._push_next()
        if not self._data_buffer:
            raise StopIteration
        ticket = self._data_buffer.pop(self._rcvd_idx)
        self._rcvd_idx += 1
        try:
            reply = ticket.get(self._timeout)
        except multiprocessing.TimeoutError:
            raise too_slow(self._timeout) from None
        batch = pickle.loads(reply) if self._dataset is None else reply
        return moved_to(cpu_pinned(self._pin_device_id), batch) if self._pin_memory else batch

    def next(self) -> Any:
        return self.__next__()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._batch_sampler)
