"""The fully connected layer."""

import math
from typing import Unpack

from nbtensor.core.arguments import as_bool, as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds
from nbtensor.core.spec import CSR, expect_shape
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.linalg.dot import dot
from nbtensor.operators.nn.csr_input import csr_times_weight
from nbtensor.operators.shape.reshaping import view_as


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
        leading = x.shape[:1] if self.flatten else x.shape[:-1]
        width = math.prod(x.shape[len(leading) :])
        expect_shape(weight._spec, (self.num_hidden, width), f"for data of shape {x.shape}, the weight")
        rows = view_as(x, (math.prod(leading), width))
        out = densely(csr_times_weight(rows, weight) if rows.stype == CSR else dot(rows, weight, transpose_b=True))
        if bias is not None:
            if bias.shape != (self.num_hidden, 1):
                expect_shape(bias._spec, (self.num_hidden,), "the bias")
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
