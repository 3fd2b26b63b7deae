"""Times benchmarks in one library, in a process of its own."""

import gc
import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from nbtensor_bench.suite import operator_steps, with_mxnet_api
from nbtensor_bench.suite.data import Data, Problem, Step, in_turn
from nbtensor_bench.suite.problems import BENCHMARKS
from nbtensor_bench.tables import measures

_FEWEST_STEPS = 5


def build(problem: Problem, request: dict[str, Any]) -> Step:
    """The step of the benchmark and library that `request` names."""
    library, name, device = request["library"], request["name"], request["device"]
    if library == "scipy":
        (features,) = problem.weights
        return in_turn(
            lambda graph: (graph.T if name == "csr_t_dot" else graph) @ features, problem.batches, np.asarray
        )
    if name == "pytorch_model" and library != "fbgemm":
        from nbtensor_bench.suite import with_torch_layers

        steps: Any = (with_torch_layers.Steps if library == "torch" else with_torch_layers.OurSteps)(problem, device)
    elif library in ("torch", "inductor"):
        from nbtensor_bench.suite import with_torch

        steps = (with_torch.Steps if library == "torch" else with_torch.CompiledSteps)(problem, device)
    elif library == "fbgemm":
        from nbtensor_bench.suite import with_fbgemm

        steps = with_fbgemm.Steps(problem, device)
    elif library == "jax":
        from nbtensor_bench.suite import with_jax

        steps = with_jax.Steps(problem, request["dtype"])
    elif library == "onnxruntime":
        from nbtensor_bench.suite import with_onnxruntime

        steps = with_onnxruntime.Steps(problem, request["threads"])
    elif library == "implicit":
        from nbtensor_bench.suite import with_implicit

        steps = with_implicit.Steps(problem, request["threads"])
    elif library == "compiled":
        steps = with_mxnet_api.CompiledSteps(importlib.import_module("nbtensor"), problem, device)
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
    is_torch = library in ("torch", "inductor", "fbgemm")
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


def _median_ms(step: Callable[[int], Any], seconds: float, request: dict[str, Any]) -> float:
    stopwatch, total = _stopwatch(request["library"], request["device"]), 0.0
    times: list[float] = []
    while len(times) < _FEWEST_STEPS or total < 1e3 * seconds:
        times.append(stopwatch(lambda: step(len(times))))
        total += times[-1]
    return statistics.median(times)


def measure(request: dict[str, Any]) -> dict[str, Any]:
    """The result and the median time of a benchmark or of a line of the operator sweep, or a measure's figures."""
    name, data = request["name"], Data(request["size"], request["dtype"])
    if name == "bandwidth":
        return _bandwidth(request)
    if name in measures.MEASURES:
        return measures.take(name, request["size"], request["seconds"])
    if name not in BENCHMARKS:
        call, signatures = operator_steps.prepare(name, request["library"], data, request["device"])
        return {"ms": _median_ms(lambda _: call(), request["seconds"] / 10, request), "result": signatures}
    problem = BENCHMARKS[name].problem(data)
    step = build(problem, request)
    # The loss on a batch that the model has seen before shows whether the updates were right.
    for number in range(len(problem.batches) + 2):
        result = step(number)
    outcome = problem.judge(result())
    return {"ms": _median_ms(step, request["seconds"], request), "result": outcome, "traffic": problem.traffic}


def main() -> None:
    """Answer each line of JSON on the standard input with one on the standard output."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print too
        for request in sys.stdin:
            answer = measure(json.loads(request))
            gc.collect()  # before answering, so that the next library has the memory and the cores
            print(json.dumps(answer), file=answers, flush=True)
