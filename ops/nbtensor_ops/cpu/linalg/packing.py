"""Cutting the factors of a dense product into contiguous panels."""

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Cube, CubeOut, Flat, FlatOut, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.simd import LANES, load, load_columns, prefetch, store

PANEL = 4 * LANES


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
    """Fill one panel of `pack_panels`."""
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


@kernel()
def _pack(lo: int, hi: int, b: Cube, transposed: int, out: CubeOut) -> None:
    for panel in range(lo, hi):
        pack_panel(panel, b, transposed, out)


def pack_panels(b: Buffer, transposed: bool) -> Buffer:
    """A stack of matrices cut into panels of columns: `(stack * panels, depth, up to PANEL)`."""
    depth, columns = (b.shape[2], b.shape[1]) if transposed else b.shape[1:]
    out = empty((len(b) * -(-columns // PANEL), depth, min(PANEL, -(-columns // LANES) * LANES)), b.dtype)
    _pack[b.dtype](len(out), grain_for(depth * out.shape[2]), b, transposed, out)
    return out


@kernel()
def _transpose(lo: int, hi: int, x: Cube, out: CubeOut) -> None:
    """A task is a band of LANES rows of `out`."""
    rows, columns = x.shape[1], x.shape[2]
    bands = (columns + LANES - 1) // LANES
    for task in range(lo, hi):
        start, j = task // bands * rows * columns, task % bands * LANES
        for i in range(0, rows, LANES):
            at = start + i * columns + j
            for row in range(LANES, 2 * LANES):
                prefetch(x, at + row * columns)
            transpose_block(x, at, columns, rows - i, columns - j, out, start + j * rows + i, rows)


def transpose_stack(x: Buffer) -> Buffer:
    """The transpose of each matrix in a stack."""
    stack, rows, columns = x.shape
    out = empty((stack, columns, rows), x.dtype)
    _transpose[x.dtype](stack * -(-columns // LANES), grain_for(rows * LANES), x, out)
    return out
