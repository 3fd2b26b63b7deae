"""Elementwise functions of two arrays, under the names that programs call them by."""

from typing import Any, Unpack

from nbtensor.core.array import T
from nbtensor.core.dispatch import apply, apply2
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.operators.elementwise import binary
from nbtensor.operators.elementwise.scalar import combine


@builds("elemwise_add", "_plus", "_Plus", "_add", "_grad_add")
def elemwise_add(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """The sum of two arrays of one shape."""
    return apply2(binary.ADD.strict, lhs, rhs, common)


@builds("elemwise_sub", "_minus", "_Minus", "_sub")
def elemwise_sub(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """The difference of two arrays of one shape."""
    return apply2(binary.SUB.strict, lhs, rhs, common)


@builds("elemwise_mul", "_mul", "_Mul")
def elemwise_mul(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """The product of two arrays of one shape."""
    return apply2(binary.MUL.strict, lhs, rhs, common)


@builds("elemwise_div", "_div", "_Div")
def elemwise_div(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """The quotient of two arrays of one shape."""
    return apply2(binary.DIV.strict, lhs, rhs, common)


@builds("broadcast_add", "broadcast_plus")
def broadcast_add(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs + rhs`, with broadcasting."""
    return apply2(binary.ADD, lhs, rhs, common)


@builds("broadcast_sub", "broadcast_minus")
def broadcast_sub(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs - rhs`, with broadcasting."""
    return apply2(binary.SUB, lhs, rhs, common)


@builds()
def broadcast_mul(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs * rhs`, with broadcasting."""
    return apply2(binary.MUL, lhs, rhs, common)


@builds()
def broadcast_div(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs / rhs`, with broadcasting."""
    return apply2(binary.DIV, lhs, rhs, common)


@builds()
def broadcast_mod(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs % rhs` (0 where `rhs` is), with broadcasting."""
    return apply2(binary.MOD, lhs, rhs, common)


@builds()
def broadcast_power(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs ** rhs`, with broadcasting."""
    return apply2(binary.POWER, lhs, rhs, common)


@builds()
def broadcast_maximum(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """The larger of each pair, with broadcasting."""
    return apply2(binary.MAXIMUM, lhs, rhs, common)


@builds()
def broadcast_minimum(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """The smaller of each pair, with broadcasting."""
    return apply2(binary.MINIMUM, lhs, rhs, common)


@builds()
def broadcast_hypot(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`sqrt(lhs**2 + rhs**2)`, with broadcasting."""
    return apply2(binary.HYPOT, lhs, rhs, common)


@builds()
def broadcast_equal(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs == rhs` as 0 or 1, with broadcasting."""
    return apply2(binary.EQUAL, lhs, rhs, common)


@builds()
def broadcast_not_equal(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs != rhs` as 0 or 1, with broadcasting."""
    return apply2(binary.NOT_EQUAL, lhs, rhs, common)


@builds()
def broadcast_greater(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs > rhs` as 0 or 1, with broadcasting."""
    return apply2(binary.GREATER, lhs, rhs, common)


@builds()
def broadcast_greater_equal(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs >= rhs` as 0 or 1, with broadcasting."""
    return apply2(binary.GREATER_EQUAL, lhs, rhs, common)


@builds()
def broadcast_lesser(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs < rhs` as 0 or 1, with broadcasting."""
    return apply2(binary.LESSER, lhs, rhs, common)


@builds()
def broadcast_lesser_equal(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """`lhs <= rhs` as 0 or 1, with broadcasting."""
    return apply2(binary.LESSER_EQUAL, lhs, rhs, common)


@builds()
def broadcast_logical_and(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """1 where both are non-zero, else 0, with broadcasting."""
    return apply2(binary.LOGICAL_AND, lhs, rhs, common)


@builds()
def broadcast_logical_or(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """1 where either is non-zero, else 0, with broadcasting."""
    return apply2(binary.LOGICAL_OR, lhs, rhs, common)


@builds()
def broadcast_logical_xor(lhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """1 where just one is non-zero, else 0, with broadcasting."""
    return apply2(binary.LOGICAL_XOR, lhs, rhs, common)


def add(lhs: Any, rhs: Any) -> Any:
    """`lhs + rhs`, for arrays, symbols or numbers."""
    return combine(binary.ADD, lhs, rhs)


def subtract(lhs: Any, rhs: Any) -> Any:
    """`lhs - rhs`, for arrays, symbols or numbers."""
    return combine(binary.SUB, lhs, rhs)


def multiply(lhs: Any, rhs: Any) -> Any:
    """`lhs * rhs`, for arrays, symbols or numbers."""
    return combine(binary.MUL, lhs, rhs)


def divide(lhs: Any, rhs: Any) -> Any:
    """`lhs / rhs`, for arrays, symbols or numbers."""
    return combine(binary.DIV, lhs, rhs)


def modulo(lhs: Any, rhs: Any) -> Any:
    """`lhs % rhs` (0 where `rhs` is), for arrays, symbols or numbers."""
    return combine(binary.MOD, lhs, rhs)


def power(base: Any, exp: Any) -> Any:
    """`base ** exp`, for arrays, symbols or numbers."""
    return combine(binary.POWER, base, exp)


def maximum(lhs: Any, rhs: Any) -> Any:
    """The larger of each pair, for arrays, symbols or numbers."""
    return combine(binary.MAXIMUM, lhs, rhs)


def minimum(lhs: Any, rhs: Any) -> Any:
    """The smaller of each pair, for arrays, symbols or numbers."""
    return combine(binary.MINIMUM, lhs, rhs)


def hypot(lhs: Any, rhs: Any) -> Any:
    """`sqrt(lhs**2 + rhs**2)`, for arrays, symbols or numbers."""
    return combine(binary.HYPOT, lhs, rhs)


def equal(lhs: Any, rhs: Any) -> Any:
    """`lhs == rhs` as 0 or 1, for arrays, symbols or numbers."""
    return combine(binary.EQUAL, lhs, rhs)


def not_equal(lhs: Any, rhs: Any) -> Any:
    """`lhs != rhs` as 0 or 1, for arrays, symbols or numbers."""
    return combine(binary.NOT_EQUAL, lhs, rhs)


def greater(lhs: Any, rhs: Any) -> Any:
    """`lhs > rhs` as 0 or 1, for arrays, symbols or numbers."""
    return combine(binary.GREATER, lhs, rhs)


def greater_equal(lhs: Any, rhs: Any) -> Any:
    """`lhs >= rhs` as 0 or 1, for arrays, symbols or numbers."""
    return combine(binary.GREATER_EQUAL, lhs, rhs)


def lesser(lhs: Any, rhs: Any) -> Any:
    """`lhs < rhs` as 0 or 1, for arrays, symbols or numbers."""
    return combine(binary.LESSER, lhs, rhs)


def lesser_equal(lhs: Any, rhs: Any) -> Any:
    """`lhs <= rhs` as 0 or 1, for arrays, symbols or numbers."""
    return combine(binary.LESSER_EQUAL, lhs, rhs)


def logical_and(lhs: Any, rhs: Any) -> Any:
    """1 where both are non-zero, else 0, for arrays, symbols or numbers."""
    return combine(binary.LOGICAL_AND, lhs, rhs)


def logical_or(lhs: Any, rhs: Any) -> Any:
    """1 where either is non-zero, else 0, for arrays, symbols or numbers."""
    return combine(binary.LOGICAL_OR, lhs, rhs)


def logical_xor(lhs: Any, rhs: Any) -> Any:
    """1 where just one is non-zero, else 0, for arrays, symbols or numbers."""
    return combine(binary.LOGICAL_XOR, lhs, rhs)


@builds("add_n", "ElementWiseSum")
def add_n(*args: T, num_args: int | None = None, **common: Unpack[Common]) -> T:
    """The sum of arrays of one shape. It is sparse if they all have one sparse storage type."""
    return apply(binary.AddN(num_args=binary.count_inputs("add_n", args, num_args)), args, common)
