"""Regions, joins, splits and borders on the device, against NumPy."""

import numpy as np
import pytest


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
