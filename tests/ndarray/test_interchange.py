"""Sharing CPU arrays with NumPy through DLPack."""

import gc
import types

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 2)])
def test_memory_is_shared_both_ways(dtype, shape):
    source = np.zeros(shape, dtype)
    x = nd.from_dlpack(source)
    back = np.from_dlpack(x)
    source[...] = 1
    assert (x.shape, x.dtype, x.ctx) == (shape, np.dtype(dtype), mx.cpu())
    np.testing.assert_array_equal(back, source, strict=True)


@pytest.mark.parametrize("export", [nd.to_dlpack_for_read, nd.NDArray.to_dlpack_for_write])
def test_a_capsule_keeps_its_memory_and_is_used_once(export):
    x = nd.arange(6).reshape(3, 2)
    capsule = export(x[1:])
    y = nd.from_dlpack(capsule)
    y += 10
    assert x.asnumpy().ravel().tolist() == [0, 1, 12, 13, 14, 15]
    del x
    gc.collect()
    nd.zeros((3, 2))
    assert y.asnumpy().ravel().tolist() == [12, 13, 14, 15]
    with pytest.raises(ValueError, match="used already"):
        nd.from_dlpack(capsule)


def test_strided_and_read_only_memory_is_copied():
    source = np.arange(6.0).reshape(2, 3)
    frozen = source.view()
    frozen.flags.writeable = False
    for view in (source.T, source[:, ::-1], frozen):
        x = nd.from_dlpack(view)
        x += 1
        np.testing.assert_array_equal(x.asnumpy(), view + 1)


def test_a_capsule_for_writing_counts_as_a_write():
    x, factor = nd.ones(2), nd.ones(2)
    x.attach_grad()
    with autograd.record():
        y = x * factor
    nd.to_dlpack_for_write(factor)
    with pytest.raises(mx.base.MXNetError, match="modified in place"):
        y.backward()


def test_from_numpy_shares_and_freezes_or_copies():
    source = np.zeros(3)
    copied, shared, again = nd.from_numpy(source, zero_copy=False), nd.from_numpy(source), nd.from_numpy(source)
    shared += 1
    assert not source.flags.writeable and shared.dtype == np.float64
    assert (source.sum(), copied.sum().asscalar(), again.sum().asscalar()) == (3, 0, 3)
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    nd.from_numpy(frozen)[:] = 1
    assert not frozen.any()


def test_what_cannot_be_shared_is_refused():
    sparse, strided = nd.ones((2, 2)).tostype("csr"), np.ones((2, 3)).T
    elsewhere = types.SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (10, 0))
    for call, argument, error, cause in [
        (np.from_dlpack, sparse, BufferError, "csr"),
        (nd.to_dlpack_for_read, sparse, ValueError, "dense"),
        (nd.to_dlpack_for_write, [1], TypeError, "NDArray"),
        (nd.from_dlpack, [1], TypeError, "neither"),
        (nd.from_dlpack, elsewhere, ValueError, "device type 10"),
        (nd.from_dlpack, np.ones(2, complex), TypeError, "unsupported dtype"),
        (nd.from_numpy, strided, ValueError, "C-contiguous"),
        (nd.from_numpy, np.ones(2, np.dtype("f4").newbyteorder()), ValueError, "byte order"),
        (nd.from_numpy, [1], TypeError, "NumPy array"),
    ]:
        with pytest.raises(error, match=cause):
            call(argument)
    assert strided.flags.writeable and not hasattr(nd.ones(2), "__cuda_array_interface__")
