"""The `check_*.py` files need `mx.gpu()`. `test_simulated.py` runs them on the simulator; name them for a real GPU."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.core.context import backend_of


@pytest.fixture
def gpu():
    """The backend of `mx.gpu()`. With no GPU this fails rather than skips."""
    from nbtensor_ops.cuda.kernel import KERNELS

    yield backend_of(mx.gpu())
    unlisted = [(kernel.function.__name__, key) for kernel in KERNELS for key in kernel if key not in kernel.served]
    assert unlisted == [], "these variants were launched, but the compiler's test does not know of them"


@pytest.fixture
def call(gpu):
    """Call a function of the backend on NumPy arrays, and give the result and the arguments as it left them."""

    def convert(value, kind, change):
        if isinstance(value, list) or type(value) is tuple:
            return type(value)(convert(item, kind, change) for item in value)
        return change(value) if isinstance(value, kind) else value

    def call(name, *arguments, written=False):
        arguments = convert(arguments, np.ndarray, lambda x: gpu.from_host(x, x.dtype))
        result = getattr(gpu, name)(*arguments)
        return convert(arguments if written else result, type(gpu.empty((0,), np.dtype("int64"))), gpu.to_host)

    return call
