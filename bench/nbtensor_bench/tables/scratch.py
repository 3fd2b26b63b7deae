"""The memory that a search with `topk_dot` takes, beyond its inputs."""

import ctypes
import functools
import re
from collections.abc import Callable
from pathlib import Path

import nbtensor as mx
from nbtensor import nd
from nbtensor_bench.suite import problems
from nbtensor_bench.suite.data import Data

_PROCESS = Path("/proc/self")


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"^{field}:\s*(\d+)", (_PROCESS / "status").read_text(), re.MULTILINE)[0])


def peak_growth(call: Callable[[], object]) -> int:
    """By how many bytes the resident memory rises during a call, at its peak."""
    # Idle memory goes back to the system first, or the call could use it unnoticed.
    mx.cpu().empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    (_PROCESS / "clear_refs").write_text("5")  # forgets the peak so far
    before = _status_bytes("VmRSS")
    call()
    return max(0, _status_bytes("VmHWM") - before)


def retrieval_scratch(size: float) -> dict[str, float]:
    """The peak growth in a search of the `retrieval` benchmark, beside the size of all its scores."""
    problem = problems.BENCHMARKS["retrieval"].problem(Data(size, "float32"))
    (table,), ((vectors, matrix),) = problem.weights, problem.batches
    items, queries, seen = nd.array(table), nd.array(vectors), nd.sparse.csr_matrix(matrix)
    search = functools.partial(nd.topk_dot, queries, items, problems.RETRIEVED, exclude=seen)
    search()  # loads the kernels
    return {"scratch_bytes": peak_growth(search), "all_scores_bytes": len(queries) * len(items) * table.itemsize}
