"""How the generated kernels on sparse tables are told which rows a batch names, and what to make of them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbtensor_ops.codegen.bound import BoundSource
from nbtensor_ops.language import Formula
from nbtensor_ops.recording import Place


class Entries(NamedTuple):
    """Checked `positions` in a table. Each belongs to the row that `indptr` puts it in, or else has one of its own.

    If `has_padding`, a position of -1 stands for no entry.
    """

    positions: Place
    indptr: Place | None = None
    has_padding: bool = False


class Applied(NamedTuple):
    """An elementwise formula of `OWN`, of floats, of other formulas, and of whatever else its user allows."""

    formula: Formula
    operands: tuple[Any, ...]


# The number that a formula is about: an element of a table, or the value of an entry.
OWN = "own"


class Scales(NamedTuple):
    """A factor for each entry: a formula of its element of `values`."""

    values: Place
    formula: Any = OWN


def leaves_of(formula: Any) -> Iterator[Any]:
    """The innermost operands."""
    if type(formula) is Applied:
        for operand in formula.operands:
            yield from leaves_of(operand)
    else:
        yield formula


def written_out(source: BoundSource, formula: Any, own: str, other: Callable[[Any], str] = str) -> str:
    """The text of `formula`, given that of `OWN` and a function that gives it for any other kind of operand."""
    if type(formula) is Applied:
        operands = [written_out(source, operand, own, other) for operand in formula.operands]
        return f"{source.use(formula.formula)}({', '.join(operands)})"
    if type(formula) is float:
        return f"like({own}, {source.number('number', formula)})"
    return own if formula is OWN else other(formula)
