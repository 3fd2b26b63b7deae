"""The ready models against their definitions, for ids and for matrices."""

import itertools

import numpy as np
import pytest
from scipy import sparse

import nbtensor as mx
from nbtensor import models, nd

SIZES, FIELDS = (3, 2, 4), np.repeat([0, 1, 2], (3, 2, 4))


def perceptron(x, weights, name):
    for layer in itertools.count():
        x = weights[f"{name}.{layer}.weight"] @ x
        if f"{name}.{layer}.bias" not in weights:
            return x
        x = np.maximum(x + weights[f"{name}.{layer}.bias"], 0)


def definition(kind, w, x, numbers):
    score = x @ w["weights.weight"] + w["slopes.weight"] @ numbers + w["bias"][0]
    if kind == "Linear":
        return score
    factors, pairs = x[:, None] * w["factors.weight"], [*itertools.combinations(range(len(x)), 2)]
    vectors = np.array([factors[field == FIELDS].sum(axis=0) for field in range(3)])
    inputs = np.append(vectors, numbers)
    if kind == "FFM":
        factors = factors.reshape(len(x), 3, -1)
        return score + w["mix"] @ sum(factors[i, FIELDS[j]] * factors[j, FIELDS[i]] for i, j in pairs)
    if kind in ("FM", "DeepFM"):
        score = score + w["mix"] @ sum(factors[i] * factors[j] for i, j in pairs)
        return score if kind == "FM" else score + perceptron(inputs, w, "deep")
    if kind == "DCN":
        crossed = inputs
        for at in range(2):
            down, up, bias = (w[f"crosses.{at}.{name}"] for name in ("0.weight", "1.weight", "1.bias"))
            crossed = inputs * (up @ down @ crossed + bias) + crossed
        return score + w["head.weight"] @ crossed + perceptron(inputs, w, "deep")
    vectors = np.vstack([perceptron(numbers, w, "bottom"), vectors])
    return score + perceptron(np.append(vectors[0], (vectors @ vectors.T)[np.tril_indices(4)]), w, "top")


def randomised(net, rng):
    net.initialize()
    learned = {name: p for name, p in net.collect_params().items() if p.grad_req != "null"}
    for parameter in learned.values():
        parameter.set_data(nd.array(rng.normal(0, 0.4, parameter.shape)))
    return {name: parameter.data().asnumpy().astype(float) for name, parameter in learned.items()}


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("kind", ["Linear", "FM", "FFM", "DeepFM", "DCN", "DLRM"])
def test_a_block_equals_its_definition(kind, outputs):
    rng, net = np.random.default_rng(0), getattr(models, kind)(SIZES, 2, outputs)
    weights, numbers, ids = randomised(net, rng), rng.normal(size=(5, 2)), rng.integers(SIZES, size=(5, 3))
    bags = sparse.random(5, 9, 0.6, "csr", "f4", 0)
    inputs = [(nd.array(ids, dtype="int64"), np.eye(9)[ids + np.array([0, 3, 5])].sum(axis=1))]
    inputs.append((nd.array(bags), bags.toarray()))
    for is_hybridized, (x, dense) in itertools.product((False, True), inputs):
        net.hybridize(is_hybridized)
        wanted = [definition(kind, weights, *row) for row in zip(dense, numbers, strict=True)]
        np.testing.assert_allclose(net(x, nd.array(numbers)).asnumpy(), wanted, rtol=1e-4, atol=1e-4)
    with pytest.raises(mx.MXNetError, match="numbers"):
        net(inputs[0][0])


@pytest.mark.parametrize("kind", [models.MatrixFactorization, models.CosineFactorization])
def test_the_vectors_of_a_factorization_give_its_scores(kind):
    net = kind((3, 4), 5)
    weights = randomised(net, np.random.default_rng(0))
    users, items = np.split(weights["factors.weight"], [3])
    wanted = users @ items.T
    if kind is models.CosineFactorization:
        wanted /= np.outer(np.linalg.norm(users, axis=1), np.linalg.norm(items, axis=1))
    else:
        wanted += weights["weights.weight"][:3] + weights["weights.weight"][3:].T + weights["bias"]
    scores = net(nd.array([*np.ndindex(3, 4)], dtype="int64"))
    for got in (scores.reshape(3, 4), nd.dot(*net.vectors(), transpose_b=True)):
        np.testing.assert_allclose(got.asnumpy(), wanted, atol=1e-5)
