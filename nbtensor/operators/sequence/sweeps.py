"""A sweep: one direction of one recurrent layer, as fused kernels and again in ordinary operators."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import INT64, Shape
from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.modes import local
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.binary import relu_slope, tanh_slope
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.linalg.dot import dot
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.nn.dense import fully_connected
from nbtensor.operators.sequence import cells
from nbtensor.operators.shape.creation import zeros_of
from nbtensor.operators.shape.joining import concat, split, stack
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import cell_formulas, formulas
from nbtensor_ops.backend import Buffer


class Operands(NamedTuple):
    """The inputs of a sweep. Only an LSTM uses `cell`. Past its length, a sample keeps its state and cell."""

    x: Any
    i2h_weight: Any
    h2h_weight: Any
    i2h_bias: Any
    h2h_bias: Any
    state: Any
    cell: Any
    lengths: Any


class Sweep(Op):
    """Takes `Operands`, and gives the state after each step, the final state and the final cell."""

    name = "_recurrent_sweep"
    free_inputs = (7,)
    mode: str
    reverse: bool

    def output_names(self) -> tuple[str, ...]:
        return "output", "state", "cell"

    def infer_shape(self, *inputs: Spec) -> list[Shape]:
        given = Operands(*inputs)
        steps, state = given.x.shape[0], given.state.shape
        gates = steps, state[0], given.h2h_weight.shape[0]
        memory = steps + 1 if self.mode in ("lstm", "gru") else 0, *state
        return [(steps, *state), state, state, gates, (steps + 1, *state), memory]

    def _bias(self, plan: Plan, given: Operands) -> Buffer:
        bias = plan.backend.add_all([given.i2h_bias, given.h2h_bias])
        if self.mode != "gru":
            return bias
        candidate = 2 * given.state.shape[1]
        return plan.backend.concatenate([bias[:candidate], given.i2h_bias[candidate:], given.h2h_bias[candidate:]], 0)

    @kernel()
    def fused(self, plan: Plan, *inputs: Buffer) -> list[Buffer]:
        backend, given = plan.backend, Operands(*inputs)
        (steps, samples, width), shape = given.x.shape, given.state.shape
        gates = backend.matmul(given.x.reshape(steps * samples, width), given.i2h_weight, False, True)
        gates = gates.reshape(plan.outputs[3].shape)
        history, memory = (backend.empty(spec.shape, plan.dtype) for spec in plan.outputs[4:])
        ends = slice(0, 1), slice(steps, steps + 1)
        first, last = ends[::-1] if self.reverse else ends
        backend.assign(history[first].reshape(shape), given.state)
        if self.mode == "lstm":
            backend.assign(memory[first].reshape(shape), given.cell)
        lengths, bias = backend.cast(given.lengths, INT64), self._bias(plan, given)
        backend.recurrent_forward(self.mode, self.reverse, lengths, given.h2h_weight, bias, gates, history, memory)
        cell = memory[last].reshape(shape) if self.mode == "lstm" else given.cell
        visible = history[:steps] if self.reverse else history[1:], history[last].reshape(shape), cell
        return [*map(backend.copy, visible), gates, history, memory]

    def gradient(self, step: Step, grads: list[Tensor | None], *inputs: Tensor) -> Sequence[Tensor | None]:
        specs = step.node.plan.outputs[:3]
        heads = [zeros_of(spec) if grad is None else densely(grad) for grad, spec in zip(grads, specs, strict=False)]
        if local.mode.recording:
            return [*_differentiable_gradient(self.mode, self.reverse, Operands(*inputs), *heads), None]
        op = _SweepGradient(mode=self.mode, reverse=self.reverse, for_x=bool(step.needs[0]))
        # It takes every input, so that a Program keeps all that `_differentiable_gradient` would read.
        found = apply(op, (*heads, step.result(3), step.result(4), step.result(5), *inputs))
        return [*found, None] if op.for_x else [None, *found, None]


class _SweepGradient(Op):
    name = "_recurrent_sweep_gradient"
    free_inputs = (13,)
    mode: str
    reverse: bool
    for_x: bool

    def output_names(self) -> tuple[str, ...]:
        return Operands._fields[0 if self.for_x else 1 : -1]

    def infer_shape(self, *inputs: Spec) -> list[Shape]:
        given = Operands(*inputs[6:])
        return [getattr(given, name).shape for name in self.output_names()]

    @kernel()
    def fused(self, plan: Plan, *inputs: Buffer) -> list[Buffer]:
        backend, heads, saved, given = plan.backend, inputs[:3], inputs[3:6], Operands(*inputs[6:])
        steps, samples, _ = given.x.shape

        def rows(cube: Buffer) -> Buffer:
            return cube.reshape(steps * samples, cube.shape[2])

        def total(cube: Buffer) -> Buffer:
            return backend.reduce(formulas.add, rows(cube), (0,)).reshape(cube.shape[2])

        by_input, by_state, for_state, for_cell = backend.recurrent_backward(
            self.mode, self.reverse, backend.cast(given.lengths, INT64), given.h2h_weight, *saved, *heads
        )
        old_states, for_bias = saved[1][1:] if self.reverse else saved[1][:steps], total(by_input)
        return [
            *([backend.matmul(rows(by_input), given.i2h_weight).reshape(given.x.shape)] if self.for_x else []),
            backend.matmul(rows(by_input), rows(given.x), True, False),
            backend.matmul(rows(by_state), rows(old_states), True, False),
            for_bias,
            backend.copy(for_bias) if by_state is by_input else total(by_state),
            for_state,
            for_cell,
        ]


class _Visit(NamedTuple):
    """One step of an unrolled sweep."""

    time: int
    is_active: Tensor
    old_state: Tensor
    old_cell: Tensor
    update: cells.Update


def _by_step(x: Tensor) -> list[Tensor]:
    parts = split(x, x.shape[0], axis=0, squeeze_axis=True)
    return parts if isinstance(parts, list) else [parts]


def unrolled(
    mode: str,
    reverse: bool,
    given: Operands,
    projection: Tensor | None = None,
    limit: Callable[[Tensor], Tensor] | None = None,
) -> tuple[list[Tensor], list[_Visit]]:
    """What `Sweep` gives, and a record of its steps. An LSTM may have a `projection`, and a `limit` for its cell."""
    width, state, cell = given.h2h_weight.shape[0], given.state, given.cell
    projected = _by_step(fully_connected(given.x, given.i2h_weight, given.i2h_bias, width, flatten=False))
    states, visits = [], []
    for time in range(len(projected))[:: -1 if reverse else 1]:
        i2h, h2h = projected[time], fully_connected(state, given.h2h_weight, given.h2h_bias, width)
        if mode == "lstm":
            update = cells.lstm(i2h, h2h, cell, limit=limit)
        else:
            update = cells.gru(i2h, h2h, state) if mode == "gru" else cells.plain(i2h, h2h, mode.removeprefix("rnn_"))
        is_active = given.lengths > time
        visits.append(_Visit(time, is_active, state, cell, update))
        emitted = update.state if projection is None else dot(update.state, projection, transpose_b=True)
        state = where(is_active, emitted, state)
        cell = where(is_active, update.memory, cell) if mode == "lstm" else cell
        states.append(state)
    return [stack(*(states[::-1] if reverse else states)), state, cell], visits


def _differentiable_gradient(
    mode: str, reverse: bool, given: Operands, output_grad: Tensor, state_grad: Tensor, cell_grad: Tensor
) -> list[Tensor]:
    """What `_SweepGradient` gives, in operators that have gradients themselves."""
    visits, output_grads = unrolled(mode, reverse, given)[1], _by_step(output_grad)
    nothing = zeros_of(given.state)
    by_input, by_state = {}, {}
    for time, is_active, old_state, old_cell, update in reversed(visits):
        total = state_grad + output_grads[time]
        grad, passed = where(is_active, total, nothing), nothing
        if mode == "lstm":
            for_cell, sums = cell_formulas.lstm_slopes(
                grad, where(is_active, cell_grad, nothing), update.gates, old_cell, update.memory.tanh()
            )
            cell_grad = where(is_active, for_cell, cell_grad)
            by_input[time] = by_state[time] = concat(*sums)
        elif mode == "gru":
            passed, for_recalled, sums = cell_formulas.gru_slopes(grad, update.gates, update.memory, old_state)
            by_input[time], by_state[time] = concat(*sums), concat(*sums[:2], for_recalled)
        else:
            by_input[time] = by_state[time] = (relu_slope if mode == "rnn_relu" else tanh_slope)(grad, update.state)
        state_grad = where(is_active, passed + dot(by_state[time], given.h2h_weight), total)

    def rows(by_time: dict[int, Tensor]) -> Tensor:
        return concat(*[by_time[time] for time in sorted(by_time)], dim=0)

    for_inputs, for_states = rows(by_input), rows(by_state)
    return [
        view_as(dot(for_inputs, given.i2h_weight), given.x.shape),
        dot(for_inputs, view_as(given.x, (for_inputs.shape[0], given.x.shape[2])), transpose_a=True),
        dot(for_states, rows({visit.time: visit.old_state for visit in visits}), transpose_a=True),
        for_inputs.sum(0),
        for_states.sum(0),
        state_grad,
        cell_grad,
    ]
