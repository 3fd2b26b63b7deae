"""Every module of `contrib` can be imported, and those that nbtensor lacks cannot be used."""

import subprocess
import sys

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.contrib._stand_ins import MODULES

IMPORTS = """
import LIB.contrib.amp.lists.symbol_fp16
import LIB.contrib.ndarray, LIB.contrib.symbol as symbol
import LIB.contrib.amp.lists.symbol_bf16, LIB.contrib.amp.loss_scaler, LIB.contrib.text.embedding, LIB.contrib.io
from LIB.contrib.amp import amp
assert amp._amp_initialized is False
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
        (lambda: mx.contrib.tensorrt.get_use_fp16(), "tensorrt.get_use_fp16"),
        (lambda: mx.contrib.quantization.quantize_net(None, quantized_dtype="auto"), "quantization.quantize_net"),
        (lambda: type("Mine", (mx.contrib.autograd.TrainingStateScope,), {})(), "autograd.TrainingStateScope"),
        (lambda: mx.contrib.tensorboard.LogMetricsCallback.prefix, "tensorboard.LogMetricsCallback"),
        (lambda: mx.contrib.quantization.anything, "quantization"),
    ],
)
def test_using_one_says_what_is_lacking(use, name):
    with pytest.raises((mx.MXNetError, AttributeError), match=f"MXNet has mxnet.contrib.{name}, but nbtensor"):
        use()


def test_a_data_loader_feeds_a_module_in_batches_of_one_size():
    dataset = mx.gluon.data.ArrayDataset(np.arange(14).reshape(7, 2), np.arange(7))
    batches = mx.contrib.io.DataLoaderIter(mx.gluon.data.DataLoader(dataset, 5))
    assert (batches.provide_data, batches.provide_label) == ([("data", (5, 2))], [("softmax_label", (5,))])
    found = [(batch.label[0].asnumpy().tolist(), batch.pad) for batch in batches]
    assert found == [([0, 1, 2, 3, 4], 0), ([5, 6, 5, 6, 5], 3)]
    module = mx.mod.Module(mx.sym.var("data") + 1, label_names=None)
    module.bind(batches.provide_data, for_training=False)
    module.init_params()
    predictions = module.predict(batches)
    assert (predictions.dtype, predictions.asnumpy().ravel().tolist()) == (np.float32, [*range(1, 15)])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([], "no batch"), ([(2,)], "a pair"), ([(2, 3)], "labels of shape"), ([(1, 1), (2, 2)], "more")],
)
def test_a_loader_that_does_not_fit_is_refused(sizes, message):
    with pytest.raises(mx.MXNetError, match=message):
        list(mx.contrib.io.DataLoaderIter([[*map(mx.nd.ones, batch)] for batch in sizes]))
