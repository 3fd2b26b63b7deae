"""Running blocks on symbols."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbtensor import name, symbol
from nbtensor.core.array import Tensor
from nbtensor.core.modes import Scope, building
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.nesting import Layout, as_arguments, flatten, unflatten, values_in
from nbtensor.gluon.parameter import DeferredInitializationError, Parameter, symbolic_call
from nbtensor.symbol import Symbol
from nbtensor.symbol.evaluation import evaluate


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
    with _standing_in(symbolic_call.variables or {}), name.Prefix(block.prefix):
        yield


def _forward(block: Block, layout: Layout, inputs: Sequence[Symbol], names: Mapping[Parameter, str]) -> object:
    args, kwargs = as_arguments(layout, list(inputs))
    variables = {parameter: parameter._new_var(key) for parameter, key in names.items()}
    with building(None), _standing_in(variables), symbol_scope(block):
        return block.forward(*args, **kwargs)


def run_on_symbols(block: Block, layout: Layout, inputs: Sequence[Symbol], names: Mapping[Parameter, str]) -> Symbol:
    """The block's outputs as one symbol, in which each parameter is a variable with its name in `names`."""
    with Scope(False, False):
        return symbol.Group(values_in(_forward(block, layout, inputs, names)))


def run_through_symbols(block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
    output_layout = flatten(_forward(block, layout, variables, names), symbols)
    graph = symbol.Group(symbols)
    used = set(graph.list_inputs())
    inputs |= {key: parameter._on(None) for parameter, key in names.items() if key in used}
    outputs = iter(evaluate(graph, inputs))
    results = [next(outputs) if len(group) == 1 else [next(outputs) for _ in group] for group in symbols]
    return unflatten(output_layout, iter(results))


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
    for key, parameter in block.params.items():
        if parameter._deferred is not None and not parameter._has_shape:
            raise DeferredInitializationError(
                f"the inputs of {type(block).__name__} do not settle the shape {parameter.shape} of its "
                f"parameter {key!r}; {advice}"
            )
