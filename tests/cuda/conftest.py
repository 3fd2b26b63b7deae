"""The `check_*.py` files need `mx.gpu()`. `test_simulated.py` runs them on the simulator; name them for a real GPU."""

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
