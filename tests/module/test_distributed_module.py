import os
import shutil
import subprocess
import sys

import pytest

PROGRAM = """
import glob
import numpy as np
import nbtensor as mx
from nbtensor_ops.launcher import pool_statistics

ROWS, WIDTH = 2**19, 16
rng = np.random.RandomState(0)
ids, labels = rng.randint(0, 50, (3, 2, 4)) * 10007, rng.randn(3, 2, 4)
table = mx.sym.var("e_weight", stype="row_sparse")
rows = mx.sym.Embedding(mx.sym.var("data"), table, input_dim=ROWS, output_dim=WIDTH, sparse_grad=True)
net = mx.sym.LinearRegressionOutput(mx.sym.FullyConnected(rows, num_hidden=1, name="fc"), name="softmax")
store = mx.kv.create("dist_sync")


def trained(ids, labels, kvstore):
    mx.random.seed(1)
    mod = mx.mod.Module(net)
    mod.fit(
        mx.io.NDArrayIter(ids.ravel(), labels.ravel(), ids[0].size),
        eval_metric="mse",
        kvstore=kvstore,
        optimizer_params={"learning_rate": 0.1, "momentum": 0.9},
        initializer=mx.init.Normal(0.5),
        num_epoch=2,
        sparse_row_id_fn=lambda batch: {"e_weight": batch.data[0]},
    )
    return mod


sharded = trained(ids[:, store.rank], labels[:, store.rank], store)
sharded.set_params(*sharded.get_params())
sharded.save_checkpoint("m", 1, save_optimizer_states=True)
assert len(glob.glob("m-*")) == 3  # no rank goes on before every file is in place
assert pool_statistics()[0] < 1.3 * ROWS * WIDTH * 4  # half of the table, and half of its momentum
try:
    sharded.predict(ids[0, 0].astype("f"))
    raise AssertionError("computed without rows")
except mx.MXNetError as error:
    assert "sparse_row_id_fn" in str(error)
store.barrier()
saved = mx.model.load_params("m", 1)[0]
for name, value in trained(ids, labels, "local").get_params()[0].items():
    np.testing.assert_allclose(saved[name].asnumpy(), value.asnumpy(), 1e-4, 1e-6)
print("agreed")
"""


@pytest.mark.slow
def test_two_ranks_match_one_process_without_holding_the_table(tmp_path):
    launcher = shutil.which("mpiexec.gforker", path=os.path.dirname(sys.executable))
    if launcher is None:
        pytest.skip("needs the mpi extra")
    done = subprocess.run(
        [launcher, "-n", "2", sys.executable, "-c", PROGRAM],
        cwd=tmp_path,
        env=os.environ | {"UCX_TLS": "self,sm"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout.count("agreed")) == (0, 2), done.stderr
