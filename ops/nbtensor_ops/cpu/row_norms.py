"""Standardising each row of a matrix, and the gradient of that.

`gamma` and `beta` have a number for each column, or with `by_row` for each row, starting again when they run out.
Beside float16 data they are float32, as are the statistics.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from nbtensor_ops import maths
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.lines import FARTHEST_PREFETCH, line_sum, line_sums, row_line
from nbtensor_ops.cpu.memory import Buffer, cast
from nbtensor_ops.cpu.reductions import fold, padded, prepare_reduce
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOAT32, FLOAT64, grain_for, kernel
from nbtensor_ops.language import Argument, Flat, FlatOut, Number, Real, Rows, RowsOut, inline
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import fma, like
from nbtensor_ops.routines import AT_ONCE, Stage, Steps, parts_of
from nbtensor_ops.simd import LANES, lane, load, prefetch, scalar, splat, store

_Float32 = Annotated[Any, Argument("float32", 1)]
_Float32Out = Annotated[Any, Argument("float32", 1, writes=True)]

# The rows of a tile stay in the first cache from one stage to the next.
_TILE_ELEMENTS = 2048
# Below this, float32 squares that have vanished may matter.
_SMALLEST_VARIANCE = 1e-30
_MOST_ROWS_PER_BLOCK = 128


@inline
def _total(sums: Number) -> Number:
    return lane(fold(add, sums), 0)


@inline
def _values(x: Rows, at: int, count: int) -> Number:
    return load(x, at, count)


@inline
def _squared_distances(operands: Any, at: int, count: int) -> Number:
    x, mean, out = operands
    prefetch(out, at)
    distances = padded(load(x, at, count) - mean, count, splat(x, 0))
    return distances * distances


@inline
def _standardise_tiles(
    lo: int, hi: int, x: Rows, gamma: Flat, beta: Flat, by_row: int, eps: Real, out: RowsOut, means: FlatOut,
    spreads: FlatOut,
) -> int:  # fmt: skip
    """Each stage takes a tile of rows, whose latencies then overlap. Returns 1 if float32 is too narrow."""
    width, zero, status = x.shape[1], splat(x, 0), 0
    size, tile = scalar(x, width), _TILE_ELEMENTS // (width + 1) + 1
    ahead = min(tile * width, FARTHEST_PREFETCH)
    for first in range(lo, hi, tile):
        last = min(first + tile, hi)
        for row in range(first, last):
            means[row] = _total(line_sum(_values, x, row_line(row, width), zero)) / size
        for row in range(first, last):
            variance = _total(line_sum(_squared_distances, (x, means[row], out), row_line(row, width), zero)) / size
            if not _SMALLEST_VARIANCE < variance + eps < math.inf:
                status = 1
            # A variance that overflows gives NaN, where it would give `beta`.
            spreads[row] = maths.sqrt(variance + eps) + (variance - variance)
        for row in range(first, last):
            mean, inverse, scales, shifts = means[row], like(size, 1) / spreads[row], zero, zero
            if by_row:
                scales, shifts = splat(x, gamma[row % len(gamma)]), splat(x, beta[row % len(gamma)])
            for i in range(0, width, LANES):
                at, count = row * width + i, width - i
                prefetch(x, at + ahead)
                if not by_row:
                    scales, shifts = load(gamma, i, count), load(beta, i, count)
                store(out, at, count, fma((load(x, at, count) - mean) * inverse, scales, shifts))
    return status


@kernel()
def _standardise(
    lo: int, hi: int, x: Rows, gamma: Flat, beta: Flat, by_row: int, eps: Real, out: RowsOut, means: FlatOut,
    spreads: FlatOut,
) -> int:  # fmt: skip
    return _standardise_tiles(lo, hi, x, gamma, beta, by_row, eps, out, means, spreads)


@kernel([])
def _standardise_halves(
    lo: int, hi: int, x: Rows, gamma: _Float32, beta: _Float32, by_row: int, eps: Real, out: RowsOut,
    means: _Float32Out, spreads: _Float32Out,
) -> int:  # fmt: skip
    return _standardise_tiles(lo, hi, x, gamma, beta, by_row, eps, out, means, spreads)


def standardise_rows_into(
    launch: Callable[..., Any], results: Sequence[Buffer], x: Buffer, gamma: Buffer, beta: Buffer, eps: float,
    by_row: bool,
) -> Any:  # fmt: skip
    """The launch of `standardise_rows`, whose status is not 0 if float32 is too narrow."""
    (rows, width), standardise = x.shape, (_standardise if x.dtype == gamma.dtype else _standardise_halves)[x.dtype]
    return launch(standardise, rows, grain_for(2 * (width + LANES)), x, gamma, beta, by_row, eps, *results)


def standardise_rows(x: Buffer, gamma: Buffer, beta: Buffer, eps: float, by_row: bool) -> tuple[Buffer, Buffer, Buffer]:
    """`(x - mean) / spread * gamma + beta`, then each row's `mean` and `spread`, which is `sqrt(variance + eps)`."""
    rows, dtype, wide = len(x), x.dtype, gamma.dtype
    results = empty(x.shape, dtype), empty((rows,), wide), empty((rows,), wide)
    if standardise_rows_into(AT_ONCE.launch, results, x, gamma, beta, eps, by_row) and dtype == FLOAT32:
        x, gamma, beta = (cast(part, FLOAT64) for part in (x, gamma, beta))
        out, means, spreads = standardise_rows(x, gamma, beta, eps, by_row)
        return cast(out, dtype), cast(means, dtype), cast(spreads, dtype)
    return results


@inline
def _heads_and_products(operands: Any, at: int, count: int) -> tuple[Number, Number]:
    grad, x, gamma, by_row, start, mean, inverse = operands
    heads = load(grad, at, count) if by_row else load(grad, at, count) * load(gamma, at - start, count)
    return heads, heads * padded((load(x, at, count) - mean) * inverse, count, splat(x, 0))


@inline
def _gradient_of_blocks(
    lo: int, hi: int, grad: Rows, x: Rows, gamma: Flat, means: Flat, spreads: Flat, by_row: int, block: int,
    out: RowsOut, of_gamma: FlatOut, of_beta: FlatOut,
) -> None:  # fmt: skip
    """A task is a block of rows. It leaves the parameters' gradients from each row, or else from the whole block."""
    width, zero = x.shape[1], splat(x, 0)
    size, ahead = scalar(x, width), min(width, FARTHEST_PREFETCH)
    for task in range(lo, hi):
        for row in range(task * block, min(task * block + block, len(x))):
            mean, inverse, scales = means[row], like(size, 1) / spreads[row], zero
            operands = grad, x, gamma, by_row, row * width, mean, inverse
            totals, products = line_sums(_heads_and_products, operands, row_line(row, width), zero)
            total, product = _total(totals), _total(products)
            if by_row:
                of_gamma[row], of_beta[row], scale = product, total, gamma[row % len(gamma)]
                total, product, scales = total * scale, product * scale, splat(x, scale)
            offset, slope = -total / size, -product / size
            for i in range(0, width, LANES):
                at, count = row * width + i, width - i
                prefetch(grad, at + ahead)
                prefetch(x, at + ahead)
                heads, standard = load(grad, at, count), (load(x, at, count) - mean) * inverse
                if not by_row:
                    scales, own, for_gamma, for_beta = load(gamma, i, count), task * width + i, zero, zero
                    if row > task * block:
                        for_gamma, for_beta = load(of_gamma, own, count), load(of_beta, own, count)
                    store(of_gamma, own, count, fma(heads, standard, for_gamma))
                    store(of_beta, own, count, for_beta + heads)
                store(out, at, count, fma(standard, slope, fma(heads, scales, offset)) * inverse)


@kernel()
def _standardise_gradient(
    lo: int, hi: int, grad: Rows, x: Rows, gamma: Flat, means: Flat, spreads: Flat, by_row: int, block: int,
    out: RowsOut, of_gamma: FlatOut, of_beta: FlatOut,
) -> None:  # fmt: skip
    _gradient_of_blocks(lo, hi, grad, x, gamma, means, spreads, by_row, block, out, of_gamma, of_beta)


@kernel([])
def _standardise_gradient_of_halves(
    lo: int, hi: int, grad: Rows, x: Rows, gamma: _Float32, means: _Float32, spreads: _Float32, by_row: int,
    block: int, out: RowsOut, of_gamma: _Float32Out, of_beta: _Float32Out,
) -> None:  # fmt: skip
    _gradient_of_blocks(lo, hi, grad, x, gamma, means, spreads, by_row, block, out, of_gamma, of_beta)


def standardise_rows_gradient_into(
    on: Stage, results: Sequence[Buffer], grad: Buffer, x: Buffer, gamma: Buffer, means: Buffer, spreads: Buffer,
    by_row: bool,
) -> None:  # fmt: skip
    """The steps of `standardise_rows_gradient`, for data that is not empty."""
    (rows, width), dtype, count, (out, *totals) = x.shape, x.dtype, gamma.size, results
    block = 1 if by_row else min(max(rows // 8, 4), _MOST_ROWS_PER_BLOCK)
    blocks, grain = -(-rows // block), grain_for(3 * block * (width + LANES))
    shape = rows // count if by_row else blocks, count
    shares = on.temporary(shape, gamma.dtype), on.temporary(shape, gamma.dtype)
    launch = (_standardise_gradient if dtype == gamma.dtype else _standardise_gradient_of_halves)[dtype]
    on.launch(launch, blocks, grain, grad, x, gamma, means, spreads, by_row, block, out, *shares)
    for total, share in zip(totals, shares, strict=True):
        _adding_shares(shape, gamma.dtype)(on, total, share)
    on.release(*shares)


@functools.lru_cache(64)
def _adding_shares(shape: Shape, dtype: DType) -> Steps:
    return parts_of(prepare_reduce(add, shape, dtype, (0,), shape[1:]))[0]


def standardise_rows_gradient(
    grad: Buffer, x: Buffer, gamma: Buffer, means: Buffer, spreads: Buffer, by_row: bool
) -> tuple[Buffer, Buffer, Buffer]:
    """The gradients of `x`, `gamma` and `beta`, given that of the first result of `standardise_rows`."""
    results = empty(x.shape, x.dtype), empty((len(gamma),), gamma.dtype), empty((len(gamma),), gamma.dtype)
    if not x.size:
        return results[0], zeros(gamma.shape, gamma.dtype), zeros(gamma.shape, gamma.dtype)
    standardise_rows_gradient_into(AT_ONCE, results, grad, x, gamma, means, spreads, by_row)
    return results
