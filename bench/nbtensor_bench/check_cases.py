"""What `nbtensor-bench check` runs on each device: operators of every family of kernels, and training steps."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import nbtensor as mx
from nbtensor import autograd, gluon, nd


class Inputs:
    """Arrays that are the same on every device. `n` is the length of a long axis, and `k` of a short one."""

    def __init__(self, ctx: mx.Context, is_small: bool) -> None:
        self.ctx, self.rng = ctx, np.random.default_rng(0)
        # The full sizes take several blocks, with a ragged last one.
        self.n, self.k = (7, 4) if is_small else (1101, 36)
        self.leaves: list[Any] = []

    def data(self, *shape: int, dtype: str = "float32") -> Any:
        """Numbers between -1 and 1."""
        return nd.array(self.rng.uniform(-1, 1, shape), self.ctx, dtype)

    def leaf(self, *shape: int, dtype: str = "float32", grad: str = "default") -> Any:
        """`data` whose gradient, of the storage type `grad`, is compared too."""
        self.leaves.append(self.data(*shape, dtype=dtype))
        self.leaves[-1].attach_grad(stype=grad)
        return self.leaves[-1]

    def table(self) -> Any:
        """A leaf of `n` rows with a row-sparse gradient."""
        return self.leaf(self.n, self.k, grad="row_sparse")

    def ids(self, *shape: int) -> Any:
        """Ids below `n`, of which a few are very frequent."""
        return nd.array(self.rng.zipf(1.5, shape) % self.n, self.ctx, "int64")

    def sparse(self, stype: str = "csr") -> Any:
        """A square matrix with about `k` entries in most rows, and none in the others."""
        is_stored = (self.rng.random((self.n, self.n)) < self.k / self.n) & (self.rng.random((self.n, 1)) < 0.8)
        return nd.array(self.rng.uniform(-1, 1, is_stored.shape) * is_stored, self.ctx, "float32").tostype(stype)


# A case gives its results by name.
Case = Callable[[Inputs], dict[str, Any]]


def _uploads(d: Inputs) -> Any:
    """At full size these go round the pinned memory, from one array that is overwritten while kernels are queued."""
    batch, total = np.zeros((d.n, d.n), "float32"), d.data(d.n, d.n)
    for number in range(d.k):
        batch[number % d.n] += 1
        total = nd.array(batch, d.ctx) - total.T
    return total


def _batch_norm(d: Inputs) -> Any:
    moving = nd.zeros(3, d.ctx), nd.ones(3, d.ctx)
    return nd.BatchNorm(d.leaf(d.n, 3, d.k), d.leaf(3), d.leaf(3), *moving, fix_gamma=False)


def _lstm(d: Inputs) -> Any:
    states = d.leaf(1, d.k, 2), d.leaf(1, d.k, 2)
    return nd.RNN(d.leaf(3, d.k, 2), d.leaf(48), *states, state_size=2, num_layers=1, mode="lstm")


_OPERATORS: dict[str, Callable[[Inputs], Any]] = {
    "uploads": _uploads,
    "arithmetic": lambda d: d.leaf(d.n, d.k) * d.leaf(d.n, 1) - d.leaf(d.k) / 3,
    "functions": lambda d: nd.log1p(nd.exp(d.leaf(d.n))) + nd.tanh(d.leaf(d.n)) * nd.relu(d.leaf(d.n)),
    "integers": lambda d: (d.ids(d.n, d.k) * 3 + 1).astype("int32").sum(axis=0),
    "where": lambda d: nd.where(d.data(d.n) > 0, d.leaf(d.n), d.leaf(d.n)),
    "transpose": lambda d: d.leaf(2, d.n, d.k).transpose((0, 2, 1)),
    "transpose_float16": lambda d: d.leaf(d.n, 3, dtype="float16").T,
    "slice_and_concat": lambda d: nd.concat(d.leaf(d.n, d.k)[:, ::-2], d.leaf(d.n, 3), dim=1),
    "pad": lambda d: nd.pad(d.leaf(1, 2, d.k, 3), mode="reflect", pad_width=(0, 0, 0, 0, 1, 2, 2, 0)),
    "sum": lambda d: d.leaf(d.n, d.k).sum(axis=0),
    "mean_float64": lambda d: d.leaf(d.k, d.n, dtype="float64").mean(axis=1),
    "max": lambda d: d.leaf(d.k, d.n).max(axis=1),
    "argmax": lambda d: d.data(d.k, d.n).argmax(axis=1).astype("int64"),
    "cumsum": lambda d: nd.cumsum(d.leaf(2, d.n), axis=1),
    "sort": lambda d: nd.sort(d.leaf(2, 3 * d.n), axis=1),
    "topk": lambda d: nd.topk(d.data(d.k, d.n), k=3, dtype="int64"),
    "dot": lambda d: nd.dot(d.leaf(d.n, d.k), d.leaf(d.k, 5)),
    "dot_float16": lambda d: nd.dot(d.leaf(3, d.k, dtype="float16"), d.leaf(d.k, d.k, dtype="float16")),
    "batch_dot": lambda d: nd.batch_dot(d.leaf(d.n, 2, d.k), d.leaf(d.n, 3, d.k), transpose_b=True),
    "softmax": lambda d: nd.softmax(d.leaf(d.k, d.n)),
    "layer_norm": lambda d: nd.LayerNorm(d.leaf(d.k, d.n), d.leaf(d.n), d.leaf(d.n)),
    "batch_norm": _batch_norm,
    "convolution": lambda d: nd.Convolution(
        d.leaf(2, 2, d.k, d.k), d.leaf(3, 2, 2, 2), d.leaf(3), kernel=(2, 2), num_filter=3
    ),
    "pooling": lambda d: nd.Pooling(d.leaf(2, 2, d.k, d.k), kernel=(2, 2), stride=(2, 2), pool_type="max"),
    "lstm": _lstm,
    "dropout": lambda d: nd.Dropout(d.leaf(d.n, d.k), p=0.3),
    "random": lambda d: nd.random.normal(shape=(d.n, d.k), ctx=d.ctx),
    "embedding": lambda d: nd.Embedding(d.ids(d.n, d.k), d.table(), d.n, d.k, sparse_grad=True),
    "take": lambda d: nd.take(d.leaf(d.k, d.n), d.ids(d.n), axis=1),
    "pick": lambda d: nd.pick(d.leaf(d.k, d.n), d.ids(d.k), axis=1),
    "one_hot": lambda d: nd.one_hot(d.ids(d.k), d.n),
    "unique": lambda d: nd.unique(d.ids(d.n, d.k)),
    "csr_dot": lambda d: nd.dot(d.sparse(), d.table()),
    "csr_t_dot": lambda d: nd.dot(d.sparse(), d.data(d.n, d.k), transpose_a=True),
    "csr_times_csr": lambda d: nd.dot(d.sparse(), d.sparse()),
    "csr_add": lambda d: d.sparse() + d.sparse(),
    "row_sparse_add": lambda d: d.sparse("row_sparse") + d.sparse("row_sparse"),
}


def _with_gradients(operator: Callable[[Inputs], Any], d: Inputs) -> dict[str, Any]:
    with autograd.record():
        result = operator(d)
    if d.leaves:
        result.backward(d.data(*result.shape, dtype=np.dtype(result.dtype).name))
    return {"result": result} | {f"gradient {number}": leaf.grad for number, leaf in enumerate(d.leaves)}


# A model gives its parameters, a function that draws a batch, and its prediction for one.
Model = tuple[list[Any], Callable[[], list[Any]], Callable[..., Any]]


def _parameter(name: str, *shape: int) -> Any:
    return gluon.Parameter(name, shape=shape, grad_stype="row_sparse")


def _matrix_factorization(d: Inputs) -> Model:
    users, items = (gluon.nn.Embedding(d.n, d.k, sparse_grad=True) for _ in range(2))
    return [users.weight, items.weight], lambda: [d.ids(d.n), d.ids(d.n)], lambda u, i: (users(u) * items(i)).sum(1)


def _logistic_regression(d: Inputs) -> Model:
    weight = _parameter("weight", d.n, 1)
    return [weight], lambda: [d.sparse()], lambda x: nd.dot(x, weight.data(d.ctx)).sum(1)


def _factorization_machine(d: Inputs) -> Model:
    factors = _parameter("factors", d.n, d.k)

    def predict(x: Any) -> Any:
        return (nd.dot(x, factors.data(d.ctx)).square() - nd.dot(x.square(), factors.data(d.ctx).square())).sum(1)

    return [factors], lambda: [d.sparse()], predict


def _bags(d: Inputs) -> Model:
    bags, top = gluon.nn.EmbeddingBag(d.n, d.k, sparse_grad=True), gluon.nn.Dense(2, "tanh", in_units=d.k)
    return [bags.weight, top.weight, top.bias], lambda: [d.ids(d.n, 3)], lambda ids: top(bags(ids)).sum(1)


def _trained(model: Callable[[Inputs], Model], optimizer: str, is_compiled: bool, d: Inputs) -> dict[str, Any]:
    parameters, draw_batch, predict = model(d)
    for parameter in parameters:
        parameter.initialize(ctx=d.ctx)
        parameter.set_data(d.data(*parameter.shape) / 4)
    # With the usual epsilon, the rounding of a gradient near zero would decide a whole step.
    settings = {"sgd": {"momentum": 0.9}, "adam": {"epsilon": 1e-3}, "adagrad": {"eps": 1e-6}}[optimizer]
    trainer = gluon.Trainer(parameters, optimizer, {"learning_rate": 0.1, **settings})

    def loss_of(label: Any, *batch: Any) -> Any:
        return nd.Activation(-label * predict(*batch), act_type="softrelu")

    def plain_step(*batch: Any, batch_size: int) -> Any:
        with autograd.record():
            loss = loss_of(*batch)
        loss.backward()
        trainer.step(batch_size)
        return loss

    step: Any = trainer.compile(loss_of) if is_compiled else plain_step
    # A compiled step traces its first two calls, and replays from the third.
    losses = {f"loss {number}": step(d.data(d.n), *draw_batch(), batch_size=d.n) for number in range(4)}
    if is_compiled and "plain loop" in step.explain():
        raise RuntimeError(f"the step was not compiled: {step.explain()}")
    return losses | {f"parameter {number}": parameter.data(d.ctx) for number, parameter in enumerate(parameters)}


_MODELS = {
    "matrix_factorization": (_matrix_factorization, "adam"),
    "logistic_regression": (_logistic_regression, "sgd"),
    "factorization_machine": (_factorization_machine, "adam"),
    "bags": (_bags, "adagrad"),
}

CASES: dict[str, Case] = {
    **{name: functools.partial(_with_gradients, operator) for name, operator in _OPERATORS.items()},
    **{f"plain_{name}": functools.partial(_trained, *model, False) for name, model in _MODELS.items()},
    **{f"compiled_{name}": functools.partial(_trained, *model, True) for name, model in _MODELS.items()},
}
