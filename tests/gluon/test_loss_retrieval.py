"""BPRLoss and SampledSoftmaxLoss, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon.loss import BPRLoss, SampledSoftmaxLoss
from routes import ROUTES, value_and_gradient

INF, NAN = np.inf, np.nan
rng = np.random.default_rng(0)
QUERIES, ITEMS = rng.integers(-8, 8, (4, 3)) / 4, rng.integers(-8, 8, (6, 3)) / 4
IDS = 2**53 + np.array([0, 1, 0, 2, 1, 3])  # the first two are equal as floats
COUNTS, WEIGHTS = np.array([5, 2, 5, 1, 2, 9]), np.array([2, 0, 1, 3])
every_route = pytest.mark.parametrize("route", ROUTES)


def run(route, block, *inputs, dtype="float64", wrt=0):
    """Integers keep their dtype, and an input that is None is left out."""
    given = [np.asarray(x) for x in inputs if x is not None]
    arrays = [nd.array(x, dtype=dtype if x.dtype.kind == "f" else x.dtype) for x in given]

    def call(F, *arrays):
        rest = iter(arrays)
        return block(*[None if x is None else next(rest) for x in inputs])

    return value_and_gradient(route, call, *arrays, wrt=wrt)


def softmax_losses(queries, items, ids, counts, weights, temperature):
    losses = []
    for row, query in enumerate(queries):
        scores = items @ query / temperature - (0 if counts is None else np.log(counts))
        is_rival = np.ones(len(items), bool) if ids is None else ids != ids[row]
        if weights is not None:
            is_rival[: len(weights)] &= weights != 0
        is_rival[row] = True
        losses.append(special.logsumexp(scores[is_rival]) - scores[row])
    return np.array(losses) * (1 if weights is None else weights)


def slopes(function, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + step) - function(x - step)).sum() / 2e-6 for step in steps], x.shape)


@every_route
@pytest.mark.parametrize(
    ("count", "ids", "counts", "weights"),
    [(4, None, None, None), (4, IDS[:4], None, None), (6, None, COUNTS, WEIGHTS), (6, IDS, COUNTS, WEIGHTS)],
)
def test_sampled_softmax_and_its_gradients(route, count, ids, counts, weights):
    block, items, rest = SampledSoftmaxLoss(0.5, weight=3), ITEMS[:count], (ids, counts, weights)
    got, for_queries = run(route, block, QUERIES, items, *rest)
    assert_allclose(got, 3 * softmax_losses(QUERIES, items, *rest, 0.5), atol=1e-12)
    assert_allclose(for_queries, 3 * slopes(lambda x: softmax_losses(x, items, *rest, 0.5), QUERIES), atol=1e-6)
    for_items = run(route, block, QUERIES, items, *rest, wrt=1)[1]
    assert_allclose(for_items, 3 * slopes(lambda x: softmax_losses(QUERIES, x, *rest, 0.5), items), atol=1e-6)


@every_route
@pytest.mark.parametrize("wrt", [0, 1])
def test_padding_a_batch_with_anything_changes_nothing(route, wrt):
    block, kept = SampledSoftmaxLoss(), WEIGHTS != 0
    inputs = [x[:4].copy() for x in (QUERIES, ITEMS, IDS, COUNTS, WEIGHTS)]
    inputs[0][1], inputs[1][1], inputs[3][1] = NAN, INF, 0
    padded, plain = (run(route, block, *[x[rows] for x in inputs], wrt=wrt) for rows in (slice(None), kept))
    for got, want in zip(padded, plain, strict=True):
        assert_allclose(got[kept], want, equal_nan=False)
        assert not got[1].any()


@every_route
def test_scores_past_float16_and_a_query_with_no_negative(route):
    vectors = [[256.0, 0], [256, 1]]
    got, grad = run(route, SampledSoftmaxLoss(0.01), vectors, vectors, dtype="float16")
    assert got.dtype == "float16"
    assert_allclose(got, [np.log(2), 0], atol=1e-3)
    assert_allclose(grad, [[0, 50], [0, 0]], atol=1e-3)
    assert not np.any(np.column_stack(run(route, SampledSoftmaxLoss(), vectors, vectors, [3, 3])))


@every_route
@pytest.mark.parametrize(
    ("positive", "negative", "weights"),
    [((4,), (4,), None), ((4,), (4, 4), (4,)), ((4, 1), (4,), (4, 1)), ((4,), (4, 2, 3), None), ((4, 2),) * 3],
)
def test_bpr_and_its_gradient(route, positive, negative, weights):
    draw = np.random.default_rng(1).normal
    own, others, factors = draw(size=positive), draw(size=negative), weights and draw(size=weights)

    def losses(own):
        terms = -special.log_expit(own.reshape(4, -1) - others.reshape(4, -1))
        return 3 * (terms * (1 if factors is None else factors.reshape(4, -1))).mean(1)

    got, grad = run(route, BPRLoss(weight=3), own, others, factors)
    assert_allclose(got, losses(own))
    assert_allclose(grad, slopes(losses, own), atol=1e-6)


@every_route
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_bpr_at_extremes(route, dtype):
    positive, negative = [0, 6e4, -3e4, INF, 0, NAN], [0, -6e4, 3e4, 0, -INF, INF]
    got, grad = run(route, BPRLoss(), positive, negative, [1, 1, 1, 1, 1, 0], dtype=dtype)
    assert got.dtype == dtype
    assert_allclose(got, [np.log(2), 0, 6e4, 0, 0, 0], rtol=1e-3)
    assert_allclose(grad, [-0.5, 0, -1, 0, 0, 0])


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize(
    ("kind", "inputs", "cause"),
    [
        (BPRLoss, (ITEMS[:4], QUERIES[:, 0]), "positive"),
        (BPRLoss, (QUERIES[:, 0], QUERIES, WEIGHTS[:3]), "sample_weight"),
        (SampledSoftmaxLoss, (ITEMS, QUERIES), "an item for each query"),
        (SampledSoftmaxLoss, (QUERIES, ITEMS, IDS[:4]), "item_ids"),
        (SampledSoftmaxLoss, (QUERIES, ITEMS, IDS, COUNTS[:1]), "popularity"),
        (SampledSoftmaxLoss, (QUERIES, ITEMS, IDS, COUNTS - 1), "position 3 is 0"),
        (SampledSoftmaxLoss, (QUERIES, ITEMS, IDS, np.log(COUNTS / 24)), "not its logarithm"),
    ],
)
def test_mistakes_are_refused(kind, inputs, cause, hybridize):
    block = kind()
    block.hybridize(hybridize)
    with pytest.raises(mx.MXNetError, match=cause):
        block(*[nd.array(x, dtype=x.dtype) for x in inputs])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": NAN}, {"batch_axis": 1}])
def test_bad_settings_are_refused(options):
    with pytest.raises(mx.MXNetError, match=next(iter(options))):
        SampledSoftmaxLoss(**options)


class Model(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.table, self.softmax, self.bpr = gluon.nn.Embedding(9, 3, sparse_grad=True), SampledSoftmaxLoss(), BPRLoss()

    def hybrid_forward(self, F, user, item, counts):
        users, items = self.table(user), self.table(item)
        return self.softmax(users, items, item, counts) + self.bpr(F.sum(users * items, axis=1), items)


def model_and_batch(rows=5):
    mx.random.seed(0)
    net = Model()
    net.initialize(mx.init.Normal(1))
    return net, [nd.array(x[:rows], dtype="int64") for x in ([0, 1, 2, 1, 3], [5, 6, 5, 7, 8], [3, 1, 3, 2, 1])]


def test_an_exported_model_serves_another_batch_size(tmp_path):
    net, batch = model_and_batch()
    net.hybridize()
    net(*batch)
    net.export(str(tmp_path / "net"))
    names = ["data0", "data1", "data2"]
    loaded = gluon.SymbolBlock.imports(str(tmp_path / "net-symbol.json"), names, str(tmp_path / "net-0000.params"))
    fewer = model_and_batch(3)[1]
    assert_allclose(loaded(*fewer).asnumpy(), net(*fewer).asnumpy(), rtol=1e-6)


@pytest.mark.slow
def test_a_compiled_step_is_the_plain_one_and_a_bad_popularity_changes_nothing():
    (net, batch), (twin, _) = model_and_batch(), model_and_batch()
    trainer, other = (gluon.Trainer(each.collect_params(), "sgd", {"learning_rate": 0.5}) for each in (net, twin))
    step = trainer.compile(net)
    for _ in range(4):
        step(*batch, batch_size=5)
        with autograd.record():
            loss = twin(*batch)
        loss.backward()
        other.step(5)
    assert "plain loop" not in step.explain()
    with pytest.raises(mx.MXNetError, match="popularity at position 1"):
        step(*batch[:2], batch[2] - 1, batch_size=5)
    assert_allclose(net.table.weight.data().asnumpy(), twin.table.weight.data().asnumpy(), atol=1e-5)
