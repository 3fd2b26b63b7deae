"""Small models for the tests of a Trainer's checkpoints, and ways to compare them."""

import numpy as np

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.core.errors import InvalidArgument
from nbtensor.training.checkpoints.folder import INDEX_NAME


class Run:
    """One table, whose rows get random gradients."""

    def __init__(self, optimizer="adagrad", shape=(2000, 8), ctx=None, kvstore="device", param=None, **options):
        kinds = {key: options.pop(key) for key in ("dtype", "stype", "grad_stype") if key in options}
        self.param = param or gluon.Parameter("weight", shape=shape, **{"grad_stype": "row_sparse"} | kinds)
        self.param.initialize(mx.init.Normal(1), ctx)
        self.trainer = gluon.Trainer([self.param], optimizer, options, kvstore)
        self.save, self.load = self.trainer.save_checkpoint, self.trainer.load_checkpoint

    def step(self, count, seed=0):
        rng = np.random.default_rng(seed)
        rows = np.sort(rng.choice(self.param.shape[0], count, replace=False))
        values = rng.normal(size=(count, *self.param.shape[1:])).astype(self.param.dtype)
        for array in self.param.list_data():
            nd.sparse.row_sparse_array((values, rows), shape=array.shape, ctx=array.ctx).copyto(array.grad)
            array._entry[0].is_fresh = True
        self.trainer.step(1)
        return self


def everything(trainer):
    """The bytes of every weight, companion and state, with the counts and settings."""
    params = trainer._params
    weights = [(x.stype, x.shape, x.asnumpy().tobytes()) for param in params for x in param._arrays.values()]
    companions = [{key: (x.shape, x.dtype, x.tobytes()) for key, x in param._companions().items()} for param in params]
    return weights, companions, trainer._updater.get_states(dump_optimizer=True)


def assert_holds(folder, run, twin):
    twin.load(folder)
    assert everything(twin.trainer) == everything(run.trainer)


def sizes(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir()} if folder.exists() else {}


def bytes_saved(run, folder):
    before = sizes(folder)
    run.save(folder)
    return sum(size for name, size in sizes(folder).items() if name not in before or name == INDEX_NAME)


class Growing(gluon.Parameter):
    """A table whose number of rows changes, with a key for each on the host."""

    def __init__(self, rows=100):
        super().__init__("growing", shape=(rows, 8), grad_stype="row_sparse")
        self.keys = np.arange(rows)

    def grow(self, rows):
        old = self.data().asnumpy()
        self._resume((rows, 8), {"keys": np.r_[self.keys, np.zeros(rows - len(old), "int64")]})
        self.data()[: len(old)] = old

    def _companions(self):
        return {"keys": self.keys}

    def _check_resume(self, shape, companions):
        if shape[1:] != (8,) or [*companions] != ["keys"]:
            raise InvalidArgument("it is not a growing table")

    def _resume(self, shape, companions):
        self.keys = companions["keys"]
        if shape != self.shape:
            self._install(nd.zeros(shape), self.list_ctx(), True)
