"""The memory profile: one row for each parameter, gradient and activation."""

import csv
import io
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.context import Context
from nbtensor.core.storage import Sparse, Storage, values_of

COLUMNS = ("Attribute Name", "Requested Size", "Device", "Actual Size", "Reuse?")

_LARGEST_POOLED, _HUGE_PAGE, _GPU_UNIT = 128 << 20, 2 << 20, 512


class Row(NamedTuple):
    """The values of `COLUMNS`."""

    name: str
    requested: int
    device: str
    actual: int
    is_reused: int


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _measure(buffer: Any) -> tuple[int, int, int]:
    """The bytes in a buffer, the bytes of the block that its pool gives for that many, and its address."""
    size = buffer.size * buffer.dtype.itemsize
    if not isinstance(buffer, np.ndarray):
        return size, _rounded_up(size, _GPU_UNIT), buffer.address
    owner = buffer.base if isinstance(buffer.base, np.ndarray) else buffer
    if type(owner.base).__name__ != "PyCapsule" or owner.nbytes != size:  # not a whole block of the pool
        return size, size, buffer.ctypes.data
    unit = _HUGE_PAGE if size > _LARGEST_POOLED else 1 << ((size - 1).bit_length() - 3)  # four sizes to a doubling
    return size, _rounded_up(size, unit), buffer.ctypes.data


def _memory_of(data: Storage, ctx: Context) -> tuple[str, int]:
    return str(ctx), _measure(values_of(data))[2]


def _as_text(name: str) -> str:
    """`name` in a form that no spreadsheet takes for a formula."""
    return "'" + name if name.lstrip()[:1] in ("=", "+", "-", "@") or name[:1].isspace() else name


class MemoryProfile:
    """A place that is passed again and again, as in a training loop, keeps one row: that of its largest array."""

    def __init__(self) -> None:
        self.rows: dict[Hashable, Row] = {}
        # By device and address: the row that first had the memory, and the parameter that has it.
        self._first_users: dict[tuple[str, int], Hashable] = {}
        self._parameters: dict[tuple[str, int], str] = {}
        # By the id of new storage that no input led to: a row that a parameter's own is to replace.
        self._blanks: dict[int, Hashable] = {}

    def note(self, name: str, data: Storage, ctx: Context, variant: Hashable = None, is_blank: bool = False) -> None:
        """Enter the storage `data` under `name`. `variant` tells apart arrays of one name."""
        fields = [field for field in data.__slots__ if field != "shape"] if isinstance(data, Sparse) else []
        sizes, blocks, _ = zip(*map(_measure, [getattr(data, field) for field in fields] or [data]), strict=True)
        key, memory = (name, str(ctx), variant), _memory_of(data, ctx)
        is_reused = sum(sizes) > 0 and self._first_users.setdefault(memory, key) != key
        self._blanks.pop(id(data), None)
        if key not in self.rows or self.rows[key].requested < sum(sizes):
            self.rows[key] = Row(name, sum(sizes), str(ctx), sum(blocks), int(is_reused))
        if is_blank:
            self._blanks[id(data)] = key

    def note_lasting(self, name: str, data: Storage, ctx: Context) -> None:
        """`note` for a parameter, a gradient or a state. It replaces the row of the zeros that it began as."""
        blank, memory = self._blanks.get(id(data)), _memory_of(data, ctx)
        if blank is not None:
            self.rows.pop(blank, None)
            if self._first_users.get(memory) == blank:
                del self._first_users[memory]
        self.note(name, data, ctx)
        if ":in_arg:" in name:
            self._parameters[memory] = name

    def note_optimizer_state(self, weight: Storage, states: Sequence[Storage], ctx: Context) -> None:
        """Enter the state arrays of an update, if its weight has a row."""
        name = self._parameters.get(_memory_of(weight, ctx))
        for number, state in enumerate(states if name else ()):
            self.note_lasting(f"{name}:{number}".replace(":in_arg:", ":optimizer_state:"), state, ctx)

    def as_csv(self) -> str:
        """The rows, in the order in which they were first met."""
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(COLUMNS)
        writer.writerows(row._replace(name=_as_text(row.name)) for row in list(self.rows.values()))
        return text.getvalue()
