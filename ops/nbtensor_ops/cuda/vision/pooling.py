"""Max pooling. Layouts are those of `cpu.vision.pooling`, and choices are always positions."""

from nbtensor_ops.cuda.kernel import kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Ids, IdsOut, Real, Sizes, element, own_tasks, split
from nbtensor_ops.cuda.memory import empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.vision.sliding import coordinates
from nbtensor_ops.direct_windows import largest
from nbtensor_ops.kernel import FLOATS, INT64
from nbtensor_ops.language import inline
from nbtensor_ops.layout import Shape
from nbtensor_ops.windows import Window, geometry


@kernel(FLOATS)
def _max_pool(
    tasks: int, x: Flat, lowest: Real, out: FlatOut, choices: IdsOut,
    size: Sizes, out_size: Sizes, taps: Sizes, stride: Sizes, dilate: Sizes, pad: Sizes,
) -> None:  # fmt: skip
    for i in own_tasks(tasks):
        (plane, output), shape = split(i, out_size[3]), (size, out_size, taps, stride, dilate, pad)
        out[i], choices[i] = largest(x, plane, coordinates(output, out_size), lowest, shape)


def max_pool(x: Buffer, window: Window, out_size: Shape, lowest: float) -> tuple[Buffer, Buffer]:
    """The largest element of each window, and its choice; both are (batch, channels, *out_size)."""
    out, choices = (empty((*x.shape[:2], *out_size), dtype) for dtype in (x.dtype, INT64))
    _max_pool[x.dtype](out.size, x, lowest, out, choices, *geometry(x.shape[2:], out_size, window))
    return out, choices


@inline
def _windows_over(padded: int, taps: int, stride: int, count: int) -> range:
    """The outputs along an axis whose windows hold a position, which is counted from the start of the padding."""
    return range(split(max(padded - taps + stride, 0), stride)[0], min(split(padded, stride)[0] + 1, count))


@kernel(FLOATS)
def _scatter_chosen(
    tasks: int, y: Flat, choices: Ids, has_gate: int, gate: Flat, out: FlatOut,
    size: Sizes, out_size: Sizes, taps: Sizes, stride: Sizes, dilate: Sizes, pad: Sizes,
) -> None:  # fmt: skip
    for i in own_tasks(tasks):
        plane, position = split(i, size[3])
        at, total = coordinates(position, size), element(y, 0)
        layers = _windows_over(at[0] + pad[0], taps[0], stride[0], out_size[0])
        rows = _windows_over(at[1] + pad[1], taps[1], stride[1], out_size[1])
        columns = _windows_over(at[2] + pad[2], taps[2], stride[2], out_size[2])
        for layer in layers:
            for row in rows:
                first = plane * out_size[3] + (layer * out_size[1] + row) * out_size[2]
                for column in columns:
                    if choices[first + column] == position:
                        total += y[first + column]
        out[i] = total if not has_gate or gate[i] > element(y, 0) else element(y, 0)


def scatter_chosen(y: Buffer, choices: Buffer, window: Window, size: Shape, gate: Buffer | None = None) -> Buffer:
    """Zeros of shape (batch, channels, *size), with each element of `y` added where its window chose.

    With a `gate` of that shape, the result stays zero wherever the gate is not positive.
    """
    out, gating = empty((*y.shape[:2], *size), y.dtype), (False, y) if gate is None else (True, gate)
    _scatter_chosen[y.dtype](out.size, y, choices, *gating, out, *geometry(size, y.shape[2:], window))
    return out


@kernel(FLOATS)
def _gather_chosen(tasks: int, x: Flat, choices: Ids, out: FlatOut, size: Sizes, out_size: Sizes) -> None:
    for i in own_tasks(tasks):
        out[i] = x[split(i, out_size[3])[0] * size[3] + choices[i]] if choices[i] >= 0 else element(x, 0)


def gather_chosen(x: Buffer, choices: Buffer, window: Window) -> Buffer:
    """The element of `x` that each window chose, or zero for no choice, in the shape of `choices`."""
    out = empty(choices.shape, x.dtype)
    _gather_chosen[x.dtype](out.size, x, choices, out, *geometry(x.shape[2:], choices.shape[2:], window)[:2])
    return out
