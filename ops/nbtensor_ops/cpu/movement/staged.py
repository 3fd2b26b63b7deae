"""The kernels that move data, launched on a stage whatever the size. No buffer may overlap another."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.movement import conversion, parts, runs, strided
from nbtensor_ops.cpu.movement.runs import GRAIN, WORD_OF_SIZE, as_word
from nbtensor_ops.layout import Shape
from nbtensor_ops.routines import Stage
from nbtensor_ops.walks import Walk


def _words(buffer: Any) -> Any:
    word = WORD_OF_SIZE[buffer.dtype.itemsize]
    return buffer.view(word) if isinstance(buffer, np.ndarray) else buffer._replace(dtype=word)


def fill_into(on: Stage, out: Any, value: Any) -> None:
    """Set every element of `out`."""
    number = as_word(value, out.dtype)
    on.launch(runs._fill[number.dtype], out.size, GRAIN, number, _words(out))


def can_convert(source: DType, target: DType) -> bool:
    """Whether `convert_into` takes these dtypes."""
    return source == target or (source, target) in conversion._PREBUILT


def convert_into(on: Stage, out: Any, x: Any) -> None:
    """Record a copy in the dtype of `out`, which fails if a number does not fit an integer dtype."""
    if x.dtype == out.dtype:
        on.launch(runs._copy[_words(x).dtype], x.size, GRAIN, _words(x), _words(out))
    else:
        converter, key = conversion._PREBUILT[x.dtype, out.dtype]
        on.launch(converter[key], x.size, GRAIN, x, out, may_fail=out.dtype.kind != "f")


def walk_into(on: Stage, out: Any, x: Any, shape: Shape, reading: Walk, writing: Walk, adds: bool = False) -> None:
    """Copy or add a strided array within `x`, which is not empty, to one within `out`."""
    count, grain, tables = strided._tiling(shape, reading, writing)
    x, out = (x, out) if adds else (_words(x), _words(out))
    on.launch((strided._add_tiles if adds else strided._copy_tiles)[x.dtype], count, grain, x, *tables, out)


def move_parts(on: Stage, whole: Any, pieces: Sequence[Any], axis: int, joins: bool) -> None:
    """Join `pieces` along `axis` of `whole`, or else split it into them."""
    word = _words(whole).dtype
    mover: Any = {word: functools.partial(on.launch, (parts._join if joins else parts._split)[word])}
    move = parts._prepare(mover, whole.shape, axis, [piece.shape for piece in pieces], word)
    move(_words(whole), [*map(_words, pieces)])
