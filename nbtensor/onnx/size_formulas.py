"""Finding how a number follows the sizes of tensors, from its value in each of several traces."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.arguments import FLOAT64
from nbtensor.onnx.graph import Value

# What something is in each trace.
Series = tuple[Any, ...]
# A tensor's name and one of its axes.
Axis = tuple[str, int]
Function = Callable[[Value], Value]

_LARGEST_DIVISOR = 64
_MOST_FACTORS, _MOST_MULTIPLIED = 3, 12
# What is linear in the size, for a float such as `1 / (n - 1)`; and the way back, for NumPy and for a graph.
_CURVES: list[tuple[Callable[..., Any], Callable[..., Any], Function]] = [
    (lambda y: y, lambda z: z, lambda z: z),
    (lambda y: 1 / y, lambda z: 1 / z, lambda z: 1 / z),
    (np.square, np.sqrt, lambda z: z.op("Sqrt")),
    (lambda y: y**-2, lambda z: z**-0.5, lambda z: 1 / z.op("Sqrt")),
    (np.exp, np.log, lambda z: z.op("Log")),
]


class Formula(NamedTuple):
    """A `function` of the product of the sizes of some `axes`."""

    axes: Sequence[Axis]
    function: Function


def _linear(x: Value, slope: float, offset: float) -> Value:
    x = x if slope == 1 else x * slope
    return x + offset if offset else x


def _quotient(xs: Series, ys: Series) -> Function | None:
    """`(a * x + b) // d`, if the numbers leave no doubt about `b`."""
    (first_x, first_y), (last_x, last_y) = min(pairs := [*zip(xs, ys, strict=True)]), max(pairs)
    for d in range(1, _LARGEST_DIVISOR + 1):
        a = round(Fraction(d * (last_y - first_y), last_x - first_x))
        offsets = {y * d - a * x for x, y in pairs}
        if offsets == {0} or (a and max(offsets) - min(offsets) == d - 1):
            break
    else:
        return None
    b = max(offsets)
    if d == 1:
        return lambda x: _linear(x, a, b)
    return lambda x: ((total := _linear(x, a, b)) - total.op("Mod", d)) / d  # Div alone rounds towards zero


def _clipped(xs: Series, ys: Series) -> Function | None:
    """`x + b` that stops at a bound, as the ends of `x[:100]` and `x[-3:]` do."""
    pairs = set(zip(xs, ys, strict=True))
    for b in sorted({y - x for x, y in pairs}):
        low = min(ys) if min(xs) + b < min(ys) else -(2**62)
        high = max(ys) if max(xs) + b > max(ys) else 2**62
        # One point on the slope would also fit a jump, and put it in the wrong place.
        if sum(x + b == y for x, y in pairs) > 1 and all(min(max(x + b, low), high) == y for x, y in pairs):
            return lambda x: _linear(x, 1, b).clip(low, high)
    return None


def _curve(xs: Series, ys: Series, precision: float) -> Function | None:
    x, y = np.array(xs, FLOAT64), np.array(ys, FLOAT64)
    first, last, sign = x.argmin(), x.argmax(), -1.0 if y.max() <= 0 else 1.0
    for straighten, bend, bend_value in _CURVES:
        with np.errstate(all="ignore"):
            z = straighten(sign * y)
            a = (z[last] - z[first]) / (x[last] - x[first])
            b = z[first] - a * x[first]
            if np.allclose(sign * bend(a * x + b), y, rtol=precision, atol=0):
                return lambda size: _linear(bend_value(_linear(size.astype(FLOAT64), a, b)), sign, 0)
    return None


def _products(sizes: Mapping[Series, Axis]) -> Iterator[tuple[Series, list[Axis]]]:
    known = list(sizes)
    multiplied = dict.fromkeys(known[: _MOST_MULTIPLIED // 2] + known[-_MOST_MULTIPLIED // 2 :])
    for count in range(1, _MOST_FACTORS + 1):
        for factors in itertools.combinations_with_replacement(multiplied if count > 1 else known, count):
            if len(set(product := tuple(map(math.prod, zip(*factors, strict=True))))) > 1:
                yield product, [sizes[factor] for factor in factors]


def formula_for(numbers: Series, sizes: Mapping[Series, Axis], precision: float) -> Formula | None:
    """The simplest formula that gives all the numbers, to a relative `precision` if they are not whole."""
    if numbers in sizes:
        return Formula([sizes[numbers]], lambda size: size)
    if not all(map(math.isfinite, numbers)):
        return None
    fits: list[Callable[[Series, Series], Function | None]] = [functools.partial(_curve, precision=precision)]
    if all(number == int(number) for number in numbers):
        numbers, fits = tuple(map(int, numbers)), [_quotient, _clipped]
    found = (Formula(axes, function) for fit in fits for xs, axes in _products(sizes) if (function := fit(xs, numbers)))
    return next(found, None)


def evaluated(formula: Formula, tensor: Callable[[str], Value]) -> Value:
    """The formula's number when the file runs, as a vector of one element."""
    sizes = [tensor(name).op("Shape", start=axis, end=axis + 1) for name, axis in formula.axes]
    return formula.function(functools.reduce(operator.mul, sizes))
