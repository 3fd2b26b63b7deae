import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.gluon import loss

rng = np.random.default_rng(0)
P, Q, R = 2 * rng.normal(size=(3, 4, 5))
U, V = rng.uniform(0.05, 0.95, (2, 4, 5))
SIGNS, CLASSES, COUNTS = np.sign(Q), rng.integers(5, size=4), rng.integers(4, size=(4, 5))
LOG_P, D = special.log_softmax(P, 1), abs(P - Q)
COS = (P * Q).sum(1) / np.linalg.norm(P, axis=1) / np.linalg.norm(Q, axis=1)
STIRLING = np.where(COUNTS > 1, special.xlogy(COUNTS + 0.5, COUNTS.clip(1)) - COUNTS + np.log(2 * np.pi) / 2, 0)
SMOOTH, NEARNESS = np.where(np.eye(4), 0.7, 0.1), special.softmax(-((U[:, None] - V) ** 2).sum(2), 1)


def cross_entropy(p, y, positive=1):
    return -(positive * y * np.log(p) + (1 - y) * np.log(1 - p)).mean(1)


CASES = [
    (loss.L2Loss, {}, (P, Q.ravel()), (D**2).mean(1) / 2),
    (loss.L1Loss, {"batch_axis": 1}, (P, Q, U), (D * U).mean(0)),
    (loss.HuberLoss, {"rho": 2}, (P, Q), special.huber(2, D).mean(1) / 2),
    (loss.SigmoidBCELoss, {}, (P, U), cross_entropy(special.expit(P), U)),
    (loss.SigmoidBCELoss, {}, (P, U, np.ones((4, 1)), V[:1]), cross_entropy(special.expit(P), U, V[:1])),
    (loss.SigmoidBCELoss, {"from_sigmoid": True}, (V, U, np.ones((4, 1)), V[:1]), cross_entropy(V, U, V[:1])),
    (loss.LogisticLoss, {}, (P, SIGNS), np.log1p(np.exp(-P * SIGNS)).mean(1)),
    (loss.LogisticLoss, {"label_format": "binary"}, (P, SIGNS > 0), np.log1p(np.exp(-P * SIGNS)).mean(1)),
    (loss.SoftmaxCELoss, {}, (P, CLASSES, U[:, :1]), -LOG_P[range(4), CLASSES] * U[:, 0]),
    (loss.SoftmaxCELoss, {"sparse_label": False, "from_logits": True}, (LOG_P, U), -(LOG_P * U).sum(1)),
    (loss.KLDivLoss, {"from_logits": False}, (P, U * (Q > 0)), special.rel_entr(U * (Q > 0), np.exp(LOG_P)).sum(1)),
    (loss.HingeLoss, {"margin": 2}, (P, SIGNS), (2 - P * SIGNS).clip(0).mean(1)),
    (loss.SquaredHingeLoss, {}, (P, SIGNS), ((1 - P * SIGNS).clip(0) ** 2).mean(1)),
    (loss.TripletLoss, {}, (P, Q, R), ((D**2 - (P - R) ** 2).sum(1) + 1).clip(0)),
    (loss.PoissonNLLLoss, {"compute_full": True}, (P, COUNTS), [(np.exp(P) - COUNTS * P + STIRLING).mean()]),
    (loss.PoissonNLLLoss, {"from_logits": False}, (U, COUNTS), [(U - COUNTS * np.log(U)).mean()]),
    (
        loss.CosineEmbeddingLoss,
        {"margin": -0.2},
        (P, Q, [1, -1, 1, -1]),
        np.where([1, 0, 1, 0], 1 - COS, (COS + 0.2).clip(0))[:, None],
    ),
    (loss.SDMLLoss, {}, (U, V), special.rel_entr(SMOOTH, NEARNESS).sum(1)),
    # Of the 16 equally likely paths, 3 spell one token and 1 spells two.
    (loss.CTCLoss, {}, (np.zeros((2, 2, 4)), [[2, -1], [0, 1]]), np.log([16 / 3, 16])),
    (loss.CTCLoss, {"layout": "TNC", "label_layout": "TN"}, (np.zeros((2, 1, 4)), [[2], [1]], [1], [1]), np.log([4])),
]


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("kind,options,inputs,want", CASES, ids=[case[0].__name__ for case in CASES])
def test_values(kind, options, inputs, want, hybridize):
    block = kind(weight=3, **options)
    block.hybridize(hybridize)
    got = block(*[nd.array(x, dtype="float64") for x in inputs])
    assert got.shape == np.shape(want)
    assert_allclose(got, 3 * np.array(want), rtol=1e-6)


def test_binary_cross_entropy_is_right_at_zero_and_far_from_it():
    logits, labels = nd.array([0, 0, 200, -200, 20]), nd.array([0, 1, 0, 0, 1])
    logits.attach_grad()
    with autograd.record():
        out = loss.SigmoidBCELoss()(logits, labels)
    out.backward()
    assert_allclose(out, [np.log(2), np.log(2), 200, 0, np.exp(-20)], rtol=1e-5, atol=1e-30)
    assert_allclose(logits.grad, [0.5, -0.5, 1, 0, 0], atol=1e-6)


def test_a_label_too_long_for_ctc_is_infinite_and_spares_the_others():
    scores = nd.zeros((2, 2, 3))
    scores.attach_grad()
    with autograd.record():
        out = loss.CTCLoss()(scores, nd.array([[1, 1], [0, 1]]))
    out.backward()
    assert_allclose(out, [np.inf, np.log(9)], rtol=1e-6)
    assert_allclose(scores.grad, [np.zeros((2, 3)), 1 / 3 - np.eye(2, 3)], atol=1e-6)


@pytest.mark.parametrize(
    "inputs,message",
    [
        (([[2]],), "class 2 is the blank"),
        (([[0.5]],), "whole numbers"),
        (([[0], [1]],), "shape"),
        (([[0]], [5]), "data_lengths"),
        (([[0]], [2], [2]), "label_lengths"),
    ],
)
def test_ctc_refuses_bad_labels_and_lengths(inputs, message):
    with pytest.raises(mx.MXNetError, match=message):
        loss.CTCLoss()(nd.zeros((1, 4, 3)), *map(nd.array, inputs))


@pytest.mark.parametrize("hybridize", [False, True])
def test_shapes_that_would_pair_the_wrong_numbers(hybridize):
    squares, entropy = loss.L2Loss(), loss.SoftmaxCELoss()
    squares.hybridize(hybridize), entropy.hybridize(hybridize)
    pred, classes, weights = nd.array(P), nd.array([0, 1, 2, 3]), np.array([1, 0, 2, 3])
    expected = -special.log_softmax(P, 1).diagonal() * weights
    assert_allclose(entropy(pred, classes, nd.array(weights)).asnumpy(), expected, rtol=1e-5)
    with pytest.raises(mx.MXNetError, match="does not broadcast"):
        entropy(pred, classes, nd.ones(3))
    with pytest.raises(mx.MXNetError, match="transpose"):
        squares(pred, pred.T)
    assert not squares(pred, pred.reshape(-1)).asnumpy().any()


@pytest.mark.parametrize("hybridize", [False, True])
def test_softmax_cross_entropy_has_the_same_two_derivatives_fused_and_traced(hybridize):
    labels, weights = np.array([4, -1, 3, 2]), U[:, 0]
    scores, entropy = nd.array(P, dtype="float64"), loss.SoftmaxCELoss(weight=2)
    scores.attach_grad()
    entropy.hybridize(hybridize)
    with autograd.record():
        values = entropy(scores, nd.array(labels))
        (slope,) = autograd.grad(values, [scores], nd.array(weights, dtype="float64"), create_graph=True)
    slope.backward(nd.array(Q, dtype="float64"))
    p, clipped = np.exp(LOG_P), labels.clip(0, 4)
    assert_allclose(values.asnumpy(), -2 * LOG_P[range(4), clipped])
    assert_allclose(slope.asnumpy(), 2 * weights[:, None] * (p - np.eye(5)[clipped]))
    assert_allclose(scores.grad.asnumpy(), 2 * weights[:, None] * p * (Q - (p * Q).sum(1, keepdims=True)))
