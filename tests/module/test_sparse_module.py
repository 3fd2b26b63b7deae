import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as mx
from nbtensor import nd, sym

TABLE = np.random.RandomState(1).randn(9, 2).astype("f")


def lookup(stype, rows=9, width=2, **options):
    weight = sym.var("e_weight", stype=stype)
    out = sym.Embedding(sym.var("data"), weight, input_dim=rows, output_dim=width, sparse_grad=True)
    mod = mx.mod.Module(sym.MakeLoss(out), label_names=None, **options)
    mod.bind([mx.io.DataDesc("data", (4,), "int64")])
    return mod


def ids(*values):
    return mx.io.DataBatch([nd.array(values, dtype="int64")])


def rows_of(batch):
    return {"e_weight": batch.data[0]}


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("context", [mx.cpu(), [mx.cpu(0), mx.cpu(1)]])
def test_the_store_holds_the_true_weights(stype, context):
    mod, store, expected = lookup(stype, context=context), mx.kv.create(), 2 * TABLE
    mod.init_params(arg_params={"e_weight": TABLE})
    mod.init_optimizer(store, optimizer_params={"learning_rate": 1, "rescale_grad": 1})
    mod.prepare(ids(1, 1, 1, 1), rows_of)
    mod.set_params({"e_weight": 2 * TABLE}, {})
    for values in np.random.RandomState(2).randint(0, 8, (3, 4)):
        mod.prepare(ids(*values), rows_of)
        mod.forward_backward(ids(*values))
        assert_allclose(mod.get_outputs()[0], expected[values], 1e-6)
        mod.update()
        np.subtract.at(expected, values, 1)
    pulled = nd.zeros((9, 2))
    store.pull("e_weight", pulled)
    assert_allclose(pulled, expected, 1e-5)
    weight = mod.get_params()[0]["e_weight"]
    assert weight.stype == stype
    assert_allclose(weight.asnumpy(), expected, 1e-5)


def test_the_module_sees_only_pulled_rows_and_bad_ids_change_nothing():
    mod = lookup("row_sparse")
    mod.init_params(arg_params={"e_weight": TABLE})
    mod.init_optimizer(mx.kv.create())
    mod.prepare(ids(3, 5), rows_of)
    with pytest.raises(IndexError, match="e_weight"):
        mod.prepare(ids(9), rows_of)
    mod.forward(ids(3, 4, 5, 6))
    assert_allclose(mod.get_outputs()[0], TABLE[3:7] * [[1], [0], [1], [0]])


@pytest.mark.parametrize("kvstore", [lambda: "local", mx.kv.create])
def test_steps_on_a_table_far_larger_than_memory(kvstore):
    mod = lookup("row_sparse", 2**40, 64, context=[mx.cpu(0), mx.cpu(1)])
    mod.init_params(mx.init.Zero())
    mod.init_optimizer(kvstore(), optimizer_params={"learning_rate": 1, "rescale_grad": 1})
    for batch in (ids(2**39, 5, 5, 7), ids(5, 2**39)):
        mod.prepare(batch, rows_of)
        mod.forward_backward(batch)
        mod.update()
    weight = mod.get_params()[0]["e_weight"]
    assert weight.indices.asnumpy().tolist() == [5, 7, 2**39]
    assert weight.data.asnumpy()[:, 0].tolist() == [-3, -1, -2]


def test_a_dense_table_is_not_copied_back_from_a_store():
    mod, store = lookup("default"), mx.kv.create()
    mod.init_params()
    mod.init_optimizer(store)
    mod.forward_backward(ids(1, 2, 3, 4))
    mod.update()
    assert np.shares_memory(np.asarray(store._values["e_weight"]), np.asarray(mod._exec_group.param_arrays[0][0]))


@pytest.mark.parametrize("rows", [8, 9, 69])
def test_predict_gives_every_row_of_a_file(tmp_path, rows):
    (tmp_path / "rows.svm").write_text("".join(f"0 0:{row}\n" for row in range(rows)))
    data = mx.io.LibSVMIter(data_libsvm=str(tmp_path / "rows.svm"), data_shape=(1,), batch_size=4)
    mod = mx.mod.Module(sym.sum(sym.var("data", stype="csr"), axis=1), label_names=None)
    mod.bind(data.provide_data, for_training=False)
    mod.init_params()
    assert mod.predict(data).asnumpy().tolist() == list(range(rows))
