"""The functions of `maths` on floats, as LLVM instructions on a scalar or on every lane of a vector.

They are branch-free series, good to a few units in the last place, and have the C library's values at zeros,
infinities and NaN. That library still serves float64 `pow`, and lanes with rare arguments, such as a huge angle.
"""

import math
from typing import Any

from llvmlite import ir

from nbtensor_ops.compiler import coefficients, exponentials, trigonometry
from nbtensor_ops.compiler.coefficients import fitted
from nbtensor_ops.compiler.lanes import I32, Lanes, intrinsic, or_from_library

_INSTRUCTIONS = ("fabs", "floor", "ceil", "trunc", "rint", "sqrt")


def _nearer_root(root: Lanes, cube: Lanes, error: float, terms: int) -> Lanes:
    """Improves a cube root that is within `error`. It is first cut so short that its own cube is exact."""
    dropped = root.fraction_bits + 1 - (root.fraction_bits + 1) // 3
    root = root.from_bits((root.bits() >> dropped) << dropped)
    gap = (cube - root * root * root) / cube
    return (root * gap).fma(gap.polynomial(fitted(coefficients.cbrt_rest, -3 * error, 3 * error, terms)), root)


def _cbrt(x: Lanes) -> Lanes:
    size = abs(x)
    is_small = size < 1
    cube = size * x.like(2.0**-54).unless(is_small, 2.0**54)  # away from subnormals and from overflow
    # The top bits of a float are nearly its logarithm, so a third of them is within 3.3% of the root.
    spare = x.width - 32
    third = (cube.bits() >> spare).cast("trunc", I32) / 3 + int(
        (2 * x.bias / 3 - 0.0331) * 2 ** (x.fraction_bits - spare)
    )
    root = _nearer_root(x.from_bits(third.cast("zext", ir.IntType(x.width)) << spare), cube, 0.04, x.by_precision(6, 4))
    if not x.is_single:
        root = _nearer_root(root, cube, 2.0**-16, 4)
    root *= x.like(2.0**18).unless(is_small, 2.0**-18)
    return x.unless((size > 0) & (size < math.inf), root.apply("copysign", x))


def _hypot(a: Lanes, b: Lanes) -> Lanes:
    first, second = a.widened(), b.widened()
    squares = first.fma(first, second * second)
    length = squares.apply("sqrt").narrowed(a)
    if a.is_single:
        return length.unless(abs(a).equals(math.inf) | abs(b).equals(math.inf), math.inf)
    is_plain = ((squares > 2.0**-960) & (squares < math.inf)) | (a.equals(0) & b.equals(0))
    return or_from_library(length, ~is_plain, "hypot", a, b)


def _fmod(a: Lanes, b: Lanes) -> Lanes:
    """Exact, since the quotient's product with each half of the divisor is."""
    size, divisor = abs(a).widened(), abs(b).widened()
    count = (size / divisor).apply("trunc")
    high = divisor.from_bits((divisor.bits() | (2**27 - 1)) + 1)
    rest = count.fma(high - divisor, (-count).fma(high, size))
    rest = rest.unless(rest < 0, rest + divisor)  # the quotient was rounded up to a whole number
    is_plain = (count < 2**25) & (divisor < 2.0**990)
    return or_from_library(rest.narrowed(a).apply("copysign", a), ~is_plain, "fmod", a, b)


_OWN = {"cbrt": _cbrt, "hypot": _hypot, "fmod": _fmod}


def elementary(builder: Any, name: str, *values: Any) -> Any:
    """The function `name` on floating-point scalars or vectors of one type."""
    if name in _INSTRUCTIONS:
        return intrinsic(builder, name, *values)
    function: Any = _OWN.get(name) or getattr(trigonometry, name, None) or getattr(exponentials, name)
    return function(*(Lanes(builder, value) for value in values)).value
