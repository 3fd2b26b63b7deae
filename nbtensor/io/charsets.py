"""Which encoding bytes are in, as charset-normalizer finds it.

It judges a sample by how much it looks like prose, and takes a row such as "+.5|+.5" for UTF-16. So the samples here
keep only the bytes that bear on the question.
"""

import functools
import itertools
import math
import re

# These agree on ASCII, so the kernels read them all as they are. Latin-1 has the five bytes that Windows-1252 lacks.
_NARROW = ("ascii", "utf_8", "cp1252", "latin_1")
WIDE = ("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
SAMPLE_BYTES = 16  # in a longer sample, a few zeros weigh too little to tell the byte order
SEARCHED_BYTES = 2**16
_MAX_CACHED_BYTES = 2**10
_SAMPLED_RUNS = 16

# All but zeros and a leading mark is blanked. That leaves no longer character for the end of the sample to cut.
_BLANKED = re.compile(rb"(\A\xff\xfe|\A(?:\0\0)?\xfe\xff)|[^\0]")
_PLAIN_OR_MARKED = re.compile(rb"[\t\n\r -~]{%d}|\xff\xfe|(\0\0)?\xfe\xff" % SAMPLE_BYTES)
_WIDE_ROW = re.compile(rb'[\r\n](\0|\0\0\0)[-+."0-9](\1|\Z)')
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]+")


@functools.lru_cache(maxsize=32)
def _encoding_of(sample: bytes, encodings: tuple[str, ...], judged_bytes: int) -> str:
    from charset_normalizer import from_bytes  # slow to import

    matches = from_bytes(
        sample,
        steps=1,
        chunk_size=judged_bytes,
        threshold=math.inf,
        cp_isolation=list(encodings),
        preemptive_behaviour=False,
    )
    return matches[0].encoding


def file_encoding(start: bytes) -> str:
    """The encoding of a file with this `start`, if that is one of the `WIDE` ones. Other files go line by line."""
    # A heading in another script has no zeros, or misleading ones, so the first row of numbers is the better sample.
    row = None if _PLAIN_OR_MARKED.match(start) else _WIDE_ROW.search(start, 0, SEARCHED_BYTES)
    at = row.start() // 4 * 4 if row else 0
    sample = _BLANKED.sub(lambda match: match[1] or b"\n", start[at : at + SAMPLE_BYTES])
    return _encoding_of(sample, ("ascii", "latin_1", *WIDE), SAMPLE_BYTES)


def decoded(line: bytes) -> str:
    """One line in a narrow encoding as a string, without the marks that editors leave at the ends of a file."""
    sample = b" ".join([b"", *sorted({*_BEYOND_ASCII.findall(line)})])  # the same for most lines, so it is cached
    encoding_of = _encoding_of if len(sample) <= _MAX_CACHED_BYTES else _encoding_of.__wrapped__
    return line.decode(encoding_of(sample, _NARROW, 1)).lstrip("\ufeff").rstrip("\x1a")


def narrow_encoding(text: bytes) -> str:
    """The encoding of a file, from the first of its `text` that goes beyond ASCII."""
    runs = (found[0] for found in itertools.islice(_BEYOND_ASCII.finditer(text), _SAMPLED_RUNS))
    return _encoding_of.__wrapped__(b" ".join([b"", *runs]), _NARROW, 1)
