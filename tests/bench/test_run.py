import json

import pytest

from nbtensor_bench.cli import main
from nbtensor_bench.suite import worker
from nbtensor_bench.suite.problems import BENCHMARKS

QUICK = ["--size", "0.01", "--rounds", "1", "--seconds", "0.001"]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_computes_the_same_in_both_dtypes(name):
    request = {"name": name, "library": "nbtensor", "size": 0.005, "device": "cpu", "seconds": 0}
    single, double = (worker.measure({**request, "dtype": dtype})["result"] for dtype in ("float32", "float64"))
    assert single > 0 and single == pytest.approx(double, rel=2e-3)


def test_run_compares_with_a_peer_and_writes_json(tmp_path, capsys):
    assert main(["run", "csr_t_dot", "--peer", "scipy", "--json", str(tmp_path / "out.json"), *QUICK]) == 0
    row = json.loads((tmp_path / "out.json").read_text())["benchmarks"]["csr_t_dot"]
    assert row["agree"] and row["lead"] == row["ms"]["scipy"] / row["ms"]["nbtensor"]
    assert f"{row['lead']:.1f}x" in capsys.readouterr().out


def test_run_fails_if_results_differ(monkeypatch, capsys):
    def work(python, library, name, options):
        return {"ms": 1, "result": len(library), "traffic": 1, "bytes_per_second": 1}

    monkeypatch.setattr("nbtensor_bench.run._work", work)
    assert main(["run", "csr_dot", "--peer", "scipy"]) == 1
    assert "differ" in capsys.readouterr().err


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["run", "gather", "--peer", "none", "--plot", str(tmp_path / "out.png"), *QUICK]) == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_list_names_every_benchmark(capsys):
    main(["list"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(BENCHMARKS)


def test_the_json_of_a_run_that_diverged_has_no_nan(monkeypatch, tmp_path):
    outcome = {"ms": 1, "result": float("nan"), "traffic": 1, "bytes_per_second": 1}
    monkeypatch.setattr("nbtensor_bench.run._work", lambda *_: outcome)
    main(["run", "csr_dot", "--peer", "none", "--json", str(tmp_path / "out.json")])
    assert json.loads((tmp_path / "out.json").read_text())["benchmarks"]["csr_dot"]["results"] == {"nbtensor": None}
