"""What holds of the CUDA backend with no GPU, simulator or extra."""

import inspect
import os
import subprocess
import sys
import types

import numpy as np
import pytest

from nbtensor_ops import cpu, cuda
from nbtensor_ops.backend import Backend
from nbtensor_ops.cuda.runtime import backend
from nbtensor_ops.cuda.runtime.buffer import Buffer


def signatures(package):
    functions = {name: value for name, value in vars(package).items() if inspect.isfunction(value)}
    return {
        name: [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for name, function in functions.items()
    }


def test_the_backends_have_the_functions_of_the_interface_and_no_others():
    declared = {name: parameters[1:] for name, parameters in signatures(Backend).items() if name[0] != "_"}
    assert signatures(cuda) == signatures(cpu) == declared


def test_without_a_gpu_the_error_says_what_to_install_and_nothing_heavy_is_imported():
    program = """if True:
        import sys, nbtensor as mx
        assert "nbtensor_ops.cuda" not in sys.modules
        assert mx.context.num_gpus() == 0
        try:
            mx.nd.ones(2, mx.gpu())
        except mx.base.MXNetError as error:
            print(error)
        assert not {"numba", "llvmlite", "cupy", "cuda.bindings"} & set(sys.modules)
    """
    hidden = {**os.environ, "NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", program], env=hidden, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "cannot use gpu(0)" in result.stdout and 'pip install "nbtensor[cuda]"' in result.stdout


@pytest.mark.parametrize(
    "version,status,capabilities,count,reason",
    [
        (12040, 0, [(9, 0)], 0, "only CUDA 12.4"),
        (13000, 100, [(9, 0)], 0, "error 100"),
        (13010, 0, [(7, 5), (12, 0)], 2, "2 GPU"),
        (13000, 0, [(7, 0)], 0, "GPU 0 is too old: its compute capability is 7.0, below 7.5"),
        (13000, 0, [(8, 0), (6, 1)], 1, "GPU 1 is too old: its compute capability is 6.1"),
        (13000, 0, [(6, 1), (8, 0)], 0, "hide it with CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_the_driver_says_is_passed_on(monkeypatch, version, status, capabilities, count, reason):
    def answer(reference, value):
        reference._obj.value = value
        return 0

    driver = types.SimpleNamespace(
        cuDriverGetVersion=lambda out: answer(out, version),
        cuInit=lambda _: status,
        cuDeviceGetCount=lambda out: answer(out, len(capabilities)),
        cuDeviceGet=answer,
        cuDeviceGetAttribute=lambda out, attribute, device: answer(out, capabilities[device.value][attribute - 75]),
    )
    monkeypatch.setattr(backend.ctypes, "CDLL", lambda _: driver)
    found, why = backend._ask_driver()
    assert found == count and reason in why


def test_a_buffer_offers_views_and_nothing_else():
    x = Buffer(None, 1024, (5, 2, 3), np.dtype("float32"))
    assert (x[1:-1].shape, x[1:-1].address, x[4:2].shape) == ((3, 2, 3), 1048, (0, 2, 3))
    assert x.reshape(-1, 3).shape == x.reshape((10, 3)).shape == (10, 3)
    for misuse in (
        lambda: x[0],
        lambda: x[::2],
        lambda: x[:, 1],
        lambda: x + x,
        lambda: np.asarray(x),
        lambda: list(x),
    ):
        with pytest.raises(TypeError):
            misuse()
    with pytest.raises(ValueError, match="cannot view"):
        x.reshape(7, -1)
