"""Measure a training step on a sharded table: its time, the bytes sent, and each rank's peak memory.

python tools/distributed_step.py
mpiexec -n 4 python tools/distributed_step.py --save table.params
"""

import argparse
import os
import resource
import time

import numpy as np

import nbtensor as mx
from nbtensor import gluon, nd

WARM_UP_STEPS = 3


def parse_options() -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=8_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--ids", type=int, default=4096, help="lookups a step, on each rank")
    parser.add_argument("--distinct", action="store_true", help="uniform ids without repeats, instead of skewed ones")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--optimizer", default="sgd")
    parser.add_argument("--save", metavar="FILE", help="also save the table there, and then delete the file")
    return parser.parse_args()


def draw_ids(random: np.random.Generator, options: argparse.Namespace) -> np.ndarray:
    """One batch. Skewed ids have a log-uniform popularity."""
    if options.distinct:
        return random.choice(options.rows, options.ids, replace=False)
    return (options.rows ** random.random(options.ids)).astype(np.int64) - 1


def main() -> None:
    """Train, and print a line for each rank."""
    options, store = parse_options(), mx.kv.create("dist_sync")
    table = gluon.contrib.nn.SparseEmbedding(options.rows, options.width)
    table.initialize(mx.init.Normal(0.1))
    trainer = gluon.Trainer(table.collect_params(), options.optimizer, kvstore=store)
    random, measured = np.random.default_rng(store.rank), []
    for _ in range(WARM_UP_STEPS + options.steps):
        ids = draw_ids(random, options)
        batch, started, sent = nd.array(ids, dtype="int64"), time.perf_counter(), store.bytes_sent
        with mx.autograd.record():
            loss = table(batch).square().sum()
        loss.backward()
        trainer.step(options.ids * store.num_workers)
        measured.append((time.perf_counter() - started, store.bytes_sent - sent, len(np.unique(ids))))
    if options.save:
        table.save_parameters(options.save)
        if store.rank == 0:
            os.remove(options.save)
    seconds, sent, distinct = np.median(measured[WARM_UP_STEPS:], axis=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    for rank in range(store.num_workers):
        if rank == store.rank:
            step = f"{seconds * 1e3:.2f} ms, {distinct:,.0f} distinct rows, {sent:,.0f} bytes sent"
            print(f"rank {rank} of {store.num_workers}: median step {step}; peak {peak / 1e6:,.0f} MB", flush=True)
        store.barrier()


if __name__ == "__main__":
    main()
