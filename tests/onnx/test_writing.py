"""What reaches the disk, and what is refused."""

import subprocess
import sys

import numpy as np
import pytest

import nbtensor as mx
import onnx
from nbtensor import MXNetError, nd
from nbtensor.gluon import nn
from nbtensor.onnx import export, writing
from onnx_files import Calling, Exported


def layer(units=600):
    block = nn.Dense(units, in_units=3)
    block.initialize(mx.init.Normal(1))
    return block


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_large_weights_go_to_a_second_file_that_moves_with_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MOST_BYTES_INSIDE", 5000)
    (tmp_path / "first").mkdir()
    file = Exported(block := layer(), nd.ones((2, 3)), tmp_path / "first")
    file.check(nd.ones((5, 3)))
    folder = (tmp_path / "first").rename(tmp_path / "second")
    assert contents(folder).keys() == {"net.onnx", "net.onnx.data"} and len(contents(folder)["net.onnx"]) < 1000
    stored = {
        x.name.split("/")[0]: onnx.numpy_helper.to_array(x) for x in onnx.load(folder / "net.onnx").graph.initializer
    }
    np.testing.assert_array_equal(stored["weight"], block.weight.data().asnumpy())


def test_a_failure_leaves_both_files_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MOST_BYTES_INSIDE", 5000)
    export(layer(), nd.ones((2, 3)), tmp_path / "net.onnx")
    before, atomic_write = contents(tmp_path), writing.atomic_write

    def fails_after_the_data(path):
        if str(path).endswith(".onnx"):
            raise OSError("the disk is full")
        return atomic_write(path)

    monkeypatch.setattr(writing, "atomic_write", fails_after_the_data)
    with pytest.raises(OSError, match="full"):
        export(layer(700), nd.ones((2, 3)), tmp_path / "net.onnx")
    assert contents(tmp_path) == before


@mx.operator.register("onnx_test_operator")
class _Prop(mx.operator.CustomOpProp):
    pass


@pytest.mark.parametrize(
    "block, example, cause",
    [
        (Calling(lambda x: nd.Custom(x, op_type="onnx_test_operator")), nd.ones(2), "'onnx_test_operator'"),
        (Calling(lambda x: nd.Dropout(x, mode="always")), nd.ones(2), "_dropout_mask.*Dropout"),
        (Calling(lambda x: x * x.asnumpy().sum()), nd.ones(2), "no values"),
        (Calling(lambda x: x[x > 0]), nd.ones(2), "depends on values"),
        (Calling(lambda x: x if len(x) > 1 else x * x.asscalar()), nd.ones(2), "reads values"),
        (Calling(lambda x: 1), nd.ones(2), "gives no array"),
        (nn.Dense(2, in_units=3), nd.ones((2, 3)), "initialize"),
        (layer(), nd.ones((2, 4)), "shape"),
        (layer(), np.ones((2, 3)), "NDArray.*ndarray"),
        (layer(), (), "NDArray"),
        (mx.sym.var("x"), nd.ones(2), "SymbolBlock"),
    ],
)
def test_a_refusal_names_the_cause_and_keeps_the_file(block, example, cause, tmp_path):
    (tmp_path / "net.onnx").write_text("earlier")
    with pytest.raises(MXNetError, match=cause):
        export(block, example, tmp_path / "net.onnx")
    assert contents(tmp_path) == {"net.onnx": b"earlier"}


@pytest.mark.slow
def test_the_extra_is_named_and_the_command_starts_without_it():
    script = (
        "import sys; sys.modules['onnx'] = None; from nbtensor.cli.main import main; sys.exit(main(['export', 'x']))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("nbtensor: error:") and "the extra `onnx`" in done.stderr
