"""Running blocks on symbols."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbtensor import name, symbol
from nbtensor.core.modes import Scope, building
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.nesting import Layout, as_arguments, flatten, values_in
from nbtensor.gluon.parameter import DeferredInitializationError, Parameter, symbolic_call


@contextlib.contextmanager
def _standing_in(variables: dict[Parameter, Any]) -> Iterator[None]:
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


def run_on_symbols(block: Block, layout: Layout, inputs: Sequence[Any], names: Mapping[Parameter, str]) -> Any:
    """The block's outputs as one symbol, in which each parameter is a variable with its name in `names`."""
    args, kwargs = as_arguments(layout, list(inputs))
    variables = {parameter: parameter._new_var(key) for parameter, key in names.items()}
    with building(None), Scope(False, False), _standing_in(variables), symbol_scope(block):
        return symbol.Group(values_in(block.forward(*args, **kwargs)))


def infer_parameter_shapes(block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Complete the shapes of the parameters in `block` from those of the arrays in its arguments."""
    arrays: list[Any] = []
    layout = flatten((args, kwargs), arrays)
    names = {parameter: f"parameter {key}" for key, parameter in block.collect_params().items()}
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
