"""The passes that normalisations are made of. Layouts are those of `cpu.channels`."""

from nbtensor_ops.cuda.elementwise import binary, scalar
from nbtensor_ops.cuda.kernel import kernel, team_for
from nbtensor_ops.cuda.language import Flat, FlatOut, element, fold, lane_in, own_tasks, split, strided, team_tasks
from nbtensor_ops.cuda.memory import empty
from nbtensor_ops.cuda.reductions import reduce
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.formulas import add, divide
from nbtensor_ops.kernel import FLOATS
from nbtensor_ops.maths import fma


@kernel(FLOATS)
def _sum_spans(
    tasks: int, lanes: int, a: Flat, b: Flat, center: Flat, centers_a: int, terms: int, channels: int, inner: int,
    span: int, out: FlatOut,
) -> None:  # fmt: skip
    """`out` has two rows of channels for each span of a channel's terms."""
    for task in team_tasks(tasks, lanes):
        part, channel = split(task, channels)
        middle, total, products = center[channel], element(a, 0), element(a, 0)
        for term in strided(part * span + lane_in(lanes), min(part * span + span, terms), lanes):
            outer, column = split(term, inner)
            at = (outer * channels + channel) * inner + column
            left = a[at] - middle if centers_a else a[at]
            total, products = total + left, fma(left, b[at] - middle, products)
        total, products = fold(add, total, lanes), fold(add, products, lanes)
        if lane_in(lanes) == 0:
            out[2 * part * channels + channel], out[(2 * part + 1) * channels + channel] = total, products


def _sums(a: Buffer, b: Buffer, center: Buffer, centers_a: bool) -> tuple[Buffer, Buffer]:
    outer, channels, inner = a.shape
    terms = outer * inner
    lanes = team_for(terms, channels if inner == 1 else 1)
    span = lanes * current().span
    sums = empty((-(-terms // span) or 1, 2, channels), a.dtype)
    _sum_spans[a.dtype](len(sums) * channels, lanes, a, b, center, centers_a, terms, channels, inner, span, sums)
    both = (sums if len(sums) == 1 else reduce(add, sums, (0,))).reshape(2 * channels)
    return both[:channels], both[channels:]


def channel_moments(x: Buffer) -> tuple[Buffer, Buffer]:
    """The mean of each channel, and the mean of the squared distances from it."""
    count = scalar(len(x) * x.shape[2], x.dtype)
    means = binary(divide, reduce(add, x, (0, 2)).reshape(x.shape[1]), count)
    return means, binary(divide, _sums(x, x, means, True)[1], count)


def channel_sums(a: Buffer, b: Buffer, center: Buffer) -> tuple[Buffer, Buffer]:
    """For each channel, the sum of `a` and the sum of `a * (b - center)`."""
    totals, products = _sums(a, b, center, False)
    return totals.reshape(center.shape), products.reshape(center.shape)


@kernel(FLOATS)
def _affine(
    tasks: int, x: Flat, center: Flat, scale: Flat, shift: Flat, has_extra: int, extra: Flat, extra_scale: Flat,
    channels: int, inner: int, out: FlatOut,
) -> None:  # fmt: skip
    for i in own_tasks(tasks):
        channel = split(split(i, inner)[0], channels)[1]
        result = fma(x[i] - center[channel], scale[channel], shift[channel])
        out[i] = fma(extra[i], extra_scale[channel], result) if has_extra else result


def channel_affine(
    x: Buffer,
    center: Buffer,
    scale: Buffer,
    shift: Buffer,
    extra: Buffer | None = None,
    extra_scale: Buffer | None = None,
) -> Buffer:
    """`(x - center) * scale + shift`, plus `extra * extra_scale` if those are given. `extra` is shaped like `x`."""
    out, second = empty(x.shape, x.dtype), (False, x, scale) if extra is None else (True, extra, extra_scale)
    _affine[x.dtype](x.size, x, center, scale, shift, *second, *x.shape[1:], out)
    return out
