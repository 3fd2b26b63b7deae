"""The observer: it times kernels, and works out which block or symbol each belongs to."""

import bisect
import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor.core.array import Tensor
from nbtensor.core.graph import Node, tick
from nbtensor.core.modes import local
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.program import Program
from nbtensor.profiler.memory import MemoryProfile
from nbtensor.profiler.timeline import MAX_EVENTS, Timeline, now

# Keeps each event small, so that the bound on their number also bounds their memory.
_MAX_INPUTS_SHOWN = 8


def _described(specs: Sequence[Spec]) -> str:
    more = len(specs) - _MAX_INPUTS_SHOWN
    return str(list(specs[:_MAX_INPUTS_SHOWN])) + (f" and {more} more" if more > 0 else "")


class Place(NamedTuple):
    """Where an operator is called: in `scopes`, in the outermost block `root`, at the structural `path`."""

    scopes: tuple[str, ...] = ()
    root: str = ""
    path: str = ""

    def name(self, kind: str, *parts: str) -> str:
        """The name of an array of this `kind`, here."""
        return ":".join(filter(None, (*self.scopes, self.root or "imperative", kind, self.path, *parts)))

    def inside(self, label: str) -> "Place":
        """The place of a graph's node."""
        return self._replace(path=".".join(filter(None, (self.path, label))))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.place = Place()
        # The paths of the blocks in the outermost one that is being called.
        self.paths: dict[Any, str] = {}
        # When `place` changed, on the clock of tape nodes, so that a backward pass can look theirs up.
        self.history: list[tuple[int, Place]] = [(0, Place())]
        # How often each name has been used in the current outermost call, or backward pass.
        self.uses: collections.Counter[str] = collections.Counter()
        self.differentiated = 0
        self.is_in_kernel = self.is_executor_backward = False


class Recorder:
    """Gathers a timeline and a memory profile while it is in `OBSERVER`."""

    def __init__(self) -> None:
        self.timeline, self.memory = Timeline(), MemoryProfile()
        self.times_imperative = self.times_graphs = self.notes_memory = True
        # Called after each operator.
        self.on_event: Callable[[], None] | None = None
        self._thread = _Thread()
        self._roots: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._root_counts: collections.Counter[str] = collections.Counter()
        self._sparse_gradients: dict[tuple[str, Any], weakref.ref[Any]] = {}

    def clear(self) -> None:
        """Forget all but the totals."""
        self.timeline.events, self.timeline.dropped, self.memory = [], 0, MemoryProfile()
        self._roots.clear()
        self._root_counts.clear()
        self._sparse_gradients.clear()

    @contextlib.contextmanager
    def _at(self, place: Place) -> Iterator[None]:
        thread, outer = self._thread, self._thread.place
        del thread.history[1 : MAX_EVENTS // 2 if len(thread.history) > MAX_EVENTS else 1]
        thread.place = place
        thread.history.append((tick(), place))
        try:
            yield
        finally:
            thread.place = outer
            thread.history.append((tick(), outer))

    def scope(self, name: str, append: bool) -> contextlib.AbstractContextManager[None]:
        """A `with` block in which names start with `name`."""
        place = self._thread.place
        return self._at(place._replace(scopes=(*place.scopes, name) if append else (name,)))

    # ---- kernels

    def _place(self) -> tuple[Place, bool]:
        """Where the operator that is about to run belongs, and whether it is part of a backward pass."""
        thread, node = self._thread, getattr(local.mode.step, "node", None)
        if node is None:
            return thread.place, False
        if node.time > thread.differentiated:  # a pass walks back in time, so this is a new one
            thread.uses = collections.Counter()
        thread.differentiated = node.time
        return thread.history[bisect.bisect(thread.history, node.time, key=lambda change: change[0]) - 1][1], True

    def _record(self, op: Op, plan: Plan, run: Callable[..., Any], arguments: Any, node_place: Any = None) -> Any:
        thread = self._thread
        if thread.is_in_kernel:  # an operator inside a custom one counts as part of it
            return run(*arguments)
        place, is_backward = node_place or self._place()
        try:
            thread.is_in_kernel = True
            plan.backend.synchronize()
            start = now()
            result = run(*arguments)
            plan.backend.synchronize()
            stop = now()
        finally:
            thread.is_in_kernel = False
        if self.times_graphs if node_place else self.times_imperative:
            details = {"place": place.name(""), "pass": "backward" if is_backward else "forward"}
            details |= {"kernel": plan.kernel_name, "inputs": _described(plan.inputs), "device": str(plan.spec.ctx)}
            self.timeline.add_span("operator", op.name, start, stop, **details)
        if self.notes_memory:
            self._note_outputs(place, is_backward, op, plan, arguments, result if plan.is_multiple else [result])
        if self.on_event is not None:
            self.on_event()
        return result

    def _note_outputs(self, place: Place, is_backward: bool, op: Op, plan: Plan, arguments: Any, outputs: Any) -> None:
        name = place.name("activation_grad" if is_backward else "activation", op.name)
        if 0 in op.writes:
            self.memory.note_optimizer_state(arguments[0], arguments[2 : len(plan.inputs)], plan.spec.ctx)
        for data, spec in zip(outputs, plan.outputs, strict=True):
            if data is None or (op.writes and any(data is argument for argument in arguments)):
                continue
            if place.root:
                self._thread.uses[name] += 1
                uses = self._thread.uses[name]
                self.memory.note(name if uses == 1 else f"{name}#{uses}", data, spec.ctx, None, not plan.inputs)
            else:
                self.memory.note(name, data, spec.ctx, spec.shape, not plan.inputs)

    def observe_plan(self, op: Op, plan: Plan) -> None:
        """Make a new plan report its runs. Programs keep the plain kernel, as they outlive the profile."""
        run = plan.run

        def observed(*arguments: Any) -> Any:
            return self._record(op, plan, run, arguments)

        observed.unobserved = run  # type: ignore[attr-defined]
        plan.run = observed

    def observed_instructions(self, program: Program) -> list[Any]:
        """The instructions of `program`, made to report one run."""
        place, is_backward = self._place()

        def observed(node: Node, run: Callable[..., Any]) -> Callable[..., Any]:
            where = place.inside(program.label(node)), is_backward or self._thread.is_executor_backward
            return lambda *arguments: self._record(node.op, node.plan, run, arguments, where)

        pairs = zip(program.nodes, program.instructions, strict=True)
        return [instruction._replace(run=observed(node, instruction.run)) for node, instruction in pairs]

    # ---- blocks and executors

    def _note_arrays(self, place: Place, kind: str, arrays: Mapping[str, Tensor | None]) -> None:
        for name, array in arrays.items() if self.notes_memory else ():
            if array is not None:
                self.memory.note_lasting(place.name(kind, name), array._data, array.ctx)
                if kind == "arg_grad" and array.stype != DENSE:
                    self._sparse_gradients[place.name(kind, name), array.ctx] = weakref.ref(array)

    def _root_name(self, owner: Any) -> str:
        if owner not in self._roots:
            kind = type(owner).__name__
            self._root_counts[kind] += 1
            self._roots[owner] = kind if self._root_counts[kind] == 1 else f"{kind}#{self._root_counts[kind]}"
        return self._roots[owner]

    def _note_parameters(self, place: Place, block: Any) -> None:
        paths = {parameter: path for path, parameter in reversed(block._collected().items())}
        for parameter, path in reversed(paths.items()):
            for array in parameter._arrays.values():
                self._note_arrays(place, "in_arg", {path: array})
                self._note_arrays(place, "arg_grad", {path: array.grad})

    def finish_gradients(self) -> None:
        """Measure the gradients again: a sparse one has its size only after a backward pass."""
        for (name, ctx), reference in list(self._sparse_gradients.items()):
            grad = reference()
            if grad is not None:
                self.memory.note(name, grad._data, ctx)

    def call_block(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compute `block`, at its place."""
        thread = self._thread
        if thread.place.root:
            with self._at(thread.place._replace(path=thread.paths.get(block, thread.place.path))):
                return block._run(args, kwargs)
        thread.paths = {inner: path.removesuffix(".") for path, inner in reversed(list(block._walk()))}
        thread.uses, place = collections.Counter(), thread.place._replace(root=self._root_name(block))
        try:
            self._note_parameters(place, block)
            with self._at(place):
                result = block._run(args, kwargs)
            self._note_parameters(place, block)  # those with deferred shapes exist only now
        finally:
            thread.paths = {}
        return result

    def in_executor(self, executor: Any, run: Callable[[Any], Any], is_backward: bool) -> Callable[[Any], Any]:
        """`run`, which is an Executor's forward or backward pass, made to work at the executor's place."""
        thread = self._thread
        thread.uses, place = collections.Counter(), thread.place._replace(root="Executor", path="")
        self._note_arrays(place, "in_arg", executor.arg_dict)
        self._note_arrays(place, "aux_state", executor.aux_dict)
        self._note_arrays(place, "arg_grad", executor.grad_dict)

        def placed(inputs: Any) -> Any:
            try:
                thread.is_executor_backward = is_backward
                with self._at(place):
                    return run(inputs)
            finally:
                thread.is_executor_backward = False

        return placed
