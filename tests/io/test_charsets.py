import random
import subprocess
import sys

import pytest

from nbtensor.core.errors import FormatError
from nbtensor.io import CSVIter, LibSVMIter, text
from nbtensor.io.charsets import SAMPLE_BYTES

WIDE = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", *WIDE]


@pytest.fixture
def read(tmp_path):
    def read(content, width, kind=CSVIter, **options):
        (tmp_path / "rows").write_bytes(content)
        batches = kind(tmp_path / "rows", (width,), batch_size=500, round_batch=False, **options)
        return [row for batch in batches for row in batch.data[0].asnumpy()[: 500 - batch.pad].tolist()]

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_small_files_full_of_punctuation(read, encoding):
    choose = random.Random(0).choice
    for _ in range(150):
        width, delimiter = choose([1, 2, 5]), choose(",;\t| ")
        rows = [[choose(["+1", "-1", ".5", "+.5", "2.", "7"]) for _ in range(width)] for _ in range(choose([1, 2, 40]))]
        lines = choose([[], ["é"], ["þyngd"], ["# ÿ"], ["µ,°C,±"], ["# café"], ["#" * 70], ["# coding: utf-16"]])
        content = choose(["\n", "\r\n", "\r"]).join([*lines, *map(delimiter.join, rows), *choose([[], [""]])])
        assert read(content.encode(encoding), width) == [list(map(float, row)) for row in rows], content


@pytest.mark.parametrize("encoding", ["utf-8", "shift_jis", "gbk", *WIDE])
@pytest.mark.parametrize("heading", ["身高,体重\n", "Рост,Вес\n", ("#" + "上下のみだし" * 10 + "\n") * 50])  # noqa: RUF001
def test_headings_in_other_scripts(read, encoding, heading):
    assert read(f"{heading}1.75,70\n".encode(encoding), 2) == [[1.75, 70]]


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("heading", ["某地区居民的平均身高数据", "一月一日一号一楼", "Среднесуточная"])
@pytest.mark.parametrize("end", ["\n7", "\r\n7\r\n"])
def test_a_long_heading_without_ascii(read, encoding, heading, end):
    assert read((heading + end).encode(encoding), 1) == [[7]]


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_a_character_across_the_end_of_the_sample(read, encoding):
    for before in (SAMPLE_BYTES // size - back for size in (1, 2, 4) for back in range(5)):
        assert read(("#" * max(before, 1) + "😀😀\n\N{MINUS SIGN}1,2\n").encode(encoding), 2) == [[-1, 2]]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("rows", [1, 1000, 3000])
def test_the_first_byte_beyond_ascii_may_come_late(read, monkeypatch, encoding, rows):
    monkeypatch.setattr(text, "CHUNK_BYTES", 8192)
    start = b"1;2\n" * rows
    assert read(start + "1\xa0234;5\u2019678 # é\n".encode(encoding), 2)[-1] == [1234, 5678]
    with pytest.raises(FormatError, match=f"line {rows + 1}: '5…€' in column 2"):
        read(start + "1;5…€\n".encode(encoding), 2)


@pytest.mark.parametrize("parts", [1, 2])
def test_joined_files_keep_their_own_encodings(read, parts):
    marked, western = "1 0:\N{MINUS SIGN}1\n".encode("utf-8-sig"), "1\xa00:2 # é\n".encode("cp1252")
    content = (marked + western) * 2
    shares = [read(content, 1, LibSVMIter, num_parts=parts, part_index=index) for index in range(parts)]
    assert [row for share in shares for row in share] == [[-1], [2]] * 2


@pytest.mark.parametrize("encoding", WIDE)
def test_wide_files_are_not_cut_by_size(read, encoding):
    content = "".join(f"1 0:{i}\n" for i in range(5)).encode(encoding)
    assert read(content, 1, LibSVMIter, num_parts=2, part_index=1) == [[1], [3]]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_empty_and_damaged_files(read, encoding):
    with pytest.raises(FormatError, match="holds no rows"):
        read("".encode(encoding), 1)
    with pytest.raises(FormatError, match="line 9:"):
        read(("1,2\n" * 8).encode(encoding) + b"\0" * 101, 2)


def test_the_library_is_not_imported_with_the_package():
    code = "import sys, nbtensor.io; print('charset_normalizer' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
