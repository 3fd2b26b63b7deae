"""Times one benchmark in one library, in a process of its own."""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from nbtensor_bench.suite import with_mxnet_api
from nbtensor_bench.suite.problems import BATCHES, BENCHMARKS, Data, Problem, Step, fingerprint

_FEWEST_STEPS = 5


def _scipy_step(problem: Problem, transposed: bool) -> Step:
    (features,), ((graph,),) = problem.weights, problem.batches

    def step(number: int) -> Callable[[], float]:
        product = (graph.T if transposed else graph) @ features
        return lambda: fingerprint(product)

    return step


def _build(library: str, name: str, problem: Problem, device: str) -> Step:
    if library == "scipy":
        return _scipy_step(problem, name == "csr_t_dot")
    if library in ("torch", "fbgemm"):
        from nbtensor_bench.suite import with_torch

        steps: Any = (with_torch.Steps if library == "torch" else with_torch.FbgemmSteps)(problem, device)
    else:
        steps = with_mxnet_api.Steps(importlib.import_module(library), problem, device)
    return getattr(steps, name)()


def _stopwatch(library: str, device: str) -> Callable[[Callable[[], Any]], float]:
    """A function that gives the milliseconds that a call takes: on a GPU, between two events."""

    def by_clock(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)

    def by_events(call: Callable[[], Any]) -> float:
        start, stop = (cuda.Event(enable_timing=True) if is_torch else cuda.Event() for _ in range(2))
        start.record()
        call()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop) if is_torch else cuda.get_elapsed_time(start, stop))

    # MXNet's steps wait for the device, and the simulator's kernels have finished when they return.
    is_torch = library in ("torch", "fbgemm")
    if device == "cpu" or not (is_torch or "cupy" in sys.modules):
        return by_clock
    cuda = sys.modules["torch" if is_torch else "cupy"].cuda
    return by_events


def _bandwidth(request: dict[str, Any]) -> dict[str, float]:
    """Bytes read and written per second by a copy that is too large for any cache."""
    elements = max(2**10, int(2**25 * min(1, request["size"])))
    if request["device"] == "gpu":
        import nbtensor as mx

        source, target = (mx.nd.ones(elements, mx.gpu(), "float64") for _ in range(2))
        best = min(_stopwatch("nbtensor", "gpu")(lambda: source.copyto(target).wait_to_read()) for _ in range(5))
    else:
        halves = [np.array_split(np.ones(elements), request["threads"]) for _ in range(2)]
        with ThreadPoolExecutor(request["threads"]) as pool:
            best = min(_stopwatch("numpy", "cpu")(lambda: list(pool.map(np.copyto, *halves))) for _ in range(5))
    return {"bytes_per_second": 16e3 * elements / best}


def measure(request: dict[str, Any]) -> dict[str, float]:
    """The result after a fixed number of steps, and then the median time of a step."""
    if request["name"] == "bandwidth":
        return _bandwidth(request)
    problem = BENCHMARKS[request["name"]].problem(Data(request["size"], request["dtype"]))
    step = _build(request["library"], request["name"], problem, request["device"])
    for number in range(2 * min(BATCHES, len(problem.batches))):
        result = step(number)
    outcome, stopwatch = result(), _stopwatch(request["library"], request["device"])
    times: list[float] = []
    while len(times) < _FEWEST_STEPS or sum(times) < 1e3 * request["seconds"]:
        times.append(stopwatch(lambda: step(len(times))))
    return {"ms": statistics.median(times), "result": outcome, "traffic": problem.traffic}


def main(request: str) -> None:
    """Answer a JSON request with a last line of JSON."""
    print("\n" + json.dumps(measure(json.loads(request))))
