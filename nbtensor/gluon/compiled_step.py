"""What `Trainer.compile` returns: a training step that is traced once for each kind of batch, and then replayed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from nbtensor.core import random_keys
from nbtensor.core.arguments import as_bool
from nbtensor.core.array import Array, Tensor, become
from nbtensor.core.context import current_context
from nbtensor.core.errors import MXNetError, NeedsValues, WrongType
from nbtensor.core.modes import Scope, local
from nbtensor.core.spec import Spec
from nbtensor.core.writes import undo_writes
from nbtensor.gluon.nesting import Layout, flatten, is_fixed, unflatten
from nbtensor.gluon.tracing.changes import changes
from nbtensor.gluon.tracing.guards import Guards
from nbtensor.gluon.tracing.sized_cache import SizedCache
from nbtensor.training.compiled import StepProgram
from nbtensor.training.explanation import describe
from nbtensor.training.tracing import StepTrace

if TYPE_CHECKING:
    from nbtensor.gluon.trainer import Trainer

# About what each operator or input of a traced step takes, with its share of the Program, and what the rest does.
_BYTES_PER_NODE, _BYTES_PER_STEP = 2500, 16000


class _Kind:
    """What is known of the calls with one kind of arguments: a program, or else the `reason` to run the plain loop."""

    program: StepProgram | None = None
    # Kept until a second trace has given the same.
    outline: list[Hashable] | None = None
    layout: Layout = None
    reason = ""
    size = _BYTES_PER_STEP

    def __init__(self, guards: Guards) -> None:
        self.guards, self.arrays_replaced_at = guards, changes.arrays_replaced_at
        self.stepped: list[Any] = []
        self.others: list[Any] = []  # the trainer's parameters that get no gradient


def _loss_in(result: Any) -> Tensor:
    loss = result[0] if isinstance(result, tuple) and result else result
    if not isinstance(loss, Array):
        found = type(loss).__name__
        raise WrongType(f"a compiled function must return an NDArray, or a tuple that starts with one, not a {found}")
    return loss  # type: ignore[return-value]


class CompiledStep:
    """Call it with a batch and `batch_size` to record `loss_fn`, go backward and step. See `Trainer.compile`."""

    def __init__(self, trainer: Trainer, loss_fn: Callable[..., Any]) -> None:
        if not callable(loss_fn):
            raise WrongType(f"compile needs a function from a batch to a loss, not a {type(loss_fn).__name__}")
        self._trainer, self._loss_fn = trainer, loss_fn
        self._kinds: SizedCache[_Kind] = SizedCache()
        self._tracing = threading.RLock()
        # For `explain`: the program of the latest call or why it had none, and why it had to be traced again.
        self._latest: StepProgram | str | None = None
        self._change = ""

    def explain(self) -> str:
        """What the latest call ran: its launches, and what stayed in Python and why."""
        if self._latest is None:
            return "The step has not been called yet, so nothing is compiled."
        if isinstance(self._latest, str):
            return f"From Python: the whole step, which runs as the plain loop because {self._latest}."
        return describe(self._latest) + (
            self._change and f"\nThe latest call was traced again: {self._change} changed."
        )

    def __call__(self, *batch: Any, batch_size: float, ignore_stale_grad: bool = False) -> Any:
        """Take one step, and return what `loss_fn` returns for `batch`."""
        if type(batch_size) is not int or batch_size <= 0 or type(ignore_stale_grad) is not bool:
            batch_size = self._trainer._checked_size(batch_size)
            ignore_stale_grad = as_bool(ignore_stale_grad, "ignore_stale_grad")
        mode = local.mode
        outer, mode.undo = mode.undo, []
        try:
            return self._step(batch, batch_size, ignore_stale_grad)
        except BaseException:
            undo_writes(mode.undo)
            raise
        finally:
            mode.undo = outer

    def _plain(self, reason: str, batch: Sequence[Any], batch_size: float, ignore_stale_grad: bool) -> Any:
        self._latest = reason
        with Scope(True, True):
            result = self._loss_fn(*batch)
        _loss_in(result).backward()
        self._update_from_buffers(batch_size, ignore_stale_grad)
        return result

    def _update_from_buffers(self, batch_size: float, ignore_stale_grad: bool) -> None:
        self._trainer._pending(ignore_stale_grad or not batch_size)  # raises while the statistics can still go back
        local.mode.undo = []
        self._trainer.step(batch_size, ignore_stale_grad)

    def _step(self, batch: tuple[Any, ...], batch_size: float, ignore_stale_grad: bool) -> Any:
        arrays: Any = batch
        layout, specs = None, []
        for array in batch:
            if not isinstance(array, Array):
                layout = flatten(batch, arrays := [])
                break
        for array in arrays:
            if not isinstance(array, Array) or (array._entry is not None and not array._entry[0].cut_at):
                return self._plain("an argument needs a gradient or is a symbol", batch, batch_size, ignore_stale_grad)
            specs.append(array._spec)
        if layout is not None and not is_fixed(layout):
            reason = "an argument is neither an NDArray, a number, a string, nor a list or dict of those"
            return self._plain(reason, batch, batch_size, ignore_stale_grad)

        key, strays, self._change = (layout, current_context(), *specs), (), ""
        kind = self._kinds.get(key)
        if kind is not None and not (kind.reason or self._is_current(kind)):
            kind, self._change = (
                None,
                "a parameter or the optimizer" if kind.guards.hold() else kind.guards.what_changed(),
            )
        if kind is None or kind.outline is not None:
            with self._tracing:
                kind, strays = self._traced(kind, batch, layout, specs)
            if not kind.reason:
                self._kinds.keep(key, kind)
        program = kind.program
        if program is None or (program.reason is None and not self._is_simple(kind, ignore_stale_grad)):
            reason = kind.reason or "some of the trainer's parameters got their gradients elsewhere"
            result = self._plain(reason, batch, batch_size, ignore_stale_grad)
            if key not in self._kinds or self._kinds[key] is not kind:
                self._kinds.keep(key, kind)  # only now is it known that the fault lay with tracing
            return result

        self._latest = program
        outputs, slots = program.compute(arrays)
        if kind.reason:  # this once, since the function has done its work already
            for stray, value in zip(strays, outputs[len(outputs) - len(strays) :], strict=True):
                become(stray, value)
            kind.program = None
            self._kinds.keep(key, kind)
        if program.reason is None:
            program.update(slots, self._trainer._scale / batch_size, local.mode.undo)
        else:
            self._update_from_buffers(batch_size, ignore_stale_grad)
        return outputs[0] if kind.layout is None else unflatten(kind.layout, iter(outputs))

    @staticmethod
    def _is_current(kind: _Kind) -> bool:
        assert kind.program is not None
        return (
            kind.arrays_replaced_at == changes.arrays_replaced_at and kind.guards.hold() and kind.program.is_current()
        )

    def _is_simple(self, kind: _Kind, ignore_stale_grad: bool) -> bool:
        """Whether the trainer would step just the parameters that the loss reaches. Raises if it would refuse to."""
        for param in kind.stepped:
            if type(param.lr_mult) is not float or type(param.wd_mult) is not float:
                self._trainer._check_multipliers(param)
        for param in kind.others:
            if param._grad_req != "null":
                for array in (param._arrays or param._copies()).values():
                    if array._entry[0].is_fresh:
                        return False
                    if not ignore_stale_grad:
                        raise self._trainer._stale(param, array)
        return True

    def _traced(
        self, known: _Kind | None, batch: Sequence[Any], layout: Layout, specs: list[Spec]
    ) -> tuple[_Kind, Sequence[Tensor]]:
        """A new kind, or the `known` one if a second trace bears it out, and the traced arrays that are still held."""
        kind, streams = (
            _Kind(Guards(self._loss_fn, *[x for x in batch if not isinstance(x, Array)])),
            random_keys.seeds(),
        )

        def call(inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            result = self._loss_fn(*(inputs if layout is None else unflatten(layout, iter(inputs))))
            kind.layout = flatten(result, results := [])
            return [_loss_in(result)], results

        try:
            if any(param._table is not None for param in self._trainer._params.values()):
                raise NeedsValues("a table is sharded over the ranks")
            trace = StepTrace(call, specs)
        except Exception as error:  # whatever user code raises for want of values; the plain loop shows any other fault
            problem = str(error).partition(": a hybridized")[0] if isinstance(error, MXNetError) else repr(error)
            kind.reason = f"`loss_fn` cannot be traced: {problem}"
            return kind, ()
        kind.reason = self._obstacle(kind, trace) or ("`loss_fn` sets a random seed" * (streams != random_keys.seeds()))
        outline = [*trace.outline(), kind.layout]
        if known is not None and not kind.reason:
            if outline == known.outline:
                known.outline, known.guards = None, kind.guards
                return known, ()
            kind.reason = "`loss_fn` did not compute the same when it was traced twice"
        kind.outline, kind.arrays_replaced_at = None if kind.reason else outline, changes.arrays_replaced_at
        self._compile(kind, trace)
        return kind, trace.strays

    def _obstacle(self, kind: _Kind, trace: StepTrace) -> str:
        """Why a trace is good for one call alone, if it is."""
        reason = kind.guards.settle()
        if trace.strays or not is_fixed(kind.layout):
            return "`loss_fn` keeps arrays that it has computed, or returns them inside other objects"
        own = {id(array) for param in self._trainer._params.values() for array in param._arrays.values()}
        for node, array in trace.captured.items():
            if not (node in trace.constants or id(array) in own or kind.guards.watches(array)):
                return reason or f"`loss_fn` reads an array of shape {array.shape} that may be replaced unnoticed"
        return reason or ""

    def _compile(self, kind: _Kind, trace: StepTrace) -> None:
        trainer = self._trainer
        params = {index: param for index, param in trainer._params.items() if param._arrays}
        weights = {index: (param.name, next(iter(param._arrays.values()))) for index, param in params.items()}
        kind.program = program = StepProgram(trace, trainer._updater, weights, trainer._why_not_native(), trace.strays)
        for index, param in trainer._params.items():
            (kind.stepped if index in program.stepped else kind.others).append(param)
        constants = sum(node.plan.spec.size * node.plan.dtype.itemsize for node in trace.constants)
        kind.size += _BYTES_PER_NODE * (len(trace.nodes) + len(trace.variables)) + constants
