"""Every case of the operator table gives the same results hybridized as imperatively."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.gluon import nn
from operator_table import all_cases, sparse_variants

VARIANTS = [(case, None) for case in all_cases()] + [variant[:2] for variant in sparse_variants()]


@pytest.mark.parametrize("case,stypes", VARIANTS, ids=lambda x: "-".join(x) if isinstance(x, tuple) else str(x))
def test_hybridized_equals_imperative(case, stypes):
    block, results = nn.HybridLambda(case.call), []
    block.hybridize()
    for call in (None, block, block):  # the last call finds its graph in the cache
        mx.random.seed(0)
        outputs, grads = case.run(case.arrays("float64", stypes), call)
        results.append([*outputs, *grads])
    for want, *hybridized in zip(*results, strict=True):
        for got in hybridized:
            assert (got.shape, got.dtype, got.stype) == (want.shape, want.dtype, want.stype)
            np.testing.assert_allclose(got.asnumpy(), want.asnumpy(), rtol=1e-9, atol=1e-12)
