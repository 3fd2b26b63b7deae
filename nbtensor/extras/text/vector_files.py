"""Reading text files that have a token and its vector on each line."""

import codecs
import os
import warnings
from collections.abc import Iterator

import numpy as np

from nbtensor.core.errors import FormatError, InvalidArgument, WrongType, user_frame
from nbtensor.core.files import FilePath
from nbtensor.io.charsets import WIDE
from nbtensor.io.lines import as_number, quoted
from nbtensor.io.text import BadLine, TextFile
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.parsing import parse_csv

_LARGEST = float(np.finfo(np.float32).max)
# All that the kernel may be given. It would also take the comments, quotes and missing values of CSV files.
_NUMERALS = b"0123456789+-.eE"

# Tokens, and a float32 row for each.
Vectors = tuple[list[str], HostArray]


class _Parser:
    """Reads the chunks of one file. Its first line gives the width: by its numbers, or as a header `COUNT WIDTH`."""

    def __init__(self, delimiter: str, encoding: str) -> None:
        if not isinstance(delimiter, str) or not delimiter.isascii() or not delimiter.strip("\r\n"):
            raise InvalidArgument(f"elem_delim must be ASCII text within a line, not {delimiter!r}")
        is_wide = codecs.lookup(encoding).name.replace("-", "_") in WIDE
        self.delimiter, self.encoding = delimiter.encode(), "utf-8" if is_wide else encoding  # as the chunks are
        self.width = 0
        self.declared_count: int | None = None

    def __call__(self, text: bytes) -> tuple[Vectors, int]:
        lines = text.split(b"\n")[:-1]
        places, tokens, rests = [], [], []
        for place, line in enumerate(lines):
            token, _, rest = line.strip(b" \x1a").rstrip(b"\t " + self.delimiter[:1]).partition(self.delimiter)
            if (token or rest) and (self.width or self.is_first_row(token, rest, place)):
                places.append(place)
                tokens.append(self.token(token.rstrip(b" "), place))
                rests.append(rest)
        rows = self.plain_rows(rests) if rests else np.empty((0, self.width))
        if rows is None:
            rows = np.array([*map(self.row, rests, places)])
        return (tokens, rows.astype(np.float32)), len(lines)

    def fields(self, rest: bytes) -> list[bytes]:
        return rest.split() if self.delimiter == b" " or not rest else rest.split(self.delimiter)

    def is_first_row(self, token: bytes, rest: bytes, place: int) -> bool:
        """Learn the width from the first line, and say whether that is more than a header."""
        is_header = token.isdigit() and rest.isdigit() and len(token + rest) < 30
        self.width = int(rest) if is_header else len(self.fields(rest))
        if not self.width:
            raise BadLine(f"found no numbers after a token; is elem_delim={self.delimiter.decode()!r} right?", place)
        self.declared_count = int(token) if is_header else None
        return not is_header

    def token(self, written: bytes, place: int) -> str:
        if not written or b"\t" in written:
            raise BadLine(f"the token is empty or holds a tab; is elem_delim={self.delimiter.decode()!r} right?", place)
        try:
            return written.decode(self.encoding)
        except UnicodeDecodeError:
            raise BadLine(f"the token is not in {self.encoding}; pass the file's encoding", place) from None

    def plain_rows(self, rests: list[bytes]) -> HostArray | None:
        """The rows, if all are as programs write them."""
        text = b"\n".join([*rests, b""])
        if len(self.delimiter) > 1 or text.translate(None, _NUMERALS + self.delimiter + b"\n"):
            return None
        lengths, values = parse_csv(text, self.width, self.delimiter.decode(), ".", None)
        is_plain = (lengths == self.width).all() and (np.abs(values) <= _LARGEST).all()
        return values.reshape(len(rests), self.width) if is_plain else None

    def row(self, rest: bytes, place: int) -> list[float]:
        numbers = []
        for field in self.fields(rest):
            word = field.decode(self.encoding, "replace").strip()
            if (number := as_number(word)) is None or not abs(number) <= _LARGEST:
                raise BadLine(f"{quoted(word)} is not a finite float32 number", place)
            numbers.append(number)
        if len(numbers) != self.width:
            raise BadLine(f"the vector has {len(numbers)} numbers, but the first line says {self.width}", place)
        return numbers


def read_vectors(path: FilePath, delimiter: str, encoding: str) -> Iterator[Vectors]:
    """The tokens and vectors of a file, some at a time. A line that cannot be read is a FormatError."""
    if not isinstance(path, str | os.PathLike):
        raise WrongType(f"expected the path of a file of vectors, not a {type(path).__name__}")
    name, parser, count = os.path.expanduser(path), _Parser(delimiter, encoding), 0
    for tokens, rows in TextFile(name).parsed(parser):
        if tokens:
            count += len(tokens)
            yield tokens, rows
    if not count:
        raise FormatError(f"{name} holds no vectors")
    if parser.declared_count not in (None, count):  # people cut such files short on purpose
        problem = f"{name} has {count:,} vectors, but its first line says {parser.declared_count:,}"
        warnings.warn(problem, stacklevel=user_frame()[2])
