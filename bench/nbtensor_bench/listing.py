"""Name the benchmarks and measures that `run` has."""

import argparse

from nbtensor_bench.suite.problems import BENCHMARKS
from nbtensor_bench.tables.measures import MEASURES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `list`, which has none."""


def run(options: argparse.Namespace) -> None:
    """Print each one's name and what it does."""
    for entries in (BENCHMARKS, MEASURES):
        for name, entry in entries.items():
            print(f"{name:<23}{entry.summary}")
