"""Compiled steps on the GPU: what they cost the host, and that they reach the CPU's weights or its errors."""

import collections
import functools
import re
import signal

import numpy as np
import pytest
import scipy.sparse

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.core.writes import watch_rows
from nbtensor.operators.lookup.bags import embedding_bag
from nbtensor_ops.cuda.generated import regions, replay
from nbtensor_ops.cuda.kernel import _Launch
from step_models import MODELS, Sizes, compiled, matrix_factorization, parameter, rows_of

SMALL = Sizes(rows=30, batch=9, entries=4, width=5)


@pytest.fixture
def counts(gpu, monkeypatch):
    """How often the device is asked to launch a kernel of any kind, to wait, and to allocate."""
    counts, device = collections.Counter(), gpu.device

    def counted(kind, function):
        return lambda *arguments: counts.update([kind]) or function(*arguments)

    for name, kind in {"download": "waits", "synchronize": "waits", "allocate": "allocations"}.items():
        monkeypatch.setattr(device, name, counted(kind, getattr(device, name)))
    loaded = replay._loaded
    monkeypatch.setattr(replay, "_loaded", lambda *arguments: counted("launches", loaded(*arguments)))
    monkeypatch.setattr(_Launch, "__call__", counted("launches", _Launch.__call__))
    return counts


def values(array):
    return array.astype("float64").asnumpy()


def agree(train, tolerance=2e-5):
    """`train` gives arrays and a step, on the current context. Returns what the GPU's step explains."""
    results = []
    for ctx in (mx.cpu(), mx.gpu()):
        with ctx:
            arrays, step = train()
            assert {array.ctx for array in arrays} == {ctx}
            results.append([*map(values, arrays)])
    for want, got in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    assert "plain loop" not in step.explain()
    return step.explain()


def trained(params, optimizer, loss, batches):
    step = gluon.Trainer(params, *optimizer).compile(loss)
    losses = [step(*batch, batch_size=2) for batch in batches]
    return [*losses, *[param.data() for param in params]], step


def ids(values):
    return nd.array(values, dtype="int64")


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_a_sparse_step_makes_few_launches_one_wait_and_no_allocation(model, counts):
    def train():
        params, step, new_batch = compiled(model, SMALL)
        for batch in [new_batch() for _ in range(3)]:
            counts.clear()
            loss = step(*batch, batch_size=1)
            history.append(counts.copy())
        return [loss, *[param.data() for param in params]], step

    history = []
    mx.gpu().empty_cache()
    explanation = agree(train)
    first, _, last = history[-3:]
    assert first["allocations"] > 0
    assert last["allocations"] == 0
    assert last["waits"] == (model is matrix_factorization)  # the columns of a CSR matrix need no check
    assert 0 < last["launches"] <= 10
    assert f"has {last['launches']} native launches, and Python calls 0 " in explanation
    assert "From Python" not in explanation


@pytest.mark.parametrize("count,rows", [(1, 3), (8, 1), (37, 1), (45, 3), (131, 40)])
def test_rows_are_summed_however_often_they_occur(count, rows):
    rng = np.random.default_rng(count)
    chosen, terms = rng.integers(0, rows, count) * 7, rng.integers(-9, 9, (count, 2))
    with mx.gpu():
        table = parameter(rng, 300, 2)
        table.set_data(nd.zeros((300, 2)))
        step = gluon.Trainer([table], "sgd", {"learning_rate": 1}).compile(lambda x, y: rows_of(table, x) * y)
        step(ids(chosen), nd.array(terms, dtype="float32"), batch_size=1)
    expected = np.zeros((300, 2))
    np.subtract.at(expected, chosen, terms)
    np.testing.assert_array_equal(table.data().asnumpy(), expected)


OPTIMIZERS = [
    ("sgd", {"momentum": 0.9, "wd": 0.1, "clip_gradient": 0.2}, "float32", 19),
    ("nag", {"momentum": 0.9}, "float64", 3),
    ("adamw", {"wd": 0.1}, "float16", 4),
    ("adagrad", {}, "bfloat16", 2),
    ("groupadagrad", {}, "float32", 3),
    ("groupadagrad", {}, "float32", 18),
    ("ftrl", {}, "float32", 1),
    ("rmsprop", {"centered": True}, "float32", 2),
    ("adadelta", {}, "float32", 2),
]


@pytest.mark.parametrize("name,options,dtype,width", OPTIMIZERS)
def test_native_optimizers_step_tables_and_dense_weights(name, options, dtype, width):
    def train():
        rng = np.random.default_rng(1)
        table = parameter(rng, 9, width, dtype=dtype)
        scale = parameter(rng, 1, width, dtype="float64" if dtype == "float64" else "float32", grad_stype="default")

        def loss(first, second):
            both = rows_of(table, first).astype(scale.dtype) + rows_of(table, second).astype(scale.dtype)
            return nd.broadcast_mul(both, scale.data()).tanh().sum()

        batches = [[ids(part) for part in rng.integers(0, 4, (2, 3)) + 3 * at] for at in range(2)]
        return trained([table, scale], (name, {"learning_rate": 0.1, "lazy_update": True, **options}), loss, batches)

    explanation = agree(train, 2e-3 if dtype == "float16" else 2e-5)
    assert "From Python: the updates" not in explanation


def test_a_collection_is_one_lookup_and_one_update_beside_dense_layers(counts):
    def train():
        mx.random.seed(0)
        tables, top = gluon.nn.EmbeddingCollection([3, 9, 4], 2), gluon.nn.Dense(1, in_units=6)
        for block in (tables, top):
            block.initialize(mx.init.Normal(0.5))
        params = [tables.weight, top.weight, top.bias]
        batches = [[ids([[0, 8, 3], [2, 8, at]])] for at in range(2)]
        counts.clear()
        return trained(params, ("adam", {"epsilon": 0.01}), lambda x: top(tables(x)).square(), batches), counts["waits"]

    waits = []
    explanation = agree(lambda: waits.append((result := train())[1]) or result[0])
    assert waits == [0, 2]
    assert explanation.count("update_rows") == explanation.count("sort_tiles") == 1
    assert re.search("From Python: FullyConnected.* no native form", explanation)


def test_a_collection_joins_the_bags_of_all_fields_at_once():
    def train():
        mx.random.seed(0)
        tables = gluon.nn.EmbeddingCollection(sizes := [3, 5, 4], 2)
        tables.initialize(mx.init.Normal(0.5))
        shares = [(0.6, 0, 0.4), (0, 0, 0), (0.2, 0.5, 1)]
        batches = [
            [nd.array(scipy.sparse.random(3, size, share, "csr", "float32", 1)) for size, share in zip(sizes, own)]  # noqa: B905
            for own in shares
        ]
        return trained([tables.weight], ("sgd", {}), lambda *bags: (tables([*bags]) - 1).square(), batches)

    explanation = agree(train)
    assert [explanation.count(part) for part in ("join_entries", "pool_rows", "update_rows")] == [1, 1, 1]
    assert "From Python" not in explanation


def test_padded_bags_empty_rows_and_empty_batches():
    def train():
        rng = np.random.default_rng(2)
        table = parameter(rng, 8, 3)

        def loss(x, listed, offsets):
            means = embedding_bag(listed, table.data(), offsets, mode="mean", padding_idx=-1, use_offsets=True)
            return (means + nd.dot(x * x, table.data()) + 1).square()

        matrices = [scipy.sparse.random(3, 8, density, "csr", "float32", 0) for density in (0.1, 0, 0.9)]
        bags = [[1, -1, 1, 7, -1], [-1] * 5, [2] * 5]
        batches = [[nd.array(x), nd.array(y), ids([0, 3, 3])] for x, y in zip(matrices, bags, strict=True)]
        arrays, step = trained([table], ("adam", {"epsilon": 0.01}), loss, batches)
        empty, _ = trained([table], ("sgd", {"wd": 0.5}), lambda x: rows_of(table, x).sum(), [[ids([])]])
        return arrays + empty, step

    assert "From Python: the updates" not in agree(train)


@pytest.mark.parametrize("limits", [{}, {"_LARGEST_SHARE": 1}, {"MOST_WORDS": 12}], ids=["whole", "apart", "halved"])
def test_regions_sum_along_any_axis(monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(regions, name, value)

    def train():
        rng = np.random.default_rng(3)
        table, bias = parameter(rng, 6, 5), parameter(rng, 1, 1, 5, grad_stype="default")

        def loss(x):
            rows = nd.broadcast_add(rows_of(table, x), bias.data())
            joined = nd.concat(rows.sum(axis=1).square(), rows.tanh().mean(axis=2)[:, 1:], dim=1)
            return (joined * joined.sum(axis=1, keepdims=True)).mean()

        return trained([table, bias], ("sgd", {"learning_rate": 0.5}), loss, [[ids(rng.integers(0, 6, (3, 3)))]])

    assert "[region" in agree(train)


def _bag(table, listed, offsets):
    return embedding_bag(listed, table.data(), offsets, use_offsets=True)


@pytest.mark.parametrize(
    "look_up,good,bad",
    [
        (rows_of, [[1, 2]], [[1, 6]]),
        (rows_of, [[1, 2]], [[np.nan, 2]]),
        (_bag, [[1, 2, 3], [0, 2]], [[1, -1, 3], [0, 2]]),
        (_bag, [[1, 2, 3], [0, 1, 2]], [[1, 2, 3], [0, 2, 1]]),
        (_bag, [[1, 2, 3], [0, 2]], [[1, 2, 3], [1, 9]]),
    ],
)
def test_a_bad_id_raises_the_cpus_error_and_changes_nothing(look_up, good, bad):
    def train():
        table, norm = parameter(np.random.default_rng(4), 6, 2), gluon.nn.BatchNorm(in_channels=2)
        norm.initialize()
        params = [table, *norm.collect_params().values()]
        trainer = gluon.Trainer(params, "adam", {"learning_rate": 0.1, "epsilon": 0.01})
        step = trainer.compile(lambda *batch: norm(rows := look_up(table, *batch)).exp() + rows)
        with pytest.raises((IndexError, ValueError)) as caught:
            step(*map(nd.array, bad), batch_size=1)
        errors.append((caught.type, str(caught.value), trainer.optimizer.num_update))
        step(*map(nd.array, good), batch_size=1)  # it would show a changed state or count
        return [param.data() for param in params], step

    errors = []
    agree(train, 1e-4)
    assert errors[0] == errors[1]


def test_a_step_that_starts_on_the_cpu_says_so():
    def train():
        table = parameter(np.random.default_rng(5), 6, 2)
        batch = nd.array([1, 2, 1], mx.cpu())
        return trained([table], ("sgd", {}), lambda x: rows_of(table, x.as_in_context(table.data().ctx)), [[batch]])

    assert "which is in a step on several devices" in agree(train)


def test_a_watcher_hears_of_a_step_but_not_of_one_that_fails():
    with mx.gpu():
        table, seen = parameter(np.random.default_rng(5), 6, 2), []
        step = gluon.Trainer([table], "sgd").compile(lambda x: rows_of(table, x))
        watch_rows(table.data(), seen.append)
        with pytest.raises(IndexError):
            step(ids([1, 6]), batch_size=1)
        step(ids([4, 1]), batch_size=1)
    assert seen == [None]


def test_results_that_are_kept_are_not_overwritten_and_a_jit_block_checks_its_own_ids():
    with mx.gpu():
        table = gluon.nn.Embedding(4, 2)
        table.initialize(mx.init.Normal(1))
        table.hybridize(jit=True)
        with autograd.predict_mode():
            kept = [table(ids([at])) for at in range(4)]
        np.testing.assert_array_equal(nd.concat(*kept, dim=0).asnumpy(), table.weight.data().asnumpy())
        with pytest.raises(IndexError, match="is 4"):
            table(ids([4]))


def test_ctrl_c_at_any_launch_leaves_the_step_whole_or_undone(gpu, monkeypatch, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    loaded, countdown = replay._loaded, [0]

    def interrupting(launcher, *arguments):
        countdown[0] -= 1
        if not countdown[0]:
            signal.raise_signal(signal.SIGINT)
        launcher(*arguments)

    monkeypatch.setattr(replay, "_loaded", lambda *arguments: functools.partial(interrupting, loaded(*arguments)))
    outcomes = []
    with mx.gpu():
        tables = [parameter(np.random.default_rng(0), 4, 2) for _ in range(2)]
        trainer, rows = gluon.Trainer(tables, "sgd", {"learning_rate": 1}), ids([1, 3])
        step = trainer.compile(lambda x: (rows_of(tables[0], x) + rows_of(tables[1], x[::-1])).sum())
        step(rows, batch_size=1)
        for launch in range(1, 1 - countdown[0]):
            before, count, countdown[0] = [values(x.data())[1, 0] for x in tables], trainer.optimizer.num_update, launch
            with pytest.raises(KeyboardInterrupt):
                step(rows, batch_size=1)
            outcomes.append(trainer.optimizer.num_update - count)
            assert [values(x.data())[1, 0] + outcomes[-1] for x in tables] == pytest.approx(before, abs=1e-5)
    assert set(outcomes) == {0, 1}
