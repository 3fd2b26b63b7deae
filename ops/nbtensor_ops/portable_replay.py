"""Replaying recorded launches without C. `native/replay.h` reads the same tables, which are rows of int64.

- Seven counts: of inputs, temporaries, outputs, launches, words, patches, and the patches that size the temporaries.
- For each input: its argument, its dtype's kind and item size, whether it is written, and its size or -1 for any.
- For each launch: the kernel's address, its first word, where its patches end, and whether it may fail.
- For each patch: a word, a register and a factor. Their product is added to the word just before the launch. With the
  register -1, the word is an address instead, and is replaced by what that holds.
- The words: the bytes of each temporary, and then for each launch its range, its grain and its arguments.

The registers hold the address and the size of each input, then the address of each temporary and of each output.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from nbtensor_ops.portable_launcher import ENTRY, describe_buffer, run_range


def _apply_patches(patches: Sequence[Sequence[int]], registers: list[int], words: list[int]) -> None:
    for word, source, factor in patches:
        if source < 0:
            words[word] = ctypes.c_int64.from_address(words[word]).value
        else:
            words[word] += factor * registers[source]


def replayer(
    tables: bytes,
    attributes: tuple[str | None, ...],
    outputs: tuple[Any, ...],
    on_failure: Callable[..., Any],
    kept: object,
) -> Callable[..., Any]:
    """A function that runs the launches on its arguments, and returns a tuple of new buffers.

    Each input is an argument, or its attribute if that is named. `outputs` has shapes and dtypes in turn. If a launch
    that may fail returns a status, the function returns `on_failure(*arguments)`. `kept` stays alive with it.
    """
    numbers = iter(array("q", tables))
    input_count, temporary_count, _, launch_count, _, patch_count, sizing = islice(numbers, 7)
    inputs, launches, patches = (
        [tuple(islice(numbers, width)) for _ in range(count)]
        for count, width in ((input_count, 5), (launch_count, 4), (patch_count, 3))
    )
    template, entries = list(numbers), [ENTRY(launch[0]) for launch in launches]
    ends = [*[launch[1] for launch in launches], len(template)][1:]

    def replay(*arguments: Any) -> Any:
        held: list[Any] = [kept]
        registers: list[int] = []
        for (at, kind, itemsize, writes, size), name in zip(inputs, attributes, strict=True):
            held.append(arguments[at] if name is None else getattr(arguments[at], name))
            found = describe_buffer(held[-1], (chr(kind), itemsize, 1, bool(writes)))
            if found is None or size not in (-1, found[1]):
                raise TypeError(f"replay argument {at} has the wrong dtype, layout or size")
            registers += found
        words, done = template.copy(), sizing
        _apply_patches(patches[:sizing], registers, words)
        results = tuple(map(np.empty, outputs[::2], outputs[1::2]))
        made = [*[np.empty(size // 8 + 1, np.int64) for size in words[:temporary_count]], *results]
        registers += [buffer.ctypes.data for buffer in made]
        for entry, (_, first, last_patch, may_fail), end in zip(entries, launches, ends, strict=True):
            _apply_patches(patches[done:last_patch], registers, words)
            slots, done = array("q", words[first + 2 : end]).tobytes(), last_patch
            if run_range(entry, slots, words[first], words[first + 1], (held, made)) and may_fail:
                return on_failure(*arguments)
        return results

    return replay
