"""Applying an operator: to arrays at once, or to symbols and traces by adding a node."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from nbtensor.core import storage
from nbtensor.core.arguments import Shape
from nbtensor.core.array import TRACED, Array, Hollow, Tensor, Value, check_fits, hollow, view_of, wrap
from nbtensor.core.context import backend_of
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType, user_frame
from nbtensor.core.graph import Node, tick
from nbtensor.core.modes import is_aliased, local
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import SIMPLE_PLANS, VIEW_PLANS, Plan, missing_kernel, named_error, plan_for
from nbtensor.core.spec import DENSE, Spec
from nbtensor.core.step import keep_results
from nbtensor.core.writes import check_writable, keep_for_undo, note_write, overlapping_views, overwrite, shares_memory

Keywords = Mapping[str, Any] | None

_new = object.__new__

# `nbtensor.symbol` appends the function that applies an operator to symbols, with the arguments of `apply`.
SYMBOL_BUILDER: list[Callable[[Op, Sequence[Any], Keywords], Any]] = []


def apply(op: Op, inputs: Sequence[Any], common: Keywords = None) -> Any:
    """The output of `op`, or a list if it has several. `common` holds `out`, `name` and `attr`."""
    mode = local.mode
    try:
        plan = SIMPLE_PLANS[(op.key, *[array._spec for array in inputs])]
    except (KeyError, AttributeError):
        plan = None  # going on from here would put a KeyError in the user's tracebacks
    if plan is None or common or mode.builder is not None:
        return _apply_in_general(op, inputs, common)
    out = _new(plan.array_class)
    out._data = data = plan.run(*[array._data for array in inputs], *op.varying)
    out._spec, out._stamp, out._entry = plan.spec, [0, False], None
    if mode.recording:
        entries = [array._entry for array in inputs]
        if any(entries):
            node = Node(op, entries)
            node.plan, node.values, node.results, node.stamps = plan, inputs, data, out._stamp
            out._entry = node, 0
    return out


# apply1 and apply2 are `apply` and `Node.__init__` unrolled, which halves the cost of a small operator.
def apply1(op: Op, x: Any, common: Keywords = None) -> Any:
    """`apply` for one input."""
    mode = local.mode
    try:
        plan = SIMPLE_PLANS[op.key, x._spec]
    except (KeyError, AttributeError):
        plan = None
    if plan is None or common or mode.builder is not None:
        return _apply_in_general(op, (x,), common)
    out = _new(plan.array_class)
    run = plan.run
    out._data = data = run(x._data, *op.varying) if op.varying else run(x._data)
    out._spec, out._stamp, out._entry = plan.spec, [0, False], None
    if mode.recording and x._entry:
        node = _new(Node)
        node.op, node.inputs, node.time = op, (x._entry,), tick()
        node.plan, node.values, node.cut_at = plan, (x,), 0
        node.results, node.stamps = data, out._stamp
        out._entry = node, 0
    return out


def apply2(op: Op, a: Any, b: Any, common: Keywords = None) -> Any:
    """`apply` for two inputs and no varying attributes."""
    mode = local.mode
    try:
        plan = SIMPLE_PLANS[op.key, a._spec, b._spec]
    except (KeyError, AttributeError):
        plan = None
    if plan is None or common or mode.builder is not None:
        return _apply_in_general(op, (a, b), common)
    out = _new(plan.array_class)
    run = plan.run  # calling a slot as a method would look it up the slow way
    out._data = data = run(a._data, b._data)
    out._spec, out._stamp, out._entry = plan.spec, [0, False], None
    if mode.recording and (a._entry or b._entry):
        node = _new(Node)
        node.op, node.inputs, node.time = op, (a._entry, b._entry), tick()
        node.plan, node.values, node.cut_at = plan, (a, b), 0
        node.results, node.stamps = data, out._stamp
        out._entry = node, 0
    return out


def view(op: Op, *inputs: Any) -> Any:
    """`apply`, except that the output shares the first input's memory where the kernel allows."""
    if len(inputs) == 1 and (op.key, getattr(inputs[0], "_spec", None)) in SIMPLE_PLANS:
        return apply1(op, inputs[0])
    return _apply_in_general(op, inputs, None, shares=True)


def record(op: Op, plan: Plan, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Put a call that has been computed on the tape, if any input is on it."""
    entries = [array._entry for array in inputs]
    if any(entries):
        node = Node(op, entries)
        node.plan, node.values = plan, inputs
        keep_results(node, outputs)
        for index, out in enumerate(outputs):
            out._entry = node, index


def _run(op: Op, inputs: Sequence[Array], shares: bool) -> list[Tensor]:
    plan = plan_for(op, [array._spec for array in inputs])
    arguments = [array._data for array in inputs]
    if op.writes and local.mode.undo is not None:
        for position in op.writes:
            if position < len(inputs):
                keep_for_undo(inputs[position])
    result = plan.run(*arguments, *op.varying)
    if op.writes:
        rows = op.written_rows(*arguments)
        for position in op.writes:
            if position < len(inputs):
                note_write(inputs[position], rows)
    if plan.is_multiple:
        outputs = [wrap(data, spec) for data, spec in zip(result, plan.outputs, strict=True)]
    elif plan.aliases and shares:
        outputs = [view_of(inputs[0], result, plan.spec, plan.view_start)]
    else:
        outputs = [wrap(storage.copy(plan.backend, result) if plan.aliases else result, plan.spec)]
    if local.mode.recording:
        record(op, plan, inputs, outputs)
    return outputs


class _Densify(Op):
    """Has no sparse kernel, so that it falls back, on behalf of a composite, with the message `fallback`."""

    name: str
    fallback: str

    def infer_shape(self, x: Spec) -> Shape:
        return x.shape

    @kernel()
    def dense(self, plan: Plan, x: Any) -> Any:
        return x

    def gradient(self, step: Any, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [grad]


def expand(op: Op, inputs: Sequence[Array]) -> list[Tensor]:
    """The outputs of a composite operator, none of them sharing memory with an input."""
    specs = [array._spec for array in inputs]
    if any(spec.stype != DENSE for spec in specs) and not op.takes_sparse(*specs):
        problem = f"{op.name} {missing_kernel(specs)} and falls back on dense copies"
        inputs = [x if x.stype == DENSE else apply1(_Densify(name=op.name, fallback=problem), x) for x in inputs]
    try:
        dtypes = op.output_dtypes(*specs)
        result = op.expand(*inputs)
    except MXNetError as error:
        raise named_error(op, error) from None
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    for position, out in enumerate(outputs):
        if out._spec.dtype != (dtypes[position] if isinstance(dtypes, list) else dtypes):
            raise MXNetError(f"{op.name} computed an output of dtype {out._spec.dtype}, but its rule gives {dtypes}")
    return [out.copy() if any(shares_memory(out, array) for array in inputs) else out for out in outputs]


def _refuse_inputs(op: Op, inputs: Sequence[Any]) -> WrongType:
    position, wrong = next(item for item in enumerate(inputs) if not isinstance(item[1], Array))
    name = op.input_names[position] if position < len(op.input_names) else str(position)
    found = "is missing" if wrong is None else f"must be an NDArray, not {type(wrong).__name__}"
    return WrongType(f"{op.name}: the input {name!r} {found}")


def _apply_in_general(op: Op, inputs: Sequence[Any], common: Keywords, shares: bool = False) -> Any:
    mode = local.mode
    if len(inputs) == 1 and not common and mode.builder is None:  # a known view or copy, without the checks below
        x = inputs[0]
        if plan := VIEW_PLANS.get((op.key, getattr(x, "_spec", None))):
            data = plan.run(x._data)
            out = view_of(x, data, plan.spec, plan.view_start) if shares else wrap(plan.backend.copy(data), plan.spec)
            if mode.recording:
                record(op, plan, inputs, [out])
            return out
    if mode.builder is not None and mode.builder.makes_symbols:
        return SYMBOL_BUILDER[0](op, inputs, common)
    if not all([isinstance(array, Array) for array in inputs]):  # noqa: C419 (faster than a generator)
        if not SYMBOL_BUILDER or not all(
            x is None or (isinstance(x, Value) and not isinstance(x, Array)) for x in inputs
        ):
            raise _refuse_inputs(op, inputs)
        return SYMBOL_BUILDER[0](op, inputs, common)
    targets = _targets(op, common) if common else []
    if targets and mode.recording and mode.builder is None and not op.writes:
        # The tape must keep what an input held before it was overwritten.
        inputs = [_snapshot(x) if any(shares_memory(x, out) for out in targets) else x for x in inputs]
    if op.follows_training:
        op = op.replace(training=mode.training)
    if targets and op.writes and not op.is_composite:  # a bad `out` must be found before anything is written
        specs = plan_for(op, [array._spec for array in inputs]).outputs[: len(op.output_names())]
        _check_targets(op, [hollow(spec, TRACED, None) for spec in specs], targets)
    if mode.builder is not None:
        outputs = mode.builder.apply(op, inputs, common, shares)
    else:
        outputs = expand(op, inputs) if op.is_composite else _run(op, inputs, shares)
    if len(outputs) > 1:
        outputs = outputs[: len(op.output_names())]
    if targets:
        _check_targets(op, outputs, targets)
        for target, output in zip(targets, outputs, strict=True):
            assign(target, output)
        outputs = targets
    return outputs[0] if len(outputs) == 1 else outputs


def _snapshot(array: Array) -> Tensor:
    return wrap(storage.copy(backend_of(array.ctx), storage.snapshot(array._data)), array._spec, None, array._entry)


def report_stray_keyword(op: Op, key: str) -> None:
    """Refuse a keyword that `op` lacks. MXNet's operators without attributes take any, and libraries pass some."""
    problem = f"{op.name} got an unexpected keyword argument {key!r}"
    if op.attributes() or not is_aliased():
        raise WrongType(problem)
    warnings.warn(f"{problem}, which has no effect in MXNet either", stacklevel=user_frame()[2])


def _targets(op: Op, common: Mapping[str, Any]) -> list[Array]:
    if unknown := common.keys() - {"out", "name", "attr"}:
        report_stray_keyword(op, min(unknown))
    out = common.get("out")
    targets = [] if out is None else list(out) if isinstance(out, list | tuple) else [out]
    for target in targets:
        if not isinstance(target, Array):
            raise WrongType(f"{op.name}: out must be an NDArray, not {type(target).__name__}")
        check_writable(target)
    return targets


def _check_targets(op: Op, outputs: Sequence[Array], targets: list[Array]) -> None:
    if len(targets) != len(outputs):
        raise InvalidArgument(f"{op.name} has {len(outputs)} outputs, but out has {len(targets)}")
    for target, output in zip(targets, outputs, strict=True):
        check_fits(target, output, f"{op.name}: out")


def assign(target: Array, result: Tensor, changed: range | None = None) -> None:
    """Give a writable `target` the values and history of a new array of its shape and dtype.

    If the two differ only at the flat positions `changed`, views of the other elements keep their history.
    """
    if result.stype != target.stype:
        result = result.tostype(target.stype)
    if result.ctx is not target.ctx:
        result = result.as_in_context(target.ctx)
    if not isinstance(target, Hollow):
        # A recorded result stays on the tape, so its storage cannot be taken over.
        overwrite(target, result._data, is_disposable=result._entry is None)
    if not result._spec.is_mask:
        target._spec = target._spec.unmasked()
    if local.mode.recording or isinstance(target, Hollow):
        target._entry = result._entry
        for other, start in overlapping_views(target, changed):
            _pass_history(target, other, start)


def apart(array: Array) -> Tensor:
    """The values and history of `array`, in an array that no other knows as its view or its base."""
    if isinstance(array, Hollow):
        return hollow(array._spec, TRACED, array._entry)
    if local.mode.builder is not None:
        return cast(Tensor, array)  # a trace knows what it captures by its identity
    return wrap(array._data, array._spec, None, array._entry)


def _pass_history(written: Array, other: Tensor, start: int) -> None:
    """Give `other`, which begins `start` elements after `written`, the history of a write to their common part."""
    if written._entry is None and other._entry is None:
        return
    first, stop = max(start, 0), min(start + other.size, written.size)
    changed = apart(written).reshape(-1)[first:stop]
    if stop - first < other.size:
        flat = apart(other).reshape(-1).copy()
        flat[first - start : stop - start] = changed
        changed = flat
    other._entry = (changed.reshape(other.shape) if other.ndim else changed.squeeze())._entry
