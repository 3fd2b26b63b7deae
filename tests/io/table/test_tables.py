"""TableIter on CSV, TSV and Parquet, against Python's csv module."""

import gzip
import math
import os
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import nbtensor as mx
from nbtensor.io import text
from nbtensor.io.table import chunks
from nbtensor.io.table.table_coding import keys_of
from table_files import csv_text, purchases, write

ROWS = purchases(60)
CLEAN = csv_text(ROWS)


@pytest.fixture(params=[False, True], ids=["whole", "in chunks"])
def chunking(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(text, "CHUNK_BYTES", 512)
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 200)


def contents(batches):
    """Each column by its name, and the labels as text."""
    batches.reset()
    parts = [[array.asnumpy()[: batches.batch_size - b.pad] for array in (*b.data, *b.label)] for b in batches]
    ids, numbers, *labels = map(np.concatenate, zip(*parts, strict=True))
    columns = dict(zip(batches.categorical + batches.numeric, [*ids.T, *numbers.T], strict=False))
    return columns | ({"label": np.array(batches.classes)[labels[0].astype(int)]} if labels else {})


def read(path, **options):
    return contents(mx.io.TableIter(path, 16, **options))


@pytest.mark.parametrize("seed", range(4))
def test_random_cells_are_read_as_the_csv_module_wrote_them(tmp_path, chunking, seed):
    rng = np.random.default_rng(seed)
    words = ["".join(rng.choice([*'ab,;"\n é7'], rng.integers(12))) + "x" for _ in range(20)] + ["", "?", " ? "]
    numbers = [repr(float(x)) for x in rng.normal(size=20) * 10.0 ** rng.integers(-9, 9, 20)] + ["", "NA", "-inf", " 3"]
    rows = [[rng.choice(["p", "q", "r"]), rng.choice(words), rng.choice(numbers)] for _ in range(150)]
    got = read(write(tmp_path / "t.csv", [["y", "word", "x"], *rows], delimiter=",;\t|"[seed]))
    labels, words, numbers = zip(*rows, strict=True)
    assert got["label"].tolist() == [*labels]
    np.testing.assert_array_equal(got["x"], np.float32([math.nan if x in ("", "NA") else float(x) for x in numbers]))
    pairs = {("" if word.strip() == "?" else word.strip(), id) for word, id in zip(words, got["word"], strict=True)}
    assert sorted(id for _, id in pairs) == [*range(len(dict(pairs)))] and dict(pairs)[""] == 0


def european(rows):
    return csv_text([[str(cell).replace(".", ",") for cell in row] for row in rows], delimiter=";")


FORMS = {
    "crlf and a mark": lambda: b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": lambda: csv_text(ROWS, delimiter="\t").encode("utf-16"),
    "windows-1252": lambda: CLEAN.encode("cp1252"),
    "gzip": lambda: gzip.compress(CLEAN.encode()),
    "decimal commas": lambda: ("sep=;\n" + european(ROWS)).encode(),
    "titles": lambda: ("Sales in 2024,,,\n2024\n\n# by town, price and age\n,,,\n" + CLEAN).encode(),
    "blank rows": lambda: CLEAN.replace("\nno", "\n\n  \n,,,\n, \nno").encode() + b",,,\n,,,",
    "blanks": lambda: CLEAN.replace(",", " \t,\xa0").encode(),
    "all quoted": lambda: csv_text(ROWS, quoting=1).encode(),
    "reordered": lambda: csv_text([row[::-1] for row in ROWS]).encode(),
    "an index": lambda: csv_text([[at or "", *row, ""] for at, row in enumerate(ROWS)]).encode(),
    "joined files": lambda: csv_text(ROWS[:30] + ROWS[:1] + ROWS[30:]).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(tmp_path, chunking, form):
    (tmp_path / "saved").write_bytes(FORMS[form]())
    wanted = read(write(tmp_path / "clean.csv", ROWS))
    np.testing.assert_equal(read(tmp_path / "saved", label="bought" if form == "reordered" else None), wanted)


def test_parquet_and_folders_give_what_csv_gives(tmp_path):
    rows = [["y", "flag", "zip", "day"], [0, "True", 1001, "2024-01-31"], [1, "FALSE", "", "2024-02-01 12:30:00"]]
    first = mx.io.TableIter(write(tmp_path / "t.csv", rows), 2, categorical=["zip"])
    days = np.array(["2024-01-31", "2024-02-01T12:30"], "datetime64[ms]")
    table = pyarrow.table({"day": days, "ZIP": [1001.0, None], "flag": [True, False], "y": [0, 1]})
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    pyarrow.parquet.write_table(table[:1], tmp_path / "parts/a")
    write(tmp_path / "parts/b.csv", rows[::2])
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet", row_group_size=1)
    (tmp_path / "t.parquet.gz").write_bytes(gzip.compress((tmp_path / "t.parquet").read_bytes()))
    for name in ("t.parquet", "t.parquet.gz", "parts"):
        np.testing.assert_equal(read(tmp_path / name, like=first), contents(first))
    (tmp_path / "t.parquet").write_bytes((tmp_path / "t.parquet").read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole Parquet file"):
        read(tmp_path / "t.parquet")


def test_text_late_in_a_file_makes_its_column_categorical(tmp_path, chunking):
    rows = [[at % 2, "x" if at == 150 else at % 3, "y" if at == 190 else at % 5, at] for at in range(200)]
    batches = mx.io.TableIter(write(tmp_path / "t.csv", rows), 64)
    assert (batches.categorical, batches.numeric, batches.sizes) == (["2", "3"], ["4"], [5, 7])
    assert contents(batches)["4"].tolist() == [*range(200)]


def test_like_knows_no_new_category_and_needs_no_label(tmp_path):
    first = mx.io.TableIter(write(tmp_path / "t.csv", [[1, "a", 5], [0, "b", 6]]), 2)
    got = read(write(tmp_path / "new.csv", [["b", 7], ["c", ""], ["a", 8]]), like=first)
    a, b = contents(first)["2"]
    np.testing.assert_equal(got, {"2": [b, 0, a], "3": [7, math.nan, 8]})


def test_numbers_are_scaled_and_bucketed(tmp_path):
    x = np.random.default_rng(0).lognormal(size=400).round(4)
    path = write(tmp_path / "t.csv", [["y", "x"], *([at / 7, value] for at, value in enumerate(x)), [0, ""]])
    batches = mx.io.TableIter(path, 401, scale=True, buckets=8)
    batch = next(batches)
    (ids, scaled), labels = (array.asnumpy()[:, 0] for array in batch.data), batch.label[0].asnumpy()
    np.testing.assert_allclose(scaled, [*(x - x.mean()) / x.std(), 0], atol=1e-5)
    assert (np.diff(ids[x.argsort()]) >= 0).all() and ids[-1] == 0 and np.bincount(ids)[1:].max() <= 100
    assert batches.sizes == [ids.max() + 1] and ids.max() <= 8 and not batches.classes and labels[7] == 1


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("no,a,1", ": the row has 3 cells, but the header has 4"),
        ("no,a,1,2,3", ": the row has 5 cells"),
        ("?,a,1,2", ", column 'bought': the row has no label"),
        ('no,a,"1,234.5",2', ", column 'price': '1,234.5' is not a plain number"),
        ('no,"a,1,2', ": a quote is opened"),
        ("no,\udce9,1,2", ": the text is not in utf-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, chunking, bad, cause):
    content = "Title\n\n" + CLEAN + 'no,"two\nlines",1,2\n\n,,,\n' + bad + "\nno,a,1,2\n"
    (tmp_path / "t.csv").write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=re.escape(f"t.csv, line 68{cause}")):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (ROWS[:1], {}, "holds no rows"),
        (ROWS, {"label": "sold"}, "no column 'sold'; its columns are 'bought', 'town'"),
        (ROWS, {"label": "age", "ignore": ["age"]}, "both the label and ignored"),
        (ROWS, {"task": "regression"}, "line 2, column 'bought': '(yes|no)' is not a number"),
        (ROWS, {"buckets": 1}, "buckets must be"),
        ([["y", "a", "a"], [1, 2, 3]], {}, "2 columns named 'a'"),
        ([["y;a"], ["0;950"], ["1;1.234"]], {}, "line 3, column 'a': '1.234' is not a plain number"),
        ([["y a b"], ["1 2 3"]], {}, "must be separated by"),
        ([["y", "a"], *([f"c{at}", 1] for at in range(1001))], {}, "over 1,000 different labels"),
        ([["y", "a"], *([at % 2, 1] for at in range(200)), ["l", 1]], {}, "line 202 has 'l', but nearly all"),
    ],
)
def test_refusals(tmp_path, rows, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(write(tmp_path / "t.csv", rows), **options)


def test_a_label_that_training_lacks_is_refused(tmp_path):
    first = mx.io.TableIter(write(tmp_path / "t.csv", ROWS), 8)
    with pytest.raises(ValueError, match=r"line 3, column 'bought': the label 'yes\.' is not among"):
        read(write(tmp_path / "new.csv", [*ROWS[:2], ["yes.", "a", 1, 2]]), like=first)


@pytest.mark.parametrize(("ignored", "widths"), [(["town"], [0, 2]), (["price", "age"], [1, 0])])
def test_a_table_may_have_one_kind_of_column_and_fewer_rows_than_a_batch(tmp_path, ignored, widths):
    (batch,) = mx.io.TableIter(write(tmp_path / "t.csv", ROWS), 200, ignore=ignored)
    assert [array.shape for array in batch.data] == [(200, width) for width in widths] and batch.pad == 140


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_the_rest_of_the_epoch(tmp_path, chunking):
    batches = mx.io.TableIter(write(tmp_path / "t.csv", ROWS), 10)
    next(batches)
    if not (child := os.fork()):
        try:
            os._exit(len([*batches]))
        finally:
            os._exit(0)
    assert len([*batches]) == os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5


def test_keys_follow_their_documented_formula():
    def mix(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    for word in ("a", "seven77", "größer als vierzehn Bytes"):
        key, data = 0, word.encode()
        for at in range(0, len(data) + 1, 7):
            key = mix((key + int.from_bytes(b"\1" + data[at : at + 7])) % 2**64)
        assert int(keys_of([word])[0]) % 2**64 == key
