"""The methods and Python operators that arrays and symbols share."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self

from nbtensor.core.array import Value
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED
from nbtensor.operators import api
from nbtensor.operators.elementwise import binary, unary
from nbtensor.operators.elementwise.scalar import combine
from nbtensor.operators.linalg.entries import with_data

Rest = ParamSpec("Rest")


def _method(function: Callable[Concatenate[Any, Rest], Any]) -> Callable[Concatenate[Any, Rest], Any]:
    """The function itself. Type checkers will not bind `self` to an optional parameter."""
    return function


class Methods(Value):
    """Operators as methods. Python's operators broadcast arrays, and need symbols of one shape."""

    __slots__ = ()
    __array_priority__ = 1000.0  # so that NumPy's scalars leave `2 * x` to us

    def __hash__(self) -> int:
        return id(self) >> 4

    def __neg__(self) -> Self:
        return apply1(unary.NEGATIVE, self)

    def __abs__(self) -> Self:
        return apply1(unary.ABS, self)

    def __pos__(self) -> Self:
        return self

    def __add__(self, other: Any) -> Self:
        return combine(binary.ADD, self, other)

    def __radd__(self, other: Any) -> Self:
        return combine(binary.ADD, other, self)

    def __sub__(self, other: Any) -> Self:
        return combine(binary.SUB, self, other)

    def __rsub__(self, other: Any) -> Self:
        return combine(binary.SUB, other, self)

    def __mul__(self, other: Any) -> Self:
        return combine(binary.MUL, self, other)

    def __rmul__(self, other: Any) -> Self:
        return combine(binary.MUL, other, self)

    def __truediv__(self, other: Any) -> Self:
        return combine(binary.DIV, self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return combine(binary.DIV, other, self)

    def __mod__(self, other: Any) -> Self:
        return combine(binary.MOD, self, other)

    def __rmod__(self, other: Any) -> Self:
        return combine(binary.MOD, other, self)

    def __pow__(self, other: Any) -> Self:
        return combine(binary.POWER, self, other)

    def __rpow__(self, other: Any) -> Self:
        return combine(binary.POWER, other, self)

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else combine(binary.EQUAL, self, other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else combine(binary.NOT_EQUAL, self, other)

    def __gt__(self, other: Any) -> Self:
        return combine(binary.GREATER, self, other)

    def __ge__(self, other: Any) -> Self:
        return combine(binary.GREATER_EQUAL, self, other)

    def __lt__(self, other: Any) -> Self:
        return combine(binary.LESSER, self, other)

    def __le__(self, other: Any) -> Self:
        return combine(binary.LESSER_EQUAL, self, other)

    def __matmul__(self, other: Self) -> Self:
        return api.dot(self, other)

    def broadcast_like(self, other: Self = OMITTED, *axes: Any, **keywords: Any) -> Self:
        """See `broadcast_like`, whose `rhs` is `other` here."""
        rhs = keywords.pop("rhs", OMITTED) if other is OMITTED else other
        return api.broadcast_like(self, rhs, *axes, **keywords)

    abs = _method(api.abs)
    arccos = _method(api.arccos)
    arccosh = _method(api.arccosh)
    arcsin = _method(api.arcsin)
    arcsinh = _method(api.arcsinh)
    arctan = _method(api.arctan)
    arctanh = _method(api.arctanh)
    argmax = _method(api.argmax)
    argmax_channel = _method(api.argmax_channel)
    argmin = _method(api.argmin)
    argsort = _method(api.argsort)
    broadcast_axes = _method(api.broadcast_axes)
    broadcast_to = _method(api.broadcast_to)
    cbrt = _method(api.cbrt)
    ceil = _method(api.ceil)
    clip = _method(api.clip)
    cos = _method(api.cos)
    cosh = _method(api.cosh)
    degrees = _method(api.degrees)
    depth_to_space = _method(api.depth_to_space)
    diag = _method(api.diag)
    exp = _method(api.exp)
    expm1 = _method(api.expm1)
    fix = _method(api.fix)
    flip = _method(api.flip)
    floor = _method(api.floor)
    log = _method(api.log)
    log10 = _method(api.log10)
    log1p = _method(api.log1p)
    log2 = _method(api.log2)
    log_softmax = _method(api.log_softmax)
    max = _method(api.max)
    mean = _method(api.mean)
    min = _method(api.min)
    nanprod = _method(api.nanprod)
    nansum = _method(api.nansum)
    norm = _method(api.norm)
    one_hot = _method(api.one_hot)
    ones_like = _method(api.ones_like)
    pad = _method(api.pad)
    pick = _method(api.pick)
    prod = _method(api.prod)
    radians = _method(api.radians)
    rcbrt = _method(api.rcbrt)
    reciprocal = _method(api.reciprocal)
    relu = _method(api.relu)
    repeat = _method(api.repeat)
    reshape_like = _method(api.reshape_like)
    rint = _method(api.rint)
    round = _method(api.round)
    rsqrt = _method(api.rsqrt)
    shape_array = _method(api.shape_array)
    sigmoid = _method(api.sigmoid)
    sign = _method(api.sign)
    sin = _method(api.sin)
    sinh = _method(api.sinh)
    size_array = _method(api.size_array)
    slice = _method(api.slice)
    slice_axis = _method(api.slice_axis)
    slice_like = _method(api.slice_like)
    softmax = _method(api.softmax)
    softmin = _method(api.softmin)
    softsign = _method(api.softsign)
    sort = _method(api.sort)
    space_to_depth = _method(api.space_to_depth)
    split = _method(api.split)
    split_v2 = _method(api.split_v2)
    sqrt = _method(api.sqrt)
    square = _method(api.square)
    squeeze = _method(api.squeeze)
    sum = _method(api.sum)
    swapaxes = _method(api.swapaxes)
    take = _method(api.take)
    tan = _method(api.tan)
    tanh = _method(api.tanh)
    tile = _method(api.tile)
    topk = _method(api.topk)
    transpose = _method(api.transpose)
    trunc = _method(api.trunc)
    with_data = _method(with_data)
    zeros_like = _method(api.zeros_like)


def shape_argument(sizes: tuple[Any, ...], shape: Any) -> Any:
    """The shape that a method was given as `(2, 3)`, `((2, 3))` or `(shape=(2, 3))`."""
    if bool(sizes) == (shape is not None):
        raise InvalidArgument("give the shape once: by position or by keyword")
    return shape if not sizes else sizes[0] if len(sizes) == 1 else sizes
