import subprocess
import sys

SCRIPT = """
import importlib, pickle, sys
import mxnet as mx
import mxnet.ndarray.sparse
import mxnet.gluon.data.dataloader as loader
from mxnet import autograd, nd
from mxnet.gluon import nn
from mxnet.mod import Module
import neighbour, nbtensor

class Point:
    pass

assert __name__ == "__main__" and mx is nbtensor and nn is nbtensor.gluon.nn and Module is nbtensor.mod.Module
assert loader.DataLoader is nbtensor.gluon.data.DataLoader and nn.__spec__.name == "nbtensor.gluon.nn"
assert type(pickle.loads(pickle.dumps(Point()))) is Point
try:
    importlib.import_module("mxnet.no_such_part")
except ModuleNotFoundError as error:
    print(error.name, sys.argv[1:], (nd.ones(1) + neighbour.TWO).asscalar())
sys.exit(3)
"""


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def test_a_script_runs_unedited(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("TWO = 2")
    done = run("-m", "nbtensor", tmp_path / "script.py", "-h", "two words")
    assert (done.returncode, done.stdout) == (3, "mxnet.no_such_part ['-h', 'two words'] 3.0\n"), done.stderr


def test_a_missing_script_is_named(tmp_path):
    done = run("-m", "nbtensor", tmp_path / "absent.py")
    assert done.returncode == 2
    assert "absent.py" in done.stderr


def test_another_mxnet_is_not_replaced():
    done = run("-c", "import sys, nbtensor; sys.modules['mxnet'] = sys; nbtensor.install_as_mxnet()")
    assert "another mxnet has been imported" in done.stderr


CHILDREN = """
import multiprocessing
import mxnet as mx

def describe():
    from mxnet.gluon.nn import Dense
    return mx.__version__, list(Dense(1, prefix="fc_").collect_params())

if __name__ == "__main__":
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(describe) == describe() == ("1.9.1", ["fc_weight", "fc_bias"]))
"""


def test_the_alias_holds_in_new_processes(tmp_path):
    (tmp_path / "script.py").write_text(CHILDREN)
    done = run("-m", "nbtensor", tmp_path / "script.py")
    assert done.stdout == "True\nTrue\n", done.stderr
