"""The benchmarks for JAX.

A step is one compiled function, which is given its state to overwrite. To train a table, it gathers the batch's rows,
differentiates with respect to those, and scatters the update in place.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

from nbtensor_bench.suite import problems
from nbtensor_bench.suite.convnets import NORM_EPSILON, Convolution, assemble
from nbtensor_bench.suite.data import Problem, Step, converted, in_turn, joined, leaves, padded
from nbtensor_bench.suite.problems import HEAD_WIDTH, HEADS, LEARNING_RATE, TOKENS

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # handing a step to another thread only adds to its time

_UNCHECKED = "promise_in_bounds"
# Each shape is compiled anew, so a server rounds its requests up to a multiple of this.
_BUCKET = 32


class _Rule(NamedTuple):
    """An optimizer. `apply(step number, gradient, weight, *moments)` gives the new weight and moments."""

    apply: Callable[..., list[Any]]
    moments: int

    def start(self, weight: Any) -> list[Any]:
        return [jnp.array(weight), *(jnp.zeros(weight.shape, weight.dtype) for _ in range(self.moments))]


_SGD = _Rule(lambda number, grad, weight: [weight - LEARNING_RATE * grad], 0)


def _adagrad(rate: float, epsilon: float) -> _Rule:
    def apply(number: Any, grad: Any, weight: Any, squares: Any) -> list[Any]:
        squares = squares + grad**2
        return [weight - rate * grad * jax.lax.rsqrt(squares + epsilon), squares]

    return _Rule(apply, 1)


def _adam(rate: float) -> _Rule:
    def apply(number: Any, grad: Any, weight: Any, mean: Any, variance: Any) -> list[Any]:
        mean, variance = mean + 0.1 * (grad - mean), variance + 0.001 * (grad**2 - variance)
        corrected_rate = rate * (1 - 0.999**number) ** 0.5 / (1 - 0.9**number)
        return [weight - corrected_rate * mean / (jnp.sqrt(variance) + 1e-8), mean, variance]

    return _Rule(apply, 2)


def _gather(table: Any, ids: Any) -> Any:
    return table.at[ids].get(mode=_UNCHECKED)


def _sum_repeats(owners: Any, ids: Any, rows: Any) -> tuple[Any, Any, Any]:
    """Add up the rows of equal ids without a sort, which is slow in XLA.

    Each id writes its place in the batch into the scratch array `owners`, and the one that stays collects the sum.
    Gives that array, each id's owner and the sums.
    """
    owners = owners.at[ids].set(jnp.arange(len(ids), dtype=owners.dtype), mode=_UNCHECKED)
    owner = _gather(owners, ids)
    return owners, owner, jnp.zeros_like(rows).at[owner].add(rows, mode=_UNCHECKED)


def _update_rows(rule: _Rule, number: Any, arrays: list[Any], ids: Any, grad: Any) -> list[Any]:
    rows = rule.apply(number, grad, *(_gather(array, ids) for array in arrays))
    return [array.at[ids].set(new, mode=_UNCHECKED) for array, new in zip(arrays, rows, strict=True)]


def _update_table(rule: _Rule, number: Any, table: list[Any], ids: Any, grad: Any) -> list[Any]:
    """`table` is the weight, its moments and the scratch array."""
    (*arrays, owners), ids, grad = table, ids.ravel(), grad.reshape(ids.size, -1)
    if rule is _SGD:  # linear in the gradient, so repeated ids need no care
        return [arrays[0].at[ids].add(-LEARNING_RATE * grad, mode=_UNCHECKED), owners]
    owners, owner, sums = _sum_repeats(owners, ids, grad)
    return [*_update_rows(rule, number, arrays, ids, _gather(sums, owner)), owners]


def _with_state(
    update: Callable[..., Any], state: Any, batches: list[Any], result_of: Callable[[Any, Any], Any] = lambda _, x: x
) -> Step:
    """`update(state, *batch)` gives the next state and an output. `result_of` picks the result from those two."""
    compiled = jax.jit(update, donate_argnums=0)

    def work(*batch: Any) -> Any:
        nonlocal state
        state, output = compiled(state, *batch)
        return jax.block_until_ready(output)

    return in_turn(work, jax.device_put(batches), lambda output: np.array(result_of(state, output)))


def _training(loss: Callable[..., Any], rule: _Rule, tables: list[Any], layers: list[Any], batches: list[Any]) -> Step:
    """A batch is the ids for each table, and the `rest` of `loss(rows of each table, layers, *rest)`."""
    weights, nesting = jax.tree.flatten(layers)

    def update(state: Any, lookups: list[Any], *rest: Any) -> Any:
        number, lazy, dense = state
        rows = [_gather(table[0], ids) for table, ids in zip(lazy, lookups, strict=True)]
        current = nesting.unflatten([arrays[0] for arrays in dense])
        result, (row_grads, grads) = jax.value_and_grad(loss, argnums=(0, 1))(rows, current, *rest)
        lazy = [_update_table(rule, number, *parts) for parts in zip(lazy, lookups, row_grads, strict=True)]
        dense = [rule.apply(number, grad, *arrays) for grad, arrays in zip(leaves(grads), dense, strict=True)]
        return (number + 1, lazy, dense), result

    lazy = [[*rule.start(table), jnp.zeros(len(table), "int32")] for table in tables]
    first = jnp.ones((), [*tables, *weights][0].dtype)
    return _with_state(update, (first, lazy, [rule.start(weight) for weight in weights]), batches)


class Steps:
    """Each public method sets up the benchmark of its name."""

    def __init__(self, problem: Problem, dtype: str) -> None:
        jax.config.update("jax_enable_x64", dtype == "float64")
        self._weights, self._batches = problem.weights, problem.batches

    def _predicting(self, model: Callable[..., Any], *inputs: Any) -> Step:
        compiled = jax.jit(model)
        return in_turn(lambda *batch: jax.block_until_ready(compiled(*batch)), [jax.device_put(inputs)], np.array)

    def gather(self) -> Step:
        table, gather = jnp.array(self._weights[0]), jax.jit(_gather)
        batches = jax.device_put([batch[:1] for batch in self._batches])
        return in_turn(lambda ids: gather(table, ids).block_until_ready(), batches, np.array)

    def embedding_gradient(self) -> Step:
        def update(owners: Any, table: Any, ids: Any, head: Any) -> Any:
            owners, _, sums = _sum_repeats(owners, ids, head)
            return owners, (_gather(table, ids), sums)

        table = jnp.array(self._weights[0])
        batches = [[table, *batch] for batch in self._batches]
        return _with_state(update, jnp.zeros(len(table), "int32"), batches, lambda _, output: output[1])

    def lazy_adam(self) -> Step:
        (table,), rule = self._weights, _adam(LEARNING_RATE)

        def update(state: Any, ids: Any, grad: Any) -> Any:
            number, arrays = state
            return (number + 1, _update_rows(rule, number, arrays, ids, grad)), number

        start = jnp.ones((), table.dtype), rule.start(table)
        return _with_state(update, start, self._batches, lambda state, _: state[1][0])

    def _clicks(self) -> list[Any]:
        return [[[ids], values[..., None], y] for x, y in self._batches for ids, values in [padded(x)]]

    def logistic_regression(self) -> Step:
        def loss(rows: list[Any], _: Any, values: Any, y: Any) -> Any:
            return _log_losses((rows[0] * values).sum(1), y).mean()

        return _training(loss, _SGD, self._weights, [], self._clicks())

    def factorization_machine(self) -> Step:
        def loss(rows: list[Any], _: Any, values: Any, y: Any) -> Any:
            terms = rows[0] * values
            sums = terms.sum(1)
            pairs = (sums**2 - (terms**2).sum(1))[:, 1:].sum(1, keepdims=True)
            return _log_losses(sums[:, :1] + pairs / 2, y).mean()

        return _training(loss, _adam(LEARNING_RATE), [np.hstack(self._weights)], [], self._clicks())

    def matrix_factorization(self) -> Step:
        def loss(rows: list[Any], _: Any, rating: Any) -> Any:
            return (((rows[0] * rows[1]).sum(1) - rating) ** 2).mean()

        batches = [[ids, rating] for *ids, rating in self._batches]
        return _training(loss, _adam(LEARNING_RATE), self._weights, [], batches)

    def embedding_bags(self) -> Step:
        def loss(rows: list[Any], _: Any, values: list[Any], target: Any) -> Any:
            bags = [(table_rows * scale[..., None]).sum(1) for table_rows, scale in zip(rows, values, strict=True)]
            return ((sum(bags) - target) ** 2).sum()

        batches = [[*zip(*map(padded, fields), strict=True), target] for *fields, target in self._batches]
        return _training(loss, _adagrad(LEARNING_RATE, problems.ADAGRAD_EPSILON**2), self._weights, [], batches)

    def mlp(self) -> Step:
        def loss(_: Any, layers: list[Any], x: Any, y: Any) -> Any:
            return _cross_entropy(_perceptron(layers, x), y)

        layers = _transposed([[weight] for weight in self._weights])
        return _training(loss, _SGD, [], layers, [[[], *batch] for batch in self._batches])

    def dlrm(self) -> Step:
        (table, starts), pairs = joined(self._weights[0]), self._batches[0][2]

        def loss(rows: list[Any], layers: list[Any], numbers: Any, clicked: Any) -> Any:
            summary = jax.nn.relu(_perceptron(layers[0], numbers))
            vectors = jnp.hstack([summary[:, None], rows[0]])
            products = jnp.einsum("bik,bjk->bij", vectors, vectors).reshape(len(vectors), -1)
            return _log_losses(_perceptron(layers[1], jnp.hstack([summary, products[:, pairs]])), clicked).sum()

        batches = [[[np.stack(fields, 1) + starts], numbers, clicked] for fields, numbers, _, clicked in self._batches]
        rule = _adagrad(problems.DLRM_RATE, problems.DLRM_ACCUMULATOR)
        return _training(loss, rule, [table], _transposed(self._weights[1:]), batches)

    def skipgram(self) -> Step:
        def loss(rows: list[Any], _: Any, labels: Any) -> Any:
            return _log_losses((rows[1] * rows[0][:, None]).sum(2), labels).sum()

        return _training(loss, _SGD, self._weights, [], [[ids, labels] for *ids, labels in self._batches])

    def transformer(self) -> Step:
        def loss(_: Any, layers: list[Any], tokens: Any, labels: Any) -> Any:
            words, positions, encoders, classify = layers
            x = (_gather(words, tokens) + positions).reshape(tokens.size, -1)
            for (first_norm, spread, merge), (second_norm, expand, contract) in encoders:
                parts = _dense(spread, _normalise(x, first_norm)).reshape(-1, TOKENS, 3, HEADS, HEAD_WIDTH)
                query, key, value = jnp.einsum("btphw->pbhtw", parts)
                heads = jax.nn.softmax(query @ key.mT / HEAD_WIDTH**0.5) @ value
                x = x + _dense(merge, heads.swapaxes(1, 2).reshape(x.shape))
                x = x + _dense(contract, jax.nn.gelu(_dense(expand, _normalise(x, second_norm)), approximate=False))
            return _cross_entropy(_dense(classify, x.reshape(*tokens.shape, -1).mean(1)), labels)

        layers = [*self._weights[:2], *_transposed(self._weights[2:])]
        return _training(loss, _adam(problems.TRANSFORMER_RATE), [], layers, [[[], *batch] for batch in self._batches])

    def resnet_inference(self) -> Step:
        (layers, classify), ((images,),) = self._weights, self._batches
        features = assemble(layers, _convolution, {"relu": jax.nn.relu, "relu6": jax.nn.relu6, "pool": _pool})
        return self._predicting(
            lambda x: _dense(_transposed(classify), features(x).mean((1, 2))), np.moveaxis(images, 1, -1)
        )

    mobilenet_inference = resnet_inference

    def top_k(self) -> Step:
        def model(users: Any, items: Any) -> Any:
            return jax.lax.top_k(users @ items, problems.BEST)[1]

        return self._predicting(model, *self._batches[0], *_transposed(self._weights))

    def serving(self) -> Step:
        table, layers = jnp.array(self._weights[0]), _transposed(self._weights[1])

        @jax.jit
        def model(table: Any, numbers: Any, ids: Any) -> Any:
            return jax.nn.sigmoid(_perceptron(layers, jnp.hstack([numbers, table[ids].reshape(len(ids), -1)])))

        def answer(numbers: Any, ids: Any) -> Any:
            count, rows = len(ids), len(ids) + -len(ids) % _BUCKET
            bucket = np.zeros((rows, numbers.shape[1]), numbers.dtype), np.zeros((rows, ids.shape[1]), np.int32)
            bucket[0][:count], bucket[1][:count] = numbers, ids
            return np.asarray(model(table, *bucket))[:count]

        return in_turn(lambda *requests: [answer(*request) for request in requests], self._batches, np.concatenate)


def _transposed(layers: list[Any]) -> list[Any]:
    return converted(lambda values: np.ascontiguousarray(values.T), layers)


def _dense(layer: list[Any], x: Any) -> Any:
    return functools.reduce(jnp.add, layer[1:], x @ layer[0])


def _perceptron(layers: list[Any], x: Any) -> Any:
    for depth, layer in enumerate(layers):
        x = _dense(layer, jax.nn.relu(x) if depth else x)
    return x


def _normalise(x: Any, norm: list[Any]) -> Any:
    return norm[0] * jax.nn.standardize(x, epsilon=NORM_EPSILON) + norm[1]


def _convolution(layer: Convolution) -> Callable[[Any], Any]:
    weight, bias = layer.folded()
    convolve = functools.partial(
        jax.lax.conv_general_dilated,
        rhs=np.einsum("oihw->hwio", weight),
        window_strides=(layer.stride, layer.stride),
        padding=[(layer.padding, layer.padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=layer.groups,
    )
    return lambda x: convolve(x) + bias


def _pool(x: Any) -> Any:
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))


def _log_losses(score: Any, label: Any) -> Any:
    return jax.nn.softplus(score) - label * score


def _cross_entropy(scores: Any, labels: Any) -> Any:
    return (jax.nn.logsumexp(scores, axis=1) - scores[jnp.arange(len(labels)), labels]).mean()
