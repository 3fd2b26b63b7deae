import numpy as np

import nbtensor as mx
from nbtensor.symbol.internal_operators import slice_assign
from operator_table import Case


class ScaledProduct(mx.operator.CustomOp):
    def __init__(self, factor):
        self.factor = factor

    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] * in_data[1] * self.factor)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        for position in range(2):
            self.assign(in_grad[position], req[position], out_grad[0] * in_data[1 - position] * self.factor)


@mx.operator.register("scaled_product")
class ScaledProductProp(mx.operator.CustomOpProp):
    def __init__(self, factor):
        super().__init__()
        self.factor = float(factor)

    def list_arguments(self):
        return ["left", "right"]

    def create_operator(self, ctx, shapes, dtypes):
        return ScaledProduct(self.factor)


CASES = [
    Case(
        "Custom",
        lambda F, a, b: F.Custom(a, right=b, factor=1.5, op_type="scaled_product"),
        ((3, 4), (3, 4)),
        lambda a, b: 1.5 * a * b,
        second_order=False,
    ),
    Case(
        "_slice_assign",
        lambda F, a, b: slice_assign(a, b, (1,), (None,)),
        ((3, 4), (2, 4)),
        lambda a, b: np.concatenate([a[:1], b]),
    ),
]
