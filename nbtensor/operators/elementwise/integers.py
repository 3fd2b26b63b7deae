"""Formulas on integers, which give the exact answer or an error.

The exceptions are those that programs rely on: a quotient is cut off, and sums and products of 64-bit integers and
of uint32 wrap around, as hash functions need.
"""

import numpy as np

from nbtensor.core.arguments import FLOAT64, INT64, DType
from nbtensor.core.context import Backend
from nbtensor.core.errors import InvalidArgument
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.language import Formula

_ROUNDINGS = {formulas.round_half_away, formulas.round_half_down, formulas.floor, formulas.ceil, formulas.trunc}
_DIVISIONS = {formulas.divide, formulas.modulo}
_GROWING = {
    *(formulas.add, formulas.subtract, formulas.multiply, formulas.divide),
    *(formulas.negative, formulas.absolute, formulas.square),
}
_EXACT_IN_FLOAT64 = 2**53


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest number of an integer or bool dtype."""
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def must_not_wrap(dtype: DType) -> bool:
    """Whether arithmetic on `dtype` is checked for overflow. int64 holds every sum and product of these."""
    return dtype.kind in "iu" and dtype.itemsize < 8 and dtype != np.uint32


def needs_checks(formula: Formula, dtype: DType) -> bool:
    """Whether `formula` on `dtype` takes more than its own kernel."""
    if dtype.kind == "f":
        return False
    is_plain = formula in formulas.FOR_INTEGERS and formula not in _DIVISIONS
    return not is_plain or (formula in _GROWING and must_not_wrap(dtype))


def _extremes(backend: Backend, values: Buffer) -> tuple[float, float]:
    if not isinstance(values, np.ndarray):  # so that only two numbers leave the device
        flat = values.reshape(values.size)
        ends = [backend.reduce(formula, flat, (0,)).reshape(1) for formula in (formulas.minimum, formulas.maximum)]
        values = backend.to_host(backend.concatenate(ends, 0))
    host = np.asarray(values)
    return host.min().item(), host.max().item()


def narrowed(backend: Backend, values: Buffer, dtype: DType, what: str, cure: str) -> Buffer:
    """`values` in an integer dtype, without their fractions. A number that it cannot hold is an error."""
    low, high = limits(dtype)
    for number in _extremes(backend, values) if values.size else ():
        if not low - 1 < number < high + 1:
            raise InvalidArgument(f"{what} {number}, which does not fit in the integer dtype {dtype}; {cure}")
    return backend.cast(values, dtype)


def fitted_result(backend: Backend, values: Buffer, dtype: DType, name: str) -> Buffer:
    """`narrowed` for what the operator `name` has computed in a wider dtype."""
    return narrowed(backend, values, dtype, f"overflow: {name} gives", "cast the inputs to a wider dtype first")


def _count_nonzero(backend: Backend, values: Buffer) -> int:
    return len(backend.nonzero_rows(values.reshape(values.size)))


def _in_memory(backend: Backend, operand: Buffer) -> Buffer:
    """An operand as a real buffer. On a GPU, a number travels with the launch instead."""
    return operand if operand.shape else backend.binary(formulas.add, operand, backend.zeros((1,), operand.dtype))


def _through_floats(backend: Backend, formula: Formula, operands: tuple[Buffer, ...]) -> Buffer:
    function, dtype, name = backend.unary if len(operands) == 1 else backend.binary, operands[0].dtype, formula.__name__
    real = function(formula, *[backend.cast(x, FLOAT64) for x in operands])
    if _count_nonzero(backend, backend.binary(formulas.not_equal, real, backend.unary(formulas.trunc, real))):
        raise InvalidArgument(f"{name} of these integers is not a whole number; cast them to a floating-point dtype")
    result = fitted_result(backend, real, dtype, name)
    if dtype.itemsize < 8 or not real.size or max(map(abs, _extremes(backend, real))) < _EXACT_IN_FLOAT64:
        return result
    if formula is not formulas.power:
        raise InvalidArgument(f"{name} cannot give integers above 2**53 exactly; cast them to a floating-point dtype")
    base, exponent = (backend.to_host(_in_memory(backend, x)) for x in operands)
    exact = np.power(base, np.abs(exponent))  # only 1 and -1 can have a negative exponent here
    return backend.from_host(exact.reshape(real.shape), dtype)


def evaluate_checked(backend: Backend, formula: Formula, *operands: Buffer) -> Buffer:
    """`formula` of one or two buffers of an integer or bool dtype."""
    function, dtype = backend.unary if len(operands) == 1 else backend.binary, operands[0].dtype
    if formula in _ROUNDINGS:  # nothing to round, and float64 would lose the low bits of an int64
        return backend.copy(operands[0])
    if formula not in formulas.FOR_INTEGERS:
        return _through_floats(backend, formula, operands)
    if formula in _DIVISIONS and operands[0].size:
        divisor = _in_memory(backend, backend.cast(operands[1], INT64))
        if _count_nonzero(backend, divisor) < divisor.size:
            raise InvalidArgument("integer division by zero; cast the inputs to a floating-point dtype to get inf")
    if formula in _GROWING and must_not_wrap(dtype):
        wide = function(formula, *[backend.cast(x, INT64) for x in operands])
        return fitted_result(backend, wide, dtype, formula.__name__)
    return function(formula, *operands)
