"""Half tables under a real mpiexec, on shared memory. Run as a script, this file is the job."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import gluon, nd


def trained(dtype, kvstore, batch):
    """A sharded table, and replicated ones with a row_sparse and a dense gradient, after many tiny steps."""
    net = gluon.contrib.nn.HybridConcurrent()
    net.add(gluon.contrib.nn.SparseEmbedding(40, 32, dtype))
    net.add(*[gluon.nn.Embedding(40, 32, dtype, sparse_grad=is_sparse) for is_sparse in (True, False)])
    net.initialize(mx.init.One())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 2**-13}, kvstore)
    for step in range(40):
        with mx.autograd.record():
            out = net(nd.array(batch(step), dtype="int64"))
        out.backward()
        trainer.step(1)
    return net


def job():
    store, every = mx.kv.create("dist_sync"), nd.arange(40)
    for dtype in ("float16", "bfloat16"):
        net = trained(dtype, "dist_sync", lambda step: np.arange(40)[store.rank :: 2])
        got, alone = net(every).asnumpy(), trained(dtype, None, lambda step: np.arange(40))(every).asnumpy()
        assert (got[:, 32:] == alone[:, 32:]).all()
        assert all(abs(part.mean(dtype="f8") - (1 - 40 * 2**-13)) < 6e-4 for part in np.split(got, 3, 1))
        net.save_parameters("net.params")
        store.barrier()
        net.load_parameters("net.params")
        assert (net(every).asnumpy() == got).all() and net[0].weight.dtype == dtype
        store.barrier()


@pytest.mark.slow
def test_two_ranks_round_as_one_process(tmp_path):
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec.gforker", path=os.path.dirname(sys.executable))  # this one opens no port
    if mpiexec is None:
        pytest.skip("needs the mpi extra")
    command, environment = [mpiexec, "-n", "2", sys.executable, __file__], os.environ | {"UCX_TLS": "self,sm"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=240)


if __name__ == "__main__":
    job()
