"""Running totals along an axis."""

from nbtensor_ops.cpu.lines import line_of, line_tasks
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import FLOATS, kernel
from nbtensor_ops.language import Constant, Flat, FlatOut, Number, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import around
from nbtensor_ops.maths import like
from nbtensor_ops.simd import LANES, lane, load, permute, scalar, splat, store
from nbtensor_ops.summation import settle

_VECTORS_PER_BLOCK = 128
_LONGEST_BY_ELEMENT = 12


def _partners(size: int, backwards: bool) -> tuple[int, ...]:
    """In each group of `2 * size` lanes, the later half reads the last total of the earlier one, which reads zeros."""
    if backwards:
        return tuple(LANES if i & size else i // size * size + size for i in range(LANES))
    return tuple(i // size * size - 1 if i & size else LANES for i in range(LANES))


_UP_1, _UP_2, _UP_4, _UP_8 = (_partners(size, False) for size in (1, 2, 4, 8))
_DOWN_1, _DOWN_2, _DOWN_4, _DOWN_8 = (_partners(size, True) for size in (1, 2, 4, 8))


@inline
def _over_lanes(sums: Number, zero: Number, backwards: int) -> Number:
    if backwards:
        sums += permute(sums, zero, _DOWN_1)
        sums += permute(sums, zero, _DOWN_2)
        sums += permute(sums, zero, _DOWN_4)
        return sums + permute(sums, zero, _DOWN_8)
    sums += permute(sums, zero, _UP_1)
    sums += permute(sums, zero, _UP_2)
    sums += permute(sums, zero, _UP_4)
    return sums + permute(sums, zero, _UP_8)


@kernel([(dtype, backwards) for dtype in FLOATS for backwards in (False, True)])
def _running_totals(lo: int, hi: int, x: Flat, length: int, inner: int, out: FlatOut, backwards: Constant) -> None:
    if inner == 1 and length <= _LONGEST_BY_ELEMENT:
        for start in range(lo * length, hi * length, max(length, 1)):
            running = scalar(x, 0)
            for i in range(length):
                at = start + (length - 1 - i if backwards else i)
                out[at] = running = like(running, running + x[at])
        return
    zero, vectors = splat(x, 0), (length + LANES - 1) // LANES if inner == 1 else length
    for task in range(lo, hi):
        start, stop, step, width = line_of(task, length, inner)
        total = recent = zero
        for i in range(vectors):
            at = start + (vectors - 1 - i if backwards else i) * step
            count = min(stop - at, width)
            sums = whole = load(x, at, count)
            if inner == 1:
                sums = _over_lanes(sums, zero, backwards)
                whole = splat(x, lane(sums, 0 if backwards else LANES - 1))
            store(out, at, count, total + (recent + sums))
            recent += whole
            if (i + 1) % _VECTORS_PER_BLOCK == 0:
                total, recent = settle(total, recent)


def running_totals(x: Buffer, axis: int, backwards: bool) -> Buffer:
    """For each element, the sum up to it along `axis`, or with `backwards` from it on."""
    (outer, length, inner), out = around(x.shape, axis), empty(x.shape, x.dtype)
    _running_totals[x.dtype, backwards](*line_tasks(outer, length, inner, 2), x, length, inner, out)
    return out
