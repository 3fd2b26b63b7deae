"""The contexts that `group2ctx` gives to the nodes of a symbol. They all name one device."""

from collections.abc import Mapping

from nbtensor.core.context import Context
from nbtensor.symbol.nodes import SymbolNode
from nbtensor.symbol.symbol import Symbol


def placed_nodes(symbol: Symbol, group2ctx: Mapping[str, Context] | None) -> dict[SymbolNode, Context]:
    """The context of each node that has one: by its group, else that of an input, else that of a node that uses it."""
    if not group2ctx:
        return {}
    places: dict[SymbolNode, Context] = {}
    for node in symbol._nodes():
        inherited = next((places[source] for source, _ in node.inputs if source in places), None)
        if ctx := group2ctx.get(node.attrs.get("__ctx_group__", ""), inherited):
            places[node] = ctx
    for node in reversed(symbol._nodes()):
        for source, _ in node.inputs if node in places else ():
            places.setdefault(source, places[node])
    return places
