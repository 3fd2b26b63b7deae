"""One direction of one recurrent layer, forward and backward.

A task owns a panel of units for a block of samples. At each step it multiplies by its part of the recurrent weight,
which is packed once and stays in its core's cache, and applies the cell while the product is still there.

With T steps, N samples, H units and G gates, `history` and `memory` have the shape (T + 1, N, H). Step `t` reads slot
`t` and writes slot `t + 1`; in reverse the steps run from T - 1 down, read slot `t + 1` and write slot `t`.
"""

from collections.abc import Iterable
from typing import Any

from nbtensor_ops import cell_formulas, maths
from nbtensor_ops.cell_formulas import GRU, LSTM, MODES, RELU
from nbtensor_ops.cpu.linalg.packing import PANEL, pack_factors
from nbtensor_ops.cpu.linalg.tiles import TILE_ROWS, multiply_strip, strip_width, tile_height
from nbtensor_ops.cpu.memory import Buffer, copy
from nbtensor_ops.formulas import relu, relu_slope, tanh_slope
from nbtensor_ops.kernel import FLOAT32, kernel
from nbtensor_ops.language import Cube, CubeOut, Flat, FlatOut, Ids, Number, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.simd import LANES, load, splat, store

_ROWS_PER_TASK = 6 * TILE_ROWS
_STRETCH = 256
# A step with fewer multiplications is not worth sharing between threads.
_PRODUCTS_PER_CHUNK = 1 << 17


@inline
def _task_bounds(task: int, samples: int, units: int) -> Any:
    """The panel, its first unit and its width, then the first sample and the one after the last."""
    blocks = (samples + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK
    panel, first = task // blocks, task % blocks * _ROWS_PER_TASK
    return panel, panel * PANEL, min(PANEL, units - panel * PANEL), first, min(first + _ROWS_PER_TASK, samples)


@inline
def _project(left: Any, right: Any, depth: int, target: Any, rows: int, columns: int) -> None:
    """Rows of `depth` numbers times some packed strips. A stretch of a strip stays cached while all rows go by."""
    (a, a_at), (b, b_at), (out, at, out_row, accumulate), strip = left, right, target, strip_width(right[0])
    pace = min(strip // ((rows + TILE_ROWS - 1) // TILE_ROWS) + 1, LANES)
    for j in range(0, columns, strip):
        for k in range(0, depth, _STRETCH):
            row, terms, start = 0, min(_STRETCH, depth - k), b_at + j * depth + k * strip
            wanted = start + terms * strip
            while row < rows:
                height, place = tile_height(rows - row), (out, at + row * out_row + j, out_row, accumulate or k > 0)
                tile, part = (a, a_at + row * depth + k, depth, 1), (b, start, strip, (b, wanted, pace))
                multiply_strip(tile, part, terms, place, height, min(strip, columns - j), True)
                row, wanted = row + height, wanted + terms * pace


@inline
def _with_bias(gates: Cube, at: int, bias: Flat, unit: int, offset: int, count: int) -> Number:
    return load(gates, at + offset, count) + load(bias, unit + offset, count)


@inline
def _advance(mode: int, buffers: Any, at: int, old: int, new: int, unit: int, count: int) -> None:
    """Apply the cell to a vector of units. `at` is their place in the first gate."""
    gates, bias, history, memory = buffers
    units = history.shape[2]
    first = _with_bias(gates, at, bias, unit, 0, count)
    if mode != LSTM and mode != GRU:
        store(history, new, count, relu(first) if mode == RELU else maths.tanh(first))
        return
    second, third = _with_bias(gates, at, bias, unit, units, count), _with_bias(gates, at, bias, unit, 2 * units, count)
    if mode == LSTM:
        fourth = _with_bias(gates, at, bias, unit, 3 * units, count)
        state, kept, opened = cell_formulas.lstm((first, second, third, fourth), load(memory, old, count))
        first, second, third, fourth = opened
        store(gates, at + 3 * units, count, fourth)
    else:
        kept = load(memory, new, count) + load(bias, unit + 3 * units, count)
        state, (first, second, third) = cell_formulas.gru((first, second, third), kept, load(history, old, count))
    store(gates, at, count, first)
    store(gates, at + units, count, second)
    store(gates, at + 2 * units, count, third)
    store(history, new, count, state)
    store(memory, new, count, kept)


@kernel([FLOAT32])
def _forward(
    lo: int,
    hi: int,
    start: int,
    stop: int,
    mode: int,
    reverse: int,
    lengths: Ids,
    weight: Flat,
    bias: Flat,
    gates: CubeOut,
    history: CubeOut,
    memory: CubeOut,
) -> None:
    """Steps `start` to `stop`, counted in the order in which they run. Only a call with all tasks may take several."""
    steps, samples, width, units = gates.shape[0], gates.shape[1], gates.shape[2], history.shape[2]
    panels, slot = (units + PANEL - 1) // PANEL, samples * units
    for step in range(start, stop):
        t = steps - 1 - step if reverse else step
        old, new = (t + reverse) * slot, (t + 1 - reverse) * slot
        for task in range(lo, hi):
            panel, column, columns, first, last = _task_bounds(task, samples, units)
            for gate in range(width // units):
                if mode == GRU and gate == 2:
                    target = memory, new + first * units + column, units, False
                else:
                    target = gates, (t * samples + first) * width + gate * units + column, width, True
                right = weight, (gate * panels + panel) * units * PANEL
                _project((history, old + first * units), right, units, target, last - first, columns)
            for row in range(first, last):
                for unit in range(column, column + columns, LANES):
                    here, count = row * units + unit, units - unit
                    if t < lengths[row]:
                        at = (t * samples + row) * width + unit
                        _advance(mode, (gates, bias, history, memory), at, old + here, new + here, unit, count)
                    else:
                        store(history, new + here, count, load(history, old + here, count))
                        if mode == LSTM:
                            store(memory, new + here, count, load(memory, old + here, count))


def _schedule(steps: int, samples: int, units: int, width: int) -> Iterable[tuple[int, int, int, int]]:
    """The number of tasks, the grain, and the range of steps for each launch."""
    tasks = -(-units // PANEL) * -(-samples // _ROWS_PER_TASK)
    grain = _PRODUCTS_PER_CHUNK * tasks // (max(samples, TILE_ROWS) * units * width) + 1
    return [(tasks, 0, 0, steps)] if grain >= tasks else [(tasks, grain, step, step + 1) for step in range(steps)]


def recurrent_forward(
    mode: str,
    reverse: bool,
    lengths: Buffer,
    weight: Buffer,
    bias: Buffer,
    gates: Buffer,
    history: Buffer,
    memory: Buffer,
) -> None:
    """Run the cell `mode`, one of `cell_formulas.MODES`, over all steps, in float32 or float64.

    `gates` (T, N, G * H) comes with the input's projections, without bias, and is left with the activated gates of an
    LSTM or a GRU. `weight` (G * H, H) projects the old state. `bias` (G * H) is added to the sums; for a GRU it has a
    fourth part, which is added to `recalled`. `history` comes with the initial state in the slot that is read first,
    and gets the state after each step. `memory` is the same for an LSTM's cell, gets a GRU's `recalled` in the slot
    that each step writes, and is otherwise untouched. From `lengths[n]` (int64) on, sample `n` keeps its states.
    """
    (steps, samples, width), units = gates.shape, history.shape[2]
    packed, launch = pack_factors(weight, units, units, True, width // units), _forward[gates.dtype]
    for part in _schedule(steps, samples, units, width):
        launch(*part, MODES.index(mode), reverse, lengths, packed, bias, gates, history, memory)


@inline
def _retreat(mode: int, saved: Any, grads: Any, at: int, old: int, new: int, here: int, count: int) -> None:
    """Take the gradients of a vector of units back through the cell."""
    (gates, history, memory), (state_grad, cell_grad, by_input, by_state) = saved, grads
    units, grad, passed = history.shape[2], load(state_grad, here, count), splat(history, 0)
    if mode != LSTM and mode != GRU:
        state = load(history, new, count)
        store(by_input, at, count, relu_slope(grad, state) if mode == RELU else tanh_slope(grad, state))
    else:
        opened = load(gates, at, count), load(gates, at + units, count), load(gates, at + 2 * units, count)
        kept = load(memory, new, count)
        if mode == LSTM:
            all_four = opened[0], opened[1], opened[2], load(gates, at + 3 * units, count)
            for_cell, (first, second, third, fourth) = cell_formulas.lstm_slopes(
                grad, load(cell_grad, here, count), all_four, load(memory, old, count), maths.tanh(kept)
            )
            store(cell_grad, here, count, for_cell)
            store(by_input, at + 3 * units, count, fourth)
        else:
            passed, for_recalled, (first, second, third) = cell_formulas.gru_slopes(
                grad, opened, kept, load(history, old, count)
            )
            store(by_state, at, count, first)
            store(by_state, at + units, count, second)
            store(by_state, at + 2 * units, count, for_recalled)
        store(by_input, at, count, first)
        store(by_input, at + units, count, second)
        store(by_input, at + 2 * units, count, third)
    store(state_grad, here, count, passed)


@kernel([FLOAT32])
def _backward(
    lo: int,
    hi: int,
    start: int,
    stop: int,
    mode: int,
    reverse: int,
    lengths: Ids,
    weight: Flat,
    gates: Cube,
    history: Cube,
    memory: Cube,
    output_grad: Flat,
    state_grad: FlatOut,
    cell_grad: FlatOut,
    by_input: CubeOut,
    by_state: CubeOut,
) -> None:
    """Each step first finishes the state's gradient from the step before it, so there is one more than forward."""
    steps, samples, width, units = gates.shape[0], gates.shape[1], gates.shape[2], history.shape[2]
    slot, zero = samples * units, splat(gates, 0)
    for step in range(start, stop):
        t = step if reverse else steps - 1 - step
        old, new, done = (t + reverse) * slot, (t + 1 - reverse) * slot, t - 1 if reverse else t + 1
        for task in range(lo, hi):
            panel, column, columns, first, last = _task_bounds(task, samples, units)
            if step:
                left = by_state, (done * samples + first) * width
                target = state_grad, first * units + column, units, True
                _project(left, (weight, panel * width * PANEL), width, target, last - first, columns)
            for row in range(first, last if step < steps else first):
                for unit in range(column, column + columns, LANES):
                    at, here, count = (t * samples + row) * width + unit, row * units + unit, units - unit
                    store(
                        state_grad,
                        here,
                        count,
                        load(state_grad, here, count) + load(output_grad, t * slot + here, count),
                    )
                    if t < lengths[row]:
                        grads = state_grad, cell_grad, by_input, by_state
                        _retreat(mode, (gates, history, memory), grads, at, old + here, new + here, here, count)
                    else:
                        for offset in range(0, width, units):
                            store(by_input, at + offset, count, zero)
                            store(by_state, at + offset, count, zero)


def recurrent_backward(
    mode: str,
    reverse: bool,
    lengths: Buffer,
    weight: Buffer,
    gates: Buffer,
    history: Buffer,
    memory: Buffer,
    output_grad: Buffer,
    state_grad: Buffer,
    cell_grad: Buffer,
) -> tuple[Buffer, Buffer, Buffer, Buffer]:
    """The gradients of the input's projections, the old states' projections, the initial state and the initial cell.

    `gates`, `history` and `memory` are as `recurrent_forward` left them. `output_grad` (T, N, H) is the gradient of the
    state after each step, and `state_grad` and `cell_grad` (N, H) are further gradients of the final state and cell.
    The first two results have the shape of `gates`, are zero from `lengths` on, and are one buffer unless the cell is
    a GRU. Without an LSTM, the last is a copy of `cell_grad`. No argument is written.
    """
    (steps, samples, width), units = gates.shape, history.shape[2]
    by_input = empty(gates.shape, gates.dtype)
    by_state = empty(gates.shape, gates.dtype) if mode == "gru" else by_input
    state_grad, cell_grad = copy(state_grad), copy(cell_grad)
    saved = lengths, pack_factors(weight, width, units, False, 1), gates, history, memory
    launch = _backward[gates.dtype]
    for part in _schedule(steps + 1, samples, units, width):
        launch(*part, MODES.index(mode), reverse, *saved, output_grad, state_grad, cell_grad, by_input, by_state)
    return by_input, by_state, state_grad, cell_grad
