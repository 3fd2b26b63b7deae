"""The run whose checkpoint is kept in golden/checkpoint-VERSION, which every later release must load.

Never rewrite a folder. When the format changes, add one: `python tests/golden_checkpoint.py FOLDER`.
"""

import sys

import numpy as np

import nbtensor as mx
from checkpoint_runs import Growing
from golden_files import IDS, MATRIX, SEED, TABLE, train
from nbtensor import gluon, nd

START = np.tile(TABLE, (40, 1))
EXTRA = {"epoch": 3, "files": ["a", None]}
CHANGED = [7, 65_540]  # in both blocks of a long vector


def model(**options):
    net, two = gluon.contrib.nn.SparseEmbedding(*START.shape), [mx.cpu(0), mx.cpu(1)]
    net.initialize(mx.init.Constant(START))
    others = [Growing(3), gluon.Parameter("long", "null", 66_000, "uint8"), gluon.Parameter("mean", "null", 2)]
    others += [gluon.Parameter(stype, "null", MATRIX.shape, stype=stype) for stype in ("csr", "row_sparse")]
    for param in others:
        param.grad_req = "null"
        param.initialize(mx.init.Zero(), two if param.name == "mean" else None)
    return net, others, gluon.Trainer([net.weight, *others], "adam", options, None)


def write(folder):
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.5)
    net, (growing, long, mean, *sparse), trainer = model(learning_rate=0.5, beta1=0.8, lr_scheduler=schedule)
    train(net, trainer, IDS[:1])
    trainer.save_checkpoint(folder)
    train(net, trainer, IDS[1:2])
    growing.grow(5)
    long.data()[CHANGED] = 9
    mean.data(mx.cpu(1))[:] = 4
    for param in sparse:
        nd.array(MATRIX).tostype(param.stype).copyto(param.data())
    mx.random.seed(SEED)
    mx.random.seed(SEED + 1, mx.cpu(1))
    nd.random.uniform()
    trainer.save_checkpoint(folder, EXTRA)


if __name__ == "__main__":
    write(sys.argv[1])
