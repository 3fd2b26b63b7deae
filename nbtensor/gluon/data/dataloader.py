"""The DataLoader."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from nbtensor.core.arguments import as_bool, as_float
from nbtensor.core.context import cpu_pinned
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.gluon.data.batchify import default_batchify_fn, moved_to
from nbtensor.gluon.data.dataset import ArrayDataset, read_batch
from nbtensor.gluon.data.sampler import BatchSampler, RandomSampler, SequentialSampler, at_least
from nbtensor.ndarray.canonical import is_scipy

__all__ = ["DataLoader", "default_batchify_fn", "default_mp_batchify_fn"]

default_mp_batchify_fn = default_batchify_fn


class DataLoader:
    """Batches of a dataset's examples.

    Give `batch_size`, with `shuffle` or a `sampler` and with `last_batch`; or give a `batch_sampler` alone.
    `batchify_fn` joins a list of examples. `num_workers` processes, or threads with `thread_pool`,
    keep `prefetch` batches ahead, and each may take `timeout` seconds.
    With `pin_memory`, batches are on `cpu_pinned(pin_device_id)`. `auto_reload` is a tuning hint with no effect.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        sampler: Iterable[Any] | None = None,
        last_batch: str | None = None,
        batch_sampler: Iterable[Any] | None = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        pin_device_id: int = 0,
        prefetch: int | None = None,
        thread_pool: bool = False,
        timeout: float = 120,
        auto_reload: bool = False,
    ) -> None:
        if is_scipy(dataset) or hasattr(dataset, "iloc"):
            dataset = ArrayDataset(dataset)
        if not hasattr(dataset, "__getitem__"):
            raise WrongType(f"a dataset must support indexing, which a {type(dataset).__name__} does not")
        if batch_sampler is None:
            if batch_size is None:
                raise InvalidArgument("DataLoader needs a batch_size or a batch_sampler")
            if sampler is None:
                sampler = (RandomSampler if shuffle else SequentialSampler)(len(dataset))
            elif shuffle:
                raise InvalidArgument("shuffle cannot be combined with a sampler, which sets the order")
            batch_sampler = BatchSampler(sampler, batch_size, last_batch or "keep")
        elif batch_size is not None or shuffle or sampler is not None or last_batch is not None:
            raise InvalidArgument("batch_sampler cannot be combined with batch_size, shuffle, sampler or last_batch")
        if batchify_fn is not None and not callable(batchify_fn):
            raise WrongType(f"batchify_fn must be callable, not {type(batchify_fn).__name__}")
        if not as_float(timeout, "timeout") > 0:
            raise InvalidArgument(f"timeout must be positive, not {timeout}")
        self._dataset, self._batchify_fn = dataset, batchify_fn or default_batchify_fn
        self._batch_sampler: Any = batch_sampler
        self._num_workers = at_least(0, num_workers, "num_workers")
        self._prefetch = 2 * self._num_workers if prefetch is None else at_least(0, prefetch, "prefetch")
        self._thread_pool, self._timeout = thread_pool, timeout
        self._pin_memory = as_bool(pin_memory, "pin_memory")
        self._pin_device_id = at_least(0, pin_device_id, "pin_device_id")
        self._begun: Iterator[Any] | None = None

    def _read(self, indices: Iterable[Any]) -> Any:
        if self._batchify_fn is default_batchify_fn:
            batch = read_batch(self._dataset, list(indices))
        else:
            batch = self._batchify_fn([self._dataset[index] for index in indices])
        return moved_to(cpu_pinned(self._pin_device_id), batch) if self._pin_memory else batch

    def _begin(self) -> Iterator[Any]:
        if not self._num_workers:
            return (self._read(indices) for indices in self._batch_sampler)
        from nbtensor.gluon.data import workers  # multiprocessing is slow to import

        read_all = workers.read_in_threads if self._thread_pool else workers.read_in_processes
        return read_all(self._read, self._batch_sampler, self._num_workers, self._prefetch, self._timeout)

    def __iter__(self) -> Iterator[Any]:
        batches, self._begun = self._begun, None
        return batches or self._begin()

    def refresh(self) -> None:
        """Begin the next pass now, on the dataset as it is, so that workers read ahead before the loop starts."""
        self.clean()
        self._begun = self._begin()

    def clean(self) -> None:
        """Drop the pass that `refresh` began, and stop its workers."""
        self._begun = None

    def __len__(self) -> int:
        return len(self._batch_sampler)


if not TYPE_CHECKING:  # a type checker that saw it would accept every misspelt name

    def __getattr__(name: str) -> Any:
        if not name.startswith("__"):
            from nbtensor.gluon.data import pools  # multiprocessing is slow to import

            if name in pools.__all__:
                return getattr(pools, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
