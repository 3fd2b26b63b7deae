import bz2
import gzip
import lzma
import os
import threading
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import nbtensor as mx
from nbtensor.core.errors import FormatError
from nbtensor.io import CSVIter, LibSVMIter, text
from nbtensor_ops.cpu.text.parsing import parse_csv, parse_libsvm

TABLE = [[-1, 1.5, 0, 2000], [1, 0, -3, 0], [2, 0, 0, 0]]
LIBSVM = "-1 0:1.5 2:2000\n1 1:-3\n2\n"
CSV = "-1,1.5,0,2000\n1,0,-3,0\n2,0,0,0\n"

SAVED = {
    "plain": str.encode,
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "no final newline": lambda content: content[:-1].encode(),
    "blank lines": lambda content: ("\n" + content.replace("\n", " \n \n\n")).encode(),
    "comments": lambda content: ("# café 1:2\n" + content.replace("\n", " # é 1,2\n")).encode("cp1252"),
    "end mark": lambda content: content.encode() + b"\x1a",
    "typographic minus": lambda content: content.replace("-", "\N{MINUS SIGN}").encode(),
    **{
        name: lambda content, name=name: content.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")
    },
    **{tool.__name__: lambda content, tool=tool: tool.compress(content.encode("utf-16")) for tool in (gzip, bz2, lzma)},
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="données"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture(params=[17, 2**20])
def chunk_size(request, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", request.param)


def rows_of(batches):
    """Each label followed by its data, without padding."""
    tables = [
        np.column_stack([b.label[0].asnumpy(), b.data[0].asnumpy()])[: batches.batch_size - b.pad] for b in batches
    ]
    return np.concatenate(tables)


def libsvm(path, width=3, **options):
    return rows_of(LibSVMIter(path, (width,), **{"batch_size": 2, **options}))


def csv(path, width=4, **options):
    return rows_of(CSVIter(path, (width,), **{"batch_size": 2, **options}))[:, 1:]


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(write, chunk_size, form):
    assert libsvm(write(SAVED[form](LIBSVM))).tolist() == TABLE
    assert csv(write(SAVED[form](CSV))).tolist() == TABLE


@pytest.mark.parametrize(
    "content",
    [
        "-1 qid:1 0:1.5 2:2000\n+1\tqid:q7\t1:-3\n2e0  qid:2\n",
        "-1.0 2:2e3 0:1 0:.5\n 1 1:-3.\n2\n",
        "-1\xa00:1 2:2e3 0:.5\n1 01:-3\n2 1:1e-999\n",
    ],
)
def test_libsvm_spellings(write, content):
    assert libsvm(write(content)).tolist() == TABLE


@pytest.mark.parametrize(
    "content",
    [
        'Sales report 2024\n\nExported,2024\n"a, b",c,d,e\n' + CSV,
        "sep=;\na;b;c;d\n-1;1,5;0;2.000,0\n;\n1;0;-3;0;\n2;0;0;0\n;;;\n",
        '"-1","1,5","0","2000"\n1,0,-3,0\n2,0,0,0\n',
        '(1),1.5,0,"2,000"\n1,0,3-,0\n2, 0, 0, 0,,\n',
        *(CSV.replace(",", delimiter) for delimiter in (";", "\t", "|", "   ", ",\t")),
    ],
)
def test_csv_dialects(write, chunk_size, content):
    assert csv(write(content)).tolist() == TABLE


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 3:1", r"index 3 is out of range for data_shape=\(3,\); a file that counts from 1"),
        ("1 " + "9" * 30 + ":1", "out of range"),
        ("1 -1:1", "index in '-1:1'"),
        ("1 1:1_0", "'1:1_0' is not a number"),
        ("1 1:1,5", "with a point"),
        ("1 1:", "missing"),
        ("1 1", "expected index:value"),
        ("0,2 1:1", "several labels"),
        ("1:1 2:1", "must start with a label"),
        ("spam 1:1", "label 'spam'"),
    ],
)
def test_bad_libsvm_lines(write, chunk_size, line, cause):
    with pytest.raises(FormatError, match=f"données, line 14: .*{cause}"):
        libsvm(write(f"\n{LIBSVM * 4}{line}\n{LIBSVM}".replace("\n", "\r\n")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,oops\n1,2\n", "line 1: 'oops' in column 2"),
        ("a,b\n1,2\n#DIV/0!,2\n", "line 3: '#DIV/0!'"),
        ("1,2\n1,2,3\n", "line 2: data_shape needs 2 numbers a line, but this has 3"),
        ("1;2\n1.234;2\n", "line 2: '1.234' may be a decimal or a number in thousands"),
        ("1,5;2\n1.5;2\n", "line 2: '1.5' .* decimal mark ','"),
        ("1.234\t2\n5,678\t2\n", "line 2: '5,678'"),
        ("a,b\n", "holds no rows"),
        (b"PK\3\4", "spreadsheet"),
        (gzip.compress(b"1,2\n", mtime=0)[:-3], "cannot be decompressed"),
    ],
)
def test_bad_csv_files(write, content, cause):
    with pytest.raises(FormatError, match=f"données.*{cause}"):
        csv(write(content), 2)


def test_decimal_settles_doubt(write):
    assert csv(write("1.250;2\n"), 2, decimal=".").tolist() == [[1.25, 2]]
    assert csv(write("1.250;2\n"), 2, decimal=",").tolist() == [[1250, 2]]
    assert csv(write("1,5\n"), 1, decimal=",").tolist() == [[1.5]]


def test_integers_are_exact_or_refused(write):
    assert csv(write(f"{2**63 - 1},{2**53 + 1},-2.0\n"), 3, dtype="int64").tolist() == [[2**63 - 1, 2**53 + 1, -2]]
    for word in ("256", "-1", "1.5", "nan"):
        with pytest.raises(FormatError, match=r"line 2: .* fits in uint8"):
            csv(write(f"1\n{word}\n"), 1, dtype="uint8")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_numbers_equal_pythons(write, dtype):
    random = np.random.default_rng(0)
    values = (random.normal(size=2000) * 10.0 ** random.integers(-40, 40, 2000)).tolist()
    words = [form % value for value in values for form in ("%r", "%.18e", "%.25g", "%.6f")]
    lengths, _ = parse_csv("".join(word + "\n" for word in words).encode(), 1, ",", ".", None)
    assert (lengths == 1).mean() > 0.99  # the kernel reads them, not Python
    words += ["9007199254740993", "9007199254740993.0000000000000000001", "5e-324", "1e309", "-inf", "NaN", "1e23"]
    words += ["535974306682720032" + rest for rest in ("", ".05", "." + "0" * 400 + "1")]  # a tie, and just above
    with np.errstate(over="ignore"):
        words = [word for word in words if np.isinf(np.dtype(dtype).type(word)) == np.isinf(float(word))]
    wanted = np.array([float(word) for word in words]).astype(dtype)
    found = libsvm(write("".join(f"{word} 0:{word}\n" for word in words)), 1, dtype=dtype, batch_size=999)
    np.testing.assert_array_equal(found, np.column_stack([wanted, wanted]), strict=True)
    np.testing.assert_array_equal(csv(write("\n".join(words)), 1, dtype=dtype, batch_size=999)[:, 0], wanted)


def test_a_number_that_would_become_infinite_is_refused(write):
    with pytest.raises(FormatError, match=r"-70000.0, which is too large for float16"):
        csv(write("inf\n-70000\n"), 1, dtype="float16")
    with pytest.raises(FormatError, match="too large for float32"):
        libsvm(write("1 0:1e60\n"), 1)


def test_many_pieces_with_deferred_and_unsorted_lines(write, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 200_000)
    table = sparse.vstack([sparse.random(1500, 2000, 0.005, random_state=0), np.ones((1, 2000))]).tocsr()
    table.data[::997] = np.inf
    pairs = [[f"{i}:{v!r}" for i, v in zip(row.indices, row.data.tolist(), strict=True)] for row in table]
    content = "".join(f"{i} {' '.join(row[:: 1 if i % 3 else -1])} #:\n" for i, row in enumerate(pairs))
    assert (parse_libsvm(content.encode(), 2000)[0].lengths < -1).any()
    found = libsvm(write(content), 2000, dtype="float64", batch_size=128)
    np.testing.assert_array_equal(found, np.column_stack([np.arange(1501), table.toarray()]))


def test_indices_beyond_32_bits(write):
    (batch,) = LibSVMIter(write(f"1 {2**62}:1 {2**40}:2\n"), (2**63 - 1,), batch_size=1)
    assert batch.data[0].indices.asnumpy().tolist() == [2**40, 2**62]


@pytest.mark.parametrize(
    ("rows", "round_batch", "wanted"),
    [
        (5, True, [[[1, 2, 3], [4, 5, 1], 1]] * 3),
        (1, True, [[[1, 1, 1], 2]] * 2),
        (2, True, [[[1, 2, 1], 1]] * 3),
        (6, True, [[[1, 2, 3], [4, 5, 6], 0]] * 2),
        (5, False, [[[1, 2, 3], [4, 5, 0], 1]] * 2),
    ],
)
def test_last_batch(write, rows, round_batch, wanted):
    for kind, form in ((LibSVMIter, "0 0:{}\n"), (CSVIter, "{}\n")):
        batches = kind(write("".join(map(form.format, range(1, rows + 1)))), 1, batch_size=3, round_batch=round_batch)
        for epoch in wanted:
            batches.reset()
            found = list(batches)
            assert [*(batch.data[0].asnumpy().ravel().tolist() for batch in found), found[-1].pad] == epoch
            assert not round_batch or (found[-1].index + 1).tolist() == epoch[-2]
            batches.reset()


def test_writing_to_the_first_batch_leaves_the_rows_that_fill_the_last(write):
    batches = CSVIter(write("1\n2\n3\n"), 1, batch_size=2)
    next(batches).data[0][:] = 9
    assert next(batches).data[0].asnumpy().tolist() == [[3], [1]]


@pytest.mark.parametrize(
    ("read", "content"),
    [
        (csv, "1,nan,3\n0,-16777219,0\n"),
        (csv, "inf,1,-16777219\n"),
        (libsvm, "1 2:-16777219\n"),
        (libsvm, "-16777219\n"),
    ],
)
def test_a_whole_number_that_the_default_dtype_rounds_is_warned_of_once(write, chunk_size, recwarn, read, content):
    read(write(content * 5), 3)
    assert [warning.filename for warning in recwarn] == [__file__]
    assert "float32 rounds the integer -16777219 in" in str(recwarn.pop().message)
    read(write(content), 3, dtype="float32")
    assert -16777219 in read(write(content), 3, dtype="float64")
    for harmless in ("-16777220", "16777219.5", "1e30"):
        read(write(content.replace("-16777219", harmless)), 3)
    assert not recwarn


@pytest.mark.parametrize("form", ["plain", "crlf", "cr", "utf-8-sig", "gzip"])
@pytest.mark.parametrize("parts", [2, 3, 7])
def test_parts_cover_the_rows_once(write, chunk_size, form, parts):
    for name, numbers in (("a", range(20)), ("b", range(20, 50))):
        folder = write(SAVED[form]("".join(f"{i} 0:{i}\n" for i in numbers)), name).parent
    shares = [libsvm(folder, 1, num_parts=parts, part_index=index)[:, 1].tolist() for index in range(parts)]
    assert sorted(row for share in shares for row in share) == list(range(50))


def test_parts_are_cut_as_in_mxnet_and_keep_line_numbers(write):
    assert len(libsvm(write("1 0:1\n" * 4), num_parts=2)) == 3
    with pytest.raises(FormatError, match="line 10:"):
        libsvm(write("1 0:1\r\n" * 9 + "x"), num_parts=2, part_index=1)


def test_label_files(write, chunk_size):
    data, labels = write(LIBSVM), write("0 1:5\n0\n0 0:6\n", "labels")
    batches = LibSVMIter(data, 3, batch_size=2, label_libsvm=labels, label_shape=2, num_parts=2, label_name="y")
    assert batches.provide_label == [("y", (2, 2))]
    assert rows_of(batches).tolist() == [[0, 5, 1.5, 0, 2000], [6, 0, 0, 0, 0]]
    batch = next(CSVIter(write(CSV), (2, 2), batch_size=3, label_csv=write("y\n7\n8\n9\n", "labels")))
    assert batch.data[0].shape == (3, 2, 2) and batch.label[0].asnumpy().tolist() == [7, 8, 9]
    with pytest.raises(FormatError, match=r"labels ends after 2 rows, but .*données has more"):
        csv(data, label_csv=write("7\n8\n", "labels"))


def test_an_error_never_passes_for_the_end(write, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 16)
    batches = LibSVMIter(write(LIBSVM * 3 + "x\n"), 3, batch_size=1)
    with pytest.raises(FormatError):
        list(batches)
    with pytest.raises(mx.MXNetError, match="call reset"):
        next(batches)
    write(LIBSVM)
    batches.reset()
    assert rows_of(batches).tolist() == TABLE


def test_memory_does_not_grow_with_the_file(write, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 2**15)
    path = write(LIBSVM * 200_000)
    LibSVMIter(path, 3, batch_size=1)
    tracemalloc.start()
    try:
        rows = sum(batch.data[0].shape[0] for batch in LibSVMIter(path, 3, batch_size=1000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == 600_000 and peak < path.stat().st_size / 4


@pytest.mark.parametrize("end", ["", "\n"])
@pytest.mark.parametrize("read", [libsvm, csv])
def test_the_limit_on_a_line_is_exact(write, monkeypatch, read, end):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 100)
    monkeypatch.setattr(text, "CHUNK_BYTES", 64)
    assert len(read(write("1\n" + "1".rjust(100) + end), 1)) == 2
    with pytest.raises(FormatError, match=r"line 2: .* longer than the limit of 100 bytes"):
        read(write("1\n" + "1".rjust(101) + end), 1)


def test_a_long_line_that_is_wrong_is_refused_without_reading_each_number(write, monkeypatch):
    numbers_read = []
    for module in (mx.io.libsvm, mx.io.csv_parser, mx.io.dialects):
        monkeypatch.setattr(
            module, "as_number", lambda word, read=module.as_number: numbers_read.append(0) or read(word)
        )
    with pytest.raises(FormatError, match="line 1: the value in '2:l'"):
        libsvm(write("1 qid:a" + " 1:1" * 100_000 + " 2:l\n"))
    with pytest.raises(FormatError, match=r"line 1: .* this has 100001"):
        csv(write("1, " * 100_000 + "1\n"))
    assert len(numbers_read) < 10_000


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[LIBSVM], daemon=True).start()
    batches = LibSVMIter(tmp_path / "pipe", 3, batch_size=2)
    batches.reset()
    assert rows_of(batches).tolist() == TABLE
    with pytest.raises(mx.MXNetError, match="only once"):
        batches.reset()


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"part_index": 1}, {"label_shape": 2}, {"dtype": "int32"}, {"data_shape": (2, 2)}, {"ctx": 1}],
)
def test_bad_arguments_are_named(write, options):
    with pytest.raises(mx.MXNetError, match=next(iter(options))):
        LibSVMIter(write(LIBSVM), **{"data_shape": 3, "batch_size": 1, **options})
