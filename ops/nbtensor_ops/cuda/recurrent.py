"""One direction of one recurrent layer: a GEMM and one kernel for each step. Layouts are those of `cpu.recurrent`."""

from typing import Any

from nbtensor_ops import cell_formulas, maths
from nbtensor_ops.cell_formulas import GRU, LSTM, MODES, RELU
from nbtensor_ops.cuda.elementwise import add_all
from nbtensor_ops.cuda.kernel import kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Ids, element, own_tasks, split, strided
from nbtensor_ops.cuda.library import matmul
from nbtensor_ops.cuda.memory import copy, empty, zeros
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.formulas import relu, relu_slope, tanh_slope
from nbtensor_ops.kernel import FLOATS
from nbtensor_ops.language import Constant, Number, inline

_CELLS = [(dtype, mode) for dtype in FLOATS for mode in range(len(MODES))]


def _slot(cube: Buffer, t: int) -> Buffer:
    return cube[t : t + 1].reshape(cube.shape[1:])


@inline
def _gate_sum(parts: Any, at: int, unit: int, offset: int) -> Number:
    gates, projected, bias = parts
    return gates[at + offset] + projected[at + offset] + bias[unit + offset]


@kernel(_CELLS)
def _advance(
    tasks: int, t: int, units: int, width: int, lengths: Ids, projected: Flat, bias: Flat, gates: FlatOut,
    old_state: Flat, old_memory: Flat, state: FlatOut, memory: FlatOut, mode: Constant,
) -> None:  # fmt: skip
    parts = gates, projected, bias
    for i in own_tasks(tasks):
        sample, unit = split(i, units)
        at = sample * width + unit
        first = _gate_sum(parts, at, unit, 0)
        if t >= lengths[sample]:
            state[i] = old_state[i]
            if mode in (LSTM, GRU):
                memory[i] = old_memory[i] if mode == LSTM else element(memory, 0)
        elif mode == LSTM:
            third, fourth = _gate_sum(parts, at, unit, 2 * units), _gate_sum(parts, at, unit, 3 * units)
            sums = first, _gate_sum(parts, at, unit, units), third, fourth
            state[i], memory[i], opened = cell_formulas.lstm(sums, old_memory[i])
            gates[at], gates[at + units], gates[at + 2 * units], gates[at + 3 * units] = opened
        elif mode == GRU:
            recalled = memory[i] = projected[at + 2 * units] + bias[unit + 3 * units]
            three = first, _gate_sum(parts, at, unit, units), gates[at + 2 * units] + bias[unit + 2 * units]
            state[i], (gates[at], gates[at + units], gates[at + 2 * units]) = cell_formulas.gru(
                three, recalled, old_state[i]
            )
        else:
            state[i] = relu(first) if mode == RELU else maths.tanh(first)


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
    """Run the cell `mode` over all steps, writing `gates`, `history` and `memory`."""
    (steps, samples, width), units = gates.shape, history.shape[2]
    for t in range(steps)[:: -1 if reverse else 1]:
        old, new = ([_slot(history, slot), memory[slot : slot + 1]] for slot in (t + reverse, t + 1 - reverse))
        step = t, units, width, lengths, matmul(old[0], weight, False, True), bias, _slot(gates, t)
        _advance[gates.dtype, MODES.index(mode)](samples * units, *step, *old, *new)


@kernel(_CELLS)
def _retreat(
    tasks: int, t: int, units: int, width: int, lengths: Ids, gates: Flat, old_state: Flat, old_memory: Flat,
    state: Flat, memory: Flat, output_grad: Flat, projected_grad: Flat, state_grad: FlatOut, cell_grad: FlatOut,
    by_input: FlatOut, by_state: FlatOut, mode: Constant,
) -> None:  # fmt: skip
    """`projected_grad` is what reaches the state through the next step's projection; `state_grad` is the rest."""
    for i in own_tasks(tasks):
        sample, unit = split(i, units)
        at, grad, zero = sample * width + unit, state_grad[i] + projected_grad[i] + output_grad[i], element(gates, 0)
        state_grad[i] = zero
        if t >= lengths[sample]:
            state_grad[i] = grad
            for gate in strided(at, at + width, units):
                by_input[gate] = by_state[gate] = zero
        elif mode == LSTM:
            four = gates[at], gates[at + units], gates[at + 2 * units], gates[at + 3 * units]
            cell_grad[i], sums = cell_formulas.lstm_slopes(
                grad, cell_grad[i], four, old_memory[i], maths.tanh(memory[i])
            )
            by_input[at], by_input[at + units], by_input[at + 2 * units], by_input[at + 3 * units] = sums
        elif mode == GRU:
            three = gates[at], gates[at + units], gates[at + 2 * units]
            state_grad[i], by_state[at + 2 * units], slopes = cell_formulas.gru_slopes(
                grad, three, memory[i], old_state[i]
            )
            by_input[at], by_input[at + units], by_input[at + 2 * units] = slopes
            by_state[at], by_state[at + units] = slopes[0], slopes[1]
        else:
            by_input[at] = relu_slope(grad, state[i]) if mode == RELU else tanh_slope(grad, state[i])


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
    """The gradients of the input's projections, the old states' projections, the initial state and the initial cell."""
    (steps, samples, width), units = gates.shape, history.shape[2]
    by_input = empty(gates.shape, gates.dtype)
    by_state = empty(gates.shape, gates.dtype) if mode == "gru" else by_input
    state_grad, cell_grad, projected = copy(state_grad), copy(cell_grad), zeros(state_grad.shape, gates.dtype)
    for t in range(steps)[:: 1 if reverse else -1]:
        saved = [cube[slot : slot + 1] for slot in (t + reverse, t + 1 - reverse) for cube in (history, memory)]
        grads = output_grad[t : t + 1], projected, state_grad, cell_grad, _slot(by_input, t), _slot(by_state, t)
        _retreat[gates.dtype, MODES.index(mode)](
            samples * units, t, units, width, lengths, _slot(gates, t), *saved, *grads
        )
        projected = matmul(grads[-1], weight)
    return by_input, by_state, add_all([state_grad, projected]), cell_grad
