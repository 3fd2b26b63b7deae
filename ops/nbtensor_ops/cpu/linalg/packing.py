"""Cutting the factors of a dense product into contiguous panels."""

from typing import Any

from nbtensor_ops.cpu.linalg.tiles import strip_width
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Cube, CubeOut, Flat, FlatOut, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.simd import LANES, load, load_columns, prefetch, splat, store

PANEL = 4 * LANES
_ROWS_PER_RUN = 8


@inline
def transpose_block(
    x: Flat, at: int, stride: int, rows: int, columns: int, out: FlatOut, to: int, out_stride: int
) -> None:
    """Write the transpose of up to LANES rows and columns."""
    columns = min(columns, LANES)
    whole = columns // 4 * 4 if rows >= LANES else 0
    for j in range(0, whole, 4):
        flipped = load_columns(x, at + j, stride)
        store(out, to + j * out_stride, LANES, flipped[0])
        store(out, to + (j + 1) * out_stride, LANES, flipped[1])
        store(out, to + (j + 2) * out_stride, LANES, flipped[2])
        store(out, to + (j + 3) * out_stride, LANES, flipped[3])
    for j in range(whole, columns):
        for i in range(min(rows, LANES)):
            out[to + j * out_stride + i] = x[at + i * stride + j]


@inline
def pack_panel(panel: int, b: Cube, transposed: int, out: CubeOut) -> None:
    """Fill one panel of a stack of matrices cut into columns: `out` is `(stack * panels, depth, up to PANEL)`."""
    depth, columns = out.shape[1], b.shape[1] if transposed else b.shape[2]
    step = out.shape[2]
    panels = (columns + step - 1) // step
    start, first, to = panel // panels * depth * columns, panel % panels * step, panel * depth * step
    width = min(step, columns - first)
    if transposed:
        for j in range(0, width, LANES):
            for k in range(0, depth, LANES):
                at = start + (first + j) * depth + k
                for row in range(LANES):
                    prefetch(b, at + row * depth + 3 * LANES)
                transpose_block(b, at, depth, width - j, depth - k, out, to + k * step + j, step)
    else:
        for k in range(depth):
            for j in range(0, width, LANES):
                store(out, (panel, k, j), LANES, load(b, start + k * columns + first + j, width - j))


@inline
def _pack_flipped(b: Flat, at: int, stride: int, depth: int, count: int, out: FlatOut, to: int) -> None:
    """Write `count` rows of `b`, at most LANES, as columns of a strip."""
    step = strip_width(out)
    if depth >= 4 and at + (LANES - 1) * stride + depth <= b.size:  # further rows fill lanes that no tile stores
        for start in range(0, depth, 4):
            k = min(start, depth - 4)
            flipped = load_columns(b, at + k, stride)
            for i in range(4):
                prefetch(b, at + (LANES + start % LANES + i) * stride + start // LANES * LANES)
                store(out, to + (k + i) * step, LANES, flipped[i])
        return
    for k in range(depth):
        store(out, to + k * step, LANES, splat(out, 0))
        for j in range(count):
            out[to + k * step + j] = b[at + j * stride + k]


@inline
def pack_strips(source: Any, depth: int, width: int, out: FlatOut, to: int) -> None:
    """Copy `depth` by `width` elements into strips of a tile's width, whose rows are padded to whole vectors.

    `source` is `(b, start, stride, whether it is stored transposed)`.
    """
    (b, at, stride, transposed), step = source, strip_width(out)
    if transposed:
        for j in range(0, width, LANES):
            target = to + j // step * step * depth + j % step
            _pack_flipped(b, at + j * stride, stride, depth, min(width - j, LANES), out, target)
        return
    # A few rows at a time, so that both the reads and the writes come in runs.
    for first in range(0, depth, _ROWS_PER_RUN):
        for j in range(0, width, LANES):
            target = to + j // step * step * depth + j % step
            for k in range(first, min(first + _ROWS_PER_RUN, depth)):
                prefetch(b, at + (k + _ROWS_PER_RUN) * stride + j)
                store(out, target + k * step, LANES, load(b, at + k * stride + j, width - j))


@kernel()
def _pack_whole(lo: int, hi: int, b: Flat, depth: int, columns: int, transposed: int, out: FlatOut) -> None:
    panels = (columns + PANEL - 1) // PANEL
    for panel in range(lo, hi):
        start, first = panel // panels * depth * columns, panel % panels * PANEL
        source = (b, start + first * depth, depth, True) if transposed else (b, start + first, columns, False)
        pack_strips(source, depth, min(PANEL, columns - first), out, panel * PANEL * depth)


def size_when_packed(depth: int, columns: int) -> int:
    """The number of elements that `pack_factor` gives."""
    return depth * -(-columns // PANEL) * PANEL


def pack_factor(b: Buffer, depth: int, columns: int, transposed: bool) -> Buffer:
    """The right factor of a product, in the form that `prepare_matmul` takes with `is_packed`."""
    return pack_factors(b, depth, columns, transposed, 1)


def pack_factors(b: Buffer, depth: int, columns: int, transposed: bool, stack: int) -> Buffer:
    """`pack_factor` for a `stack` of matrices in turn."""
    out = empty((stack * size_when_packed(depth, columns),), b.dtype)
    _pack_whole[b.dtype](stack * -(-columns // PANEL), grain_for(depth * PANEL), b, depth, columns, transposed, out)
    return out
