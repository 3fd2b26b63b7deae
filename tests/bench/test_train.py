import gzip
import re

import numpy as np
import pytest

import nbtensor as mx
from nbtensor_bench.cli import main


def examples(count, seed=0, labels=(-1, 1), indices=(1, 2, 3), scale=1):
    """Lines whose label is the sign of a linear function."""
    rows = np.random.default_rng(seed).normal(size=(count, 3))
    pairs = (" ".join(f"{i}:{v * scale!r}" for i, v in zip(indices, row, strict=True)) for row in rows.tolist())
    return "".join(f"{labels[int(row[0] > row[2])]} {line}\n" for row, line in zip(rows, pairs, strict=True))


@pytest.fixture
def train(tmp_path, capsys):
    def train(content, *arguments, test=None):
        (tmp_path / "rows").write_bytes(content if isinstance(content, bytes) else content.encode())
        (tmp_path / "test").write_text(test or "")
        status = main(["train", str(tmp_path / "rows"), *arguments, *["--test", str(tmp_path / "test")] * bool(test)])
        out, err = capsys.readouterr()
        return err if status else {name: float(x) for name, x in re.findall(r"(?m)^  (\w+(?: loss)?) +([\d.]+)$", out)}

    return train


@pytest.mark.parametrize("model", ["linear", "fm"])
def test_learns(train, model):
    result = train(examples(500), "--model", model, test=examples(200, 1))
    assert result["accuracy"] > 0.9 and result["AUC"] > 0.98 and result["log loss"] < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "fm"])
def test_compiled_steps_give_the_same_scores(train, model):
    plain, compiled = (train(examples(300), "--model", model, flag) for flag in ("--no-jit", "--jit"))
    assert compiled == pytest.approx(plain, abs=2e-4) and "log loss" in plain


def test_progress_is_shown_only_on_a_terminal(tmp_path, capsys, monkeypatch):
    (tmp_path / "rows").write_text(examples(100))
    arguments = ["train", str(tmp_path / "rows"), "--epochs", "1"]
    assert main(arguments) == 0 and not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert main(arguments) == 0
    shown = capsys.readouterr().err
    assert "reading" in shown and "epoch 1/1" in shown and "\n" not in shown


def test_only_fm_learns_a_product(train):
    rows = np.random.default_rng(0).integers(0, 2, (800, 2))
    content = "".join(f"{a ^ b} {a}:1 {2 + b}:1\n" for a, b in rows) + "0\n" * 40
    assert train(content, "--model", "fm")["accuracy"] > 0.95 and train(content)["accuracy"] < 0.85


def test_codings_and_file_forms_give_one_result(train):
    wanted = train(examples(200), "--epochs", "2")
    assert len(wanted) == 3
    for content in (
        examples(200, labels=(0, 1)),
        examples(200, labels=(2, 4), indices=(0, 2**40, 2**62), scale=2**200),
        gzip.compress(examples(200).replace("\n", "\r\n").encode("utf-16")),
    ):
        assert train(content, "--epochs", "2") == wanted


def test_unseen_features_count_as_zero(train):
    test = examples(50, 1)
    assert train(examples(100), test=test.replace("\n", " 0:9 99:9\n")) == train(examples(100), test=test)


def test_a_test_file_may_write_the_negative_class_the_other_way(train):
    assert train(examples(99), test=examples(50, 1, (0, 1))) == train(examples(99), test=examples(50, 1))


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("1 1:1\n0 1:x\n", {}, "rows, line 2"),
        ("", {}, "holds no rows"),
        ("1 1:1\n1 1:2\n", {}, "every label"),
        ("1 1:1\n2 1:2\n3 1:1\n", {}, "labels '1', '2', '3'"),
        ("1\n0\n", {}, "no index:value"),
        ("1 1:1\n0 1:nan\n", {}, "line 2: a feature's value is NaN"),
        ("1 1:1\n0 1:2\n", {"test": "5 1:1\n"}, "test, line 1: the label '5' is not among"),
        ("1 1:1\n0 1:2\n", {"test": "1 1:1\n0 1:1\n-1 1:1\n"}, "both the labels -1 and 0"),
        ("1 1:1\n-1 1:2\n", {"test": "0 1:1\n-1 1:1\n"}, "both the labels -1 and 0"),
    ],
)
def test_bad_files_get_one_line(train, content, options, cause):
    (line,) = train(content, **options).splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["absent"], "absent: No such"), (["--test", "x"], "--test"), (["--rank", "2"], "--rank")]
)
def test_bad_arguments(capsys, arguments, cause):
    assert main(["train", *arguments]) == 1
    assert cause in capsys.readouterr().err


def test_built_in_clicks_are_learned(capsys):
    assert main(["train", "--epochs", "1"]) == 0
    out = capsys.readouterr().out
    assert "1,000,000 features" in out and float(re.search(r"AUC +(\S+)", out)[1]) > 0.7


def test_info(capsys):
    assert main(["info"]) == 0
    facts = dict(re.split(r"  +", line) for line in capsys.readouterr().out.splitlines())
    assert (facts["NumPy"], facts["threads"]) == (np.__version__, str(mx.get_num_threads()))
    assert {"instruction set", "kernels", "GPUs"} < set(facts)
