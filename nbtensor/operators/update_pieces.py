"""Cutting a step of a weight and its states, in any storage, into dense pieces for the update kernels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from nbtensor.core import storage
from nbtensor.core.alignment import store_rows, values_at
from nbtensor.core.arguments import FLOAT16, FLOAT32
from nbtensor.core.context import Backend
from nbtensor.core.storage import Csr, RowSparse, Storage, values_of
from nbtensor.operators.shape.slicing import shifted
from nbtensor_ops import update_rules
from nbtensor_ops.backend import Buffer

# A step over all rows makes a row-sparse gradient dense this many elements at a time.
_BLOCK = 1 << 20

# The rows to step or else None, their gradient, and the weight followed by its states.
Piece = tuple[Buffer | None, Buffer, list[Buffer]]


def _is_partial(data: Storage) -> TypeGuard[RowSparse]:
    return type(data) is RowSparse and not data.is_full


def has_half_state(tables: Sequence[Storage]) -> bool:
    """Whether a weight of two bytes a value, which comes first, has a float16 state."""
    return values_of(tables[0]).dtype.itemsize == 2 and any(values_of(state).dtype == FLOAT16 for state in tables[1:])


def _store_all_rows(backend: Backend, tables: Sequence[Storage]) -> None:
    for table in filter(_is_partial, tables):
        store_rows(backend, table, backend.arange(table.shape[0]))


def _align_states(backend: Backend, weight: Csr, states: Sequence[Any]) -> None:
    for state in states:
        storage.take_over(state, weight.with_values(values_at(backend, state, weight)))


def prepare_step(backend: Backend, grad: Storage, tables: Sequence[Storage], is_lazy: bool) -> int:
    """Have the weight and the states store what a step will write, which changes no value.

    Returns a bound on the bytes of the temporary buffers that the step then makes.
    """
    weight, itemsize = tables[0], values_of(tables[-1]).dtype.itemsize
    size, width = math.prod(weight.shape), math.prod(weight.shape[1:]) or 1
    if type(weight) is Csr:
        _align_states(backend, weight, tables[1:])
        return weight.values.size * (2 * itemsize + 24) + (size * itemsize if type(grad) is RowSparse else 0)
    if is_lazy and type(grad) is RowSparse:
        for table in filter(_is_partial, tables):
            store_rows(backend, table, grad.indices)
        return len(grad.indices) * len(tables) * (width * itemsize + 24) if any(map(_is_partial, tables)) else 0
    _store_all_rows(backend, tables)
    if type(grad) is Csr:
        return size * itemsize + grad.values.size * 24
    return min(_BLOCK // width + 1, weight.shape[0]) * (width * itemsize + 24) if _is_partial(grad) else 0


def _lazy_pieces(backend: Backend, grad: RowSparse, tables: Sequence[Storage]) -> Iterator[Piece]:
    if not len(grad.indices):
        return
    if not (any(map(_is_partial, tables)) or has_half_state(tables)):
        yield grad.indices, grad.values, list(map(values_of, tables))
        return
    places = [store_rows(backend, table, grad.indices) if _is_partial(table) else grad.indices for table in tables]
    touched = [backend.gather_rows(values_of(table), at) for table, at in zip(tables, places, strict=True)]
    yield None, grad.values, touched
    for table, at, rows in zip(tables, places, touched, strict=True):
        backend.put_rows(values_of(table), at, rows)


def _pieces_of_all_rows(backend: Backend, grad: Storage, tables: Sequence[Storage]) -> Iterator[Piece]:
    _store_all_rows(backend, tables)
    buffers = list(map(values_of, tables))
    if not _is_partial(grad) or has_half_state(tables):
        yield None, storage.as_dense(backend, grad), buffers
        return
    count = _BLOCK // (math.prod(grad.shape[1:]) or 1) + 1
    for start in range(0, grad.shape[0], count):
        blocks = [buffer[start : start + count] for buffer in buffers]
        rows = shifted(backend, backend.arange(len(blocks[0])), start)
        yield None, storage.read_rows(backend, grad, rows), blocks


def dense_pieces(backend: Backend, grad: Storage, tables: Sequence[Storage], is_lazy: bool) -> Iterable[Piece]:
    """A step of the weight and its states in any storage, as arguments for kernels that write in place.

    Some are copies, which are put back as the iteration goes on, so it must run to its end.
    """
    weight = tables[0]
    if type(weight) is Csr:  # it keeps its pattern
        _align_states(backend, weight, tables[1:])
        on_pattern = backend.broadcast(values_at(backend, grad, weight), weight.values.shape)
        return [(None, on_pattern, list(map(values_of, tables)))]
    if is_lazy and type(grad) is RowSparse:
        return _lazy_pieces(backend, grad, tables)
    return _pieces_of_all_rows(backend, grad, tables)


def lamb_lengths(backend: Backend, pieces: Iterable[Piece], hyper: Sequence[float]) -> tuple[float, float]:
    """The norms of the weight, and of the direction in which LAMB is about to step it."""
    size = length = 0.0
    for rows, grad, (weight, *states) in pieces:
        wide = [backend.cast(state, FLOAT32) if state.dtype == FLOAT16 else state for state in states]
        found = backend.step_lengths(update_rules.lamb_direction, rows, grad, weight, wide, hyper)
        size, length = math.hypot(size, found[0]), math.hypot(length, found[1])
    return size, length


def trust_ratio(size: float, length: float, lower_bound: float, upper_bound: float) -> float:
    """LAMB's factor on the rate, from `lamb_lengths`. A negative bound on the weight's `size` means none."""
    size = min(max(size, lower_bound), upper_bound if upper_bound >= 0 else math.inf)
    return size / length if size and length else 1.0
