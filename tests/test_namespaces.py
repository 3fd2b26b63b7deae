"""What `import nbtensor` offers, and what it says of the names that it lacks."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import nbtensor as mx
from nbtensor.missing import MISSING, MISSING_MEMBERS


def run(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_lazy_modules_are_listed_and_can_be_imported():
    run("""
import sys
import nbtensor as mx
assert {"nd", "sym", "gluon", "init", "kv", "mod", "io"} <= set(dir(mx))
assert "nbtensor.gluon" not in sys.modules
from nbtensor import nd, sym, init, kv, mod
import nbtensor.ndarray.sparse
assert (nd.sparse, sym, init, kv, mod) == (nbtensor.ndarray.sparse, mx.symbol, mx.initializer, mx.kvstore, mx.module)
assert all(hasattr(mx, name) for name in dir(mx))
""")


def test_every_name_listed_as_missing_is_missing_and_says_so():
    for path in sorted(MISSING):
        namespace, _, name = path.rpartition(".")
        module = importlib.import_module(namespace)
        assert name not in vars(module), f"{path} exists; take it out of missing.py"
        assert name not in {found.name for found in pkgutil.iter_modules(getattr(module, "__path__", []))}
        with pytest.raises(AttributeError, match=f"MXNet has .*{name}, but nbtensor does not"):
            getattr(module, name)


@pytest.mark.parametrize(
    "statement",
    [
        "import nbtensor.rtc",
        "from nbtensor import np",
        "from nbtensor.gluon.contrib.data import text",
        "from nbtensor.ndarray.contrib import fft",
    ],
)
def test_importing_a_missing_name_says_so(statement):
    with pytest.raises(ImportError, match="MXNet has"):
        exec(statement)


def test_the_mxnet_alias_says_so_too():
    program = """
import nbtensor
nbtensor.install_as_mxnet()
try:
    from mxnet.numpy import array
except ImportError as error:
    print(error)
"""
    assert "MXNet has mxnet.numpy" in run(program)


@pytest.mark.parametrize("module", [mx, mx.nd, mx.gluon])
def test_other_names_get_the_usual_error(module):
    with pytest.raises(AttributeError, match="has no attribute 'nothing'"):
        _ = module.nothing


@pytest.mark.slow
def test_mypy_sees_signatures(tmp_path):
    pytest.importorskip("mypy")
    expected = {
        "reveal_type(mx.nd.dot)": "transpose_a: bool",
        "reveal_type(mx.sym.FullyConnected)": "num_hidden: int",
        "reveal_type(mx.gluon.nn.Dense)": "units: int",
        "reveal_type(mx.gluon.Trainer)": "optimizer_params",
        "reveal_type(mx.init.Xavier)": "magnitude: float",
        "mx.nd.dott": "has no attribute",
        "mx.glueon": "has no attribute",
    }
    program = tmp_path / "program.py"
    program.write_text("\n".join(["import nbtensor as mx", *expected]))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    report = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    for number, text in enumerate(expected.values(), start=2):
        assert any(f"program.py:{number}:" in line and text in line for line in report.splitlines()), report


def test_mxnets_inner_module_paths_lead_to_the_same_objects():
    run("""
import nbtensor as mx
mx.install_as_mxnet()
from nbtensor.gluon.rnn.rnn_layer import LSTM
from mxnet.ndarray.ndarray import NDArray
from mxnet.rnn.rnn_cell import LSTMCell
from mxnet.gluon.nn.conv_layers import Conv2D
from mxnet.contrib import sym
from mxnet.base import numeric_types
assert (LSTM, LSTMCell, Conv2D) == (mx.gluon.rnn.LSTM, mx.rnn.LSTMCell, mx.gluon.nn.Conv2D)
assert NDArray is mx.nd.ndarray.NDArray is mx.nd.NDArray
assert (mx.io.io.DataBatch, mx.sym.op.relu, sym) == (mx.io.DataBatch, mx.sym.relu, mx.sym.contrib)
assert isinstance(mx.nd.ones(1).asscalar(), numeric_types)
""")


@pytest.mark.parametrize("owner", [mx.gluon.HybridBlock, mx.nd.NDArray, mx.sym.Symbol, mx.executor.Executor])
def test_missing_members_say_so(owner):
    for name in MISSING_MEMBERS[owner.__name__].split():
        with pytest.raises(AttributeError, match=f"MXNet has {owner.__name__}.{name}, but"):
            getattr(owner, name)


def test_a_block_may_use_the_name_of_a_missing_member():
    block = mx.gluon.HybridBlock()
    block.optimize_for = mx.gluon.nn.Dense(1)
    assert block.optimize_for.weight is block.collect_params()["optimize_for.weight"]
