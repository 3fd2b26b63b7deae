"""What comes from CuPy (GEMM, sorting and running sums), and the products that its GEMM serves badly."""

from typing import Any

from nbtensor_ops.backend import DType
from nbtensor_ops.cuda.elementwise import add_all
from nbtensor_ops.cuda.kernel import DTYPES, FLOATS, kernel, pack_for, packed, team_for
from nbtensor_ops.cuda.language import (
    Flat,
    FlatOut,
    Packs,
    Sizes,
    element,
    fold,
    lane_in,
    own_tasks,
    split,
    strided,
    team_tasks,
)
from nbtensor_ops.cuda.memory import cast, empty, fill, zeros
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOAT32, INT64
from nbtensor_ops.language import Number, inline
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import fma
from nbtensor_ops.summation import settle_when_due

# cuBLAS may add a product's terms one after another, which would drift in a deeper one.
_MAX_DEPTH = 8192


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


@inline
def inner_product(zero: Number, a: Packs, a_at: int, b: Packs, b_at: int, count: int, lanes: int) -> Number:
    """The sum of the products of `count` packs of each buffer, from `a_at` and `b_at` on. A whole team calls it."""
    total, recent, pending = zero, zero, 0
    for at in strided(lane_in(lanes), count, lanes):
        left, right = a[a_at + at], b[b_at + at]
        for k in range(len(left)):
            recent = fma(left[k], right[k], recent)
        total, recent, pending = settle_when_due(total, recent, pending)
    return fold(add, total + recent, lanes)


@kernel(packed(FLOATS))
def _row_dots(tasks: int, lanes: int, a: Packs, b: Packs, width: int, out: FlatOut) -> None:
    for row in team_tasks(tasks, lanes):
        total = inner_product(element(out, 0), a, row * width, b, row * width, width, lanes)
        if lane_in(lanes) == 0:
            out[row] = total


def _gemm(left: Any, right: Any, shape: Shape, dtype: DType) -> Buffer:
    """The product of two of the library's arrays. A deep one is the sum of two that are half as deep."""
    if left.shape[-1] > _MAX_DEPTH:
        halves = slice(left.shape[-1] // 2), slice(left.shape[-1] // 2, None)
        return add_all([_gemm(left[..., half], right[..., half, :], shape, dtype) for half in halves])
    out, device = empty(shape, dtype), current()
    device.library.matmul(left, right, out=device.view(out))
    return out


def matmul(a: Buffer, b: Buffer, transpose_a: bool = False, transpose_b: bool = False) -> Buffer:
    """The product of two matrices, or of two equally long stacks of them."""
    (rows, terms), columns = a.shape[-2:][:: -1 if transpose_a else 1], b.shape[-2 if transpose_b else -1]
    shape, device = (*a.shape[:-2], rows, columns), current()
    if not a.size or not b.size:
        return zeros(shape, a.dtype)
    is_stack_of_dots = rows == columns == 1 and a.size > terms  # a GEMM for each would leave the device idle
    if a.dtype.kind == "f" and not is_stack_of_dots:
        if a.dtype == "float16" and terms > _MAX_DEPTH:  # the halves must not be rounded
            return cast(matmul(cast(a, FLOAT32), cast(b, FLOAT32), transpose_a, transpose_b), a.dtype)
        left, right = (
            device.view(x).swapaxes(-1, -2) if flips else device.view(x)
            for x, flips in ((a, transpose_a), (b, transpose_b))
        )
        return _gemm(left, right, shape, a.dtype)
    out = empty(shape, a.dtype)
    if a.dtype.kind == "f":
        pack = pack_for(terms, a, b)
        _row_dots[a.dtype, pack](out.size, team_for(terms // pack), a, b, terms // pack, out)
    else:  # cuBLAS has no exact product of integers
        steps = (*((1, rows) if transpose_a else (terms, 1)), *((1, terms) if transpose_b else (columns, 1)))
        _integer_matmul[a.dtype](out.size, a, b, out, rows, terms, columns, steps)
    return out


def stable_order(x: Buffer, axis: int = 0) -> Buffer:
    """The int64 positions that sort `x` along `axis`. Ties keep their order; NaN comes last."""
    device = current()
    return device.adopt(device.library.argsort(device.view(x), axis)) if x.size else empty(x.shape, INT64)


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
