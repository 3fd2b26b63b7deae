"""The files of every release load whole, and training goes on from them as NumPy says it should."""

import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import golden_checkpoint
import golden_files as runs
import nbtensor as mx
from golden_files import IDS, MATRIX, TABLE
from nbtensor import gluon, nd, sym

GOLDEN = Path(__file__).with_name("golden")


@pytest.fixture(params=sorted(GOLDEN.glob("[0-9]*")), ids=lambda path: path.name)
def folder(request):
    return request.param


def check_arrays(arrays):
    assert list(arrays) == runs.DTYPES + runs.STYPES
    for dtype in runs.DTYPES:
        assert_array_equal(arrays[dtype].asnumpy(), MATRIX.astype(dtype), strict=True)
    for stype in runs.STYPES:
        assert arrays[stype].stype == stype
        assert_array_equal(arrays[stype].asnumpy(), MATRIX.astype("f"), strict=True)
    assert arrays["csr"].indices.asnumpy().tolist() == [1, 0, 2]
    assert arrays["row_sparse"].indices.asnumpy().tolist() == [0, 2]


def check_graph(graph):
    assert graph.list_arguments() == ["data", "table_weight"] and graph.list_outputs() == ["loss_output"]
    assert graph.attr_dict()["table_weight"]["__lr_mult__"] == "0.5"
    assert graph.infer_storage_type()[0] == ["default", "row_sparse"]
    (out,) = graph.eval(data=nd.array([4, 1]), table_weight=nd.array(TABLE).tostype("row_sparse"))
    assert_allclose(out.asnumpy(), 2 * (TABLE[[4, 1]] ** 2).sum(1))


def test_arrays(folder):
    check_arrays(nd.load(folder / "arrays.params"))
    scalar, empty = nd.load(folder / "list.params")
    assert scalar.asnumpy().tolist() == 5 and empty.shape == (0, 2)


def test_a_symbol(folder):
    check_graph(sym.load(folder / "module-symbol.json"))


def test_pickles(folder):
    objects = pickle.loads((folder / "objects.pickle").read_bytes())
    check_arrays(objects["arrays"])
    check_graph(objects["symbol"])
    assert objects["contexts"] == [mx.cpu(1), mx.gpu(2)]


def after_adam(start):
    weight, mean, variance = start.copy(), 0 * start, 0 * start
    for step, ids in enumerate(IDS, 1):
        grad = 2 * weight[ids]
        mean[ids], variance[ids] = 0.8 * mean[ids] + 0.2 * grad, 0.999 * variance[ids] + 0.001 * grad**2
        rate = 0.5**step * np.sqrt(1 - 0.999**step) / (1 - 0.8**step)
        weight[ids] -= rate * mean[ids] / (np.sqrt(variance[ids]) + 1e-8)
    return weight


@pytest.mark.parametrize("name", ["trainer", "sharded"])
def test_a_trainer_goes_on(folder, name):
    net = gluon.contrib.nn.SparseEmbedding(*TABLE.shape)
    net.load_parameters(folder / f"{name}.params")
    trainer = gluon.Trainer(net.collect_params(), "adam")  # the settings and the schedule come from the file
    trainer.load_states(folder / f"{name}.states")
    runs.train(net, trainer, IDS[2:])
    assert_allclose(net.weight.data().asnumpy(), after_adam(TABLE), atol=1e-4)


@pytest.mark.parametrize("sample", sorted(GOLDEN.glob("checkpoint-*")), ids=lambda path: path.name)
def test_a_trainers_checkpoint_goes_on(sample):
    def draws():
        return [nd.random.uniform(ctx=mx.cpu(number)).asscalar() for number in (0, 1)]

    net, (growing, long, mean, csr, row_sparse), trainer = golden_checkpoint.model()
    assert trainer.load_checkpoint(sample) == golden_checkpoint.EXTRA
    resumed = draws()
    mx.random.seed(runs.SEED)
    mx.random.seed(runs.SEED + 1, mx.cpu(1))
    nd.random.uniform()
    assert resumed == draws()
    runs.train(net, trainer, IDS[2:])
    assert_allclose(net.weight.data().asnumpy(), after_adam(golden_checkpoint.START), atol=1e-4)
    assert growing.shape == (5, 8) and growing.keys.tolist() == [0, 1, 2, 0, 0]
    assert_array_equal(long.data().asnumpy(), 9 * np.isin(np.arange(66_000), golden_checkpoint.CHANGED))
    assert [copy.tolist() for copy in mean.list_data()] == [[0, 0], [4, 4]]
    for param, indices in ((csr, [1, 0, 2]), (row_sparse, [0, 2])):
        assert param.data().tolist() == MATRIX.tolist() and param.data().indices.tolist() == indices


def test_a_module_goes_on(folder):
    module = mx.mod.Module.load(folder / "module", 2, load_optimizer_states=True, label_names=None)
    runs.train_module(module, IDS[2:])
    weight, history = TABLE.copy(), 0 * TABLE
    for ids in IDS:
        grad = 2 * weight[ids]
        history[ids] += grad**2
        weight[ids] -= 0.25 * grad / np.sqrt(history[ids] + 1e-7)
    assert_allclose(module.get_params()[0]["table_weight"].asnumpy(), weight, atol=1e-5)


def test_an_estimator_goes_on_in_the_middle_of_an_epoch(folder, tmp_path):
    def draws():
        return nd.random.uniform().asscalar(), np.random.rand(), random.random()

    runs.seed(runs.SEED + 1)
    loop = runs.fit(shutil.copytree(folder / "estimator", tmp_path / "copy"), 9)
    resumed = draws()
    runs.seed(runs.SEED)
    assert resumed == draws()
    weight, momentum, losses = np.ones(2), np.zeros(2), []
    for row in np.tile(TABLE, (2, 1))[:9]:
        losses.append((row @ weight) ** 2 / 2)
        momentum = 0.5 * momentum - 0.1 * (row @ weight) * row
        weight += momentum
    assert_allclose(loop.net.weight.data().asnumpy()[0], weight, atol=1e-6)
    assert loop.train_metrics[0].get()[1] == pytest.approx(np.mean(losses[5:]), 1e-5)


@pytest.mark.parametrize("name", ["arrays.params", "trainer.states"])
def test_a_binary_file_that_was_handled_as_text_is_refused(folder, tmp_path, name):
    good = (folder / name).read_bytes()
    text, path = good.decode("latin-1"), tmp_path / name
    copies = {good + b"\n", good + b"\r\n", good.replace(b"\n", b"\r\n"), good.replace(b"\0", b" ")}
    copies |= {text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")}
    load = nd.load if name.endswith("params") else runs.adam(runs.table()).load_states
    for content in copies - {good}:
        path.write_bytes(content)
        with pytest.raises(mx.MXNetError, match=name):
            load(path)


def test_a_saved_block_loads():
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Dense(1), gluon.nn.Activation("relu"))
    net.load(GOLDEN / "block-1" / "net")
    assert net(nd.array([[1, 2]])).asscalar() == 6
    assert [layer._active for layer in net] == [True, False]
