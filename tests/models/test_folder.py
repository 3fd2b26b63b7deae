"""Saved models: the samples that every release must open, and damaged ones."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import nbtensor.models
from nbtensor.cli.main import main

GOLDEN = Path(__file__).parents[1] / "golden" / "model-1"
# For each folder, its rows and what its release predicted for them.
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())


def cells_of(text):
    return [[cell if cell[0].isalpha() else float(cell) for cell in line.split(",")] for line in text.splitlines()]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_model_predicts_as_it_did_and_can_be_updated(name, capsys, tmp_path):
    rows, folder = str(GOLDEN / EXPECTED[name]["rows"]), str(GOLDEN / name)
    for command, arguments in {"predict": [rows], "recommend": ["--all"]}.items():
        if command in EXPECTED[name]:
            assert main([command, folder, *arguments]) == 0
            got = cells_of(capsys.readouterr().out)
            assert got == [pytest.approx(row, abs=1e-5) for row in cells_of(EXPECTED[name][command])]
    assert main(["train", rows, "--from", folder, "--epochs", "1", "--save", str(tmp_path)]) == 0
    with np.load(f"{folder}/arrays.npz") as old, np.load(tmp_path / "arrays.npz") as new:
        assert all((new[key] >= old[key]).all() and new[key].any() for key in old if key.startswith("states/"))


@pytest.mark.filterwarnings("ignore:Trying to unpickle")  # scikit-learn warns when its own version differs
def test_a_released_pickle_of_an_estimator_predicts_as_it_did():
    estimator, chances = pickle.loads((GOLDEN / "estimator.pickle").read_bytes())
    np.testing.assert_allclose(estimator.predict_proba(np.eye(3) + 1), chances, atol=1e-5)
    assert estimator.classes_.tolist() == ["a", "b", "c"] and estimator.rank == 2


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("arrays.npz", lambda data: data[:-30], "is damaged"),
        ("arrays.npz", lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:], "is damaged"),
        ("arrays.npz", lambda _: (GOLDEN / "dcn/arrays.npz").read_bytes(), "not saved together"),
        ("model.json", lambda data: data[:-30], "is damaged"),
        ("model.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "needs a newer nbtensor"),
        ("model.json", lambda data: data.replace(b'"centre": 0.0', b'"centre": NaN'), "has been edited"),
        ("model.json", lambda data: data.replace(b'"labels"', b'"other"'), "is damaged"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, file, damage, cause):
    shutil.copytree(GOLDEN / "dlrm", tmp_path / "model")
    (tmp_path / "model" / file).write_bytes(damage((GOLDEN / "dlrm" / file).read_bytes()))
    with pytest.raises(ValueError, match=cause):
        nbtensor.models.load(tmp_path / "model")
