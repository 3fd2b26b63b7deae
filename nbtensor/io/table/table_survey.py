"""Finding out, in one pass over a table, which columns hold text and what their categories are."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from nbtensor.core.errors import FormatError
from nbtensor.io.lines import as_number, quoted
from nbtensor.io.table.columns import Request, choose_columns
from nbtensor.io.table.examples import Examples, starts_from
from nbtensor.io.table.labels import RANKING, REGRESSION, Labels, LabelTally, bad_weight
from nbtensor.io.table.numbers import NumberCoding, Sample
from nbtensor.io.table.ranks import Ranks, Result
from nbtensor.io.table.sources import TABLE, Source
from nbtensor.io.table.table_coding import Categories, TableCoding, cells_in, features_of, known_labels, raw_labels
from nbtensor.tables.id_index import IdIndex
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.cells import MISSING
from nbtensor_ops.cpu.text.examples import INT32, mark, renumber

if TYPE_CHECKING:
    from nbtensor.io.table.cells import Cells

# Thousands separators, a decimal mark other than the file's, a currency, a percentage, or an accountant's minus.
_FORMATTED = re.compile(
    r"[-+(]?[$€£¥]? ?-?(\d{1,3}([,.' \xa0\u202f]\d{3})+|\d+)([.,]\d+)?[ \xa0\u202f]?[%$€£¥]?[-)]?|#[A-Z/0]+[!?]"
)
_ADDRESS = re.compile(r"\d+(\.\d+){3}")
_JUDGED_CELLS = 200


class TableSurvey:
    """Reads rows whose ids are provisional. Those that `note_used` is shown get a place in the `coding`.

    With an `older` coding and its `labels`, the columns keep their parts, and its categories stay.
    """

    def __init__(
        self,
        source: Source,
        request: Request,
        task: str | None,
        ranks: Ranks,
        seed: int,
        older: TableCoding | None = None,
        labels: Labels | None = None,
    ) -> None:
        self._source, self._task, self._ranks, self._seed = source, task, ranks, seed
        self._older, self.labels, self._keeps_texts = older, labels, request.is_pair
        self._sorts_features = request.sorts_features and not request.is_pair and older is None
        self._has_text_labels = labels is not None and labels.is_text
        # For each column that holds both numbers and text, where the text first stood.
        self.strays: dict[str, str] = {}
        self._used: HostArray | None = None
        if older is not None:
            self.columns = dataclasses.replace(older.columns, weight=request.weight, time=request.time)
            return
        file = next((file for file in source.tables(request.named()) if file.names), None)
        if file is None:
            raise FormatError(f"{source.name} holds no rows")
        self.columns = choose_columns(file, request)
        if (cells := file.first_cells(self.columns.positions(file, self._needed()))) is not None:
            self._accept_text(self._text_in(cells))

    def _needed(self, *others: str | None) -> list[str]:
        return [name for name in (self.columns.label, *self.columns.features, *others) if name is not None]

    def _text_in(self, cells: Cells) -> dict[str, str | None]:
        """The columns that were taken for numeric and hold text. Beside numbers, it says where."""
        found: dict[str, str | None] = {}
        may_be_text = self._task != REGRESSION and not self._has_text_labels
        for name in [*self.columns.numeric, *filter(None, [self.columns.label] * may_be_text)]:
            numbers, others = cells.numbers_and_others(name)
            if texts := cells.texts(name, others[:_JUDGED_CELLS]) if len(others) else None:
                is_formatted = (as_number(t) is not None or _FORMATTED.fullmatch(t) for t in texts)
                if name != self.columns.label and all(is_formatted) and not any(map(_ADDRESS.fullmatch, texts)):
                    advice = "write numbers like -1234.5, or name the column as categorical"
                    raise cells.error(name, others[0], f"{quoted(texts[0])} is not a plain number; {advice}")
                is_stray = 2 * len(others) < np.isfinite(numbers).sum()
                found[name] = f"{cells.place(int(others[0]))} has {quoted(texts[0])}" if is_stray else None
        return found

    def _accept_text(self, found: dict[str, str | None]) -> None:
        self.columns.make_categorical(found)
        self._has_text_labels |= self.columns.label in found
        self.strays |= {name: place for name, place in found.items() if place}

    def _ids(self, cells: Cells, field: int, keys: HostArray) -> HostArray:
        name = self.columns.categorical[field]
        if self._task == RANKING and (keys == MISSING).any():
            raise cells.error(name, (keys == MISSING).argmax(), "the id is missing")
        ids, firsts = self._indexes[field].add(keys)
        if self._keeps_texts:
            self._texts[field] += cells.texts(name, firsts)
        return ids

    def _examples(self, cells: Cells) -> Examples:
        columns = self.columns
        examples = features_of(cells, columns, functools.partial(self._ids, cells))
        if columns.label is not None and self.labels is not None:
            examples.labels = known_labels(cells, columns.label, self.labels)
        elif columns.label is not None:
            examples.labels = raw_labels(cells, columns.label, self._has_text_labels)
            self._tally.add(examples.labels, functools.partial(cells.texts, columns.label))
        if columns.weight in cells.names:
            examples.weights = cells.numbers(columns.weight)
            if fault := bad_weight(examples.weights):
                raise cells.error(columns.weight, *fault)
        if columns.time in cells.names:
            examples.times = cells.times(columns.time)
            if len(bad := np.flatnonzero(np.isnan(examples.times))):
                raise cells.error(columns.time, bad[0], "the row has no time to split by")
        return examples

    def _rows(self, source: Source, needed: list[str], wished: list[str | None]) -> Iterator[Cells]:
        blocks = cells_in(source, self.columns, needed, wished, self._ranks)
        return filter(len, (cells.without_blank_rows(needed[0]) for cells in blocks))

    def _training_rows(self, late: dict[str, str | None]) -> Iterator[Examples]:
        for cells in self._rows(self._source, self._needed(self.columns.weight, self.columns.time), []):
            try:
                examples = None if late else self._examples(cells)
            except FormatError:
                if self._older is not None or not self._text_in(cells):
                    raise
                examples = None
            if examples is None:  # the rest is only searched for such columns, so that one more pass will do
                late |= self._text_in(cells) | late
            else:
                yield examples

    def read_training(self, collect: Callable[[Iterator[Examples]], Result], prefers_classes: bool = False) -> Result:
        """What `collect` makes of the rows. It is called anew if a column turns out late to hold text."""
        while True:
            if self._sorts_features:
                self.columns.sort_features()
            self._indexes = [IdIndex(0) for _ in self.columns.categorical]
            self._texts = [[""] for _ in self._indexes]
            for index in self._indexes:
                index.add(np.array([MISSING]))
            stray = self.strays.get(self.columns.label or "")
            self._tally = LabelTally(self._source.name, self._task, self._has_text_labels, stray)
            self._sample = Sample(len(self.columns.numeric), self._seed)
            late: dict[str, str | None] = {}
            result = self._ranks.together("reading", functools.partial(collect, self._training_rows(late)))
            if not any(found := self._ranks.values(late)):
                break
            del result
            for columns in reversed(found):
                self._accept_text(columns)
        if self.labels is None:
            has_labels = self.columns.label is not None
            self.labels = self._tally.labels(self._ranks, prefers_classes) if has_labels else Labels(RANKING)
        return result

    def read_test(self, source: Source) -> Iterator[Examples]:
        """The rows of another table, whose labels must be known."""
        source.expect(TABLE, f"{self._source.name} is")
        return map(self._examples, self._rows(source, self._needed(), [self.columns.weight]))

    def _starts(self) -> HostArray:
        return starts_from([index.count for index in self._indexes]).astype(INT32)

    def note_used(self, examples: Examples, is_every_row_used: bool = False) -> None:
        """Count these rows as training rows. Unless every row is one, this must come after all the reading."""
        if self.columns.numeric:
            self._sample.add(examples.values)
        if not is_every_row_used:
            starts = self._starts()
            self._used = np.zeros(starts[-1], np.uint8) if self._used is None else self._used
            mark((examples.ids + starts[:-1]).reshape(-1), self._used)

    def _categories(self, field: int, met: HostArray, used: HostArray) -> Categories:
        older = self._older.categories[field] if self._older else Categories(used[:0])
        keys = np.concatenate([older.keys, self._ranks.rows(met[used])])
        if not self._keeps_texts:
            keys.sort()
            return Categories(keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]])
        keys, firsts = np.unique(keys, return_index=True)
        shares = self._ranks.values([self._texts[field][slot] for slot in used.tolist()])
        texts = [*older.texts(), *(text for share in shares for text in share)]
        texts = [texts[first] for first in firsts.tolist()]
        return Categories(keys, lambda: texts)

    def coding(self, buckets: int | None = None) -> TableCoding:
        """The coding of the rows that were used, on all ranks. Nothing more can be read after this."""
        starts, categories = self._starts(), []
        self._offsets, self._numbers, self._keys = starts[:-1], np.zeros(starts[-1], INT32), list[HostArray]()
        for field, (start, stop) in enumerate(itertools.pairwise(starts)):
            is_used = np.ones(stop - start - 1) if self._used is None else self._used[start + 1 : stop]
            keys, self._indexes[field] = self._indexes[field].ids.copy(), IdIndex(0)  # which frees most of its memory
            categories.append(self._categories(field, keys, np.flatnonzero(is_used) + 1))
            order = keys.argsort()  # a search for sorted keys stays in the cache
            self._numbers[start + order] = _ids_among(categories[-1].keys, keys[order])
            self._keys += [keys] * (self._task == RANKING)
        sample = self._ranks.rows(self._sample.rows())
        numbers = self._older.numbers if self._older else NumberCoding.of(sample, buckets)
        return TableCoding(self.columns, categories, numbers)

    def renumbered(self, examples: Examples) -> Examples:
        """Rows with the ids of the coding, in place of their provisional ones."""
        ids = examples.ids + self._offsets
        renumber(ids.reshape(-1), self._numbers)
        return dataclasses.replace(examples, ids=ids)

    def keys(self, examples: Examples) -> HostArray:
        """The keys of the users and the items in the rows of a ranking, which the coding need not know."""
        return np.column_stack([keys[ids] for keys, ids in zip(self._keys, examples.ids.T, strict=True)])


def _ids_among(known: HostArray, keys: HostArray) -> HostArray:
    found = known.searchsorted(keys, "right")
    return np.where(np.append(MISSING, known)[found] == keys, found, 0)
