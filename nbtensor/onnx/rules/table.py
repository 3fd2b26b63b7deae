"""The table of rules. It goes by name, so that it needs none of the operators that load on first use.

A rule takes a `Call` and the inputs, and returns an output or a list of them, which is then cast to the right dtype.
It may use any size as a plain number in a tensor. But if it branches on a size, or puts one in an attribute, that size
cannot be free in the file.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.op import Function
from nbtensor.core.spec import Spec
from nbtensor.onnx.graph import Graph


class Call(NamedTuple):
    """An operator in a trace, with the specs of its inputs and outputs."""

    graph: Graph
    op: Any
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of the inputs."""
        return [spec.shape for spec in self.inputs]

    @property
    def shape(self) -> Shape:
        """The shape of the first output."""
        return self.outputs[0].shape

    @property
    def dtype(self) -> DType:
        """The dtype of the first output."""
        return self.outputs[0].dtype


@dataclasses.dataclass
class Rule:
    """`sparse` is asked first about CSR matrices. If it returns None, `dense` gets them with their zeros."""

    dense: Callable[..., Any]
    widens: bool
    is_pointwise: bool
    sparse: Callable[..., Any] | None = None


RULES: dict[str, Rule] = {}


def rule(*names: str, widens: bool = True, is_pointwise: bool = False) -> Callable[[Function], Function]:
    """Enter a function as the rule of some operators. If it `widens`, its inputs are `Value.widened`."""

    def register(function: Function) -> Function:
        RULES.update({name: Rule(function, widens, is_pointwise) for name in names})
        return function

    return register


def sparse_rule(*names: str) -> Callable[[Function], Function]:
    """Enter a function as the way of some rules with CSR matrices, which it gets as `Entries` where they are such."""

    def register(function: Function) -> Function:
        for name in names:
            RULES[name].sparse = function
        return function

    return register
