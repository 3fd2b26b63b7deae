"""Making executors: checking the arrays that callers bring, and allocating or sharing the rest."""

from collections import Counter
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import as_choice
from nbtensor.core.array import Tensor, check_fits, view_of
from nbtensor.core.context import Context, as_context, backend_of
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.spec import DENSE, Spec, spec_of
from nbtensor.engine.gradient_buffers import GRAD_REQS
from nbtensor.executor.executor import Executor
from nbtensor.executor.graphs import BoundGraph
from nbtensor.executor.interpreter import new_executor
from nbtensor.executor.placement import placed_nodes
from nbtensor.ndarray import NDArray
from nbtensor.operators.shape.creation import zeros_of
from nbtensor.symbol.inference import by_name, input_specs
from nbtensor.symbol.symbol import GradReq, Symbol


def _on_memory_of(array: Tensor, spec: Spec) -> Tensor | None:
    """An array of `spec` that shares the memory of `array`, if that can hold it."""
    if (array.dtype, array.stype, array.ctx) != (spec.dtype, spec.stype, spec.ctx):
        return None
    if array.shape == spec.shape:
        return array
    if spec.stype != DENSE or array.size < spec.size:
        return None
    return view_of(array, array._data.reshape(array.size)[: spec.size].reshape(spec.shape), spec)


def _placed(spec: Spec, ctx: Context) -> Spec:
    return spec_of(spec.shape, spec.dtype, spec.stype, ctx)


class Sharing(NamedTuple):
    """Where `simple_bind` looks for arrays before it allocates them."""

    executor: Executor | None
    names: frozenset[str]
    buffer: MutableMapping[str, NDArray] | None

    def existing(self, kind: str, name: str, spec: Spec) -> NDArray | None:
        """The other executor's argument (`arg`), gradient (`grad`) or state (`aux`) of this name, if it is shared."""
        if self.executor is None or (kind != "aux" and name not in self.names):
            return None
        array = getattr(self.executor, f"{kind}_dict").get(name)
        if array is not None and (array.shape, array.dtype) != (spec.shape, spec.dtype):
            raise InvalidArgument(f"the shared array {name!r} is {array._spec}, but this symbol needs the shape {spec}")
        return array

    def pooled(self, key: str, spec: Spec, additions: dict[str, NDArray]) -> NDArray:
        """An array on the memory that the buffer has under `key`, or else a new one, noted in `additions`."""
        array = _on_memory_of(self.buffer[key], spec) if self.buffer and key in self.buffer else None
        if array is None:
            array = additions[key] = zeros_of(spec)
        return array


def _named(values: Any, names: Sequence[str], what: str) -> dict[str, Any]:
    """A list in the order of `names`, or a dict that may hold other names too, as a dict. None is left out."""
    if isinstance(values, Mapping):
        return {name: values[name] for name in names if values.get(name) is not None}
    if not isinstance(values, list | tuple):
        raise WrongType(f"{what} must be a list or a dict, not {type(values).__name__}")
    if len(values) != len(names):
        raise InvalidArgument(f"{what} has {len(values)} items, but the symbol needs {len(names)}: {names}")
    found: dict[str, Any] = {}
    for name, value in zip(names, values, strict=True):
        if value is not None and found.setdefault(name, value) is not value and not isinstance(value, str):
            raise InvalidArgument(f"{what} has different items for two variables that are both called {name!r}")
    return found


def _grad_reqs(grad_req: GradReq, names: Sequence[str]) -> dict[str, str]:
    given = dict.fromkeys(names, grad_req) if isinstance(grad_req, str) else _named(grad_req, names, "grad_req")
    return {name: as_choice(given.get(name, "null"), f"grad_req of {name!r}", GRAD_REQS) for name in names}


def _checked_context(ctx: Context, group2ctx: Mapping[str, Context] | None) -> Context:
    ctx = as_context(ctx)
    for group, other in (group2ctx or {}).items():
        if backend_of(as_context(other)) is not backend_of(ctx):
            raise InvalidArgument(f"group2ctx puts {group!r} on {other}, but an executor runs on one device, {ctx}")
    return ctx


def _arrays(values: Any, names: Sequence[str], what: str, ctx: Context, are_required: bool) -> dict[str, NDArray]:
    arrays = _named({} if values is None else values, names, what)
    if are_required and (missing := [name for name in names if name not in arrays]):
        raise InvalidArgument(f"{what} has no array for {missing}")
    for name, array in arrays.items():
        if not isinstance(array, NDArray):
            raise WrongType(f"{what}: {name!r} must be an NDArray, not {type(array).__name__}")
        if backend_of(array.ctx) is not backend_of(ctx):
            raise InvalidArgument(f"{what}: {name!r} is on {array.ctx}, but the executor is on {ctx}")
    return arrays


def bind(
    symbol: Symbol,
    ctx: Context,
    args: Any,
    args_grad: Any,
    grad_req: GradReq,
    aux_states: Any,
    group2ctx: Mapping[str, Context] | None,
) -> Executor:
    """See `Symbol.bind`."""
    ctx, names = _checked_context(ctx, group2ctx), symbol.list_arguments()
    arguments = _arrays(args, names, "args", ctx, True)
    states = _arrays(aux_states, symbol.list_auxiliary_states(), "aux_states", ctx, True)
    grads = _arrays(args_grad, names, "args_grad", ctx, False)
    for name, grad in grads.items():
        check_fits(grad, arguments[name], f"the gradient of {name!r}")
    graph = BoundGraph(
        symbol,
        {name: array._spec for name, array in (arguments | states).items()},
        ctx,
        placed_nodes(symbol, group2ctx),
    )
    return new_executor(graph, arguments, grads, _grad_reqs(grad_req, names), states)


def simple_bind(
    symbol: Symbol,
    ctx: Context,
    grad_req: GradReq,
    shapes: Mapping[str, Any],
    dtypes: Mapping[str, Any],
    stypes: Mapping[str, str],
    group2ctx: Mapping[str, Context] | None,
    sharing: Sharing,
) -> Executor:
    """See `Symbol.simple_bind`."""
    ctx, names, state_names = _checked_context(ctx, group2ctx), symbol.list_arguments(), symbol.list_auxiliary_states()
    if repeated := [name for name, count in Counter(names + state_names).items() if count > 1]:
        raise InvalidArgument(f"duplicate names: several variables are called {repeated[0]!r}; reuse one, or rename")
    requests = _grad_reqs(grad_req, names)
    specs, places = input_specs(symbol, ctx, shapes, dtypes, stypes), placed_nodes(symbol, group2ctx)
    specs |= {node.name: _placed(specs[node.name], place) for node, place in places.items() if node.op is None}
    kinds = dict.fromkeys(names, "arg") | dict.fromkeys(state_names, "aux")
    shared = {name: sharing.existing(kind, name, specs[name]) for name, kind in kinds.items()}
    specs |= {name: array._spec for name, array in shared.items() if array is not None}
    graph = BoundGraph(symbol, specs, ctx, places)
    grad_stypes = graph.gradient_stypes(frozenset(name for name in names if requests[name] != "null"))
    additions: dict[str, NDArray] = {}

    def provided(array: NDArray | None, name: str, key: str, spec: Spec) -> NDArray:
        if array is not None:
            return array
        # Parameters keep values of their own, so they never lie on pooled memory.
        is_parameter = name in sharing.names or kinds[name] == "aux"
        return zeros_of(spec) if is_parameter else sharing.pooled(key, spec, additions)

    arguments, states = ({n: provided(shared[n], n, n, specs[n]) for n in part} for part in (names, state_names))
    grads = {
        name: provided(sharing.existing("grad", name, specs[name]), name, f"grad of {name}", specs[name].stored_as(to))
        for name, to in grad_stypes.items()
    }
    executor = new_executor(graph, arguments, grads, requests, states)
    if sharing.buffer is not None:
        sharing.buffer.update(additions)
    return executor


def reshape(executor: Executor, shapes: Mapping[str, Any], partial_shaping: bool, allow_up_sizing: bool) -> Executor:
    """See `Executor.reshape`."""
    symbol, ctx, old = executor._symbol, executor._ctx, executor._graph.specs
    shapes = by_name(symbol, (), shapes)
    # Inputs on which the new shapes have no bearing keep theirs.
    arguments, _, states = symbol.infer_shape_partial(**shapes)
    inferred = zip(symbol.list_arguments() + symbol.list_auxiliary_states(), arguments + states, strict=True)
    kept = {name: old[name].shape for name, shape in inferred if not shape or 0 in shape}
    dtypes, stypes = {name: x.dtype for name, x in old.items()}, {name: x.stype for name, x in old.items()}
    specs = input_specs(symbol, ctx, shapes | kept, dtypes, stypes)
    for name, spec in specs.items():
        if spec.shape != old[name].shape and name not in shapes and not partial_shaping:
            problem = f"{name!r} would change its shape from {old[name].shape} to {spec.shape}"
            raise InvalidArgument(f"{problem}; give its shape too, or set partial_shaping=True")
        if spec.size > old[name].size and not allow_up_sizing:
            raise InvalidArgument(f"{name!r} would grow to the shape {spec.shape}; set allow_up_sizing=True")

    def resized(arrays: Mapping[str, Any]) -> dict[str, NDArray]:
        result = {}
        for name, array in arrays.items():
            if array is not None:
                spec = _placed(specs[name].stored_as(array.stype), array.ctx)
                reused = array if array.shape == spec.shape else _on_memory_of(array, spec)
                result[name] = zeros_of(spec) if reused is None else reused
        return result

    args, grads, aux = resized(executor.arg_dict), resized(executor.grad_dict), resized(executor.aux_dict)
    graph = BoundGraph(symbol, {name: array._spec for name, array in (args | aux).items()}, ctx, executor._graph.places)
    return new_executor(graph, args, grads, executor._grad_reqs, aux)
