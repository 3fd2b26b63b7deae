"""Random numbers against SplitMix64 in NumPy, which fixes what each seed gives."""

import numpy as np
import pytest

from nbtensor_ops import cpu, random_bits

KEY, COUNT = 2**63 - 12345, 20_003
DTYPES = [np.dtype("float32"), np.dtype("float64"), pytest.param(np.dtype("float16"), marks=pytest.mark.slow)]


def shares(count, digits):
    z = np.uint64(KEY) + np.arange(count, dtype="uint64") * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return ((z ^ z >> 31) >> 64 - digits) / 2.0**digits


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_draws(dtype):
    limits = np.finfo(dtype)
    uniform = shares(2 * COUNT, limits.nmant + 1)
    normal = np.sqrt(-2 * np.log(1 - uniform[::2])) * np.cos(2 * np.pi * uniform[1::2])
    np.testing.assert_array_equal(cpu.sample(random_bits.uniform, KEY, (COUNT,), dtype, 0, 1), uniform[:COUNT])
    got = cpu.sample(random_bits.normal, KEY, (COUNT,), dtype, 1, 0.5)
    np.testing.assert_allclose(got, 1 + normal / 2, 0, 8 * limits.eps)
    np.testing.assert_array_equal(cpu.dropout_mask(KEY, (COUNT,), dtype, 0.75), 4 * (shares(COUNT, 24) >= 0.75))
