"""Programs that test_distributed.py runs on several ranks: `jobs.py NAME ARGUMENT...`, in the folder of the test."""

import gc
import json
import os
import signal
import sys
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.kvstore import world

ROWS, WIDTH, BATCH = 41, 3, 12
OPTIMIZERS = {
    "sgd": {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01},
    "adam": {"learning_rate": 0.05, "wd": 0.01},
    "adagrad": {"learning_rate": 0.1, "wd": 0.01},
    "groupadagrad": {"learning_rate": 0.1},
    "ftrl": {},
    "rmsprop": {"wd": 0.01},
}


class Model(gluon.Block):
    """A sharded table, a replicated one with a row_sparse gradient, and dense weights."""

    def __init__(self, rows=ROWS, in_units=WIDTH):
        super().__init__()
        self.sharded = gluon.contrib.nn.SparseEmbedding(rows, WIDTH)
        self.replicated = gluon.nn.Embedding(ROWS, WIDTH, sparse_grad=True)
        self.out = gluon.nn.Dense(1, in_units=in_units)

    def forward(self, ids):
        return self.out(self.sharded(ids) + self.replicated(ids % ROWS))


def start(optimizer="adam", kvstore="dist_sync", seed=0, **sizes):
    mx.random.seed(seed)
    net = Model(**sizes)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net, gluon.Trainer(net.collect_params(), optimizer, OPTIMIZERS[optimizer], kvstore=kvstore)


def batch(number, rows=ROWS):
    rng = np.random.RandomState(number)
    return rng.randint(0, rows, BATCH), rng.randn(BATCH, 1)


def backward(net, ids, labels):
    with mx.autograd.record():
        loss = (net(nd.array(ids, dtype="int64")) - nd.array(labels)).square().sum()
    loss.backward()


def train(net, trainer, numbers, store=None, rows=ROWS):
    """Each rank takes a share of each batch; without a store, all of it."""
    share = slice(None) if store is None else slice(store.rank, None, store.num_workers)
    for number in numbers:
        backward(net, *[part[share] for part in batch(number, rows)])
        trainer.step(BATCH)


def assert_same(net, reference):
    net.save_parameters("joined.params")
    saved = nd.load("joined.params")
    for name, parameter in reference.collect_params().items():
        assert saved[name].stype == parameter.stype
        np.testing.assert_allclose(saved[name].asnumpy(), parameter.data().asnumpy(), atol=1e-5, err_msg=name)
        if name != "sharded.weight":  # the file shows only one rank's copy
            np.testing.assert_array_equal(net.collect_params()[name].data().asnumpy(), saved[name].asnumpy())


def gluon_matches_one_process():
    store = mx.kv.create("dist_sync")
    for optimizer in OPTIMIZERS:
        net, trainer = start(optimizer, seed=store.rank)  # rank 0's values win
        reference, alone = start(optimizer, "local")
        train(net, trainer, range(4), store)
        train(reference, alone, range(4))
        assert_same(net, reference)
    if store.num_workers > 1:
        with pytest.raises(mx.MXNetError, match="row_sparse_data"):
            net.sharded.weight.data().asnumpy()
        with pytest.raises(IndexError, match="row id 41"):
            net(nd.array([ROWS]))
        net.sharded.weight.set_data(np.full((ROWS, WIDTH), 2 + store.rank))
        np.testing.assert_array_equal(net.sharded(nd.arange(ROWS)).asnumpy(), 2)
    for name in ("sgld", "lamb"):
        with pytest.raises(ValueError, match=name.upper()):
            gluon.Trainer(Model().collect_params(), name, kvstore=store)


def compiled_steps_match_one_process():
    """With a sharded table the step is the plain loop. Without, only the update is."""
    store = mx.kv.create("dist_sync")
    share = slice(store.rank, None, store.num_workers)
    for is_sharded in (True, False):
        results = []
        for kvstore, rows in ((store, share), (None, slice(None))):
            mx.random.seed(0)
            net = Model()
            net.initialize(mx.init.Xavier())
            params = net.collect_params() if is_sharded else net.collect_params("replicated|out")
            forward = net if is_sharded else lambda ids, net=net: net.out(net.replicated(ids))
            trainer = gluon.Trainer(params, "adam", OPTIMIZERS["adam"], kvstore=kvstore)
            step = trainer.compile(lambda ids, labels, forward=forward: (forward(ids) - labels).square())
            for ids, labels in map(batch, range(4)):
                step(nd.array(ids[rows], dtype="int64"), nd.array(labels[rows]), batch_size=BATCH)
            assert ("plain loop" in step.explain()) == (is_sharded and kvstore is store), step.explain()
            results.append(forward(nd.arange(ROWS)).asnumpy())
        np.testing.assert_allclose(*results, atol=1e-5)


def unequal_batches():
    """Rank r has r batches, then comes an empty one on all but the last rank. The last layer's shape is deferred."""
    store = mx.kv.create("dist_sync")
    rank, ranks = store.rank, store.num_workers
    (net, trainer), (reference, alone) = start(in_units=0), start(kvstore=None, in_units=0)
    for model in (net, reference):
        model.out.weight.initialize(mx.init.Constant(0.3))
    for step in range(rank):
        backward(net, *batch(10 * rank + step))
        trainer.step(BATCH)
    store.barrier()
    ids, labels = [part if rank == ranks - 1 else part[:0] for part in batch(99)]
    backward(net, ids, labels)
    trainer.step(len(ids))
    for step in range(ranks - 1):
        parts = [batch(10 * other + step) for other in range(step + 1, ranks)]
        backward(reference, *map(np.concatenate, zip(*parts, strict=True)))
        alone.step(BATCH)
    train(reference, alone, [99])
    assert_same(net, reference)
    if rank == 0:  # the others have finished, and still answer
        np.testing.assert_allclose(net(nd.arange(ROWS)).asnumpy(), reference(nd.arange(ROWS)).asnumpy(), atol=1e-5)


def clipping_between_sum_and_update():
    store = mx.kv.create("dist_sync")
    weight = gluon.Parameter("weight", shape=(2,), init="zeros")
    weight.initialize()
    trainer = gluon.Trainer([weight], "sgd", {"learning_rate": 1 + store.rank}, kvstore=store)
    with mx.autograd.record():
        loss = (weight.data() * nd.array([1, 10])).sum()
    loss.backward()
    trainer.allreduce_grads()
    assert weight.grad().asnumpy().tolist() == [store.num_workers, 10 * store.num_workers]
    weight.grad()[:] = weight.grad().clip(0, 5)
    trainer.update(1)
    assert weight.data().asnumpy().tolist() == [-store.num_workers, -5]


def two_contexts_and_a_second_trainer():
    store, contexts = mx.kv.create("dist_sync"), [mx.cpu(0), mx.cpu(1)]
    net = gluon.nn.HybridSequential()
    net.add(gluon.contrib.nn.SparseEmbedding(5, 1), gluon.nn.Dense(1, in_units=1, use_bias=False))
    for _ in range(2):
        net.initialize(mx.init.One(), contexts, force_reinit=True)
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1}, store)
        with mx.autograd.record():
            losses = [net(nd.array([4], ctx)) for ctx in contexts]
        mx.autograd.backward(losses)
        trainer.step(store.num_workers)
        assert [net(nd.array([0, 4], ctx)).asnumpy().tolist() for ctx in contexts] == [[[-1], [1]]] * 2
    if store.num_workers > 1:
        net.hybridize()
        with pytest.raises(mx.MXNetError, match="outside any hybridized block"):
            net(nd.array([4]))


def store_api():
    store = mx.kv.create("dist_sync")
    rank, ranks = store.rank, store.num_workers
    table = np.arange(14.0).reshape(7, 2)
    values = [nd.full(3, 1 + rank), nd.ones(1 << 17), nd.ones(2, dtype="float16")]
    store.init(["small", "large", "half"], values)
    store.init("table", nd.array(table + rank).tostype("row_sparse"))
    store.pull("small", values[0])
    assert values[0].asnumpy().tolist() == [1, 1, 1]
    store.pushpull(["small", "large", "half"], values)
    assert all((value.asnumpy() == ranks).all() for value in values)
    store.set_optimizer(mx.optimizer.SGD(learning_rate=1))
    store.push("table", nd.sparse.row_sparse_array((np.ones((2, 2), "f"), [rank, 6]), (7, 2)))
    store.push("table", nd.ones((7, 2)))
    table[:ranks] -= 1
    table[6] -= ranks
    rows, whole = nd.sparse.zeros("row_sparse", (7, 2)), nd.zeros((7, 2))
    store.row_sparse_pull("table", rows, row_ids=nd.array([6, rank, 6]))
    assert rows.indices.asnumpy().tolist() == [rank, 6]
    np.testing.assert_array_equal(rows.data.asnumpy(), table[[rank, 6]] - ranks)
    store.pull("table", whole)
    np.testing.assert_array_equal(whole.asnumpy(), table - ranks)
    if ranks > 1:
        with pytest.raises(mx.MXNetError, match="rank 1 is at init"):
            store.init("odd", nd.ones(1 + rank))
        assert mx.get_num_threads() == max(mx.runtime.launcher.available_cores() // ranks, 1)
    with pytest.raises((OSError, mx.MXNetError), match="missing"):
        store.save_optimizer_states("missing/states")


def module_matches_one_process():
    store = mx.kv.create("dist_sync")
    rng = np.random.RandomState(0)
    features, labels = rng.rand(24, ROWS) * (rng.rand(24, ROWS) < 0.2), rng.randn(24, 1)
    weight = mx.sym.var("weight", shape=(ROWS, 1), stype="row_sparse")
    score = mx.sym.broadcast_add(
        mx.sym.sparse.dot(mx.sym.var("data", stype="csr"), weight), mx.sym.var("bias", shape=1)
    )

    def fitted(kvstore, share, size, optimizer):
        mx.random.seed(0)
        module = mx.mod.Module(mx.sym.LinearRegressionOutput(score, name="softmax"))
        data = mx.io.NDArrayIter(nd.array(features[share]).tostype("csr"), labels[share], size)
        options = {"kvstore": kvstore, "optimizer": optimizer, "optimizer_params": OPTIMIZERS[optimizer]}
        module.fit(data, None, "mse", num_epoch=2, sparse_row_id_fn=lambda b: {"weight": b.data[0].indices}, **options)
        return module

    for optimizer in ("sgd", "adam", "adagrad"):
        module = fitted("dist_sync", slice(store.rank, None, store.num_workers), 6 // store.num_workers, optimizer)
        module.save_checkpoint("module", 1, save_optimizer_states=True)
        module.load_optimizer_states("module-0001.states")
        saved = mx.model.load_checkpoint("module", 1)[1]
        for name, value in fitted(None, slice(None), 6, optimizer).get_params()[0].items():
            np.testing.assert_allclose(saved[name].asnumpy(), value.asnumpy(), atol=1e-5)
    if store.num_workers > 1:  # rank 0 has no batches, and still ends with the others' weights
        bias = fitted("dist_sync", slice(6 * store.rank), 3, "sgd").get_params()[0]["bias"]
        store.init("bias", bias)
        first = nd.zeros(1)
        store.pull("bias", first)
        assert bias.asscalar() == first.asscalar() != 0


def traffic():
    store = mx.kv.create("dist_sync")

    def bytes_of_a_step(rows, ids):
        net = gluon.contrib.nn.SparseEmbedding(rows, 64)
        net.initialize(mx.init.Zero())
        trainer = gluon.Trainer(net.collect_params(), "adam", kvstore=store)
        before = store.bytes_sent
        with mx.autograd.record():
            loss = net(nd.array(ids)).sum()
        loss.backward()
        trainer.step(1)
        return store.bytes_sent - before

    ids = np.arange(3000)
    sent = bytes_of_a_step(3000, ids)
    assert sent == bytes_of_a_step(3_000_000, ids) == bytes_of_a_step(3000, np.tile(ids, 4))
    assert bytes_of_a_step(6000, np.arange(6000)) == pytest.approx(2 * sent, rel=0.02)
    assert sent == pytest.approx(3000 * 2 * (8 + 64 * 4) * (1 - 1 / store.num_workers), rel=0.02)


def drawn_values_are_shared_before_use():
    store = mx.kv.create("dist_sync")

    def layers():
        net = gluon.nn.HybridSequential()
        net.add(gluon.nn.Dense(4, "tanh"), gluon.nn.Dense(2, in_units=4), gluon.nn.Dense(1))
        return net

    def output(net):
        with mx.autograd.record():
            out = net(nd.ones((1, 3)))
        out.backward()
        return out.asscalar()

    def is_the_same_everywhere(number):
        return len(set(store._world.gather_json(float(number)))) == 1

    mx.random.seed(store.rank)
    for is_hybrid, is_initialized_first in ((False, True), (True, True), (False, False)):
        net = layers()
        net.hybridize(is_hybrid)
        if is_initialized_first:
            net.initialize(mx.init.Normal(1))
        trainer = gluon.Trainer(net.collect_params(), "sgd", kvstore=store)
        if not is_initialized_first:
            net.initialize(mx.init.Normal(1))
        assert is_the_same_everywhere(output(net))
        trainer.step(1)
        net.initialize(mx.init.Normal(1), force_reinit=True)
        assert is_the_same_everywhere(output(net))
    net = layers()
    net.initialize(mx.init.Normal(1))
    assert not is_the_same_everywhere(output(net))
    with pytest.raises(mx.MXNetError, match="before the first backward pass"):
        gluon.Trainer(net.collect_params(), "sgd", kvstore=store)


def dropped_objects_are_freed():
    """Without the cycle collector, and only once no rank can ask for their rows."""
    store = mx.kv.create("dist_sync")
    gc.disable()
    table = gluon.Parameter(shape=(ROWS, 1), stype="row_sparse", grad_stype="row_sparse")
    table.initialize(mx.init.One())
    trainer, other = gluon.Trainer([table], "adam", kvstore=store), mx.kv.create("dist_sync")
    other.init("rows", nd.ones((ROWS, 1)).tostype("row_sparse"))
    rows = table.row_sparse_data(nd.array([1]))
    with mx.autograd.record():
        loss = nd.Embedding(nd.array([1]), rows, ROWS, 1, sparse_grad=True).sum()
    loss.backward()
    trainer.step(1)
    held = [trainer._updater.states[0][0], trainer._store._arrays_of(0)[0], other._arrays_of("rows")[0]]
    watched = list(map(weakref.ref, held))
    del held, rows, loss
    if store.rank:
        trainer = table = other = None
    store.barrier()
    if not store.rank:
        assert table.row_sparse_data(nd.arange(ROWS)).asnumpy().sum() == pytest.approx(ROWS - 0.001)
    assert all(reference() is not None for reference in watched)
    store.barrier()
    trainer = table = other = None
    store.barrier()
    assert all(reference() is None for reference in watched)
    gc.enable()


def small_messages():
    """Lowers the limit on a message for the jobs that follow, and holds every call of MPI to it."""
    world.MAX_BYTES = 100

    class Checked:
        def __init__(self, comm):
            self.comm = comm

        def __getattr__(self, name):
            def call(*arguments):
                buffers = [argument[0] if isinstance(argument, list) else argument for argument in arguments]
                assert max(getattr(buffer, "nbytes", 0) for buffer in buffers) <= world.MAX_BYTES, name
                return getattr(self.comm, name)(*arguments)

            return call

    world.the_world()._comm = Checked(world.the_world()._comm)


def resume(first, stop):
    """Train the steps from `first` up to `stop`, between checkpoints. The table is large enough to be streamed."""
    store, first, stop, rows = mx.kv.create("dist_sync"), int(first), int(stop), 400_003
    mx.random.seed(first)
    net = Model(rows)
    net.initialize(mx.init.Xavier())
    if first:
        net.load_parameters(f"{first}.params")
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.5)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.1, "lr_scheduler": schedule}, store)
    if first:
        trainer.load_states(f"{first}.states")
    train(net, trainer, [number % 2 for number in range(first, stop)], store, rows)
    net.save_parameters(f"{stop}.params")
    trainer.save_states(f"{stop}.states")


def peak_memory(rows, api):
    """Initialize, step, save and load a table."""
    store, rows = mx.kv.create("dist_sync"), int(rows)
    ids = nd.arange(0, rows, rows // 1000, dtype="int64")
    if api == "gluon":
        net = gluon.contrib.nn.SparseEmbedding(rows, 64)
        net.initialize()
        trainer = gluon.Trainer(net.collect_params(), "sgd", kvstore=store)
        with mx.autograd.record():
            loss = net(ids).sum()
        loss.backward()
        trainer.step(1)
        net.save_parameters("table.params")
        net.load_parameters("table.params")
    else:
        weight = mx.sym.var("weight", stype="row_sparse")
        rows_out = mx.sym.Embedding(mx.sym.var("data"), weight, rows, 64, sparse_grad=True)
        module = mx.mod.Module(mx.sym.MakeLoss(rows_out), label_names=None)
        options = {"kvstore": store, "sparse_row_id_fn": lambda batch: {"weight": batch.data[0]}, "num_epoch": 1}
        saving = mx.callback.do_checkpoint("table")
        module.fit(mx.io.NDArrayIter(ids, batch_size=100), None, "loss", saving, **options)
    with open(f"peak-{store.num_workers}-{store.rank}.json", "w") as file:
        status = Path("/proc/self/status").read_text()  # ru_maxrss would start at the peak of pytest itself
        json.dump(int(status.split("VmHWM:")[1].split()[0]), file)


def failure(kind):
    """Rank 1 fails while it serves rank 0, which is writing over a checkpoint."""
    store = mx.kv.create("dist_sync")
    net, trainer = start(rows=1_000_000)
    net.save_parameters("last.params")
    if store.rank == 0:
        os.link("last.params", "first.params")
    train(net, trainer, [0], store)
    if store.rank == 0:
        net.save_parameters("last.params")
        raise AssertionError("the job went on")
    net(nd.array([1]))
    if kind == "death":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "exit":
        sys.exit(3)
    raise ValueError("a bad batch")


if __name__ == "__main__":
    warnings.simplefilter("error", nd.sparse.StorageFallbackWarning)
    for job in sys.argv[1].split("+"):
        globals()[job](*sys.argv[2:])
