"""Telling what kind of file a path names, and opening it."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from nbtensor.core.errors import FormatError
from nbtensor.core.files import FilePath
from nbtensor.io.table.chunks import TextInput
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.table.sparse_rows import LIBFFM, LIBSVM, WABBIT, SparseFile, SparsePiece
from nbtensor.io.text import TextFile, files_at

if TYPE_CHECKING:
    from nbtensor.io.table.cells import Cells

TABLE = "table"
KIND_NAMES = {TABLE: "a table", LIBSVM: "LibSVM text", LIBFFM: "libffm text", WABBIT: "Vowpal Wabbit text"}

_SUFFIX = re.compile(r"\.(csv|tsv|parquet|ffm|vw)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_KIND_BY_SUFFIX = {"ffm": LIBFFM, "vw": WABBIT}
_LABEL = rb"(?m)^[ \t]*(?:[-+.\d][^\s:;|]*[ \t]+)?"
_KIND_BY_LINE = {
    LIBSVM: re.compile(_LABEL + rb"(?:qid:\S+[ \t]+)?\d+:[^\s:,;|]+(?:[ \t]+\d+:[^\s,;|]*)*[ \t]*(?:#.*)?$"),
    LIBFFM: re.compile(_LABEL + rb"\d+:\d+:[^\s:,;|]+(?:[ \t]+\d+:\d+:[^\s,;|]*)*[ \t]*$"),
    WABBIT: re.compile(rb"(?m)^[ \t]*[-+.\d]+ (?:[.\d]+ )?'?[^\s,;|]*\|[^\s,;|]* +[^\s|]"),
}
_SAMPLED_LINES = 20


class TableFile(Protocol):
    """A table with named columns, in a file or in memory."""

    name: str
    names: list[str]
    has_header: bool

    def first_cells(self, positions: Mapping[str, int]) -> "Cells | None": ...

    def cells(self, positions: Mapping[str, int], ranks: Ranks) -> Iterator["Cells"]: ...


def _suffix(name: str) -> str:
    return found[1].lower() if (found := _SUFFIX.search(name)) else ""


def _parquet_start(name: str) -> bytes | None:
    """The first bytes of a file that is Parquet by those or by its name."""
    if not os.path.isfile(name):
        return None
    with open(name, "rb") as file:
        start = file.read(5)
    return start if start == b"PAR1\x15" or _suffix(name) == "parquet" else None


def _kind_of(text: TextInput, likely: str | None) -> str:
    suffix = _suffix(text.name)
    if suffix in _KIND_BY_SUFFIX:
        return _KIND_BY_SUFFIX[suffix]
    lines = [line for line in text.start.split(b"\n", 5 * _SAMPLED_LINES)[:-1] if line.strip()[:1] not in b"#"]
    lines = lines[:_SAMPLED_LINES]
    is_delimited = any(re.search(rb"[,;\t|]", line.partition(b"#")[0]) for line in lines)
    if suffix and is_delimited:
        return TABLE
    for kind, pattern in _KIND_BY_LINE.items():
        if 2 * sum(bool(pattern.match(line)) for line in lines) > len(lines):
            return kind
    has_pairs = any(_KIND_BY_LINE[LIBSVM].match(line) for line in lines)
    if likely is not None and not has_pairs and not (is_delimited and likely == LIBSVM):
        return likely
    is_one_column = bool(lines) and not any(b":" in line for line in lines) and re.match(rb"\s*[^-+.\d\s]", lines[0])
    return TABLE if suffix or (is_delimited and not has_pairs) or is_one_column else LIBSVM


class Source:
    """The rows of a file, a folder of files, or something in memory. All are of one `kind`."""

    def __init__(self, name: str, kind: str, parts: list[Any]) -> None:
        self.name, self.kind, self._parts = name, kind, parts

    @staticmethod
    def at(path: FilePath, what: str, kind: str | None = None, likely: str | None = None) -> "Source":
        """The files at `path`, which messages call `what`. Unless the `kind` is given, the first file tells it.

        A file that has no clear signs of any is of the `likely` kind.
        """
        files: list[Any] = files_at(path, what)
        if os.path.isdir(path) and kind is None:  # Spark and Hadoop leave such notes beside their data
            files = [file for file in files if not os.path.basename(file.name).startswith("_")]
        if not files:
            raise FormatError(f"{os.fsdecode(path)} holds no rows")
        if kind is None and _parquet_start(files[0].name) is not None:
            return Source(os.fsdecode(path), TABLE, files)
        first = TextInput(files[0])
        return Source(os.fsdecode(path), kind or _kind_of(first, likely), [first, *files[1:]])

    def expect(self, kind: str, other: str) -> None:
        """Raise unless the rows are of the kind that `other` had."""
        if self.kind != kind:
            raise FormatError(f"{self.name} looks like {KIND_NAMES[self.kind]}, but {other} {KIND_NAMES[kind]}")

    def tables(self, known: Collection[str], unnamed_width: int = 0) -> Iterator[TableFile]:
        """Each file of a table. The arguments help to find the header of a text, as `heading_of` says."""
        from nbtensor.io.table.delimited import DelimitedFile  # these bring in pyarrow
        from nbtensor.io.table.typed import ParquetFile

        for part in self._parts:
            if isinstance(part, TextFile) and (start := _parquet_start(part.name)) is not None:
                yield ParquetFile(part.name, start.startswith(b"\x1f\x8b"))
            elif isinstance(part, TextFile | TextInput):
                yield DelimitedFile(TextInput(part) if isinstance(part, TextFile) else part, known, unnamed_width)
            else:
                yield part

    def sparse_pieces(self, ranks: Ranks, needs_labels: bool) -> Iterator[SparsePiece]:
        """This rank's rows of a sparse kind."""
        for part in self._parts:
            opened = TextInput(part) if isinstance(part, TextFile) else part
            file = SparseFile(opened, self.kind) if isinstance(opened, TextInput) else opened
            yield from (piece for piece in file.pieces(ranks, needs_labels) if len(piece.examples))
