"""LibSVM: the reader must agree with the plain one here on the numbers, or on the first bad line."""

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


def _line(random: Random, width: int) -> str:
    indices = [random.randrange(width) for _ in range(random.randrange(8))]
    words = [f"{index}:{number(random)}" for index in (sorted(set(indices)) if random.random() < 0.7 else indices)]
    words = [number(random), *["qid:3"] * (random.random() < 0.1), *words]
    return random.choice([" ", " ", " ", "\t", "  "]).join(words) + random.choice(
        ["", "", " ", " # 1:2 é", "\n", "\n#"]
    )


def _reference(content: str, width: int) -> list[list[float]] | int:
    """Each label followed by its dense row, or the number of the first bad line."""
    table = []
    for position, line in enumerate(content.split("\n"), 1):
        words = line.rstrip("\x1a").split("#")[0].split()
        if len(words) > 1 and words[1].startswith("qid:") and words[1].count(":") == 1 and words[1] != "qid:":
            del words[1]
        row = [0.0] * (width + 1)
        try:
            row[0] = strict_float(words[0]) if words else 0
            for index, value in (word.split(":") for word in words[1:]):
                if not (index.isascii() and index.isdigit()):
                    return position
                row[1 + int(index)] += strict_float(value)
        except (ValueError, IndexError):
            return position
        table += [row] * bool(words)
    return table


def run_case(random: Random, path: Path) -> str:
    """Write, read and compare one file."""
    width, dtype = random.randint(1, 40), random.choice(["float64", "float64", "float32", "float16"])
    lines = [_line(random, width) for _ in range(random.randint(1, 12))] * (300 if random.random() < 0.002 else 1)
    content = "\n".join(lines) + random.choice(["", "\n"])
    if random.random() < 0.7:  # the first line stays whole: zero bytes there would mean UTF-16
        content = "##\n" + mutated(random, content.encode(), TEXT_SCRAPS).decode(errors="replace")
        content = content.replace("\r\n", "\n").replace("\r", "\n")
    is_intact, wanted = save_somehow(random, content, path), _reference(content, width)
    dtype = holding(wanted, dtype)
    try:
        size = random.randint(1, 16) * (1 + len(lines) // 20)
        data, labels = all_rows(mx.io.LibSVMIter(path, width, batch_size=size, dtype=dtype, round_batch=size % 2))
    except FormatError as error:
        cause = f"{path}, line {wanted}:" if isinstance(wanted, int) else "holds no rows" if not wanted else None
        expect(not is_intact or (cause is not None and cause in str(error)), f"expected {cause or 'a load'}")
        return "refused"
    expect(isinstance(wanted, list), f"line {wanted} should have been refused")
    expect_numbers(labels, [row[0] for row in wanted], dtype)
    expect_numbers(data, [row[1:] for row in wanted], dtype)
    return "loaded"
