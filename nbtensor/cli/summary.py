"""What `train` tells a person: how each column was read, how each epoch went, and the scores."""

import math
import time

from nbtensor.cli.progress import Bars, epoch_title
from nbtensor.io.table.labels import BINARY, RANKING, Labels
from nbtensor.io.table.sources import KIND_NAMES
from nbtensor.io.table.table_coding import TableCoding
from nbtensor.models.dataset import Dataset
from nbtensor.models.fitting import Plan, Progress
from nbtensor.models.scoring import RECALL, Scores
from nbtensor.models.settings import MODELS, Settings

_EPOCHS_ALL_SHOWN = 5  # after these, every tenth is
_FIGURE_NAMES = {"auc": "AUC", "logloss": "log loss", "rmse": "RMSE"}


def _shown(text: str) -> str:
    """A user's text that cannot steer the terminal."""
    return text if text.isprintable() and len(text) <= 40 else ascii(text[:40])


def _label_text(labels: Labels) -> str:
    classes = [*map(_shown, labels.classes)]
    if labels.task == BINARY:
        return f"the label: {classes[1]} is positive, and {classes[0]} negative"
    return f"the label: {len(classes):,} classes" if classes else "the label: a number"


def _column_lines(data: Dataset, coding: TableCoding) -> list[tuple[str, str]]:
    columns = coding.columns
    parts = {
        columns.label: _label_text(data.labels),
        columns.weight: "the weight",
        columns.time: "the time of the split",
    }
    for name, size in zip(columns.categorical, coding.sizes, strict=False):
        parts[name] = f"{size - 1:,} categor{'y' if size == 2 else 'ies'}"
    for name, size, (*_, mean, _) in zip(columns.numeric, coding.numbers.sizes, coding.numbers.scalings, strict=True):
        parts[name] = f"numbers around {mean:,.6g}, in {size - 1} bucket{'s' * (size > 2)}"
    return [(_shown(name) or "(no name)", parts.get(name, "ignored")) for name in columns.names]


def _print_table(lines: list[tuple[str, str]]) -> None:
    from tabulate import tabulate  # slow to import

    print(*(f"  {line}" for line in tabulate(lines, tablefmt="plain", disable_numparse=True).splitlines()), sep="\n")


class Summary(Bars):
    """Prints to standard output as the run goes."""

    def planned(self, data: Dataset, settings: Settings, plan: Plan) -> None:
        super().planned(data, settings, plan)
        self._task, self._started, coding = data.labels.task, time.perf_counter(), data.coding
        print(f"{data.training.rows:,} training rows and {data.test.rows:,} test rows of {KIND_NAMES[coding.kind]}")
        if isinstance(coding, TableCoding):
            _print_table(_column_lines(data, coding))
        else:
            fields = f" in {len(coding.sizes):,} fields" * (len(coding.sizes) > 1)
            print(f"  {_label_text(data.labels)}\n  {len(coding.keys):,} features{fields}")
        rank = f" of rank {settings.rank}" * bool(settings.rank)
        spread = f", in {self._ranks.count} ranks" * (self._ranks.count > 1)
        print(f"\n{self._task}: {MODELS[settings.model or '']}{rank}, in batches of {plan.batch_size:,}{spread}")
        if plan.epochs is None:
            print(f"searching for the best number of epochs, with {data.validation.rows:,} rows for validation")

    def resumed(self, progress: Progress) -> None:
        print(f"resuming in {epoch_title(progress, progress.epoch + 1)}, after {progress.steps:,} steps")

    def ended_epoch(self, progress: Progress) -> None:
        super().ended_epoch(progress)
        if progress.epoch > _EPOCHS_ALL_SHOWN and progress.epoch % 10 and progress.epoch != progress.epochs:
            return
        losses = f"training loss {(progress.losses or progress.searched)[-1]:.4f}"
        if progress.epochs is None:
            last = progress.validated[-1]
            losses += f"  validation {f'{RECALL} {1 - last:.4f}' if self._task == RANKING else f'loss {last:.4f}'}"
        print(f"  {epoch_title(progress, progress.epoch):<10} {losses}  {time.perf_counter() - self._started:.1f} s")


def print_scores(data: Dataset, scores: Scores | None, folder: str | None) -> None:
    """The last lines of a run."""
    if scores is not None:
        print(f"\non the {data.test.rows:,} test rows")
        for name, value in scores.figures.items():
            shown = "undefined" if math.isnan(value) else format(value, "#.4g")
            print(f"  {_FIGURE_NAMES.get(name, name):<10} {shown}")
    print(f"\nsaved in {folder}" if folder is not None else "\nthe model was not saved; to keep it, pass --save FOLDER")
