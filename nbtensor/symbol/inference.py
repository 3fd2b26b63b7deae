"""The shapes, dtypes and storage types of a symbol's inputs and outputs, as users ask for them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbtensor.core.arguments import FLOAT32, as_choice, as_dtype
from nbtensor.core.context import Context, cpu
from nbtensor.core.errors import InvalidArgument, user_frame
from nbtensor.core.spec import STYPES, Spec, spec_of
from nbtensor.symbol.attributes import declared_stype, partial_shape
from nbtensor.symbol.dtypes import infer_dtypes
from nbtensor.symbol.evaluation import trace_symbol
from nbtensor.symbol.nodes import Output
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


def input_specs(
    symbol: Symbol, ctx: Context, shapes: Mapping[str, Any], dtypes: Mapping[str, Any], stypes: Mapping[str, str]
) -> dict[str, Spec]:
    """The spec of each input, from what is given and declared. Dtypes default to float32, storage to dense."""
    found, missing = _shapes(symbol, shapes)
    if missing:
        raise InvalidArgument(f"cannot infer the shapes of {_some(missing)} from the shapes {dict(shapes)}")
    nodes = symbol._nodes()
    types = infer_dtypes(nodes, {name: as_dtype(dtype) for name, dtype in dtypes.items()}, False, FLOAT32)
    specs = {}
    for node in nodes:
        if node.op is None:
            stype = as_choice(stypes.get(node.name) or declared_stype(node.attrs), "a storage type", STYPES)
            try:
                specs[node.name] = spec_of(found[node, 0], types[node, 0], stype, ctx)
            except InvalidArgument as error:
                raise node.blamed(error) from None
    return specs


def _stand_in_specs(symbol: Symbol, shapes: Mapping[str, Any], stypes: Mapping[str, str]) -> dict[str, Spec]:
    """`input_specs`, with made-up sizes where nothing determines them, and matrices where even the rank is open."""
    nodes, known = symbol._nodes(), dict(shapes)
    while True:
        found, missing = _shapes(symbol, known)
        if not missing:
            return input_specs(symbol, cpu(), known, {}, stypes)
        node = next(node for node in nodes if node.op is None and not is_known(found[node, 0]))
        # One size at a time, since each may settle others.
        sizes = list(found[node, 0] or (0, 0))
        sizes[sizes.index(0)] = _STAND_IN
        known[node.name] = sizes


def infer_storage_type(symbol: Symbol, given: Mapping[str, str], shapes: Mapping[str, Any]) -> Inferred:
    """See `Symbol.infer_storage_type`."""
    for name, stype in given.items():
        as_choice(stype, f"the storage type of {name!r}", STYPES)
    _, missing = _shapes(symbol, shapes)
    try:
        specs = _stand_in_specs(symbol, shapes, given)
        _, outputs = trace_symbol(symbol, specs, cpu(), False)
    except InvalidArgument as error:
        if not missing:
            raise
        problem = f"kernels depend on shapes, and made-up ones do not fit {_some(missing)}; pass shapes={{...}}"
        raise InvalidArgument(f"cannot infer the storage types: {problem}") from error
    arguments, states = ([specs[node.name].stype for node in nodes] for nodes in symbol._variables())
    return arguments, [out.stype for out in outputs], states
