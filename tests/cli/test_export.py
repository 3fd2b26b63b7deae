"""`nbtensor export`, with inputs made by the manual's own recipe."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from onnx_files import session_of

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests/golden/model-1"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
RECIPE = {}
exec(re.search(r"```python\n(def mix.*?)```", (ROOT / "docs/onnx.md").read_text(), re.DOTALL)[1], RECIPE)
mix, text_key, cell_key = RECIPE["mix"], RECIPE["text_key"], RECIPE["cell_key"]


def table_feed(path, about):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    keys = [[cell_key(row[name]) for name in about["keys"]] for row in rows]
    numbers = [[np.nan if row[name] in ("", "?", "NA") else row[name] for name in about["numbers"]] for row in rows]
    feed = {"keys": np.array(keys, "int64"), "numbers": np.array(numbers, "float64")}
    return {name: array for name, array in feed.items() if about[name]}


def features_in(line, kind):
    if kind == "vw":
        for namespace, *features in (part.split() for part in line.split("|")[1:]):
            for name, _, value in (feature.partition(":") for feature in features):
                yield text_key(name, text_key(namespace)), float(value or 1)
        return
    for *field, index, value in (feature.split(":") for feature in line.split()[1:]):
        yield mix(mix(int(field[0]) + 1) + int(index)) if field else int(index), float(value)


def sparse_feed(path, about):
    rows = [list(features_in(line, about["format"])) for line in path.read_text().splitlines()]
    keys, values = zip(*[feature for row in rows for feature in row], strict=True)
    return {"values": np.array(values), "keys": np.array(keys), "indptr": np.cumsum([0, *map(len, rows)])}


def check_against_predict(command, rows):
    assert "model.onnx" in command("export", "model/")
    session = session_of("model.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["nbtensor"])
    feed = (table_feed if about["format"] == "table" else sparse_feed)(Path(rows), about)
    found = dict(zip([port.name for port in session.get_outputs()], session.run(None, feed), strict=True))
    if about["task"] == "multiclass":
        chances = found.pop("probabilities")
        np.testing.assert_allclose(chances.sum(axis=1), 1)
        assert [about["classes"][best] for best in chances.argmax(axis=1)] == found["prediction"].tolist()
    wanted = command.columns("predict", "model", rows)
    assert list(found) == list(wanted)
    for name, values in found.items():
        if values.dtype == object:
            assert values.tolist() == wanted[name]
        else:
            np.testing.assert_allclose(values, np.array(wanted[name], "float64"), rtol=1e-4, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", [name for name in EXPECTED if (GOLDEN / name).is_dir()])
def test_each_kind_of_model_gives_what_predict_gives(name, command):
    shutil.copytree(GOLDEN / name, "model")
    check_against_predict(command, GOLDEN / EXPECTED[name]["rows"])


def test_cells_that_are_new_missing_or_wild(command):
    towns = ["TRUE", "seven..", "Łódź and its suburbs", "?", "007"]
    lines = [f"{'abc'[n % 3]},{towns[n % 5]},{n % 3 * 1e9 + n if n % 7 else ''}\n" for n in range(90)]
    Path("rows.csv").write_text("class,town,time\n" + "".join(lines))
    command.train("rows.csv", "--model", "fm", "--epochs", 2)
    cells = [f"{town},{time}\n" for town in [*towns, " true\xa0", "7", "new", ""] for time in ("", 1e9 + 1, -1e300)]
    Path("new.csv").write_text("town,time\n" + "".join(cells))
    check_against_predict(command, "new.csv")


def test_a_table_of_numbers_alone(command):
    Path("rows.csv").write_text("y,x\n" + "".join(f"{1e6 + n / 8},{n}\n" for n in range(40)))
    command.train("rows.csv", "--epochs", 2)
    check_against_predict(command, "rows.csv")


def test_features_that_are_new_repeated_or_huge(command):
    shutil.copytree(GOLDEN / "fm", "model")
    Path("new.vw").write_text("1 |item a a:2 new |user ann\n1 |user nobody\n1 |item long_name_of_an_item:1e30\n")
    check_against_predict(command, "new.vw")


def test_mistakes_are_named_and_change_nothing(command):
    shutil.copytree(GOLDEN / "fm", "model")
    assert "is an input" in command("export", "model", "--output", "model/model.json", status=1)
    assert "must name a file" in command("export", "model", "--output", "-", status=1)
    assert "nowhere" in command("export", "model", "--output", "nowhere/model.onnx", status=1)
    assert "absent" in command("export", "absent", status=1)
    assert [path.name for path in Path().iterdir()] == ["model"]
    command("export", "model", "--output", "other.onnx")
    assert [port.name for port in session_of("other.onnx").get_outputs()] == ["prediction", "probability"]
