"""The shapes, dtypes and storage types of a symbol's inputs and outputs, as users ask for them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbtensor.core.arguments import FLOAT32, DType, as_choice, as_dtype
from nbtensor.core.context import Context, cpu
from nbtensor.core.errors import InvalidArgument, MXNetError, user_frame
from nbtensor.core.op import PartialShape
from nbtensor.core.spec import DENSE, STYPES, Spec, spec_of
from nbtensor.engine.tracing import output_specs
from nbtensor.operators.shape.creation import Source
from nbtensor.symbol.attributes import declared_stype, partial_shape
from nbtensor.symbol.dtypes import infer_dtypes
from nbtensor.symbol.nodes import ControlFlow, Output, SymbolNode
from nbtensor.symbol.shapes import infer_shapes, is_known

if TYPE_CHECKING:
    from nbtensor.symbol.symbol import Symbol

# A list each for the arguments, the outputs and the auxiliary states; or three times None.
Inferred = tuple[Any, Any, Any]

_STAND_IN = 120


def by_name(symbol: Symbol, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """What a caller gave for the symbol's inputs, in the order of its arguments or by name. None is left out."""
    if values and named:
        raise InvalidArgument("give the inputs either by position or by name, not both")
    if values:
        arguments = symbol.list_arguments()
        if len(values) > len(arguments):
            raise InvalidArgument(f"got {len(values)} values for the {len(arguments)} arguments {_some(arguments)}")
        named = dict(zip(arguments, values, strict=False))
    elif unknown := named.keys() - set(symbol.list_inputs()):
        raise InvalidArgument(f"the symbol has no input {min(unknown)!r}; it has {_some(symbol.list_inputs())}")
    return {name: value for name, value in named.items() if value is not None}


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:20]) + (f" and {len(items) - 20} more" if len(items) > 20 else "")


def _in_three_lists(symbol: Symbol, found: Mapping[Output, Any], unknown: Any) -> Inferred:
    arguments, states = ([(node, 0) for node in nodes] for nodes in symbol._variables())
    lists = [
        [unknown if found.get(e) is None else found[e] for e in part] for part in (arguments, symbol._heads, states)
    ]
    return lists[0], lists[1], lists[2]


def _give_up(what: str, names: Sequence[str]) -> Inferred:
    warnings.warn(f"cannot infer the {what} of {_some(names)}; give more of them", stacklevel=user_frame()[2])
    return None, None, None


def _shapes(symbol: Symbol, given: Mapping[str, Any]) -> tuple[dict[Output, Any], list[str]]:
    """All shapes, and a description of each variable whose shape stays open."""
    nodes = symbol._nodes()
    shapes = infer_shapes(
        nodes, {name: partial_shape(shape, f"the shape of {name!r}") for name, shape in given.items()}
    )
    open_ones = [node for node in nodes if node.op is None and not is_known(shapes[node, 0])]
    return shapes, [f"{node.name} {shapes[node, 0] or ''}".strip() for node in open_ones]


def infer_shape(symbol: Symbol, given: Mapping[str, Any], is_partial: bool) -> Inferred:
    """See `Symbol.infer_shape`."""
    shapes, missing = _shapes(symbol, given)
    if not is_partial and (missing or any(shapes.get(head) is None for head in symbol._heads)):
        return _give_up("shapes", missing or symbol.list_outputs())
    return _in_three_lists(symbol, shapes, ())


def infer_type(symbol: Symbol, given: Mapping[str, Any], is_partial: bool) -> Inferred:
    """See `Symbol.infer_type`."""
    nodes = symbol._nodes()
    dtypes = infer_dtypes(nodes, {name: as_dtype(dtype) for name, dtype in given.items()}, True)
    missing = [node.name for node in nodes if node.op is None and (node, 0) not in dtypes]
    if missing and not is_partial:
        return _give_up("dtypes", missing)
    return _in_three_lists(symbol, {entry: dtype.type for entry, dtype in dtypes.items()}, None)


def _stype(node: SymbolNode, given: Mapping[str, str]) -> str:
    return as_choice(given.get(node.name) or declared_stype(node.attrs), f"the storage type of {node.name!r}", STYPES)


def input_specs(
    symbol: Symbol, ctx: Context, shapes: Mapping[str, Any], dtypes: Mapping[str, Any], stypes: Mapping[str, str]
) -> dict[str, Spec]:
    """The spec of each input, from what is given and declared. Dtypes default to float32, storage to dense."""
    found, missing = _shapes(symbol, shapes)
    if missing:
        raise InvalidArgument(f"cannot infer the shapes of {_some(missing)} from the shapes {dict(shapes)}")
    nodes = symbol._nodes()
    types = infer_dtypes(nodes, {name: as_dtype(dtype) for name, dtype in dtypes.items()}, False, FLOAT32, found)
    specs = {}
    for node in nodes:
        if node.op is None:
            stype = _stype(node, stypes)
            try:
                specs[node.name] = spec_of(found[node, 0], types[node, 0], stype, ctx)
            except InvalidArgument as error:
                raise node.blamed(error) from None
    return specs


def _output_stypes(
    node: SymbolNode, shapes: Sequence[PartialShape], dtypes: Sequence[DType], stypes: Sequence[str]
) -> list[str]:
    """The storage types that one operator gives. Open sizes are made up, and an open rank is that of a matrix."""
    if isinstance(node.op, Source):
        return [getattr(node.op, "stype", DENSE)]
    if isinstance(node.op, ControlFlow):
        return [DENSE] * node.output_count
    is_exact = all(map(is_known, shapes))
    for size in dict.fromkeys([_STAND_IN, *[size for shape in shapes for size in shape or () if size]]):
        filled = [tuple(known or size for known in ((0, 0) if shape is None else shape)) for shape in shapes]
        try:
            specs = [spec_of(*fields, cpu()) for fields in zip(filled, dtypes, stypes, strict=True)]
            return [spec.stype for spec in output_specs(node.op, specs)]
        except MXNetError as error:
            if is_exact:
                raise node.blamed(error) from None
    if set(stypes) == {DENSE}:
        return [DENSE] * node.output_count  # the operators that make dense inputs sparse all take matrices
    raise node.blamed(InvalidArgument(f"the kernel of {node.op.name} depends on shapes; pass shapes={{...}}"))


def infer_storage_type(symbol: Symbol, given: Mapping[str, str], shapes: Mapping[str, Any]) -> Inferred:
    """See `Symbol.infer_storage_type`."""
    nodes, (found, _) = symbol._nodes(), _shapes(symbol, shapes)
    dtypes = infer_dtypes(nodes, {}, False, FLOAT32, found)
    stypes: dict[Output, str] = {}
    for node in nodes:
        if node.op is None:
            stypes[node, 0] = _stype(node, given)
        else:
            known: Any = [[facts.get(entry) for entry in node.inputs] for facts in (found, dtypes, stypes)]
            stypes.update(zip(node.outputs(), _output_stypes(node, *known), strict=False))
    return _in_three_lists(symbol, stypes, None)
