"""Compare a GPU's operators and training steps with the CPU's, and print a report."""

import argparse
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np

import nbtensor as mx
from nbtensor_bench import info
from nbtensor_bench.check_cases import CASES, Case, Inputs

# The error allowed, as a share of an array's largest magnitude. Other dtypes must be equal.
_TOLERANCES = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-10}
_LONGEST_ERROR = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The device, and which checks to run."""
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the checks whose names hold one of these")
    parser.add_argument("--device", choices=["gpu"], default="gpu", help="what to compare with the CPU (default: gpu)")


def _device_facts(is_simulated: bool) -> dict[str, str]:
    if is_simulated:
        return {"device": "Numba's CUDA simulator, which is not a GPU"}
    import cupy

    properties, driver = cupy.cuda.runtime.getDeviceProperties(0), cupy.cuda.runtime.driverGetVersion()
    return {
        "device": f"{properties['name'].decode()}, compute capability {properties['major']}.{properties['minor']}",
        "driver": f"CUDA {driver // 1000}.{driver % 1000 // 10}",
        "CuPy": cupy.__version__,
        "numba-cuda": metadata.version("numba-cuda"),
    }


def _results(case: Case, ctx: mx.Context, is_small: bool) -> dict[str, Any]:
    mx.random.seed(0)
    with mx.nd.sparse.strict_mode():  # or an operator could pass by running on the host
        return case(Inputs(ctx, is_small))


def _difference(found: Any, expected: Any) -> str | None:
    """How an array differs from the CPU's by more than rounding, if it does."""
    kind, expected_kind = (f"{x.stype} {np.dtype(x.dtype).name} {x.shape}" for x in (found, expected))
    if kind != expected_kind:
        return f"is {kind}, and on the CPU {expected_kind}"
    if found.stype != "default" and not np.array_equal(found.indices.asnumpy(), expected.indices.asnumpy()):
        return f"stores other indices than on the CPU ({found.indices.size} against {expected.indices.size})"
    got, want = (x.asnumpy().astype("float64") for x in (found, expected))
    errors, allowed = np.abs(got - want), _TOLERANCES.get(np.dtype(found.dtype).name, 0) * np.abs(want).max(initial=0)
    if not (wrong := np.count_nonzero(~(errors <= allowed))):  # NaN is wrong too
        return None
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    return (
        f"differs in {wrong} of {errors.size} elements, by up to {errors[worst]:.3g} where {allowed:.3g} is allowed: "
        f"{got[worst]:.8g} against the CPU's {want[worst]:.8g} at {worst}"
    )


def _faults(case: Case, is_small: bool) -> Iterator[str]:
    ctx = mx.cpu()
    try:
        expected, ctx = _results(case, ctx, is_small), mx.gpu()
        for name, found in _results(case, ctx, is_small).items():
            if difference := _difference(found, expected[name]):
                yield f"{name} {difference}"
    except Exception as error:  # the driver, CuPy and the compiler each have their own, and all belong in the report
        yield f"{type(error).__name__} on {ctx}: {' '.join(str(error).split())[:_LONGEST_ERROR]}"


def run(options: argparse.Namespace) -> int:
    """Print the versions, a line for each check that fails, and the count. The status is 1 if any failed."""
    if unknown := [word for word in options.words if not any(word in name for name in CASES)]:
        raise mx.MXNetError(f"no check has {unknown[0]!r} in its name; the checks are {', '.join(CASES)}")
    names = [name for name in CASES if any(word in name for word in options.words or [""])]
    mx.gpu().empty_cache()  # opens the GPU, or raises the error that says what is missing
    from nbtensor_ops.cuda.runtime import backend  # the other commands load nothing of CUDA

    is_simulated = backend.is_simulated()
    info.run(options)
    for name, value in _device_facts(is_simulated).items():
        print(f"{name:<17}{value}")
    print(f"\nRunning {len(names)} checks. Kernels are compiled on first use, which may take some minutes.")
    failed = 0
    for name in names:
        if faults := list(_faults(CASES[name], is_simulated)):
            failed += 1
            print(f"FAILED {name}: {faults[0]}" + f" (and {len(faults) - 1} more)" * (len(faults) > 1))
    where = "on the simulator, at small sizes. No GPU was checked" if is_simulated else f"on {mx.gpu()}"
    print(f"{len(names) - failed} of {len(names)} checks agree with the CPU {where}.")
    return int(failed > 0)
