"""CSV: a file in any dialect must give the numbers that were written.

Damage can turn one dialect into another, so only damage below the first row of a comma-separated
file has a reference: what Python's `csv` and `float` make of it.
"""

import csv
import math
import re
from pathlib import Path
from random import Random

import nbtensor as mx
from fuzz_targets.common import (
    TEXT_SCRAPS,
    all_rows,
    expect,
    expect_numbers,
    holding,
    mutated,
    number,
    save_somehow,
    strict_float,
)
from nbtensor.core.errors import FormatError

# Comments, quotes, thousands in groups and accountants' minus signs, which the reference does not know.
_BEYOND_REFERENCE = re.compile(r"""[#"(\x1a]|\d[\s'\u2019]\d{3}|-\s*(,|$)""")
_MISSING = ["", "NA", "?", "N/A", "null", "None", "<NA>", "\\N"]
_ANY_CASE = {word.lower() for word in _MISSING}


def _value(word: str) -> float:
    return math.nan if word.lower() in _ANY_CASE else strict_float(word)


def _in_some_dialect(random: Random, table: list[list[str]]) -> str:
    delimiter, mark = random.choice([",.", ",.", ";,", ";.", "\t.", "\t,", "|.", " ."]) if len(table[0]) > 1 else ",."
    form = random.choice(["{}", "{}", '"{}"', " {} "])
    end = random.choice(["", "", delimiter]) + random.choice(["\n", "\n", "\n\n", "\n# note\n"])
    empty = "NA" if delimiter == " " else ""
    rows = [[word.replace(".", mark) or empty for word in row] for row in table]
    rows = [[f"column_{i}" for i in range(len(table[0]))]] * random.randrange(2) + rows
    title = random.choice(["", "", "Sales report 2024\n\n", f"sep={delimiter}\n"])
    return title + "".join(delimiter.join(map(form.format, row)) + end for row in rows)


def _reference(content: str, width: int) -> list[list[float]] | int | None:
    """The rows, or the number of the first bad line, or None if the file is beyond this reader."""
    table = []
    for position, line in enumerate(content.split("\n"), 1):
        if _BEYOND_REFERENCE.search(line):
            return None
        fields = [field.strip() for field in next(csv.reader([line]))]
        if not line.strip():
            continue
        if not re.search(r"[^\s,;|]", line):  # an empty row, which is refused only if others follow
            return None
        while len(fields) > width and not fields[-1]:
            fields.pop()
        try:
            table.append(list(map(_value, fields)))
        except ValueError:
            return position
        if len(fields) != width:
            return position
    return table


def run_case(random: Random, path: Path) -> str:
    """Write, read and compare one file."""
    width, dtype = random.randint(1, 6), random.choice(["float64", "float64", "float32", "float16", "int64"])
    word = (
        (lambda: str(random.randrange(-(2**63), 2**63) >> random.randrange(64)))
        if dtype == "int64"
        else lambda: number(random)
    )
    first = ["5" if dtype == "int64" else "0.5"] * width  # leaves no doubt about the decimal mark
    table = [first] + [[word() for _ in range(width)] for _ in range(random.randrange(12))]
    if dtype != "int64" and random.random() < 0.4:
        for row in table[1:]:
            for column in random.sample(range(width), random.randrange(width)):
                row[column] = random.choice(_MISSING)
    table *= 300 if random.random() < 0.002 else 1
    wanted: list[list[float]] | int | None = [list(map(int if dtype == "int64" else _value, row)) for row in table]
    content, kind = _in_some_dialect(random, table), random.randrange(3)
    if kind == 1 and dtype != "int64":
        rest = mutated(random, "\n".join(map(",".join, table[1:])).encode(), TEXT_SCRAPS).decode(errors="replace")
        content = ",".join(first) + "\n" + rest.replace("\r\n", "\n").replace("\r", "\n")
        wanted = _reference(content, width)
    is_intact = save_somehow(random, content, path)
    if kind == 2:
        path.write_bytes(mutated(random, path.read_bytes(), TEXT_SCRAPS))
        wanted = None
    dtype = holding(wanted, dtype)
    try:
        size = random.randint(1, 16) * (1 + len(table) // 20)
        options = {"dtype": dtype, "round_batch": size % 2, "empty_rows": "skip" if width == 1 else None}
        data, _ = all_rows(mx.io.CSVIter(path, width, batch_size=size, **options))
    except FormatError as error:
        expect(str(path) in str(error), "the message does not name the file")
        if is_intact and wanted is not None:
            expect(isinstance(wanted, int) and f", line {wanted}:" in str(error), f"expected {wanted}")
        return "refused"
    expect(not isinstance(wanted, int), f"line {wanted} should have been refused")
    if wanted is not None:
        expect_numbers(data, wanted, dtype)
    return "loaded"
