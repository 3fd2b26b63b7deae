"""The lists of `symbol_fp16` for bfloat16. It is only a way to store tables, so no operator computes in it."""

from nbtensor.extras.amp.lists.symbol_fp16 import CONDITIONAL_FP32_FUNCS as CONDITIONAL_FP32_FUNCS
from nbtensor.extras.amp.lists.symbol_fp16 import FP32_FUNCS as FP32_FUNCS
from nbtensor.extras.amp.lists.symbol_fp16 import LOSS_OUTPUT_FUNCTIONS as LOSS_OUTPUT_FUNCTIONS

BF16_FUNCS: list[str] = []
BF16_FP32_FUNCS: list[str] = []
BF16_USE_FP32_PARAMS: dict[str, list[str]] = {}
WIDEST_TYPE_CASTS: list[str] = []
