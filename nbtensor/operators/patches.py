"""Gradients that are zero outside a small part of their array, such as those of slices and lookups.

A rule returns one as a `Patch`. The backward pass adds all the patches of an array into one buffer, so that each costs
what it touches.
"""

import itertools
from collections.abc import Sequence

from nbtensor.core.arguments import Shape
from nbtensor.core.array import Tensor, wrap
from nbtensor.core.context import Backend, backend_of
from nbtensor.core.dispatch import apply
from nbtensor.core.modes import local
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec, spec_of
from nbtensor.core.step import Patch
from nbtensor_ops.backend import Buffer, DType


class Placing(Op):
    """Dense zeros of `shape`, with the first input added somewhere. Any other inputs say where."""

    shape: Shape

    def add_to(self, backend: Backend, target: Buffer, *inputs: Buffer) -> None:
        """Add the output to `target`, touching only where the first input goes."""
        raise NotImplementedError


def patch(op: Placing, grad: Tensor, *others: Tensor) -> Tensor | Patch:
    """`op` of dense inputs, as the result of a gradient rule."""
    # Integer sums are checked for overflow, and a recorded gradient needs a gradient of its own.
    if grad._spec.dtype.kind != "f" or local.mode.recording:
        return apply(op, (grad, *others))
    return Patch(op, (grad, *others))


def add_in_place(backend: Backend, target: Buffer, patches: Sequence[Patch]) -> None:
    """Add patches that have values to a buffer, in order."""
    for op, inputs in patches:
        op.add_to(backend, target, *[array._data for array in inputs])


class AddPatches(Op):
    """The first input, plus each of `ops` applied to its count of the others."""

    name: str
    ops: tuple[Placing, ...]
    counts: tuple[int, ...]

    def __post_init__(self) -> None:
        self.key = type(self), *[op.key for op in self.ops]

    def infer_shape(self, base: Spec, *others: Spec) -> Shape:
        return base.shape

    def infer_dtype(self, *inputs: DType) -> DType:
        return inputs[0]

    @kernel()
    def dense(self, plan: Plan, base: Buffer, *inputs: Buffer) -> Buffer:
        out, rest = plan.backend.copy(base), iter(inputs)
        for op, count in zip(self.ops, self.counts, strict=True):
            op.add_to(plan.backend, out, *itertools.islice(rest, count))
        return out


def sum_patches(base: Tensor | None, patches: Sequence[Patch]) -> Tensor:
    """A dense `base`, if there is one, plus the patches, as a new array."""
    is_new = base is None
    if base is None:
        base, patches = apply(*patches[0]), patches[1:]
    if not patches:
        return base
    if local.mode.builder is not None:
        ops, counts = tuple([op for op, _ in patches]), tuple([len(inputs) for _, inputs in patches])
        op = AddPatches(name="_add_patches", ops=ops, counts=counts)
        return apply(op, [base, *[array for _, inputs in patches for array in inputs]])
    # Without a plan, since the cache would hold one for each number of patches, and each as large as that number.
    backend, spec = backend_of(base.ctx), base._spec
    total = base._data if is_new else backend.copy(base._data)
    add_in_place(backend, total, patches)
    return wrap(total, spec_of(spec.shape, spec.dtype, DENSE, spec.ctx))
