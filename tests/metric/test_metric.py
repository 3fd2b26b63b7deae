import math

import numpy as np
import pytest

import nbtensor as mx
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
    ("acc", {}, BITS, SAID, "accuracy", (SAID == BITS).mean()),
    ("top_k_acc", {"top_k": 2}, CLASSES, SCORES, "top_k_accuracy_2", (SCORES.argmin(1) != CLASSES).mean()),
    ("f1", {"average": "macro"}, BITS, PAIRS, "f1", over_batches(f1)),
    ("f1", {}, BITS, PAIRS, "f1", f1()),
    ("mcc", {}, BITS, PAIRS, "mcc", np.corrcoef(BITS, SAID)[0, 1]),
    ("pcc", {}, CLASSES, SCORES, "pcc", multiclass_correlation()),
    ("ce", {}, CLASSES, SCORES, "cross-entropy", -np.log(CHANCES).mean()),
    ("nll_loss", {}, CLASSES, SCORES, "nll-loss", -np.log(CHANCES).mean()),
    ("perplexity", {"ignore_label": 0}, CLASSES, SCORES, "perplexity", np.exp(-np.log(CHANCES[CLASSES > 0]).mean())),
    ("mae", {}, TARGETS, GUESSES[:, None], "mae", abs(TARGETS - GUESSES).mean()),
    ("mse", {}, TARGETS, GUESSES, "mse", ((TARGETS - GUESSES) ** 2).mean()),
    ("rmse", {}, TARGETS, GUESSES, "rmse", ((TARGETS - GUESSES) ** 2).mean() ** 0.5),
    ("pearsonr", {"average": "macro"}, TARGETS, GUESSES, "pearsonr", over_batches(correlation)),
    ("pearsonr", {}, TARGETS, GUESSES, "pearsonr", correlation()),
    ("loss", {}, CLASSES, SCORES, "loss", 1 / 3),
    (lambda label, pred: (pred.sum(), len(label)), {}, CLASSES, SCORES, "custom(<lambda>)", 1),
    (lambda label, pred: (label * pred).mean(), {}, TARGETS, GUESSES, "custom(<lambda>)", (TARGETS * GUESSES).mean()),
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
        ("ce", [0, 1, -1], "label -1"),
        ("ce", [0, 1, 0.5], "fraction"),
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


def scored(kind, labels, preds, cuts=(), **options):
    score = metric.create(kind, **options)
    for label, pred in zip(np.split(np.asarray(labels), cuts), np.split(np.asarray(preds), cuts), strict=True):
        score.update([label], [pred])
    return score.get()[1]


@pytest.mark.parametrize("case", [case for case in CASES if not case[1].get("average")], ids=lambda case: case[4])
@pytest.mark.parametrize("cuts", [[], [0, 1, 29], range(30)])
def test_the_batches_make_no_difference(case, cuts):
    kind, options, labels, preds, _, value = case
    assert scored(kind, labels, preds, cuts, **options) == pytest.approx(value)
    slices = metric.create(kind, **options)
    slices.update(np.split(labels, cuts), np.split(preds, cuts))
    assert slices.get()[1] == pytest.approx(value)


def test_long_sequences_weigh_more_and_wide_outputs_do_not():
    error = metric.MAE()
    arrays = [np.zeros((2, 1)), np.zeros((2, 3))], [np.full((2, 1), 8), np.zeros((2, 3))]
    error.update(*arrays)
    assert error.get()[1] == 4
    error.reset()
    for label, pred in zip(*arrays, strict=True):
        error.update(label, pred)
    assert error.get()[1] == 2


CLASSIFYING = {"acc": {}, "top_k_acc": {}, "f1": {}, "mcc": {}, "pcc": {}, "ce": {}, "nll_loss": {}}
CLASSIFYING["perplexity"] = {"ignore_label": None}


@pytest.mark.parametrize("kind", CLASSIFYING)
@pytest.mark.parametrize("label_shape", [(30,), (30, 1)])
@pytest.mark.parametrize("shape", [(30,), (30, 1)])
@pytest.mark.parametrize("negative", [0, -1])
def test_one_column_of_probabilities_scores_as_two_do(kind, label_shape, shape, negative):
    chances = SCORES[:, 0]
    wanted = scored(kind, BITS, np.column_stack([1 - chances, chances]), **CLASSIFYING[kind])
    labels = np.where(BITS, 1, negative).reshape(label_shape)
    for cuts in ([], range(30)):
        assert scored(kind, labels, chances.reshape(shape), cuts, **CLASSIFYING[kind]) == pytest.approx(wanted)


def test_a_column_of_classes_and_one_hot_labels():
    right = (SCORES.argmax(1) == CLASSES).mean()
    assert scored("acc", CLASSES, SCORES.argmax(1)[:, None]) == scored("acc", np.eye(3)[CLASSES], SCORES) == right


@pytest.mark.parametrize("kind", CLASSIFYING)
@pytest.mark.parametrize(
    ("labels", "preds", "cause"),
    [
        ([0, 1], [-1.5, 2.5], "not a probability"),
        ([0, 2], [0.1, 0.9], "a label is 2"),
        ([0.5, 1], [0.1, 0.9], "fraction"),
    ],
)
def test_numbers_that_are_no_probabilities_give_no_score(kind, labels, preds, cause):
    if kind == "acc":
        with pytest.warns(UserWarning, match=cause):
            assert math.isnan(scored(kind, labels, preds))
    else:
        with pytest.raises(mx.MXNetError, match=cause):
            scored(kind, labels, preds, **CLASSIFYING[kind])


def test_fit_runs_a_regression_with_its_default_metric():
    module = mx.mod.Module(
        mx.sym.LinearRegressionOutput(
            mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="fc"), name="softmax"
        )
    )
    batches = mx.io.NDArrayIter(TARGETS[:, None], 3 * TARGETS, 10)
    with pytest.warns(UserWarning, match="such as 'mse'"):
        module.fit(batches, num_epoch=20, optimizer_params={"learning_rate": 0.3})
    assert module.get_params()[0]["fc_weight"].asscalar() == pytest.approx(3, 1e-3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: scored("f1", [0, 1, 2], np.eye(3), [1, 2]), "two classes"),
        (lambda: scored("perplexity", [0, 3], np.eye(2), ignore_label=-1), "label 3"),
        (lambda: scored("mse", np.ones((3, 1, 1)), np.ones((1, 2, 1))), "do not match"),
    ],
)
def test_mistakes_are_refused(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call()


def test_a_last_axis_of_one_is_not_broadcast():
    assert scored("mae", np.eye(3), np.eye(3)[:, :, None]) == 0


class Summing(metric.EvalMetric):
    def update(self, labels, preds):
        self.sum_metric += preds[0].sum()
        self.num_inst += 1


@pytest.mark.parametrize(
    "kind",
    ["mae", "rmse", "loss", lambda _, pred: pred.mean(), lambda _, pred: (pred.sum(), np.uint8(1)), Summing("sum")],
)
def test_many_float16_batches_do_not_drift(kind):
    found = scored(kind, np.zeros(3000, "f2"), np.full(3000, 301, "f2"), range(1, 3000))
    assert found == pytest.approx(301, rel=1e-13)


def test_other_names():
    @metric.alias("First", "second")
    class Named(metric.MAE):
        pass

    assert type(metric.create("first")) is type(metric.create("SECOND")) is Named
    with pytest.raises(TypeError, match="takes names"):
        metric.alias(Named)


def test_dicts_by_keyword():
    lone, both = metric.MAE(), metric.create(["rmse", "loss"])
    lone.update_dict(pred={"p": nd.array([5])}, label={"y": nd.array([3])})
    both.update_dict(preds={"p": nd.array([5])}, labels={"y": nd.array([3])})
    assert (lone.get()[1], both.get()[1]) == (2, [2, 5])


def test_rmse_is_the_ratio_of_its_totals():
    """Subclasses add to the totals, and the Estimator restores those that earlier releases saved."""
    score = metric.RMSE()
    for batch in BATCHES:
        score.update([TARGETS[batch]], [GUESSES[batch]])
    assert score.sum_metric / score.num_inst == pytest.approx(((TARGETS - GUESSES) ** 2).mean() ** 0.5)
    score.sum_metric, score.num_inst = 18.0, 2
    assert score.get()[1] == 9


def test_a_diverged_model_is_not_scored_as_if_it_chose_a_class():
    labels, scores = [np.array([0, 1])], [np.array([[np.nan, np.nan], [0, 1]])]
    accuracy, top = metric.Accuracy(), metric.TopKAccuracy(2)
    with pytest.warns(UserWarning, match="a score is NaN"):
        accuracy.update(labels, scores)
    top.update(labels, scores)
    assert math.isnan(accuracy.get()[1]) and math.isnan(top.get()[1])
    for name in ("f1", "mcc", "pcc"):
        with pytest.raises(mx.MXNetError, match="a score is NaN"):
            metric.create(name).update(labels, scores)
