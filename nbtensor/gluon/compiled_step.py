"""What `Trainer.compile` returns: a training step that is traced for each kind of batch, and then replayed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbtensor.core.arguments import as_bool
from nbtensor.core.array import TRACED, Array, become
from nbtensor.core.context import current_context
from nbtensor.core.errors import MXNetError, WrongType
from nbtensor.core.modes import Scope, local
from nbtensor.core.writes import undo_writes
from nbtensor.gluon.nesting import flatten, is_fixed, unflatten
from nbtensor.gluon.tracing.step_kinds import Kind, Kinds, loss_in
from nbtensor.training.compiled import StepProgram
from nbtensor.training.explanation import describe
from nbtensor.training.tracing import StepTrace

if TYPE_CHECKING:
    from nbtensor.gluon.trainer import Trainer

_NEEDS_GRADIENT = Kind("an argument has a gradient attached, or was computed while recording")
_OTHER_ARGUMENT = Kind("an argument is neither an NDArray, a number, a string, nor a list or dict of those")
_OTHER_GRADIENTS = Kind("some of the trainer's parameters got their gradients elsewhere")


def _compile(trainer: Trainer, kind: Kind, trace: StepTrace) -> None:
    params = trainer._by_index
    weights = {at: (param.name, next(iter(param._arrays.values()))) for at, param in params.items() if param._arrays}
    kind.program = program = StepProgram(trace, trainer._updater, weights, trainer._why_not_native(), trace.strays)
    kind.stepped = [param for index, param in params.items() if index in program.stepped]
    kind.others = [param for index, param in params.items() if index not in program.stepped]


class CompiledStep:
    """Call it with a batch and `batch_size` to record `loss_fn`, go backward and step. See `Trainer.compile`."""

    def __init__(self, trainer: Trainer, loss_fn: Callable[..., Any]) -> None:
        if not callable(loss_fn):
            raise WrongType(f"compile needs a function from a batch to a loss, not a {type(loss_fn).__name__}")
        self._trainer, self._loss_fn = trainer, loss_fn
        self._kinds = Kinds(loss_fn, [*trainer._by_index.values()], functools.partial(_compile, trainer))
        self._latest: Kind | None = None

    def explain(self) -> str:
        """What the latest call ran: its launches, and what stayed in Python and why."""
        kind = self._latest
        if kind is None:
            return "The step has not been called yet, so nothing is compiled."
        if kind.program is None:
            return f"From Python: the whole step, which runs as the plain loop because {kind.reason}."
        return describe(kind.program) + (kind.change and f"\nIt was traced again because {kind.change} had changed.")

    def __call__(self, *batch: Any, batch_size: float, ignore_stale_grad: bool = False) -> Any:
        """Take one step, and return what `loss_fn` returns for `batch`."""
        if type(batch_size) is not int or batch_size <= 0 or type(ignore_stale_grad) is not bool:
            batch_size = self._trainer._checked_size(batch_size)
            ignore_stale_grad = as_bool(ignore_stale_grad, "ignore_stale_grad")
        mode = local.mode
        if mode.builder is not None:
            raise MXNetError("a compiled step cannot run inside a hybridized forward or another compiled step")
        outer, mode.undo = mode.undo, []
        try:
            return self._step(batch, batch_size, ignore_stale_grad, mode.undo)
        except BaseException:
            undo_writes(mode.undo)
            raise
        finally:
            mode.undo = outer

    def _step(self, batch: tuple[Any, ...], batch_size: float, ignore_stale_grad: bool, undo: list[Any]) -> Any:
        arrays: Any = batch
        layout, specs = None, []
        for array in batch:
            if not isinstance(array, Array):
                layout = flatten(batch, arrays := [])
                if not (is_fixed(layout) and all(isinstance(value, Array) for value in arrays)):
                    return self._plain(_OTHER_ARGUMENT, batch, batch_size, ignore_stale_grad)
                break
        for array in arrays:
            if array._entry is not None and not array._entry[0].cut_at:
                return self._plain(_NEEDS_GRADIENT, batch, batch_size, ignore_stale_grad)
            specs.append(array._spec)
        key = layout, current_context(), *specs
        known = kind = self._kinds.get(key)
        if kind is None or (kind.is_over() if kind.program is None else kind.outline or not kind.is_current()):
            kind = self._kinds.renewed(known, layout, specs)
        if (program := kind.program) is None:
            result = self._plain(kind, batch, batch_size, ignore_stale_grad)
            if kind is not known:  # only now is it certain that a failed trace was no fault of the batch
                self._kinds.keep(key, kind)
            return result
        if kind is not known:
            self._kinds.keep(key, Kind(kind.reason) if kind.reason else kind)
        if program.reason is None and not self._steps_only(kind, ignore_stale_grad):
            return self._plain(_OTHER_GRADIENTS, batch, batch_size, ignore_stale_grad)

        self._latest = Kind(kind.reason) if kind.reason else kind
        outputs, slots = program.compute(arrays)
        if kind.strays:
            for stray, value in zip(kind.strays, outputs[-len(kind.strays) :], strict=True):
                become(stray, value)
        if program.reason is None:
            program.update(slots, self._trainer._scale / batch_size, undo)
        else:
            self._update_from_buffers(batch_size, ignore_stale_grad)
        return outputs[0] if kind.layout is None else unflatten(kind.layout, iter(outputs))

    def _steps_only(self, kind: Kind, ignore_stale_grad: bool) -> bool:
        """Whether the trainer would step just the parameters that the loss reaches. Raises if it would refuse to."""
        for param in kind.stepped:
            if type(param.lr_mult) is not float or type(param.wd_mult) is not float:
                self._trainer._check_multipliers(param)
        for param in kind.others:
            if param._grad_req != "null":
                for array in (param._arrays or param._copies()).values():
                    if array._entry[0].is_fresh:  # type: ignore[index, union-attr]  # it has a gradient
                        return False
                    if not ignore_stale_grad:
                        raise self._trainer._stale(param, array)
        return True

    def _plain(self, kind: Kind, batch: Sequence[Any], batch_size: float, ignore_stale_grad: bool) -> Any:
        self._latest = kind
        try:
            with Scope(True, True):
                result = self._loss_fn(*batch)
        except MXNetError as error:
            if TRACED not in str(error):
                raise
            raise MXNetError(
                "cannot compile a function that both keeps arrays for later and needs their values; "
                "use the plain loop, or return the arrays and keep them outside it"
            ) from error
        loss_in(result).backward()
        self._update_from_buffers(batch_size, ignore_stale_grad)
        return result

    def _update_from_buffers(self, batch_size: float, ignore_stale_grad: bool) -> None:
        self._trainer._pending(ignore_stale_grad or not batch_size)  # raises while the statistics can still go back
        local.mode.undo.clear()
        self._trainer.step(batch_size, ignore_stale_grad)
