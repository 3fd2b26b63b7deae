"""Missing values, typos in the first row, and the headers of several files."""

import itertools
import math

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.core.errors import FormatError
from nbtensor.io import CSVIter, text
from nbtensor_ops.cpu.text.parsing import parse_csv

NAN = math.nan
SPELLINGS = [
    "",
    " ",
    '""',
    "NA",
    "na",
    '"NA"',
    "?",
    " ? ",
    "N/A",
    "#N/A",
    "#n/a",
    "null",
    "NULL",
    "None",
    "<NA>",
    "\\N",
]


@pytest.fixture(params=[5, 2**20])
def read(request, tmp_path, monkeypatch):
    """Reads a folder with a file for each of some contents."""
    monkeypatch.setattr(text, "CHUNK_BYTES", request.param)
    folders = itertools.count()

    def read(*contents, width=3, **options):
        folder = tmp_path / str(next(folders))
        folder.mkdir()
        for number, content in enumerate(contents):
            (folder / f"part{number}").write_text(content)
        batches = CSVIter(folder, width, batch_size=1, **options)
        return np.concatenate([batch.data[0].asnumpy() for batch in batches])

    return read


def same(found, wanted):
    np.testing.assert_array_equal(found, np.array(wanted, found.dtype), strict=True)


@pytest.mark.parametrize("word", SPELLINGS)
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_missing_values_in_every_place(read, word, delimiter):
    table = [[NAN, 5, 2], [3, NAN, 4], [5, 6, NAN], [NAN, 7, NAN], [8, NAN, NAN]]
    lines = [delimiter.join(word if math.isnan(x) else str(x) for x in row) + "\n" for row in table]
    assert parse_csv("".join(lines).encode(), 3, delimiter, ".", None).lengths.tolist() == [3] * 5  # none is deferred
    for first in range(5):
        same(read("".join(lines[first:])), table[first:])
    same(read("".join(line[:-1] + " # read by Python\n" for line in lines)), table)
    with pytest.raises(FormatError, match=r"line 2: column 1 .* int32 has no NaN for a missing value"):
        read(delimiter.join("123") + "\n" + lines[0], dtype="int32")


def test_a_first_row_of_missing_values_is_no_header(read):
    same(read("NA ? null\n1 NA 2\n"), [[NAN] * 3, [1, NAN, 2]])
    same(read('y\n""\n1\nNA\n', width=1), [[NAN], [1], [NAN]])


def test_blank_lines_of_one_column_can_be_read_as_missing(read):
    found = read("Title\n\ny\n\n1\n\ninf\n# note\n\n2\n", width=1, empty_rows="nan")
    same(found[:, 0], [NAN, 1, NAN, math.inf, NAN, 2])


def test_a_blank_line_between_the_rows_of_one_column_is_refused(read):
    same(read("\nTitle\n\n1\n# note\n2\n\n\n", width=1), [[1], [2]])
    content = "y\n1\n2\n\n\n3\n"
    with pytest.raises(FormatError, match="line 4: a blank line may be a missing value; pass empty_rows"):
        read(content, width=1)
    same(read(content, width=1, empty_rows="skip"), [[1], [2], [3]])


def test_wider_rows_settle_what_blank_lines_among_their_labels_are(tmp_path):
    def labels(content):
        (tmp_path / "y").write_text(content)
        batches = CSVIter(tmp_path / "x", 2, label_csv=tmp_path / "y", batch_size=1)
        return [batch.label[0].item() for batch in batches]

    (tmp_path / "x").write_text("1,1\n\n2,2\n3,3\n")
    assert labels("1\n\n2\n3\n") == [1, 2, 3]
    with pytest.raises(FormatError, match="ends after 2 rows"):
        labels("1\n\n3\n")


def test_a_blank_at_the_end_is_no_delimiter(read):
    same(read("1,2\t\n", width=2), [[1, 2]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2,3\n4,5\n", "line 2: .* has 2"),
        ("1,2,3\n4,\n", "line 2: .* has 2"),
        ("1 2 3\n4 5 \n", "line 2: .* has 2"),
        ("1,2,3,\n4,5,\n", "line 2: .* has 2"),
        ("a,b,\n4,5,\n", "line 2: .* has 2"),
        ("1,2,3\n4,NAB,6\n", "line 2: 'NAB'"),
        ("1,2,3\n4,5,6,NA\n", "line 2: .* has 4"),
        ("red,,3\n1,2,3\n", "line 1: 'red'"),
        (",0,1\n0,5,6\n", "line 1: .* pandas"),
    ],
)
def test_mistakes_do_not_pass_for_missing_values(read, content, cause):
    with pytest.raises(FormatError, match=cause):
        read(content)


@pytest.mark.parametrize("empty", [",,", '"","",""'])
@pytest.mark.parametrize("place", [0, 1])
def test_an_empty_row_among_others_needs_a_choice(read, empty, place):
    lines, rows = ["1,2,3", "4,5,6"], [[1, 2, 3], [4, 5, 6]]
    same(read("\n".join(["Title,,", empty, "a,b,c", *lines, empty, empty])), rows)
    content = "\n".join(["a,b,c", *lines[:place], empty, empty, *lines[place:]])
    with pytest.raises(FormatError, match=f"line {place + 2}: every cell is empty; pass empty_rows"):
        read(content)
    same(read(content, empty_rows="skip"), rows)
    same(read(content, empty_rows="nan"), [*rows[:place], [NAN] * 3, [NAN] * 3, *rows[place:]])
    with pytest.raises(mx.MXNetError, match="floating-point"):
        read(content, empty_rows="nan", dtype="int64")


@pytest.mark.parametrize("row", ["lO", "O", "-l.5", "q.25", "I0,O.1", "l.5 O.5 3", "l,2"])
@pytest.mark.parametrize("above", ["", "Title\n"])
def test_a_first_row_with_letters_for_digits_is_refused(read, row, above):
    with pytest.raises(FormatError, match=f"line {1 + bool(above)}: .* is not a number"):
        read(f"{above}{row}\n", width=len(row.replace(",", " ").split()))


@pytest.mark.parametrize("header", ["I1,I2,I3", "l0,l1,l2", "X.1,X.2,X.3", "O2,pH,T", "x1,y1,z1", "none,few,many"])
def test_names_that_resemble_numbers_are_a_header(read, header):
    same(read(f"{header}\n1,2,3\n"), [[1, 2, 3]])


@pytest.mark.parametrize("form", ["{}\n", "Title\n{}\n", "{}\ncm,cm,cm\n", "# {}\n"])
def test_the_columns_of_several_files_are_matched_by_name(read, form):
    files = [form.format("a,b,c") + "1,2,3\n", form.format("C, a, b") + "6,4,5\n", '"b";"a";"c"\n8;7;\n']
    same(read(*files), [[1, 2, 3], [4, 5, 6], [7, 8, NAN]])


def test_only_the_first_of_several_files_needs_a_header(read):
    same(read("a,b,c\n1,2,3\n", "4,5,6\n", "# made on day 2, by hand, twice\n7,8,9\n"), np.arange(1, 10).reshape(3, 3))


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        (["a,b,c", "a,b,d"], "part1 lacks the column 'c' of .*part0"),
        (["a,a,b", "a,b,a"], "part1 has another order"),
        (["a,b", "b,a"], "part1 has another order"),
        (["a,b,c", "b,a,c", ""], "part2 has no header"),
    ],
)
def test_headers_that_cannot_be_matched_are_refused(read, headers, cause):
    with pytest.raises(FormatError, match=cause):
        read(*(f"{header}\n1,2,3\n" for header in headers))
