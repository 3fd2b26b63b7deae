"""AUC, LogLoss, RecallAtK and NDCG, against their definitions in NumPy."""

import json
import math

import numpy as np
import pytest
from scipy import sparse, special

import nbtensor as mx
from nbtensor import gluon, metric, nd
from nbtensor.gluon.contrib import estimator
from nbtensor.gluon.contrib.estimator import run
from nbtensor.gluon.contrib.estimator.directions import direction

RNG = np.random.RandomState(0)
CLICKS = RNG.randint(0, 2, 40)
CHANCES = (RNG.randint(1, 8, 40) + 2 * CLICKS) / 16
GAINS = RNG.randint(1, 4, (40, 12)) * (RNG.rand(40, 12) < np.arange(40)[:, None] / 50)
RANKED = np.where(np.arange(7) < RNG.randint(0, 14, (40, 1)), np.argsort(RNG.rand(40, 12))[:, :7], -1)


def auc(labels, scores):
    positives, negatives = scores[labels == 1, None], scores[labels != 1]
    pairs = positives.size * negatives.size
    return ((positives > negatives).sum() + (positives == negatives).sum() / 2) / pairs if pairs else math.nan


def log_loss(labels, chances):
    return -np.log(np.where(labels, chances, 1 - chances)).mean()


def recall(gains, ranked):
    return np.mean(
        [np.isin(own.nonzero(), row[:5]).mean() for own, row in zip(gains, ranked, strict=True) if own.any()]
    )


def ndcg(gains, ranked):
    def gain(own, items):
        return sum(own[item] / math.log2(place + 2) for place, item in enumerate(items[:5]) if item >= 0)

    rows = zip(gains, ranked, strict=True)
    return np.mean([gain(own, row) / gain(own, np.argsort(-own)) for own, row in rows if own.any()])


CASES = [
    ("auc", {}, "auc", CLICKS, CHANCES, auc),
    ("log_loss", {}, "logloss", CLICKS, CHANCES, log_loss),
    ("recall_at_k", {"k": 5}, "recall@5", GAINS, RANKED, recall),
    ("ndcg", {"k": 5}, "ndcg@5", GAINS, RANKED, ndcg),
]
every_metric = pytest.mark.parametrize(
    ("kind", "options", "name", "labels", "preds", "reference"), CASES, ids=[case[0] for case in CASES]
)


def scored(kind, labels, preds, **options):
    score = metric.create(kind, **options)
    score.update([labels], [preds])
    return score.get()[1]


@every_metric
def test_local_and_global_values_after_a_checkpoint(kind, options, name, labels, preds, reference):
    score = metric.create(kind, **options)
    score.update(labels[-5:], preds[-5:])
    score.reset()
    assert math.isnan(score.get()[1])
    for start, end in ((0, 0), (0, 1), (1, 15), (15, 18), (18, 30), (30, 40)):
        if start == 15:
            assert score.get() == score.get_global() == (name, pytest.approx(reference(labels[:15], preds[:15])))
            score.reset_local()
        score.update([labels[start:end]], [preds[start:end]])
        saved, score = json.dumps(run._totals(score)), metric.create(json.dumps(score.get_config()))
        run._restore_totals(score, json.loads(saved))
    assert score.get() == (name, pytest.approx(reference(labels[15:], preds[15:])))
    assert score.get_global() == (name, pytest.approx(reference(labels, preds)))


@every_metric
def test_a_module_leaves_out_the_padding(kind, options, name, labels, preds, reference):
    is_ranking = labels.ndim == 2
    given = nd.array(labels).tostype("csr") if is_ranking else labels
    batches = mx.io.NDArrayIter(preds, given, batch_size=16)
    label = mx.sym.var("softmax_label", stype="csr" if is_ranking else "default")
    module = mx.mod.Module(mx.sym.Group([mx.sym.identity(mx.sym.var("data"), name="out"), label.sum(axis=1)]))
    module = (
        module if is_ranking else mx.mod.Module(mx.sym.LinearRegressionOutput(mx.sym.var("data"), label, name="out"))
    )
    module.bind(batches.provide_data, batches.provide_label, for_training=False)
    module.init_params()
    score = metric.create(kind, output_names=["out_output"], **options)
    assert module.score(batches, score) == [(name, pytest.approx(reference(labels, preds)))]


def test_the_estimator_knows_which_way_is_better():
    kinds = metric.AUC, metric.RecallAtK, metric.NDCG, metric.LogLoss
    assert [direction(kind(name="score"), "auto") for kind in kinds] == [1, 1, 1, -1]


def test_the_estimator_takes_the_auc_of_logits():
    net, features = gluon.nn.Dense(1), (CHANCES[:, None] - 0.3).astype("float32")
    net.initialize(mx.init.Constant(9))
    loop = estimator.Estimator(net, gluon.loss.SigmoidBCELoss(), metric.AUC())
    loop.evaluate(gluon.data.DataLoader(gluon.data.ArrayDataset(features, CLICKS), 7))
    assert loop.val_metrics[0].get()[1] == pytest.approx(auc(CLICKS, CHANCES))


@pytest.mark.parametrize("seed", range(5))
def test_auc_is_exact_whenever_it_is_read(seed):
    rng, score = np.random.RandomState(seed), metric.AUC()
    labels, scores = rng.rand(400) < 0.3, rng.choice([-np.inf, np.inf, *rng.randn(30)], 400)
    ends = np.sort(rng.randint(0, 401, 60))
    for start, end in zip([0, *ends], ends, strict=False):
        score.update(labels[start:end], scores[start:end])
        if rng.rand() < 0.7:
            assert score.get()[1] == pytest.approx(auc(labels[:end], scores[:end]), rel=1e-14, nan_ok=True)


def test_auc_keeps_its_own_copy_and_few_runs():
    score, scores = metric.AUC(), nd.zeros(2)
    for turn in range(256):
        scores[:] = nd.array([turn, turn])
        score.update(np.array([0, 1]), scores)
        assert score.get()[1] == 0.5
    assert len(score._global._positives._bounds) < 10


@pytest.mark.parametrize(("kind", "reference"), [("auc", auc), ("logloss", log_loss)])
def test_other_forms_of_two_classes(kind, reference):
    wanted = pytest.approx(reference(CLICKS, CHANCES))
    assert scored(kind, 2 * CLICKS - 1, nd.array(CHANCES[:, None], dtype="float16")) == wanted
    assert scored(kind, CLICKS[:, None] > 0, np.column_stack([1 - CHANCES, CHANCES])) == wanted


def test_log_loss_of_several_classes_and_of_certainty():
    chances = special.softmax(GAINS, 1)
    assert scored("logloss", CLICKS + 3, chances) == pytest.approx(-np.log(chances[range(40), CLICKS + 3]).mean())
    for dtype, bits in (("float32", 23), ("float64", 52)):
        assert scored("logloss", [1, 0, 1], np.array([0, 1, 1], dtype)) == pytest.approx(2 / 3 * bits * math.log(2))


@pytest.mark.parametrize(("kind", "reference"), [("recallatk", recall), ("ndcg", ndcg)])
def test_other_forms_of_relevance(kind, reference):
    with_zeros = sparse.csr_matrix(GAINS + 1.0)
    with_zeros.data -= 1
    halves = sparse.coo_array(GAINS / 2)
    repeated = sparse.coo_array((np.tile(halves.data, 2), np.tile(halves.coords, 2)), GAINS.shape)
    for labels in (with_zeros, repeated, nd.sparse.csr_matrix(with_zeros), nd.array(GAINS, dtype="float16")):
        score = metric.create(kind, k=5)
        score.update(labels, nd.array(RANKED))
        assert score.get()[1] == pytest.approx(reference(GAINS, RANKED))
    assert with_zeros.nnz == GAINS.size
    assert scored(kind, [[0, 1]], [[1, 0]], k=5) == 1
    assert scored(kind, [[0, 1]], [[-1, -1]], k=2) == 0


def test_a_catalogue_too_large_to_be_dense():
    labels = nd.sparse.csr_matrix(([1, 1], [5, 2**40], [0, 2]), (1, 2**41))
    assert scored("recall_at_k", labels, nd.array([[2**40 + 1, 2**40]], dtype="int64"), k=2) == 0.5


@pytest.mark.parametrize(
    ("kind", "labels", "preds", "cause"),
    [
        ("auc", [0, 2], [0.1, 0.9], "a label is 2"),
        ("auc", [0, 0.5], [0.1, 0.9], "fraction"),
        ("auc", [0, 1], [0.1, np.nan], "NaN"),
        ("auc", [0, 1], [0.1, 0.2, 0.3], "do not match"),
        ("auc", [0, 1], np.eye(2, 3), "two classes"),
        ("auc", [0, 1], [[0.1, 0.2], [0.3, 0.1]], "apply softmax"),
        ("logloss", [0, 1], [-2, 3], "not a probability"),
        ("ndcg", [1, 0], [[1, 0]], "matrix of relevance"),
        ("ndcg", [[-1, 1]], [[1, 0]], "not negative"),
        ("ndcg", [[np.nan, 1]], [[1, 0]], "finite"),
        ("ndcg", [[0, 1]], [[1, 0], [1, 0]], "need 1 rows"),
        ("recallatk", [[0, 1]], [[1]], "rank only 1"),
        ("recallatk", [[0, 1]], [[0.9, 0.2]], "not scores"),
        ("recallatk", [[0, 1]], [[2, 0]], "item 2 is out of range"),
        ("recallatk", [[0, 1]], [[1, 1]], "twice"),
    ],
)
def test_a_bad_batch_is_refused_whole(kind, labels, preds, cause):
    score = metric.create(kind)
    good = ([0, 1], [0.2, 0.6]) if kind in ("auc", "logloss") else ([[0, 1]], [[1, 0]])
    with pytest.raises(mx.MXNetError, match=cause):
        score.update([good[0], labels], [good[1], preds])
    assert score.num_inst == 0 and math.isnan(score.get()[1])


def test_k_is_positive():
    with pytest.raises(mx.MXNetError, match="at least 1"):
        metric.NDCG(0)
