"""Running blocks on symbols."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbtensor import name, symbol
from nbtensor.core.arguments import as_dtype
from nbtensor.core.array import Tensor
from nbtensor.core.modes import Scope, building
from nbtensor.gluon.base_block import Block, OperatorHook
from nbtensor.gluon.nesting import Layout, as_arguments, flatten, unflatten, values_in
from nbtensor.gluon.parameter import DeferredInitializationError, Parameter, symbolic_call
from nbtensor.symbol import Symbol
from nbtensor.symbol.evaluation import evaluate
from nbtensor.symbol.nodes import SymbolNode


@contextlib.contextmanager
def _standing_in(variables: dict[Parameter, Symbol]) -> Iterator[None]:
    outer = symbolic_call.variables
    try:
        symbolic_call.variables = variables
        yield
    finally:
        symbolic_call.variables = outer


@contextlib.contextmanager
def symbol_scope(block: Block) -> Iterator[None]:
    """A `with` block in which parameters give their variables, and new symbols get the block's prefix."""
    # A block that was given an empty prefix goes on counting with its caller.
    prefix = contextlib.nullcontext() if block._scope._is_transparent else name.Prefix(block.prefix)
    with _standing_in(symbolic_call.variables or {}), prefix:
        yield


def result_on_symbols(block: Block, layout: Layout, inputs: Sequence[Symbol], names: Mapping[Parameter, str]) -> object:
    """What `forward` returns for these inputs, when each parameter is a variable with its name in `names`."""
    args, kwargs = as_arguments(layout, list(inputs))
    variables = {parameter: parameter._new_var(key) for parameter, key in names.items()}
    with building(None), _standing_in(variables), symbol_scope(block):
        return block.forward(*args, **kwargs)


def run_on_symbols(block: Block, layout: Layout, inputs: Sequence[Symbol], names: Mapping[Parameter, str]) -> Symbol:
    """The block's outputs as one symbol, in which each parameter is a variable with its name in `names`."""
    with Scope(False, False):
        return symbol.Group(values_in(result_on_symbols(block, layout, inputs, names)))


def _report(hook: OperatorHook, node: SymbolNode, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    with Scope(False, None):
        for label, array in node.labelled(inputs if hook.monitor_all else (), outputs):
            hook.callback(label, node.op.name, array)


def run_through_symbols(block: Block, args: tuple[Any, ...], kwargs: dict[str, Any], hook: OperatorHook | None) -> Any:
    """The result of a call on arrays, found by running the block on symbols and applying their graph."""
    names = {parameter: f"parameter {key}" for key, parameter in block._collected().items()}
    if not all(parameter._has_shape for parameter in names):
        infer_parameter_shapes(block, args, kwargs)
    arrays: list[Tensor] = []
    symbols: list[Symbol] = []
    layout = flatten((args, kwargs), arrays)
    inputs = {f"data{position}": x for position, x in enumerate(arrays)}
    with building(None):
        variables = [symbol.var(key) for key in inputs]
    output_layout = flatten(result_on_symbols(block, layout, variables, names), symbols)
    graph = symbol.Group(symbols)
    used = set(graph.list_inputs())
    inputs |= {key: parameter._on(None) for parameter, key in names.items() if key in used}
    outputs = iter(evaluate(graph, inputs, watch=hook and functools.partial(_report, hook)))
    results = [next(outputs) if len(group) == 1 else [next(outputs) for _ in group] for group in symbols]
    return unflatten(output_layout, iter(results))


def infer_parameter_dtypes(block: Block, args: tuple[Any, ...]) -> None:
    """Cast the parameters in `block` to the dtypes that follow from those of the arrays in its arguments."""
    arrays: list[Tensor] = []
    layout = flatten((args, {}), arrays)
    names = {parameter: f"parameter {key}" for key, parameter in block._collected().items()}
    inputs = [symbol.var(f"data{position}", dtype=x.dtype) for position, x in enumerate(arrays)]
    graph = run_on_symbols(block, layout, inputs, names)
    used = set(graph.list_inputs())
    graph = graph(**{key: symbol.var(key) for key in names.values() if key in used})  # without their present dtypes
    arguments, _, states = graph.infer_type_partial()
    found = dict(zip(graph.list_arguments() + graph.list_auxiliary_states(), arguments + states, strict=True))
    dtypes = {parameter: as_dtype(found[key]) for parameter, key in names.items() if found.get(key) is not None}
    for parameter, dtype in dtypes.items():
        parameter._check_change(dtype=dtype)
    for parameter, dtype in dtypes.items():
        parameter.cast(dtype)


def infer_parameter_shapes(block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Complete the shapes of the parameters in `block` from those of the arrays in its arguments."""
    arrays: list[Tensor] = []
    layout = flatten((args, kwargs), arrays)
    names = {parameter: f"parameter {key}" for key, parameter in block._collected().items()}
    inputs = [symbol.var(f"data{position}", shape=x.shape, dtype=x.dtype) for position, x in enumerate(arrays)]
    advice = f"give the sizes, or define {type(block).__name__}.infer_shape"
    try:
        graph = run_on_symbols(block, layout, inputs, names)
        with building(None):
            argument_shapes, _, state_shapes = graph.infer_shape_partial()
    except Exception as error:  # whatever user code raises when it is given symbols
        problem = f"cannot infer the shapes of the parameters of {type(block).__name__} on symbols ({error}); {advice}"
        raise DeferredInitializationError(problem) from error
    found = dict(
        zip(graph.list_arguments() + graph.list_auxiliary_states(), argument_shapes + state_shapes, strict=True)
    )
    for parameter, key in names.items():
        parameter.shape = found.get(key) or None
    for key, parameter in block._own_parameters().items():
        if parameter._deferred is not None and not parameter._has_shape:
            raise DeferredInitializationError(
                f"the inputs of {type(block).__name__} do not settle the shape {parameter.shape} of its "
                f"parameter {key!r}; {advice}"
            )
