"""Writing CSV in UTF-8, in which users' text stays text."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import atomic_write
from nbtensor.core.launch import launched_ranks
from nbtensor.io.lines import as_number
from nbtensor.models.folder import ARRAYS, DESCRIPTION
from nbtensor.models.trained import TrainedModel

_DIGITS = 8  # what a float32 score holds


def cell(text: str) -> str:
    """A cell that reads back as `text`, except for an apostrophe before what a spreadsheet would run."""
    if text.startswith(("=", "+", "-", "@")) and ((number := as_number(text)) is None or not math.isfinite(number)):
        text = "'" + text
    # A spreadsheet may split at these too, and would then run what follows them.
    return '"' + text.replace('"', '""') + '"' if any(sign in text for sign in ',"\n\r;\t') else text


def cells(texts: Sequence[str]) -> Any:
    """An array of the `cell` of each text."""
    return np.array([*map(cell, texts)], object)


def number_format(model: TrainedModel) -> str:
    """A `%` format that keeps the digits of a model's numbers, however far from zero they lie."""
    return f"%.{min(17, _DIGITS + int(math.log10(1 + min(abs(model.centre) / model.scale, 1e17))))}g"


def write_rows(file: IO[bytes], form: str, *columns: Any) -> None:
    """Write a line in the `%` format `form` for each row of some arrays."""
    values: list[Any] = [None] * (len(columns[0]) * len(columns))
    for position, column in enumerate(columns):
        values[position :: len(columns)] = column.tolist()
    file.write((f"{form}\n" * len(columns[0]) % tuple(values)).encode(errors="replace"))


def check_not_input(path: str, *inputs: str | None) -> None:
    """Refuse to write over a file that the command reads."""
    if any(name and os.path.isfile(path) and os.path.exists(name) and os.path.samefile(path, name) for name in inputs):
        raise InvalidArgument(f"{path} is an input, so it cannot be the output too")


def check_can_write(path: str | None, folder: str, other_input: str | None) -> None:
    """Refuse an output that would replace a model's files or another input, or that several ranks would all write."""
    if launched_ranks() > 1:
        raise InvalidArgument("only train runs under mpiexec; run this command as one process")
    if path is not None:
        check_not_input(path, other_input, os.path.join(folder, DESCRIPTION), os.path.join(folder, ARRAYS))


@contextlib.contextmanager
def opened(path: str | None) -> Iterator[IO[bytes]]:
    """Standard output, or a file that takes the place of `path` only once it is complete."""
    if path is None or path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with atomic_write(path) as file:
            yield file
