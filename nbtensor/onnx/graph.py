"""An ONNX graph under construction, in which every size is a plain number."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.arguments import FLOAT32, FLOAT64, INT64, DType, Shape
from nbtensor_ops.backend import HostArray
from nbtensor_ops.dtypes import is_bfloat16

BOOL = np.dtype(bool)
CONSTANT = "Constant"

_GIVE_BOOL = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_GIVE_INT64 = {"ArgMax", "ArgMin", "NonZero", "Shape", "Size"}
# ONNX Runtime has no float64 kernel for these.
_IN_FLOAT32 = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Erf", "Sinh", "Tan"),
    *("AveragePool", "Conv", "ConvTranspose", "GridSample", "GRU", "LSTM", "RNN"),
}
# Nor has it one for uint64 here. The first work on the same bits as int64, and the others on int64 in the same order.
_IN_INT64 = {"CumSum", "Neg", "Pad", "ReduceProd", "ReduceSum", "Where"}
_ORDERINGS = {"ArgMax", "ArgMin", "TopK"}


class Node(NamedTuple):
    """An ONNX operator. ONNX Runtime shows the `note` in its errors."""

    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    note: str = ""


class Constant(NamedTuple):
    """Numbers that the file stores as `dtype`, on behalf of the operator `user`."""

    array: HostArray
    dtype: DType
    user: str


class Port(NamedTuple):
    """An input or an output. A size that follows the values is None, and in the file a free one has a name."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...]


def _operator(kind: str, is_reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda x, other: x.graph.op(kind, *((other, x) if is_reflected else (x, other)))


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor in a graph. A table may have `rows_at`, a cheaper way to some of its rows than computing them all."""

    graph: Graph
    name: str
    dtype: DType
    rows_at: Callable[[Value], Value] | None = None
    is_stored: bool = False  # whether it is an array of the block, or a function of each element of one

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("Add", "Sub", "Mul", "Div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(kind, True) for kind in ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __and__, __or__, __matmul__, equals = map(_operator, ("And", "Or", "MatMul", "Equal"))

    def __neg__(self) -> Value:
        return self.op("Neg")

    def __abs__(self) -> Value:
        return self.op("Abs")

    def __invert__(self) -> Value:
        return self.op("Not")

    @property
    def is_float(self) -> bool:
        """Whether the elements are floating-point numbers."""
        return self.dtype.kind == "f" or is_bfloat16(self.dtype)

    def op(self, kind: str, *others: Any, **attributes: Any) -> Value:
        """`Graph.op` with this first input."""
        return self.graph.op(kind, self, *others, **attributes)

    def astype(self, dtype: DType) -> Value:
        """The elements in `dtype`."""
        return self if dtype == self.dtype else self.graph.node("Cast", [self], [dtype], {"to": dtype})[0]

    def widened(self) -> Value:
        """The elements in a dtype that runtimes can compute with."""
        if self.dtype.itemsize == 8:
            return self
        return self.astype(FLOAT32 if self.is_float else INT64)

    def where(self, chosen: Any, other: Any) -> Value:
        """`chosen` where this is true, and elsewhere `other`."""
        return self.graph.op("Where", self, chosen, other)

    def reshape(self, shape: Sequence[int] | Value) -> Value:
        """The elements in another shape, in which 0 is a size like any other."""
        return self.op("Reshape", shape, allowzero=1)

    def flat(self) -> Value:
        """The elements as a vector."""
        return self.op("Reshape", [-1])

    def with_axis(self, *axes: int) -> Value:
        """The elements with further axes of size 1."""
        return self.op("Unsqueeze", axes) if axes else self

    def transpose(self, *order: int) -> Value:
        """The axes in another order."""
        return self.op("Transpose", perm=order)

    def take(self, positions: Value | Sequence[int], axis: int = 0) -> Value:
        """The slices at checked positions."""
        if self.rows_at and axis == 0 and isinstance(positions, Value):
            return self.rows_at(positions)
        return self.op("Gather", positions, axis=axis)

    def part(self, start: int, stop: int = 2**62, axis: int = 0) -> Value:
        """A slice, as in Python."""
        return self.op("Slice", [start], [stop], [axis])

    def reduce(self, kind: str, axes: Sequence[int], keepdims: bool = False) -> Value:
        """The `Sum`, `Max` or the like over some axes."""
        return self.op(f"Reduce{kind}", axes, keepdims=int(keepdims)) if axes else self

    def length(self) -> Value:
        """The size of the first axis when the file runs, as a vector of one number."""
        return self.op("Shape", end=1)

    def clip(self, low: Any, high: Any) -> Value:
        """The elements, held within bounds."""
        if self.is_float:
            return self.op("Clip", low, high)
        raised = (self < low).where(low, self)  # ONNX Runtime's Clip, Max and Min misjudge some large int64
        return (raised > high).where(high, raised)

    def checked(self, is_valid: Value, fault: str) -> Value:
        """These numbers, unless `is_valid` is false anywhere. ONNX cannot raise, but a lookup out of range does."""
        zero, is_wrong = self.graph.constant([0], self.dtype), (~is_valid).astype(INT64)
        return self + self.graph.node("Gather", [zero, is_wrong], [self.dtype], {}, fault)[0]


class Graph:
    """Nodes in order. Graphs that were built by the same steps have the same names.

    `shapes` has those of some values, from which a file can read its free sizes. `shared` is for the arrays that
    graphs of one export have in common.
    """

    def __init__(self, shared: dict[Hashable, Any], prefix: str = "") -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, Constant] = {}
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.shapes: dict[str, Shape] = {}
        self.user = ""  # the operator that is being written
        self._stored: dict[int, Value] = {}
        self._shared, self._prefix = shared, prefix

    def once(self, owner: object, make: Callable[[], Any]) -> Any:
        """What `make` derives from `owner`."""
        if id(owner) not in self._shared:
            self._shared[id(owner)] = make(), owner  # held, so that nothing else gets its id
        return self._shared[id(owner)][0]

    def input(self, name: str, dtype: DType, shape: Sequence[int | None]) -> Value:
        """A new input."""
        self.inputs.append(Port(name, dtype, tuple(shape)))
        return Value(self, name, dtype)

    def output(self, name: str, x: Value, shape: Shape) -> None:
        """Make `x` the next output."""
        self.nodes.append(Node("Identity", (x.name,), (name,), {}))
        self.outputs.append(Port(name, x.dtype, shape))

    def constant(self, numbers: Any, dtype: DType | None = None, label: str = "") -> Value:
        """A stored tensor. An array is not copied, and is stored once however often it is given."""
        if isinstance(numbers, np.ndarray) and id(numbers) in self._stored:
            return self._stored[id(numbers)]
        array, name = np.asarray(numbers), f"{label or self._prefix}/{len(self.nodes)}"
        self.constants[name] = constant = Constant(array, array.dtype if dtype is None else dtype, self.user)
        self.nodes.append(Node(CONSTANT, (), (name,), {"dtype": constant.dtype}))
        self._stored[id(array)] = Value(self, name, constant.dtype)
        return self._stored[id(array)]

    def node(
        self, kind: str, inputs: Sequence[Value], dtypes: list[DType], attributes: dict[str, Any], note: str = ""
    ) -> list[Value]:
        """Add a node, with an output for each of `dtypes`."""
        if kind in _IN_FLOAT32 and dtypes[0] == FLOAT64:
            inputs = [x.astype(FLOAT32) if x.is_float else x for x in inputs]
            return [out.astype(FLOAT64) for out in self.node(kind, inputs, [FLOAT32] * len(dtypes), attributes)]
        if kind in _IN_INT64 | _ORDERINGS and any(x.dtype == np.uint64 for x in inputs):
            shift = 2**63 * (kind in _ORDERINGS)
            inputs = [(x + shift).astype(INT64) if x.dtype == np.uint64 else x for x in inputs]
            outputs = self.node(kind, inputs, [INT64] * len(dtypes), attributes)
            return [out.astype(dtype) for out, dtype in zip(outputs, dtypes, strict=True)]
        names = tuple([f"{self._prefix}/{len(self.nodes)}.{index}" for index in range(len(dtypes))])
        self.nodes.append(Node(kind, tuple([x.name for x in inputs]), names, attributes, note))
        return [Value(self, name, dtype) for name, dtype in zip(names, dtypes, strict=True)]

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """The output of an operator. A number gets the dtype of the other inputs, and a sequence becomes int64."""
        dtype = next(x.dtype for x in inputs[kind == "Where" :] if isinstance(x, Value))
        values = [
            x if isinstance(x, Value) else self.constant(x, INT64 if isinstance(x, Sequence) else dtype) for x in inputs
        ]
        dtype = BOOL if kind in _GIVE_BOOL else INT64 if kind in _GIVE_INT64 else dtype
        return self.node(kind, values, [dtype], attributes)[0]

    def full(self, shape: Sequence[int] | Value, number: Any, dtype: DType) -> Value:
        """A tensor of equal numbers."""
        return self.constant(number, FLOAT32 if is_bfloat16(dtype) else dtype).op("Expand", shape).astype(dtype)

    def arange(self, count: int | Value) -> Value:
        """The int64 numbers from 0 up to `count`."""
        return self.op("Range", 0, count.reshape([]) if isinstance(count, Value) else self.constant(count, INT64), 1)

    def concat(self, parts: Sequence[Value], axis: int = 0) -> Value:
        """Tensors joined along an axis."""
        return self.op("Concat", *parts, axis=axis)
