"""Recording kernel launches once, so that the launcher can replay them on new buffers with no Python in between."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor_ops import launcher
from nbtensor_ops.kernel import ENTRY_POINTS, EntryPoint, Launch

DType = np.dtype[Any]
# What a register holds, and the number of the input, temporary or output.
_Register = tuple[str, int]
_ADDRESS, _SIZE, _TEMPORARY, _OUTPUT = "address", "size", "temporary", "output"


class Late:
    """A number that only a replay knows: a constant plus multiples of its buffers' addresses and sizes."""

    __slots__ = ("constant", "terms")

    def __init__(self, constant: int, terms: Mapping[_Register, int]) -> None:
        self.constant, self.terms = constant, terms

    def __add__(self, other: Count) -> Late:
        if not isinstance(other, Late):
            return Late(self.constant + other, self.terms)
        terms = {key: self.terms.get(key, 0) + other.terms.get(key, 0) for key in (*self.terms, *other.terms)}
        return Late(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> Late:
        return Late(self.constant * factor, {key: own * factor for key, own in self.terms.items()})

    __radd__, __rmul__ = __add__, __mul__


Count = int | Late


class Cell(NamedTuple):
    """An element of an int64 or float64 buffer as a range or a scalar argument, read just before the launch."""

    address: Late


class Place(NamedTuple):
    """A buffer of a replay. At most one of its sizes is `Late`."""

    address: Late
    shape: tuple[Any, ...]
    dtype: DType

    @property
    def size(self) -> Any:
        """The number of elements."""
        return math.prod(self.shape)

    def view(self, shape: Sequence[Count], start: Count = 0) -> Place:
        """The elements from the flat position `start` on, in another shape."""
        return Place(self.address + start * self.dtype.itemsize, tuple(shape), self.dtype)

    def cell(self, index: int) -> Cell:
        """The element at a flat position."""
        assert self.dtype.itemsize == 8
        return Cell(self.address + 8 * index)


def _late(count: Count) -> Late:
    return count if isinstance(count, Late) else Late(count, {})


def _never_fails(*arguments: Any) -> Any:
    raise SystemError("a recorded kernel failed, and nothing can say why")


class Recording:
    """A sequence of launches on `Place`s. `finish` turns it into a function of the inputs that returns the outputs."""

    def __init__(self) -> None:
        self._inputs: list[list[int]] = []
        self._attributes: list[str | None] = []
        self._temporaries: list[Late] = []  # the bytes of each
        self._released: list[int] = []
        self._outputs: list[Any] = []
        self._launches: list[tuple[EntryPoint, bool, list[Any]]] = []
        self._constants: list[Any] = []

    @property
    def kernel_names(self) -> list[str]:
        """The name of each launch's kernel."""
        return [entry.name for entry, _, _ in self._launches]

    @property
    def may_fail(self) -> bool:
        """Whether any launch may."""
        return any(may_fail for _, may_fail, _ in self._launches)

    def input(self, argument: int, attribute: str | None, shape: Sequence[int] | None, dtype: DType) -> Place:
        """The buffer that is an argument of the replay, or its attribute. With no shape, a vector of any length."""
        number = len(self._inputs)
        self._inputs.append([argument, ord(dtype.kind), dtype.itemsize, 0, -1 if shape is None else math.prod(shape)])
        self._attributes.append(attribute)
        sizes = (Late(0, {(_SIZE, number): 1}),) if shape is None else tuple(shape)
        return Place(Late(0, {(_ADDRESS, number): 1}), sizes, dtype)

    def output(self, shape: Sequence[Count], dtype: DType) -> Place:
        """A new buffer that the replay returns. Only on a GPU may a size be `Late`."""
        self._outputs += [tuple(shape), dtype]
        return Place(Late(0, {(_OUTPUT, len(self._outputs) // 2 - 1): 1}), tuple(shape), dtype)

    def temporary(self, shape: Sequence[Count], dtype: DType) -> Place:
        """A buffer in the arena, with arbitrary contents. It may take the memory of one that has been released."""
        size = _late(math.prod(shape) * dtype.itemsize)
        if self._released:
            number = min(reversed(self._released), key=lambda at: abs(self._temporaries[at].constant - size.constant))
            self._released.remove(number)
            old = self._temporaries[number]
            terms = {key: max(old.terms.get(key, 0), size.terms.get(key, 0)) for key in (*old.terms, *size.terms)}
            self._temporaries[number] = Late(max(old.constant, size.constant), terms)
        else:
            number = len(self._temporaries)
            self._temporaries.append(size)
        return Place(Late(0, {(_TEMPORARY, number): 1}), tuple(shape), dtype)

    def release(self, *places: Place) -> None:
        """Say that no later launch uses these temporaries. Other places are left alone."""
        self._released += [number for place in places for role, number in place.address.terms if role == _TEMPORARY]

    def _buffer_words(self, buffer: Any, kind: str, itemsize: int, rank: int, writes: bool) -> list[Any]:
        if (buffer.dtype.kind, buffer.dtype.itemsize) != (kind, itemsize):
            raise TypeError(f"a kernel takes the dtype {kind}{itemsize}, but was given {buffer.dtype}")
        if isinstance(buffer, Place):
            address: Count = buffer.address
            for role, number in buffer.address.terms if writes else ():
                if role == _ADDRESS:
                    self._inputs[number][3] = 1
        else:
            assert buffer.flags.c_contiguous and not (writes and buffer.size), "threads share a recording's constants"
            self._constants.append(buffer)
            address = buffer.ctypes.data
        shape = (*buffer.shape, *(1,) * rank)
        return [address, *shape[: rank - 1], math.prod(shape[rank - 1 :])]

    def launch(
        self, kernel: Launch | EntryPoint, size: Count | Cell, grain: int, *arguments: Any, may_fail: bool = False
    ) -> None:
        """Record `kernel(size, grain, *arguments)`. A NumPy array among them is a constant.

        If the kernel `may_fail`, any status but 0 ends the replay.
        """
        entry = kernel if isinstance(kernel, EntryPoint) else ENTRY_POINTS[kernel]
        words = [size, grain]
        for argument, (kind, itemsize, rank, writes) in zip(arguments, entry.layout, strict=True):
            if rank:
                words += self._buffer_words(argument, kind, itemsize, rank, writes)
            elif kind == "f" and not isinstance(argument, Cell):
                words += struct.unpack("q", struct.pack("d", argument))
            else:
                words.append(argument)
        self._launches.append((entry, may_fail, words))

    def finish(self, on_failure: Callable[..., Any] = _never_fails) -> Callable[..., Any]:
        """The replay. If a launch fails, it returns `on_failure` of its arguments instead."""
        inputs, temporaries = 2 * len(self._inputs), len(self._temporaries)
        first = {_ADDRESS: 0, _SIZE: 1, _TEMPORARY: inputs, _OUTPUT: inputs + temporaries}
        words: list[int] = []
        patches: list[int] = []

        def append(values: Sequence[Any]) -> int:
            """Returns how many patches there now are."""
            for value in values:
                late = value.address if isinstance(value, Cell) else value
                if isinstance(late, Late):
                    for (role, number), factor in late.terms.items():
                        patches.extend((len(words), first[role] + number * (1 + (role in (_ADDRESS, _SIZE))), factor))
                    if late is not value:
                        patches.extend((len(words), -1, 0))
                    value = late.constant
                words.append(value)
            return len(patches) // 3

        sizing, launches = append(self._temporaries), []
        for entry, may_fail, own in self._launches:
            launches += [entry.address, len(words), append(own), may_fail]
        sizes = len(self._inputs), temporaries, len(self._outputs) // 2, len(self._launches), len(words)
        inputs_table = [word for row in self._inputs for word in row]
        tables = array("q", [*sizes, len(patches) // 3, sizing, *inputs_table, *launches, *patches, *words]).tobytes()
        return launcher.replayer(tables, tuple(self._attributes), tuple(self._outputs), on_failure, self._constants)
