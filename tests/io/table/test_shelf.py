"""Examples that wait in memory or on disk, and each rank's share of a file."""

import gzip

import numpy as np
import pyarrow.parquet
import pytest

from nbtensor.io import text
from nbtensor.io.table import chunks, shelf
from nbtensor.io.table.examples import Examples, joined, starts_from
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.table.sources import Source
from table_files import csv_text


def numbered_rows(count):
    """Row `i` has the label `i`, and `i % 4` entries that are all `i`."""
    rows = np.arange(count)
    ids = rows.repeat(rows % 4)
    return Examples(ids.astype("int32"), ids * 0.5, starts_from(rows % 4), rows * 1.0)


@pytest.mark.parametrize("kept", [0, 100_000, 2**30])
def test_each_pile_of_a_sorted_file_is_a_fair_sample(monkeypatch, kept):
    for name, value in {"KEPT_BYTES": kept, "PILE_BYTES": 200_000, "BLOCK_NUMBERS": 4000}.items():
        monkeypatch.setattr(shelf, name, value)
    blocks = [*map(shelf.Shelf().put, shelf.regrouped([numbered_rows(20_000)]))]
    piles = [*shelf.shuffled(blocks, np.random.default_rng(0))]
    assert len(piles) == 4 and all(abs(np.mean(pile.labels[:1000] < 5000) - 0.25) < 0.1 for pile in piles)
    rows = joined(piles)
    np.testing.assert_equal(vars(rows.take(rows.labels.argsort())), vars(numbered_rows(20_000)))


def test_blocks_do_not_depend_on_how_the_rows_came(monkeypatch):
    monkeypatch.setattr(shelf, "BLOCK_NUMBERS", 50)
    rows = numbered_rows(200)
    pieces = [rows.span(at, min(at + 7, 200)) for at in range(0, 200, 7)]
    np.testing.assert_equal(*([*map(vars, shelf.regrouped(given))] for given in (pieces, [rows])))


def test_a_temporary_folder_that_cannot_be_used_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(shelf, "KEPT_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(RuntimeError, match="TMPDIR"):
        shelf.Shelf().put(numbered_rows(5))


@pytest.mark.parametrize("name", ["plain.csv", "quoted.csv", "packed.csv", "t.parquet"])
def test_the_ranks_share_out_every_row_once(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "CHUNK_BYTES", 256)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 256)
    content = csv_text([["n", "word"], *([at, "a\n1,b" if "quoted" in name else "ab"] for at in range(400))]).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if "packed" in name else content)
    if "parquet" in name:
        pyarrow.parquet.write_table(pyarrow.table({"n": range(400)}), tmp_path / name, row_group_size=90)
    shares = []
    for index in range(3):
        ranks = Ranks()
        ranks.index, ranks.count = index, 3
        own = [*next(Source.at(tmp_path / name, "path").tables(())).cells({"n": 0}, ranks)]
        shares.append(np.concatenate([cells.numbers("n") for cells in own]))
        first = int(shares[-1][0])
        line = first + 1 if "parquet" in name else first * (1 + ("quoted" in name)) + 2
        assert own[0].place(0).endswith(f" {line}")
    assert sorted(np.concatenate(shares)) == [*range(400)] and min(map(len, shares)) > 100
