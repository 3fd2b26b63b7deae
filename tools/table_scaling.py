"""Time `nbtensor train` and `predict` on made-up CSV files of clicks, and print their peak memory.

python tools/table_scaling.py 1000000 10000000    # the larger file takes 2 GB in the temporary folder
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_CATEGORIES = [10, 30, 100, 1000, 10_000, 400_000] * 2 + [7, 24, 50, 200, 1000, 5000, 20_000, 150_000]
_NUMERIC_COLUMNS, _ROWS_AT_ONCE = 6, 500_000


def write_clicks(path: Path, rows: int) -> None:
    """Each of 20 text columns has a few common categories and many rare ones, and each sways the click."""
    import numpy as np
    import pyarrow.csv

    random = np.random.default_rng(0)
    effects = [random.normal(0, 0.2, size) for size in _CATEGORIES]
    names = [pyarrow.array([f"{name:08x}" for name in random.integers(2**32, size=size)]) for size in _CATEGORIES]
    with path.open("wb") as file:
        for start in range(0, rows, _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, rows - start)
            ids = [(size ** random.random(count)).astype(int) - 1 for size in _CATEGORIES]
            numbers = random.lognormal(2, 1, (_NUMERIC_COLUMNS, count)).round(1)
            score = sum(map(np.take, effects, ids)) + np.log1p(numbers[0]) / 2 - 2.5
            columns = [(score > random.logistic(size=count)) * 1, *numbers, *map(pyarrow.Array.take, names, ids)]
            table = pyarrow.table(columns, [f"column{at}" for at in range(len(columns))])
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none"))


def measured(*arguments: str | Path) -> str:
    """The time and the peak memory of one command."""
    started = time.perf_counter()
    child = subprocess.Popen([Path(sys.executable).with_name("nbtensor"), *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"nbtensor {arguments[0]} failed")
    return f"{arguments[0]} {time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    """Measure each number of rows that the command line names."""
    for rows in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as name:
            clicks, model = Path(name, "clicks.csv"), Path(name, "model")
            # A child's peak starts from its parent's size, so this process stays small.
            writer = multiprocessing.Process(target=write_clicks, args=(clicks, rows))
            writer.start()
            writer.join()
            figures = measured("train", clicks, "--save", model), measured("predict", model, clicks)
            print(f"{rows:,} rows", *figures, f"model {(model / 'arrays.npz').stat().st_size / 2**20:.0f} MB", sep="; ")


if __name__ == "__main__":
    main()
