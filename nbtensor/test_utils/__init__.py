"""Helpers for testing models and operators of your own, and for fetching the data of MXNet's examples."""

import numpy as np

from nbtensor.core.context import Context, current_context, num_gpus
from nbtensor.missing import explain_missing
from nbtensor.test_utils.checks import (
    check_consistency,
    check_numeric_gradient,
    check_symbolic_backward,
    check_symbolic_forward,
    numeric_grad,
)
from nbtensor.test_utils.comparisons import (
    almost_equal,
    assert_allclose,
    assert_almost_equal,
    assert_exception,
    same,
    same_array,
)
from nbtensor.test_utils.data import DummyIter, get_cifar10, get_mnist, get_mnist_iterator, get_mnist_ubyte
from nbtensor.test_utils.fetching import download, download_model, get_bz2_data, get_zip_data
from nbtensor.test_utils.sampling import rand_ndarray, rand_shape_2d, rand_shape_3d, rand_shape_nd, rand_sparse_ndarray

__all__ = [
    "DummyIter", "almost_equal", "assert_allclose", "assert_almost_equal", "assert_exception", "check_consistency",
    "check_numeric_gradient", "check_symbolic_backward", "check_symbolic_forward", "default_context", "default_dtype",
    "download", "download_model", "get_bz2_data", "get_cifar10", "get_mnist", "get_mnist_iterator", "get_mnist_ubyte",
    "get_zip_data", "list_gpus", "numeric_grad", "rand_ndarray", "rand_shape_2d", "rand_shape_3d", "rand_shape_nd",
    "rand_sparse_ndarray", "same", "same_array", "set_default_context",
]  # fmt: skip


def default_context() -> Context:
    """The context that tests run on: the current one."""
    return current_context()


def list_gpus() -> range:
    """The ids of the usable GPUs."""
    return range(num_gpus())


def set_default_context(ctx: Context) -> None:
    """Make `ctx` the current context of this thread."""
    Context.default_ctx = ctx  # type: ignore[assignment]


def default_dtype() -> type[np.float32]:
    """The dtype that tests use."""
    return np.float32


explain_missing(__name__)
