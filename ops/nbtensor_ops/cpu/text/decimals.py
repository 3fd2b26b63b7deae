"""Decimal text to float64, rounded exactly as Python's `float` rounds it, or not at all."""

import functools
import math
from typing import Annotated, Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.language import Argument, Rows, inline
from nbtensor_ops.simd import load_word, lowest_bit

_EACH_BYTE = 0x0101010101010101
Text = Annotated[Any, Argument("uint8", 1)]

_ZERO, _PLUS, _MINUS, _E, _N, _A = b"0+-ena"
_LOWER_CASE = 0x20
_MAX_EXPONENT = 270  # beyond it, the partial products below could overflow or be subnormal
_EXACT_EXPONENT = 22
_HEAD_IS_FULL = 10**17


@functools.cache
def powers_of_ten() -> Buffer:
    """Each power as the nearest float64 and what that leaves over."""
    table = []
    for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1):
        top, bottom = 10 ** max(exponent, 0), 10 ** max(-exponent, 0)
        numerator, denominator = (top / bottom).as_integer_ratio()
        table.append((top / bottom, (top * denominator - numerator * bottom) / (bottom * denominator)))
    return np.array(table)


@inline
def is_digit(byte: int) -> bool:
    """Whether `byte` is an ASCII digit."""
    return (byte >= _ZERO) & (byte <= _ZERO + 9)


@inline
def read_digits(text: Text, at: int) -> tuple[int, int]:
    """The number that the digits from `at` spell, and the position after them. It is -1 for none or over 18."""
    start, number = at, 0
    while is_digit(text[at]):
        number, at = number * 10 + (text[at] - _ZERO), at + 1
    return (number if 0 < at - start <= 18 else -1), at


@inline
def read_varied_digits(text: Text, at: int) -> tuple[int, int]:
    """`read_digits` with no branch on the length, which would be mispredicted. It works on 8 bytes as one word."""
    if at + 8 > len(text):
        return read_digits(text, at)
    word = load_word(text, at) ^ _EACH_BYTE * _ZERO
    # Only a digit leaves the upper half of its byte clear, before and after adding 6. Carries reach only later bytes.
    length = lowest_bit((word | word + _EACH_BYTE * 6) & ~(_EACH_BYTE * 0x0F)) >> 3
    if not 0 < length < 8:
        return read_digits(text, at)
    word <<= 64 - 8 * length
    word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF
    word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF
    return (word * 10_000 + (word >> 32)) & 0xFFFFFFFF, at + length


@inline
def _halves(x: float) -> tuple[float, float]:
    """Two floats of 26 bits that sum to `x`, so that products of them are exact (Dekker)."""
    spread = x * (2.0**27 + 1)
    upper = spread - (spread - x)
    return upper, x - upper


@inline
def _scaled(head: int, tail: float, exponent: int, powers: Rows) -> float:
    """`(head + tail) * 10**exponent`, or -1 where twice the precision cannot settle the rounding."""
    high = float(head)
    if head <= 2**53 and abs(exponent) <= _EXACT_EXPONENT:  # exact operands, and one rounding
        power = powers[_MAX_EXPONENT + abs(exponent), 0]
        return high / power if exponent < 0 else high * power
    if abs(exponent) > _MAX_EXPONENT:
        return -1.0
    low = float(head - int(high)) + tail
    power, rest = powers[_MAX_EXPONENT + exponent, 0], powers[_MAX_EXPONENT + exponent, 1]
    product = high * power
    (a, b), (c, d) = _halves(high), _halves(power)
    correction = a * c - product + a * d + b * c + b * d + (high * rest + low * power)
    doubt = product * 2.0**-90
    value = product + (correction - doubt)
    return value if value == product + (correction + doubt) else -1.0


@inline
def read_number(text: Text, at: int, decimal_mark: int, powers: Rows) -> tuple[float, int]:
    """The number at `at` and the position after it, which is -1 if it is no number or a hard one.

    The text must end in a byte that no number holds.
    """
    is_negative = text[at] == _MINUS
    at += is_negative | (text[at] == _PLUS)
    start = at
    # The first 18 digits are the integer `head`, and the rest are the fraction `tail`.
    head, tail, weight, exponent = 0, 0.0, 0.1, 0
    while is_digit(text[at]):
        if head < _HEAD_IS_FULL:
            head = head * 10 + (text[at] - _ZERO)
        else:
            tail, weight, exponent = tail + (text[at] - _ZERO) * weight, weight * 0.1, exponent + 1
        at += 1
    if text[at] == decimal_mark:
        start, at = start + 1, at + 1
        while is_digit(text[at]):
            if head < _HEAD_IS_FULL:
                head, exponent = head * 10 + (text[at] - _ZERO), exponent - 1
            else:
                tail, weight = tail + (text[at] - _ZERO) * weight, weight * 0.1
            at += 1
        if at == start:
            return 0.0, -1
    elif at == start:
        is_nan = text[at] | _LOWER_CASE == _N and text[at + 1] | _LOWER_CASE == _A and text[at + 2] | _LOWER_CASE == _N
        return math.nan, (at + 3 if is_nan else -1)
    if text[at] | _LOWER_CASE == _E:
        sign = text[at + 1]
        written, at = read_digits(text, at + 1 + ((sign == _MINUS) | (sign == _PLUS)))
        if written < 0:
            return 0.0, -1
        exponent += -written if sign == _MINUS else written
    value = _scaled(head, tail, exponent, powers) if exponent or head >= _HEAD_IS_FULL else float(head)
    if value < 0:
        return 0.0, -1
    return (-value if is_negative else value), at
