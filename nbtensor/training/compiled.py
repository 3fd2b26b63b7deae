"""A traced step, ready to run: a Program for all that may fail, and then the writes, which cannot."""

import functools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor.core.arguments import is_float
from nbtensor.core.array import Tensor, leaf_of
from nbtensor.core.derived import forget_derived
from nbtensor.core.graph import Entry, Leaf, Node
from nbtensor.core.held_signals import uninterrupted
from nbtensor.core.modes import Scope
from nbtensor.core.writes import any_watched, memory_id, note_write, note_writes
from nbtensor.engine.gradient_buffers import store_gradients
from nbtensor.engine.program import Program, on_one_device
from nbtensor.optimizer.base import Index, Optimizer
from nbtensor.optimizer.fused import Fused
from nbtensor.optimizer.rules import state_arrays, stores_every_row
from nbtensor.optimizer.updater import Updater
from nbtensor.training.tracing import StepTrace
from nbtensor.training.updates import Target, Updates, record_updates
from nbtensor_ops.launcher import IS_NATIVE
from nbtensor_ops.update_rules import STEP_NUMBERS

if TYPE_CHECKING:
    from nbtensor.training.on_gpu import GpuStep

_call: Callable[[Any], object] = operator.call
_storage_of = operator.attrgetter("_data")


def has_python_in_update(optimizer: Optimizer) -> bool:
    """Whether a step of `optimizer` is more than its rule, which kernels can apply without it."""
    is_own = "update" in vars(optimizer) or type(optimizer).update_multi_precision is not Fused.update_multi_precision
    return not isinstance(optimizer, Fused) or optimizer._has_own_update or is_own


def _why_not_native(updater: Updater, index: Index, name: str, weight: Tensor) -> str | None:
    optimizer, leaf = updater._own_optimizer(), leaf_of(weight)
    if has_python_in_update(optimizer):
        return f"the optimizer {type(optimizer).__name__} has Python in its update"
    if leaf is None or leaf.grad_req != "write":
        return f"the gradient of {name} is added to an earlier one"
    if not is_float(weight._spec.dtype) or not weight.size * weight.ndim:
        return f"{name} is not a floating-point array with axes"
    if updater._has_master(weight):
        return f"{name} is not a float32 or float64 array, and multi_precision steps a copy of it"
    updater._prepare(index, leaf.grad, weight)
    if index in updater._allocating or not stores_every_row(weight):
        return f"the update of {name} is not lazy, or its arrays store only some rows"
    return None


class StepProgram:
    """Runs a `StepTrace`. `weights` has the name and the array of each that `updater` steps, by its index.

    If `reason` is None, `update` steps them all. Otherwise it says why not, and the caller must, from the gradient
    buffers that `compute` fills. `extras` are traced arrays that it returns after the results.
    """

    def __init__(
        self,
        trace: StepTrace,
        updater: Updater,
        weights: Mapping[Index, tuple[str, Tensor]],
        reason: str | None = None,
        extras: Sequence[Tensor] = (),
    ) -> None:
        self._updater, node_of = updater, {leaf_of(trace.captured[node]): node for node in trace.gradients}
        self.stepped = {
            at: node_of[leaf] for at, (_, weight) in weights.items() if (leaf := leaf_of(weight)) in node_of
        }
        for index in self.stepped:
            reason = reason or _why_not_native(updater, index, *weights[index])
        if not on_one_device(weights[index][1].ctx for index in self.stepped):
            reason = reason or "the weights are on several devices"
        self.reason = reason
        native = {} if reason else self.stepped
        self._indices, self._leaves = [*native], [self._leaf(trace, node) for node in native.values()]
        self._states = {index: updater.states[index] for index in native}
        optimizer: Any = updater.optimizer
        targets = [
            Target(
                name, optimizer._rule(state), trace.gradients[native[index]], (weight, *optimizer._state_arrays(state))
            )
            for index, state in self._states.items()
            for name, weight in [weights[index]]
        ]
        self._arrays = [array for target in targets for array in target.arrays]
        self._weights = [target.arrays[0] for target in targets]
        # A hashed table grows in place, and so may during `compute`.
        self._growing = [(x.arrays[0], x.arrays[0]._spec) for x in targets if x.gradient.shape != x.arrays[0].shape]
        self._numbers = np.zeros(STEP_NUMBERS * len(targets))
        self._pack_numbers = functools.partial(struct.Struct(f"{self._numbers.size}d").pack_into, self._numbers.data, 0)
        self._gpu: GpuStep | None = None
        if targets and self._weights[0].ctx.device_type == "gpu":
            from nbtensor.training import on_gpu  # a CPU program never loads the CUDA kernels

            self._gpu = on_gpu.GpuStep(self._weights, self._numbers)
            self._pack_numbers = self._gpu.pack_numbers
        self._settings = (optimizer, optimizer.lazy_update, targets[0].rule) if targets else None
        with trace.active(), Scope(False, True):
            self._updates = record_updates(
                trace, [x._replace(gradient=self._apart(trace, x.gradient)) for x in targets]
            )
        updated = {*native.values()}
        buffered = [node for node in trace.gradients if node not in updated]
        self._buffered = [self._leaf(trace, node) for node in buffered]
        self._has_more_outputs = bool(extras or buffered)
        arrays = [*extras, *[trace.gradients[node] for node in buffered]]
        frozen = {node for node, array in trace.captured.items() if array._entry is None}
        outputs = [*trace.results, *map(trace.entry_of, arrays)]
        self.program = Program(trace, outputs, self._updates.reads, frozen, jit=True)
        self._reads = [self.program.slot_of[entry] for entry in self._updates.reads]
        self._captured = [*trace.captured.values()]
        self._history = [(x, x._spec, x._entry, (leaf := leaf_of(x)), leaf and leaf.grad_req) for x in self._captured]

    @staticmethod
    def _leaf(trace: StepTrace, node: Node) -> Leaf:
        leaf = leaf_of(trace.captured[node])
        assert leaf is not None
        return leaf

    def _apart(self, trace: StepTrace, gradient: Tensor) -> Tensor:
        """A gradient that shares no memory with what the updates write."""
        entry: Entry = trace.entry_of(gradient)
        while entry[0].plan.aliases:
            entry = entry[0].inputs[0]
        source = trace.captured.get(entry[0])
        return gradient * 1 if source is not None and memory_id(source) in map(memory_id, self._arrays) else gradient

    @property
    def updates(self) -> Updates:
        """What `update` replays."""
        return self._updates

    def is_current(self) -> bool:
        """Whether the same arrays need gradients as when it was made, and the optimizer's rule and states stand."""
        for array, spec, entry, leaf, grad_req in self._history:
            if array._entry is not entry or array._spec is not spec or (leaf and leaf.grad_req != grad_req):
                return False
        if self._settings is None:
            return True
        states, optimizer = self._updater.states, self._settings[0]
        for index, state in self._states.items():
            if states.get(index, self) is not state and not self._has_same_arrays(index):
                return False
        return self._settings == (self._updater.optimizer, optimizer.lazy_update, optimizer._rule(state))

    def _has_same_arrays(self, index: Index) -> bool:
        """The Updater makes a new tuple of a state whenever it checks it."""
        old, new = self._states[index], self._updater.states.get(index, self)
        if [*map(id, state_arrays(new))] != [*map(id, state_arrays(old))]:
            return False
        self._states[index] = new
        return True

    def compute(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Any]]:
        """Go forward and backward. Returns the results, and what `update` takes."""
        if self._gpu is None:
            outputs, slots = self.program.call([*inputs, *self._captured])
        else:
            outputs, slots = self._gpu.compute(self.program, [*inputs, *self._captured], self._has_more_outputs)
        if self._buffered:
            gradients, outputs = outputs[-len(self._buffered) :], outputs[: -len(self._buffered)]
            with Scope(False, None):
                pairs = zip(self._buffered, gradients, strict=True)
                store_gradients([(leaf.grad, gradient, leaf.grad_req) for leaf, gradient in pairs], ())
            for leaf in self._buffered:
                leaf.is_fresh = True
        return outputs, slots

    def _note_rows(self, arguments: Sequence[Any]) -> None:
        for at, target in enumerate(self._updates.targets):
            rows = self._updates.rows_of(at, arguments)
            for array in target.arrays:
                note_write(array, rows)

    def _update_on_gpu(self, gpu: "GpuStep", arguments: Sequence[Any], slots: list[Any], done: list[object]) -> None:
        """A check may still fail, so the writes are noted afterwards. To say which rows would take another wait."""
        gpu.update(self._updates.run, arguments, slots)
        done.append(None)
        note_writes(self._arrays)
        for leaf in self._leaves:
            leaf.is_fresh = False
        forget_derived(*self._weights)

    def update(self, slots: list[Any], rescale_grad: float, undo: list[Any], is_held: bool = False) -> None:
        """Count the step, update the weights, and empty the log `undo`. Either all of that happens or none."""
        # A signal could stop a replay in Python half way, or have a checkpoint saved between the note and the write.
        if not is_held and (not IS_NATIVE or self._gpu or any_watched(self._arrays)):
            return uninterrupted(functools.partial(self.update, slots, rescale_grad, undo, True))
        if self._growing and any(weight._spec is not spec for weight, spec in self._growing):
            self._updates = self._updates.recorded_again()
            self._growing = [(weight, weight._spec) for weight, _ in self._growing]
        optimizer: Any = self._updater._own_optimizer()
        counts, num_update = optimizer._index_update_count.copy(), optimizer.num_update
        numbers: list[float] = []
        done: list[object] = []
        try:
            for index, weight in zip(self._indices, self._weights):  # noqa: B905 (strict is slower)
                numbers += optimizer._count_step(index, weight, rescale_grad)
            self._pack_numbers(*numbers)
            arguments = *map(slots.__getitem__, self._reads), *map(_storage_of, self._arrays), self._numbers
            if self._gpu is not None:
                self._update_on_gpu(self._gpu, arguments[:-1], slots, done)
                return undo.clear()
            if is_held and any_watched(self._arrays):
                self._note_rows(arguments)
            else:
                note_writes(self._arrays)
            for leaf in self._leaves:
                leaf.is_fresh = False
            # One call into C, so that no signal handler runs until both have happened.
            done.extend(map(_call, (functools.partial(self._updates.run, *arguments), undo.clear)))
        except BaseException:
            if not done:
                optimizer._index_update_count, optimizer.num_update = counts, num_update
            raise
        forget_derived(*self._weights)  # another thread may have packed one meanwhile
