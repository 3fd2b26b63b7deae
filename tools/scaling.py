"""Measures how start-up, step time and memory scale: the figures under "Scaling" in docs/performance.md.

    python tools/scaling.py [--torch PYTHON] [--mxnet PYTHON]

Needs Linux and an otherwise idle machine. Each figure comes from a process of its own.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.problems import BENCHMARKS
from nbtensor_bench.suite.with_mxnet_api import Steps

FIRST_GRADIENT = {
    "nbtensor": """
import nbtensor as mx
w = mx.nd.ones((1000, 16)); w.attach_grad(stype="row_sparse")
with mx.autograd.record(): y = mx.nd.Embedding(mx.nd.array([1, 5]), w, 1000, 16, sparse_grad=True)
y.backward(); w.grad.data.asnumpy()""",
    "torch": """
import torch
w = torch.ones(1000, 16, requires_grad=True)
torch.nn.functional.embedding(torch.tensor([1, 5]), w, sparse=True).sum().backward(); w.grad.coalesce()""",
}
READ_LIBSVM = """
import importlib, os, sys, time
io = importlib.import_module(sys.argv[1]).io
start = time.perf_counter()
for batch in io.LibSVMIter(data_libsvm=sys.argv[2], data_shape=(10**6,), batch_size=1024): pass
print(os.path.getsize(sys.argv[2]) / 1e6 / (time.perf_counter() - start), flush=True); os._exit(0)"""


def median_ms(step: Callable[[int], Any], count: int = 60) -> float:
    """The median time of a step, after as many to warm up."""
    times = []
    for number in range(2 * count):
        start = time.perf_counter()
        step(number)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[count:])


def median_ratio(first: Callable[[], float], second: Callable[[], float]) -> float:
    """The ratio of two timings, taken in turns so that a drift in the machine's speed cancels."""
    return statistics.median(first() / second() for _ in range(7))


def megabytes(field: str) -> float:
    """One of this process's memory figures."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def embedding_model(rows: int) -> tuple[Any, Any, Callable[[Any], None]]:
    """A hybridized table of width 32, its Adam trainer, and a function that steps on some ids."""
    table = gluon.nn.Embedding(rows, 32, sparse_grad=True)
    table.initialize()
    table.hybridize()
    trainer = gluon.Trainer(table.collect_params(), "adam")

    def step(ids: Any) -> None:
        with autograd.record():
            loss = table(nd.array(ids, dtype="int64")).square().mean()
        loss.backward()
        trainer.step(1)

    return table, trainer, step


def table_size() -> str:
    """Steps of 4,096 uniform ids on tables of two sizes."""
    times = []
    for rows in (1_000_000, 10_000_000):
        step, ids = embedding_model(rows)[2], np.random.default_rng(0).integers(0, rows, (400, 4096))
        times.append(median_ms(lambda number, step=step, ids=ids: step(ids[number]), 200))
    return f"step on 1 and 10 million rows: {times[0]:.2f} and {times[1]:.2f} ms ({times[1] / times[0]:.2f}x)"


def entries() -> str:
    """Products with ten times the rows, and so the entries, over the same columns."""
    data, lines = Data(1, "float32"), []
    for transposed in (False, True):
        timers = []
        for rows in (200_000, 20_000):
            matrix, dense = (
                nd.array(data.matrix(rows, 45_000, 32)),
                nd.array(data.dense(rows if transposed else 45_000, 64)),
            )
            timers.append(partial(median_ms, lambda _, a=matrix, b=dense, flag=transposed: nd.dot(a, b, flag), 5))
        lines.append(
            f"ten times the entries, {'csr_t_dot' if transposed else 'csr_dot'}: {median_ratio(*timers):.1f}x the time"
        )
    return "\n".join(lines)


def threads() -> str:
    """Two benchmarks on one thread and on two."""

    def timed(step: Callable[[int], Any], count: int) -> float:
        mx.set_num_threads(count)
        return median_ms(step, 16)

    lines = []
    for name in ("csr_dot", "embedding_bags"):
        step = getattr(Steps(mx, BENCHMARKS[name].problem(Data(1, "float32")), "cpu"), name)()
        gain = median_ratio(partial(timed, step, 1), partial(timed, step, 2))
        lines.append(f"two threads, {name}: {gain:.2f}x as fast as one")
    return "\n".join(lines)


def peak_memory() -> str:
    """Train on every row, save, and load into the running model."""
    rows = 4_000_000
    table, trainer, step = embedding_model(rows)
    for ids in np.array_split(np.arange(rows), 500):
        step(ids)
    with tempfile.TemporaryDirectory() as folder:
        table.save_parameters(f"{folder}/weights")
        trainer.save_states(f"{folder}/states")
        saved = megabytes("VmHWM")
        table.load_parameters(f"{folder}/weights")
        trainer.load_states(f"{folder}/states")
        step([0])
    held, loaded = 3 * rows * 32 * 4 / 1e6, megabytes("VmHWM")
    return f"{held:.0f} MB of table and state: peak {saved:.0f} MB, {loaded:.0f} MB with loading"


def growth() -> str:
    """10,000 steps, each with a batch of another size."""
    step, rng, sizes = embedding_model(10_000)[2], np.random.default_rng(0), []
    for number in range(1, 10_001):
        step(rng.integers(0, 10_000, rng.integers(1, 8000)))
        if number % 2500 == 0:
            sizes.append(f"{megabytes('VmRSS'):.0f}")
    return f"resident MB after each 2,500 steps of varying shape: {', '.join(sizes)}"


IN_OWN_PROCESS = {function.__name__: function for function in (table_size, entries, threads, peak_memory, growth)}


def compare_start_up(interpreters: dict[str, str]) -> None:
    """From a new process to its first row-sparse gradient."""
    for library, python in interpreters.items():
        command = [python, "-W", "ignore", "-c", FIRST_GRADIENT[library]]
        print(
            f"first gradient, {library}: {median_ms(lambda _, run=command: subprocess.run(run, check=True), 5):.0f} ms"
        )


def compare_reading(interpreters: dict[str, str]) -> None:
    """One pass over 90 MB of LibSVM text."""
    matrix = Data(1, "float32").matrix(2000, 10**6, 40)
    lines = [
        "1 " + " ".join(f"{j}:{value:.4f}" for j, value in zip(row.indices, row.data, strict=True)) for row in matrix
    ]
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("\n".join(lines * 90) + "\n")
        file.flush()
        commands = [[python, "-c", READ_LIBSVM, library, file.name] for library, python in interpreters.items()]
        rounds = [[float(subprocess.check_output(command)) for command in commands] for _ in range(7)]
    for library, rate in zip(interpreters, np.median(rounds, axis=0), strict=True):
        print(f"reading LibSVM, {library}: {rate:.0f} MB/s")


def main() -> None:
    """Print every figure."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--mxnet", metavar="PYTHON", help="an interpreter that has MXNet")
    parser.add_argument("--only", choices=IN_OWN_PROCESS, help="measure just this, in this process")
    options = parser.parse_args()
    if options.only:
        print(IN_OWN_PROCESS[options.only]())
        return
    compare_start_up({"nbtensor": sys.executable} | ({"torch": options.torch} if options.torch else {}))
    compare_reading({"nbtensor": sys.executable} | ({"mxnet": options.mxnet} if options.mxnet else {}))
    sys.stdout.flush()
    for name in IN_OWN_PROCESS:
        subprocess.run([sys.executable, __file__, "--only", name], check=True)


if __name__ == "__main__":
    main()
