"""The operators that `nd._internal` and `sym._internal` both export."""

from nbtensor.operators.reduce import square_sum as _square_sum

__all__ = [
    "_square_sum",
]  # fmt: skip
