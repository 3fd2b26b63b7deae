"""Losses in float16, at extreme inputs, with labels of other dtypes, and with weights of 0."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nbtensor import nd
from nbtensor.gluon import loss, utils
from routes import ROUTES, value_and_gradient

INF, NAN = np.inf, np.nan
rng = np.random.default_rng(1)
SCORES, OTHERS = rng.integers(-8, 8, (2, 3, 4)) / 4
CHANCES, FLAGS = rng.integers(1, 16, (3, 4)) / 16, np.eye(3, 4)
COLUMN, VECTOR = (3, 1), (3,)

# Each has the loss, its prediction, its other inputs, which hold whole numbers, and the shape of a sample weight.
LOSSES = {
    "L2": (loss.L2Loss(), SCORES, [FLAGS], COLUMN),
    "L1": (loss.L1Loss(), SCORES, [FLAGS], COLUMN),
    "Huber": (loss.HuberLoss(), SCORES, [FLAGS], COLUMN),
    "BCE": (loss.SigmoidBCELoss(), SCORES, [FLAGS], COLUMN),
    "BCE of chances": (loss.SigmoidBCELoss(True), CHANCES, [FLAGS], COLUMN),
    "Logistic": (loss.LogisticLoss(), SCORES, [2 * FLAGS - 1], COLUMN),
    "classes": (loss.SoftmaxCELoss(), SCORES, [[3, 0, 1]], COLUMN),
    "distributions": (loss.SoftmaxCELoss(sparse_label=False), SCORES, [FLAGS], COLUMN),
    "KL": (loss.KLDivLoss(False), SCORES, [FLAGS], COLUMN),
    "Hinge": (loss.HingeLoss(), SCORES, [2 * FLAGS - 1], COLUMN),
    "SquaredHinge": (loss.SquaredHingeLoss(), SCORES, [2 * FLAGS - 1], COLUMN),
    "Triplet": (loss.TripletLoss(4), SCORES, [FLAGS, 1 - FLAGS], VECTOR),
    "Poisson": (loss.PoissonNLLLoss(compute_full=True), SCORES, [3 * FLAGS], COLUMN),
    "Cosine": (loss.CosineEmbeddingLoss(), SCORES, [4 * OTHERS, [1, -1, 1]], COLUMN),
    "CTC": (loss.CTCLoss(), np.stack([SCORES, OTHERS], 1), [[[0, 1], [2, -1], [1, 0]], [2, 2, 2], [2, 1, 2]], VECTOR),
    "SDML": (loss.SDMLLoss(), SCORES, [FLAGS], None),
}
WEIGHTED = [name for name in LOSSES if LOSSES[name][3]]


def run(route, block, *inputs, dtype="float32", others=None, wrt=0):
    dtypes = [dtype, *[others or dtype] * (len(inputs) - 1)]
    arrays = [nd.array(x, dtype=own) for x, own in zip(inputs, dtypes, strict=True)]
    return value_and_gradient(route, lambda F, *x: block(*x), *arrays, wrt=wrt)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype,others", [("float32", "int64"), ("float32", "float64"), ("float16", "int8")])
@pytest.mark.parametrize("name", LOSSES)
def test_labels_and_weights_of_any_dtype(name, dtype, others, route):
    block, pred, labels, shape = LOSSES[name]
    inputs = [pred, *labels, *([np.reshape([2, 0, 1], shape)] if shape else [])]
    results = run(route, block, *inputs, dtype=dtype, others=others)
    for got, want in zip(results, run("eager", block, *inputs, dtype="float64"), strict=True):
        assert got.dtype == dtype
        assert_allclose(got, want, rtol=1e-3, atol=1e-6)


def test_bool_labels_and_integer_predictions():
    flags = nd.array([1, 0], dtype="bool")
    assert_allclose(loss.SigmoidBCELoss()(nd.zeros(2), flags, flags), [np.log(2), 0], rtol=1e-6)
    seconds = nd.array([2**40 + 3], dtype="int64")
    assert loss.L2Loss()(seconds, seconds - 3).asscalar() == 4.5


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("filler", [NAN, -INF])
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_sample_of_weight_0_may_hold_anything(name, filler, route):
    block, pred, labels, shape = LOSSES[name]
    weight, spoilt = np.reshape([2, 0, 1], shape), [np.array(x, float) for x in (pred, *labels)]
    for x in spoilt[: 2 if name == "CTC" else None]:
        x[1] = filler
    for got, want in zip(run(route, block, *spoilt, weight), run(route, block, pred, *labels, weight), strict=True):
        assert np.isfinite(want).all()
        assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["L2", "BCE", "classes", "Triplet", "CTC"])
def test_the_gradient_for_a_weight_of_0_is_the_loss(name, route):
    block, pred, labels, shape = LOSSES[name]
    _, grad = run(route, block, pred, *labels, np.zeros(shape), wrt=1 + len(labels))
    assert_allclose(grad.ravel(), run(route, block, pred, *labels)[0], rtol=1e-6)


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_class_needs_a_weight_of_0(route):
    block, scores = loss.SoftmaxCELoss(axis=1), np.zeros((1, 2, 3))
    assert_allclose(run(route, block, scores, [[1, 99, -7]], [[[3, 0, 0]]])[0], [np.log(2)], rtol=1e-6)
    for inputs in ([scores, [[1, 2, 0]], [[[0, 1, 0]]]], [scores, [[1, 2, 0]]], [scores[..., 0], [2]]):
        with pytest.raises(IndexError, match="out of range"):
            run(route, block, *inputs)


EXTREMES = {
    "a square past float16": (loss.L2Loss(), [[400, 0, 0, 0]], [[0] * 4], [20000], [[100, 0, 0, 0]]),
    "a distance past float16": (loss.L1Loss(), [[60000, 1]], [[-60000, 0]], [60000], [[0.5, 0.5]]),
    "an infinite distance": (loss.HuberLoss(), [[INF], [-300]], [[0], [0]], [INF, 299.5], [[1], [-1]]),
    "infinite logits": (loss.SigmoidBCELoss(), [INF, -INF, INF], [1, 0, 0], [0, 0, INF], [0, 0, 1]),
    "infinite margins": (loss.LogisticLoss(), [INF, -INF], [1, -1], [0, 0], [0, 0]),
    "certainty": (loss.SigmoidBCELoss(True), [1, 0], [1, 0], [0, 0], [-1, 1]),
    "a masked class": (
        loss.SoftmaxCELoss(sparse_label=False),
        [[0, 0, -INF]],
        [[1, 0, 0]],
        [np.log(2)],
        [[-0.5, 0.5, 0]],
    ),
    "a masked class in KL": (loss.KLDivLoss(), [[0, -INF]], [[1, 0]], [0], [[-1, 0]]),
    "a nearly certain class": (loss.SoftmaxCELoss(), [[8, 0]], [0], [3.354e-4], [[-3.354e-4, 3.354e-4]]),
    "a rate of 0": (loss.PoissonNLLLoss(from_logits=False), [0], [0], [0], [1]),
    "a log-rate of -inf": (loss.PoissonNLLLoss(), [-INF], [0], [0], [0]),
    "a square hinge past float16": (loss.SquaredHingeLoss(), [[-299, 2]], [[1, 1]], [45000], [[-300, 0]]),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_inputs(name, dtype, route):
    block, pred, label, *expected = EXTREMES[name]
    for got, want in zip(run(route, block, pred, label, dtype=dtype), expected, strict=True):
        assert_allclose(got, want, rtol=2e-3)


@pytest.mark.parametrize("route", ROUTES)
def test_a_float16_sigmoid_that_is_certain_and_wrong_keeps_the_gradient_finite(route):
    block = loss.SigmoidBCELoss(from_sigmoid=True)
    got, grad = run(route, lambda x, y: block(x.sigmoid(), y), [12, -20], [0, 1], dtype="float16")
    assert_allclose(got, [-np.log(1e-12)] * 2, rtol=1e-3)
    assert 1 >= grad[0] >= 0 >= grad[1] >= -1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "dtype,scale", [("float16", 2**10), ("float16", 2**-12), ("float32", 1e30), ("float32", 1e-30)]
)
def test_the_cosine_does_not_depend_on_the_lengths(dtype, scale, route):
    left, right = np.array([[3, 4], [0, 0]]) * scale, np.array([[1, 0], [0, 1]]) * scale
    got, grad = run(route, loss.CosineEmbeddingLoss(), left, right, [1, 1], dtype=dtype)
    assert_allclose(got, [[0.4], [1]], rtol=1e-3)
    assert_allclose(grad, [[-0.128 / scale, 0.096 / scale], [0, -1]], rtol=1e-3)


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize(
    "dtype,size,limit", [("float16", 6e4, 0.01), ("float32", 3e38, 1e-6), ("float64", 1e300, 1), ("float32", 1e-30, 1)]
)
def test_clipping_gradients_at_the_ends_of_their_dtype(dtype, size, limit, stype):
    grad = nd.full((20, 5), size, dtype=dtype).tostype(stype)
    assert_allclose(utils.clip_global_norm([grad], limit), 10 * size, rtol=1e-3)
    assert_allclose(grad.asnumpy(), min(size, limit / 10), rtol=2e-3)
