"""Exported files, run in ONNX Runtime and compared with their blocks."""

import numpy as np
import onnxruntime

import nbtensor.onnx
import onnx
from nbtensor import gluon
from nbtensor.gluon.nesting import values_in


class Calling(gluon.Block):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def session_of(path):
    onnx.checker.check_model(str(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def parts_of(x):
    return [x.data.asnumpy(), x.indices.asnumpy(), x.indptr.asnumpy()] if x.stype == "csr" else [x.asnumpy()]


class Exported:
    """A block, or a function of arrays, and its file."""

    def __init__(self, block, example, folder):
        self.block, self.path = block if isinstance(block, gluon.Block) else Calling(block), folder / "net.onnx"
        nbtensor.onnx.export(self.block, example, self.path)
        self.session = session_of(self.path)
        self.shapes = [port.shape for port in self.session.get_inputs()]

    def run(self, *arrays):
        return self.session.run(
            None, {x.name: array for x, array in zip(self.session.get_inputs(), arrays, strict=True)}
        )

    def __call__(self, *inputs):
        return self.run(*[part for x in values_in(inputs) for part in parts_of(x)])

    def check(self, *inputs, tolerance=1e-5):
        for found, wanted in zip(self(*inputs), values_in(self.block(*inputs)), strict=True):
            if found.dtype.kind == "f":
                bound = max(tolerance, 4e-3 * (found.dtype == np.float16))
                np.testing.assert_allclose(found, wanted.asnumpy(), rtol=bound, atol=bound, strict=True)
            else:
                np.testing.assert_array_equal(found, wanted.asnumpy(), strict=True)
