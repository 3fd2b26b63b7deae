"""What the operators on stacks of matrices share. The matrices lie on the last two axes, and any others are a batch."""

import math
from typing import ClassVar

import numpy as np

from nbtensor.core.arguments import Shape
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import PartialShape
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.shape.reshaping import swapaxes, view_as
from nbtensor.operators.widened import Widened
from nbtensor_ops.backend import Buffer, HostArray


class OnMatrices(Widened):
    """An operator whose outputs MXNet names by their numbers."""

    input_names = ("A",)
    output_count: ClassVar[int]

    def output_names(self) -> tuple[str, ...]:
        return tuple(f"output{at}" for at in range(self.output_count))


class SquareToSquare(Widened):
    """An operator whose output has the shape of its square input."""

    input_names = ("A",)

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        shape = unify(inputs[0], outputs[0])
        if shape and len(shape) > 1 and 0 in shape[-2:]:
            shape = (*shape[:-2], *[max(shape[-2:])] * 2)
        inputs[0] = outputs[0] = shape


def order_of(a: Spec | Tensor) -> int:
    """The number of rows of the matrices in `a`, which must be square."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise InvalidArgument(f"A must hold square matrices on its last two axes, but its shape is {a.shape}")
    return a.shape[-1]


def transposed(x: Tensor) -> Tensor:
    """Each matrix transposed."""
    return view_as(x, (*x.shape[:-2], *x.shape[:-3:-1])) if 1 in x.shape[-2:] else swapaxes(x, x.ndim - 2, x.ndim - 1)


def host_stack(plan: Plan, x: Buffer) -> HostArray:
    """The matrices on the host, with one batch axis."""
    return plan.backend.to_host(x).reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def as_outputs(plan: Plan, *results: HostArray) -> list[Buffer]:
    """New arrays of the host as the outputs of a kernel. The CPU takes them over, with no copy."""
    pairs = [(x.reshape(spec.shape), spec.dtype) for x, spec in zip(results, plan.outputs, strict=True)]
    if plan.spec.ctx.device_type == "gpu":
        return [plan.backend.from_host(x, dtype) for x, dtype in pairs]
    return [x.astype(dtype, order="C", copy=False) for x, dtype in pairs]


def refuse_matrix(caller: str, shape: Shape, position: int, problem: str) -> InvalidArgument:
    """The error for the matrix at a flat `position` in the batch of an array of `shape`."""
    place = ", ".join(map(str, np.unravel_index(position, shape[:-2])))
    return InvalidArgument(f"{caller}: the matrix A{f'[{place}]' if place else ''} {problem}")
