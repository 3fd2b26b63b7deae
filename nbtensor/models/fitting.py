"""The one training loop, which serves the commands and the estimators.

Unless the number of epochs is given, a first model finds it by stopping early on validation rows. A second one then
takes that many epochs over all the training rows, so none is wasted, and no copy of the best weights is needed.
"""

import contextlib
import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from nbtensor.core.context import Context
from nbtensor.core.errors import MXNetError
from nbtensor.io.table.labels import RANKING, REGRESSION
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.table.shelf import in_order, shuffled
from nbtensor.io.table.table_coding import TableCoding
from nbtensor.models.dataset import Dataset, Part
from nbtensor.models.learner import Learner
from nbtensor.models.networks import batches_of, default_rank, most_rows
from nbtensor.models.recommending import pairs_of, seen_in
from nbtensor.models.resuming import Unfinished
from nbtensor.models.scoring import Scores, recall_on, scores_on
from nbtensor.models.settings import Settings
from nbtensor.models.trained import TrainedModel
from nbtensor_ops.backend import HostArray

_STEPS_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 100, 16, 2048
_LARGEST_BATCHES = {"linear": 8192, RANKING: 512}  # a ranking compares each row of a batch with all the others
_STEPS_WITHOUT_VALIDATION = 400
_MOST_EPOCHS = 100
_MOST_UPDATING_EPOCHS = 5  # so that a few new rows, which cannot be validated, do not outweigh all the old ones
_PATIENT_STEPS, _MOST_PATIENT_EPOCHS = 800, 6
_LEAST_GAIN = 5e-4  # as a share of the first epoch's loss
# Over all epochs. Factorizations gain the most, and their kernels, once on disk, serve every later file too.
_ROWS_TO_COMPILE, _ROWS_TO_COMPILE_FACTORIZATIONS = 10_000_000, 500_000
_MOST_VALIDATED_USERS = 5000


class Plan(NamedTuple):
    """How a run will go. `epochs` is None if validation decides."""

    batch_size: int
    epochs: int | None
    is_compiled: bool


@dataclasses.dataclass
class Progress:
    """How far a run has come, in plain values. While `epochs` is None, the first model is still searching."""

    epochs: int | None
    searched: list[float] = dataclasses.field(default_factory=list)  # the first model's training losses
    validated: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    # Within the epoch, on this rank.
    steps: int = 0
    rows: int = 0
    summed_loss: float = 0.0

    @property
    def epoch(self) -> int:
        """How many epochs the present model has finished."""
        return len(self.searched if self.epochs is None else self.losses)


class Watcher:
    """Hears how a run goes. This one does nothing about it."""

    def read(self, name: str, rows: int) -> None:
        """This rank has read so many rows of a file."""

    def planned(self, data: Dataset, settings: Settings, plan: Plan) -> None:
        """The data is ready."""

    def resumed(self, progress: Progress) -> None:
        """The run goes on from a checkpoint."""

    def stepped(self, progress: Progress, rows: int) -> None:
        """A step has been taken, in an epoch of so many rows on all ranks."""

    def ended_epoch(self, progress: Progress) -> None:
        """An epoch's losses have been added to `progress`."""


def _plan(data: Dataset, settings: Settings, ctx: Context, ranks: Ranks, jit: bool | None, is_update: bool) -> Plan:
    rows = data.training.rows
    largest = _LARGEST_BATCHES.get(RANKING if data.labels.task == RANKING else settings.model or "", _LARGEST_BATCH)
    largest = min(largest, most_rows(settings.model or "", settings.rank, data.coding, data.labels))
    size = settings.batch_size or min(largest, max(_SMALLEST_BATCH, 2 ** int(math.log2(rows / _STEPS_AN_EPOCH + 1))))
    epochs = settings.epochs
    if epochs is None and not data.validation.rows:
        epochs = min(
            _MOST_UPDATING_EPOCHS if is_update else _MOST_EPOCHS,
            math.ceil(_STEPS_WITHOUT_VALIDATION / math.ceil(rows / size)),
        )
    if jit is None:
        least_rows = _ROWS_TO_COMPILE_FACTORIZATIONS if settings.model in ("fm", "mf") else _ROWS_TO_COMPILE
        jit = rows * (epochs or 4) >= least_rows and ranks.count == 1 and ctx.device_type == "cpu"
    return Plan(size, epochs, jit)


def _is_search_over(losses: list[float], steps_an_epoch: int) -> bool:
    patience = min(_MOST_PATIENT_EPOCHS, math.ceil(_PATIENT_STEPS / steps_an_epoch))
    if len(losses) <= patience:
        return False
    gain = min(losses[:-patience]) - min(losses[-patience:])
    return len(losses) >= _MOST_EPOCHS or not gain > _LEAST_GAIN * losses[0]


class Fitting:
    """One run on a dataset, from new weights or from those of an `older` model."""

    def __init__(
        self,
        data: Dataset,
        settings: Settings,
        ctx: Context,
        ranks: Ranks,
        watcher: Watcher,
        older: TrainedModel | None = None,
        jit: bool | None = None,
    ) -> None:
        label = data.coding.columns.label if isinstance(data.coding, TableCoding) else None
        rank = settings.rank or default_rank(settings.model or "", data.labels.task)
        self.settings = settings = dataclasses.replace(settings, task=data.labels.task, rank=rank, label=label)
        self._data, self._ctx, self._ranks, self._watcher, self._older = data, ctx, ranks, watcher, older
        self.plan = _plan(data, settings, ctx, ranks, jit, older is not None)
        self.progress = Progress(self.plan.epochs)
        self._learner: Learner

    def _start_anew(self) -> None:
        vars(self).pop("_learner", None)  # before the next one's tables are made
        self._learner = Learner(self._data, self.settings, self._ctx, self._ranks, self._older, self.plan.is_compiled)

    def _seen(self, part: Part) -> tuple[HostArray, HostArray]:
        coding, older = self._data.coding, self._older
        own = np.concatenate([np.zeros((0, 2), np.int32), *(block.ids for block in in_order(part.blocks))])
        pairs = self._ranks.rows(own)
        if older is not None and older.seen is not None and isinstance(older.coding, TableCoding):
            assert isinstance(coding, TableCoding)
            rows = coding.rows_of(older.coding)[pairs_of(older.seen) + np.array([0, older.coding.sizes[0]])]
            pairs = np.concatenate([pairs, rows - [0, coding.sizes[0]]])
        return seen_in(pairs, coding.sizes)

    def _epoch(self, part: Part, unfinished: Unfinished | None) -> float:
        """Finish the present epoch, and return its mean loss."""
        progress, ranks, learner = self.progress, self._ranks, self._learner
        random = np.random.default_rng([self.settings.seed or 0, ranks.index, progress.epoch, 1])
        batches = batches_of(shuffled(part.blocks, random), math.ceil(self.plan.batch_size / ranks.count))
        for batch in itertools.islice(batches, progress.steps, None):
            progress.summed_loss += learner.step(batch)
            progress.steps, progress.rows = progress.steps + 1, progress.rows + len(batch)
            if not math.isfinite(progress.summed_loss):
                raise MXNetError("the training diverged; try a smaller learning rate")
            self._watcher.stepped(progress, part.rows)
            if unfinished is not None and ranks.count == 1:
                unfinished.save_if_due(learner.trainer, vars(progress))
        loss = sum(ranks.values(progress.summed_loss)) / part.rows
        progress.steps, progress.rows, progress.summed_loss = 0, 0, 0.0
        return 2 * loss if self._data.labels.task == REGRESSION else loss

    def _validation_loss(self) -> float:
        model, data = self._learner.model, self._data
        if model.task != RANKING:
            return scores_on(model, data.validation.blocks, self._ranks).loss
        model.seen = model.seen or self._seen(data.fitting)
        return recall_on(model, data.validation_keys, self._ranks, _MOST_VALIDATED_USERS).loss

    def _advance(self, unfinished: Unfinished | None) -> None:
        progress, data = self.progress, self._data
        if progress.epochs is not None:
            progress.losses.append(self._epoch(data.training, unfinished))
        else:
            progress.searched.append(self._epoch(data.fitting, unfinished))
            progress.validated.append(self._validation_loss())
        self._watcher.ended_epoch(progress)
        steps = math.ceil(data.fitting.rows / self.plan.batch_size)
        if progress.epochs is None and _is_search_over(progress.validated, steps):
            progress.epochs = int(np.argmin(progress.validated)) + 1
            self._start_anew()
        elif unfinished is not None:
            unfinished.save_if_due(self._learner.trainer, vars(progress))

    def run(self, unfinished: Unfinished | None = None) -> TrainedModel:
        """Train, from the checkpoint of `unfinished` if that is this run's."""
        with self._ctx:
            self._start_anew()
            self._watcher.planned(self._data, self.settings, self.plan)
            if unfinished is not None and unfinished.exists():
                if (saved := unfinished.resume(self._learner.trainer)) is None:
                    self._start_anew()
                else:
                    self.progress = Progress(**saved)
                    self._watcher.resumed(self.progress)
            with unfinished.saving_at_signals() if unfinished else contextlib.nullcontext():
                while len(self.progress.losses) != self.progress.epochs:
                    self._advance(unfinished)
        model = self._learner.model
        model.states = self._learner.states()
        model.seen = self._seen(self._data.training) if self.settings.model == "mf" else None
        del self._learner
        return model

    def test_scores(self, model: TrainedModel) -> Scores | None:
        """The scores on the test rows, if there are any."""
        if not self._data.test.rows:
            return None
        if model.task == RANKING:
            return recall_on(model, self._data.test_keys, self._ranks)
        return scores_on(model, self._data.test.blocks, self._ranks)
