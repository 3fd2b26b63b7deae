"""Under mpiexec, large arrays stay in their file or recipe until they are used. No MPI is needed for that."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd
from nbtensor.ndarray.streamed import source_of

VALUES = np.arange(1.0, 1_200_001, dtype="f").reshape(-1, 3)


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_a_loaded_table_survives_its_file_and_saves_the_same_bytes(tmp_path, monkeypatch, stype):
    nd.save(tmp_path / "a", {"table": nd.array(VALUES).tostype(stype), "small": nd.ones(2)})
    monkeypatch.setenv("PMI_SIZE", "2")
    loaded, original = nd.load(tmp_path / "a"), (tmp_path / "a").read_bytes()
    nd.save(tmp_path / "a", nd.ones(1))
    nd.save(tmp_path / "b", loaded)
    assert (tmp_path / "b").read_bytes() == original and source_of(loaded["table"]) is not None
    np.testing.assert_array_equal((loaded["table"] * 2).asnumpy(), VALUES * 2)
    (tmp_path / "b").write_bytes(original[:-2000])
    with pytest.raises(ValueError, match="truncated"):
        nd.load(tmp_path / "b")


def test_a_table_that_is_never_sharded_gets_its_usual_values(monkeypatch):
    def drawn():
        mx.random.seed(0)
        net = mx.gluon.nn.Sequential()
        net.add(mx.gluon.contrib.nn.SparseEmbedding(9, 2), mx.gluon.nn.Dense(1, in_units=2))
        net.initialize(mx.init.Xavier())
        return source_of(net[0].weight.data()) is not None, net(nd.arange(9)).asnumpy().tolist()

    was_streamed, usual = drawn()
    monkeypatch.setenv("PMI_SIZE", "2")
    assert not was_streamed and drawn() == (True, usual)
