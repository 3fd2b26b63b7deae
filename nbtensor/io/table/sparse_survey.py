"""Finding the features of sparse rows, and their magnitudes, in one pass."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from nbtensor.core.errors import FormatError
from nbtensor.io.table.ahead import ahead
from nbtensor.io.table.examples import Examples
from nbtensor.io.table.labels import BINARY, Labels, LabelTally
from nbtensor.io.table.ranks import Ranks, Result
from nbtensor.io.table.sources import Source
from nbtensor.io.table.sparse_coding import SparseCoding, checked_labels
from nbtensor.io.table.sparse_rows import LIBSVM, SparsePiece
from nbtensor.tables.id_index import IdIndex
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.examples import INT32, mark, narrowed, renumber

_MOST_DIRECT_IDS = 2**22
_LARGEST_SCALED = 8  # no value that training has seen is larger than this, once it is scaled


class _Slots:
    """Provisional ids for keys. As long as all are small indices, each is its own id, and needs no search."""

    def __init__(self, has_indices: bool) -> None:
        self._index, self._direct = IdIndex(0), 0 if has_indices else None

    @property
    def count(self) -> int:
        return self._index.count if self._direct is None else self._direct

    def add(self, keys: HostArray) -> tuple[HostArray, HostArray]:
        """The int32 ids; and where new keys first occur, unless they are indices."""
        if self._direct is not None:
            ids, largest = narrowed(keys)
            if largest < _MOST_DIRECT_IDS:
                self._direct = max(self._direct, largest + 1)
                return ids, keys[:0]
            self._index, self._direct = IdIndex.over(np.arange(self._direct)), None
        ids, firsts = self._index.add(keys)
        return narrowed(ids)[0], firsts

    def keys(self, ids: HostArray) -> HostArray:
        return self._index.ids[ids] if self._direct is None else ids

    def find(self, keys: HostArray) -> HostArray:
        return self._index.find(keys)[0] if self._direct is None else np.where(keys < self._direct, keys, -1)


class SparseSurvey:
    """Does for sparse rows what a `TableSurvey` does for a table.

    With `has_two_zeros`, a test file may write the negative class as 0 where training has -1, or the other way round.
    """

    def __init__(
        self,
        source: Source,
        task: str | None,
        ranks: Ranks,
        older: SparseCoding | None = None,
        labels: Labels | None = None,
        has_two_zeros: bool = False,
    ) -> None:
        self._source, self._ranks, self._older, self.labels = source, ranks, older, labels
        self._tally, self._has_two_zeros = LabelTally(source.name, task), has_two_zeros
        self._slots, self._fields, self._has_values = _Slots(source.kind == LIBSVM), [np.zeros(0, np.int64)], False
        # For each feature: whether training has it; and the count, the sum and the largest of its magnitudes.
        self._used, self._magnitudes = np.zeros(0, np.uint8), np.zeros((3, 0))
        self.strays: dict[str, str] = {}

    def _examples(self, piece: SparsePiece) -> Examples:
        examples, raw = piece.examples, checked_labels(piece, self.labels)
        if self.labels is None:
            self._tally.add(raw, lambda rows: [*map(piece.label_text, rows)])
        ids, firsts = self._slots.add(examples.ids)
        if piece.fields is not None:
            self._fields.append(piece.fields[firsts])
        self._has_values |= examples.values is not None
        return dataclasses.replace(examples, ids=ids)

    def read_training(self, collect: Callable[[Iterator[Examples]], Result], prefers_classes: bool = False) -> Result:
        """What `collect` makes of the rows."""
        blocks = map(self._examples, ahead(self._source.sparse_pieces(self._ranks, True)))
        result = self._ranks.together("reading", functools.partial(collect, blocks))
        self.labels = self.labels or self._tally.labels(self._ranks, prefers_classes)
        return result

    def read_test(self, source: Source) -> Iterator[Examples]:
        """The rows of another file, whose labels must be known."""
        source.expect(self._source.kind, f"{self._source.name} is")
        labels, negatives = self.labels, set[float]()
        is_lenient = self._has_two_zeros and labels and labels.task == BINARY and labels.raw in ([0, 1], [-1, 1])
        for piece in ahead(source.sparse_pieces(self._ranks, True)):
            if is_lenient and labels:
                is_negative = np.isin(piece.examples.labels, (-1, 0))
                negatives.update(np.unique(piece.examples.labels[is_negative]).tolist())
                if len(negatives) > 1:
                    raise FormatError(f"{source.name} has both the labels -1 and 0, but training has only one")
                piece.examples.labels[is_negative] = labels.raw[0]
            yield self._examples(piece)

    def _make_room(self) -> None:
        if (lack := self._slots.count - len(self._used)) > 0:
            self._used = np.pad(self._used, (0, max(lack, len(self._used))))
        if self._has_values and (lack := len(self._used) - self._magnitudes.shape[1]):
            self._magnitudes = np.pad(self._magnitudes, ((0, 0), (0, lack)))

    def note_used(self, examples: Examples, is_every_row_used: bool = False) -> None:
        """Count these rows as training rows. A feature that is only ever 0 in them is left out."""
        self._make_room()
        ids, magnitudes = examples.ids, 1.0
        if examples.values is not None:
            ids, magnitudes = ids[examples.values != 0], np.abs(examples.values[examples.values != 0])
        mark(ids, self._used)
        if self._has_values:
            counts, sums, largest = self._magnitudes
            np.add.at(counts, ids, 1.0)
            np.add.at(sums, ids, magnitudes * 2.0**-64)  # which cannot overflow
            np.maximum.at(largest, ids, magnitudes)

    def _own_scales(self, used: HostArray) -> HostArray:
        """The mean magnitude, unless that would leave outliers too large."""
        counts, sums, largest = self._magnitudes[:, used] if self._has_values else np.zeros((3, len(used)))
        scales = np.maximum(sums / counts.clip(1) * 2.0**64, largest / _LARGEST_SCALED)
        return np.where(scales > 0, scales, 1)

    def coding(self, buckets: int | None = None) -> SparseCoding:
        """The coding of the rows that were used, on all ranks. Nothing more can be read after this."""
        self._make_room()
        ranks, older, kind, used = self._ranks, self._older, self._source.kind, np.flatnonzero(self._used)
        keys = ranks.rows(self._slots.keys(used))
        fields = np.zeros(len(keys), np.int64) if kind == LIBSVM else ranks.rows(np.concatenate(self._fields)[used])
        is_scaled = any(ranks.values(self._has_values)) or (older is not None and older.scales is not None)
        scales = ranks.rows(self._own_scales(used)) if is_scaled else None
        if older is not None:  # its features come first, and so keep their scales
            keys, fields = np.append(older.keys, keys), np.append(older.fields.repeat(older.sizes), fields)
            if scales is not None:
                scales = np.append(np.ones(len(older.keys)) if older.scales is None else older.scales, scales)
        if not len(keys):
            raise FormatError(f"{self._source.name} has labels but no index:value pairs, or only zeros")
        if kind != LIBSVM or not (keys[1:] > keys[:-1]).all():
            order = np.unique(keys, return_index=True)[1]
            order = order if kind == LIBSVM else order[fields[order].argsort(kind="stable")]
            keys, fields, scales = keys[order], fields[order], None if scales is None else scales[order]
        field_keys, sizes = (fields[:1].copy(), np.array([len(keys)])) if kind == LIBSVM else np.unique_counts(fields)
        self._coding = SparseCoding(kind, keys, scales, field_keys, sizes.tolist())
        self._numbers = np.full(self._slots.count + 1, -1, INT32)
        self._numbers[self._slots.find(keys)] = np.arange(len(keys), dtype=INT32)  # other ranks' land in the last
        self._slots = _Slots(False)
        return self._coding

    def renumbered(self, examples: Examples) -> Examples:
        """The rows with the columns of the coding in place of their provisional ids, which are overwritten."""
        return self._coding.in_order(examples, renumber(examples.ids, self._numbers))
