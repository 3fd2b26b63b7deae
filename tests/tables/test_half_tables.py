"""Training float16 and bfloat16 tables, against float32 ones and the two neighbours of each exact result."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import nn
from nbtensor_ops import cpu, launcher, update_rules
from nbtensor_ops.dtypes import working_dtype
from optimizer_cases import OPTIMIZERS, optimizer

HALVES = [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)]
halves = pytest.mark.parametrize("dtype", HALVES, ids=str)
SLOW = pytest.mark.slow


def ids(values):
    return nd.array(values, dtype="int64")


def values_of(block):
    return block.weight.data().asnumpy().astype("f8")


def learn(trainer, loss_fn, *batch):
    with autograd.record():
        loss = loss_fn(*batch)
    loss.backward()
    trainer.step(1)


def gap(values, dtype):
    info = ml_dtypes.finfo(dtype)
    return np.ldexp(float(info.eps), np.frexp(np.maximum(abs(values), float(info.smallest_normal)))[1] - 1)


def stored(exact, dtype, key):
    """`exact` as a step stores it. Momentum 1 adds the velocity to a weight of zero."""
    weight, grad = np.zeros(exact.shape, dtype), np.zeros(exact.shape, working_dtype(dtype))
    cpu.update(update_rules.sgd_momentum, None, grad, weight, [exact.copy()], (0, 0, 1, 0, 1, 0, 0, 0, key))
    return weight


@halves
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype):
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    exponents = rng.integers(info.minexp - info.nmant - 2, info.maxexp - 1, 500)  # subnormals too
    exact = np.ldexp(rng.uniform(-1, 1, 500), exponents).astype("f")
    draws = np.array([stored(exact, dtype, key) for key in rng.integers(1, 2**32, 1000).tolist()], "f8")
    errors = (draws - exact) / gap(exact.astype("f8"), dtype)
    assert abs(errors).max() < 1 and abs(errors.mean(0)).max() < 4.5 * 0.5 / 1000**0.5
    assert abs(np.corrcoef(errors[:, errors.std(0) > 0.3].T) - np.eye((errors.std(0) > 0.3).sum())).max() < 0.2


@halves
def test_nan_infinity_and_overflow_are_kept(dtype):
    nans = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], "u4").view("f")
    special = np.r_[nans, np.float32([np.inf, -np.inf, 2.0**16, -(2.0**127), ml_dtypes.finfo(dtype).max])]
    exact = np.tile(special, 50)
    with np.errstate(all="ignore"):
        assert_array_equal(stored(exact, dtype, 12345).astype("f"), exact.astype(dtype).astype("f"))


@halves
@pytest.mark.parametrize("width", [1, 16])
def test_every_number_that_a_step_leaves_alone_keeps_its_bits(dtype, width):
    every = np.arange(2**16, dtype="u2").view(dtype).reshape(-1, width)
    weight, grad = every.copy(), np.zeros(every.shape, working_dtype(dtype))
    frozen = (0, 0, 1, 0, 0, 0, 0, 0, 2**32 - 1)
    cpu.update(update_rules.ftml, np.arange(len(every)), grad, weight, [np.zeros(every.shape, "f")] * 3, frozen)
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(every)
        assert_array_equal(weight.view("u2")[~is_nan], every.view("u2")[~is_nan])
        assert np.isnan(weight[is_nan]).all()


def twins(dtype, make, sparse_grad=True, shape=(300, 21)):
    """A half table and a float32 one with the same values, each with its trainer."""
    start = np.random.default_rng(0).uniform(1, 2, shape).astype(dtype)
    for kind in (dtype, "float32"):
        table = nn.Embedding(*shape, dtype=kind, sparse_grad=sparse_grad)
        table.weight.set_data(start)
        yield table, gluon.Trainer(table.collect_params(), make())


@halves
@pytest.mark.parametrize("case", OPTIMIZERS)
@pytest.mark.parametrize("sparse_grad", [True, False])
def test_every_optimizer_takes_the_float32_step_on_average(dtype, case, sparse_grad):
    """Most of these steps are far below the gap, so rounding to the nearest would lose them."""
    results, rate = [], 1e-8 if case == "sgld" else 1e-4
    for table, trainer in twins(dtype, lambda: optimizer(case, learning_rate=rate), sparse_grad):
        mx.random.seed(0)
        start = values_of(table)
        for _ in range(2 if case == "lbsgd sums" else 1):
            learn(trainer, table, ids(range(290)))
        results.append(values_of(table))
    got, want = results
    errors = ((got - want) / gap(want, dtype))[:290]
    shares = np.modf(abs(want) / gap(want, dtype))[0][:290]
    assert abs(errors).max() < 1.001 and (got != start).any()
    assert abs(errors.sum()) < 4.5 * (shares * (1 - shares)).sum() ** 0.5 + 1


def trained(dtype, steps=3, resumed_through=None):
    table, trainer = next(twins(dtype, lambda: optimizer("adam"), shape=(3000, 40)))
    for step in range(steps):
        if resumed_through and step == 1:
            table.save_parameters(resumed_through / "table.params")
            trainer.save_states(resumed_through / "table.states")
            table, trainer = next(twins(dtype, lambda: optimizer("adam"), shape=(3000, 40)))
            table.load_parameters(resumed_through / "table.params")
            trainer.load_states(resumed_through / "table.states")
        learn(trainer, table, ids(range(step, 3000)))
    return table.weight.data().asnumpy().tobytes()


@halves
def test_the_noise_follows_neither_the_seed_nor_the_threads_nor_a_restart(dtype, tmp_path):
    before, results = launcher.get_num_threads(), set()
    try:
        for seed, threads, folder in ((0, 1, None), (1, 3, None), (2, 1, tmp_path)):
            mx.random.seed(seed)
            launcher.set_num_threads(threads)
            results.add(trained(dtype, resumed_through=folder))
    finally:
        launcher.set_num_threads(before)
    drawn = nd.random.uniform(shape=3).asnumpy()
    mx.random.seed(2)
    assert len(results) == 1 and (nd.random.uniform(shape=3).asnumpy() == drawn).all()


def test_two_tables_get_different_noise_and_other_float16_weights_none():
    blocks = nn.Embedding(50, 50, dtype="float16"), nn.Embedding(50, 50, dtype="float16")
    params = [*[block.weight for block in blocks], gluon.Parameter(shape=(50, 50), dtype="float16")]
    for param in params:
        param.initialize(mx.init.One())
    with autograd.record():
        loss = nd.add_n(*[param.data() for param in params])
    loss.backward()
    gluon.Trainer(params, "sgd", {"learning_rate": 1e-4}).step(1)
    first, second, plain = (param.data().asnumpy() for param in params)
    assert (first < 1).any() and (second < 1).any() and (first != second).any() and (plain == 1).all()


@halves
@pytest.mark.parametrize("sparse_grad", [True, False])
def test_multi_precision_steps_a_copy_that_follows_writes(dtype, sparse_grad):
    table = nn.Embedding(3, 2, dtype=dtype, sparse_grad=sparse_grad)
    table.initialize(mx.init.One())
    trainer = gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 2**-13, "multi_precision": True})
    for step in range(128):
        if step == 64:
            table.weight.data()[1] = 0.5
        learn(trainer, table, ids([0, 1]))
    assert_array_equal(values_of(table)[:, 0], [1 - 2**-6, 0.5 - 2**-7, 1])


def test_replicas_stay_equal():
    table, contexts = nn.Embedding(30, 8, dtype="bfloat16", sparse_grad=True), [mx.cpu(0), mx.cpu(1)]
    table.initialize(mx.init.One(), contexts)
    trainer = gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 1e-3})
    with autograd.record():
        losses = [table(nd.arange(20, ctx=ctx)) for ctx in contexts]
    autograd.backward(losses)
    trainer.step(1)
    first, second = (array.asnumpy() for array in table.weight.list_data())
    assert first.tobytes() == second.tobytes() and (first[:20] < 1).any()


RNG = np.random.default_rng(1)
GRID = RNG.integers(0, 40, (6, 4))
BATCH = RNG.integers(1, 4, (6, 40)) * (RNG.random((6, 40)) < 0.2)


class Product(nn.embeddings.Table):
    def __init__(self, *shape, dtype):
        super().__init__(*shape, dtype, None, ("row_sparse", "row_sparse"))

    def hybrid_forward(self, F, x, weight):
        return F.dot(x, weight)


def csr(dtype):
    return [nd.array(BATCH, dtype=dtype).tostype("csr")]


# How to make a layer from its shape and dtype, and its inputs from the dtype of its output.
LAYERS = {
    "ids": (lambda *x, dtype: nn.Embedding(*x, dtype, sparse_grad=True), lambda _: [ids(GRID)]),
    "dense gradient": (nn.Embedding, lambda _: [ids(GRID)]),
    "row_sparse": (gluon.contrib.nn.SparseEmbedding, lambda _: [ids(GRID)]),
    "weighted bags": (
        lambda *x, dtype: nn.EmbeddingBag(*x, dtype=dtype, padding_idx=int(GRID[0, 0])),
        lambda dtype: [ids(GRID.ravel()), ids([0, 3, 3, 20]), nd.array(GRID.ravel() % 3, dtype=dtype)],
    ),
    "mean bags": (lambda *x, dtype: nn.EmbeddingBag(*x, "mean", dtype), lambda _: [ids(GRID)]),
    "csr bags": (lambda *x, dtype: nn.EmbeddingBag(*x, "mean", dtype), csr),
    "csr product": (Product, csr),
}


def layer_pair(name, dtype, width):
    start = np.random.default_rng(0).normal(size=(40, width)).astype(dtype)
    for kind in (dtype, np.dtype("float32")):
        layer = LAYERS[name][0](40, width, dtype=kind)
        layer.weight.set_data(start)
        yield layer, LAYERS[name][1](working_dtype(kind))


@halves
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("width", "hybridize"), [(1, False), (19, False), (70, True)])
def test_outputs_and_gradients_are_those_of_float32(dtype, name, width, hybridize):
    results = []
    for layer, inputs in layer_pair(name, dtype, width):
        layer.hybridize(hybridize)
        factors = [x for x in inputs if x.dtype != np.int64 and name != "csr bags"]
        for x in factors:
            x.attach_grad()
        with autograd.record():
            out = layer(*inputs)
        out.backward(nd.array(np.arange(out.size).reshape(out.shape) % 5, dtype=out.dtype))
        results.append([out, layer.weight.grad(), *[x.grad for x in factors]])
    for got, want in zip(*results, strict=True):
        assert (got.dtype, got.stype) == (working_dtype(dtype), want.stype)
        assert_allclose(got.asnumpy(), want.asnumpy(), *[2e-3 if dtype == np.float16 else 1e-6] * 2)


@pytest.mark.parametrize(
    ("dtype", "name", "width", "case", "launches"),
    [
        (HALVES[1], "ids", 21, "adam", ["region", "update_rows"]),
        (HALVES[0], "dense gradient", 3, "sgd", ["update_half"]),
        pytest.param(HALVES[0], "ids", 1, "sgd", ["region", "update_rows"], marks=SLOW),
        pytest.param(HALVES[0], "weighted bags", 5, "groupadagrad", ["pool_rows", "update_rows"], marks=SLOW),
        pytest.param(HALVES[1], "csr product", 70, "adamw", ["pool_rows", "update_rows"], marks=SLOW),
    ],
    ids=str,
)
def test_a_compiled_step_is_native_and_rounds_as_the_plain_one(dtype, name, width, case, launches):
    results = []
    for is_compiled in (False, True):
        layer, inputs = next(layer_pair(name, dtype, width))
        trainer, start = gluon.Trainer(layer.collect_params(), optimizer(case)), values_of(layer)

        def loss_fn(*inputs, layer=layer):
            return layer(*inputs).astype("float32", copy=False) * 0.25

        step = trainer.compile(loss_fn)
        for _ in range(4):
            step(*inputs, batch_size=1) if is_compiled else learn(trainer, loss_fn, *inputs)
        results.append(values_of(layer))
    assert_array_equal(*results)
    assert (results[0] != start).any() and all(word in step.explain() for word in launches), step.explain()


@pytest.mark.parametrize("lookup", [nd.take, lambda table, x: nd.dot(x, table)], ids=["take", "dot"])
def test_a_function_of_a_cast_table_can_be_hybridized(lookup):
    class Squares(nn.Embedding):
        def hybrid_forward(self, F, x, weight):
            return lookup(weight.astype("float32").square(), x)

    x, start, results = ids(GRID) if lookup is nd.take else csr("f")[0], RNG.normal(size=(40, 3)), []
    for hybridize in (False, True):
        layer = Squares(40, 3, "bfloat16", sparse_grad=True)
        layer.weight.set_data(start)
        layer.hybridize(hybridize)
        with autograd.record():
            out = layer(x)
        out.backward()
        results.append(np.r_[out.asnumpy().ravel(), layer.weight.grad().asnumpy().ravel()])
    assert_allclose(*results, rtol=1e-6)


SCRIPT = """
import sys
import nbtensor as mx
from nbtensor import gluon, nd
for dtype in ("float16", "bfloat16"):
    assert "ml_dtypes" not in sys.modules
    for table in (gluon.nn.Embedding(900, 24, dtype, sparse_grad=True), gluon.nn.EmbeddingBag(900, 24, dtype=dtype)):
        table.initialize()
        ids = nd.arange(900, dtype="int64").reshape(30, 30)
        with mx.autograd.record():
            loss = table(ids).astype("float32") * table(ids).astype("float32")
        loss.backward()
        gluon.Trainer(table.collect_params(), "adam").step(1)
        table.quantize()(ids)
assert "llvmlite" not in sys.modules
"""


@pytest.mark.skipif(not mx.runtime.kernel_info().is_prebuilt, reason="needs the prebuilt kernels")
def test_tables_need_no_compiler_and_bfloat16_is_imported_on_first_use():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
