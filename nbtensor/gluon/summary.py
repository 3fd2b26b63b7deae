"""The table that `Block.summary` prints."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from nbtensor.core.array import Array
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.nesting import values_in
from nbtensor.gluon.parameter import Parameter


def _shapes(nest: Any) -> str:
    return ", ".join(str(value.shape) for value in values_in(nest) if isinstance(value, Array))


def _count(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(parameter.shape or (0,)) for parameter in parameters)


def _table(rows: list[tuple[str, str, int]], totals: list[str]) -> str:
    from tabulate import tabulate

    titles = "Layer (type)", "Output Shape", "Param #"
    header, *body = tabulate(rows, titles, "plain", stralign="right", disable_numparse=True).splitlines()
    width = max(map(len, [header, *totals]))
    return "\n".join(["-" * width, header, "=" * width, *body, "=" * width, *totals, "-" * width])


def summarize(block: Block, inputs: tuple[Any, ...]) -> str:
    """Call `block`, and describe each call of a layer in the order in which they finish."""
    from nbtensor.gluon.nn import HybridSequential, Sequential

    calls: list[tuple[Block, str]] = []
    with contextlib.ExitStack() as hooks:
        for layer in {layer for _, layer in block._walk() if type(layer) not in (Sequential, HybridSequential)}:
            hooks.enter_context(layer.register_forward_hook(lambda done, _, out: calls.append((done, _shapes(out)))))
        block(*inputs)
    used = [parameter for layer, _ in calls for parameter in layer.params.values()]
    total, unique = _count(used), _count(set(used))
    trainable = _count(parameter for parameter in used if parameter.grad_req != "null")
    rows = [
        (f"{type(layer).__name__}-{number}", shapes, _count(layer.params.values()))
        for number, (layer, shapes) in enumerate(calls, 1)
    ]
    totals = [f"Total params: {total}", f"Trainable params: {trainable}", f"Non-trainable params: {total - trainable}"]
    totals += [f"Shared params: {total - unique}", f"Unique parameters in model: {unique}"]
    return _table([("Input", _shapes(inputs), 0), *rows], totals)
