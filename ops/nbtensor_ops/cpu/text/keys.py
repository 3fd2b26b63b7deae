"""The 64-bit key of a text. Saved models hold such keys, so the function must never change."""

import numpy as np

from nbtensor_ops.cpu.text.decimals import Text
from nbtensor_ops.language import inline
from nbtensor_ops.random_bits import bits

_FULL_WORD = 1 << 56


@inline
def key_of(text: Text, start: int, stop: int, key: int) -> int:
    """Mixes into `key` each run of 7 bytes, and then the rest, as a big-endian number after a leading 1."""
    word = 1
    for at in range(start, stop):
        word = word * 256 + text[at]
        if word >= _FULL_WORD:
            key, word = int(np.int64(bits(key, np.uint64(word)))), 1
    return int(np.int64(bits(key, np.uint64(word))))
