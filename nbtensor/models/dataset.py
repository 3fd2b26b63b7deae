"""Reading the files of a run once, into blocks that a model can take, split for training, validation and testing."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.io.table.columns import Request
from nbtensor.io.table.examples import Examples, starts_from
from nbtensor.io.table.labels import RANKING, REGRESSION, Labels
from nbtensor.io.table.numbers import Sample, centre_and_scale
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.table.shelf import Shelf, regrouped
from nbtensor.io.table.sources import Source
from nbtensor.io.table.surveys import Coding, Survey, survey_of
from nbtensor.io.table.table_survey import TableSurvey
from nbtensor.models.settings import Settings
from nbtensor.models.trained import TrainedModel
from nbtensor_ops.backend import HostArray

HELD_OUT_SHARE = 0.2
_ENOUGH_VALIDATED, _MOST_VALIDATED = 200, 200_000
_FEWEST_TO_VALIDATE = 200  # with fewer training rows, a quarter of them says too little


class Part(NamedTuple):
    """This rank's shelved blocks, and the number of rows on all ranks."""

    blocks: list[Examples]
    rows: int

    def __add__(self, other: "Part") -> "Part":  # type: ignore[override]
        return Part(self.blocks + other.blocks, self.rows + other.rows)


@dataclasses.dataclass
class Dataset:
    """Labels are class numbers, or numbers less `centre` and over `scale`, and the training weights average 1.

    In a ranking, `validation_keys` and `test_keys` have each row's user and item, whether the coding has them or not.
    """

    coding: Coding
    labels: Labels
    fitting: Part
    validation: Part
    test: Part
    centre: float
    scale: float
    class_shares: HostArray
    strays: dict[str, str]
    validation_keys: HostArray
    test_keys: HostArray

    @property
    def training(self) -> Part:
        """All the rows that the final model learns from."""
        return self.fitting + self.validation


def _shelved(
    shelf: Shelf, blocks: Iterator[Examples], on_rows: Callable[[int], None], seed: list[int] | None = None
) -> list[Examples]:
    """With a `seed`, the rows of each block are put in a random order."""
    kept, rows, random = [], 0, np.random.default_rng(seed or 0)
    for block in regrouped(blocks):
        kept.append(shelf.put(block.take(random.permutation(len(block))) if seed else block))
        on_rows(rows := rows + len(block))
    return kept


def _first_held_out_time(blocks: list[Examples], share: float, settings: Settings, ranks: Ranks) -> float:
    """Rows of one time stay together, so the share is as near as their ties allow."""
    sample = Sample(1, settings.seed or 0)
    for block in blocks:
        sample.add(block.times[:][:, None])
    times, counts = np.unique_counts(ranks.rows(sample.rows()))
    if len(times) < 2:
        raise FormatError(f"every row has the same {settings.split_by!r}, so the rows cannot be split by it")
    later = 1 - counts.cumsum()[:-1] / counts.sum()
    return float(times[1 + np.abs(later - share).argmin()])


def _dealt(counts: list[int], share: float) -> list[int]:
    """How many of each count to take, so that together they make up the share."""
    return np.diff((starts_from(counts) * share).round()).astype(int).tolist()


def _validated_share(rows: int) -> float:
    """A tenth of the training rows, but up to a quarter of few, and less of very many."""
    return 0 if rows < _FEWEST_TO_VALIDATE else min(max(0.1, _ENOUGH_VALIDATED / rows), 0.25, _MOST_VALIDATED / rows)


class _Split:
    """Which rows of each block are held out: the latest ones, or else the first of their random order."""

    def __init__(self, blocks: list[Examples], share: float, settings: Settings, ranks: Ranks) -> None:
        rows = sum(map(len, blocks))
        self._time = None if settings.split_by is None else _first_held_out_time(blocks, share, settings, ranks)
        if self._time is not None:
            self.held_out = [int((block.times[:] >= self._time).sum()) for block in blocks]
        else:
            self.held_out = _dealt([*map(len, blocks)], share and rows and min(max(share, 1 / rows), 1 - 1 / rows))

    def parts(self, number: int, block: Examples) -> tuple[Examples, Examples]:
        """The training rows of a shelved block, and its held-out rows."""
        if self._time is not None:
            block = block.whole().take(np.argsort(block.times[:] < self._time, kind="stable"))
        return block.span(self.held_out[number], len(block)), block.span(0, self.held_out[number])


class _Targets:
    """Finds the mean weight of the training rows, and the distribution of their labels."""

    def __init__(self, labels: Labels, seed: int) -> None:
        self._labels, self._sample = labels, Sample(2, seed)
        self._totals = np.zeros(2 + len(labels.classes))  # the rows, their weight, and that of each class

    def add(self, rows: Examples) -> None:
        weight = len(rows) if rows.weights is None else rows.weights.sum()
        self._totals[:2] += len(rows), weight
        if self._labels.classes:
            numbers = self._labels.encode(rows.labels).astype(np.int64)
            self._totals[2:] += np.bincount(numbers, rows.weights, len(self._labels.classes))
        elif self._labels.task == REGRESSION:
            pairs = np.column_stack([rows.labels, np.ones(len(rows)) if rows.weights is None else rows.weights])
            self._sample.add(pairs[pairs[:, 1] > 0])

    def settle(self, name: str, ranks: Ranks, older: TrainedModel | None) -> None:
        rows, weight, *classes = ranks.rows(self._totals[None]).sum(axis=0)
        if not 0 < weight < np.inf:
            raise FormatError(f"the weights of the training rows in {name} add up to {weight:g}")
        self.mean_weight = weight / rows
        self.class_shares = (np.array(classes) / self.mean_weight + 0.5) / (rows + 0.5 * len(classes))
        sample = ranks.rows(self._sample.rows())
        self.centre, self.scale = centre_and_scale(*sample.T) if len(sample) else (0.0, 1.0)
        if older is not None:
            self.centre, self.scale = older.centre, older.scale

    def encoded(self, rows: Examples) -> Examples:
        labels = None if rows.labels is None else self._labels.encode(rows.labels)
        if self._labels.task == REGRESSION:
            labels = ((rows.labels - self.centre) / self.scale).astype(np.float32)
        weights = rows.weights if rows.weights is not None or self.mean_weight == 1 else np.ones(len(rows))
        weights = None if weights is None else (weights / self.mean_weight).astype(np.float32)
        return dataclasses.replace(rows, labels=labels, weights=weights, times=None)


def _read(
    survey: Survey, source: Source, test: Source | None, ranks: Ranks, seed: int, on_rows: Callable[[str, int], None]
) -> tuple[list[Examples], list[Examples]]:
    """The blocks of both files, with provisional ids."""

    def collect(blocks: Iterator[Examples]) -> tuple[Shelf, list[Examples]]:
        shelf = Shelf()
        return shelf, _shelved(shelf, blocks, functools.partial(on_rows, source.name), [seed, ranks.index])

    def check_has_rows(blocks: list[Examples], name: str) -> None:
        if not any(ranks.values(len(blocks))):
            raise FormatError(f"{name} holds no rows")

    shelf, training = survey.read_training(collect)
    check_has_rows(training, source.name)
    if test is None:
        return training, []
    report = functools.partial(on_rows, test.name)
    testing = ranks.together("reading", lambda: _shelved(shelf, survey.read_test(test), report))
    check_has_rows(testing, test.name)
    return training, testing


def prepare(
    source: Source,
    test: Source | None,
    settings: Settings,
    ranks: Ranks,
    on_rows: Callable[[str, int], None],
    older: TrainedModel | None = None,
    has_two_zeros: bool = False,
) -> Dataset:
    """Read and split the rows. `on_rows` hears how many rows of which file this rank has read."""
    if test is not None and (settings.split_by is not None or settings.hold_out):
        raise InvalidArgument("with a test file no rows are held out, so there is no share or time to split by")
    is_ranking, seed = settings.task == RANKING, settings.seed or 0
    named = settings.label, settings.categorical or (), settings.ignore or (), settings.weight, settings.split_by
    request = Request(*named, not is_ranking, settings.model == "mf", has_two_zeros, sorts_features=True)
    known = (older.coding, older.labels) if older else (None, None)
    survey = survey_of(source, request, settings.task, ranks, seed, *known)
    blocks, test_blocks = _read(survey, source, test, ranks, seed, on_rows)
    assert survey.labels is not None

    share = 0.0 if test is not None else HELD_OUT_SHARE if settings.hold_out is None else settings.hold_out
    split, targets = _Split(blocks, share, settings, ranks), _Targets(survey.labels, seed)
    for number, block in enumerate(blocks):
        rows = split.parts(number, block)[0]
        survey.note_used(rows)
        targets.add(rows)
    targets.settle(source.name, ranks, older)
    coding = survey.coding()

    counts = [len(block) - held for block, held in zip(blocks, split.held_out, strict=True)]
    total = sum(ranks.values(sum(counts)))
    validated = _dealt(counts, _validated_share(total) if settings.epochs is None else 0)
    shelf, parts = Shelf(), [list[Examples]() for _ in range(3)]
    keys = [[np.zeros((0, 2), np.int64)] for _ in parts]

    def keep(part: int, rows: Examples) -> None:
        if is_ranking and part and isinstance(survey, TableSurvey):
            keys[part].append(survey.keys(rows))
        if len(rows):
            parts[part].append(shelf.put(targets.encoded(coding.inputs(survey.renumbered(rows)))))

    for number, count in enumerate(validated):
        (rows, held_out), blocks[number] = split.parts(number, blocks[number]), Examples(())  # which frees its memory
        for part, chosen in enumerate((rows.span(count, len(rows)), rows.span(0, count), held_out)):
            keep(part, chosen)
    while test_blocks:
        keep(2, test_blocks.pop(0).whole())
    fitting, validation, testing = (Part(part, sum(ranks.values(sum(map(len, part))))) for part in parts)
    validation_keys, test_keys = (ranks.rows(np.concatenate(part)) for part in keys[1:])
    return Dataset(
        coding, survey.labels, fitting, validation, testing, targets.centre, targets.scale, targets.class_shares,
        survey.strays, validation_keys, test_keys,
    )  # fmt: skip
