"""One graph for any size, from graphs for several. They may differ only in numbers that a formula explains."""

from collections.abc import Sequence

import numpy as np

from nbtensor.core.arguments import INT64
from nbtensor.onnx.graph import CONSTANT, Constant, Graph, Node, Port, Value
from nbtensor.onnx.size_formulas import Axis, Formula, Series, evaluated, formula_for
from nbtensor.onnx.tracing import SizeMatters
from nbtensor_ops.backend import HostArray

_MOST_FOLLOWING = 16


class NoFormula(SizeMatters):
    """A number differs between the twins in a way that they do not explain. More of them may."""


def _are_equal(a: HostArray, b: HostArray) -> bool:
    return a is b or (a.shape == b.shape and a.tobytes() == b.tobytes()) or np.array_equal(a, b)


def _ports(twins: Sequence[Sequence[Port]], names: dict[Series, str], may_name: bool) -> list[Port]:
    """Sizes that change together get one name, which is that of the first input axis among them."""
    ports = []
    for port, *others in zip(*twins, strict=True):
        shape = list(port.shape)
        for axis, sizes in enumerate(zip(port.shape, *[other.shape for other in others], strict=True)):
            if len(set(sizes)) > 1:
                shape[axis] = names.setdefault(sizes, f"{port.name}_axis{axis}") if may_name else names.get(sizes)
        ports.append(port._replace(shape=tuple(shape)))
    return ports


class _Merger:
    def __init__(self, twins: Sequence[Graph]) -> None:
        self._twins, self._first, self.graph = twins, twins[0], Graph({}, "/size")
        self._made_at = {name: at for at, node in enumerate(self._first.nodes) for name in node.outputs}
        self._sizes: dict[Series, Axis] = {}
        for name in sorted(self._first.shapes, key=self._time):
            for axis, sizes in enumerate(zip(*[twin.shapes[name] for twin in twins], strict=True)):
                if len(set(sizes)) > 1:
                    self._sizes.setdefault(sizes, (name, axis))
        self._reshapes = {node.inputs[1] for node in self._first.nodes if node.kind == "Reshape"}
        self._needed = {port.name for port in self._first.outputs}

    def _time(self, name: str) -> int:
        return self._made_at.get(name, -1)

    def _elements(self, name: str, constant: Constant) -> list[Formula | float] | None:
        """For a constant that follows the sizes, each element's formula or fixed number."""
        arrays = [twin.constants[name].array for twin in self._twins]
        if all(_are_equal(constant.array, array) for array in arrays):
            return None
        if constant.array.size > _MOST_FOLLOWING or len({array.shape for array in arrays}) > 1:
            raise SizeMatters("forward makes another array from NumPy or Python data; use the likes of nd.arange")
        series = list(zip(*[array.reshape(-1).tolist() for array in arrays], strict=True))
        is_fixed = [len(set(numbers)) == 1 for numbers in series]
        if name in self._reshapes and is_fixed.count(False) == 1 and constant.array.min() > 0:
            return [numbers[0] if fixed else -1 for numbers, fixed in zip(series, is_fixed, strict=True)]
        earlier = {sizes: axis for sizes, axis in self._sizes.items() if self._time(axis[0]) < self._time(name)}
        precision = 1e-6 if constant.array.dtype.itemsize < 8 else 1e-10
        elements: list[Formula | float] = []
        for numbers, fixed in zip(series, is_fixed, strict=True):
            if fixed:
                elements.append(numbers[0])
            elif formula := formula_for(numbers, earlier, precision):
                elements.append(formula)
                self._needed.update(tensor for tensor, _ in formula.axes)
            else:
                raise NoFormula(f"{constant.user} gets a number that follows the size by no simple formula")
        return elements

    def _add_constant(self, name: str, constant: Constant, elements: list[Formula | float] | None) -> None:
        graph = self.graph
        if not any(isinstance(element, Formula) for element in elements or ()):
            graph.constants[name] = constant._replace(array=np.array(elements)) if elements else constant
            return
        parts = [
            evaluated(element, lambda tensor: Value(graph, tensor, INT64)).astype(constant.dtype)
            if isinstance(element, Formula)
            else graph.constant([element], constant.dtype)
            for element in elements or ()
        ]
        whole = graph.concat(parts) if len(parts) > 1 else parts[0]
        whole = whole if constant.array.ndim == 1 else whole.reshape(constant.array.shape)
        graph.nodes.append(Node("Identity", (whole.name,), (name,), {}))

    def add_nodes(self) -> None:
        """Those that the outputs need."""
        kept = []
        for node in reversed(self._first.nodes):
            if not self._needed.isdisjoint(node.outputs):
                self._needed.update(node.inputs)
                constant = self._first.constants.get(node.outputs[0])
                kept.append((node, constant, constant and self._elements(node.outputs[0], constant)))
        for node, constant, elements in reversed(kept):
            if constant:
                self._add_constant(node.outputs[0], constant, elements)
            else:
                self.graph.nodes.append(node)
        self.graph.nodes = [node for node in self.graph.nodes if node.kind != CONSTANT]


def merged(twins: Sequence[Graph]) -> Graph:
    """A graph that at the sizes of each twin is that twin. Its constants are not among its nodes."""
    first = twins[0]
    for twin in twins[1:]:
        if twin.nodes != first.nodes:
            kind = next((a.kind for a, b in zip(first.nodes, twin.nodes, strict=False) if a != b), "the last operator")
            raise SizeMatters(f"ONNX needs other operators or settings, from {kind} on")
    merger, names = _Merger(twins), dict[Series, str]()
    merger.add_nodes()
    merger.graph.inputs = _ports([twin.inputs for twin in twins], names, True)
    merger.graph.outputs = _ports([twin.outputs for twin in twins], names, False)
    return merger.graph
