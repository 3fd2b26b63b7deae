"""How the rows of a table become ids and numbers, once its columns and categories are known."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbtensor.core.errors import FormatError
from nbtensor.io.table.ahead import ahead
from nbtensor.io.table.columns import Columns
from nbtensor.io.table.examples import Examples, starts_from
from nbtensor.io.table.labels import Labels, absent_label
from nbtensor.io.table.numbers import NumberCoding
from nbtensor.io.table.ranks import ALONE, Ranks
from nbtensor.io.table.sources import TABLE, Source
from nbtensor.tables.id_index import IdIndex
from nbtensor_ops import cpu as host
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu import memory
from nbtensor_ops.cpu.text.cells import cell_keys
from nbtensor_ops.cpu.text.examples import INT32, bucket, standardise

if TYPE_CHECKING:
    from nbtensor.io.table.cells import Cells


def keys_of(texts: Sequence[str]) -> HostArray:
    """The keys that cells with these texts have."""
    encoded = [text.encode(errors="replace") for text in texts]
    return cell_keys(np.frombuffer(b"".join(encoded), np.uint8), starts_from([*map(len, encoded)]))


class Categories:
    """The sorted `keys` of a column, and perhaps their `texts`. The id of one is its position plus 1."""

    def __init__(self, keys: HostArray, texts: Callable[[], list[str]] = list) -> None:
        self.keys, self.texts = keys, functools.cache(texts)

    @functools.cached_property
    def _index(self) -> IdIndex:
        return IdIndex.over(self.keys)

    def ids(self, keys: HostArray) -> HostArray:
        """The id of each key, which is 0 for an unknown one."""
        return self._index.find(np.ascontiguousarray(keys))[0] + 1


def cells_in(
    source: Source, columns: Columns, needed: list[str], wished: list[str | None], ranks: Ranks = ALONE
) -> Iterator[Cells]:
    """This rank's rows of all the files, read ahead. They have the `needed` columns, and may have the `wished` ones."""

    def read() -> Iterator[Cells]:
        for file in source.tables(needed if columns.has_header else (), len(columns.names) * (not columns.has_header)):
            if file.names:
                yield from filter(len, file.cells(columns.positions(file, needed, wished), ranks))

    return ahead(read())


def features_of(cells: Cells, columns: Columns, ids_of: Callable[[int, HostArray], HostArray]) -> Examples:
    """The float64 numbers, and the ids that `ids_of` gives for the keys of each categorical column."""
    numbers = np.empty((len(columns.numeric), len(cells)))
    for row, name in zip(numbers, columns.numeric, strict=True):
        row[:] = cells.numbers(name)
    ids = np.empty((len(columns.categorical), len(cells)), INT32)
    for field, name in enumerate(columns.categorical):
        ids[field] = ids_of(field, cells.keys(name))
    return Examples(host.transpose(ids, (1, 0)), host.transpose(numbers, (1, 0)))


def raw_labels(cells: Cells, name: str, is_text: bool) -> HostArray:
    """The labels as keys or as numbers. None may be missing."""
    raw = cells.keys(name) if is_text else cells.numbers(name)
    if fault := absent_label(raw):
        raise cells.error(name, *fault)
    return raw


def known_labels(cells: Cells, name: str, labels: Labels) -> HostArray:
    """Raw labels, each of which must have a class if there are classes."""
    unknown = cells.numbers_and_others(name)[1] if labels.classes and not labels.is_text else np.zeros(0)
    if not len(unknown):
        raw = raw_labels(cells, name, labels.is_text)
        if not labels.classes or not len(unknown := np.flatnonzero(labels.encode(raw) < 0)):
            return raw
    raise cells.error(name, unknown[0], labels.unknown(cells.texts(name, unknown[:1])[0]))


@dataclasses.dataclass
class TableCoding:
    """A model gets a field of ids for each categorical column, then one for the buckets of each numeric column."""

    columns: Columns
    categories: list[Categories]
    numbers: NumberCoding
    kind = TABLE

    @property
    def sizes(self) -> list[int]:
        """The number of ids in each field."""
        return [len(categories.keys) + 1 for categories in self.categories] + self.numbers.sizes

    def rows_of(self, older: TableCoding) -> HostArray:
        """For each row of an older coding's fields, laid end to end, its place among this one's."""
        pairs = zip(self.categories, older.categories, strict=True)
        ids = [np.append(0, new.keys.searchsorted(old.keys) + 1) for new, old in pairs]
        ids += map(np.arange, self.numbers.sizes)
        return np.concatenate([*map(np.add, ids, starts_from(self.sizes))])

    def with_buckets(self, examples: Examples) -> HostArray:
        """The ids of the categories, and then those of the buckets."""
        if not self.columns.numeric:
            return examples.ids
        ids = memory.empty((len(examples), len(self.columns.features)), INT32)
        ids[:, : len(self.categories)] = examples.ids
        bucket(examples.values, self.numbers.edges, ids)
        return ids

    def scaled(self, examples: Examples) -> HostArray:
        """The standardised numbers."""
        return standardise(examples.values, self.numbers.scalings)

    def inputs(self, examples: Examples) -> Examples:
        """What a model gets for rows that `read` gave."""
        return dataclasses.replace(examples, ids=self.with_buckets(examples), values=self.scaled(examples))

    def read(self, source: Source, labels: Labels | None = None) -> Iterator[Examples]:
        """Every row, with its numbers as written. With `labels`, it has its own if the file has that column."""
        source.expect(TABLE, "the training data was")
        columns, label = self.columns, self.columns.label if labels else None
        if not next(source.tables(columns.features)).names:
            raise FormatError(f"{source.name} is empty, so the column {columns.features[0]!r} cannot be found in it")
        for cells in cells_in(source, columns, columns.features, [label]):
            cells = cells.without_blank_rows(label) if label and label in cells.names else cells
            examples = features_of(cells, columns, lambda field, keys: self.categories[field].ids(keys))
            if labels and label and label in cells.names:
                examples.labels = labels.encode(known_labels(cells, label, labels))
            yield examples
