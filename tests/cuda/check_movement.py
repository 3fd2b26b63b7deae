"""Regions, joins, splits, borders, transposes and scattered sums on the device, against NumPy."""

import numpy as np
import pytest

from nbtensor_ops.cuda import memory, strided
from nbtensor_ops.cuda.kernel import _Launch
from nbtensor_ops.cuda.lookup import along
from nbtensor_ops.cuda.runtime.device import Device


def same(gpu, found, expected):
    np.testing.assert_array_equal(gpu.to_host(found), expected, strict=True)


def numbers(shape, dtype):
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_regions(gpu, dtype):
    x, region, key = numbers((4, 5, 3), dtype), (range(1, 3), range(4, -1, -2)), np.s_[1:3, ::-2]
    target = gpu.from_host(x, x.dtype)
    part, expected = gpu.prepare_take_region(x.shape, region, x.dtype)(target), np.zeros_like(x)
    same(gpu, part, x[key])
    expected[key] = x[key]
    same(gpu, gpu.place_region(part, region, x.shape), expected)
    gpu.put_region(target, region, part, True)
    same(gpu, target, x + expected)
    same(gpu, gpu.prepare_transpose(x.shape, (2, 0, 1), x.dtype)(target), (x + expected).transpose(2, 0, 1))


@pytest.mark.parametrize("shape", [(4, 5, 3), (0, 2, 2)])
@pytest.mark.parametrize("axis", range(3))
def test_join_and_split(gpu, shape, axis):
    x = numbers(shape, "f4")
    expected = np.split(x, [1, 1], axis)
    layout = shape, axis, [part.shape for part in expected], x.dtype
    parts = gpu.prepare_split(*layout)(gpu.from_host(x, x.dtype))
    for part, wanted in zip(parts, expected, strict=True):
        same(gpu, part, wanted)
    same(gpu, gpu.prepare_join(*layout)(*parts), x)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("widths", [[(0, 0), (1, 2), (3, 0)], [(1, 1), (0, 2), (0, 0)]])
def test_pad(gpu, mode, widths):
    x = numbers((2, 3, 4), "f4")
    found = gpu.prepare_pad(x.shape, widths, mode, 0, x.dtype)(gpu.from_host(x, x.dtype))
    same(gpu, found, np.pad(x, widths, mode))


def launches_of(monkeypatch, kernel):
    """A list that grows with each launch of `kernel`."""
    launches, call = [], _Launch.__call__

    def counted(launch, *arguments):
        launches.extend([launch] * (launch.variant.function is kernel.function))
        call(launch, *arguments)

    monkeypatch.setattr(_Launch, "__call__", counted)
    return launches


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_transposes_go_through_tiles(gpu, monkeypatch, dtype):
    side, tiled = gpu.device.block, launches_of(monkeypatch, strided._copy_tiles)
    cases = [
        ((2 * side + 1, side + 3), (1, 0)),
        ((4 * side - 1, 3), (1, 0)),
        ((3, 5 * side + 1), (1, 0)),
        ((side - 1, 2, side - 2), (2, 1, 0)),
        ((2, side, side - 1, 16 // np.dtype(dtype).itemsize), (0, 2, 1, 3)),
    ]
    for shape, axes in cases:
        x = numbers(shape, dtype)
        same(gpu, gpu.transpose(gpu.from_host(x, x.dtype), axes), x.transpose(axes))
    assert len(tiled) == len(cases)


@pytest.mark.parametrize("shape", [(65, 33), (257, 7), (7, 257), (15, 130)])
def test_tiles_of_each_shape_in_the_blocks_of_a_real_gpu(gpu, monkeypatch, shape):
    monkeypatch.setattr(gpu.device, "block", Device.block)
    monkeypatch.setattr(gpu.device, "warp", Device.warp)
    x, tiled = np.arange(np.prod(shape)).reshape(shape), launches_of(monkeypatch, strided._copy_tiles)
    same(gpu, gpu.transpose(gpu.from_host(x, x.dtype), (1, 0)), x.T)
    assert len(tiled) == 1


def test_random_strided_views_are_copied(gpu, monkeypatch):
    rng, tiled = np.random.default_rng(0), launches_of(monkeypatch, strided._copy_tiles)
    for _ in range(25):
        sizes = [*rng.integers(gpu.device.warp, 3 * gpu.device.warp, 2), *rng.integers(1, 3, rng.integers(3))]
        x = numbers(rng.permutation(sizes), "f4")
        view = x[tuple(slice(rng.integers(size // 4 + 1), None) for size in x.shape)][:: rng.choice([1, -1])]
        view = view.transpose(rng.permutation(x.ndim))
        walk = (view.ctypes.data - x.ctypes.data) // 4, [stride // 4 for stride in view.strides]
        same(gpu, gpu.device.run(memory.gathered, gpu.from_host(x, x.dtype), view.shape, walk), view)
    assert 0 < len(tiled) < 25


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "?"])
@pytest.mark.parametrize("outer,inner", [(1, 1), (2, 2)])
def test_long_lines_are_added_in_parallel_and_with_no_wait(gpu, monkeypatch, dtype, outer, inner):
    rng, shape = np.random.default_rng(0), (outer, 2 * gpu.device.span**2 + 3, inner)
    positions = rng.choice([-1, 0, 2, 4], shape, p=[0.1, 0.1, 0.7, 0.1])
    values, target = rng.integers(-1, 2, shape).astype(dtype), numbers((outer, 5, inner), dtype)
    buffers = [gpu.from_host(x, x.dtype) for x in (target, values, positions)]
    with monkeypatch.context() as patch:
        by_line = launches_of(patch, along._add_along)
        for wait in ("download", "synchronize"):
            patch.setattr(gpu.device, wait, None)
        gpu.add_along(*buffers, 1)
    lines, _, columns = np.indices(shape)
    np.add.at(target, tuple(index[positions >= 0] for index in (lines, positions, columns)), values[positions >= 0])
    same(gpu, buffers[0], target)
    assert by_line == []
