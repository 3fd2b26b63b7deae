"""Keeping a file's examples in bounded memory, and going through them in a random order."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from nbtensor.core.errors import MXNetError
from nbtensor.io.table.ahead import ahead
from nbtensor.io.table.examples import Examples, joined
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu import memory

KEPT_BYTES = 160 * 2**20
PILE_BYTES = 4 * 2**20
# A block's ids then stay on small pages. They are read in order, and on a virtual machine that hands its free memory
# back, new huge pages can take longer to fault in than the file takes to parse.
BLOCK_NUMBERS = 7 * 2**16 - 2**12
_SHORTEST_SPAN = 512  # rows; reading fewer at a time would cost more than training on them


class _OnDisk:
    """An array in a file, which can be sliced. A memory map would count as the process's memory."""

    def __init__(self, shelf: "Shelf", file: IO[bytes], array: HostArray) -> None:
        self._shelf, self._file, self._offset = shelf, file, file.tell()  # the file is closed with its shelf
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        file.write(np.ascontiguousarray(array).reshape(-1).data)
        file.flush()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> HostArray:
        start, stop, _ = rows.indices(len(self))
        array = memory.empty((stop - start, *self.shape[1:]), self.dtype)
        if array.size:
            os.preadv(self._file.fileno(), [array.data], self._offset + start * (self.nbytes // len(self)))
        return array


class Shelf:
    """Holds blocks in memory until `KEPT_BYTES` are there, and the rest in a temporary file."""

    def __init__(self) -> None:
        self._kept_bytes = 0
        self._file: IO[bytes] | None = None

    def put(self, block: Examples) -> Examples:
        """What to keep in place of `block`. Its arrays can only be sliced."""
        if self._kept_bytes + block.nbytes <= KEPT_BYTES:
            self._kept_bytes += block.nbytes
            return block
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.raw.close)  # a full disk stays quiet
            file = self._file
            return block.mapped(lambda array: _OnDisk(self, file, array))
        except OSError as error:
            cause = f"cannot keep the examples in {tempfile.gettempdir()}: {error.strerror}"
            raise MXNetError(f"{cause}; set TMPDIR to a folder with more room") from None


def regrouped(pieces: Iterable[Examples]) -> Iterator[Examples]:
    """The same rows, in blocks whose bounds follow from the rows alone, and not from how their file was written."""
    waiting, room = list[Examples](), BLOCK_NUMBERS
    for piece in pieces:
        while len(piece):
            costs = np.arange(1, len(piece) + 1)
            if piece.starts is None:
                costs *= piece.ids.shape[1] + 2 * piece.values.shape[1]
            else:
                costs += piece.starts[1:]
            count = min(len(piece), int(costs.searchsorted(room)) + 1)
            waiting.append(piece.span(0, count))
            piece, room = piece.span(count, len(piece)), room - int(costs[count - 1])
            if room <= 0:
                yield joined(waiting)
                waiting, room = [], BLOCK_NUMBERS
    if waiting:
        yield joined(waiting)


def in_order(blocks: Sequence[Examples]) -> Iterator[Examples]:
    """Shelved blocks, one at a time."""
    return map(Examples.whole, blocks)


def shuffled(blocks: Sequence[Examples], random: np.random.Generator) -> Iterator[Examples]:
    """Every row once, in piles that are each a fair sample, if the rows within each block are in a random order."""
    return ahead(_piles(blocks, random))


def _piles(blocks: Sequence[Examples], random: np.random.Generator) -> Iterator[Examples]:
    piles = math.ceil(sum(block.nbytes for block in blocks) / PILE_BYTES)
    counts = np.array([min(piles, math.ceil(len(block) / _SHORTEST_SPAN)) for block in blocks], np.int64)
    owners = np.repeat(np.arange(len(blocks)), counts)
    turns = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    # A block's spans are spread evenly over the epoch. Steps of the golden ratio spread the blocks whose turns are
    # close evenly over the file, so that each pile gets its share of every part.
    moments = ((random.random() + owners * (5**0.5 - 1) / 2) % 1 + turns) / counts[owners]
    places = np.concatenate([turns[:0], *map(random.permutation, counts)])
    for pile in np.array_split(moments.argsort(), piles) if piles else ():
        spans = []
        for owner, place in zip(owners[pile].tolist(), places[pile].tolist(), strict=True):
            block, count = blocks[owner], int(counts[owner])
            spans.append(block.span(len(block) * place // count, len(block) * (place + 1) // count))
        if spans:
            yield joined(spans).take(random.permutation(sum(map(len, spans))))
