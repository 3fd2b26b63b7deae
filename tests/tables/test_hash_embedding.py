import copy
import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.core import writes
from nbtensor.gluon import nn
from nbtensor.gluon.contrib import estimator

GOLDEN = Path(__file__).parents[1] / "golden"
KEYS = np.array([0, -1, -(2**63), 2**63 - 1, *[7 + (at << 32) for at in range(1996)]])


def ids(values):
    return nd.array(np.asarray(values, "int64"), dtype="int64")


def ready(block, optimizer="sgd", init=None, **options):
    block.initialize(init or mx.init.One())
    return block, gluon.Trainer(block.collect_params(), optimizer, {"learning_rate": 0.1, **options})


def learn(trainer, loss_fn, *batch):
    with autograd.record():
        loss = loss_fn(*batch)
    loss.backward()
    trainer.step(1)


def close(got, want, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(got), np.asarray(want), rtol=tolerance, atol=tolerance)


class Pair(nn.HybridBlock):
    """Looks one table up twice."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, a, b, head):
        return self.table(a) * self.table(b) * head


def stepper(net, trainer, way):
    if way == "compiled":
        step = trainer.compile(net)
        return lambda *batch: step(*batch, batch_size=1), step
    net.hybridize(way != "eager", **({"jit": True} if way == "jit" else {}))
    return lambda *batch: learn(trainer, net, *batch), None


@pytest.mark.parametrize(
    ("way", "optimizer", "options"),
    [
        *[(way, "adam", {}) for way in ("eager", "hybridized", "jit", "compiled")],
        ("eager", "groupadagrad", {}),
        ("eager", "rmsprop", {}),
        ("compiled", "rmsprop", {}),
        ("eager", "adamax", {}),
        ("eager", "dcasgd", {"momentum": 0.5}),
    ],
)
def test_it_trains_like_a_plain_table_while_it_grows(way, optimizer, options):
    rng, used = np.random.default_rng(0), np.zeros(len(KEYS), bool)
    net, trainer = ready(Pair(nn.HashEmbedding(3)), optimizer, **options)
    plain, reference = ready(Pair(nn.Embedding(len(KEYS), 3, sparse_grad=True)), optimizer, **options)
    take_step, compiled = stepper(net, trainer, way)
    for limit in (6, 6, 6, 100, 100, 400, 2000, 2000, 2000):
        a, b, head = rng.integers(0, limit // 2, 300), rng.integers(0, limit, 300), nd.array(rng.random((300, 3)) / 99)
        take_step(ids(KEYS[a]), ids(KEYS[b]), head)
        learn(reference, plain, ids(a), ids(b), head)
        used[a] = used[b] = True
    close(net.table(ids(KEYS)), plain.table.weight.data().asnumpy() * used[:, None], 1e-4)
    assert sorted(net.table.ids().asnumpy()) == sorted(KEYS[used])
    close(net.table.weight.data()[: len(net.table)], net.table(net.table.ids()), 0)
    if compiled and optimizer == "adam":
        assert "update_rows" in compiled.explain() and "traced again" not in compiled.explain()


@pytest.mark.parametrize("way", ["hybridized", "jit", "compiled"])
def test_every_way_of_running_evicts_and_draws_alike(way):
    """The table is smaller than a step's ids, so the second lookup evicts rows of the first."""
    results = []
    for own in ("eager", way):
        mx.random.seed(0)
        rng = np.random.default_rng(0)
        net, trainer = ready(Pair(nn.HashEmbedding(3, min_count=2, max_rows=70)), "adam", mx.init.Normal(1))
        take_step, _ = stepper(net, trainer, own)
        for _ in range(12):
            take_step(*[ids(KEYS[rng.integers(0, 200, 80)]) for _ in range(2)], nd.array(rng.random((80, 3))))
        results.append(net.table(ids(KEYS[:200])))
        assert len(net.table) == 70
    close(*results, 1e-4)


@pytest.mark.parametrize("goes_backward_first", [False, True])
def test_the_gradient_of_an_evicted_id_does_not_reach_its_successor(goes_backward_first):
    table, trainer = ready(nn.HashEmbedding(1, max_rows=2), momentum=0.5)
    learn(trainer, table, ids([10]))
    with autograd.record():
        loss = table(ids([10, 20])).sum()
    if goes_backward_first:
        loss.backward()
    with autograd.train_mode():
        table(ids([20, 30]))
    if not goes_backward_first:
        loss.backward()
    trainer.step(1)
    learn(trainer, table, ids([30]))
    close(table(ids([10, 20, 30])), [[0], [0.9], [0.9]])


def test_gradients_add_up_while_it_grows():
    table, trainer = ready(nn.HashEmbedding(1))
    table.weight.grad_req = "add"
    for count in (10, 500):
        with autograd.record():
            loss = table(ids(KEYS[:count]))
        loss.backward()
    assert table.weight.grad().shape == table.weight.data().shape == table.weight.shape == (512, 1)
    trainer.step(1)
    close(table(ids(KEYS[:501])).reshape(-1), [0.8] * 10 + [0.9] * 490 + [0])


def test_a_penalty_on_the_whole_weight_adds_to_the_lookups():
    table, trainer = ready(nn.HashEmbedding(1))
    step = trainer.compile(lambda a, b: table(a).sum() + table(b).sum() + table.weight.data().square().sum())
    step(ids(KEYS[:1]), ids(KEYS[1:200]), batch_size=1)
    close(table(ids(KEYS[:2])), [[0.7], [0.7]])


def test_unknown_ids_and_empty_batches_are_no_error():
    table, trainer = ready(nn.HashEmbedding(2, min_count=9), "adam")
    step = trainer.compile(table)
    for batch in (ids([[1, 2]]), ids([])):
        learn(trainer, table, batch)
        assert not step(batch, batch_size=1).asnumpy().any()
    assert len(table) == 0 and table


def test_rows_come_from_the_initializer_and_a_frozen_table_keeps_them():
    table, _ = ready(nn.HashEmbedding(8), init=mx.init.Normal(3))
    table.setattr("grad_req", "null")
    with autograd.train_mode():
        first = np.concatenate([table(ids(part)).asnumpy() for part in np.split(KEYS, [1, 5, 1024, 1030])])
    assert first.std() == pytest.approx(3, rel=0.03) and len(np.unique(first, axis=0)) == len(KEYS)
    close(table(ids(KEYS)), first, 0)
    table.initialize(force_reinit=True)
    assert len(table) == 0


def test_ids_of_other_dtypes_mean_the_same_or_are_refused():
    table, trainer = ready(nn.HashEmbedding(1))
    learn(trainer, table, nd.array([3, -4]))
    close(table(nd.array([3, -4, 5], dtype="int32")), [[0.9], [0.9], [0]])
    for bad, message in ((2.0**24, "rounded"), (0.5, "whole number"), (np.nan, "whole number")):
        with pytest.raises(ValueError, match=message), autograd.train_mode():
            table(nd.array([8, bad]))
    with pytest.raises(TypeError, match="NDArray"):
        table([1])
    assert len(table) == 2


@pytest.mark.parametrize("options", [{"min_count": 0}, {"max_rows": 0}, {"max_rows": 2**31}, {"dtype": "int32"}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=r"min_count|max_rows|floating"):
        nn.HashEmbedding(2, **options)


def test_files_and_copies_resume_training(tmp_path):
    def go_on(table, trainer, start):
        for at in range(start, start + 400, 40):
            learn(trainer, lambda x: table(x).square(), ids(KEYS[at : at + 90]))
        return table(ids(KEYS))

    (table, trainer), (loaded, resumed) = (ready(nn.HashEmbedding(2, max_rows=300), "adam") for _ in range(2))
    go_on(table, trainer, 0)
    go_on(loaded, resumed, 1000)
    table.save_parameters(tmp_path / "a.params")
    trainer.save_states(tmp_path / "a.states")
    loaded.load_parameters(tmp_path / "a.params")
    resumed.load_states(tmp_path / "a.states")
    copies = [(loaded, resumed), copy.deepcopy((table, trainer)), pickle.loads(pickle.dumps((table, trainer)))]
    want = go_on(table, trainer, 300)
    for other in copies:
        close(go_on(*other, 300), want, 0)


@pytest.mark.parametrize("options", [{}, {"min_count": 2, "max_rows": 900}])
def test_a_checkpoint_resumes_a_compiled_run_exactly(options, tmp_path):
    def start():
        table, trainer = ready(nn.HashEmbedding(16, **options), "adam", mx.init.Normal(1))
        return table, trainer, trainer.compile(lambda x: table(x).square())

    def go_on(step, numbers, after=lambda: None):
        for number in numbers:
            step(ids(np.random.default_rng(number).choice(KEYS[: 150 * number], 400)), batch_size=1)
            after()

    (table, trainer, step), (twin, resumed, twin_step) = start(), start()
    go_on(twin_step, [13])
    go_on(step, range(1, 9), lambda: trainer.save_checkpoint(tmp_path))
    go_on(step, range(9, 14))
    resumed.load_checkpoint(tmp_path)
    go_on(twin_step, range(9, 14))
    assert twin.ids().asnumpy().tolist() == table.ids().asnumpy().tolist()
    close(twin(ids(KEYS)), table(ids(KEYS)), 0)


@pytest.mark.parametrize("options", [{}, {"min_count": 2}, {"max_rows": 90}, {"min_count": 2, "max_rows": 90}])
def test_a_failed_compiled_step_leaves_no_mark(options):
    results = []
    for fails in (False, True):
        rng, other = np.random.default_rng(0), nn.Embedding(2, 3)
        other.initialize(mx.init.One())
        net, trainer = ready(Pair(nn.HashEmbedding(3, **options)), "adam")
        step = trainer.compile(lambda a, b, last, net=net, other=other: net(a, b, 1) * other(last + 0 * b))
        for limit in range(20, 400, 40):
            batch, lost = ([ids(KEYS[rng.integers(0, top, 70)]) for _ in range(2)] for top in (limit, 300))
            step(*batch, ids([1]), batch_size=1)
            if fails:
                with pytest.raises(IndexError):
                    step(*lost, ids([2]), batch_size=1)
            results.append([net.table.ids().asnumpy(), net.table.weight.data().asnumpy()])
    np.testing.assert_equal(results[10:], results[:10])


def test_a_compiled_step_tells_watchers_its_rows():
    table, trainer = ready(nn.Embedding(9, 2, sparse_grad=True, padding_idx=-1))
    step, reports = trainer.compile(lambda a, b: table(a) + table(b)), []
    writes.watch_rows(table.weight.data(), reports.append)
    step(ids([7, -1]), ids([2, 7]), batch_size=1)
    assert [set(rows) for rows in reports] == [{2, 7}]


def test_an_estimator_resumes_with_a_table_that_has_grown(tmp_path):
    def fit(folder, epochs):
        table, trainer = ready(nn.HashEmbedding(1), "adam")
        loop = estimator.Estimator(table, gluon.loss.L2Loss(), trainer=trainer, train_metrics=mx.metric.MSE())
        loader = gluon.data.DataLoader(gluon.data.ArrayDataset(KEYS[:200], np.zeros((200, 1), "f")), 50)
        handler = estimator.CheckpointHandler(str(tmp_path / folder), resume_from_checkpoint=True)
        loop.fit(loader, epochs=epochs, event_handlers=[handler])
        return table(ids(KEYS[:200]))

    fit("stopped", 1)
    close(fit("stopped", 2), fit("whole", 2), 0)


def test_loading_other_ids_resets_the_state_of_their_slots():
    table, trainer = ready(nn.HashEmbedding(1), momentum=0.5)
    learn(trainer, table, ids([1, 2]))
    table.load_dict({"weight": nd.ones((2, 1)), "weight.ids": ids([1, 9])})
    learn(trainer, table, ids([1, 2, 9]))
    close(table(ids([1, 2, 9])), [[0.85], [0.9], [0.9]])


def test_an_empty_table_is_saved_too(tmp_path):
    ready(nn.HashEmbedding(2))[0].save_parameters(tmp_path / "a.params")
    table, trainer = ready(nn.HashEmbedding(2))
    learn(trainer, table, ids([1]))
    table.load_parameters(tmp_path / "a.params")
    assert len(table) == 0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"weight": np.ones((2, 1))}, "needs 'weight.ids'"),
        ({"weight": np.ones((2, 3)), "weight.ids": [1, 2]}, "rows of 1 values"),
        ({"weight": np.ones((2, 1)), "weight.ids": [1]}, "an int64 id for each"),
        ({"weight": np.ones((2, 1)), "weight.ids": [1, 1]}, "an id twice"),
        ({"weight": np.ones((4, 1)), "weight.ids": [1, 2, 3, 4]}, "4 ids, but max_rows is 3"),
    ],
)
def test_values_that_do_not_fit_change_nothing(values, message):
    table, trainer = ready(nn.HashEmbedding(1, max_rows=3))
    learn(trainer, table, ids([5]))
    with pytest.raises(ValueError, match=message):
        table.load_dict({name: ids(x) if name.endswith("ids") else nd.array(x) for name, x in values.items()})
    close(table(ids([5, 1])), [[0.9], [0]])


def test_the_golden_file_loads():
    table = nn.HashEmbedding(2, max_rows=3)
    table.load_parameters(GOLDEN / "hash-embedding-1.params")
    close(table(ids([-5, 2**62, 0, 1])), [[1, 2], [3, 4], [5, 6], [0, 0]], 0)
    with autograd.train_mode():
        table(ids([1]))
    assert sorted(table.ids().asnumpy()) == [-5, 0, 1]


def test_the_golden_checkpoint_resumes():
    """It was saved after a step on the ids -5, -5 and 7."""
    table, trainer = ready(nn.HashEmbedding(1, min_count=2), init=mx.init.Zero())
    trainer.load_checkpoint(GOLDEN / "hash-checkpoint-1")
    learn(trainer, table, ids([-5, 7, 8]))
    close(table(ids([-5, 7, 8])), [[0.6], [0.9], [0]])


def test_each_context_has_the_same_rows_also_after_a_cast():
    contexts, table = [mx.cpu(0), mx.cpu(1)], nn.HashEmbedding(1)
    table.initialize(mx.init.One(), contexts)
    table.hybridize()
    table.cast("float64")
    trainer = gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 0.25})
    with autograd.record():
        losses = [table(ids(KEYS[:count]).as_in_context(ctx)) for count, ctx in zip((1, 99), contexts, strict=True)]
    autograd.backward(losses)
    trainer.step(1)
    for ctx in contexts:
        close(table(ids(KEYS[:2]).as_in_context(ctx)), [[0.5], [0.75]], 0)


def test_what_a_graph_cannot_hold_runs_eagerly_or_is_refused(tmp_path):
    table, trainer = ready(nn.HashEmbedding(1))
    step = trainer.compile(lambda x: table(x) / len(table))
    for key in range(4):
        close(step(ids([key]), batch_size=1), [[1 / (key + 1)]])
    with pytest.raises(mx.MXNetError, match="save_parameters"):
        table.export(tmp_path / "table")
    assert not list(tmp_path.iterdir())


def test_a_dropped_table_is_freed_at_once():
    table, trainer = ready(nn.HashEmbedding(1, max_rows=5))
    learn(trainer, table, ids([1]))
    reference = weakref.ref(table.weight)
    gc.disable()
    try:
        del table, trainer
        assert reference() is None
    finally:
        gc.enable()
