"""Train a model on a CSV, TSV, Parquet, LibSVM, libffm or Vowpal Wabbit file, and score it on other rows."""

import argparse
import hashlib
import json
import math
import os
import sys

from nbtensor.cli.output import check_not_input
from nbtensor.cli.progress import Bars
from nbtensor.cli.running import COUNT, SEED, add_device, bounded, context_of
from nbtensor.cli.summary import Summary, print_scores
from nbtensor.io.table.labels import BINARY, MULTICLASS, TASKS
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.table.sources import Source
from nbtensor.io.text import files_at
from nbtensor.models import folder
from nbtensor.models.dataset import Dataset, prepare
from nbtensor.models.fitting import Fitting
from nbtensor.models.launched import ranks_of_this_run
from nbtensor.models.resuming import Unfinished
from nbtensor.models.scoring import Scores
from nbtensor.models.settings import MAX_RANK, MODELS, Settings

_ONLY_PRINTED = {BINARY: "accuracy", MULTICLASS: "logloss"}


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("file", metavar="FILE", help="a file, plain or compressed, or a folder of files")
    add("--save", metavar="FOLDER", help="where to save the model; an interrupted run then resumes")
    add("--from", dest="older", metavar="FOLDER", help="go on from this saved model, with its settings")
    add("--json", action="store_true", help="print only the scores, as one JSON object")
    add("--plot", metavar="FILE", help="draw the learning curve and the test's curves, as PNG, SVG or PDF")
    add = parser.add_argument_group("columns").add_argument
    add("--label", metavar="COLUMN", help="what to predict (default: the first column)")
    add("--categorical", type=_names, action="extend", metavar="COLUMN,...", help="columns whose numbers are ids")
    add("--ignore", type=_names, action="extend", metavar="COLUMN,...", help="columns that are no features")
    add("--weight", metavar="COLUMN", help="how much each row counts")
    add = parser.add_argument_group("test rows").add_argument
    add("--test", metavar="FILE", help="the rows to score on (default: some are held out)")
    add("--hold-out", type=bounded(float, 0, 0.99), metavar="SHARE", help="how many to hold out (default: 0.2)")
    add("--split-by", metavar="COLUMN", help="hold out the latest rows by these numbers or dates (default: at random)")
    add = parser.add_argument_group("model").add_argument
    add("--model", choices=MODELS, help="default: linear, or mf for ranking")
    add("--task", choices=TASKS, help="default: it follows from the labels")
    add("--rank", type=bounded(int, 1, MAX_RANK), metavar="N", help="factors for each id (default: by the model)")
    add("--epochs", type=COUNT, metavar="N", help="passes over the data (default: found by stopping early)")
    add("--batch-size", type=COUNT, metavar="N", help="rows in a step (default: more for more rows)")
    add("--learning-rate", type=bounded(float, 0, 1000), metavar="RATE", help="of AdaGrad (default: 0.1)")
    add("--seed", type=SEED, metavar="N", help="of every random choice (default: 0)")
    add_device(parser)


def _unfinished(options: argparse.Namespace, settings: Settings, ranks: Ranks) -> Unfinished | None:
    """A run is the same as another if its settings are, and its files have not been touched."""
    names = [file.name for path in (options.file, options.older) if path for file in files_at(path, "FILE")]
    if options.save is None or not all(map(os.path.isfile, names)):
        return None
    files = [(os.path.abspath(name), os.path.getsize(name), os.stat(name).st_mtime_ns) for name in names]
    fingerprint = hashlib.sha256(repr([settings, files, options.test is None, ranks.count]).encode()).hexdigest()
    target = os.path.abspath(options.save)
    parent = os.path.dirname(target)
    is_beside = target != os.getcwd() and (os.access(parent, os.W_OK) or not os.path.exists(parent))
    return Unfinished(target + (".unfinished" if is_beside else "/.unfinished"), ranks.values(fingerprint)[0], ranks)


def _report(data: Dataset, scores: Scores | None) -> str:
    task, figures = data.labels.task, dict(scores.figures if scores else {})
    figures.pop(_ONLY_PRINTED.get(task, ""), None)
    counts = {"task": task, "train_rows": data.training.rows, "test_rows": data.test.rows}
    return json.dumps(counts | {name: value if math.isfinite(value) else None for name, value in figures.items()})


def run(options: argparse.Namespace) -> None:
    """Read, train, save and report."""
    ranks = ranks_of_this_run()
    ctx, settings, is_first = context_of(options.device, ranks.index), Settings.of(vars(options)), ranks.index == 0
    older = None if options.older is None else folder.load_folder(options.older, ctx, with_states=True)
    if older is not None:
        settings = settings.continuing(older.settings, has_test=options.test is not None)
    settings = settings.checked()
    if options.save is not None:
        folder.check_can_save(options.save)
    if options.plot is not None:
        from nbtensor.cli import plot  # brings in Matplotlib

        plot.check_path(options.plot)
        check_not_input(options.plot, options.file, options.test)
    source = Source.at(options.file, "FILE", likely=older.coding.kind if older else None)
    test = None if options.test is None else Source.at(options.test, "--test", likely=source.kind)
    unfinished = _unfinished(options, settings, ranks)

    with Summary(ranks) if is_first and not options.json else Bars(ranks) as watcher:
        data = prepare(source, test, settings, ranks, watcher.read, older)
        for name, place in data.strays.items() if is_first else ():
            watcher.erase()
            print(f"nbtensor: warning: the column {name!r} is read as text, since {place}", file=sys.stderr)
        fitting = Fitting(data, settings, ctx, ranks, watcher, older)
        model = fitting.run(unfinished)
    scores = fitting.test_scores(model)
    if not is_first:
        return
    if options.save is not None:
        folder.save(model, options.save)
    if unfinished is not None:
        unfinished.remove()
    if options.json:
        print(_report(data, scores))
    else:
        print_scores(data, scores, options.save)
    if options.plot is not None:
        plot.draw(model, fitting.progress, scores, options.plot)
