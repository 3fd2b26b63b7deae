"""`viz`: a symbol as a table or as a drawing."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor.core.arguments import as_dtype
from nbtensor.core.context import cpu
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.symbol import Symbol
from nbtensor.symbol.attributes import operator_attributes
from nbtensor.symbol.dtypes import infer_dtypes
from nbtensor.symbol.inference import by_name, input_specs
from nbtensor.symbol.nodes import Output, SymbolNode
from nbtensor.symbol.shapes import infer_shapes

__all__ = ["plot_network", "print_summary"]

_PARAMETER_ROLES = ("weight", "bias", "gamma", "beta", "parameters")
_SHOWN_ATTRIBUTES = ("act_type", "pool_type", "op_type", "kernel", "stride", "num_filter", "num_hidden", "scalar")
_COLOURS = {
    "null": "#b8e0d2",
    **dict.fromkeys(("FullyConnected", "Convolution", "Deconvolution", "Embedding", "RNN", "dot"), "#f7b2a3"),
    **dict.fromkeys(("Activation", "LeakyReLU"), "#fbefb0"),
    **dict.fromkeys(("BatchNorm", "LayerNorm", "InstanceNorm", "LRN"), "#d3c9ec"),
    "Pooling": "#a9cbe8",
}
# Every line of a table is as wide as the widest, so a layer of many inputs must not list them all.
_MAX_INPUTS_SHOWN = 8
# Graphviz cannot read a quoted string of more than 16 KiB.
_MAX_LABEL_LENGTH = 500
# Control characters, and others that UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def _printable(text: str) -> str:
    """`text` with Python's escapes for what cannot be shown."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _for_graphviz(text: str) -> str:
    """`text` such that Graphviz shows it as it is, once its backslashes have been escaped."""
    shown = _printable(text[:_MAX_LABEL_LENGTH]) + "..." * (len(text) > _MAX_LABEL_LENGTH)
    return shown.replace("&", "&amp;")


def _parameters(symbol: Symbol, data: Mapping[str, Any]) -> set[SymbolNode]:
    """The arguments that hold weights, going by their names and by the operators' names for them."""
    if not isinstance(symbol, Symbol):
        raise WrongType(f"expected a Symbol, not {type(symbol).__name__}")
    found = {node for node in symbol._nodes() if node.name.endswith(_PARAMETER_ROLES)}
    for node in symbol._nodes():
        found.update(entry[0] for at, entry in enumerate(node.inputs) if node.input_name(at) in _PARAMETER_ROLES)
    return {node for node in symbol._variables()[0] if node in found and node.name not in data}


def _shapes(symbol: Symbol, shape: Mapping[str, Any] | None) -> dict[Output, Any]:
    if shape is None:
        return {}
    specs = input_specs(symbol, cpu(), by_name(symbol, (), shape), {}, {})
    return infer_shapes(symbol._nodes(), {name: spec.shape for name, spec in specs.items()})


def _per_sample(shape: Sequence[int] | None) -> str:
    return "x".join(map(str, (shape or ())[1:]))


def print_summary(
    symbol: Symbol,
    shape: Mapping[str, Any] | None = None,
    line_length: int = 120,
    positions: Sequence[float] = (0.44, 0.64, 0.74, 1.0),
) -> None:
    """Print each layer with its inputs and, given the `shape` of the data, its output shape and parameter count.

    `positions` are the ends of the four columns, in characters or as fractions of `line_length`.
    A column grows if its text needs more room.
    """
    from tabulate import simple_separated_format, tabulate

    if len(positions) != 4:
        raise InvalidArgument(f"positions must have the ends of 4 columns, not {positions}")
    parameters, shapes = _parameters(symbol, shape or {}), _shapes(symbol, shape)
    hidden = parameters | set(symbol._variables()[1])
    ends = [0, *[int(end * line_length if positions[-1] <= 1 else end) for end in positions]]
    titles = "Layer (type)", "Output Shape", "Param #", "Previous Layer"
    # tabulate takes no least widths, so the padded titles are a row that sets them.
    rows = [
        [title.ljust(end - start - 1) for title, (start, end) in zip(titles, itertools.pairwise(ends), strict=True)]
    ]
    total = 0
    for node in symbol._nodes():
        if node not in hidden:
            own = {source for source, _ in node.inputs} & parameters
            parameters -= own  # a shared weight counts once
            count = sum(math.prod(shapes[source, 0]) for source in own) if shapes else 0
            total += count
            sources = [_printable(source.name) for source, _ in node.inputs if source not in hidden]
            more = len(sources) - _MAX_INPUTS_SHOWN
            previous = ", ".join(sources[:_MAX_INPUTS_SHOWN]) + (f" and {more} more" if more > 0 else "")
            title = f"{_printable(node.name)}({node.op.name if node.op else 'null'})"
            rows.append([title, _per_sample(shapes.get((node, 0))), str(count) if shapes else "", previous])
    table = tabulate(rows, tablefmt=simple_separated_format(" "), disable_numparse=True, preserve_whitespace=True)
    header, _, body = table.partition("\n")
    print("_" * line_length, header, "=" * line_length, body, "=" * line_length, sep="\n")
    print(f"Total params: {total if shapes else 'unknown without shapes'}")
    print("_" * line_length)


def _caption(node: SymbolNode) -> str:
    if node.op is None:
        return _for_graphviz(node.name)
    attributes = operator_attributes(node.op)
    details = [f"{key}={attributes[key]}" for key in _SHOWN_ATTRIBUTES if attributes.get(key, "()") != "()"]
    return "\n".join(map(_for_graphviz, [node.name, node.op.name, *details]))


def plot_network(
    symbol: Symbol,
    title: str = "plot",
    save_format: str = "pdf",
    shape: Mapping[str, Any] | None = None,
    dtype: Mapping[str, Any] | None = None,
    node_attrs: Mapping[str, str] | None = None,
    hide_weights: bool = True,
) -> Any:
    """A `graphviz.Digraph` of the symbol. Given the `shape` or `dtype` of the data, its edges show theirs.

    `node_attrs` are Graphviz attributes for every node. It needs the `graphviz` package.
    """
    try:
        import graphviz
    except ImportError:
        raise MXNetError("plot_network needs the graphviz package: pip install 'nbtensor[viz]'") from None
    hidden = _parameters(symbol, shape or {}) | set(symbol._variables()[1])
    nodes, shapes, dtypes = symbol._nodes(), _shapes(symbol, shape), {}
    if dtype is not None:
        given = {name: as_dtype(x) for name, x in by_name(symbol, (), dtype).items()}
        dtypes = infer_dtypes(nodes, given, True, shapes=shapes or None)
    name = graphviz.escape(_for_graphviz(title)) if title else None
    filename = f"{_UNPRINTABLE.sub('_', title)}.gv" if title else None
    drawing = graphviz.Digraph(name, filename=filename, format=save_format)
    # Numbers identify the nodes, since names may repeat or hold Graphviz's own syntax.
    number = {node: str(at) for at, node in enumerate(nodes) if not (hide_weights and node in hidden)}
    for node in number:
        colour = _COLOURS.get(node.op.name if node.op else "null", "#e4e4e4")
        style = {"shape": "box" if node.op else "oval", "style": "filled", "fillcolor": colour}
        drawing.node(number[node], graphviz.escape(_caption(node)), **style | dict(node_attrs or {}))
        for entry in node.inputs:
            if entry[0] in number:
                label = f"{_per_sample(shapes.get(entry))} {dtypes.get(entry, '')}".strip()
                drawing.edge(number[entry[0]], number[node], label=label or None)
    return drawing
