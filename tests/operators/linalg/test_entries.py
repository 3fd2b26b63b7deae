"""CSR matrices with computed values, and attention over a graph."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import nbtensor as mx
from nbtensor import autograd, gluon, nd


def test_row_softmax_of_rows_of_every_length():
    rng, lengths = np.random.default_rng(0), [0, 1, 15, 16, 17, 0, 33, 20_000, 2, 0]
    rows = [rng.normal(rng.choice([-1000, 0, 1000]), 3, length).astype("f") for length in lengths]
    rows[2][:3], rows[-2][:] = (0, -np.inf, 0), (3e38, -3e38)
    parts = np.concatenate(rows), np.concatenate([*map(np.arange, lengths)]), np.cumsum([0, *lengths])
    matrix = nd.sparse.csr_matrix(parts, shape=(len(rows), 20_000))
    got = nd.sparse.row_softmax(matrix)
    want = np.concatenate([scipy.special.softmax(row.astype("f8")) for row in rows if len(row)])
    np.testing.assert_allclose(got.data.asnumpy(), want, rtol=1e-5, atol=1e-37)
    np.testing.assert_array_equal(got.indptr.asnumpy(), parts[2])


def test_nan_stays_in_its_row():
    got = nd.sparse.row_softmax(nd.array([[1, np.nan], [2, 2]]).tostype("csr"))
    np.testing.assert_array_equal(got.asnumpy(), [[np.nan, np.nan], [0.5, 0.5]])


def test_with_data_keeps_zeros_and_copies_the_values():
    values = nd.array([0, 5], dtype="int64")
    matrix = nd.eye(2).tostype("csr").with_data(values)
    values[:] = 9
    assert matrix.dtype == np.int64 and matrix.data.asnumpy().tolist() == [0, 5]


def test_sums_of_a_huge_matrix_give_gradients_on_its_pattern():
    size = 300_000
    graph, values = nd.sparse.csr_matrix(([1, 1], ([0, 0], [3, 9])), shape=(size, size)), nd.array([1, 3])
    values.attach_grad()
    with autograd.record(), nd.sparse.strict_mode():
        matrix = graph.with_data(values)
        (matrix / (matrix.sum(1, keepdims=True) + 1)).square().sum().backward()
    # The slopes of (a**2 + b**2) / (a + b + 1)**2.
    np.testing.assert_allclose(values.grad.asnumpy(), [2 / 25 - 20 / 125, 6 / 25 - 20 / 125], 1e-5)


def test_a_sum_still_gives_an_ordinary_term_its_gradient_everywhere():
    values, other = nd.ones(2), nd.eye(2)
    values.attach_grad()
    other.attach_grad()
    with autograd.record():
        total = (nd.eye(2).tostype("csr").with_data(values) + other.tostype("csr")).sum()
    total.backward()
    assert other.grad.asnumpy().tolist() == [[1, 1], [1, 1]] and values.grad.asnumpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    "call,message",
    [
        (lambda csr: csr.with_data(nd.ones(3)), "stores 2 entries, but got 3"),
        (lambda csr: csr.with_data(nd.ones((2, 1))), "vector"),
        (lambda csr: csr.with_data([1, 2]), "NDArray"),
        (lambda csr: csr.tostype("default").with_data(nd.ones(2)), "needs a csr array"),
        (lambda csr: nd.sparse.row_softmax(csr.tostype("row_sparse")), "needs a csr array"),
        (lambda csr: nd.sparse.row_softmax(csr.astype("int32")), "floating-point"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call(nd.eye(2).tostype("csr"))


class Attention(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.weight = gluon.Parameter("weight", shape=(3, 3))

    def forward(self, graph, targets, sources, features):
        nodes = nd.dot(features, self.weight.data())
        sources = graph.indices if sources is None else sources
        scores = (nodes.take(targets) * nodes.take(sources)).sum(axis=1)
        return nd.dot(nd.Dropout(nd.sparse.row_softmax(graph.with_data(scores)), 0.3), nodes).square().mean()


def trained(mode, size=300_000, reads_indices=False):
    """The weight after steps on graphs of different numbers of edges. A dense matrix would take 360 GB."""
    mx.random.seed(0)
    net, rng = Attention(), np.random.default_rng(0)
    net.initialize(mx.init.Normal(1))
    net.hybridize(mode in ("hybridized", "jit"), jit=mode == "jit")
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": size / 100})
    start = net.weight.data().asnumpy()

    def plain(*batch, batch_size):
        with autograd.record():
            loss = net(*batch)
        loss.backward()
        trainer.step(batch_size)

    step = trainer.compile(net) if mode == "compiled" else plain
    for edges in (50, 50, 50, 70):
        targets, sources = np.divmod(np.sort(rng.choice(400, edges, replace=False)), 20)
        graph = nd.array(scipy.sparse.csr_array((np.ones(edges), (targets, sources)), (size, size)))
        ids = nd.array(targets, dtype="int64"), None if reads_indices else nd.array(sources, dtype="int64")
        with nd.sparse.strict_mode():
            step(graph, *ids, nd.random.uniform(shape=(size, 3)), batch_size=1)
    assert mode != "compiled" or ("plain loop" in step.explain()) == reads_indices
    assert 0.01 < np.abs(net.weight.data().asnumpy() - start).max() < 10
    return net.weight.data().asnumpy()


@pytest.mark.parametrize(
    "mode", ["hybridized", *[pytest.param(mode, marks=pytest.mark.slow) for mode in ("jit", "compiled")]]
)
def test_attention_on_a_huge_graph_trains_alike(mode):
    np.testing.assert_allclose(trained(mode), trained("eager"), rtol=1e-3)


@pytest.mark.parametrize("mode", ["hybridized", "compiled"])
def test_a_block_that_reads_the_indices_runs_without_a_trace(mode):
    np.testing.assert_allclose(trained(mode, 20, True), trained("eager", 20), rtol=1e-5)
