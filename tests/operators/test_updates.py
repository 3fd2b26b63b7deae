import numpy as np
import pytest

import nbtensor as mx
import update_reference as reference
from nbtensor import nd
from update_reference import STEPS, initial_states, step

LAZY_BY_DEFAULT = {reference.sgd, reference.momentum, reference.adam, reference.adagrad, reference.row_adagrad}


@pytest.mark.parametrize("rule", STEPS, ids=lambda rule: rule.__name__)
@pytest.mark.parametrize("lazy", [None, True, False])
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("width,dtype", [(1, "float32"), (5, "float64"), (37, "float32")])
def test_row_sparse_steps_follow_the_rule(rule, lazy, stype, width, dtype):
    rng = np.random.default_rng(width)
    weight = rng.normal(size=(9, width)) * (np.arange(9) % 4 > 0)[:, None]
    expected = [weight, *initial_states(rule, weight.shape)]
    arrays = [nd.array(values, dtype=dtype).tostype(stype) for values in expected]
    options = {} if lazy is None else {"lazy_update": lazy}
    is_lazy = rule in LAZY_BY_DEFAULT or (rule is reference.ftrl and stype != "default") if lazy is None else lazy
    for rows in ([0, 3, 8], [], [3, 5]):
        grad = np.zeros_like(weight)
        grad[rows] = rng.normal(size=(len(rows), width))
        step(
            rule,
            nd,
            arrays[0],
            nd.array(grad, dtype=dtype).tostype("row_sparse"),
            *arrays[1:],
            out=arrays[0],
            **options,
        )
        touched = rows if is_lazy else slice(None)
        for values, new in zip(expected, rule(expected[0], grad, *expected[1:]), strict=True):
            values[touched] = new[touched]
    for array, values in zip(arrays, expected, strict=True):
        assert array.stype == stype
        np.testing.assert_allclose(array.asnumpy(), values, rtol=1e-4, atol=1e-5)


def test_a_full_step_covers_every_block_of_a_large_table():
    weight, rows = nd.ones((70_000, 32)), [5, 32_768, 32_769, 69_999]
    grad = nd.sparse.row_sparse_array((np.ones((4, 32), "f"), rows), shape=weight.shape)
    nd.sgd_update(weight, grad, lr=0.5, wd=1, lazy_update=False, out=weight)
    expected = np.full(weight.shape, 0.5)
    expected[rows] = 0
    np.testing.assert_array_equal(weight.asnumpy(), expected)


def test_without_out_the_weight_is_kept_and_a_refused_step_changes_nothing():
    weight, momentum = nd.ones(2), nd.zeros(2)
    assert nd.sgd_mom_update(weight, nd.ones(2), momentum, lr=1).asnumpy().tolist() == [0, 0]
    for grad, options in [(nd.ones(3), {"out": weight}), (nd.ones(2), {"out": nd.ones(3)})]:
        with pytest.raises(mx.MXNetError, match="shape"):
            nd.sgd_mom_update(weight, grad, momentum, lr=5, **options)
    assert weight.asnumpy().tolist() == [1, 1] and momentum.asnumpy().tolist() == [-1, -1]
