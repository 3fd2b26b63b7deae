"""Random graphs over mixed storage types, against the same graph on dense float64 NumPy arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbtensor import autograd, gluon, nd

pytestmark = pytest.mark.filterwarnings("ignore::nbtensor.core.errors.StorageFallbackWarning")

STYPES = st.sampled_from(["default", "csr", "row_sparse"])

# name: (the operator, the same in NumPy). Each maps two matrices to one of their shape, and is
# analytic, so that a complex step differentiates the reference exactly.
STEPS = {
    "add": (lambda a, b: a + b, np.add),
    "subtract": (lambda a, b: a - b, np.subtract),
    "multiply": (lambda a, b: a * b, np.multiply),
    "add_n": (lambda a, b: nd.add_n(a, b, a) / 2, lambda a, b: a + b / 2),
    "divide": (lambda a, b: a / (b.square() + 1), lambda a, b: a / (b * b + 1)),
    "shift": (lambda a, b: 0.5 - a, lambda a, b: 0.5 - a),
    "tanh": (lambda a, b: a.tanh(), lambda a, b: np.tanh(a)),
    "sin": (lambda a, b: a.sin(), lambda a, b: np.sin(a)),
    "sigmoid": (lambda a, b: (a + b).sigmoid(), lambda a, b: 1 / (1 + np.exp(-a - b))),
    "by_row": (lambda a, b: a * b.sum(1, keepdims=True), lambda a, b: a * b.sum(1, keepdims=True)),
    "by_column": (lambda a, b: a * b.sum(0), lambda a, b: a * b.sum(0)),
    "row_dots": (lambda a, b: a + (a * b).sum(1, keepdims=True), lambda a, b: a + (a * b).sum(1, keepdims=True)),
    "gram": (lambda a, b: nd.dot(a, nd.dot(a, b, transpose_a=True)) / 8, lambda a, b: a @ a.T @ b / 8),
    "outer": (lambda a, b: nd.dot(nd.dot(a, b, transpose_b=True), b) / 8, lambda a, b: a @ b.T @ b / 8),
    "transposed": (lambda a, b: (a.T * 2).T, lambda a, b: 2 * a),
    "reversed": (lambda a, b: a[::-1], lambda a, b: a[::-1]),
    "rolled": (lambda a, b: nd.concat(a[1:], b[:1], dim=0), lambda a, b: np.vstack([a[1:], b[:1]])),
    "taken": (lambda a, b: a.take(nd.arange(len(a)) / 2), lambda a, b: a[np.arange(len(a)) // 2]),
    "as_csr": (lambda a, b: a.tostype("csr"), lambda a, b: a),
    "as_rows": (lambda a, b: a.tostype("row_sparse"), lambda a, b: a),
}
# These may give a CSR operand its gradient only where it stores entries.
ON_PATTERN = {"gram", "outer"}


class Graph(gluon.HybridBlock):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.is_exact = True

    def forward(self, *inputs, version=0):
        values = list(inputs)
        for name, first, second in self.steps:
            a, b = values[-1 - first % len(values)], values[second % len(values)]
            if version == 0 and name in ON_PATTERN and "csr" in (a.stype, b.stype):
                self.is_exact = False
            values.append(STEPS[name][version](a, b))
        return values[-1]


@pytest.mark.parametrize("hybridize", [False, True])
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 1), st.integers(0, 7)), min_size=1, max_size=5
    ),
    shape=st.tuples(st.integers(0, 5), st.sampled_from([0, 1, 3, 17])),
    stypes=st.tuples(STYPES, STYPES, STYPES, STYPES, STYPES),
    dtype=st.sampled_from(["float32", "float64"]),
    seed=st.integers(0, 99),
)
def test_values_and_gradients(hybridize, steps, shape, stypes, dtype, seed):
    rng = np.random.default_rng(seed)
    *values, head = (
        rng.integers(-4, 5, (3, *shape)) / 4 * (rng.random((3, *shape)) < 0.6) * (rng.random((3, shape[0], 1)) < 0.7)
    )
    arrays = [nd.array(value, dtype=dtype).tostype(stype) for value, stype in zip(values, stypes, strict=False)]
    for array, stype in zip(arrays, stypes[2:], strict=False):
        array.attach_grad(stype=stype)
    graph = Graph(steps)
    graph.hybridize(hybridize)
    with autograd.record():
        out = graph(*arrays)
    out.backward(nd.array(head, dtype=dtype).tostype(stypes[-1]))

    tolerance = 2e-3 if dtype == "float32" else 1e-9
    np.testing.assert_allclose(out.asnumpy(), graph.forward(*values, version=1), rtol=tolerance, atol=tolerance)
    for array in (out, *(array.grad for array in arrays)):
        if array.stype != "default":
            array.check_format()
    for position, array in enumerate(arrays if graph.is_exact else []):
        direction = rng.normal(size=shape)
        moved = [value + 1e-30j * direction * (i == position) for i, value in enumerate(values)]
        slope = np.sum(graph.forward(*moved, version=1).imag * head) * 1e30
        assert np.sum(array.grad.asnumpy() * direction) == pytest.approx(slope, rel=10 * tolerance, abs=10 * tolerance)
