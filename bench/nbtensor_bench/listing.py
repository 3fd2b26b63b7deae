"""Name the benchmarks that `run` has."""

import argparse

from nbtensor_bench.suite.problems import BENCHMARKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `list`, which has none."""


def run(options: argparse.Namespace) -> None:
    """Print each benchmark's name and what it does."""
    for name, benchmark in BENCHMARKS.items():
        print(f"{name:<23}{benchmark.summary}")
