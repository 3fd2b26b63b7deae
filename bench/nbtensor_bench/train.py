"""Train a sparse two-class model on a LibSVM file, or on built-in click data, and score it on held-out examples."""

from __future__ import annotations

import argparse
import contextlib
import io
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import nbtensor as mx
from nbtensor import nd
from nbtensor_bench import scores
from nbtensor_bench.cli import CommandError

if TYPE_CHECKING:
    from nbtensor_bench.datasets import Blocks, Dataset

_DEFAULT_RANK = 8
_STEPS_TO_REPAY_COMPILING = 5000


def _bounded(kind: Callable[[str], float], lowest: float, highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = kind(text)
        if not lowest <= value <= highest:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {highest}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in messages
    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add, count = parser.add_argument, _bounded(int, 1, 10**9)
    add("file", nargs="?", metavar="FILE", help="LibSVM file, plain or compressed (default: synthetic clicks)")
    add("--test", metavar="FILE", help="LibSVM file to score on (default: a random fifth of the examples)")
    add(
        "--model",
        choices=("linear", "fm"),
        default="linear",
        help="logistic regression (default) or a factorization machine",
    )
    add("--device", choices=("cpu", "gpu"), default="cpu", help="where to train (default: cpu)")
    add("--epochs", type=count, metavar="N", help="passes over the data (default: 1 to 10, fewer for more examples)")
    add("--batch-size", type=count, metavar="N", help="examples a step (default: 16 to 1024, more for more examples)")
    add("--learning-rate", type=_bounded(float, 0, 1000), default=0.1, metavar="RATE", help="of AdaGrad (default: 0.1)")
    add(
        "--rank", type=_bounded(int, 1, 4096), metavar="N", help=f"factors a feature, for fm (default: {_DEFAULT_RANK})"
    )
    add("--jit", action=argparse.BooleanOptionalAction, help="compile the step (default: for a long run on one CPU)")
    add("--seed", type=_bounded(int, 0, 2**32 - 1), default=0, metavar="N", help="of every random choice (default: 0)")


def _check(options: argparse.Namespace) -> None:
    if options.test is not None and options.file is None:
        raise CommandError("--test needs a training FILE; the built-in data has its own held-out examples")
    if options.rank is not None and options.model != "fm":
        raise CommandError("--rank applies only to --model fm")
    if options.device == "gpu" and not mx.num_gpus():
        raise CommandError("--device gpu needs an NVIDIA GPU and nbtensor[cuda], but no GPU can be used here")


def _store() -> Any:
    """The kvstore of all ranks under `mpiexec`, else of this process."""
    is_launched = any(os.environ.get(name, "1") != "1" for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))
    return mx.kv.create("dist_sync" if is_launched else "local")


def _progress(title: str, **options: Any) -> contextlib.AbstractContextManager[Any]:
    """A tqdm bar that is drawn only on a terminal, and erased at the end."""
    from tqdm import tqdm  # it would slow down the other commands

    columns, lines = shutil.get_terminal_size()  # left to itself, tqdm draws nothing on a terminal that gives no size
    return tqdm(desc=title, leave=False, disable=None, ncols=columns - 1, nrows=lines, **options)


def _batches(blocks: Blocks, size: int, ctx: mx.Context, shuffle: bool) -> Iterator[tuple[Any, Any]]:
    for features, labels in blocks():
        arrays = nd.sparse.csr_matrix(features, ctx=ctx), nd.array(labels[:, None], ctx)
        for batch in mx.io.NDArrayIter(*arrays, batch_size=max(1, min(size, len(labels))), shuffle=shuffle):
            x, y = batch.data[0], batch.label[0]
            yield (x[: -batch.pad], y[: -batch.pad]) if batch.pad else (x, y)


def _share(blocks: Blocks, store: Any) -> Blocks:
    """This rank's part of the examples."""
    if store.num_workers == 1:
        return blocks
    own = slice(store.rank, None, store.num_workers)
    return lambda: (block.rows(own) for block in blocks() if len(block.labels) > store.rank)


def _step_of(model: Any, trainer: Any, is_compiled: bool) -> Callable[..., Any]:
    """A function that trains on a batch and returns its summed loss."""

    def loss_of(x: Any, y: Any) -> Any:
        return nd.sum(nd.Activation(model(x) * -y, act_type="softrelu"))

    def plain(x: Any, y: Any, batch_size: int) -> Any:
        with mx.autograd.record():
            loss = loss_of(x, y)
        loss.backward()
        trainer.step(batch_size)
        return loss

    return trainer.compile(loss_of) if is_compiled else plain


def _train_epoch(
    step: Callable[..., Any], batches: Iterator[tuple[Any, Any]], title: str, examples: int, size: int, ranks: int
) -> float:
    """Take a step for each batch, and return the mean loss of this rank's examples."""
    total, seen = 0.0, 0
    with _progress(title, total=examples, unit=" examples", unit_scale=True) as bar:
        for x, y in batches:
            # The few examples of a short batch must not weigh as much as a whole one.
            loss = step(x, y, batch_size=size * ranks)
            total, seen = total + float(loss.asscalar()), seen + len(y)
            if not math.isfinite(total):
                raise CommandError("the training diverged; try a smaller --learning-rate")
            bar.set_postfix_str(f"training loss {total / seen:.4f}", refresh=False)
            bar.update(min(seen * ranks, examples) - bar.n)
    return total / max(seen, 1)


def _fit(model: Any, data: Dataset, options: argparse.Namespace, ctx: mx.Context, store: Any) -> float:
    """Train `model`, and return the examples per second."""
    examples, ranks = data.training_examples, store.num_workers
    spread = f" in {ranks} ranks" if ranks > 1 else ""
    epochs = options.epochs or min(10, math.ceil(800_000 / examples))
    size = options.batch_size or min(1024, max(16, 2 ** int(math.log2(examples / 100))))
    is_long = epochs * examples >= _STEPS_TO_REPAY_COMPILING * size and ranks == 1 and options.device == "cpu"
    model.is_compiled = is_long if options.jit is None else options.jit
    print(f"training  {examples:,} examples, in batches of {size:,}, on {ctx}{spread}", end="")
    print(", compiled\n" if model.is_compiled else "\n")
    trainer = mx.gluon.Trainer(model.collect_params(), "adagrad", {"learning_rate": options.learning_rate}, store)
    step = _step_of(model, trainer, model.is_compiled)
    own_size, started = math.ceil(min(size, examples) / ranks), time.perf_counter()
    for epoch in range(1, epochs + 1):
        title = f"epoch {epoch:>{len(str(epochs))}}/{epochs}"
        batches = _batches(_share(data.training, store), own_size, ctx, True)
        loss = _train_epoch(step, batches, title, examples, own_size, ranks)
        store.barrier()
        print(f"{title}  training loss {loss:.4f}  {time.perf_counter() - started:.1f} s")
    model.is_compiled = False
    return epochs * examples / (time.perf_counter() - started)


def _report(model: Any, data: Dataset, ctx: mx.Context, rate: float) -> None:
    pairs = [(y.asnumpy(), model(x).asnumpy()) for x, y in _batches(data.held_out, 4096, ctx, False)]
    labels, log_odds = (np.concatenate(parts).ravel() for parts in zip(*pairs, strict=True))
    auc, positive_share = scores.auc(labels, log_odds), np.mean(labels > 0)
    print(f"\n{len(labels):,} held-out examples, {max(positive_share, 1 - positive_share):.1%} in the larger class")
    print(f"  accuracy             {scores.accuracy(labels, log_odds):.4f}")
    print(f"  log loss             {scores.log_loss(labels, log_odds):.4f}")
    print(f"  AUC                  {'undefined for one class' if auc is None else format(auc, '.4f')}")
    print(f"  examples per second  {rate:,.0f}")


def run(options: argparse.Namespace) -> None:
    """Read the data, train, and print the scores."""
    _check(options)
    store = _store()
    if options.jit and store.num_workers > 1:
        raise CommandError("--jit needs a single process, since a step on sharded tables cannot be compiled")
    with contextlib.redirect_stdout(io.StringIO()) if store.rank else contextlib.nullcontext():
        _run(options, store)


def _run(options: argparse.Namespace, store: Any) -> None:
    from nbtensor_bench import datasets, models  # SciPy and Gluon would slow down the other commands

    np.random.seed(options.seed)
    mx.random.seed(options.seed)
    with _progress("preparing the data...", bar_format="{desc}"):
        if options.file is None:
            data = datasets.synthetic_clicks(options.seed)
        else:
            data = datasets.from_files(options.file, options.test, options.seed)
    print(f"data      {data.description}, {data.features:,} features")
    rank, ctx = options.rank or _DEFAULT_RANK, mx.Context(options.device)
    is_linear = options.model == "linear"
    print(f"model     {'logistic regression' if is_linear else f'factorization machine of rank {rank}'}")
    is_sharded = store.num_workers > 1
    model = (
        models.Linear(data.features, is_sharded)
        if is_linear
        else models.FactorizationMachine(data.features, rank, is_sharded)
    )
    model.initialize(ctx=ctx)
    rate = _fit(model, data, options, ctx, store)
    if store.rank == 0:
        _report(model, data, ctx, rate)
