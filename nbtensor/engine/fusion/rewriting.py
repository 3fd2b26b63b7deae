"""The passes that replace chains of a Program's nodes with fused ones."""

from collections.abc import Callable, Collection, Sequence

from nbtensor.core.graph import Entry, Node
from nbtensor.engine.fusion import chains, convolutions, folding, products, rankings
from nbtensor.engine.fusion.channels_last import conversion, separable
from nbtensor.engine.fusion.graph import Graph

# Each rewrites a whole graph, before the rules that look at one node.
PASSES: tuple[Callable[[Graph], None], ...] = (conversion.keep_channels_last,)
FUSIONS = (*separable.FUSIONS, *folding.FUSIONS, *convolutions.FUSIONS, *products.FUSIONS, *rankings.FUSIONS)


def fuse(nodes: Sequence[Node], needed: Collection[Entry], parameters: Collection[Node], jit: bool = False) -> Graph:
    """The graph of `nodes` after every pass and rule. With `jit`, short chains are left to generated kernels."""
    fusions = FUSIONS if jit else (*FUSIONS, *chains.FUSIONS)
    graph = Graph(nodes, needed, parameters)
    for rewrite in PASSES:
        rewrite(graph)
    for node in graph.walk():
        run = graph.runs[node]
        for fusion in fusions:
            if (call := fusion(run, graph)) and graph.replace(node, *call):
                break
    return graph
