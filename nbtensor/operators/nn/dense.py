"""The fully connected layer."""

import math
from collections.abc import Callable, Sequence
from typing import Unpack, cast

from nbtensor.core.arguments import Shape, as_bool, as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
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


class Affine(Op):
    """`FullyConnected` on dense floats, whose shapes it has checked. The product's pass adds any bias."""

    name = "_affine"
    flatten: bool

    def product(self, x: Spec, weight: Spec) -> Product:
        """The sizes of the product of the two as matrices."""
        leading, width = _split(x.shape, self.flatten)
        return Product(1, math.prod(leading), width, weight.shape[0], False, True)

    def infer_shape(self, x: Spec, weight: Spec, *bias: Spec) -> Shape:
        return (*_split(x.shape, self.flatten)[0], weight.shape[0])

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


_AFFINE = {flatten: Affine(flatten=flatten) for flatten in (False, True)}


def _are_dense_floats(inputs: Sequence[Tensor]) -> bool:
    return inputs[0]._spec.dtype.kind == "f" and all([x._spec.stype == DENSE for x in inputs])  # noqa: C419 (faster)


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

    def expand(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not x.ndim:
            raise InvalidArgument("the data needs at least one axis")
        leading, width = _split(x.shape, self.flatten)
        expect_shape(weight._spec, (self.num_hidden, width), f"for data of shape {x.shape}, the weight")
        if bias is not None and bias.shape != (self.num_hidden, 1):
            expect_shape(bias._spec, (self.num_hidden,), "the bias")
        if _are_dense_floats(inputs := (x, weight) if bias is None else (x, weight, bias)):
            return cast(Tensor, apply(_AFFINE[self.flatten], inputs))
        rows = view_as(x, (math.prod(leading), width))
        out = densely(csr_times_weight(rows, weight) if rows.stype == CSR else dot(rows, weight, transpose_b=True))
        if bias is not None:
            out = out + view_as(densely(bias), (self.num_hidden,))
        return view_as(out, (*leading, self.num_hidden))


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
    op = FullyConnected(
        num_hidden=as_int(num_hidden, "num_hidden"),
        no_bias=as_bool(no_bias, "no_bias"),
        flatten=as_bool(flatten, "flatten"),
    )
    if op.no_bias and bias is not None:
        raise InvalidArgument("FullyConnected: got a bias although no_bias is set")
    return apply(op, (data, weight) if op.no_bias else (data, weight, bias), common)
