"""The table that `Block.summary` prints."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nbtensor.core.array import Array
from nbtensor.gluon.nesting import values_in
from nbtensor.gluon.parameter import Parameter

# Every line of the table is as wide as the widest.
_MAX_SHAPES_SHOWN = 8


class LayerCall(NamedTuple):
    """What the table says of one call of a layer."""

    kind: str
    output_shapes: str
    parameters: list[Parameter]


def shapes_in(nest: object) -> str:
    """The shapes of the arrays in nested arguments or results."""
    shapes = [str(value.shape) for value in values_in(nest) if isinstance(value, Array)]
    more = len(shapes) - _MAX_SHAPES_SHOWN
    return ", ".join(shapes[:_MAX_SHAPES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _count(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(parameter.shape or (0,)) for parameter in parameters)


def _table(rows: list[tuple[str, str, int]], totals: list[str]) -> str:
    from tabulate import tabulate

    titles = "Layer (type)", "Output Shape", "Param #"
    header, *body = tabulate(rows, titles, "plain", stralign="right", disable_numparse=True).splitlines()
    width = max(map(len, [header, *totals]))
    return "\n".join(["-" * width, header, "=" * width, *body, "=" * width, *totals, "-" * width])


def summary_table(input_shapes: str, calls: Sequence[LayerCall]) -> str:
    """A row for each call, in the order in which they finished, and the numbers of parameters."""
    used = [parameter for call in calls for parameter in call.parameters]
    total, unique = _count(used), _count(set(used))
    trainable = _count(parameter for parameter in used if parameter.grad_req != "null")
    rows = [(f"{call.kind}-{at}", call.output_shapes, _count(call.parameters)) for at, call in enumerate(calls, 1)]
    totals = [f"Total params: {total}", f"Trainable params: {trainable}", f"Non-trainable params: {total - trainable}"]
    totals += [f"Shared params: {total - unique}", f"Unique parameters in model: {unique}"]
    return _table([("Input", input_shapes, 0), *rows], totals)
