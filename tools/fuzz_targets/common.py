"""What the targets share: numbers to write, ways to save and to damage a file, and comparisons."""

import bz2
import gzip
import lzma
import math
import struct
from collections.abc import Sequence
from decimal import Decimal, localcontext
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from nbtensor.io import text
from nbtensor.io.charsets import SAMPLE_BYTES

TEXT_SCRAPS = [
    *(bytes([byte]) for byte in b' \t\n\r:,;|."#+-eE09_x\0\xff'),
    *(b"qid:", b"nan", b"NA", b"?", b"null", b"inf", b"1e999", b"1e-999", b"9" * 19, b"0" * 30, b"\r\n", b"\xc2\xa0"),
]


def number(random: Random) -> str:
    """A number as some program might print it. Many lie at or next to the midpoint of two floats."""
    kind = random.randrange(8)
    if kind < 2:
        return str(random.randint(-300, 300))
    if kind < 5:
        value = random.gauss(0, 1) * 10 ** random.randint(-8, 8)
        return random.choice(["%r", "%.3f", "%+g", "%.16g", "%.18e", "%.30f", "%E"]) % value
    value = struct.unpack("d", random.randbytes(8))[0] if kind == 5 else random.random() * 2 ** random.randint(-70, 70)
    if kind == 5 and (random.random() < 0.5 or not abs(value) < 1e308):
        return repr(value)
    with localcontext(prec=random.choice([17, 18, 19, 20, 25, 28, 34, 80])):
        midpoint = (Decimal(value) + Decimal(math.nextafter(value, math.inf))) * Decimal("0.5")
    if kind == 7:
        return f"{midpoint:.80f}".rstrip("0") + "0" * random.choice([0, 1, 5, 20, 400]) + "1"
    return str(midpoint)


def mutated(random: Random, content: bytes, scraps: Sequence[bytes]) -> bytes:
    """`content` after a few insertions, deletions, overwrites, repeats or a cut."""
    data = bytearray(content)
    for _ in range(random.choice([1, 1, 1, 2, 3, 8])):
        at, scrap, kind = random.randint(0, len(data)), random.choice(scraps), random.randrange(10)
        if kind < 3:
            data[at:at] = scrap
        elif kind < 6:
            data[at : at + len(scrap)] = scrap
        elif kind == 6:
            data[at : at + 1] = random.randbytes(1)
        elif kind == 7:
            del data[at : at + random.choice([1, 1, 4, 8])]
        elif kind == 8:
            data[at:at] = data[random.randint(0, at) :][: random.randint(1, 30)]
        else:
            del data[at:]
    return bytes(data)


def save_somehow(random: Random, content: str, path: Path) -> bool:
    """Save text with some line ends, encoding and compression. Returns False if the file may be refused as a whole."""
    content = content.replace("\n", random.choice(["\n", "\n", "\r\n", "\r"]))
    data = content.encode(random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    compress = random.choice(
        [None] * 12 + [gzip.compress, gzip.compress, bz2.compress, lambda x: lzma.compress(x, preset=0)]
    )
    seems_wide = "\0" in content[:SAMPLE_BYTES]
    is_intact = compress is None or random.random() < 0.6
    data = data if compress is None else compress(data)
    path.write_bytes(data if is_intact else data[:12] + mutated(random, data[12:], TEXT_SCRAPS))
    text.CHUNK_BYTES = random.choice([16, 61, 512, 2**20])  # so that small files cross chunks too
    return is_intact and not seems_wide


def all_rows(batches: Any) -> tuple[Any, Any]:
    """The data and labels of one epoch, without padding."""
    data, labels = [], []
    for batch in batches:
        array, count = batch.data[0], batches.batch_size - batch.pad
        if array.stype == "csr":
            array.check_format()
        data.append(array.asnumpy()[:count])
        labels.append(batch.label[0].asnumpy()[:count])
    return np.concatenate(data), np.concatenate(labels)


def expect(condition: bool, finding: str) -> None:
    """Raise a finding unless `condition` holds."""
    if not condition:
        raise AssertionError(finding)


def expect_numbers(found: Any, wanted: Any, dtype: str) -> None:
    """Check that `found` is exactly `wanted` rounded to `dtype`."""
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found, np.array(wanted).astype(dtype), strict=True)


def strict_float(word: str) -> float:
    """Python's `float`, less the spellings that no data file means as numbers."""
    if "_" in word or not word.isascii():
        raise ValueError(word)
    return float(word)


def holding(table: Any, dtype: str) -> str:
    """`dtype`, or float64 if it would make a number of the table infinite, which the readers refuse."""
    if np.dtype(dtype).kind != "f" or table is None:
        return dtype
    if isinstance(table, int):  # a bad line, which must be the file's first fault
        return "float64"
    with np.errstate(over="ignore"):
        return dtype if np.array_equal(np.isinf(np.array(table, dtype)), np.isinf(table)) else "float64"
