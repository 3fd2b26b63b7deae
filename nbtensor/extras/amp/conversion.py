"""Putting casts into a graph, so that its products and convolutions compute in float16."""

import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nbtensor import on_demand, symbol
from nbtensor.core.arguments import FLOAT16, FLOAT32, DType, DTypeLike, as_bool, as_dtype
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.op import BUILDERS
from nbtensor.extras.amp.lists import symbol_fp16 as lists
from nbtensor.gluon import HybridBlock, SymbolBlock
from nbtensor.model import load_checkpoint
from nbtensor.operators.nn.amp_cast import AmpCast
from nbtensor.symbol import Symbol
from nbtensor.symbol.attributes import dtype_number, operator_attributes, to_text
from nbtensor.symbol.dtypes import infer_dtypes
from nbtensor.symbol.nodes import Output, SymbolNode, post_order

# An operator, one of its attributes, and some values of that.
Condition = tuple[str, str, Sequence[str]]
Names = Sequence[str] | None
Arrays = Mapping[str, Tensor]


def _names(given: Names, what: str, known: Collection[str], default: Sequence[str] = ()) -> Sequence[str]:
    if isinstance(given, str):
        raise WrongType(f"{what} must be a list of names, not the string {given!r}")
    if unknown := [name for name in given or () if name not in known]:
        raise InvalidArgument(f"{what} has the unknown name {unknown[0]!r}")
    return default if given is None else given


class _Choices(NamedTuple):
    """The caller's lists. Operators stand as the functions that build them, since some have several names."""

    lowered: Collection[object]
    following: Collection[object]
    conditions: Sequence[Condition]
    excluded: Sequence[str]

    def computes_in_half(self, node: SymbolNode, has_half_inputs: bool) -> bool:
        """Whether an operator's node is to take float16."""
        builder = BUILDERS.get(node.op.name)
        if node.name in self.excluded or any(
            BUILDERS[name] is builder and operator_attributes(node.op).get(key) in [*map(to_text, values)]
            for name, key, values in self.conditions
        ):
            return False
        return builder in self.lowered or (has_half_inputs and builder in self.following)


def _choices(
    sym: Symbol, dtype: DTypeLike, target: Names, wide: Names, conditions: Sequence[Condition] | None, excluded: Names
) -> _Choices:
    if not isinstance(sym, Symbol):
        raise WrongType(f"expected a Symbol to convert, not a {type(sym).__name__}")
    if as_dtype(dtype) != FLOAT16:
        raise InvalidArgument(
            f"target_dtype must be float16, the only half type that operators compute in, not {dtype}"
        )
    on_demand.load_operators()
    conditions = lists.CONDITIONAL_FP32_FUNCS if conditions is None else conditions
    if not all(len(item) == 3 and isinstance(item[2], list | tuple) for item in conditions):
        raise InvalidArgument("each of conditional_fp32_ops must be an operator, an attribute and a list of its values")
    _names([item[0] for item in conditions], "conditional_fp32_ops", BUILDERS)
    lowered = {BUILDERS[name] for name in _names(target, "target_dtype_ops", BUILDERS, lists.FP16_FUNCS)}
    kept = {BUILDERS[name] for name in _names(wide, "fp32_ops", BUILDERS, lists.FP32_FUNCS)}
    if target is not None and wide is not None and lowered & kept:
        raise InvalidArgument("an operator cannot be in both target_dtype_ops and fp32_ops")
    listed = (*lists.FP16_FP32_FUNCS, *lists.WIDEST_TYPE_CASTS, *lists.FP32_FUNCS)
    excluded = _names(excluded, "excluded_sym_names", {node.name for node in post_order(sym._heads)})
    # A list that the caller gave wins over a default one.
    return _Choices(
        lowered if wide is None else lowered - kept, {*map(BUILDERS.get, listed)} - kept, conditions, excluded
    )


def _with_casts(sym: Symbol, choices: _Choices, given: Mapping[str, DType]) -> list[Output]:
    """The heads of a copy of the graph in which each operator gets its inputs in float16, or in their old dtype."""
    nodes = post_order(sym._heads)
    dtypes = infer_dtypes(nodes, given, False, FLOAT32)
    copies: dict[SymbolNode, SymbolNode] = {}
    halved: set[SymbolNode] = set()
    casts: dict[tuple[Output, DType], Output] = {}

    def dtype_now(entry: Output) -> DType:
        return FLOAT16 if entry[0] in halved and dtypes[entry].kind == "f" else dtypes[entry]

    def in_dtype(entry: Output, dtype: DType) -> Output:
        source, index = entry
        if dtype_now(entry) == dtype:
            return copies[source], index
        name = f"{source.output_names()[index]}_amp_cast_{dtype}"
        cast = SymbolNode(AmpCast(dtype=dtype), [(copies[source], index)], name, {})
        return casts.setdefault((entry, dtype), (cast, 0))

    for node in nodes:
        wanted = [dtypes[entry] for entry in node.inputs]
        spared = () if node.op is None else (*node.op.free_inputs, *node.op.writes)  # ids, and running statistics
        floats = [at for at, dtype in enumerate(wanted) if dtype.kind == "f" and at not in spared]
        if floats and choices.computes_in_half(node, all(node.inputs[at][0] in halved for at in floats)):
            wanted = [FLOAT16 if at in floats else dtype for at, dtype in enumerate(wanted)]
            halved.add(node)
        attrs = dict(node.attrs)
        if node.op is None and dtypes[node, 0] != FLOAT32:  # inference does not pass through a cast
            attrs["__dtype__"] = dtype_number(dtypes[node, 0])
        copies[node] = SymbolNode(node.op, [*map(in_dtype, node.inputs, wanted)], node.name, attrs)
    return [(copies[node], index) for node, index in sym._heads]


def _store_in_half(heads: Sequence[Output], parameters: Collection[str]) -> set[str]:
    """Declare as float16, in place of their casts, the `parameters` that are read in no other dtype. Returns those."""
    nodes = post_order(heads)
    casts = {node for node in nodes if isinstance(node.op, AmpCast) and node.op.dtype == FLOAT16}
    read_wide = [*heads, *[entry for node in nodes if node not in casts for entry in node.inputs]]
    names = {*parameters} - {source.name for source, _ in read_wide if source.op is None}
    needless = {cast for cast in casts if cast.inputs[0][0].op is None and cast.inputs[0][0].name in names}
    for node in nodes:
        node.inputs = [entry[0].inputs[0] if entry[0] in needless else entry for entry in node.inputs]
        if node.op is None and node.name in names:
            node.attrs["__dtype__"] = dtype_number(FLOAT16)
    return names


def convert_symbol(
    sym: Symbol,
    target_dtype: DTypeLike = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Sequence[Condition] | None = None,
    excluded_sym_names: Names = None,
    data_names: Names = None,
    cast_optional_params: bool = False,
) -> Symbol:
    """A copy of `sym` that casts the inputs of `target_dtype_ops` to float16, and those of `fp32_ops` back.

    Each list replaces its default in `lists.symbol_fp16`. The nodes in `excluded_sym_names` keep their dtype. With
    `cast_optional_params`, a variable that is read only as float16 becomes one, unless it is in `data_names`. Those
    are by default the variables that are an operator's first input.
    """
    choices = _choices(sym, target_dtype, target_dtype_ops, fp32_ops, conditional_fp32_ops, excluded_sym_names)
    first_inputs = [node.inputs[0][0].name for node in post_order(sym._heads) if node.inputs]
    data = _names(data_names, "data_names", sym.list_inputs(), first_inputs)
    heads = _with_casts(sym, choices, {})
    if as_bool(cast_optional_params, "cast_optional_params"):
        _store_in_half(heads, {*sym.list_inputs()} - {*data})
    return Symbol(heads)


def convert_model(
    sym: Symbol,
    arg_params: Arrays,
    aux_params: Arrays,
    target_dtype: DTypeLike = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Sequence[Condition] | None = None,
    excluded_sym_names: Names = None,
    cast_optional_params: bool = False,
) -> tuple[Symbol, dict[str, Tensor], dict[str, Tensor]]:
    """`convert_symbol`, with new dicts of parameters in the dtypes that the new symbol takes."""
    choices = _choices(sym, target_dtype, target_dtype_ops, fp32_ops, conditional_fp32_ops, excluded_sym_names)
    heads = _with_casts(sym, choices, {name: as_dtype(x.dtype) for name, x in {**arg_params, **aux_params}.items()})
    floats = {name for name in sym.list_arguments() if name in arg_params and arg_params[name]._spec.dtype.kind == "f"}
    halves = _store_in_half(heads, floats) if as_bool(cast_optional_params, "cast_optional_params") else set()
    arguments = {name: array.astype(FLOAT16) if name in halves else array for name, array in arg_params.items()}
    return Symbol(heads), arguments, dict(aux_params)


def convert_hybrid_block(
    block: HybridBlock,
    target_dtype: DTypeLike = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Sequence[Condition] | None = None,
    excluded_sym_names: Names = None,
    ctx: Context | None = None,
    cast_optional_params: bool = False,
) -> SymbolBlock:
    """`convert_model` of what `block.export` saves, as a new block on `ctx`, by default that of the latest call."""
    if not isinstance(block, HybridBlock):
        raise WrongType(f"expected a HybridBlock to convert, not a {type(block).__name__}")
    with tempfile.TemporaryDirectory() as folder:
        block.export(prefix := os.path.join(folder, "block"))
        graph, arguments, states = convert_model(
            *load_checkpoint(prefix, 0), target_dtype, target_dtype_ops, fp32_ops, conditional_fp32_ops,
            excluded_sym_names, cast_optional_params,
        )  # fmt: skip
    assert block._last_call.signature is not None
    specs = block._last_call.signature[1]
    converted = SymbolBlock(graph, [symbol.var("data" if len(specs) == 1 else f"data{at}") for at in range(len(specs))])
    converted.collect_params().load_dict(arguments | states, ctx or specs[0].ctx, cast_dtype=True, dtype_source="saved")
    return converted
