"""The kernels that move data, against NumPy. Small arrays take them too, in tiles and chunks of awkward sizes."""

import numpy as np
import pytest

from nbtensor_ops import cpu
from nbtensor_ops.cpu import memory
from nbtensor_ops.cpu.movement import padding, parts, runs

DTYPES = ["float32", "float64", "float16", "uint8", "int64"]
WITH_SLOW_NARROW_DTYPES = [
    pytest.param(name, marks=pytest.mark.slow if np.dtype(name).itemsize < 4 else ()) for name in DTYPES
]
SIZES = [1, 2, 3, 4, 5, 8, 15, 16, 17, 33, 70, 150]


@pytest.fixture(autouse=True)
def kernels_at_every_size(monkeypatch):
    monkeypatch.setattr(memory, "_WORTH_THREADS", 1)
    monkeypatch.setattr(memory, "_WORTH_TILES", 1)
    for module in (padding, parts, runs):
        monkeypatch.setattr(module, "GRAIN", 203)


def numbers(rng, shape, dtype):
    return rng.integers(1, 120, shape).astype(dtype)


def arrays(dtype, count=60):
    rng = np.random.default_rng(0)
    for _ in range(count):
        shape = rng.choice(SIZES, rng.integers(1, 7))
        while shape.prod() > 40_000:
            shape[rng.integers(len(shape))] = rng.integers(1, 4)
        yield rng, numbers(rng, shape, dtype)


def some_region(rng, shape, steps=(1, 1, 1, -1, 2, -3)):
    """Slices for some leading axes, and the same as ranges."""
    key = []
    for size in shape[: rng.integers(len(shape) - 1, len(shape) + 1)]:
        cut = range(rng.integers(0, size // 3 + 1), size - rng.integers(0, size // 3 + 1))[:: rng.choice(steps)]
        key.append(cut if rng.random() < 0.7 else range(size))
    return tuple(slice(span.start, span.stop if span.stop >= 0 else None, span.step) for span in key), tuple(key)


def squashed(rng, shape):
    return tuple(size if rng.random() < 0.6 else 1 for size in shape)[rng.integers(2) :]


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_transpose(dtype):
    for rng, x in arrays(dtype, 150):
        axes = tuple(rng.permutation(x.ndim).tolist())
        assert_same(cpu.transpose(x, axes), x.transpose(axes))


@pytest.mark.parametrize("dtype", DTYPES)
def test_broadcast_copy_and_fill(dtype):
    for rng, x in arrays(dtype):
        small = np.asarray(numbers(rng, squashed(rng, x.shape), dtype))
        assert_same(cpu.broadcast(small, x.shape), np.broadcast_to(small, x.shape))
        assert_same(cpu.copy(x), x)
        assert_same(cpu.full(x.shape, x.dtype, 7), np.full_like(x, 7))


@pytest.mark.parametrize("dtype", WITH_SLOW_NARROW_DTYPES)
def test_take_and_place_a_region(dtype):
    for rng, x in arrays(dtype, 100):
        key, region = some_region(rng, x.shape, (1,) if rng.random() < 0.4 else (1, 1, -1, -1, 2, -3))
        part = cpu.take_region(x, region)
        assert_same(part, x[key])
        expected = np.zeros_like(x)
        expected[key] = part
        assert_same(cpu.place_region(part, region, x.shape), expected)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", pytest.param("float16", marks=pytest.mark.slow)])
def test_put_a_region(dtype, accumulate):
    for rng, x in arrays(dtype):
        (key, region), expected = some_region(rng, x.shape), x.copy()
        source = np.asarray(numbers(rng, squashed(rng, x[key].shape) if rng.random() < 0.5 else x[key].shape, dtype))
        expected[key] = source + accumulate * x[key]
        cpu.put_region(x, region, source, accumulate)
        assert_same(x, expected)


def test_a_source_may_overlap_its_target():
    x = np.arange(5000, dtype="float32")
    cpu.assign(x[1:], x[:-1])
    assert_same(x[1:], np.arange(4999, dtype="float32"))
    expected = x + x[::-1]
    cpu.put_region(x, (range(4999, -1, -1),), x, True)
    assert_same(x, expected)


def test_a_source_that_does_not_fit_is_refused():
    x = np.zeros((4, 50), "float32")
    with pytest.raises(ValueError, match="cannot broadcast"):
        cpu.put_region(x, (range(4), range(40)), np.ones((2, 40), "float32"))
    assert not x.any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_join_and_split(dtype):
    for rng, x in arrays(dtype):
        axis = int(rng.integers(x.ndim))
        cuts = np.sort(rng.integers(0, x.shape[axis] + 1, rng.choice([0, 1, 2, 15, 16, 40])))
        expected = [part.copy() for part in np.split(x, cuts, axis)]
        found = cpu.prepare_split(x.shape, axis, [part.shape for part in expected], x.dtype)(x)
        for part, wanted in zip(found, expected, strict=True):
            assert_same(part, wanted)
        assert_same(cpu.concatenate(expected, axis), x)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("dtype", WITH_SLOW_NARROW_DTYPES)
def test_pad(dtype, mode):
    for rng, x in arrays(dtype, 40):
        widths = [
            tuple(np.minimum(rng.choice([0, 1, 2, 5, 20], 2), size - 1).tolist()) if rng.random() < 0.6 else (0, 0)
            for size in x.shape
        ]
        expected = np.pad(x, widths, mode, **({"constant_values": 3} if mode == "constant" else {}))
        assert_same(cpu.prepare_pad(x.shape, widths, mode, 3, x.dtype)(x), expected)


def test_integers_that_spell_nans_keep_their_bits():
    x = np.random.default_rng(0).integers(0x7F800001, 0x7FC00000, (37, 50)).astype("int32")
    assert_same(cpu.transpose(x, (1, 0)), x.T)
    assert_same(cpu.broadcast(x[:1, :1], x.shape), np.full_like(x, x[0, 0]))
    assert_same(cpu.prepare_pad(x.shape, [(1, 2), (3, 1)], "edge", 0, x.dtype)(x), np.pad(x, [(1, 2), (3, 1)], "edge"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_from_host_takes_any_layout(dtype):
    x = np.random.default_rng(0).standard_normal((20, 30, 7))
    unaligned = np.frombuffer(b" " + x.tobytes(), x.dtype, offset=1)
    for values in (x, x.T, np.asfortranarray(x), x[::2], x.astype(">f8"), x.astype(">f8").T, unaligned):
        assert_same(cpu.from_host(values, np.dtype(dtype)), values.astype(dtype))


def test_recycled_memory_is_cleared():
    for size in (100, 40_000, 700_001):
        cpu.full((size,), np.dtype("float32"), 1)
        assert not cpu.zeros((size,), np.dtype("float32")).any()


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_rows_longer_than_a_tile(monkeypatch, mode):
    for module in (padding, parts):
        monkeypatch.setattr(module, "GRAIN", 0)
    x, widths = np.arange(60_003, dtype="float32").reshape(3, -1), [(1, 2), (5000, 4500)]
    assert_same(cpu.prepare_pad(x.shape, widths, mode, 0, x.dtype)(x), np.pad(x, widths, mode))
    assert_same(cpu.concatenate([x, x[:, :1].copy(), x], 1), np.hstack([x, x[:, :1], x]))
    assert_same(cpu.take_region(x, (range(3), range(20_000, 3, -1))), x[:, :3:-1])
    assert_same(cpu.transpose(x, (1, 0)), x.T)
