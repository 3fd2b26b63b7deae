"""Programs that test_rank_checkpoints.py runs on several ranks, in the folder of the test."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import Model, assert_same, backward, batch, start, train

import nbtensor as mx
from nbtensor import gluon, nd

STORE = mx.kv.create("dist_sync")
ROWS = 70_001  # two blocks, and a shard with padding


def folder_bytes(folder):
    STORE.barrier()
    size = sum(path.stat().st_size for path in Path(folder).iterdir())
    STORE.barrier()
    return size


def resume(stop):
    """Goes on to step `stop` from wherever the folder is, and compares with one process that never stopped."""
    net, trainer = start(seed=STORE.rank + stop, rows=ROWS, in_units=0)
    try:
        first = trainer.load_checkpoint("run")
    except FileNotFoundError:
        first, (net, trainer) = 0, start(rows=ROWS)
        mx.random.seed(STORE.rank)
    for step in range(first, stop):
        train(net, trainer, [step], STORE, ROWS)
        before, sent = step and folder_bytes("run"), STORE.bytes_sent
        trainer.save_checkpoint("run", step + 1)
        if step:
            assert folder_bytes("run") - before < before / 100 and STORE.bytes_sent - sent < before / 100
    draws = [nd.random.randint(0, 2**30, (1,)).asscalar().item() for _ in range(3)]
    Path(f"draws-{stop}-{STORE.rank}").write_text(json.dumps(draws))
    reference, alone = start(kvstore="local", rows=ROWS)
    train(reference, alone, range(stop), rows=ROWS)
    assert_same(net, reference)


def what_each_rank_has_of_its_own():
    def begin(seed):
        net = gluon.nn.BatchNorm()
        net.initialize()
        mx.random.seed(seed)
        return net, gluon.Trainer(net.collect_params(), "sgd", kvstore=STORE)

    def go_on(net, trainer):
        with mx.autograd.record():
            loss = net(nd.random.normal(shape=(4, 2))).exp()
        loss.backward()
        trainer.step(4)
        return [param.data().tolist() for param in net.collect_params().values()]

    net, trainer = begin(STORE.rank)
    go_on(net, trainer)
    trainer.save_checkpoint("own", {"rank": STORE.rank})
    expected, (twin, resumed) = go_on(net, trainer), begin(99)
    assert resumed.load_checkpoint("own") == {"rank": STORE.rank}
    assert go_on(twin, resumed) == expected


def ranks_that_were_seeded_alike_stay_alike():
    """The folder is from one process."""
    _, trainer = start(seed=5, rows=ROWS)
    trainer.load_checkpoint("single")
    assert len(set(STORE._world.gather_json(nd.random.uniform().asscalar().item()))) == 1


def one_rank_saves_alone_and_a_table_without_values_loads():
    net, trainer = start("groupadagrad")
    train(net, trainer, [0], STORE)
    if STORE.rank == 1:
        trainer.save_checkpoint("alone", "from 1")
        with pytest.raises(mx.MXNetError, match="could not write"):
            trainer.save_checkpoint(__file__)
    STORE.barrier()
    net.sharded.weight.set_data(np.ones(net.sharded.weight.shape))  # names no rows
    trainer.save_checkpoint("alone-2")
    for folder, weights in (("alone", None), ("alone-2", mx.init.One())):
        twin = Model()
        resumed = gluon.Trainer(twin.collect_params(), "groupadagrad", kvstore=STORE)
        assert resumed.load_checkpoint(folder) == (None if weights else "from 1")
        reference, alone = start("groupadagrad", "local")
        train(reference, alone, [0])
        if weights:
            reference.sharded.initialize(weights, force_reinit=True)
        train(twin, resumed, [1], STORE)
        train(reference, alone, [1])
        assert_same(twin, reference)


def a_failed_load_fails_on_all_ranks():
    net, trainer = start("groupadagrad")
    backward(net, *batch(0))
    with pytest.raises((FileNotFoundError, mx.MXNetError), match="absent"):
        trainer.load_checkpoint("absent" if STORE.rank else "alone")
    trainer.step(1)


if __name__ == "__main__":
    resume(int(sys.argv[1]))
    if STORE.num_workers == 1:
        shutil.copytree("run", "single")
    for job in sys.argv[2:]:
        globals()[job]()
