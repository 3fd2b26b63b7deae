"""The two products of multi-head attention, on projections that are interleaved head by head.

A projection has the shape (length, batch, heads * parts * width). For each head it holds the `parts` one after another:
query, key and value, or some of them. The products work on stacks of the shape (batch * heads, length, width).
"""

import math
from typing import ClassVar, Unpack

import numpy as np

from nbtensor.core.arguments import INT64, Shape, as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, expect_shape
from nbtensor.core.step import Patch, Step
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.linalg.dot import batch_dot
from nbtensor.operators.patches import Placing, patch
from nbtensor.operators.shape.reshaping import swapaxes, view_as
from nbtensor.operators.widened import Widened
from nbtensor_ops.backend import Buffer


def _rows_of_part(backend: Backend, stack: Shape, part: int, parts: int) -> Buffer:
    """For each row of a stack, its place among the projection's rows of that width."""
    count, length, _ = stack
    rows = np.add.outer(np.arange(count) * parts + part, np.arange(length) * (count * parts))
    return backend.from_host(rows.ravel(), INT64)


class _TakeHeads(Op):
    """One part of a projection as a stack. A slice and a transpose would copy it twice."""

    name = "_take_heads"
    heads: int
    part: int
    parts: int

    def infer_shape(self, x: Spec) -> Shape:
        length, batch, size = x.shape
        return batch * self.heads, length, size // (self.heads * self.parts)

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Buffer:
        rows, width = _rows_of_part(plan.backend, plan.shape, self.part, self.parts), plan.shape[2]
        return plan.backend.gather_rows(x.reshape((x.size // width, width)), rows).reshape(plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | Patch]:
        return [patch(_PlaceHeads(shape=x.shape, **self.attributes()), densely(grad))]


class _PlaceHeads(Placing):
    """A projection of zeros, with a stack as one of its parts."""

    name = "_place_heads"
    heads: int
    part: int
    parts: int

    def infer_shape(self, stack: Spec) -> Shape:
        return self.shape

    def add_to(self, backend: Backend, target: Buffer, *inputs: Buffer) -> None:
        (stack,) = inputs
        rows, width = _rows_of_part(backend, stack.shape, self.part, self.parts), stack.shape[2]
        backend.put_rows(target.reshape((target.size // width, width)), rows, stack.reshape((rows.size, width)), True)

    @kernel()
    def dense(self, plan: Plan, stack: Buffer) -> Buffer:
        out = plan.backend.zeros(self.shape, plan.dtype)
        self.add_to(plan.backend, out, stack)
        return out

    def gradient(self, step: Step, grad: Tensor, stack: Tensor) -> list[Tensor]:
        return [apply1(_TakeHeads(heads=self.heads, part=self.part, parts=self.parts), densely(grad))]


class _Interleaved(Widened):
    heads: int

    def __post_init__(self) -> None:
        self.heads = as_int(self.heads, "heads")
        if self.heads < 1:
            raise InvalidArgument(f"{self.name}: heads must be at least 1, not {self.heads}")
        super().__post_init__()

    def stack(self, x: Tensor, part: int, parts: int) -> Tensor:
        if x.ndim != 3 or x.shape[2] % (self.heads * parts) or not x.shape[2]:
            layout = f"(length, batch, {self.heads} heads * {parts} * width)"
            raise InvalidArgument(f"needs projections of shape {layout}, not {x.shape}")
        return apply1(_TakeHeads(heads=self.heads, part=part, parts=parts), x)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    return batch_dot(queries * (1 / math.sqrt(queries.shape[2])), keys, transpose_b=True)


class _SelfScores(_Interleaved):
    name = "_contrib_interleaved_matmul_selfatt_qk"
    input_names = ("queries_keys_values",)

    def compute(self, x: Tensor) -> Tensor:
        return _scores(self.stack(x, 0, 3), self.stack(x, 1, 3))


@builds(_SelfScores.name)
def interleaved_matmul_selfatt_qk(
    queries_keys_values: T = OMITTED, heads: int = OMITTED, **common: Unpack[Common]
) -> T:
    """Each head's queries times its keys, over the root of their width.

    The input has the shape (length, batch, heads * 3 * width), and the result (batch * heads, length, length).
    """
    return apply1(_SelfScores(heads=heads), queries_keys_values, common)


class _CrossScores(_Interleaved):
    name = "_contrib_interleaved_matmul_encdec_qk"
    input_names = ("queries", "keys_values")

    def compute(self, queries: Tensor, memory: Tensor) -> Tensor:
        stacks = self.stack(queries, 0, 1), self.stack(memory, 0, 2)
        expect_shape(memory._spec, (len(memory), queries.shape[1], 2 * queries.shape[2]), "keys_values")
        return _scores(*stacks)


@builds(_CrossScores.name)
def interleaved_matmul_encdec_qk(
    queries: T = OMITTED, keys_values: T = OMITTED, heads: int = OMITTED, **common: Unpack[Common]
) -> T:
    """Each head's queries times the keys of another sequence, over the root of their width.

    The inputs have the shapes (length, batch, heads * width) and (other length, batch, heads * 2 * width), and the
    result (batch * heads, length, other length).
    """
    return apply2(_CrossScores(heads=heads), queries, keys_values, common)


class _WeightedValues(_Interleaved):
    parts: ClassVar[int]

    def compute(self, x: Tensor, attention: Tensor) -> Tensor:
        values = self.stack(x, self.parts - 1, self.parts)
        count, length, width = values.shape
        rows = attention.shape[1] if attention.ndim == 3 else length
        expect_shape(attention._spec, (count, rows, length), "attention")
        return view_as(swapaxes(batch_dot(attention, values), 0, 1), (rows, x.shape[1], self.heads * width))


class _SelfValues(_WeightedValues):
    name = "_contrib_interleaved_matmul_selfatt_valatt"
    input_names = ("queries_keys_values", "attention")
    parts = 3


@builds(_SelfValues.name)
def interleaved_matmul_selfatt_valatt(
    queries_keys_values: T = OMITTED, attention: T = OMITTED, heads: int = OMITTED, **common: Unpack[Common]
) -> T:
    """Each head's values, weighted by `attention`, in the shape (length, batch, heads * width).

    The inputs have the shapes of the input and the result of `interleaved_matmul_selfatt_qk`.
    """
    return apply2(_SelfValues(heads=heads), queries_keys_values, attention, common)


class _CrossValues(_WeightedValues):
    name = "_contrib_interleaved_matmul_encdec_valatt"
    input_names = ("keys_values", "attention")
    parts = 2


@builds(_CrossValues.name)
def interleaved_matmul_encdec_valatt(
    keys_values: T = OMITTED, attention: T = OMITTED, heads: int = OMITTED, **common: Unpack[Common]
) -> T:
    """Each head's values of another sequence, weighted by `attention`, in the shape (length, batch, heads * width).

    The inputs have the shapes of the second input and the result of `interleaved_matmul_encdec_qk`.
    """
    return apply2(_CrossValues(heads=heads), keys_values, attention, common)
