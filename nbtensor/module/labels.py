"""Which outputs of a symbol cannot be computed without its labels."""

from collections.abc import Collection

from nbtensor.symbol import Symbol
from nbtensor.symbol.nodes import SymbolNode

# For each operator whose result depends on the values of only its first inputs, how many those are. A custom
# operator is taken for an output layer, whose label serves the gradient alone.
_INPUTS_READ = {
    **dict.fromkeys(["LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"], 1),
    **dict.fromkeys(["SoftmaxOutput", "SVMOutput", "Custom", "broadcast_like", "reshape_like", "slice_like"], 1),
    **dict.fromkeys(["ones_like", "zeros_like", "shape_array", "size_array"], 0),
}


def labels_read(symbol: Symbol, labels: Collection[str]) -> list[set[str]]:
    """For each output, those `labels` from whose values it is computed."""
    read: dict[SymbolNode, set[str]] = {}
    for node in symbol._nodes():
        if node.op is None:
            read[node] = {node.name} if node.name in labels else set()
        else:
            read[node] = {name for source, _ in node.inputs[: _INPUTS_READ.get(node.op.name)] for name in read[source]}
    return [read[node] for node, _ in symbol._heads]
