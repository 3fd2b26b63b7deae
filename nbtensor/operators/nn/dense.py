"""The fully connected layer."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Unpack, cast

from nbtensor.core.arguments import Shape, as_bool, as_int
from nbtensor.core.array import Array, T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import local
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, Spec, expect_shape
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.linalg.dot import dot, operand_gradient
from nbtensor.operators.nn.csr_input import csr_times_weight
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer
from nbtensor_ops.products import Epilogue, Product


def _split(shape: Shape, flatten: bool) -> tuple[Shape, int]:
    """The axes of the data that the output keeps, and the size of the rest."""
    leading = shape[:1] if flatten else shape[:-1]
    return leading, math.prod(shape[len(leading) :])


def _output_shape(units: int, flatten: bool, x: Spec, weight: Spec, bias: Spec | None = None) -> Shape:
    if not x.ndim:
        raise InvalidArgument("the data needs at least one axis")
    leading, width = _split(x.shape, flatten)
    expect_shape(weight, (units, width), f"for data of shape {x.shape}, the weight")
    if bias is not None and bias.shape != (units, 1):
        expect_shape(bias, (units,), "the bias")
    return (*leading, units)


class Linear(Op):
    """`FullyConnected` on dense floats, as one primitive. The product's own pass adds any bias."""

    name: str
    num_hidden: int
    no_bias: bool
    flatten: bool

    def product(self, x: Spec, weight: Spec) -> Product:
        """The sizes of the product of the two as matrices."""
        leading, width = _split(x.shape, self.flatten)
        return Product(1, math.prod(leading), width, weight.shape[0], False, True)

    def infer_shape(self, x: Spec, weight: Spec, *bias: Spec) -> Shape:
        return _output_shape(self.num_hidden, self.flatten, x, weight, *bias)

    @kernel(prepares=True)
    def gemm(self, plan: Plan, x: Spec, weight: Spec, *bias: Spec) -> Callable[..., Buffer]:
        return plan.backend.prepare_matmul(self.product(x, weight), plan.dtype, plan.shape, Epilogue(bool(bias)))

    def gradient(self, step: Step, grad: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> list[Tensor | None]:
        _, rows, width, units = self.product(x._spec, weight._spec)[:4]
        grad = view_as(grad, (rows, units))
        grads: list[Tensor | None] = [None] * len(step.needs)
        if step.needs[0]:
            grads[0] = operand_gradient(x, step.wants(0), grad, weight, False, False)
        if step.needs[1]:
            grads[1] = operand_gradient(weight, step.wants(1), grad, view_as(x, (rows, width)), True, False)
        if bias and step.needs[2]:
            grads[2] = view_as(densely(grad.sum(0)), bias[0].shape)
        return grads


@functools.lru_cache(1024)
def _linear(num_hidden: int, no_bias: bool, flatten: bool) -> Linear:
    return Linear(name=FullyConnected.name, num_hidden=num_hidden, no_bias=no_bias, flatten=flatten)


def _are_dense_floats(inputs: Sequence[object]) -> bool:
    for x in inputs:  # noqa: SIM110 (faster than a generator)
        if not isinstance(x, Array) or x._spec.stype != DENSE or x._spec.dtype.kind != "f":
            return False
    return True


class FullyConnected(Op):
    """See `fully_connected`."""

    name = "FullyConnected"
    input_names = ("data", "weight", "bias")
    expands_sparse = True
    num_hidden: int
    no_bias: bool
    flatten: bool

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data, out = inputs[0], outputs[0]
        width = 0 if not data else math.prod(data[1:]) if self.flatten else data[-1]
        inputs[1] = unify(inputs[1], (self.num_hidden, width))
        if not self.no_bias:
            inputs[2] = inputs[2] or (self.num_hidden,)
        if data:
            leading = data[:1] if self.flatten else data[:-1]
            out = outputs[0] = unify(out, (*leading, self.num_hidden))
            inputs[0] = out and out[:-1] + data[len(leading) :]

    def expand(self, *inputs: Tensor) -> Tensor:
        if _are_dense_floats(inputs):
            return cast(Tensor, apply(_linear(self.num_hidden, self.no_bias, self.flatten), inputs))
        x, weight, *bias = inputs
        shape = _output_shape(self.num_hidden, self.flatten, *[array._spec for array in inputs])
        rows = view_as(x, (math.prod(shape[:-1]), weight.shape[1]))
        out = densely(csr_times_weight(rows, weight) if rows.stype == CSR else dot(rows, weight, transpose_b=True))
        return view_as(out + view_as(densely(bias[0]), shape[-1:]) if bias else out, shape)


@builds("FullyConnected")
def fully_connected(
    data: T = OMITTED,
    weight: T = OMITTED,
    bias: T | None = None,
    num_hidden: int = OMITTED,
    no_bias: bool = False,
    flatten: bool = True,
    **common: Unpack[Common],
) -> T:
    """`data @ weight.T + bias`, over all axes of `data` but the first, or without `flatten` over its last."""
    units, no_bias, flatten = as_int(num_hidden, "num_hidden"), as_bool(no_bias, "no_bias"), as_bool(flatten, "flatten")
    if no_bias and bias is not None:
        raise InvalidArgument("FullyConnected: got a bias although no_bias is set")
    inputs = (data, weight) if no_bias else (data, weight, bias)
    if local.mode.builder is None and _are_dense_floats(inputs):  # expanding would take longer than a small layer
        return apply(_linear(units, no_bias, flatten), inputs, common)
    return apply(FullyConnected(num_hidden=units, no_bias=no_bias, flatten=flatten), inputs, common)
