"""Histograms."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT64, INT64, DType, Shape, as_float, as_int, as_items
from nbtensor.core.array import T, Value
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, computing_dtype
from nbtensor_ops.backend import Buffer, HostArray
from nbtensor_ops.cpu.histograms import count_in_bins


class _Histogram(Op):
    """The bins are `bin_cnt` even ones, or lie between `edges`, or between the numbers of a second input."""

    name = "_histogram"
    input_names = ("data", "bins")
    free_inputs = follows_data = (1,)
    bin_cnt: int | None
    range: tuple[float, ...] | None
    edges: tuple[float, ...] | None

    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in super().attributes().items() if value is not None}

    def output_names(self) -> tuple[str, ...]:
        return "output0", "output1"

    def infer_shape(self, x: Spec, *given: Spec) -> list[Shape]:
        shape = given[0].shape if given else (len(self.edges or ()) if self.bin_cnt is None else self.bin_cnt + 1,)
        if len(shape) != 1 or shape[0] < 2:
            raise InvalidArgument("bins must be a count of at least 1, or a vector of at least 2 edges")
        return [(shape[0] - 1,), shape]

    def infer_dtype(self, x: DType, *given: DType) -> list[DType]:
        return [INT64, given[0] if given else x if x.kind == "f" else FLOAT64]

    def _even_edges(self, x: HostArray, bins: int) -> HostArray:
        low, high = self.range or ((float(x.min()), float(x.max())) if x.size else (0, 1))
        if not (np.isfinite([low, high]).all() and low <= high):
            whose = "range" if self.range else "the range of the data"
            raise InvalidArgument(f"{self.name}: {whose} must be finite and ascend, but is {low} to {high}")
        margin = 0.5 * (low == high)
        return np.linspace(low - margin, high + margin, bins + 1)

    @kernel()
    def on_host(self, plan: Plan, data: Buffer, *given: Buffer) -> list[Buffer]:
        backend, x = plan.backend, plan.backend.to_host(data)
        if given:
            edges = backend.to_host(given[0])
        else:
            edges = np.array(self.edges) if self.bin_cnt is None else self._even_edges(x, self.bin_cnt)
            edges = edges.astype(computing_dtype(plan.outputs[1].dtype))
        if not (edges[:-1] <= edges[1:]).all():
            raise InvalidArgument(f"{self.name}: the edges of the bins must ascend, but are {edges}")
        dtype = np.result_type(x.dtype, edges.dtype, np.float32)
        counts = count_in_bins(x.astype(dtype, copy=False), edges.astype(dtype, copy=False))
        return [backend.from_host(counts, INT64), backend.from_host(edges, plan.outputs[1].dtype)]


def _numbers(values: Any, what: str) -> tuple[float, ...] | None:
    return None if values is None else tuple(as_float(value, what) for value in as_items(values))


@builds("_histogram")
def _histogram(
    data: Any, bins: Any = None, bin_cnt: Any = None, range: Any = None, edges: Any = None, **common: Unpack[Common]
) -> Any:
    count = None if bin_cnt is None else as_int(bin_cnt, "bins")
    op = _Histogram(bin_cnt=count, range=_numbers(range, "range"), edges=_numbers(edges, "bins"))
    if [bins is None, count is None, edges is None].count(False) != 1:
        raise InvalidArgument("_histogram: needs either a count of bins or their edges")
    if op.range is not None and (count is None or len(op.range) != 2):
        raise InvalidArgument(f"_histogram: range must be two numbers, beside a count of bins, but is {op.range}")
    return apply(op, (data,) if bins is None else (data, bins), common)


def histogram(
    a: T = OMITTED, bins: int | Sequence[float] | T = 10, range: Sequence[float] | None = None, **kwargs: Unpack[Common]
) -> Any:
    """The int64 count of the elements in each bin, and the edges of the bins. Only the last includes its upper edge.

    `bins` is the ascending edges, or a number of even bins over `range`, which by default is that of the data.
    Elements outside the bins, and NaN, are not counted.
    """
    form = "bins" if isinstance(bins, Value) else "edges" if np.ndim(bins) else "bin_cnt"
    return _histogram(a, range=range, **{form: bins}, **kwargs)
