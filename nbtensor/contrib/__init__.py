"""`contrib`: `amp`, `io` and `text`, the old paths of `nd.contrib` and `sym.contrib`, and stand-ins for the rest."""

import sys
from typing import TYPE_CHECKING

from nbtensor.contrib import io
from nbtensor.contrib._stand_ins import stand_in
from nbtensor.missing import explain_missing
from nbtensor.ndarray import contrib as ndarray
from nbtensor.symbol import contrib as symbol

if TYPE_CHECKING:  # loaded on first use
    from nbtensor.extras import amp, text

nd, sym = ndarray, symbol
sys.modules.update({f"{__name__}.ndarray": ndarray, f"{__name__}.symbol": symbol})

autograd = stand_in("autograd")
onnx = stand_in("onnx")
quant = quantization = stand_in("quantization")
svrg_optimization = stand_in("svrg_optimization")
tensorboard = stand_in("tensorboard")
tensorrt = stand_in("tensorrt")

__all__ = [
    "amp", "autograd", "io", "nd", "ndarray", "onnx", "quant", "quantization", "svrg_optimization", "sym", "symbol",
    "tensorboard", "tensorrt", "text",
]  # fmt: skip

explain_missing(__name__)
