import json
import sys

import pytest

from nbtensor_bench import peers
from nbtensor_bench.cli import main
from nbtensor_bench.suite.problems import BENCHMARKS
from nbtensor_bench.tables.measures import MEASURES

QUICK = ["--size", "0.01", "--rounds", "1", "--seconds", "0.001"]


@pytest.fixture
def run_with(monkeypatch, tmp_path, capsys):
    """Runs the command with every peer installed, and with `outcome(library, name)` in place of the workers."""

    def run(outcome, *arguments):
        def work(workers, library, name, options):
            if name in MEASURES:
                return outcome(library, name)
            return {"bytes_per_second": 1} if name == "bandwidth" else {"traffic": 1, **outcome(library, name)}

        monkeypatch.setattr("nbtensor_bench.run._work", work)
        monkeypatch.setattr(peers, "is_installed", lambda *_: True)
        status = main(["run", "--json", str(tmp_path / "out.json"), *arguments])
        return status, "".join(capsys.readouterr()), json.loads((tmp_path / "out.json").read_text())

    return run


def taking(times, others=100):
    def outcome(library, name):
        timing = {"ms": times.get(library, others), "result": 1 if name in BENCHMARKS else [[1, 1]]}
        return {"ratio": 1} if name in MEASURES else timing

    return outcome


def test_run_compares_with_a_peer_and_writes_json(tmp_path, capsys):
    arguments = ["csr_t_dot", "--operators", "csr transpose", "--peer", "scipy", "--json", str(tmp_path / "out.json")]
    assert main(["run", *arguments, *QUICK]) == 0
    report, text = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    row, line = report["benchmarks"]["csr_t_dot"], report["operators"]["lines"]["csr transpose"]
    assert row["agree"] and row["lead"] == row["ms"]["scipy"] / row["ms"]["nbtensor"]
    assert line["agree"] and line["ratio"] == line["ms"]["nbtensor"] / line["ms"]["scipy"]
    assert f"{row['lead']:.2f}x" in text and f"{line['ratio']:.2f}x" in text


@pytest.mark.parametrize(
    ("ours", "compiled", "words"),
    [
        (2, 1, "1.50x 3.00x beats jax nbtensor"),
        (3.1, 1, "0.97x 3.00x beats jax only when compiled"),
        (2, 4, "1.50x 0.75x beats jax only when plain"),
        (3.1, 4, "0.97x 0.75x loses to jax"),
    ],
)
def test_the_leads_are_over_the_fastest_peer_which_is_named(run_with, ours, compiled, words):
    status, text, report = run_with(taking({"nbtensor": ours, "compiled": compiled, "torch": 9, "jax": 3}), "dlrm")
    row = report["benchmarks"]["dlrm"]
    assert status == 0 and words in " ".join(text.split())
    assert text.count("It loses in dlrm.") == (ours > 3) + (compiled > 3)
    assert (row["lead"], row["fastest_peer"], row["is_loss"]) == (3 / ours, "jax", ours > 3)
    assert (row["compiled_lead"], row["is_compiled_loss"]) == (3 / compiled, compiled > 3)


def test_run_fails_if_the_compiled_result_differs(run_with):
    status, text, _ = run_with(lambda library, _: {"ms": 1, "result": 1 + (library == "compiled")}, "mlp")
    assert status == 1 and "differ: mlp" in text


def test_the_best_round_counts_and_only_contenders_are_timed_again(run_with):
    times = {"nbtensor": [2, 1, 3], "torch": [5, 3, 4], "jax": [4, 4, 4], "mxnet": [7]}
    arguments = ["gather", "--rounds", "3"]
    _, _, report = run_with(lambda library, name: {"ms": times[library].pop(0), "result": 1}, *arguments)
    assert report["benchmarks"]["gather"]["ms"] == {"nbtensor": 1, "torch": 3, "jax": 4, "mxnet": 7}
    assert not any(times.values())


def test_the_sweep_counts_slow_lines_and_gives_their_geometric_mean(run_with):
    ours = {"erf": 8, "erf +backward": 1.5, "sqrt": 1 / 3, "sqrt +backward": 4}

    def outcome(library, name):
        return {"ms": ours[name] if library == "nbtensor" else 1, "result": [[0.1, 5]]}

    status, text, report = run_with(outcome, "--operators", "ERF", "sqrt")
    assert status == 0 and report["benchmarks"] == {}
    assert list(report["operators"]["lines"]) == ["erf", "sqrt +backward", "erf +backward", "sqrt"]
    assert "2 of 4 lines take over 1.5x" in text and "geometric mean is 2.00x" in text


def test_a_plain_run_has_every_benchmark_and_the_sweep(run_with):
    _, _, report = run_with(taking({}))
    assert list(report["benchmarks"]) == list(BENCHMARKS) and report["operators"]["compared"] > 130
    assert list(report["measures"]) == list(MEASURES)
    _, _, report = run_with(taking({}), "mlp")
    assert report["operators"] is None and report["measures"] == {}


def test_a_timed_measure_reports_its_quickest_round_whole(run_with):
    rounds = [{"hash_ms": 3, "embedding_ms": 4, "ratio": 0.75}, {"hash_ms": 4, "embedding_ms": 2, "ratio": 2}]
    answers = [*rounds, {"full_bytes": 1234567}]
    status, text, report = run_with(lambda *_: answers.pop(0), "hash_table", "checkpoint_share")
    assert status == 0 and report["benchmarks"] == {} and report["measures"]["hash_table"]["figures"] == rounds[1]
    assert "hash_table hash ms 4 embedding ms 2 ratio 2 checkpoint_share full bytes 1,234,567" in " ".join(text.split())


@pytest.mark.parametrize("setting", ["--dtype float64", "--device gpu"])
def test_a_measure_that_cannot_honour_a_setting_is_skipped(run_with, setting):
    status, text, report = run_with(taking({}), "hash_table", *setting.split())
    assert status == 0 and f"hash_table is skipped: not run with {setting}" in text
    assert report["measures"]["hash_table"] == {"figures": {}, "skipped": f"not run with {setting}", "failure": None}


def test_the_pytorch_model_is_skipped_without_torch_or_on_a_gpu(run_with, monkeypatch):
    status, text, report = run_with(taking({}), "pytorch_model", "mlp", "--device", "gpu")
    assert status == 0 and "pytorch_model is skipped" in text and list(report["benchmarks"]) == ["mlp"]
    monkeypatch.setattr(peers, "is_installed", lambda *_: False)
    assert "needs torch" in peers.why_not_run("pytorch_model", "cpu")


def test_a_measure_that_fails_lets_the_rest_run_and_fails_the_command(run_with):
    def outcome(library, name):
        if name == "hash_table":
            raise peers.WorkerError("out of memory")
        return {"share": 0.01}

    status, text, report = run_with(outcome, "hash_table", "checkpoint_share")
    assert status == 1 and "error: hash_table failed: out of memory" in text
    assert report["measures"]["checkpoint_share"]["figures"] == {"share": 0.01}


def test_measures_alone_cannot_be_plotted(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(peers, "is_installed", lambda *_: True)
    assert main(["run", "hash_table", "--plot", str(tmp_path / "out.png")]) == 1
    assert "only measures" in capsys.readouterr().err


def test_a_word_that_matches_nothing_and_a_missing_folder_are_refused(tmp_path, capsys):
    assert main(["run", "--operators", "erf", "nonsense"]) == 1
    assert "'nonsense'" in capsys.readouterr().err
    assert main(["run", "--json", str(tmp_path / "absent" / "out.json")]) == 1
    assert "no folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("--dtype float64", {"onnxruntime", "fbgemm", "implicit"}),
        ("--device gpu", {"jax", "onnxruntime", "implicit", "scipy"}),
    ],
)
def test_peers_that_cannot_honour_a_setting_are_named_and_left_out(run_with, setting, expected):
    _, text, report = run_with(taking({}), "serving", "dlrm", "csr_dot", *setting.split())
    ran = {library for row in report["benchmarks"].values() for library in row["ms"]}
    assert set(report["left_out"]) == expected == peers.PEERS.keys() - ran
    assert all(f"{peer} (not run with {setting})" in text for peer in expected)


def test_a_missing_peer_is_left_out_unless_it_was_asked_for(monkeypatch, capsys):
    monkeypatch.setattr(peers, "PEERS", {"jax": peers.Peer(("json", "not_a_module"), ())})
    assert peers.choose(None, "cpu", "float32") == (dict.fromkeys(peers.OURS, sys.executable), {"jax": "not installed"})
    assert main(["run", "--peer", "jax"]) == 1
    assert "jax is not installed" in capsys.readouterr().err


def test_a_peer_that_fails_is_named_and_the_rest_go_on(run_with):
    def outcome(library, name):
        if library == "inductor":
            raise peers.WorkerError("no compiler")
        return {"ms": 1, "result": 1}

    status, text, report = run_with(outcome, "mlp")
    assert status == 0 and "inductor did not run mlp: no compiler" in text
    assert set(report["benchmarks"]["mlp"]["ms"]) == {"nbtensor", "compiled", "torch", "jax", "mxnet"}


@pytest.mark.slow
def test_a_worker_that_fails_says_why_and_is_replaced():
    request = {"library": "scipy", "size": 0.01, "dtype": "float32", "device": "cpu", "seconds": 0}
    with peers.Workers({"scipy": sys.executable}, 1) as workers:
        with pytest.raises(peers.WorkerError, match="KeyError: 'nonsense'"):
            workers.ask({**request, "name": "nonsense"})
        assert workers.ask({**request, "name": "csr_dot"})["result"] > 0


@pytest.mark.parametrize("arguments", [["csr_dot"], ["--operators", "erf"]])
def test_run_fails_if_results_differ(run_with, arguments):
    def outcome(library, name):
        return {"ms": 1, "result": len(library) if name in BENCHMARKS else [[0.5, len(library)]]}

    status, text, _ = run_with(outcome, *arguments)
    assert status == 1 and f"differ: {arguments[-1]}" in text


@pytest.mark.parametrize(
    "arguments",
    [
        ["dlrm", "serving", "--operators", "erf"],
        pytest.param(["gather", "--peer", "none", "--operators", "erf"], marks=pytest.mark.slow),
        pytest.param(["--operators"], marks=pytest.mark.slow),
    ],
)
def test_plot(run_with, tmp_path, arguments):
    pytest.importorskip("matplotlib")
    assert run_with(taking({"nbtensor": 2, "jax": 1}), "--plot", str(tmp_path / "out.png"), *arguments)[0] == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_list_names_every_benchmark(capsys):
    main(["list"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [*BENCHMARKS, *MEASURES]


def test_the_json_of_a_run_that_diverged_has_no_nan(run_with):
    status, _, report = run_with(lambda *_: {"ms": 1, "result": float("nan")}, "csr_dot", "--peer", "none")
    assert status == 1 and report["benchmarks"]["csr_dot"]["results"] == {"nbtensor": None}
