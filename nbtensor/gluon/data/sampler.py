"""Samplers: the order in which the examples of a dataset are read."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from nbtensor.core.arguments import as_choice, as_int
from nbtensor.core.errors import InvalidArgument


def at_least(minimum: int, value: object, what: str) -> int:
    """A whole number that is `minimum` or more."""
    number = as_int(value, what)
    if number < minimum:
        raise InvalidArgument(f"{what} must be at least {minimum}, not {number}")
    return number


class Sampler:
    """A source of indices. Subclasses define `__iter__` and `__len__`."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError


class SequentialSampler(Sampler):
    """`length` consecutive indices, from `start`."""

    def __init__(self, length: int, start: int = 0) -> None:
        self._indices = range(as_int(start, "start"), start + at_least(0, length, "length"))

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


class RandomSampler(Sampler):
    """The indices below `length`, in a new order on each pass. As in MXNet, `numpy.random.seed` fixes it."""

    def __init__(self, length: int) -> None:
        self._length = at_least(0, length, "length")

    def __iter__(self) -> Iterator[int]:
        return iter(np.random.permutation(self._length).tolist())

    def __len__(self) -> int:
        return self._length


class FilterSampler(Sampler):
    """The indices of the examples of `dataset` for which `fn` is true."""

    def __init__(self, fn: Callable[[Any], Any], dataset: Any) -> None:
        self._indices = [index for index in range(len(dataset)) if fn(dataset[index])]

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


class BatchSampler(Sampler):
    """Lists of `batch_size` indices from `sampler`.

    `last_batch` says what becomes of a short one: `keep` it, `discard` it, or `rollover` into the next pass.
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, last_batch: str = "keep") -> None:
        self._sampler: Any = sampler
        self._batch_size = at_least(1, batch_size, "batch_size")
        self._last_batch = as_choice(last_batch, "last_batch", ("keep", "discard", "rollover"))
        self._left_over: list[Any] = []

    def __iter__(self) -> Iterator[list[Any]]:
        indices, self._left_over = itertools.chain(self._left_over, self._sampler), []
        while batch := list(itertools.islice(indices, self._batch_size)):
            if len(batch) == self._batch_size or self._last_batch == "keep":
                yield batch
            elif self._last_batch == "rollover":
                self._left_over = batch

    def __len__(self) -> int:
        spare = self._batch_size - 1 if self._last_batch == "keep" else len(self._left_over)
        return (len(self._sampler) + spare) // self._batch_size
