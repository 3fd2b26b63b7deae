"""Telling whether two traces compute the same, although symbols and arrays spell some operations differently."""

import hashlib
from collections.abc import Collection, Hashable, Sequence

from nbtensor.core.array import Tensor
from nbtensor.core.graph import Entry, Node, ancestors
from nbtensor.core.spec import CSR, ROW_SPARSE
from nbtensor.engine.tracing import Trace
from nbtensor.operators.elementwise.binary import Binary
from nbtensor.operators.shape.joining import Splitting
from nbtensor.operators.shape.reshaping import Reshaping
from nbtensor.operators.shape.slicing import Slicing

_COPIES = ("_copy", "_copyto")
_STRETCHES = ("_stretch", "broadcast_to", "broadcast_axis", "broadcast_like")
_SPARSE_PARTS = {CSR: ("data", "indices", "indptr"), ROW_SPARSE: ("data", "indices")}
_FILLS = {"_zeros": 0, "_ones": 1, "zeros_like": 0, "ones_like": 1}

# For each output: its shape, its dtype, and a number that stands for how its elements are computed.
Outline = list[tuple[Hashable, ...]]


def _digest(array: Tensor) -> bytes:
    digest = hashlib.blake2b(array.stype.encode())
    for part in [getattr(array, name) for name in _SPARSE_PARTS.get(array.stype, ())] or [array]:
        digest.update(part.asnumpy().tobytes())
    return digest.digest()


class Outliner:
    """Gives equal outlines to traces that compute the same from their inputs and from the arrays `parameters`."""

    def __init__(self, parameters: Collection[Tensor]) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._uniform: set[int] = set()
        # By id. Each array is held, so that no other gets its id.
        self._arrays: dict[int, tuple[Tensor, Hashable]] = {id(x): (x, id(x)) for x in parameters}

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _captured(self, array: Tensor) -> int:
        if id(array) not in self._arrays:
            self._arrays[id(array)] = array, _digest(array)
        return self._number("captured", self._arrays[id(array)][1], array._spec.dtype)

    def _outputs(self, node: Node, inputs: list[int]) -> list[int]:
        """Numbers for the outputs of a node. They pass through a reshape, so each operator notes its inputs' shapes."""
        op, shapes = node.op, tuple([spec.shape for spec in node.plan.inputs])
        if op.name in _FILLS or op.name == "_full":
            value = _FILLS[op.name] if op.name in _FILLS else op.attributes()["value"]
            self._uniform.add(number := self._number("filled", value if value == value else "nan", node.plan.dtype))
            return [number]
        if isinstance(op, Reshaping) or op.name in _COPIES:
            return inputs[:1]
        if inputs and inputs[0] in self._uniform and (op.name in _STRETCHES or isinstance(op, Slicing | Splitting)):
            return inputs[:1] * len(node.plan.outputs)
        if isinstance(op, Slicing | Splitting):
            whole = tuple(map(range, shapes[0]))
            regions = [op.region(*shapes)] if isinstance(op, Slicing) else op.regions(shapes[0])
            return [inputs[0] if at == whole else self._number("part", at, shapes[0], inputs[0]) for at in regions]
        what: Hashable
        if isinstance(op, Binary):
            what = op.formula
        elif op.name == "_slice_assign":
            what = "replaced", op.region(shapes[0])
        elif op.name == "_replace_region":
            what = "replaced", op.spans
        else:
            what = op.name, repr(op.attributes() | {"ctx": None})
        number = self._number(what, shapes, *inputs)
        return [self._number(number, index) for index in range(len(node.plan.outputs))]

    def outline(self, trace: Trace, outputs: Sequence[Tensor]) -> Outline:
        """The outline of a trace in which composite operators were kept."""
        heads = [trace.entry_of(out) for out in outputs]
        numbers: dict[Entry, int] = {(node, 0): self._number("input", at) for at, node in enumerate(trace.variables)}
        numbers |= {(node, 0): self._captured(array) for node, array in trace.captured.items()}
        for node in ancestors(heads):
            if node.op is not None:
                found = self._outputs(node, [numbers[entry] for entry in node.inputs])
                numbers |= {(node, index): number for index, number in enumerate(found)}
        return [(out.shape, out._spec.dtype, numbers[head]) for out, head in zip(outputs, heads, strict=True)]
