"""Random small models: the compiled step against the plain loop, with any number of threads."""

import os

import numpy as np
import pytest
import scipy.sparse

import nbtensor as mx
from nbtensor import autograd, gluon, nd

OPTIMIZERS = [
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"wd": 0.01}),
    ("adam", {"epsilon": 1e-3}),
    ("adagrad", {"eps": 0.01}),
]
ROWS = 50
# A longer search than the suite has time for.
SEEDS = range(*map(int, os.environ.get("NBTENSOR_TEST_SEEDS", "0,16").split(",")))


class Model:
    """Draws the same operators at every call. All its values have the batch as their first axis."""

    def __init__(self, seed):
        self.seed, self.params = seed, {}
        self.dtype = "float64" if seed % 3 == 2 else "float32"

    def parameter(self, shape, is_table=False):
        self.used += 1
        if self.used not in self.params:
            stype = "row_sparse" if is_table else "default"
            param = self.params[self.used] = gluon.Parameter(shape=shape, dtype=self.dtype, grad_stype=stype)
            param.initialize(mx.init.Zero())
            param.set_data(np.random.default_rng([self.seed, self.used]).normal(0, 0.5, shape))
        return self.params[self.used].data()

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def like(self, x, values):
        """Another value of the shape of `x`, or one that broadcasts to it."""
        fits = [
            y
            for y in values
            if y.ndim == x.ndim and all(m in (n, 1) for m, n in zip(y.shape[1:], x.shape[1:], strict=True))
        ]
        shape = [self.pick([size, size, 1]) for size in x.shape[1:]]
        return self.pick(fits) if self.rng.random() < 0.7 else self.parameter((1, *shape))

    def grow(self, x, values):
        axis = int(self.rng.integers(1, x.ndim)) if x.ndim > 1 else None
        size, like = x.shape[axis or 0], lambda: self.like(x, values)
        steps = [
            lambda: self.pick([nd.tanh, nd.sigmoid, nd.sin, nd.softsign, nd.relu, nd.negative])(x),
            lambda: self.pick([nd.broadcast_add, nd.broadcast_sub, nd.broadcast_mul])(x, like()),
            lambda: x * like(),
            lambda: x / (2 + like().square()),
            lambda: (1 - x * 0.5).clip(-1, 1.5),
            lambda: nd.where(x > 0.1, nd.LeakyReLU(x, act_type="elu"), x**2),
            lambda: x - x.mean(0, keepdims=True),
            lambda: x * (x * like()).mean(),
            lambda: x.expand_dims(self.pick([1, x.ndim])) if x.ndim < 4 else x.flatten(),
            lambda: nd.stack(x, x * like(), axis=self.pick([1, x.ndim])) if x.ndim < 4 else x + x,
        ]
        along_an_axis = [
            lambda: self.pick([nd.sum, nd.mean])(x * like(), axis=axis, keepdims=self.rng.random() < 0.5),
            lambda: x.sum(0, exclude=True) / x[0].size,
            lambda: x.slice_axis(axis, size // 3, size - size // 4),
            lambda: x[:, ::2],
            lambda: nd.concat(x, x.slice_axis(axis, 0, 1), x.tanh(), dim=axis),
            lambda: x.flatten(),
            lambda: x.reshape(0, -1, 2) if x.shape[-1] % 2 == 0 else x.swapaxes(1, axis),
            lambda: nd.FullyConnected(x, self.parameter((4, x[0].size)), no_bias=True, num_hidden=4) / x[0].size ** 0.5,
            lambda: x.softmax(axis=axis),
        ]
        products = [
            lambda: nd.batch_dot(x, x.mean(1, keepdims=True), transpose_b=True) / x.shape[2],
            lambda: nd.batch_dot(x.mean(2, keepdims=True), x, transpose_a=True) / x.shape[1],
            lambda: nd.batch_dot(x.mean(2, keepdims=True), x.mean(1, keepdims=True)),
        ]
        return self.pick(steps + along_an_axis * (x.ndim > 1) + products * 2 * (x.ndim == 3))()

    def __call__(self, ids, lists, matrix):
        self.rng, self.used = np.random.default_rng(self.seed), 0
        width = self.pick([1, 3, 8, 16, 20, 48])
        first, second, third = (self.parameter((ROWS, width), True) for _ in range(3))
        values = [
            nd.Embedding(lists, first, ROWS, width, sparse_grad=True),
            nd.take(second, ids),
            nd.dot(matrix, third),
            nd.Embedding(ids, self.pick([first, second]), ROWS, width, sparse_grad=True),
        ]
        values.append(values[0] * values[3].expand_dims(1))
        values.insert(4, nd.concat(values[2], values[0].flatten(), dim=1))
        for _ in range(self.rng.integers(3, 10)):
            values.append(self.grow(self.pick([*values[-2:], self.pick(values)]), values))
        loss = nd.add_n(*[(x + 1).square().reshape(0, -1).mean(1) for x in (*values[-2:], self.pick(values))])
        return self.pick([loss, loss.sum(), loss.mean() * len(ids)]), values[-1]


def batch(seed, rows, dtype):
    rng = np.random.default_rng([seed, rows])
    ids, lists = (
        nd.array(rng.integers(0, ROWS, shape), dtype=own) for shape, own in ((rows, "int64"), ((rows, 5), "f"))
    )
    return ids, lists, nd.array(scipy.sparse.random(rows, ROWS, 0.1, "csr", dtype, rng), dtype=dtype)


def train(seed, compiled, threads=2):
    """The results of a few steps, and then the weights."""
    model, (name, options) = Model(seed), OPTIMIZERS[seed % len(OPTIMIZERS)]
    batches = [batch(seed, rows, model.dtype) for rows in (37, 37, 37, 700, 1 + seed % 2)]
    model(*batches[0])
    trainer = gluon.Trainer([*model.params.values()], name, {"learning_rate": 0.05, **options})
    step, found = trainer.compile(unwatched(model)), []
    before = mx.get_num_threads()
    mx.set_num_threads(threads)
    try:
        for arrays in batches:
            if compiled:
                found += step(*arrays, batch_size=len(arrays[0]), ignore_stale_grad=True)
                assert "Updates, replayed natively" in step.explain(), step.explain()
            else:
                with autograd.record():
                    found += model(*arrays)
                found[-2].backward()
                trainer.step(len(arrays[0]), ignore_stale_grad=True)
    finally:
        mx.set_num_threads(before)
    return [x.asnumpy() for x in (*found, *[param.data() for param in model.params.values()])]


def unwatched(model):
    """The model as a function that keeps no state: the guards would rightly refuse one that draws from `model.rng`."""
    seed, params = model.seed, model.params

    def loss_fn(*arrays):
        own = Model(seed)
        own.params = params
        return own(*arrays)

    return loss_fn


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_compiled_step_agrees_with_the_plain_loop_and_with_itself_on_other_threads(seed):
    got, tolerance = train(seed, True), 1e-9 if Model(seed).dtype == "float64" else 3e-4
    for own, want in zip(got, train(seed, False), strict=True):
        np.testing.assert_allclose(own, want, rtol=tolerance, atol=tolerance, strict=True)
    for threads in (1, 5):
        for own, other in zip(got, train(seed, True, threads), strict=True):
            np.testing.assert_array_equal(own, other)
