"""Running totals along an axis."""

import numpy as np

from nbtensor_ops.cuda.elementwise import is_narrow
from nbtensor_ops.cuda.kernel import DTYPES, kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, element, own_tasks, split, strided
from nbtensor_ops.cuda.memory import cast, empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.kernel import FLOAT32, INT64
from nbtensor_ops.layout import around


@kernel([dtype for dtype in DTYPES if dtype != np.float16 and not is_narrow(dtype)])
def _scan_spans(
    tasks: int, x: Flat, length: int, inner: int, span: int, spans: int, backwards: int, is_last: int, sums: FlatOut,
    out: FlatOut,
) -> None:  # fmt: skip
    """Leaves the sum of each span in `sums`. If it `is_last`, it starts from their running totals and fills `out`."""
    for task in own_tasks(tasks):
        line, column = split(task, inner)
        outer, part = split(line, spans)
        before, total = sums[task - inner] if is_last and part else element(x, 0), element(x, 0)
        for i in strided(part * span, min(part * span + span, length), 1):
            at = (outer * length + (length - 1 - i if backwards else i)) * inner + column
            total += x[at]
            if is_last:
                out[at] = before + total
        if not is_last:
            sums[task] = total


def running_totals(x: Buffer, axis: int, backwards: bool) -> Buffer:
    """For each element, the sum up to it along `axis`, or with `backwards` from it on."""
    if x.dtype == np.float16 or is_narrow(x.dtype):
        return cast(running_totals(cast(x, FLOAT32 if x.dtype.kind == "f" else INT64), axis, backwards), x.dtype)
    (outer, length, inner), out, span = around(x.shape, axis), empty(x.shape, x.dtype), current().span
    spans = -(-length // span)
    sums = empty((outer, spans, inner), x.dtype)
    if spans > 1:
        _scan_spans[x.dtype](sums.size, x, length, inner, span, spans, backwards, False, sums, out)
        sums = running_totals(sums, 1, False)
    _scan_spans[x.dtype](sums.size, x, length, inner, span, spans, backwards, True, sums, out)
    return out
