"""What comes from CuPy (GEMM, sorting and running sums), and the products that its GEMM serves badly."""

import math
from typing import Any

from nbtensor_ops.cuda.inner_products import inner_product
from nbtensor_ops.cuda.kernel import DTYPES, FLOATS, kernel, pack_for, packed, team_for
from nbtensor_ops.cuda.language import Flat, FlatOut, Packs, Real, Sizes, element, lane_in, own_tasks, split, team_tasks
from nbtensor_ops.cuda.memory import empty, fill, zeros
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.kernel import FLOAT32, FLOAT64, INT64

# cuBLAS promises no order for its float32 sums, so products with more terms than this are summed in spans.
_MOST_TERMS = 1 << 20
_SPAN = 1 << 10


@kernel([dtype for dtype in DTYPES if dtype.kind != "f"])
def _integer_matmul(
    tasks: int, a: Flat, b: Flat, out: FlatOut, rows: int, terms: int, columns: int, steps: Sizes
) -> None:
    for i in own_tasks(tasks):
        stacked_row, column = split(i, columns)
        matrix, row = split(stacked_row, rows)
        at_a, at_b = matrix * rows * terms + row * steps[0], matrix * terms * columns + column * steps[3]
        total = element(out, 0)
        for k in range(terms):
            total += a[at_a + k * steps[1]] * b[at_b + k * steps[2]]
        out[i] = total


@kernel(packed(FLOATS))
def _row_dots(tasks: int, lanes: int, a: Packs, b: Packs, width: int, out: FlatOut) -> None:
    for row in team_tasks(tasks, lanes):
        total = inner_product(element(out, 0), a, row * width, b, row * width, width, lanes)
        if lane_in(lanes) == 0:
            out[row] = total


def _long_product(library: Any, left: Any, right: Any) -> Any:
    """`left @ right` in float64, from the float32 products of spans of the terms."""
    left, right = left.astype(FLOAT32, copy=False), right.astype(FLOAT32, copy=False)
    (*stack, rows, terms), columns = left.shape, right.shape[-1]
    span = max(_SPAN, min(rows, columns))  # the products then take no more memory than a factor
    count, whole = terms // span, terms - terms % span
    spans = left[..., :whole].reshape(*stack, rows, count, span).swapaxes(-2, -3)
    total = library.matmul(spans, right[..., :whole, :].reshape(*stack, count, span, columns)).sum(-3, FLOAT64)
    return total + library.matmul(left[..., whole:], right[..., whole:, :]) if whole < terms else total


def matmul(a: Buffer, b: Buffer, transpose_a: bool = False, transpose_b: bool = False) -> Buffer:
    """The product of two matrices, or of two equally long stacks of them."""
    (rows, terms), columns = a.shape[-2:][:: -1 if transpose_a else 1], b.shape[-2 if transpose_b else -1]
    shape, device = (*a.shape[:-2], rows, columns), current()
    if not a.size or not b.size:
        return zeros(shape, a.dtype)
    out, is_long = empty(shape, a.dtype), terms > _MOST_TERMS and a.dtype != FLOAT64
    # A GEMM for each of many inner products would leave the device idle, and for one CuPy rounds the terms to float16.
    if a.dtype.kind == "f" and rows == columns == 1 and (out.size > 1 or a.dtype.itemsize == 2) and not is_long:
        pack = pack_for(terms, a, b)
        _row_dots[a.dtype, pack](out.size, team_for(terms // pack), a, b, terms // pack, out)
    elif a.dtype.kind == "f":
        left, right = (
            device.view(x).swapaxes(-1, -2) if flips else device.view(x)
            for x, flips in ((a, transpose_a), (b, transpose_b))
        )
        if is_long:
            device.view(out)[...] = _long_product(device.library, left, right)
        else:
            device.library.matmul(left, right, out=device.view(out))
    else:  # cuBLAS has no exact product of integers
        steps = (*((1, rows) if transpose_a else (terms, 1)), *((1, terms) if transpose_b else (columns, 1)))
        _integer_matmul[a.dtype](out.size, a, b, out, rows, terms, columns, steps)
    return out


@kernel(FLOATS)
def _sort_keys(tasks: int, x: Flat, nan: Real, out: FlatOut) -> None:
    """One bit pattern for every NaN and one for both zeros, since CuPy's radix sort compares bits."""
    for i in own_tasks(tasks):
        value = x[i]
        out[i] = nan if value != value else element(x, 0) if value == element(x, 0) else value


def stable_order(x: Buffer, axis: int = 0) -> Buffer:
    """The int64 positions that sort `x` along `axis`. Ties keep their order; NaN comes last."""
    if not x.size:
        return empty(x.shape, INT64)
    keys, device = x, current()
    if x.dtype.kind == "f":
        keys = empty(x.shape, x.dtype)
        _sort_keys[x.dtype](x.size, x, math.nan, keys)
    return device.adopt(device.library.argsort(device.view(keys), axis))


def sums_before(counts: Buffer) -> Buffer:
    """For a flat int64 buffer, the sum of the elements before each, and then of all."""
    out, device = empty((counts.size + 1,), INT64), current()
    fill(out[:1], 0)
    if counts.size:
        device.library.cumsum(device.view(counts), out=device.view(out[1:]))
    return out


def last_of(numbers: Buffer) -> int:
    """The last of some int64 numbers. Waits for the device."""
    return int(current().download(numbers[-1:])[0])
