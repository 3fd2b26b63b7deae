"""Has the build compile the elementwise kernels for the further modules of formulas too."""

from nbtensor_ops import activation_formulas, fused_formulas
from nbtensor_ops.cpu.elementwise import _binary, _unary
from nbtensor_ops.kernel import FLOATS

_unary.prebuilt += [(dtype, formula) for dtype in FLOATS for formula in activation_formulas.UNARY]
_binary.prebuilt += [(dtype, formula) for dtype in FLOATS for formula in activation_formulas.BINARY]
_binary.prebuilt += [(dtype, formula) for dtype in FLOATS for formula in fused_formulas.BINARY]
