"""The benchmarks on nbtensor, against NumPy. Peers are checked against nbtensor whenever `run` runs them."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse, special

from nbtensor_bench.suite import convnets, worker
from nbtensor_bench.suite.data import Data, converted, leaves, padded
from nbtensor_bench.suite.problems import BENCHMARKS, BEST, HEAD_WIDTH, HEADS, RETRIEVED

SIZE = 0.005
WITHOUT_TORCH = [name for name in BENCHMARKS if name != "pytorch_model"]
CONVNETS = ["resnet_inference", "mobilenet_inference"]


def slow_if(names, slow):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]


def dense(x, layer):
    return x @ layer[0].T + layer[1]


def perceptron(x, layers):
    for layer in layers[:-1]:
        x = np.maximum(dense(x, layer), 0)
    return dense(x, layers[-1])


def log_losses(scores, labels):
    return -special.log_expit(np.where(labels, scores, -scores))


def cross_entropy(scores, labels):
    return -special.log_softmax(scores, axis=1)[np.arange(len(labels)), labels].mean()


def factorization_machine(weights, x, labels):
    linear, factors = weights
    pairs = [
        sum(a * b * factors[i] @ factors[j] for (i, a), (j, b) in itertools.combinations(entries, 2))
        for entries in (zip(row.indices, row.data, strict=True) for row in x)
    ]
    return log_losses(x @ linear[:, 0] + pairs, labels[:, 0]).mean()


def dlrm(weights, fields, numbers, _, labels):
    tables, bottom, top = weights
    vectors = [np.maximum(perceptron(numbers, bottom), 0), *(t[ids] for t, ids in zip(tables, fields, strict=True))]
    products = [(a * b).sum(1) for a, b in itertools.combinations(vectors, 2)]
    return log_losses(perceptron(np.column_stack([vectors[0], *products]), top), labels).sum()


def skipgram(weights, word, others, labels):
    return log_losses(np.einsum("bw,bkw->bk", weights[0][word], weights[1][others]), labels).sum()


def graph_network(weights, graph, features, labels):
    return cross_entropy(graph @ dense(np.maximum(graph @ perceptron(features, weights[:2]), 0), weights[2]), labels)


def transformer(weights, tokens, labels):
    def normalise(x, norm):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * norm[0] + norm[1]

    words, positions, encoders, classify = weights
    x = words[tokens] + positions
    for (first, spread, merge), (second, expand, contract) in encoders:
        parts = np.split(dense(normalise(x, first), spread), 3 * HEADS, axis=-1)
        heads = [parts[head::HEADS] for head in range(HEADS)]
        x = x + dense(np.dstack([special.softmax(q @ k.mT / HEAD_WIDTH**0.5, -1) @ v for q, k, v in heads]), merge)
        hidden = dense(normalise(x, second), expand)
        x = x + dense(hidden * special.ndtr(hidden), contract)
    return cross_entropy(dense(x.mean(1), classify), labels)


def windows(x, side, stride):
    x = np.pad(x, [(0, 0)] * 2 + [(side // 2, side // 2)] * 2)
    return sliding_window_view(x, (side, side), (2, 3))[:, :, ::stride, ::stride]


def convnet(weights, x):
    """Uses the folded weights that the peers get, where nbtensor has a batch normalisation."""

    def convolution(layer):
        weight, bias = layer.folded()
        formula = "nchwij,ocij->nohw" if layer.groups == 1 else "nchwij,coij->nchw"
        side = weight.shape[-1]
        return lambda x: np.einsum(formula, windows(x, side, layer.stride), weight, optimize=True) + bias[:, None, None]

    named = {
        "relu": lambda x: x.clip(0),
        "relu6": lambda x: x.clip(0, 6),
        "pool": lambda x: windows(x, 3, 2).max((4, 5)),
    }
    return dense(convnets.assemble(weights[0], convolution, named)(x).mean((2, 3)), weights[1])


def top_k(weights, users):
    return np.argsort(-users @ weights[0].T)[:, :BEST]


def retrieval(weights, queries, seen):
    return np.argsort(np.where(seen.toarray(), np.inf, -queries @ weights[0].T))[:, :RETRIEVED]


def collection(weights, ids, _):
    return np.stack([table[own] for table, own in zip(weights, ids.T, strict=True)], 1)


def serving(weights, *requests):
    numbers, ids = map(np.concatenate, zip(*requests, strict=True))
    return special.expit(perceptron(np.hstack([numbers, weights[0][ids].reshape(len(ids), -1)]), weights[1]))


REFERENCES = (
    {
        function.__name__: function
        for function in (factorization_machine, dlrm, skipgram, graph_network, transformer, top_k, serving)
    }
    | {"retrieval": retrieval, "collection": collection}
    | dict.fromkeys(CONVNETS, convnet)
)


def set_up(name, dtype):
    problem = BENCHMARKS[name].problem(Data(SIZE, dtype))
    return problem, worker.build(problem, {"library": "nbtensor", "name": name, "device": "cpu"})


@pytest.mark.parametrize("name", slow_if(REFERENCES, CONVNETS))
def test_the_first_step_gives_what_numpy_gives(name):
    problem, step = set_up(name, "float32")
    expected = REFERENCES[name](problem.weights, *problem.batches[0])
    np.testing.assert_allclose(step(0)().squeeze(), np.squeeze(expected), rtol=1e-4, atol=1e-5 * abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["factorization_machine", "matrix_factorization", "collection", "serving"])
def test_a_compiled_benchmark_computes_what_the_plain_one_does(name):
    request = {"name": name, "size": SIZE, "device": "cpu", "seconds": 0, "dtype": "float32"}
    plain, compiled = (worker.measure({**request, "library": side})["result"] for side in ("nbtensor", "compiled"))
    assert compiled == pytest.approx(plain, rel=1e-4)


def test_the_factorization_machine_takes_the_step_that_adam_takes_on_its_true_loss():
    problem, step = set_up("factorization_machine", "float64")
    (x, labels), weights = problem.batches[0], converted(np.copy, problem.weights)
    linear, factors = weights
    scores = x @ linear + ((x @ factors) ** 2 - x.power(2) @ factors**2).sum(1, keepdims=True) / 2
    errors = (special.expit(scores) - labels) / len(labels)
    grads = x.T @ errors, x.T @ (errors * (x @ factors)) - (x.power(2).T @ errors) * factors
    for weight, grad in zip(weights, grads, strict=True):
        weight -= 0.01 * grad / (abs(grad) + 1e-8 / 0.001**0.5)
    step(0)
    assert step(0)().item() == pytest.approx(factorization_machine(weights, x, labels), rel=1e-6)


@pytest.mark.parametrize("name", slow_if(WITHOUT_TORCH, [*CONVNETS, "dlrm", "transformer", "top_k"]))
def test_each_benchmark_computes_the_same_in_both_dtypes(name):
    request = {"name": name, "library": "nbtensor", "size": SIZE, "device": "cpu", "seconds": 0}
    single, double = (worker.measure({**request, "dtype": dtype})["result"] for dtype in ("float32", "float64"))
    assert single > 0 and single == pytest.approx(double, rel=2e-3)


@pytest.mark.slow
def test_the_pytorch_model_learns_the_same_tables_with_either_layer():
    pytest.importorskip("torch")
    problem, results = BENCHMARKS["pytorch_model"].problem(Data(SIZE, "float32")), []
    for library in ("nbtensor", "torch"):
        step = worker.build(problem, {"library": library, "name": "pytorch_model", "device": "cpu"})
        results.append([step(number) for number in range(3)][-1]())
    np.testing.assert_allclose(*results, atol=1e-3)
    assert problem.judge(results[0]) == pytest.approx(problem.judge(results[1]), rel=1e-4)
    assert problem.judge(results[0]) > problem.judge(problem.weights) == 0


@pytest.mark.parametrize(("network", "published"), [(convnets.resnet, 11_689_512), (convnets.mobilenet, 3_504_872)])
def test_the_convnets_have_their_published_sizes(network, published):
    layers, classify = network(Data(1, "float32"))
    sizes, trained = [], lambda layer: [layer.weight, *layer.norm[:2]]
    named = dict.fromkeys(["relu", "relu6", "pool"])
    convnets.assemble(layers, lambda layer: sizes.extend(values.size for values in trained(layer)), named)
    assert sum(sizes) + sum(values.size for values in leaves(classify)) == published


def test_a_search_that_keeps_seen_items_disagrees():
    problem = BENCHMARKS["retrieval"].problem(Data(SIZE, "float32"))
    ((queries, seen),) = problem.batches
    right, wrong = (problem.judge(retrieval(problem.weights, queries, skipped)) for skipped in (seen, 0 * seen))
    assert wrong > 1.02 * right


def test_padding_a_matrix_adds_no_value_and_names_no_new_id():
    ids, values = padded(sparse.csr_matrix([[0, 1.0, 2, 3], [0, 0, 4, 0]]))
    assert ids.tolist() == [[1, 2, 3], [2, 2, 2]] and values.tolist() == [[1, 2, 3], [4, 0, 0]]
