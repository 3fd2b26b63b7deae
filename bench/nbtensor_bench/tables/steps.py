"""The same training step on two kinds of table, timed in alternating bursts."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.problems import LEARNING_RATE

BATCH = 8192
# So many batches take their turns that the rarer rows have left the cache when they come again.
_BATCHES = 128
_BURST, _FEWEST_BURSTS = 16, 3
_IDS_ADDED_AT_ONCE = 2**18


class _Side:
    """Trains a table with AdaGrad to give `target` for each batch of ids, by the plain loop or a compiled step."""

    def __init__(self, table: Any, batches: list[Any], target: Any) -> None:
        self._table, self._target, self._taken = table, nd.array(target), 0
        self._batches = [nd.array(ids, dtype="int64") for ids in batches]
        self._trainer = gluon.Trainer(table.collect_params(), "adagrad", {"learning_rate": LEARNING_RATE})
        self._compiled = self._trainer.compile(self._loss)

    def _loss(self, ids: Any, target: Any) -> Any:
        return (self._table(ids).astype("float32", copy=False) - target).square().sum()

    def step(self, is_compiled: bool) -> Any:
        """Train on the next batch, and return its loss."""
        ids = self._batches[self._taken % len(self._batches)]
        self._taken += 1
        if is_compiled:
            return self._compiled(ids, self._target, batch_size=1)
        with mx.autograd.record():
            loss = self._loss(ids, self._target)
        loss.backward()
        self._trainer.step(1)
        return loss


def alternating_ms(steps: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """The median time of each step. They take turns in bursts, for `seconds` each, so a noisy spell hits all alike."""
    times: list[list[float]] = [[] for _ in steps]
    while len(times[0]) < _FEWEST_BURSTS * _BURST or min(map(sum, times)) < seconds:
        for step, own in zip(steps, times, strict=True):
            for _ in range(_BURST):
                start = time.perf_counter()
                step()
                own.append(time.perf_counter() - start)
    return [1e3 * statistics.median(own) for own in times]


def _compare(sides: dict[str, _Side], seconds: float, tolerance: float) -> dict[str, float]:
    """Each side's time, and the first's over the second's, by the plain loop and compiled."""
    figures: dict[str, float] = {}
    for suffix, is_compiled in (("", False), ("_compiled", True)):
        steps = [functools.partial(side.step, is_compiled) for side in sides.values()]
        # The first pass touches every page that the timed ones will. The batch after it shows the updates.
        first, second = ([step() for _ in range(_BATCHES + 1)][-1].asscalar() for step in steps)
        if not abs(first - second) <= tolerance * second:
            raise RuntimeError(f"the losses of {' and '.join(sides)} differ: {first} and {second}")
        times = alternating_ms(steps, seconds)
        figures |= {f"{name}{suffix}_ms": ms for name, ms in zip(sides, times, strict=True)}
        figures[f"ratio{suffix}"] = times[0] / times[1]
    return figures


def _work(data: Data, rows: int, width: int) -> tuple[list[Any], Any]:
    """Batches of skewed ids, and a target that the rows can learn, so that a wrong update shows in the loss."""
    batch = data.count(BATCH)
    return [data.ids(batch, rows) for _ in range(_BATCHES)], 0.25 + data.normal(batch, width, scale=0.02)


def _initialized(table: Any) -> Any:
    table.initialize(mx.init.Constant(0.125))
    return table


def hash_table(size: float, seconds: float) -> dict[str, float]:
    """A step on a HashEmbedding that holds ten million ids from all over int64, against one on an Embedding."""
    data, width = Data(size, "float32"), 32
    rows = data.count(10_000_000)
    keys = data.rng.randint(-(2**63), 2**63, rows, np.int64)
    hashed = _initialized(gluon.nn.HashEmbedding(width))
    with mx.autograd.train_mode():
        for start in range(0, rows, _IDS_ADDED_AT_ONCE):
            hashed(nd.array(keys[start : start + _IDS_ADDED_AT_ONCE], dtype="int64"))
    batches, target = _work(data, rows, width)
    sides = {
        "hash": _Side(hashed, [keys[ids] for ids in batches], target),
        "embedding": _Side(_initialized(gluon.nn.Embedding(rows, width, sparse_grad=True)), batches, target),
    }
    return _compare(sides, seconds, 1e-3) | {"ids": len(hashed)}


def bfloat16_table(size: float, seconds: float) -> dict[str, float]:
    """A step on a bfloat16 table against one on a float32 table, and the bytes of each."""
    data, width = Data(size, "float32"), 64
    rows = data.count(2_000_000)
    batches, target = _work(data, rows, width)
    tables = {
        dtype: _initialized(gluon.nn.Embedding(rows, width, dtype, sparse_grad=True))
        for dtype in ("bfloat16", "float32")
    }
    figures = _compare({dtype: _Side(table, batches, target) for dtype, table in tables.items()}, seconds, 0.05)
    weights = {dtype: table.weight.data() for dtype, table in tables.items()}
    return figures | {f"{dtype}_bytes": x.size * np.dtype(x.dtype).itemsize for dtype, x in weights.items()}
