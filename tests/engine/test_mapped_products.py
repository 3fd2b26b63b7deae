"""The generated kernel for the product of a CSR matrix and a function of tables, and compiled steps that use it."""

import numpy as np
import pytest
import scipy.sparse

import nbtensor as mx
from nbtensor import autograd, gluon, nd

HEIGHT = 1500

# Each takes `nd` or NumPy, two tables, a table of one column, and a row.
FUNCTIONS = {
    "square": lambda F, v, w, column, row: F.square(v),
    "mixed": lambda F, v, w, column, row: (v * row + 2 / F.exp(w)) * F.tanh(column),
    "sum": lambda F, v, w, column, row: F.exp(v * w).sum(axis=1, keepdims=True),
    "slices": lambda F, v, w, column, row: v[:, 1:] * w[:, :1] + column,
    "clipped": lambda F, v, w, column, row: F.clip(column, -0.5, 0.5),
    # These have no generated kernel.
    "sliced result": lambda F, v, w, column, row: F.square(v)[:, :1] * w,
    "sum in between": lambda F, v, w, column, row: v * F.square(v).sum(axis=1, keepdims=True),
    "every other column": lambda F, v, w, column, row: F.square(v[:, ::2]),
}
GENERATED = [*FUNCTIONS][:5]
slow = pytest.mark.slow


def parameter(name, values, **options):
    made = gluon.Parameter(name, shape=values.shape, dtype=values.dtype, **options)
    made.initialize(mx.init.Zero())
    made.set_data(nd.array(values, dtype=values.dtype))
    return made


def matrix(rng, dtype):
    """It has an empty row, and one that is longer than a block of a sum."""
    dense = rng.normal(size=(9, HEIGHT)) * (rng.random((9, HEIGHT)) < 0.01)
    dense[2], dense[5] = 0, rng.normal(size=HEIGHT)
    return scipy.sparse.csr_matrix(dense.astype(dtype))


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        *[(name, 19, "float32") for name in FUNCTIONS],
        *[
            pytest.param(name, *kind, marks=slow)
            for name in GENERATED[:3]
            for kind in ((32, "float32"), (3, "float64"))
        ],
    ],
)
def test_the_product_is_scipys(name, width, dtype):
    rng = np.random.default_rng(width)
    values = [rng.normal(0, 0.5, shape).astype(dtype) for shape in [(HEIGHT, width)] * 2 + [(HEIGHT, 1), (width,)]]
    params = [parameter(f"p{at}", each, grad_req="null") for at, each in enumerate(values)]
    bias = parameter("bias", np.zeros(1, dtype))

    def loss(x):
        return bias.data().copy(), nd.dot(x, FUNCTIONS[name](nd, *[each.data() for each in params]))

    step = gluon.Trainer([bias], "sgd").compile(loss)
    for x in (matrix(rng, dtype), matrix(rng, dtype), scipy.sparse.csr_matrix((9, HEIGHT), dtype=dtype)):
        want = x.astype("float64") @ FUNCTIONS[name](np, *[each.astype("float64") for each in values])
        got = step(nd.array(x, dtype=dtype), batch_size=1)[1].asnumpy()
        np.testing.assert_allclose(got, want, 0, 200 * np.finfo(dtype).eps * abs(want).max(initial=1))
    assert ("From Python: mapped_dot" not in step.explain()) == (name in GENERATED)


@pytest.mark.parametrize("stype", [pytest.param("default", marks=slow), "row_sparse"])
@pytest.mark.parametrize(
    "own_pairs",
    [
        lambda x, v: nd.dot(x.square(), v.square()).sum(axis=1, keepdims=True),
        pytest.param(lambda x, v: nd.dot(x.square(), (v * v).sum(axis=1, keepdims=True)), marks=slow),
        pytest.param(lambda x, v: nd.dot(x.square(), nd._internal._square_sum(v, axis=1, keepdims=True)), marks=slow),
    ],
)
def test_a_factorization_machine_trains_like_the_plain_loop(own_pairs, stype):
    def trained(is_compiled):
        rng = np.random.default_rng(0)
        v = parameter("v", rng.normal(0, 0.3, (200, 19)).astype("float32"), stype=stype, grad_stype="row_sparse")
        trainer = gluon.Trainer([v], "sgd", {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.1})

        def loss(x):  # many samples of a hinge loss have no gradient
            return (nd.dot(x, v.data()).square().sum(axis=1, keepdims=True) - own_pairs(x, v.data())).relu()

        def plain(x, batch_size):
            with autograd.record():
                result = loss(x)
            result.backward()
            trainer.step(batch_size)

        step = trainer.compile(loss) if is_compiled else plain
        for _ in range(5):
            step(nd.array(scipy.sparse.random(8, 200, 0.04, "csr", "float32", rng)), batch_size=8)
        return v.data().asnumpy()

    np.testing.assert_allclose(trained(True), trained(False), 1e-4, 1e-5)
