"""Runs a case of the operator sweep in one library, and sums up its results for comparison with another's."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from nbtensor_bench.suite.data import Data, leaves
from nbtensor_bench.suite.sweep import BACKWARD, cases
from nbtensor_bench.suite.sweep.case import Case

# The error that is allowed, as a share of an array's norm.
_TOLERANCE = 2e-4
_PROBES = np.random.RandomState(1).normal(size=(3, 8191))

# One timed call, and what turns each array that it gives into NumPy or SciPy data.
Pass = tuple[Callable[[], Any], Callable[[Any], Any]]


def _in_nbtensor(mx: Any, case: Case, inputs: list[Any], device: str, draw: Callable[..., Any] | None) -> Pass:
    """`draw` makes the gradient of each output. Without it there is no backward pass."""

    def array(values: Any) -> Any:
        return mx.nd.array(values, mx.Context(device), values.dtype)

    def to_host(result: Any) -> Any:
        return result.asscipy() if result.stype == "csr" else result.asnumpy()

    arrays = list(map(array, inputs))
    if draw is None:
        return lambda: case.ours(*arrays), to_host
    heads = [array(draw(*output.shape)) for output in leaves(case.ours(*arrays))]
    variables = [x for x, values in zip(arrays, inputs, strict=True) if values.dtype.kind == "f"]
    for variable in variables:
        variable.attach_grad(stype=case.gradient)

    def both_passes() -> list[Any]:
        with mx.autograd.record():
            outputs = case.ours(*arrays)
        mx.autograd.backward(outputs, heads)
        return [variable.grad for variable in variables]

    return both_passes, to_host


def _in_torch(torch: Any, case: Case, inputs: list[Any], device: str, draw: Callable[..., Any] | None) -> Pass:
    def tensor(values: Any) -> Any:
        return torch.tensor(values, device="cuda" if device == "gpu" else "cpu")

    def to_host(result: Any) -> Any:
        return np.zeros(1) if result is None else result.detach().to_dense().cpu().numpy()

    arrays = list(map(tensor, inputs))
    if draw is None:
        return lambda: case.theirs(*arrays), to_host
    heads = [tensor(draw(*output.shape)) for output in leaves(case.theirs(*arrays))]
    variables = [x.requires_grad_() for x in arrays if x.is_floating_point()]

    def both_passes() -> list[Any]:
        for variable in variables:
            variable.grad = None
        torch.autograd.backward(case.theirs(*arrays), heads)
        # nbtensor's sparse gradients have their repeated rows summed.
        return [x.grad.coalesce() if case.gradient == "row_sparse" else x.grad for x in variables]

    return both_passes, to_host


def signature(values: Any, is_random: bool = False) -> list[float]:
    """An allowed error, and then a few numbers that two right results have in common within that error."""
    if is_random:
        spread = float(values.std(dtype=np.float64))
        return [12 * spread / values.size**0.5, float(values.mean(dtype=np.float64)), spread]
    # Random projections move by about the norm of an error, and also if right values are in wrong places.
    period = _PROBES.shape[1]
    if sparse.issparse(values):
        entries = values.tocoo()
        places, flat = entries.row.astype(np.int64) * values.shape[1] + entries.col, entries.data
        folded = np.bincount(places % period, flat, period)
    else:
        flat = np.asarray(values).ravel()
        folded = np.pad(flat, (0, -flat.size % period)).reshape(-1, period).sum(0, np.float64)
    # No BLAS here, since its threads would spin into the next timing.
    norm = np.square(flat, dtype=np.float64).sum() ** 0.5
    return [_TOLERANCE * float(norm), *(_PROBES * folded).sum(1).tolist()]


def prepare(line: str, library: str, data: Data, device: str) -> tuple[Callable[[], Any], list[list[float]]]:
    """The call to time for a line of the sweep, and the signature of each array that its first use gave."""
    module = importlib.import_module(library)
    libraries = (module if library == name else None for name in ("nbtensor", "torch"))
    case = cases(data, *libraries)[line.removesuffix(BACKWARD)]
    inputs = [make() if callable(make) else data.normal(*make) for make in case.inputs]
    if library == "scipy":
        call, to_host = (lambda: case.theirs(*inputs)), (lambda result: result)
    else:
        build = _in_torch if library == "torch" else _in_nbtensor
        call, to_host = build(module, case, inputs, device, data.normal if line.endswith(BACKWARD) else None)
    return call, [signature(to_host(result), case.is_random) for result in leaves(call())]
