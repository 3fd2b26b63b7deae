"""Gathering and scattering along any axis, by checked positions."""

import numpy as np

from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.cuda.kernel import DTYPES, index_kernel, kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Ids, IdsOut, Packs, PacksOut, own_tasks, split, strided
from nbtensor_ops.cuda.library import stable_order
from nbtensor_ops.cuda.lookup.indexing import gather_rows, put_rows
from nbtensor_ops.cuda.memory import cast, empty, transpose, zeros
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.cuda.sparse.products import csr_dot, sum_by_position
from nbtensor_ops.cuda.strided import WORDS, as_words
from nbtensor_ops.kernel import INT64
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


@index_kernel
def _flat_targets(tasks: int, positions: Ids, out: IdsOut, length: int, chosen: int, inner: int) -> None:
    for i in own_tasks(tasks):
        line, column = split(i, inner)
        out[i] = -1 if positions[i] < 0 else (split(line, chosen)[0] * length + positions[i]) * inner + column


@index_kernel
def _runs_as_rows(tasks: int, targets: Ids, indptr: IdsOut) -> None:
    """A CSR row for each sorted target: all of its run if it is the first, else empty. So no run need be counted."""
    for i in own_tasks(tasks):
        is_inside = 0 < i < tasks - 1 and targets[i] == targets[i - 1]
        indptr[i] = lower_bound(targets, i, tasks - 1, targets[i] + 1) if is_inside else i


@kernel(DTYPES)
def _add_runs(tasks: int, targets: Ids, sums: Flat, out: FlatOut) -> None:
    for i in own_tasks(tasks):
        if targets[i] >= 0 and (i == 0 or targets[i] != targets[i - 1]):
            out[targets[i]] += sums[i]


def _add_by_sorting(target: Buffer, values: Buffer, positions: Buffer, length: int, chosen: int, inner: int) -> None:
    """Sort the values by where they go, and sum each run as a sparse product sums a row, with no wait."""
    count = values.size
    targets, indptr = empty((count,), INT64), empty((count + 1,), INT64)
    _flat_targets(count, positions, targets, length, chosen, inner)
    order = stable_order(cast(targets, np.dtype("int32")) if target.size <= 2**31 else targets)  # half the passes
    targets = gather_rows(targets, order)
    _runs_as_rows(count + 1, targets, indptr)
    sums = csr_dot(indptr, order, empty((0,), values.dtype), values.reshape(count, 1))
    _add_runs[values.dtype](count, targets, sums, target)


def add_along(target: Buffer, values: Buffer, positions: Buffer, axis: int) -> None:
    """Add `values` to `target` at `positions` along `axis`; -1 adds nothing. The other sizes of all three agree."""
    outer, chosen, inner = around(positions.shape, axis)
    lines, sizes, device = outer * inner, (target.shape[axis], chosen, inner), current()
    # A thread for each line is quicker than a sort if the lines are short, or enough to occupy the device.
    if chosen > 4 * device.span and 0 < lines < 4 * device.max_blocks:
        _add_by_sorting(target, values, positions, *sizes)
    else:
        _add_along[values.dtype](lines, values, positions, target, *sizes)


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
