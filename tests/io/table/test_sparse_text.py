"""TableIter on LibSVM, libffm and Vowpal Wabbit text, against the matrices that were written."""

import re

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.io.table import chunks


def read(path, **options):
    batches = mx.io.TableIter(path, 7, **options)
    parts = [(b.data[0].check_format() or b.data[0].asnumpy()[: 7 - b.pad], b.label[0].asnumpy()) for b in batches]
    return batches, *map(np.concatenate, zip(*parts, strict=True))


def lines_of(matrix, kind, rng):
    """Six features in two fields. The formats with fields give both the same three names."""
    indices = np.sort(rng.integers(10 ** rng.integers(1, 18, 6))) + np.arange(6)
    for number, row in enumerate(matrix.tolist()):
        words = {
            "svm": [f"{indices[at]}:{row[at]!r}" for at in range(6)],
            "ffm": [f"{at // 3}:{at % 3}:{row[at]!r}" for at in range(6)],
            "vw": [f"|{'ab'[at // 3]}:2 é{at % 3}" + f":{row[at] / 2!r}" * (row[at] != 2) for at in range(6)],
        }[kind]
        head = f"{number % 2:+}" + rng.choice([" ", " 'tag", " 1 tag"]) * (kind == "vw") + " " * (kind != "vw")
        chosen = [words[at] for at in rng.permutation(6) if row[at]]
        yield head + (" ".join(chosen) or "|" * (kind == "vw")) + rng.choice(["\n", " \r\n", "\n\n"])


@pytest.mark.parametrize("name", ["rows.{}", "{}"])
@pytest.mark.parametrize("kind", ["svm", "ffm", "vw"])
def test_each_feature_gets_a_column(tmp_path, monkeypatch, kind, name):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 700)
    rng = np.random.default_rng(len(name))
    matrix = rng.choice([0, 1, 2, -0.125, 1e-300, 12345.678], (40, 6))
    (path := tmp_path / name.format(kind)).write_text("".join(lines_of(matrix, kind, rng)))
    batches, got, labels = read(path)
    assert sorted(got.T.tolist()) == sorted(matrix.astype("float32").T.tolist())
    assert batches.classes == ["+0", "+1"] and labels[:40].tolist() == [0, 1] * 20
    assert batches.sizes == ([6] if kind == "svm" else [3, 3])
    assert sorted(got.T[:3].tolist()) in [sorted(half.tolist()) for half in np.split(np.float32(matrix.T), 2)]


def test_small_indices_keep_their_columns_when_large_ones_follow(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 16)
    (tmp_path / "rows").write_text("0 3:1 12:2\n1 7:3 12:4\n" * 2 + "1 3:5 9:6 99999999999:7\n")
    assert read(tmp_path / "rows")[1][[0, 1, 4]].tolist() == [[1, 0, 0, 2, 0], [0, 3, 0, 4, 0], [5, 0, 6, 0, 7]]


def test_repeated_features_add_up_and_unknown_ones_are_dropped(tmp_path):
    (tmp_path / "a.vw").write_text("1 |a x x:2\n0 |a x\n")
    (tmp_path / "b.vw").write_text("1 |a y x |b x\n")
    first, got, _ = read(tmp_path / "a.vw")
    assert got.tolist() == [[3], [1]] and read(tmp_path / "b.vw", like=first)[1].tolist() == [[1]]


@pytest.mark.parametrize(
    ("kind", "bad", "cause"),
    [
        ("svm", "1 2:x", "the value in '2:x' is not a number"),
        ("svm", "1 2:inf", "a feature's value is NaN or infinite"),
        ("svm", "nan 2:1", "the row has no label"),
        ("ffm", "1 0:1", "expected field:index:value, but found '0:1'"),
        ("ffm", "1 0:1:1|", "the value in '0:1:1|' is not a number"),
        ("ffm", "0:1:1", "the row has no label"),
        ("ffm", "yes 0:1:1", "the label 'yes' is not a number"),
        ("vw", "1 |é a b:two", "the value in 'b:two' is not a number"),
        ("vw", "1 |a b:", "the value in 'b:' is missing"),
        ("vw", "1 |a :2", "the feature ':2' has no name"),
        ("vw", "1 |a:x b", "the scale in '|a:x'"),
        ("vw", "1 a b", "the line has no |"),
        ("vw", "|a b", "the row has no label"),
        ("vw", "1 -2 |a b", "the weight must be"),
        ("vw", "1 2 3 |a b", "expected a label, a weight and a tag"),
    ],
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, kind, bad, cause):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    good = {"svm": "1 1:1\n", "ffm": "1 0:1:1\n", "vw": "1 |a b\n"}[kind]
    (path := tmp_path / f"rows.{kind}").write_text(good * 30 + "\n" + bad + "\n" + good)
    with pytest.raises(ValueError, match=re.escape(f"rows.{kind}, line 32: {cause}")):
        read(path)
