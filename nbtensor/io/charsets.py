"""Which encoding bytes are in, as charset-normalizer finds it."""

import functools
import math
import re

# These agree on ASCII, so the kernels read them all as they are. Latin-1 has the five bytes that Windows-1252 lacks.
NARROW = ("ascii", "utf_8", "cp1252", "latin_1")
WIDE = ("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
SAMPLE_BYTES = 1024

# Two low bytes that end at a multiple of four end a character, in each of the encodings.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:....)*..[\0-\x7f]{2}|.{,3}\Z|")
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]+")
_FIELD_END = re.compile(r"[\t\n\r ,;|#]|[!-~]\Z")


def _likeness_to_rows(text: str) -> float:
    return len(_FIELD_END.findall(text)) / (1 + text.count("\0"))


@functools.lru_cache(maxsize=32)
def _encoding_of(sample: bytes, encodings: tuple[str, ...]) -> str:
    """Of the `encodings` that fit `sample`, the first in which it is most like rows of fields."""
    from charset_normalizer import from_bytes

    # The library's measure of mess is made for prose, and its `best` takes "+1|+1|+1" for UTF-16. So it has no limit
    # here and is kept short: 64 bytes are few enough that one zero among them makes the library look past ASCII.
    matches = from_bytes(
        sample, steps=1, chunk_size=64, threshold=math.inf, cp_isolation=list(encodings), preemptive_behaviour=False
    )
    fitting = [encoding for match in matches for encoding in match.could_be_from_charset]
    return max(sorted(fitting, key=encodings.index), key=lambda name: _likeness_to_rows(sample.decode(name)))


def file_encoding(start: bytes) -> str:
    """The encoding of the `start` of a file. If that is narrow, later lines may be in another narrow one."""
    return _encoding_of(_WHOLE_CHARACTERS.findall(start[:SAMPLE_BYTES])[0], NARROW + WIDE)


def decoded(line: bytes) -> str:
    """One line in a narrow encoding as a string, without the marks that editors leave at the ends of a file."""
    sample = b" ".join(sorted({*_BEYOND_ASCII.findall(line)}))  # the same for most lines, so the answer is cached
    return line.decode(_encoding_of(sample, NARROW)).lstrip("\ufeff").rstrip("\x1a")
