"""A polynomial of the second degree."""

from typing import Unpack

from nbtensor.core.arguments import FLOAT16, FLOAT32, as_float
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.core.spec import DENSE, Spec
from nbtensor.operators.elementwise.pointwise import SameShape


class _Quadratic(SameShape):
    name = "_contrib_quadratic"
    a: float
    b: float
    c: float

    def takes_sparse(self, x: Spec) -> bool:
        return self.c == 0

    def expand(self, x: Tensor) -> Tensor:
        dtype = x._spec.dtype
        if dtype == FLOAT16:  # the terms may fit only once they are added
            return self.expand(x.astype(FLOAT32)).astype(FLOAT16)
        numbers = [self.a, self.b, self.c]
        if dtype.kind != "f":
            if not all(number.is_integer() for number in numbers):
                raise InvalidArgument(f"the coefficients {numbers} need floating-point data, not {dtype}")
            numbers = [int(number) for number in numbers]
        a, b, c = numbers
        return (x * a + b) * x + c if x.stype == DENSE else x * a * x + x * b


@builds("_contrib_quadratic")
def quadratic(data: T = OMITTED, a: float = 0.0, b: float = 0.0, c: float = 0.0, **common: Unpack[Common]) -> T:
    """`a * x**2 + b * x + c` for each element `x`. Sparse data stays sparse if `c` is 0."""
    return apply1(_Quadratic(a=as_float(a, "a"), b=as_float(b, "b"), c=as_float(c, "c")), data, common)
