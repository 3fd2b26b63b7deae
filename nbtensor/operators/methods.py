"""The methods and Python operators that arrays and symbols share."""

from typing import Any, Self

from nbtensor.core.array import Value
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.operators import api, binary, unary
from nbtensor.operators.scalar import combine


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

    abs = api.abs
    arccos = api.arccos
    arccosh = api.arccosh
    arcsin = api.arcsin
    arcsinh = api.arcsinh
    arctan = api.arctan
    arctanh = api.arctanh
    argmax = api.argmax
    argmax_channel = api.argmax_channel
    argmin = api.argmin
    argsort = api.argsort
    broadcast_axes = api.broadcast_axes
    broadcast_like = api.broadcast_like
    broadcast_to = api.broadcast_to
    cbrt = api.cbrt
    ceil = api.ceil
    clip = api.clip
    cos = api.cos
    cosh = api.cosh
    degrees = api.degrees
    exp = api.exp
    expm1 = api.expm1
    fix = api.fix
    flip = api.flip
    floor = api.floor
    log = api.log
    log10 = api.log10
    log1p = api.log1p
    log2 = api.log2
    log_softmax = api.log_softmax
    max = api.max
    mean = api.mean
    min = api.min
    norm = api.norm
    one_hot = api.one_hot
    ones_like = api.ones_like
    pick = api.pick
    prod = api.prod
    radians = api.radians
    rcbrt = api.rcbrt
    reciprocal = api.reciprocal
    relu = api.relu
    repeat = api.repeat
    reshape_like = api.reshape_like
    rint = api.rint
    round = api.round
    rsqrt = api.rsqrt
    shape_array = api.shape_array
    sigmoid = api.sigmoid
    sign = api.sign
    sin = api.sin
    sinh = api.sinh
    size_array = api.size_array
    slice = api.slice
    slice_axis = api.slice_axis
    slice_like = api.slice_like
    softmax = api.softmax
    softsign = api.softsign
    sort = api.sort
    split = api.split
    split_v2 = api.split_v2
    sqrt = api.sqrt
    square = api.square
    squeeze = api.squeeze
    sum = api.sum
    swapaxes = api.swapaxes
    take = api.take
    tan = api.tan
    tanh = api.tanh
    tile = api.tile
    topk = api.topk
    transpose = api.transpose
    trunc = api.trunc
    zeros_like = api.zeros_like


def shape_argument(sizes: tuple[Any, ...], shape: Any) -> Any:
    """The shape that a method was given as `(2, 3)`, `((2, 3))` or `(shape=(2, 3))`."""
    if bool(sizes) == (shape is not None):
        raise InvalidArgument("give the shape once: by position or by keyword")
    return shape if not sizes else sizes[0] if len(sizes) == 1 else sizes
