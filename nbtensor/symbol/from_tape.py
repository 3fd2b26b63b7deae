"""The symbol of a recorded computation."""

import itertools

from nbtensor.core.array import Array
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.graph import Entry, ancestors
from nbtensor.core.op import OPERATORS
from nbtensor.symbol.nodes import Output, SymbolNode
from nbtensor.symbol.symbol import Symbol


def get_symbol(x: Array) -> Symbol:
    """The operators that computed `x` while recording, as a symbol.

    Arrays with gradients become the variables `var0`, `var1`..., and other arrays `null0`, `null1`...
    """
    if not isinstance(x, Array):
        raise WrongType(f"get_symbol needs an NDArray, not {type(x).__name__}")
    if x._entry is None or x._entry[0].cut_at:
        raise InvalidArgument("get_symbol needs an array that was recorded, and whose graph backward has not freed")
    numbers = {stem: itertools.count() for stem in ("var", "null", "node_")}
    known: dict[Entry | int, Output] = {}

    def variable(key: Entry | int, stem: str) -> Output:
        if key not in known:
            known[key] = SymbolNode(None, (), f"{stem}{next(numbers[stem])}", {}), 0
        return known[key]

    for node in ancestors([x._entry]):
        if node.op is not None:
            if getattr(node.op, "name", None) not in OPERATORS:
                raise InvalidArgument("a hybridized block or an autograd.Function on the tape has no symbol")
            pairs = zip(node.inputs, node.values, strict=True)
            inputs = [variable(entry, "var") if entry else variable(id(array), "null") for entry, array in pairs]
            made = SymbolNode(node.op, inputs, f"node_{next(numbers['node_'])}", {})
            known |= {(node, index): output for index, output in enumerate(made.outputs())}
    return Symbol([variable(x._entry, "var")])
