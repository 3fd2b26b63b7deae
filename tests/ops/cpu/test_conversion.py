"""Conversions between dtypes, against NumPy and Python's exact numbers."""

import itertools
import math

import numpy as np
import pytest

from nbtensor_ops import cpu
from nbtensor_ops.cpu.movement import conversion

DTYPES = [np.dtype(name) for name in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u4", "u8")]
PAIRS = [
    pytest.param(*pair, id=f"{pair[0]}-{pair[1]}", marks=() if pair in conversion._PREBUILT else pytest.mark.slow)
    for pair in itertools.permutations(DTYPES, 2)
]


@pytest.fixture(autouse=True)
def kernels_at_every_size(monkeypatch):
    monkeypatch.setattr(conversion, "_WORTH_COMPILING", 0)


def edge_numbers(dtype):
    """The numbers of `dtype` around the limits of every integer dtype."""
    whole = [sign * 2**bits + by for sign in (1, -1) for bits in (0, 7, 8, 15, 24, 31, 32, 63, 64) for by in (-1, 0, 1)]
    if dtype.kind != "f":
        return np.array([n for n in whole if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max], dtype)
    with np.errstate(over="ignore"):
        x = np.array([*map(float, whole), np.nan, np.inf, -np.inf, -0.0, 1e-7, 1e-42, 1e300]).astype(dtype)
        return np.concatenate([x, np.nextafter(x, dtype.type(np.inf)), np.nextafter(x, dtype.type(-np.inf))])


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_a_cast_gives_what_numpy_does(source, target):
    usual = np.random.default_rng(0).uniform(0, 127, 40_003).astype(source)
    for x in (usual, np.concatenate([usual[:100], edge_numbers(source)]), usual[:0]):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(cpu.cast(x, target), x.astype(target), strict=True)


@pytest.mark.parametrize(("source", "target"), [pair for pair in PAIRS if pair.values[1].kind != "f"])
def test_exactly_the_numbers_that_fit_are_in_range(source, target):
    for position, number in enumerate(edge_numbers(source)):
        x = np.ones(37, source)
        x[position % 37] = number
        found = cpu.cast_in_range(x, target)
        if math.isfinite(number) and np.iinfo(target).min <= int(number) <= np.iinfo(target).max:
            assert found.tolist() == list(map(int, x))
        else:
            assert found is None, number


def test_float64_is_rounded_to_float16_once():
    halves = np.arange(0x7C00, dtype="uint16").view("float16").astype("float64")
    ties = (halves + np.append(halves[1:], 65536)) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        assert cpu.cast(x, np.dtype("float16")).tobytes() == x.astype("float16").tobytes()
