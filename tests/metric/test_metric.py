import math

import numpy as np
import pytest

from nbtensor import metric, nd

RNG = np.random.RandomState(0)
CLASSES, SCORES = RNG.randint(0, 3, 30), RNG.dirichlet([1, 1, 1], 30)
BITS, PAIRS = CLASSES % 2, SCORES[:, :2]
TARGETS, GUESSES = RNG.randn(2, 30)
CHANCES, SAID = SCORES[np.arange(30), CLASSES], PAIRS.argmax(1)
BATCHES = slice(10), slice(10, None)


def f1(part=slice(None)):
    return 2 * (BITS & SAID)[part].sum() / (BITS[part].sum() + SAID[part].sum())


def over_batches(score):
    return np.mean([score(part) for part in BATCHES])


def multiclass_correlation():
    true, said = (np.eye(3)[classes] - np.eye(3)[classes].mean(0) for classes in (CLASSES, SCORES.argmax(1)))
    return (true * said).sum() / math.sqrt((true**2).sum() * (said**2).sum())


def correlation(part=slice(None)):
    return np.corrcoef(TARGETS[part], GUESSES[part])[0, 1]


CASES = [
    ("acc", {}, CLASSES, SCORES, "accuracy", (SCORES.argmax(1) == CLASSES).mean()),
    ("acc", {}, BITS, SAID + 0.5, "accuracy", (SAID == BITS).mean()),
    ("top_k_acc", {"top_k": 2}, CLASSES, SCORES, "top_k_accuracy_2", (SCORES.argmin(1) != CLASSES).mean()),
    ("f1", {}, BITS, PAIRS, "f1", over_batches(f1)),
    ("f1", {"average": "micro"}, BITS, PAIRS, "f1", f1()),
    ("mcc", {"average": "micro"}, BITS, PAIRS, "mcc", np.corrcoef(BITS, SAID)[0, 1]),
    ("pcc", {}, CLASSES, SCORES, "pcc", multiclass_correlation()),
    ("ce", {}, CLASSES, SCORES, "cross-entropy", -np.log(CHANCES).mean()),
    ("nll_loss", {}, CLASSES, SCORES, "nll-loss", -np.log(CHANCES).mean()),
    ("perplexity", {"ignore_label": 0}, CLASSES, SCORES, "perplexity", np.exp(-np.log(CHANCES[CLASSES > 0]).mean())),
    ("mae", {}, TARGETS, GUESSES[:, None], "mae", over_batches(lambda p: abs(TARGETS - GUESSES)[p].mean())),
    ("mse", {}, TARGETS, GUESSES, "mse", over_batches(lambda p: ((TARGETS - GUESSES)[p] ** 2).mean())),
    ("rmse", {}, TARGETS, GUESSES, "rmse", over_batches(lambda p: ((TARGETS - GUESSES)[p] ** 2).mean() ** 0.5)),
    ("pearsonr", {}, TARGETS, GUESSES, "pearsonr", over_batches(correlation)),
    ("pearsonr", {"average": "micro"}, TARGETS, GUESSES, "pearsonr", correlation()),
    ("loss", {}, CLASSES, SCORES, "loss", 1 / 3),
    (lambda label, pred: (pred.sum(), len(label)), {}, CLASSES, SCORES, "custom(<lambda>)", 1),
]


@pytest.mark.parametrize(("kind", "options", "labels", "preds", "name", "value"), CASES, ids=[c[4] for c in CASES])
def test_values_over_two_batches(kind, options, labels, preds, name, value):
    whole = metric.create(kind, **options)
    restarted, last = (metric.create(whole.get_config()) for _ in range(2))
    assert math.isnan(whole.get()[1])
    for part in BATCHES:
        restarted.reset_local()
        last.reset()
        for each in (whole, restarted, last):
            each.update([nd.array(labels[part])], [nd.array(preds[part])])
    assert whole.get() == restarted.get_global() == (name, pytest.approx(value, rel=1e-5))
    assert restarted.get() == last.get()


def test_a_composite_picks_arrays_by_name():
    both = metric.create([metric.Accuracy(output_names=["a"], label_names=["x"]), metric.Loss(output_names=["b"])])
    both.update_dict({"x": nd.array([1]), "y": nd.array([0])}, {"a": nd.array([[0, 1]]), "b": nd.array([2, 4])})
    assert both.get() == (["accuracy", "loss"], [1, 3])


def test_a_subclass_adds_to_the_two_totals():
    @metric.register
    class Size(metric.EvalMetric):
        def update(self, labels, preds):
            self.sum_metric += preds[0].size
            self.num_inst += 1

    size = metric.create("size", name="n")
    size.update(None, [nd.ones(4)])
    assert size.get_global_name_value() == [("n", 4)]


@pytest.mark.parametrize(
    ("kind", "label", "message"),
    [
        ("acc", [0], "do not match"),
        ("ce", [0, 1, 2], "label 2"),
        ("f1", [0, 1, 2], "two"),
        ("acc", [0, 1, np.nan], "NaN"),
    ],
)
def test_a_bad_batch_is_refused_whole(kind, label, message):
    scored = metric.create(kind)
    with pytest.raises((ValueError, IndexError), match=message):
        scored.update([nd.zeros(3), nd.array(label)], [nd.ones((3, 2))] * 2)
    assert scored.num_inst == 0


def test_a_vector_and_a_row_are_paired_element_by_element():
    error = metric.MSE()
    error.update([nd.array([1, 2, 3])], [nd.array([[1, 2, 6]])])
    assert error.get()[1] == 3
