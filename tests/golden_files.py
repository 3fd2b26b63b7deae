"""The runs whose files are kept in golden/RELEASE, which every later release must load.

Never rewrite a folder. When a format changes, add one: `python tests/golden_files.py tests/golden/RELEASE`, then the
same under `mpiexec -n 2` for the sharded checkpoint.
"""

import pickle
import random
import sys
from pathlib import Path

import numpy as np

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym
from nbtensor.core.launch import launched_ranks
from nbtensor.gluon.contrib import estimator

MATRIX = np.array([[0, 1, 0], [0, 0, 0], [2, 0, 3]])
DTYPES = [
    "float16",
    "float32",
    "float64",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "bool",
]
STYPES = ["default", "csr", "row_sparse"]
TABLE = np.arange(10.0).reshape(5, 2) / 4 - 1
IDS = [[0, 3], [3, 4], [0, 1], [4, 3]]  # of each step; a checkpoint is taken after two
SEED = 7


def arrays():
    named = {dtype: nd.array(MATRIX, dtype=dtype) for dtype in DTYPES}
    return named | {stype: nd.array(MATRIX).tostype(stype) for stype in STYPES}


def adam(net, kvstore="local"):
    options = {"learning_rate": 0.5, "beta1": 0.8, "lr_scheduler": mx.lr_scheduler.FactorScheduler(1, 0.5)}
    return gluon.Trainer(net.collect_params(), "adam", options, kvstore)


def table():
    net = gluon.contrib.nn.SparseEmbedding(*TABLE.shape)
    net.initialize(mx.init.Constant(TABLE))
    return net


def train(net, trainer, steps):
    for ids in steps:
        with autograd.record():
            loss = net(nd.array(ids)).square().sum()
        loss.backward()
        trainer.step(1)


def graph():
    weight = sym.var("table_weight", stype="row_sparse", lr_mult=0.5)
    rows = sym.Embedding(sym.var("data"), weight, *TABLE.shape, sparse_grad=True, name="rows")
    return sym.MakeLoss(sym.sum(sym.square(rows, name="squares"), axis=1, name="sums") * 2, name="loss")


def train_module(module, steps):
    module.bind([("data", (2,))])
    if not module.params_initialized:
        module.init_params(arg_params={"table_weight": TABLE})
    module.init_optimizer(optimizer="adagrad", optimizer_params={"learning_rate": 0.5})
    for ids in steps:
        module.forward_backward(mx.io.DataBatch([nd.array(ids)]))
        module.update()


def fit(folder, batches):
    """Least squares towards 0 on the rows of TABLE, one at a time."""
    net = gluon.nn.Dense(1, use_bias=False, in_units=2)
    net.initialize(mx.init.One())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.5})
    loop = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
    saver = estimator.CheckpointHandler(
        folder, epoch_period=None, batch_period=7, max_checkpoints=1, resume_from_checkpoint=True
    )
    loop.fit([(nd.array([row]), nd.zeros(1)) for row in TABLE], batches=batches, event_handlers=[saver])
    return loop


def seed(value):
    for generator in (mx.random, np.random, random):
        generator.seed(value)


def write_trainer(folder, name, kvstore):
    net = table()
    trainer = adam(net, kvstore)
    train(net, trainer, [ids[kvstore.rank :: kvstore.num_workers] for ids in IDS[:2]])
    net.save_parameters(folder / f"{name}.params")
    trainer.save_states(folder / f"{name}.states")


def write(folder):
    nd.save(folder / "arrays.params", arrays())
    nd.save(folder / "list.params", [nd.array([5]).reshape(()), nd.zeros((0, 2))])
    objects = {"arrays": arrays(), "contexts": [mx.cpu(1), mx.gpu(2)], "symbol": graph()}
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects, 4))
    write_trainer(folder, "trainer", mx.kv.create())
    module = mx.mod.Module(graph(), label_names=None)
    train_module(module, IDS[:2])
    module.save_checkpoint(folder / "module", 2, save_optimizer_states=True)
    seed(SEED)
    fit(folder / "estimator", 7)


if __name__ == "__main__":
    if launched_ranks() > 1:
        write_trainer(Path(sys.argv[1]), "sharded", mx.kv.create("dist_sync"))
    else:
        Path(sys.argv[1]).mkdir()
        write(Path(sys.argv[1]))
