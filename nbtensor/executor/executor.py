"""The Executor class."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.array import Tensor
from nbtensor.core.completion import run_to_end
from nbtensor.core.context import backend_of
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.graph import tick
from nbtensor.core.modes import Scope
from nbtensor.core.observation import OBSERVER
from nbtensor.core.spec import DENSE, Spec, spec_of
from nbtensor.core.writes import last_write, overwrite
from nbtensor.engine.gradient_buffers import store_gradients
from nbtensor.executor.explanation import explain, peak_bytes
from nbtensor.executor.graphs import BoundGraph, Function
from nbtensor.executor.replay import MonitorCallback
from nbtensor.missing import explain_missing_members
from nbtensor.ndarray import NDArray, array
from nbtensor.ndarray.canonical import is_scipy
from nbtensor.ndarray.conversion import check_integers_fit, rounded_integer
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.shape.creation import ones_of, zeros_of

_UNRECORDED = Scope(False, None)


class _Pass(NamedTuple):
    """What a forward pass leaves for the backward one."""

    function: Function
    slots: list[Any]
    time: int


def _as_source(name: str, value: Any, target: NDArray) -> NDArray:
    """`value` as an array that can be copied into `target`."""
    is_dense = isinstance(value, np.ndarray) or (isinstance(value, NDArray) and value.stype == DENSE)
    if is_dense and np.dtype(value.dtype).kind in "iu" and value.dtype != target.dtype:
        integers = value.asnumpy() if isinstance(value, NDArray) else value
        check_integers_fit(integers, target._spec.dtype)
        if (rounded := rounded_integer(integers, target._spec.dtype)) is not None:
            raise InvalidArgument(f"{name!r} is bound as {target._spec.dtype}, which rounds {rounded}; see type_dict")
    if not isinstance(value, NDArray):
        if not isinstance(value, np.ndarray) and not is_scipy(value):
            raise WrongType(f"{name!r} must be an NDArray, a NumPy array or a SciPy matrix, not {type(value).__name__}")
        value = array(value, target.ctx, target.dtype)
    if value.shape != target.shape:
        raise InvalidArgument(f"{name!r} is bound with the shape {target.shape}, but got the shape {value.shape}")
    return value


def _as_head(head: Any, out: NDArray, index: int) -> NDArray:
    """A head gradient in the dtype, and on the device, of its output."""
    if not isinstance(head, NDArray):
        raise WrongType(f"head gradients must be NDArrays, not {type(head).__name__}")
    if head.shape != out.shape:
        raise InvalidArgument(f"head gradient {index} has shape {head.shape}, but needs {out.shape}")
    if head._spec.dtype != out._spec.dtype:
        given, head = head, head.astype(out.dtype)
        if out._spec.dtype.kind != "f" and not np.array_equal(head.asnumpy(), given.asnumpy()):
            raise InvalidArgument(f"head gradient {index} has values that its output's dtype {out._spec.dtype} lacks")
    return head if backend_of(head.ctx) is backend_of(out.ctx) else head.as_in_context(out.ctx)


def _copy_all(pairs: Sequence[tuple[NDArray, NDArray]]) -> None:
    with _UNRECORDED:
        for source, target in pairs:
            if source is not target:
                source.copyto(target)


class Executor:
    """A symbol bound to arrays, by `Symbol.simple_bind` or `Symbol.bind`.

    `arg_dict`, `grad_dict` and `aux_dict` hold the arrays by name, and `arg_arrays`, `grad_arrays`
    and `aux_arrays` in the symbol's order. An argument without a gradient has None for one. Write
    into these arrays; putting another array in their place binds nothing.
    """

    def __init__(
        self,
        graph: BoundGraph,
        args: dict[str, NDArray],
        grads: Mapping[str, NDArray],
        grad_reqs: Mapping[str, str],
        states: dict[str, NDArray],
    ) -> None:
        self._graph, self._symbol, self._ctx, self._grad_reqs = graph, graph.symbol, graph.ctx, grad_reqs
        self.arg_dict, self.aux_dict = args, states
        self.grad_dict: dict[str, Any] = {name: grads.get(name) for name in args}
        self.arg_arrays, self.aux_arrays = list(args.values()), list(states.values())
        self.grad_arrays = list(self.grad_dict.values())
        bound = args | states
        self._position = {name: position for position, name in enumerate(graph.specs)}
        self._inputs = [bound[name] for name in graph.specs]
        stored = {name: grad for name, grad in grads.items() if grad_reqs[name] != "null"}
        if halves := [name for name, grad in stored.items() if grad._spec is not grad._spec.for_gradient()]:
            raise InvalidArgument(f"{halves[0]!r} is bfloat16, which only Gluon trains; give it the grad_req 'null'")
        self._destinations = [(self._position[name], grad, grad_reqs[name]) for name, grad in stored.items()]
        # Integers beside floating-point weights are data, such as pixels, whose buffers could not hold a gradient.
        wanted = {name: grad for name, grad in stored.items() if grad._spec.dtype.kind == "f"} or stored
        self._wanted = tuple([wanted[name].stype if name in wanted else None for name in graph.specs])
        results = zip(self._planned_outputs(), graph.symbol._heads, strict=True)
        self._output_specs = [spec_of(x.shape, x.dtype, x.stype, graph.places.get(at[0], x.ctx)) for x, at in results]
        self._outputs: list[NDArray] | None = None
        self._ones: dict[int, NDArray] = {}
        self._last: _Pass | None = None
        # The Monitors that are installed, and the callback's.
        self._monitors: list[Any] = []

    def _planned_outputs(self) -> Sequence[Spec]:
        return self._graph.function(bool(self._destinations), self._wanted).programs.specs

    def set_monitor_callback(self, callback: Callable[[str, NDArray], object], monitor_all: bool = False) -> None:
        """At each forward pass, call `callback(name, array)` for each operator's outputs, in place of any earlier one.

        `monitor_all` adds the inputs. Executors keep none of those arrays, so each pass computes them twice.
        """
        if not callable(callback):
            raise WrongType(f"the callback must be callable, not {type(callback).__name__}")
        others = [monitor for monitor in self._monitors if not isinstance(monitor, MonitorCallback)]
        self._monitors = [*others, MonitorCallback(callback, monitor_all)]

    @property
    def outputs(self) -> list[NDArray]:
        """The outputs of the last forward pass. Each pass writes into the same arrays."""
        if self._outputs is None:
            self._outputs = [zeros_of(spec) for spec in self._output_specs]
        return self._outputs

    @property
    def output_dict(self) -> dict[str, NDArray]:
        """The outputs by name."""
        names = self._symbol.list_outputs()
        if len(set(names)) < len(names):
            raise InvalidArgument(f"the names of the outputs are not distinct: {names}")
        return dict(zip(names, self.outputs, strict=True))

    def _argument(self, name: str) -> NDArray:
        if name not in self.arg_dict:
            raise WrongType(f"the symbol has no argument {name!r}")
        return self._inputs[self._position[name]]

    def forward(self, /, is_train: bool = False, **kwargs: Any) -> list[NDArray]:
        """Copy any given arrays into the arguments of those names, and compute the outputs."""
        if kwargs:
            self._feed(kwargs)
        is_train = bool(is_train)
        for monitor in self._monitors:
            monitor._before_forward(self, is_train)
        self._compute(is_train)
        return self.outputs

    def _compute(self, is_train: bool) -> None:
        inputs, function = self._inputs, self._graph.function(is_train, self._wanted)
        self._last = None  # its memory can serve this pass
        call = function.programs.forward.call
        results, slots = (OBSERVER[0].in_executor(self, call, False) if OBSERVER else call)(inputs + function.constants)
        if self._destinations:
            self._last = _Pass(function, slots, tick())
        self._show(results, is_disposable=not self._destinations)

    def _feed(self, given: Mapping[str, Any]) -> None:
        targets = {name: self._argument(name) for name in given}
        _copy_all([(_as_source(name, given[name], target), target) for name, target in targets.items()])

    def _show(self, results: Sequence[Tensor], is_disposable: bool) -> None:
        # Copied, so that views of the outputs stay current, and writing to them cannot spoil the gradients.
        for target, result in zip(self.outputs, results, strict=True):
            fitted = result if result.stype == target.stype else result.tostype(target.stype)
            overwrite(target, fitted._data, is_disposable)

    def _release(self) -> None:
        """Let go of the last forward pass's activations and outputs."""
        self._last, self._outputs, self._ones = None, None, {}

    def _checked_heads(self, out_grads: Any) -> list[Tensor]:
        """A head gradient or None for each output."""
        outputs = self.outputs
        if isinstance(out_grads, Mapping):
            names = self.output_dict.keys()
            if unknown := out_grads.keys() - names:
                raise InvalidArgument(f"the symbol has no output {min(unknown)!r}")
            out_grads = [out_grads.get(name) for name in names]
        heads = list(out_grads) if isinstance(out_grads, list | tuple) else [] if out_grads is None else [out_grads]
        if len(heads) > len(outputs):
            raise InvalidArgument(f"got {len(heads)} head gradients for {len(outputs)} outputs")
        for index, (head, out) in enumerate(zip(heads, outputs, strict=False)):
            if head is not None:
                heads[index] = _as_head(head, out, index)
        return heads + [None] * (len(outputs) - len(heads))

    def _check_unchanged(self, last: _Pass, positions: Sequence[int]) -> None:
        inputs = self._inputs
        changed = [at for at in positions if at < len(inputs) and last_write(inputs[at]) > last.time]
        order = list(self._position) if changed else []
        if changed and (names := {order[at] for at in changed} - self._graph.labels()):
            raise MXNetError(
                f"{min(names)!r} was modified in place after the forward pass, and the gradient needs what it held; "
                "call backward first, or run forward again"
            )

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        """Store the gradients of the last forward pass in `grad_arrays`, as each one's `grad_req` says.

        `out_grads` is an array, a list, or a dict by output name, and by default all ones. Each is cast to its
        output's dtype, and output layers need none.
        Operators are differentiated in the mode that they ran in, whatever `is_train` says.
        """
        if not self._destinations:
            return
        last = self._last
        if last is None:
            raise MXNetError("backward needs a forward pass first")
        with _UNRECORDED:
            heads = self._checked_heads(out_grads)
            given = [head for head in heads if head is not None]
            stypes = tuple([DENSE if head is None else head.stype for head in heads])
            if stypes != last.function.output_stypes and set(stypes) != {DENSE}:
                heads, stypes = [head if head is None else densely(head) for head in heads], (DENSE,) * len(heads)
            backward, reads_head, reads_input = last.function.gradient(stypes)
            for index, head in enumerate(heads):
                if head is None and reads_head[index]:
                    if given:
                        raise InvalidArgument(
                            f"the output {self._symbol.list_outputs()[index]!r} needs a head gradient"
                        )
                    if index not in self._ones:
                        self._ones[index] = ones_of(self.outputs[index])
                    heads[index] = self._ones[index]
            self._check_unchanged(last, reads_input)
            for monitor in self._monitors:
                monitor._before_backward(self, heads)
            slots, slot_of = last.slots, last.function.programs.forward.slot_of
            saved = [slots[slot_of[entry]] for entry in backward.reads]
            run = OBSERVER[0].in_executor(self, backward.program.run, True) if OBSERVER else backward.program.run
            results, _ = run([None if head is None else head._data for head in heads] + saved)
            found = dict(zip(backward.positions, results, strict=True))
            store_gradients([(buffer, found.get(at), request) for at, buffer, request in self._destinations], given)

    def copy_params_from(
        self,
        arg_params: Mapping[str, NDArray],
        aux_params: Mapping[str, NDArray] | None = None,
        allow_extra_params: bool = False,
    ) -> None:
        """Copy arrays into the arguments and auxiliary states of those names: all of them, or on an error none."""
        pairs = []
        for params, bound, what in ((arg_params, self.arg_dict, "argument"), (aux_params, self.aux_dict, "state")):
            for name, value in (params or {}).items():
                if name in bound:
                    pairs.append((_as_source(name, value, bound[name]), bound[name]))
                elif not allow_extra_params:
                    raise InvalidArgument(f"the symbol has no {what} {name!r}; allow_extra_params skips such names")
        run_to_end([functools.partial(_copy_all, [pair]) for pair in pairs])

    def reshape(self, /, partial_shaping: bool = False, allow_up_sizing: bool = False, **kwargs: Any) -> Executor:
        """An executor for new shapes of the named inputs, on the same memory wherever it is large enough.

        `partial_shaping` lets other inputs change shape too, and `allow_up_sizing` lets arrays grow.
        """
        from nbtensor.executor.binding import reshape

        return reshape(self, kwargs, partial_shaping, allow_up_sizing)

    def explain(self, is_train: bool | None = None) -> str:
        """A table of each kernel call, forward and backward, with its shapes, dtypes and storage types.

        Calls that fall back on dense copies are marked. By default the mode is training if there are gradients.
        """
        has_gradients = bool(self._destinations)
        return explain(self._graph.function(has_gradients if is_train is None else bool(is_train), self._wanted))

    def debug_str(self) -> str:
        """`explain`, and a last line with the most memory that a pass holds in dense results at one time."""
        peak = peak_bytes(self._graph.function(bool(self._destinations), self._wanted))
        return f"{self.explain()}\nTotal {peak >> 20} MB allocated"


explain_missing_members(Executor)
