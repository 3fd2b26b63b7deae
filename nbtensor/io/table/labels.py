"""A file's labels, and the task that follows from them. A raw label is a float64 number, or the int64 key of a text."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.core.errors import FormatError
from nbtensor.io.lines import as_number, quoted
from nbtensor.io.table.ranks import Ranks
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.cells import MISSING

BINARY, MULTICLASS, REGRESSION, RANKING = TASKS = "binary", "multiclass", "regression", "ranking"
MAX_CLASSES = 1000
_STRAY_SHARE = 0.01


@dataclasses.dataclass
class Labels:
    """The `classes` in order as the training file wrote them, and the raw label of each."""

    task: str
    classes: list[str] = dataclasses.field(default_factory=list)
    raw: list[Any] = dataclasses.field(default_factory=list)
    is_text: bool = False

    def encode(self, raw: HostArray) -> HostArray:
        """The number of each label's class, or -1. Labels that have no classes stay as they are."""
        if not self.classes:
            return raw
        known = np.array(self.raw, raw.dtype)
        if len(known) == 2:  # the commonest case needs no search
            return np.float32(2) * (raw == known[1]) + (raw == known[0]) - np.float32(1)
        order = known.argsort()
        found = order[known[order].searchsorted(raw).clip(max=len(known) - 1)]
        return np.where(known[found] == raw, found, -1).astype(np.float32)

    def unknown(self, text: str) -> str:
        """Why a label that has no class is refused."""
        return f"the label {quoted(text)} is not among those of the training, which are {_listed(self.classes)}"


def absent_label(raw: HostArray) -> tuple[int, str] | None:
    """The first row whose raw label is missing or infinite, and the cause."""
    if not len(bad := np.flatnonzero(raw == MISSING if raw.dtype.kind == "i" else ~np.isfinite(raw))):
        return None
    return bad[0], "the label is infinite" if np.isinf(raw[bad[0]]) else "the row has no label"


def bad_weight(weights: HostArray) -> tuple[int, str] | None:
    """The first row whose weight cannot be used, and the cause."""
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    return (bad[0], "the weight must be a finite number from 0 up") if len(bad) else None


def _listed(texts: list[str]) -> str:
    return ", ".join(map(quoted, texts[:5])) + ", ..." * (len(texts) > 5)


class LabelTally:
    """The distinct labels of a file, up to one more than there can be classes. `stray` says where text first stood."""

    def __init__(self, name: str, task: str | None, is_text: bool = False, stray: str | None = None) -> None:
        self._name, self._task, self._is_text, self._stray = name, task, is_text, stray
        self._texts: dict[Any, str] = {}
        self._rows = self._text_rows = 0

    def _too_many(self) -> FormatError:
        cause = f"{self._name} has over {MAX_CLASSES:,} different labels, which is the limit for classes"
        return FormatError(cause + (f"; they are not all numbers, since {self._stray}" if self._stray else ""))

    def add(self, raw: HostArray, texts_of: Callable[[HostArray], list[str]]) -> None:
        """Note some labels. `texts_of` spells those at the given positions."""
        self._rows += len(raw)
        if len(self._texts) <= MAX_CLASSES and len(new := np.flatnonzero(~np.isin(raw, [*self._texts]))):
            distinct, firsts = (part[: MAX_CLASSES + 1] for part in np.unique(raw[new], return_index=True))
            self._texts.update(zip(distinct.tolist(), texts_of(new[firsts]), strict=True))
        if len(self._texts) > MAX_CLASSES and (self._is_text or self._task in (BINARY, MULTICLASS)):
            raise self._too_many()
        if self._stray:
            words = [label for label, text in self._texts.items() if as_number(text) is None]
            self._text_rows += int(np.isin(raw, words).sum())

    def labels(self, ranks: Ranks, prefers_classes: bool = False) -> Labels:
        """What all ranks have found. Unless the task was given, more than two numbers mean a regression.

        With `prefers_classes`, whole numbers are classes as long as they are few enough.
        """
        tallies = ranks.values([[*self._texts.items()], self._rows, self._text_rows])
        texts = {raw: text for found, _, _ in reversed(tallies) for raw, text in found}
        rows, text_rows = (sum(tally[at] for tally in tallies) for at in (1, 2))
        raw = sorted(texts, key=lambda label: texts[label] if self._is_text else label)
        classes, task = [texts[label] for label in raw], self._task
        if task is None and self._stray and text_rows < _STRAY_SHARE * rows and len(classes) > 2:
            raise FormatError(f"{self._stray}, but nearly all labels are numbers; if it is a class, name the task")
        if task is None:
            are_few = prefers_classes and len(raw) <= MAX_CLASSES and all(float(label).is_integer() for label in raw)
            task = BINARY if len(raw) == 2 else MULTICLASS if self._is_text or are_few else REGRESSION
        if len(raw) == 1 and not prefers_classes and self._task != REGRESSION:
            raise FormatError(f"every label in {self._name} is {_listed(classes)}, so there is nothing to learn")
        if task == REGRESSION:
            return Labels(task)
        if len(raw) > MAX_CLASSES:
            raise self._too_many()
        if task == BINARY and len(raw) > 2:
            raise FormatError(f"{self._name} has the labels {_listed(classes)}, but a binary task has two")
        return Labels(task, classes, raw, self._is_text)
