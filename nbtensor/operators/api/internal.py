"""The operators that `nd._internal` and `sym._internal` both export."""

from nbtensor.core.op import BUILDERS
from nbtensor.operators.reductions.reduce import square_sum as _square_sum
from nbtensor.operators.sequence.recurrent import rnn_param_concat as _rnn_param_concat

# The names under which graphs save these operators.
_div_scalar = BUILDERS["_div_scalar"]
_equal_scalar = BUILDERS["_equal_scalar"]
_greater_equal_scalar = BUILDERS["_greater_equal_scalar"]
_greater_scalar = BUILDERS["_greater_scalar"]
_hypot_scalar = BUILDERS["_hypot_scalar"]
_lesser_equal_scalar = BUILDERS["_lesser_equal_scalar"]
_lesser_scalar = BUILDERS["_lesser_scalar"]
_logical_and_scalar = BUILDERS["_logical_and_scalar"]
_logical_or_scalar = BUILDERS["_logical_or_scalar"]
_logical_xor_scalar = BUILDERS["_logical_xor_scalar"]
_maximum_scalar = BUILDERS["_maximum_scalar"]
_minimum_scalar = BUILDERS["_minimum_scalar"]
_minus_scalar = BUILDERS["_minus_scalar"]
_mod_scalar = BUILDERS["_mod_scalar"]
_mul_scalar = BUILDERS["_mul_scalar"]
_not_equal_scalar = BUILDERS["_not_equal_scalar"]
_plus_scalar = BUILDERS["_plus_scalar"]
_power_scalar = BUILDERS["_power_scalar"]
_rdiv_scalar = BUILDERS["_rdiv_scalar"]
_rminus_scalar = BUILDERS["_rminus_scalar"]
_rmod_scalar = BUILDERS["_rmod_scalar"]
_rpower_scalar = BUILDERS["_rpower_scalar"]
_plus = BUILDERS["_plus"]
_minus = BUILDERS["_minus"]
_mul = BUILDERS["_mul"]
_div = BUILDERS["_div"]
_Plus = BUILDERS["_Plus"]
_Minus = BUILDERS["_Minus"]
_Mul = BUILDERS["_Mul"]
_Div = BUILDERS["_Div"]
_power = BUILDERS["_power"]
_maximum = BUILDERS["_maximum"]
_minimum = BUILDERS["_minimum"]
_mod = BUILDERS["_mod"]
_copy = BUILDERS["_copy"]
_zeros = BUILDERS["_zeros"]
_ones = BUILDERS["_ones"]
_arange = BUILDERS["_arange"]

__all__ = [
    "_Div", "_Minus", "_Mul", "_Plus", "_arange", "_copy", "_div", "_div_scalar", "_equal_scalar",
    "_greater_equal_scalar", "_greater_scalar", "_hypot_scalar", "_lesser_equal_scalar", "_lesser_scalar",
    "_logical_and_scalar", "_logical_or_scalar", "_logical_xor_scalar", "_maximum", "_maximum_scalar", "_minimum",
    "_minimum_scalar", "_minus", "_minus_scalar", "_mod", "_mod_scalar", "_mul", "_mul_scalar", "_not_equal_scalar",
    "_ones", "_plus", "_plus_scalar", "_power", "_power_scalar", "_rdiv_scalar", "_rminus_scalar", "_rmod_scalar",
    "_rnn_param_concat", "_rpower_scalar", "_square_sum", "_zeros",
]  # fmt: skip
