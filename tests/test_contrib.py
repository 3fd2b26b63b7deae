"""The modules of `contrib` that nbtensor lacks can be imported, but not used."""

import subprocess
import sys

import pytest

import nbtensor as mx
from nbtensor.contrib._stand_ins import MODULES

IMPORTS = """
import LIB.contrib.amp.lists.symbol_fp16
import LIB.contrib.ndarray, LIB.contrib.symbol as symbol
from LIB.contrib.amp import amp
from LIB.contrib import onnx as onnx_mxnet, text
from LIB.contrib.quantization import *
from LIB.contrib.svrg_optimization.svrg_module import SVRGModule
from LIB.contrib import *
import importlib, LIB as mx

class Mine(SVRGModule):
    pass

assert quantize_model is mx.contrib.quant.quantize_model and symbol is mx.sym.contrib
for name in %r:
    assert importlib.import_module("LIB.contrib." + name).__name__ == "nbtensor.contrib." + name
"""


@pytest.mark.parametrize("library", ["nbtensor", "mxnet"])
def test_every_form_of_import_works(library):
    program = "import nbtensor; nbtensor.install_as_mxnet()" + (IMPORTS % list(MODULES)).replace("LIB", library)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: mx.contrib.amp.init(), "amp.init"),
        (lambda: mx.contrib.quantization.quantize_net(None, quantized_dtype="auto"), "quantization.quantize_net"),
        (lambda: type("Mine", (mx.contrib.text.vocab.Vocabulary,), {})(), "text.vocab.Vocabulary"),
        (lambda: list(mx.contrib.amp.lists.symbol_fp16.FP16_FUNCS), "amp.lists.symbol_fp16.FP16_FUNCS"),
        (lambda: mx.contrib.io.DataLoaderIter.reset, "io.DataLoaderIter"),
        (lambda: mx.contrib.amp.anything, "amp"),
    ],
)
def test_using_one_says_what_is_lacking(use, name):
    with pytest.raises((mx.MXNetError, AttributeError), match=f"MXNet has mxnet.contrib.{name}, but nbtensor"):
        use()
