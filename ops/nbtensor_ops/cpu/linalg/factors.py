"""Factorizations of stacks of float32 or float64 matrices, of the shape (count, rows, columns).

A function that can fail also returns the position of the first matrix for which it did, or None.
"""

import numpy as np

from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.linalg import lapack, tiny_factors
from nbtensor_ops.cpu.memory import copy
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Cube, RowsOut
from nbtensor_ops.launcher import empty
from nbtensor_ops.simd import LANES, lane, load, splat, store

# LAPACK's routines work in blocks of up to this many columns, if they have the room.
_BLOCK = 64
# Threads share the columns of a large system in pieces of this width, which must not follow their number.
_PIECE = 128
# Up to this many multiplications, our loop solves a system faster than BLAS.
_TINY_SYSTEM = 512


def _first(flags: HostArray) -> int | None:
    return int(np.flatnonzero(flags)[0]) if flags.any() else None


def _keep_lower(x: HostArray) -> HostArray:
    np.copyto(x, 0, where=~np.tri(x.shape[1], dtype=bool))
    return x


def cholesky(a: HostArray) -> tuple[HostArray, int | None]:
    """The lower triangular factors of the symmetric matrices that have the lower triangles of `a`."""
    count, order, _ = a.shape
    if order <= tiny_factors.MOST_ROWS:
        out = empty(a.shape, a.dtype)
        failed = tiny_factors.cholesky[a.dtype](count, grain_for(order**3), a, out)
        return out, failed - 1 if failed else None
    out, status = copy(a), np.zeros(count, np.int32)
    lapack.run("potrf", a.dtype, (count,), order**3 // 3, "U", order, out, order, status)
    return _keep_lower(out), _first(status)


@kernel(prebuilt=())
def _substitute_vector(lo: int, hi: int, a: Cube, transposed: int, lower: int, x: RowsOut) -> None:
    """Solve for one column in place, reading `a` along its rows. BLAS would first copy the whole triangle."""
    order = a.shape[1]
    for matrix in range(lo, hi):
        for done in range(order):
            i = order - 1 - done if lower == transposed else done
            start, stop = (0, i) if lower else (i + 1, order)
            if transposed:
                x[matrix, i] /= a[matrix, i, i]
                for j in range(start, stop, LANES):
                    share = load(a, (matrix, i, j), stop - j) * x[matrix, i]
                    store(x, (matrix, j), stop - j, load(x, (matrix, j), stop - j) - share)
            else:
                sums = splat(a, 0)
                for j in range(start, stop, LANES):
                    sums += load(a, (matrix, i, j), stop - j) * load(x, (matrix, j), stop - j)
                x[matrix, i] = (x[matrix, i] - lane(fold(add, sums), 0)) / a[matrix, i, i]


def solve_triangular(a: HostArray, b: HostArray, lower: bool, transposed: bool) -> HostArray:
    """The `x` for which one triangle of `a`, or its transpose, times `x` is `b`."""
    count, order, columns = b.shape
    if order * order * columns <= _TINY_SYSTEM:
        out, grain = empty(b.shape, b.dtype), grain_for(order * order * columns)
        tiny_factors.substitute[a.dtype](count, grain, a, b, int(transposed), int(lower == transposed), out)
        return out
    if columns == 1:
        out = copy(b).reshape(count, order)
        _substitute_vector[a.dtype](count, grain_for(order * order // 2), a, int(transposed), int(lower), out)
        return out.reshape(b.shape)
    out, piece = copy(b), _PIECE * max(_PIECE // order, 1)
    widths = np.minimum(columns - np.arange(0, columns, piece), piece).astype(np.int32)[None]
    form, one = ("R", "U" if lower else "L", "T" if transposed else "N", "N"), np.ones((1, 1), a.dtype)
    system = widths, order, one, a[:, None], order, out[:, 0, ::piece], columns
    lapack.run("trsm", a.dtype, (count, widths.size), order * order * min(columns, piece), *form, *system)
    return out


def eliminate(a: HostArray, inverts: bool) -> tuple[HostArray, HostArray]:
    """For each matrix, a column of pivots whose product is its determinant, and with `inverts` its inverse.

    That is arbitrary where a pivot is zero.
    """
    count, order, _ = a.shape
    if order <= tiny_factors.MOST_ROWS:
        pivots, out = empty((order, count), a.dtype), empty((count * inverts, order, order), a.dtype)
        tiny_factors.eliminate[a.dtype, order](count, grain_for(2 * order**3), a, pivots, out)
        return pivots, out
    out, swaps, status = copy(a), np.empty((count, order), np.int32), np.empty(count, np.int32)
    lapack.run("getrf", a.dtype, (count,), 2 * order**3 // 3, order, order, out, order, swaps, status)
    diagonals = out.diagonal(0, 1, 2)
    pivots = np.where(swaps == np.arange(1, order + 1), diagonals, -diagonals).T
    if inverts:
        room = empty((count, order * min(order, _BLOCK)), a.dtype)
        lapack.run("getri", a.dtype, (count,), 4 * order**3 // 3, order, out, order, swaps, room, room.shape[1], status)
    return pivots, out


def symmetric_eigen(a: HostArray) -> tuple[HostArray, HostArray, int | None]:
    """The eigenvectors, as rows whose largest element is positive, and the ascending eigenvalues.

    Only the lower triangles are read. One that is not finite gives NaN.
    """
    count, order, _ = a.shape
    vectors, values, status = copy(a), empty((count, order), a.dtype), np.zeros(count, np.int32)
    if not a.size:
        return vectors, values, None
    is_void = np.zeros(count, bool) if np.isfinite(a).all() else ~np.isfinite(_keep_lower(vectors)).all((1, 2))
    vectors[is_void] = 0  # LAPACK would give arbitrary numbers for these
    room = empty((count, 1 + order * (6 + 2 * order + min(order, _BLOCK))), a.dtype)
    indices = np.empty((count, 3 + 5 * order), np.int32)
    if room.shape[1] >= 2**31:
        raise MemoryError(f"the eigenvectors of a matrix with {order} rows need more room than LAPACK can address")
    rooms = room, room.shape[1], indices, indices.shape[1]
    arguments = "V", "U", order, vectors, order, values, *rooms, status
    # For the smallest matrices, threads would mostly wait for the lock on OpenBLAS's buffers.
    lapack.run("syevd", a.dtype, (count,), 7 * order**3, *arguments, is_serial=order <= 4)
    vectors *= np.sign(np.take_along_axis(vectors, np.abs(vectors).argmax(2, keepdims=True), 2))
    vectors[is_void] = values[is_void] = np.nan
    return vectors, values, _first(status)


def lq(a: HostArray) -> tuple[HostArray, HostArray]:
    """`q` with orthonormal rows and the lower triangular `l`, for which `l @ q` is `a`. The signs are Householder's."""
    count, rows, columns = a.shape
    q = copy(a)
    if columns <= tiny_factors.MOST_ROWS or not rows:
        lower = empty((count, rows, rows), a.dtype)
        tiny_factors.lq[a.dtype](count, grain_for(4 * rows * rows * columns), q, lower)
        return q, lower
    scales, status = empty((count, rows), a.dtype), np.empty(count, np.int32)
    room = empty((count, rows * min(rows, _BLOCK)), a.dtype)
    rest, operations = (q, columns, scales, room, room.shape[1], status), 2 * rows * rows * columns
    lapack.run("geqrf", a.dtype, (count,), operations, columns, rows, *rest)
    lower = _keep_lower(q[:, :, :rows].copy())
    lapack.run("orgqr", a.dtype, (count,), operations, columns, rows, rows, *rest)
    return q, lower
