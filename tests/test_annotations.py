"""What a type checker makes of users' programs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ACCEPTED = """
import logging
from types import ModuleType
from typing import Any, assert_type

import numpy as np

import nbtensor as mx
from nbtensor import gluon, nd, sym
from nbtensor.gluon.contrib import estimator
from nbtensor.ndarray import NDArray
from nbtensor.symbol import Symbol

class Plain(gluon.nn.Sequential):
    def forward(self, x: NDArray, *others: NDArray) -> NDArray:
        return x

class Hybrid(gluon.HybridBlock):
    def hybrid_forward(self, F: ModuleType, x: Symbol, scale: float) -> Symbol:
        return x * scale

class Doubled(gluon.nn.Dense):
    def hybrid_forward(self, F: Any, x: NDArray, weight: NDArray, bias: NDArray | None = None) -> NDArray:
        return super().hybrid_forward(F, x, weight, bias) * 2

class Cell(gluon.rnn.GRUCell):
    def hybrid_forward(
        self, F: ModuleType, inputs: Symbol, states: list[Symbol], i2h_weight: Symbol, h2h_weight: Symbol,
        i2h_bias: Symbol, h2h_bias: Symbol,
    ) -> tuple[Symbol, list[Symbol]]:
        return inputs, states

class Stop(estimator.StoppingHandler):
    def batch_end(self, estimator: estimator.Estimator, loss: list[NDArray], **kwargs: object) -> bool:
        return estimator.max_epoch is None

class Count(mx.metric.Accuracy):
    def update(self, labels: list[NDArray], preds: list[NDArray]) -> None: ...

class Ramp(mx.init.Initializer):
    def _init_weight(self, name: str, arr: NDArray) -> None: ...

def fill(desc: mx.init.InitDesc, array: NDArray) -> None: ...
def error(label: np.ndarray, pred: np.ndarray) -> float: return 0.0

x, data = nd.ones((2, 3)), sym.var("data")
net = gluon.nn.Dense(2, weight_initializer=Ramp(), bias_initializer="ones", prefix="a_", params=None)
net.initialize(mx.init.Mixed(["a", ".*"], [fill, mx.init.Load({"w": np.ones(2)}, Ramp())]), [mx.cpu()])
gluon.rnn.LSTM(2, use_sequence_length=True, prefix="b_")
gluon.SymbolBlock([data, [data]], data)
cell = gluon.rnn.LSTMCell(2)
cell.unroll(2, [x, x], cell.begin_state(2))
assert_type(cell.unroll(2, [x, x])[1], list[NDArray])
assert_type(cell.unroll(2, data, valid_length=data)[1], list[Symbol])
assert_type(mx.rnn.LSTMCell(2)(data, [data, data])[0], Symbol)
optimizer = mx.optimizer.Adam(wd=0, lr_scheduler=mx.lr_scheduler.FactorScheduler(2), param_dict={0: net.weight})
gluon.Trainer(net.collect_params(), optimizer, kvstore=mx.kv.create())
gluon.Trainer([net.weight], "sgd", {"momentum": 0.9}, None)
metrics, handlers = [Count()], [Stop()]
estimator.Estimator(net, gluon.loss.L2Loss(), metrics, initializer="xavier").fit([(x, x)], event_handlers=handlers)
keys, values = [1, 2], [[x, x], [x]]
mx.kv.create().push(keys, values)
mx.kv.create().init(np.int64(3), x, mx.init.Xavier())
module = mx.mod.Module(data, logger=logging, context=[mx.cpu()], group2ctxs={"a": mx.cpu()})
module.bind([("data", (2, 3))], [mx.io.DataDesc("label", (2,))], grad_req={"w": "add"})
module.fit(
    mx.io.NDArrayIter(x), eval_metric=["acc", error, Count()], optimizer_params=(("wd", 0.1),), num_epoch=1,
    batch_end_callback=[mx.callback.Speedometer(2)], epoch_end_callback=mx.callback.do_checkpoint("a"),
)
mx.test_utils.assert_almost_equal([x, x], np.ones(2))
"""

REFUSED = [
    "gluon.nn.Dense(2, in_unit=3)",
    "gluon.nn.Dense(2, weight_initializer=mx.init.Xavier)",
    "mx.optimizer.Adam(momentum=0.9)",
    "gluon.Trainer(net, 'sgd')",
    "mx.kv.create().push(1, np.ones(2))",
    "mx.rnn.LSTMCell(2)(x, [data, data])",
    "module.update_metric('acc', [x])",
]


def test_mypy_takes_right_calls_and_narrower_overrides_and_refuses_wrong_calls(tmp_path):
    pytest.importorskip("mypy")
    lines = [*ACCEPTED.splitlines(), *REFUSED]
    program = tmp_path / "program.py"
    program.write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    report = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    faulted = {lines[int(number) - 1] for number in re.findall(r"program\.py:(\d+): error", report)}
    assert faulted == set(REFUSED), report
