"""Gathering and scattering along any axis, by checked positions."""

from nbtensor_ops.cuda.kernel import DTYPES, kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Ids, Packs, PacksOut, own_tasks, split, strided
from nbtensor_ops.cuda.lookup.indexing import put_rows
from nbtensor_ops.cuda.memory import WORDS, as_words, empty, transpose, zeros
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.sparse.products import sum_by_position
from nbtensor_ops.layout import Shape, around

_SINGLE_WORDS = [key for key in WORDS if key[1] == 1]


@kernel(_SINGLE_WORDS)
def _gather_along(tasks: int, x: Packs, positions: Ids, out: PacksOut, length: int, chosen: int, inner: int) -> None:
    for i in own_tasks(tasks):
        line, column = split(i, inner)
        out[i] = x[(split(line, chosen)[0] * length + positions[i]) * inner + column]


def gather_along(x: Buffer, positions: Buffer, axis: int) -> Buffer:
    """Elements of `x` chosen along `axis`. `positions` has the shape of `x` on the other axes."""
    out = empty(positions.shape, x.dtype)
    key, _, (source, target) = as_words(1, x, out)
    _gather_along[key](out.size, source, positions, target, x.shape[axis], *around(positions.shape, axis)[1:])
    return out


@kernel(DTYPES)
def _add_along(tasks: int, values: Flat, positions: Ids, out: FlatOut, length: int, chosen: int, inner: int) -> None:
    """One thread owns each line along the axis, so repeated positions add up in order."""
    for task in own_tasks(tasks):
        outer, column = split(task, inner)
        for at in strided(outer * chosen * inner + column, (outer + 1) * chosen * inner, inner):
            if positions[at] >= 0:
                out[(outer * length + positions[at]) * inner + column] += values[at]


def add_along(target: Buffer, values: Buffer, positions: Buffer, axis: int) -> None:
    """Add `values` to `target` at `positions` along `axis`; -1 adds nothing. The other sizes of all three agree."""
    outer, chosen, inner = around(positions.shape, axis)
    _add_along[values.dtype](outer * inner, values, positions, target, target.shape[axis], chosen, inner)


def scatter_along(values: Buffer, positions: Buffer, axis: int, shape: Shape) -> Buffer:
    """`add_along` on zeros of `shape`."""
    out = zeros(shape, values.dtype)
    add_along(out, values, positions, axis)
    return out


@kernel(_SINGLE_WORDS)
def _one_hot(tasks: int, positions: Ids, off_and_on: Packs, out: PacksOut, depth: int) -> None:
    for i in own_tasks(tasks):
        row, column = split(i, depth)
        out[i] = off_and_on[1 if positions[row] == column else 0]


def one_hot(positions: Buffer, depth: int, off_and_on: Buffer) -> Buffer:
    """A new last axis that has the second of two numbers at each position, and the first elsewhere; -1 is nowhere."""
    out = empty((*positions.shape, depth), off_and_on.dtype)
    key, _, (source, target) = as_words(1, off_and_on, out)
    _one_hot[key](out.size, positions, source, target, depth)
    return out


@kernel(WORDS)
def _gather_slices(tasks: int, x: Packs, positions: Ids, out: PacksOut, length: int, chosen: int, width: int) -> None:
    for task in own_tasks(tasks):
        line, column = split(task, width)
        outer, i = split(line, chosen)
        out[task] = x[(outer * length + positions[i]) * width + column]


def gather_slices(x: Buffer, positions: Buffer, axis: int) -> Buffer:
    """The slices of `x` at the one-dimensional `positions` along `axis`."""
    (outer, length, inner), chosen = around(x.shape, axis), len(positions)
    out = empty((*x.shape[:axis], chosen, *x.shape[axis + 1 :]), x.dtype)
    key, width, (source, target) = as_words(inner, x, out)
    _gather_slices[key](outer * chosen * width, source, positions, target, length, chosen, width)
    return out


def scatter_slices(values: Buffer, positions: Buffer, axis: int, length: int) -> Buffer:
    """Zeros with `length` on `axis`, and each slice of `values` added at its position. It sums them as rows."""
    outer, chosen, inner = around(values.shape, axis)
    rows = (
        values.reshape(chosen, 1, inner) if outer == 1 else transpose(values.reshape(outer, chosen, inner), (1, 0, 2))
    )
    out = zeros((length, outer, inner), values.dtype)
    put_rows(out, *sum_by_position(positions, length, rows))
    shape = (*values.shape[:axis], length, *values.shape[axis + 1 :])
    return (out if outer == 1 else transpose(out, (1, 0, 2))).reshape(shape)
