"""The operator table on the GPU against the CPU: values, gradients, storage types and what stays on the device."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.core import fallback
from operator_table import all_cases, sparse_variants

TOLERANCE = {"float16": 3e-2, "float32": 2e-4, "float64": 1e-9}
MANUAL = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text()
ON_HOST = re.findall(r"`(\w+)`", MANUAL.partition("## What runs on the host")[2].partition("\n## ")[0])


def run(case, dtype, stypes, ctx):
    """Every output, gradient and input afterwards, and the operators that went through the host."""
    mx.random.seed(0)
    fallback._reported.clear()
    with ctx, warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".* computed on the host")
        arrays = case.arrays(dtype, stypes, ctx)
        outputs, grads = case.run(arrays)
    on_host = {str(item.message).split()[0] for item in caught if "on the host" in str(item.message)}
    return [*outputs, *grads, *arrays], on_host


def compare(case, dtype, stypes=None):
    (found, on_host), (expected, _) = run(case, dtype, stypes, mx.gpu()), run(case, dtype, stypes, mx.cpu())
    for name in on_host:
        assert re.sub("^(_random_|_sample_).*", r"\1", name) in ON_HOST, f"docs/gpu.md must list {name}"
    for got, want in zip(found, expected, strict=True):
        assert (got.stype, got.dtype, got.shape) == (want.stype, want.dtype, want.shape)
        assert got.ctx == mx.gpu()
        tolerance = max(TOLERANCE[dtype], TOLERANCE.get(np.dtype(got.dtype).name, 0)) * case.tolerance
        np.testing.assert_allclose(got.asnumpy().astype("f8"), want.asnumpy().astype("f8"), tolerance, tolerance)
        if got.stype != "default":
            got.check_format()
            np.testing.assert_array_equal(got.indices.asnumpy(), want.indices.asnumpy())


@pytest.mark.parametrize("case", all_cases(), ids=str)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_dense(gpu, case, dtype):
    compare(case, dtype)


@pytest.mark.parametrize("case,stypes", [variant[:2] for variant in sparse_variants()], ids=str)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_sparse(gpu, case, stypes, dtype):
    compare(case, dtype, stypes)
