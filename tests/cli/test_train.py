"""`nbtensor train` and `predict`, with scikit-learn's metrics as the reference."""

import os
import signal
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pytest
from scipy import sparse
from sklearn import metrics

import nbtensor.models
from nbtensor.cli.progress import Bars
from nbtensor.io.table import shelf
from table_files import csv_text, likes, purchases, write

QUICK = "--epochs", 2, "--batch-size", 64


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_the_reported_scores_are_those_of_the_predictions(command):
    rows = [[*row, "w" if not at else at % 3] for at, row in enumerate(purchases(300, 1))]
    training = [[*row, "w" if not at else 1] for at, row in enumerate(purchases(1000))]
    report = command.train(write(Path("a.csv"), training), "--test", write(Path("b.csv"), rows), "--weight", "w")
    chances, truth, weights = command.chances("b.csv"), [row[0] == "yes" for row in rows[1:]], np.arange(1, 301) % 3
    auc, loss = (score(truth, chances, sample_weight=weights) for score in (metrics.roc_auc_score, metrics.log_loss))
    wanted = {"task": "binary", "train_rows": 1000, "test_rows": 300, "auc": auc, "logloss": loss}
    assert report == pytest.approx(wanted, abs=1e-5) and auc > 0.8
    model, frame = nbtensor.models.load("model"), pandas.read_csv("b.csv", keep_default_na=False)[::-1]
    assert model.predict(frame).sort_index()["probability"].tolist() == pytest.approx(chances, abs=1e-6)
    table = model.predict(pyarrow.Table.from_pandas(frame[::-1]))
    assert table["prediction"].to_pylist() == ["yes" if chance > 0.5 else "no" for chance in chances]


def test_regression_keeps_the_digits_of_labels_far_from_zero(command):
    x = np.random.default_rng(0).normal(size=400)
    path = write(Path("a.csv"), [["y", "x"], *zip(1e12 + 3 * x, x, strict=True)])
    report = command.train(path, "--test", path)
    predictions = np.array(command.columns("predict", "model", path)["prediction"], float)
    assert report["rmse"] == pytest.approx(metrics.root_mean_squared_error(1e12 + 3 * x, predictions), abs=1e-3)
    assert report["task"] == "regression" and report["rmse"] < 0.3


@pytest.mark.parametrize("model", ["fm", "ffm", "deepfm", "dcn", "dlrm"])
@pytest.mark.parametrize(("name", "form"), [("a.csv", "{y},a{a},b{b}"), ("a.vw", "{y} |a {a} |b {b}")])
def test_models_learn_interactions_among_three_classes(command, model, name, form):
    pairs = np.random.default_rng(0).integers(0, 3, (600, 2))
    Path(name).write_text("".join(form.format(y=(a + b) % 3, a=a, b=b) + "\n" for a, b in pairs))
    options = "--task", "multiclass", "--epochs", 6, "--batch-size", 32, "--learning-rate", 0.5
    assert command.train(name, "--model", model, *options)["accuracy"] > 0.85
    predictions = np.array(command.columns("predict", "model", name)["prediction"], int)
    assert np.mean(predictions == pairs.sum(axis=1) % 3) > 0.85


def test_early_stopping_gives_the_model_of_the_best_number_of_epochs(command):
    rng = np.random.default_rng(0)
    rows = [["y", "noise"], *([y, f"n{noise}"] for y, noise in rng.integers([2, 150], size=(700, 2)))]
    shown = command("train", write(Path("a.csv"), rows), "--learning-rate", 1, "--batch-size", 64, "--save", "model")
    assert "search 5 " in shown and "epoch 1/1 " in shown and "noise  1" in shown


def test_the_form_of_a_file_and_the_room_for_it_change_no_result(command, monkeypatch):
    monkeypatch.setattr(shelf, "BLOCK_NUMBERS", 300)
    rows, options = purchases(300), ("--label", "bought", "--model", "fm", *QUICK)
    wanted = command.train(write(Path("a.csv"), rows), *options)
    Path("b.csv").write_text(csv_text([row[::-1] for row in rows], delimiter=";").rstrip())
    monkeypatch.setattr(shelf, "KEPT_BYTES", 2000)
    assert command.train("b.csv", *options) == wanted != command.train("b.csv", *options, "--seed", 1)


@pytest.mark.parametrize("form", ["{}", "2024-01-{:02}", "2024-01-31T{:02}:00:00+02:00"])
def test_the_latest_rows_are_held_out_and_teach_nothing(command, form):
    days = np.random.default_rng(0).permutation(200) % 10 + 1
    rows = [[int(day > 8 or at % 4 == 0), f"k{day // 9}", form.format(day)] for at, day in enumerate(days)]
    report = command.train(write(Path("a.csv"), [["y", "key", "day"], *rows]), "--split-by", "day", *QUICK)
    assert (report["test_rows"], report["auc"]) == (40, None)
    late, unseen = command.chances(write(Path("b.csv"), [["key"], ["k1"], ["other"]]))
    assert late == unseen < 0.4


@pytest.mark.parametrize("name", ["a.csv", "a.vw"])
def test_an_update_keeps_the_weights_and_the_state_of_old_ids(command, name):
    def rows(keys):
        form = "{},{},{}\n" if name == "a.csv" else "{} |a {} |b x:{}\n"
        Path(name).write_text("".join(form.format(at % 2, keys[at % len(keys)], at % 5) for at in range(200)))
        return name

    def states():
        with np.load("model/arrays.npz") as arrays:
            return {*arrays["states/weights.weight"].ravel().tolist()}

    command.train(rows([f"old{at}" for at in range(8)]), "--model", "fm", *QUICK)
    before, old_states = command.chances(name), states()
    command.train(rows([f"new{at}" for at in range(20)]), "--from", "model", "--learning-rate", 0)
    assert command.chances(rows([f"old{at}" for at in range(8)])) == pytest.approx(before, abs=1e-6)
    assert len(old_states & states()) >= 8
    command.train(rows(["new0", "new1"]), "--from", "model", "--learning-rate", 0.5)
    low, high = command.chances(name)[:2]
    assert low < 0.3 and high > 0.7
    assert "cannot be changed to 'linear'" in command("train", name, "--from", "model", "--model", "linear", status=1)


@pytest.mark.parametrize(("epochs", "step"), [((), 13), ((), -3), (("--epochs", 3), 10)])
def test_an_interrupted_run_resumes_to_the_same_model(command, monkeypatch, epochs, step):
    steps = []

    def stepped(*_):
        steps.append(1)
        if len(steps) == stop:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Bars, "stepped", stepped)
    arguments = "train", write(Path("a.csv"), purchases(800)), "--model", "fm", "--learning-rate", 0.5, *epochs
    arguments, stop = (*arguments, "--batch-size", 128), None
    command(*arguments, "--save", "whole")
    total, stop = len(steps), len(steps) + step % len(steps)
    assert "goes on from here" in command(*arguments, "--save", "model", status=130) and not os.path.exists("model")
    assert "resuming" in command(*arguments, "--save", "model") and len(steps) == 2 * total
    assert files_in("model") == files_in("whole") and not os.path.exists("model.unfinished")

    stop = len(steps) + 5
    command(*arguments, "--save", "model", status=130)
    write(Path("a.csv"), purchases(800, 1))
    assert "resuming" not in command(*arguments, "--save", "model")


def test_a_failed_save_leaves_the_earlier_model(command, monkeypatch):
    command.train(write(Path("a.csv"), purchases(50)), *QUICK)
    earlier = files_in("model")

    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("nbtensor.models.folder._checksum", fill_the_disk)
    for folder in ("model", "new"):
        assert "No space" in command("train", "a.csv", "--save", folder, "--model", "fm", *QUICK, status=1)
    assert files_in("model") == earlier and not os.path.exists("new")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train absent.csv", "absent.csv: No such file"),
        ("train a.csv --test rows.svm", "rows.svm looks like LibSVM text, but a.csv is a table"),
        ("train rows.svm --weight w", "cannot have the column 'w'"),
        ("train a.csv --test a.csv --split-by age", "no rows are held out"),
        ("train a.csv --split-by town", "column 'town': 'NA' is not a date"),
        ("train a.csv --weight price", "column 'price': the weight must be"),
        ("train a.csv --rank 3", "takes no rank"),
        ("train a.csv --task ranking --model fm", "needs the model mf"),
        ("train a.csv --task binary --label age", "a binary task has two"),
        ("train a.csv --save a.csv", "cannot save in 'a.csv'"),
        ("train a.csv --save other", "nbtensor did not write"),
        ("train a.csv --plot curve.bmp", ".png, .svg or .pdf"),
        ("train likes.csv --from model", "no column 'bought'"),
        ("predict absent a.csv", "no saved model"),
        ("predict model likes.csv", "no column 'town'"),
        ("predict model a.csv --output a.csv", "is an input"),
        ("predict model bad.csv --output out.csv", "bad.csv, line 3, column 'price': 'free' is not a number"),
        ("recommend model --all", "only the model mf"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(command, arguments, cause):
    command.train(write(Path("a.csv"), purchases(50)), *QUICK)
    write(Path("likes.csv"), likes(2))
    write(Path("bad.csv"), [["town", "price", "age"], ["a", 1, 2], ["b", "free", 3]])
    Path("rows.svm").write_text("1 1:1\n0 2:1\n")
    Path("other").mkdir()
    Path("other/model.json").write_text("{}")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    (line,) = command(*arguments.split(), status=1).splitlines()
    assert cause in line and before == {path: path.read_bytes() for path in Path().rglob("*.*")}


def test_text_among_numbers_gets_a_warning(command):
    command.train(write(Path("a.csv"), [*purchases(50), ["no", "a", "1O.5", 20]]), *QUICK)
    assert "'price' is read as text, since a.csv, line 52 has '1O.5'" in command.err


def test_labels_stay_text(command):
    labels = ["=1+1", "@x", "-inf", "+1 2", "-1", "007", 'a;=b,"c"', "größe"]
    path = write(Path("a.csv"), [["y", "key"], *([label, f"k{at}"] for at, label in enumerate(labels))])
    command.train(path, "--hold-out", 0)
    assert command.columns("predict", "model", path)["prediction"] == ["'" + x for x in labels[:4]] + labels[4:]


def test_libsvm_rows_need_no_labels_and_may_be_a_matrix_or_a_pipe(command):
    Path("rows").write_text("+1 1:2 3:1\n-1 2:5\n" * 20)
    command.train("rows", *QUICK)
    reading, writing = os.pipe()
    os.write(writing, b"1:2 3:1 9:4\n2:5\n")
    os.close(writing)
    got = command.columns("predict", "model", f"/dev/fd/{reading}")
    os.close(reading)
    assert got["prediction"] == ["+1", "-1"] and [*map(float, got["probability"])] == command.chances("rows")[:2]
    matrix = sparse.csr_matrix([[0, 2, 0, 1], [0, 0, 5, 0]])
    assert nbtensor.models.load("model").predict(matrix)["probability"] == pytest.approx(command.chances("rows")[:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "titles"),
    [
        ("--label bought", ["ROC curve", "Calibration", "validation"]),
        ("--label age", ["RMSE", "mean label"]),
        ("--label age --task multiclass --epochs 1", ["right predictions"]),
        ("--task ranking --ignore town,price", ["recall@10"]),
    ],
)
def test_plots(command, options, titles):
    command("train", write(Path("a.csv"), purchases(700)), *options.split(), "--plot", "curves.svg")
    assert all(title in Path("curves.svg").read_text() for title in titles)
