"""One way to save or load a table and its Adam state: `python tests/memory_routes.py ROUTE ROWS FOLDER`.

Prints the resident megabytes before the table exists, and their peak. A route that ends in `fresh` loads what the
route before it in `ROUTES` left in the folder.
"""

import logging
import sys
from pathlib import Path

import numpy as np

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym
from nbtensor.gluon.contrib import estimator

WIDTH = 32


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def batches(rows):
    """Ids on every page of the table."""
    return [nd.array(ids, dtype="int64") for ids in np.arange(0, rows, 25).reshape(-1, 4000)]


def gluon_model(rows, is_initialized=True):
    net = gluon.nn.Embedding(rows, WIDTH, sparse_grad=True)
    if is_initialized:
        net.initialize()
    return net, gluon.Trainer(net.collect_params(), "adam")


def train(net, trainer, rows):
    for ids in batches(rows):
        with autograd.record():
            loss = net(ids).square().mean()
        loss.backward()
        trainer.step(1)


def gluon_running(rows, folder):
    net, trainer = gluon_model(rows)
    train(net, trainer, rows)
    net.save_parameters(f"{folder}/weights")
    trainer.save_states(f"{folder}/states")
    trainer.load_states(f"{folder}/states")
    net.load_parameters(f"{folder}/weights")
    train(net, trainer, rows)


def gluon_fresh(rows, folder):
    net, trainer = gluon_model(rows, is_initialized=False)
    trainer.load_states(f"{folder}/states")
    net.load_parameters(f"{folder}/weights")
    train(net, trainer, rows)


def estimator_resumed(rows, folder):
    net, trainer = gluon_model(rows)
    data = [(ids, nd.zeros((len(ids), WIDTH))) for ids in batches(rows)]
    loop = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
    loop.logger.setLevel(logging.ERROR)
    for epochs in (1, 2):
        saver = estimator.CheckpointHandler(folder, max_checkpoints=1, resume_from_checkpoint=True)
        loop.fit(data, epochs=epochs, event_handlers=[saver])


def fit(module, rows, **options):
    data = mx.io.NDArrayIter(nd.concat(*batches(rows), dim=0), batch_size=4000)
    module.fit(data, eval_metric=mx.metric.Loss(), optimizer="adam", num_epoch=2, **options)


def module_running(rows, folder, stype="default", **options):
    table = sym.Embedding(sym.var("data"), sym.var("e_weight", stype=stype), rows, WIDTH, sparse_grad=True)
    module = mx.mod.Module(sym.MakeLoss(sym.square(table)), label_names=None)
    fit(module, rows, epoch_end_callback=mx.callback.do_checkpoint(f"{folder}/net", 2), **options)
    module.save_checkpoint(f"{folder}/net", 2, save_optimizer_states=True)
    module.load_params(f"{folder}/net-0002.params")
    module.load_optimizer_states(f"{folder}/net-0002.states")


def module_fresh(rows, folder, **options):
    module = mx.mod.Module.load(f"{folder}/net", 2, load_optimizer_states=True, label_names=None)
    fit(module, rows, **options)


ROUTES = {
    "gluon_running": gluon_running,
    "gluon_fresh": gluon_fresh,
    "estimator_resumed": estimator_resumed,
    "module_running": module_running,
    "module_fresh": module_fresh,
    "row_sparse_module_running": lambda *given: module_running(*given, "row_sparse", kvstore=mx.kv.create()),
    "row_sparse_module_fresh": lambda *given: module_fresh(*given, kvstore=mx.kv.create()),
}

if __name__ == "__main__":
    start = megabytes("VmRSS")
    ROUTES[sys.argv[1]](int(sys.argv[2]), sys.argv[3])
    print(round(start), round(megabytes("VmHWM")))
