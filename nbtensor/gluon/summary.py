"""The table that `Block.summary` prints."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nbtensor.core.array import Array
from nbtensor.gluon.nesting import values_in
from nbtensor.gluon.parameter import Parameter

_WIDTH = 80


class LayerCall(NamedTuple):
    """What the table says of one call of a layer."""

    kind: str
    output_shapes: str
    parameters: list[Parameter]


def shapes_in(nest: object) -> str:
    """The shapes of the arrays in nested arguments or results."""
    return ", ".join(str(value.shape) for value in values_in(nest) if isinstance(value, Array))


def _count(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(parameter.shape or (0,)) for parameter in parameters)


def _row(layer: str, shapes: str, count: object) -> str:
    return f"{layer:>20}  {shapes:>42} {count:>15}"


def summary_table(input_shapes: str, calls: Sequence[LayerCall]) -> str:
    """A row for each call, in the order in which they finished, and the numbers of parameters."""
    used = [parameter for call in calls for parameter in call.parameters]
    total, unique = _count(used), _count(set(used))
    trainable = _count(parameter for parameter in used if parameter.grad_req != "null")
    rows = [
        _row(f"{call.kind}-{number}", call.output_shapes, _count(call.parameters))
        for number, call in enumerate(calls, 1)
    ]
    lines = ["-" * _WIDTH, _row("Layer (type)", "Output Shape", "Param #"), "=" * _WIDTH]
    lines += [_row("Input", input_shapes, 0), *rows, "=" * _WIDTH]
    lines += [f"Total params: {total}", f"Trainable params: {trainable}", f"Non-trainable params: {total - trainable}"]
    lines += [f"Shared params: {total - unique}", f"Unique parameters in model: {unique}", "-" * _WIDTH]
    return "\n".join(lines)
