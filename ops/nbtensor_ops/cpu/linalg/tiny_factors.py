"""Factorizations of matrices so small that a call of LAPACK would cost more than its arithmetic."""

from nbtensor_ops.kernel import kernel
from nbtensor_ops.language import Constant, Cube, CubeOut, Number, RowsOut, inline
from nbtensor_ops.maths import fabs, sqrt
from nbtensor_ops.simd import scalar, stack

MOST_ROWS = 8  # the literal sizes of the buffers on the stack follow from it


@kernel(prebuilt=())
def cholesky(lo: int, hi: int, a: Cube, out: CubeOut) -> int:
    """Returns one more than the position of the first matrix that is not positive definite."""
    order = a.shape[1]
    for matrix in range(lo, hi):
        for i in range(order):
            for j in range(i + 1):
                rest = a[matrix, i, j]
                for k in range(j):
                    rest -= out[matrix, i, k] * out[matrix, j, k]
                if j < i:
                    out[matrix, i, j], out[matrix, j, i] = rest / out[matrix, j, j], 0
                elif rest <= 0:
                    return matrix + 1
                else:
                    out[matrix, i, i] = sqrt(rest)
    return 0


@kernel(prebuilt=())
def substitute(lo: int, hi: int, a: Cube, b: Cube, transposed: int, backwards: int, out: CubeOut) -> None:
    """Solve row by row, from the first or from the last."""
    order = a.shape[1]
    row_step, column_step = (1, order) if transposed else (order, 1)
    first, direction = (order - 1, -1) if backwards else (0, 1)
    for matrix in range(lo, hi):
        for done in range(order):
            i = first + done * direction
            row = matrix * order * order + i * row_step
            for j in range(b.shape[2]):
                rest, k = b[matrix, i, j], first
                while k != i:
                    rest -= a[row + k * column_step] * out[matrix, k, j]
                    k += direction
                out[matrix, i, j] = rest / a[row + i * column_step]


@kernel(prebuilt=())
def eliminate(lo: int, hi: int, order: Constant, a: Cube, pivots: RowsOut, inverses: CubeOut) -> None:
    """Gaussian elimination, with a column of `pivots` for each matrix. A pivot that took a swap of rows is negated.

    The identity stands beside each matrix, and unless `inverses` is empty, back substitution makes it the inverse.
    The loops are too short to pay for themselves, so the `order` is a constant that unrolls them.
    """
    rows, step = stack(a, 128), 2 * MOST_ROWS
    for matrix in range(lo, hi):
        for i in range(order):
            for j in range(order):
                rows[i * step + j], rows[i * step + order + j] = a[matrix, i, j], scalar(a, i == j)
        for k in range(order):
            best, here = k * step, k * step
            for i in range(k + 1, order):
                candidate = rows[i * step + k]
                best = i * step if fabs(candidate) > fabs(rows[best + k]) or candidate != candidate else best
            for j in range(k, 2 * order):
                rows[here + j], rows[best + j] = rows[best + j], rows[here + j]
            pivot = rows[here + k]
            pivots[k, matrix] = pivot if best == here else -pivot
            for i in range(k + 1, order if pivot != 0 else 0):
                factor = rows[i * step + k] / pivot
                for j in range(k + 1, 2 * order):
                    rows[i * step + j] -= factor * rows[here + j]
        for i in range(order - 1 if inverses.size else -1, -1, -1):
            for j in range(order):
                rest = rows[i * step + order + j]
                for k in range(i + 1, order):
                    rest -= rows[i * step + k] * inverses[matrix, k, j]
                inverses[matrix, i, j] = rest / rows[i * step + i]


@inline
def _reflect_later_rows(q: CubeOut, matrix: int, k: int, factor: Number) -> None:
    """By the vector that is 1 in column `k`, and goes on as row `k` does."""
    for i in range(k + 1, q.shape[1]):
        share = q[matrix, i, k]
        for j in range(k + 1, q.shape[2]):
            share += q[matrix, i, j] * q[matrix, k, j]
        share *= factor
        q[matrix, i, k] -= share
        for j in range(k + 1, q.shape[2]):
            q[matrix, i, j] -= share * q[matrix, k, j]


@kernel(prebuilt=())
def lq(lo: int, hi: int, q: CubeOut, lower: CubeOut) -> None:
    """Householder's reflections with LAPACK's signs. `q` starts as the input, and holds their vectors meanwhile."""
    rows, columns, factors = q.shape[1], q.shape[2], stack(q, 8)
    for matrix in range(lo, hi):
        for k in range(rows):
            first, size, factors[k] = q[matrix, k, k], scalar(q, 0), 0
            for j in range(k + 1, columns):
                size += fabs(q[matrix, k, j])
            if size != 0:
                size, squares = size + fabs(first), scalar(q, 0)  # scaled, no square overflows or vanishes
                for j in range(k, columns):
                    squares += (q[matrix, k, j] / size) * (q[matrix, k, j] / size)
                diagonal = sqrt(squares) * (size if 1 / first < 0 else -size)
                for j in range(k + 1, columns):
                    q[matrix, k, j] /= first - diagonal
                q[matrix, k, k], factors[k] = diagonal, (diagonal - first) / diagonal
                _reflect_later_rows(q, matrix, k, factors[k])
            for i in range(rows):
                lower[matrix, i, k] = q[matrix, i, k] if i >= k else 0
            for i in range(k, rows):
                q[matrix, i, k] = 0
        for k in range(rows - 1, -1, -1):
            _reflect_later_rows(q, matrix, k, factors[k])
            q[matrix, k, k] = 1 - factors[k]
            for j in range(k + 1, columns):
                q[matrix, k, j] *= -factors[k]
