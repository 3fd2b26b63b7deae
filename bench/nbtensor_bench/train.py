"""Time `nbtensor train` on a two-class LibSVM file, or on built-in click data, and score it on held-out examples."""

import argparse
import contextlib
import dataclasses
import io
import math
import time

import numpy as np

from nbtensor import MXNetError
from nbtensor.cli.progress import Bars, epoch_title
from nbtensor.cli.running import COUNT, SEED, add_device, bounded, context_of
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.table.sources import Source
from nbtensor.io.table.sparse_rows import LIBSVM, Matrix
from nbtensor.models.dataset import Dataset, prepare
from nbtensor.models.fitting import Fitting, Plan, Progress
from nbtensor.models.launched import ranks_of_this_run
from nbtensor.models.scoring import Scores
from nbtensor.models.settings import MAX_RANK, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add, models = parser.add_argument, ("linear", "fm")
    add("file", nargs="?", metavar="FILE", help="LibSVM file, plain or compressed (default: synthetic clicks)")
    add("--test", metavar="FILE", help="LibSVM file to score on (default: a random fifth of the examples)")
    add("--model", choices=models, default="linear", help="logistic regression (default) or a factorization machine")
    add_device(parser)
    add("--epochs", type=COUNT, metavar="N", help="passes over the data (default: 1 to 10, fewer for more examples)")
    add("--batch-size", type=COUNT, metavar="N", help="examples a step (default: 16 to 8192, more for more examples)")
    add("--learning-rate", type=bounded(float, 0, 1000), default=0.1, metavar="RATE", help="of AdaGrad (default: 0.1)")
    add("--rank", type=bounded(int, 1, MAX_RANK), metavar="N", help="factors a feature, for fm (default: 8)")
    add("--jit", action=argparse.BooleanOptionalAction, help="compile the step (default: for a long run on one CPU)")
    add("--seed", type=SEED, default=0, metavar="N", help="of every random choice (default: 0)")


class _Timer(Bars):
    """Prints each epoch, and keeps the `seconds` that they have taken."""

    def planned(self, data: Dataset, settings: Settings, plan: Plan) -> None:
        super().planned(data, settings, plan)
        self._started = time.perf_counter()

    def ended_epoch(self, progress: Progress) -> None:
        super().ended_epoch(progress)
        self.seconds = time.perf_counter() - self._started
        print(f"{epoch_title(progress, progress.epoch)}  training loss {progress.losses[-1]:.4f}  {self.seconds:.1f} s")


def _check(options: argparse.Namespace, ranks: Ranks) -> None:
    if options.test is not None and options.file is None:
        raise MXNetError("--test needs a training FILE; the built-in data has its own held-out examples")
    if options.rank is not None and options.model != "fm":
        raise MXNetError("--rank applies only to --model fm")
    if options.jit and ranks.count > 1:
        raise MXNetError("--jit needs a single process, since a step that sums over ranks cannot be compiled")


def _read(options: argparse.Namespace, settings: Settings, ranks: Ranks, timer: _Timer) -> Dataset:
    if options.file is None:
        from nbtensor_bench.clicks import synthetic_clicks  # SciPy would slow down the other commands

        matrix, labels = synthetic_clicks(options.seed)
        source = Source("built-in synthetic clicks", LIBSVM, [Matrix(matrix, labels)])
        data = prepare(source, None, settings, ranks, timer.read)
        description, features = source.name, matrix.shape[1]
    else:
        test = None if options.test is None else Source.at(options.test, "--test", LIBSVM)
        data = prepare(Source.at(options.file, "FILE", LIBSVM), test, settings, ranks, timer.read, has_two_zeros=True)
        negative, positive = data.labels.raw
        description, features = f"{options.file} (labels {negative:g} and {positive:g})", sum(data.coding.sizes)
    timer.erase()
    print(f"data      {description}, {features:,} features")
    return data


def _report(scores: Scores, rate: float) -> None:
    figures, positive_share = scores.figures, np.mean(scores.actual)
    larger_share = max(positive_share, 1 - positive_share)
    print(f"\n{len(scores.actual):,} held-out examples, {larger_share:.1%} in the larger class")
    print(f"  accuracy             {figures['accuracy']:.4f}")
    print(f"  log loss             {figures['logloss']:.4f}")
    auc = "undefined for one class" if math.isnan(figures["auc"]) else format(figures["auc"], ".4f")
    print(f"  AUC                  {auc}")
    print(f"  examples per second  {rate:,.0f}")


def run(options: argparse.Namespace) -> None:
    """Read the data, train, and print the scores."""
    ranks = ranks_of_this_run()
    _check(options, ranks)
    ctx, settings = context_of(options.device, ranks.index), Settings.of(vars(options) | {"task": "binary"})
    with contextlib.redirect_stdout(io.StringIO()) if ranks.index else contextlib.nullcontext(), _Timer(ranks) as timer:
        data = _read(options, dataclasses.replace(settings, epochs=1), ranks, timer)  # so none is kept for validation
        examples = data.training.rows
        epochs = options.epochs or min(10, math.ceil(800_000 / examples))
        fitting = Fitting(data, dataclasses.replace(settings, epochs=epochs), ctx, ranks, timer, jit=options.jit)
        factorization = f"factorization machine of rank {fitting.settings.rank}"
        print(f"model     {'logistic regression' if options.model == 'linear' else factorization}")
        how = f" in {ranks.count} ranks" * (ranks.count > 1) + ", compiled" * fitting.plan.is_compiled
        print(f"training  {examples:,} examples, in batches of {fitting.plan.batch_size:,}, on {ctx}{how}\n")
        if (scores := fitting.test_scores(fitting.run())) is not None:
            _report(scores, epochs * examples / timer.seconds)
