"""Joining arrays along an axis, and splitting one. The whole is a matrix, and each part has some of its columns."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cpu.movement.runs import GRAIN, TILE, WORD_OF_SIZE, WORDS, as_words, copy_runs
from nbtensor_ops.kernel import INT64, kernel
from nbtensor_ops.language import Flat, FlatOut, Ids, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape
from nbtensor_ops.routines import AT_ONCE, Stage

# The parts that one launch takes. Even parts of one column then fill a cache line of each row.
_GROUP = 16


@inline
def _next_block(lo: int, hi: int, edges: Any) -> tuple[int, int, int, int]:
    """The first row, the count of rows and the span of columns that come next: a few whole rows, or some of one."""
    width = edges[len(edges) - 1] - edges[0]
    row, first = lo // width, lo % width
    rows = max(1, min(hi - lo, TILE) // width) if first == 0 else 1
    return row, rows, edges[0] + first, edges[0] + min(width, first + hi - lo)


# fmt: off
@kernel(WORDS)
def _join(
    lo: int, hi: int, whole: FlatOut, width: int, edges: Ids,
    a: Flat, b: Flat, c: Flat, d: Flat, e: Flat, f: Flat, g: Flat, h: Flat,
    i: Flat, j: Flat, k: Flat, m: Flat, n: Flat, o: Flat, p: Flat, q: Flat,
) -> None:
    parts = (a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q)
    while lo < hi:
        row, rows, first, last = _next_block(lo, hi, edges)
        for part in range(len(edges) - 1):
            start, stop, own = max(first, edges[part]), min(last, edges[part + 1]), edges[part + 1] - edges[part]
            at = row * own + start - edges[part]
            copy_runs(parts[part], at, own, whole, row * width + start, width, rows, stop - start)
        lo += rows * (last - first)


@kernel(WORDS)
def _split(
    lo: int, hi: int, whole: Flat, width: int, edges: Ids,
    a: FlatOut, b: FlatOut, c: FlatOut, d: FlatOut, e: FlatOut, f: FlatOut, g: FlatOut, h: FlatOut,
    i: FlatOut, j: FlatOut, k: FlatOut, m: FlatOut, n: FlatOut, o: FlatOut, p: FlatOut, q: FlatOut,
) -> None:
    parts = (a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q)
    while lo < hi:
        row, rows, first, last = _next_block(lo, hi, edges)
        for part in range(len(edges) - 1):
            start, stop, own = max(first, edges[part]), min(last, edges[part + 1]), edges[part + 1] - edges[part]
            at = row * own + start - edges[part]
            copy_runs(whole, row * width + start, width, parts[part], at, own, rows, stop - start)
        lo += rows * (last - first)
# fmt: on


_NO_PARTS = {word: [np.empty(0, word)] * _GROUP for word in WORDS}


def prepare_move(
    joins: bool, shape: Shape, axis: int, part_shapes: Sequence[Shape], dtype: DType, on: Stage = AT_ONCE
) -> Callable[[Any, Sequence[Any]], None]:
    """A function of the whole and the parts, which writes the first if it `joins`, and else the others."""
    rows, word = math.prod(shape[:axis]), WORD_OF_SIZE[dtype.itemsize]
    edges = [0, *itertools.accumulate([math.prod(part) // (rows or 1) for part in part_shapes])]
    launch, width, needs_views, groups = (_join if joins else _split)[word], edges[-1], dtype != word, []
    for first in range(0, len(part_shapes), _GROUP):
        own = edges[first : first + _GROUP + 1]
        unused = _NO_PARTS[word][len(own) - 1 :]
        groups.append((rows * (own[-1] - own[0]), np.array(own, INT64), slice(first, first + _GROUP), unused))

    def move(whole: Any, parts: Sequence[Any]) -> None:
        if needs_views:
            whole, parts = as_words(whole), [*map(as_words, parts)]
        for size, own_edges, chosen, unused in groups:
            on.launch(launch, size, GRAIN, whole, width, own_edges, *parts[chosen], *unused)

    return move


def prepare_join(shape: Shape, axis: int, part_shapes: Sequence[Shape], dtype: DType) -> Callable[..., HostArray]:
    """A function that joins parts along `axis` of `shape`. Only their sizes matter, so they may lack that axis."""
    move = prepare_move(True, shape, axis, part_shapes, dtype)

    def join(*parts: HostArray) -> HostArray:
        whole = empty(shape, dtype)
        move(whole, parts)
        return whole

    return join


def prepare_split(
    shape: Shape, axis: int, part_shapes: Sequence[Shape], dtype: DType
) -> Callable[[HostArray], list[HostArray]]:
    """The inverse of `prepare_join`: a function that gives copies of the parts."""
    move = prepare_move(False, shape, axis, part_shapes, dtype)

    def split(whole: HostArray) -> list[HostArray]:
        parts = [empty(part, dtype) for part in part_shapes]
        move(whole, parts)
        return parts

    return split
