"""The measures of tables, on small sizes."""

import sys
import types

import numpy as np
import pytest

from nbtensor import nd
from nbtensor_bench.tables import measures, scratch, steps

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_sides_take_turns_in_equal_bursts(monkeypatch):
    calls = []
    monkeypatch.setattr(steps.time, "perf_counter", lambda: sum(calls))
    assert steps.alternating_ms([lambda: calls.append(1), lambda: calls.append(3)], 70) == [1000, 3000]
    assert calls == ([1] * 16 + [3] * 16) * 5


@on_linux
@pytest.mark.parametrize("ones", [np.ones, nd.ones])
def test_the_peak_is_that_of_the_call_alone_and_counts_reused_memory(ones):
    for size in (2**27, 2**24, 2**24):
        ones(size, dtype="uint8")
    assert scratch.peak_growth(lambda: ones(2**24, dtype="uint8")) == pytest.approx(2**24, rel=0.3)


@on_linux
@pytest.mark.slow
def test_a_search_takes_less_than_its_scores_would():
    figures = measures.take("retrieval_scratch", 0.1, 0)
    assert figures["scratch_bytes"] < figures["all_scores_bytes"] == 51 * 100_000 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sides", "sizes"),
    [
        ("hash_table", ("hash", "embedding"), {"ids": 20_000}),
        ("bfloat16_table", ("bfloat16", "float32"), {"bfloat16_bytes": 512_000, "float32_bytes": 1_024_000}),
    ],
)
def test_a_ratio_is_the_new_table_over_the_usual_one(name, sides, sizes):
    figures = measures.take(name, 0.002, 0)
    assert sizes.items() <= figures.items()
    for suffix in ("", "_compiled"):
        assert figures[f"ratio{suffix}"] == figures[f"{sides[0]}{suffix}_ms"] / figures[f"{sides[1]}{suffix}_ms"]


def test_sides_that_learn_differently_are_not_compared():
    tables = [steps._initialized(steps.gluon.nn.Embedding(3, 2, sparse_grad=True)) for _ in range(2)]
    tables[1].weight.lr_mult = 0
    sides = {name: steps._Side(table, [[0, 2]], np.ones((2, 2))) for name, table in zip("ab", tables, strict=True)}
    with pytest.raises(RuntimeError, match="losses of a and b differ"):
        steps._compare(sides, 0, 0.05)


def test_an_inconsistent_checkpoint_is_a_failure(monkeypatch):
    module = types.SimpleNamespace(killed_saves=lambda size: {"kills": 7, "consistent": 6})
    monkeypatch.setitem(sys.modules, "nbtensor_bench.tables.checkpoints", module)
    with pytest.raises(RuntimeError, match="kill number 7"):
        measures.take("killed_saves", 1, 0)
