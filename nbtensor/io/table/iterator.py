"""`TableIter`: batches of ids and numbers from a table, or CSR batches from sparse text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from nbtensor.core.arguments import as_bool, as_choice, as_int
from nbtensor.core.errors import FormatError, InvalidArgument, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.storage import Csr
from nbtensor.io.streaming import Block, FileIter
from nbtensor.io.table.columns import Request
from nbtensor.io.table.examples import Examples
from nbtensor.io.table.labels import BINARY, MULTICLASS, REGRESSION, Labels
from nbtensor.io.table.sources import Source
from nbtensor.io.table.surveys import Coding, survey_of
from nbtensor.io.table.table_coding import TableCoding
from nbtensor.io.text import files_at

_MOST_BUCKETS = 1024


def _names(names: Sequence[str], what: str) -> list[str]:
    listed = [names] if isinstance(names, str) else [*names]
    if not all(isinstance(name, str) for name in listed):
        raise WrongType(f"{what} must name columns by text, not by {names!r}")
    return listed


def _surveyed(source: Source, request: Request, task: str | None, buckets: int) -> tuple[Coding, Labels]:
    survey = survey_of(source, request, task)

    def count(blocks: Iterator[Examples]) -> int:
        return sum(survey.note_used(block, is_every_row_used=True) or len(block) for block in blocks)

    if not survey.read_training(count, prefers_classes=True):
        raise FormatError(f"{source.name} holds no rows")
    assert survey.labels is not None
    return survey.coding(buckets), survey.labels


class TableIter(FileIter):
    """Streams a CSV, TSV or Parquet table in order, after one pass that finds its categories.

    A batch's `data` is the int64 ids of the `categorical` columns and the float32 numbers of the `numeric` ones, and
    its `label` is the number of each row's class among `classes`. `sizes` has each column's count of ids, of which 0
    stands for a missing or unseen category. `like` gives another TableIter's columns, ids and settings to this one.

    With `scale` the numbers are standardised, and 0 if missing. With `buckets`, each numeric column also gets a column
    of ids, in up to so many ranges. Labels stay numbers if they have fractions, or with `task="regression"`.

    LibSVM, libffm and Vowpal Wabbit text give one CSR matrix as `data`, in which each field has `sizes` columns.
    """

    _label: str | None

    def __init__(
        self,
        path: FilePath,
        batch_size: int,
        label: str | None = None,
        like: TableIter | None = None,
        *,
        categorical: Sequence[str] = (),
        ignore: Sequence[str] = (),
        task: str | None = None,
        scale: bool = False,
        buckets: int = 0,
    ) -> None:
        self._rows = Source.at(path, "path")
        self._scales, self._buckets = as_bool(scale, "scale"), as_int(buckets, "buckets")
        if self._buckets and not 2 <= self._buckets <= _MOST_BUCKETS:
            raise InvalidArgument(f"buckets must be 0, or from 2 to {_MOST_BUCKETS}, not {buckets}")
        if like is None:
            task = task and as_choice(task, "task", (BINARY, MULTICLASS, REGRESSION))
            label = label if label is None else _names([label], "label")[0]
            request = Request(label, _names(categorical, "categorical"), _names(ignore, "ignore"))
            self._coding, self._labels = _surveyed(self._rows, request, task, self._buckets)
        elif not isinstance(like, TableIter):
            raise WrongType(f"like must be a TableIter, not a {type(like).__name__}")
        elif categorical or ignore or task or scale or buckets or label not in (None, like._label):
            raise InvalidArgument("like gives all the settings, so none can be given with it")
        else:
            self._coding, self._labels = like._coding, like._labels
            self._scales, self._buckets = like._scales, like._buckets
        coding, self.classes = self._coding, list(self._labels.classes)
        if isinstance(coding, TableCoding):
            self.categorical, self.numeric = list(coding.columns.categorical), list(coding.columns.numeric)
            self.sizes = coding.sizes[: None if self._buckets else len(self.categorical)]
            self._label, names = coding.columns.label, ["ids", "numbers"]
        elif self._buckets:
            raise InvalidArgument(f"buckets are for the columns of a table, and {self._rows.name} has none")
        else:
            self.categorical, self.numeric, self.sizes, self._label, names = [], [], list(coding.sizes), None, ["data"]
        super().__init__(self._rows.name, files_at(path, "path"), batch_size, True, names, "softmax_label")

    def _block(self, examples: Examples) -> Block:
        coding, labels = self._coding, [] if examples.labels is None else [examples.labels.astype(np.float32)]
        if isinstance(coding, TableCoding):
            ids = coding.with_buckets(examples) if self._buckets else examples.ids
            with np.errstate(over="ignore"):
                numbers = coding.scaled(examples) if self._scales else examples.values.astype(np.float32)
            return ids.astype(np.int64), numbers, *labels
        values = (coding.inputs(examples) if self._scales else examples).values
        values = np.ones(len(examples.ids), np.float32) if values is None else values.astype(np.float32)
        return Csr(values, examples.ids.astype(np.int64), examples.starts, (len(examples), len(coding.keys))), *labels

    def _blocks(self) -> Iterator[Block]:
        blocks = map(self._block, self._coding.read(self._rows, self._labels))
        for before, block in itertools.pairwise(itertools.chain([None], blocks)):
            assert block is not None
            if before is not None and len(before) != len(block):
                raise FormatError(f"only some of the files in {self._rows.name} have the column {self._label!r}")
            yield block
