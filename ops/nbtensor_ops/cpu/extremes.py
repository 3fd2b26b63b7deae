"""The positions of the largest and smallest elements along an axis."""

from nbtensor_ops.cpu.lines import line_of, line_tasks
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.reductions import fold, padded
from nbtensor_ops.formulas import maximum, minimum
from nbtensor_ops.kernel import FLOATS, INT64, kernel
from nbtensor_ops.language import Flat, Formula, IdsOut
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import around
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, lane_bits, load, lowest_bit, splat, store


@kernel([(dtype, formula) for dtype in FLOATS for formula in (maximum, minimum)])
def _arg_extreme(lo: int, hi: int, x: Flat, length: int, inner: int, out: IdsOut, combine: Formula) -> None:
    for task in range(lo, hi):
        start, stop, _, width = line_of(task, length, inner)
        if inner == 1:
            even = odd = splat(x, x[start])
            for at in range(start, stop, LANES):
                even, odd = odd, combine(even, padded(load(x, at, stop - at), stop - at, even))
            best = fold(combine, combine(even, odd))
            for at in range(start, stop, LANES):
                values = load(x, at, stop - at)
                winners = lane_bits((values == best) | (values != values))
                if winners:  # the zeros past the end can only follow the true winner
                    out[task] = at - start + lowest_bit(winners)
                    break
        else:
            best, first = load(x, start, width), splat(out, 0)
            for i in range(1, length):
                better = combine(best, load(x, start + i * inner, width))
                has_changed, best = (better != best) & (best == best), better
                if lane_bits(has_changed):
                    first = where(has_changed, splat(out, i), first)
            store(out, start // (length * inner) * inner + start % inner, width, first)


def arg_extreme(x: Buffer, axis: int, largest: bool) -> Buffer:
    """The int64 position of the first NaN, or else largest or smallest element, along `axis`, which stays as size 1."""
    outer, length, inner = around(x.shape, axis)
    if not length:
        raise ValueError("an empty axis has no largest or smallest element")
    out = empty((*x.shape[:axis], 1, *x.shape[axis + 1 :]), INT64)
    _arg_extreme[x.dtype, maximum if largest else minimum](*line_tasks(outer, length, inner), x, length, inner, out)
    return out
