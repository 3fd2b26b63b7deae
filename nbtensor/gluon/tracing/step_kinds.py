"""When a compiled step is traced, and whether a trace may be replayed."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

from nbtensor.core import random_keys
from nbtensor.core.array import TRACED, Array, Tensor
from nbtensor.core.errors import MXNetError, NeedsValues, WrongType
from nbtensor.core.modes import READS_VALUES
from nbtensor.core.spec import Spec
from nbtensor.gluon.nesting import Layout, constants_in, flatten, is_fixed, unflatten
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.changes import changes
from nbtensor.gluon.tracing.guards import Guards
from nbtensor.gluon.tracing.sized_cache import MAX_BYTES, SizedCache
from nbtensor.training.compiled import StepProgram
from nbtensor.training.tracing import StepTrace

# About what each operator or input of a traced step takes, with its share of the Program, and what a mere note does.
_BYTES_PER_NODE, _BYTES_PER_KIND = 2500, 1000
# Small programs are counted as this large, so that a few hundred are kept rather than thousands.
_LEAST_PROGRAM_BYTES = 2**17
# Tracing takes several plain steps' time. Beyond so many kinds of batch, it waits until a kind comes again.
_FEW_KINDS = 8
# Once the cache is nearly full, only one in so many of those is traced, or they would keep displacing each other.
_CALLS_PER_ADMISSION = 64
# After so many traces in a row that were never replayed, it pauses for ever more calls, up to the second number.
_FEW_RETRACES, _LONGEST_PAUSE = 3, 256


def loss_in(result: Any) -> Any:
    """The array to differentiate, in what a compiled function has returned."""
    loss = result[0] if isinstance(result, tuple) and result else result
    if not isinstance(loss, Array):
        found = type(loss).__name__
        raise WrongType(f"a compiled function must return an NDArray, or a tuple that starts with one, not a {found}")
    return loss


class Kind:
    """How calls with one kind of arguments run: by `program`, or as the plain loop for a `reason`.

    With both, the program serves only the call that traced it, and gives values to the `strays`.
    """

    program: StepProgram | None = None
    guards: Guards
    layout: Layout = None  # of the result
    # Kept until a second trace has given the same.
    outline: list[Hashable] | None = None
    strays: Sequence[Tensor] = ()
    # The trainer's parameters that get a gradient, and the others.
    stepped: Sequence[Parameter] = ()
    others: Sequence[Parameter] = ()
    # What had changed when it was traced, and how many traces before it were never replayed.
    change, retraces = "", 0
    size = _BYTES_PER_KIND

    def __init__(self, reason: str = "", is_over: Callable[[], bool] = lambda: False) -> None:
        self.reason, self.is_over, self.arrays_replaced_at = reason, is_over, changes.arrays_replaced_at

    def is_current(self) -> bool:
        """Whether nothing that the program was made from has changed."""
        program, is_same = self.program, self.arrays_replaced_at == changes.arrays_replaced_at
        return is_same and program is not None and self.guards.hold() and program.is_current()


class _Admissions:
    """Says whether to trace a kind that has come again."""

    def __init__(self, cache: SizedCache[Kind]) -> None:
        self._cache, self._calls = weakref.ref(cache), itertools.count(1)

    def __call__(self) -> bool:
        cache = self._cache()
        return cache is None or cache.size < MAX_BYTES * 3 // 4 or not next(self._calls) % _CALLS_PER_ADMISSION


class Kinds(SizedCache[Kind]):
    """The kinds of call of one function. `compile` gives a new kind its program, from its trace."""

    def __init__(
        self, loss_fn: Callable[..., Any], params: Sequence[Parameter], compile: Callable[[Kind, StepTrace], None]
    ) -> None:
        super().__init__()
        self._loss_fn, self._params, self._compile = loss_fn, params, compile
        # The plain loop is no stand-in for a trace that has spared it a function of a whole table.
        self._may_wait = True
        self._unrepeatable = ""
        self._has_room = _Admissions(self)

    def renewed(self, known: Kind | None, layout: Layout, specs: list[Spec]) -> Kind:
        """What takes the place of a kind that is absent, unconfirmed, out of date or over."""
        if self._unrepeatable:
            return Kind(self._unrepeatable)
        if known is None and self._may_wait and len(self) >= _FEW_KINDS:
            return Kind("its arguments vary, and it has no trace for those of the latest call", self._has_room)
        if known is None or known.program is None:
            kind = self._traced(None, layout, specs)
            if known is not None and known.retraces:
                kind.retraces = known.retraces
            elif known is not None:
                kind.outline = None  # it has been seen twice, and the first kinds have tested the function
            return kind
        if known.is_current():
            return self._traced(known, layout, specs)
        change = "a parameter or the optimizer" if known.guards.hold() else known.guards.what_changed()
        retraces = 0 if known.outline is None else known.retraces + 1
        if retraces >= _FEW_RETRACES and self._may_wait:
            calls = iter(range(min(2**retraces, _LONGEST_PAUSE)))
            kind = Kind(f"{change} changes at every call; pass it as an NDArray", lambda: next(calls, None) is None)
        else:
            kind = self._traced(None, layout, specs)
        kind.change, kind.retraces = change, min(retraces, _LONGEST_PAUSE)
        return kind

    def _traced(self, known: Kind | None, layout: Layout, specs: list[Spec]) -> Kind:
        """A new kind, or the `known` one if this trace bears it out."""
        kind, seeds = Kind(), random_keys.seeds()
        kind.guards = Guards(
            self._loss_fn, *[x for x in constants_in(layout) if callable(x) or isinstance(x, ModuleType)]
        )

        def call(inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            result = self._loss_fn(*(inputs if layout is None else unflatten(layout, iter(inputs))))
            results: list[Tensor] = []
            kind.layout = flatten(result, results)
            return [loss_in(result)], results

        try:
            if any(param._table is not None for param in self._params):
                raise NeedsValues("a table is sharded over the ranks")
            trace = StepTrace(call, specs)
        except Exception as error:  # whatever user code raises for want of values; the plain loop shows any other fault
            problem = str(error).replace(TRACED, READS_VALUES) if isinstance(error, MXNetError) else repr(error)
            return Kind(f"the function cannot be traced: {problem}", getattr(error, "is_over", None) or kind.is_over)
        self._may_wait &= not trace.bypassed
        kind.reason = self._obstacle(kind, trace) or "the function sets a random seed" * (seeds != random_keys.seeds())
        outline = [*trace.outline(), kind.layout]
        if known is not None and not kind.reason:
            if outline == known.outline:
                known.outline, known.guards, known.change = None, kind.guards, ""
                return known
            kind.reason = self._unrepeatable = "the function did not compute the same when it was traced twice"
            self.clear()
        kind.outline, kind.strays, kind.arrays_replaced_at = outline, trace.strays, changes.arrays_replaced_at
        constants = sum(node.plan.spec.size * node.plan.dtype.itemsize for node in trace.constants)
        self._compile(kind, trace)
        kind.size = max(_BYTES_PER_NODE * (len(trace.nodes) + len(trace.variables)) + constants, _LEAST_PROGRAM_BYTES)
        return kind

    def _obstacle(self, kind: Kind, trace: StepTrace) -> str:
        """Why a trace is good for one call alone, if it is."""
        reason = kind.guards.settle()
        if trace.strays or not is_fixed(kind.layout):
            return "the function keeps arrays that it has computed, or returns them inside other objects"
        own = {id(array) for param in self._params for array in param._traced_arrays()}
        for node, array in trace.captured.items():
            if not (node in trace.constants or id(array) in own or kind.guards.watches(array)):
                return reason or f"the function reads an array of shape {array.shape} that may be replaced unnoticed"
        return reason or ""
