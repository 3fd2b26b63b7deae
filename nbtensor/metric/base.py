"""The base of metrics, their registry, and the metrics made of other metrics or of a function."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy

from nbtensor import registry
from nbtensor.core.array import Array
from nbtensor.core.errors import InvalidArgument, OutOfRange, WrongType
from nbtensor.ndarray.conversion import as_host, is_pandas
from nbtensor_ops.backend import HostArray

Names = Sequence[str] | None
_Item = TypeVar("_Item")
_ZERO: float = numpy.float64(0)  # a Python float would take on the float16 of a NumPy number that is added to it


def check_label_shapes(labels: Any, preds: Any, wrap: bool = False, shape: bool = False) -> tuple[Any, Any]:
    """Check that the lengths, or with `shape` the shapes, agree. With `wrap`, a lone array is put in a list."""
    if wrap and not shape:
        labels, preds = as_list(labels), as_list(preds)
    sizes = (labels.shape, preds.shape) if shape else (len(labels), len(preds))
    if sizes[0] != sizes[1]:
        raise InvalidArgument(
            f"the shape of the labels, {sizes[0]}, does not match that of the predictions, {sizes[1]}"
        )
    return (as_list(labels), as_list(preds)) if wrap else (labels, preds)


def as_list(arrays: Any) -> Any:
    """A list of arrays as it is, and one array as a list."""
    return [arrays] if isinstance(arrays, Array | numpy.ndarray) or is_pandas(arrays) else arrays


def host_pairs(labels: Any, preds: Any) -> list[tuple[HostArray, HostArray]]:
    """Each label array with its prediction, in NumPy and for reading only. Empty pairs are left out."""
    pairs = zip(*check_label_shapes(labels, preds, wrap=True), strict=True)
    arrays = [(as_host(label, "a label"), as_host(pred, "a prediction")) for label, pred in pairs]
    return [(label, pred) for label, pred in arrays if label.size or pred.size]


def weighted(means: Sequence[tuple[Any, tuple[int, ...]]]) -> tuple[Any, int]:
    """A sum and a count for one batch, from the mean of each of its arrays and that array's shape.

    A batch weighs as much as it has elements. Within it each row weighs the same, so that the outputs of a model
    count equally whatever their widths, and the slices of several devices by their sizes.
    """
    count, rows = sum(math.prod(shape) for _, shape in means), [shape[0] if shape else 1 for _, shape in means]
    return sum(mean * (count * own / sum(rows)) for (mean, _), own in zip(means, rows, strict=True)), count


def _select(arrays: Mapping[str, _Item], names: Names, what: str) -> dict[str, _Item]:
    for name in names or ():
        if name not in arrays:
            raise InvalidArgument(f"the metric needs the {what} {name!r}, but there are only {list(arrays)}")
    return dict(arrays) if names is None else {name: arrays[name] for name in names}


class EvalMetric:
    """The base of metrics. A subclass's `update` adds to `sum_metric` and `num_inst`; the value is their ratio.

    `update_dict` looks only at `output_names` and `label_names`, if given. The global value
    is the one that `reset_local` does not clear.
    """

    def __init__(self, name: str, output_names: Names = None, label_names: Names = None, **kwargs: Any) -> None:
        self.name, self.output_names, self.label_names = str(name), output_names, label_names
        self._has_global_stats = kwargs.pop("has_global_stats", False)
        self._kwargs = kwargs
        self.reset()

    def __str__(self) -> str:
        return f"EvalMetric: {dict(self.get_name_value())}"

    def get_config(self) -> dict[str, Any]:
        """The arguments from which `create(**config)` makes such a metric."""
        names = {"name": self.name, "output_names": self.output_names, "label_names": self.label_names}
        return {**self._kwargs, "metric": type(self).__name__, **names}

    def update(self, labels: Any, preds: Any) -> None:
        """Add a batch: an array of labels and one of predictions, or two lists of them."""
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        """`update` with arrays by name."""
        labels, preds = _select(label, self.label_names, "label"), _select(pred, self.output_names, "output")
        self.update(list(labels.values()), list(preds.values()))

    def _add(self, terms: Sequence[tuple[Any, int]]) -> None:
        """Add pairs of a sum and a count."""
        for total, count in terms:
            self.sum_metric += total
            self.global_sum_metric += total
            self.num_inst += count
            self.global_num_inst += count

    def reset(self) -> None:
        """Forget every batch."""
        self.num_inst = self.global_num_inst = 0
        self.sum_metric = self.global_sum_metric = _ZERO

    def reset_local(self) -> None:
        """Forget every batch, except in the global value."""
        self.num_inst, self.sum_metric = 0, _ZERO

    def _value(self, total: float, count: int) -> float:
        mean = total / count if count else math.nan
        return float(mean) if isinstance(mean, float) else mean

    def get(self) -> tuple[Any, Any]:
        """The name and the value, which is NaN before any batch."""
        return self.name, self._value(self.sum_metric, self.num_inst)

    def get_global(self) -> tuple[Any, Any]:
        """`get` over all batches since `reset`."""
        if not self._has_global_stats:
            return self.get()
        return self.name, self._value(self.global_sum_metric, self.global_num_inst)

    def get_name_value(self) -> list[tuple[str, Any]]:
        """`get` as a list of pairs."""
        return _named(*self.get())

    def get_global_name_value(self) -> list[tuple[str, Any]]:
        """`get_global` as a list of pairs."""
        return _named(*self.get_global()) if self._has_global_stats else self.get_name_value()


def _named(names: Any, values: Any) -> list[tuple[str, Any]]:
    return list(zip(*[item if isinstance(item, list) else [item] for item in (names, values)], strict=False))


register = registry.get_register_func(EvalMetric, "metric")
alias = registry.get_alias_func(EvalMetric, "metric")
_create = registry.get_create_func(EvalMetric, "metric")

# Scores NumPy labels and predictions, as a value or as a sum and a count.
Scorer = Callable[[HostArray, HostArray], object]
# What `create` takes.
MetricLike = str | EvalMetric | Scorer | Mapping[str, Any] | Sequence["MetricLike"]


def create(metric: MetricLike, *args: Any, **kwargs: Any) -> Any:
    """A metric from a name, a function of NumPy labels and predictions, a config, or a list of any of these."""
    if isinstance(metric, EvalMetric) and not (args or kwargs):
        return metric
    if isinstance(metric, list | tuple):
        return CompositeEvalMetric([create(child, *args, **kwargs) for child in metric])
    if isinstance(metric, str) and metric.startswith("{"):
        metric = json.loads(metric)
    if isinstance(metric, Mapping):
        return create(**metric, **kwargs)
    if callable(metric) and not isinstance(metric, type):
        return CustomMetric(metric, *args, **kwargs)
    if not isinstance(metric, str):
        raise WrongType(f"expected a metric alone, or a name, a function or a list, not {metric!r}")
    return _create(metric, *args, **kwargs)


@register
@alias("composite")
class CompositeEvalMetric(EvalMetric):
    """Several metrics as one, whose `get` gives a list of names and a list of values."""

    def __init__(
        self,
        metrics: Sequence[MetricLike] | None = None,
        name: str = "composite",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        self.metrics: list[EvalMetric] = [create(metric) for metric in metrics or ()]
        super().__init__(name, output_names, label_names, has_global_stats=True)

    def add(self, metric: MetricLike) -> None:
        """Add anything that `create` takes."""
        self.metrics.append(create(metric))

    def get_metric(self, index: int) -> EvalMetric:
        """The metric at a position."""
        if not -len(self.metrics) <= index < len(self.metrics):
            raise OutOfRange(f"there is no metric {index} among {len(self.metrics)}")
        return self.metrics[index]

    def update(self, labels: Any, preds: Any) -> None:
        for metric in self.metrics:
            metric.update(labels, preds)

    def update_dict(self, labels: Mapping[str, Any], preds: Mapping[str, Any]) -> None:  # MXNet's names for this class
        labels, preds = _select(labels, self.label_names, "label"), _select(preds, self.output_names, "output")
        for metric in self.metrics:
            metric.update_dict(labels, preds)

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def reset_local(self) -> None:
        for metric in self.metrics:
            metric.reset_local()

    def get(self) -> tuple[Any, Any]:
        pairs = [pair for metric in self.metrics for pair in metric.get_name_value()]
        return [name for name, _ in pairs], [value for _, value in pairs]

    def get_global(self) -> tuple[Any, Any]:
        pairs = [pair for metric in self.metrics for pair in metric.get_global_name_value()]
        return [name for name, _ in pairs], [value for _, value in pairs]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"metrics": [metric.get_config() for metric in self.metrics]}


@register
class CustomMetric(EvalMetric):
    """The mean of `feval(label, pred)`, which gets NumPy arrays and returns a batch's mean, or `(sum, count)`."""

    def __init__(
        self,
        feval: Scorer,
        name: str | None = None,
        allow_extra_outputs: bool = False,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        if not callable(feval):
            raise WrongType(f"feval must be a function, not {feval!r}")
        if name is None:
            name = getattr(feval, "__name__", type(feval).__name__)
            name = f"custom({name})" if "<" in name else name
        self._feval, self._allow_extra_outputs = feval, allow_extra_outputs
        options = {"feval": feval, "allow_extra_outputs": allow_extra_outputs}
        super().__init__(name, output_names, label_names, has_global_stats=True, **options)

    def update(self, labels: Any, preds: Any) -> None:
        if self._allow_extra_outputs:
            count = min(len(as_list(labels)), len(as_list(preds)))
            labels, preds = as_list(labels)[:count], as_list(preds)[:count]
        sums: list[Any] = []
        means = []
        for label, pred in host_pairs(labels, preds):
            result = self._feval(label.copy(), pred.copy())
            if isinstance(result, tuple):
                sums.append(tuple(map(_widened, result)))
            else:
                means.append((_widened(result), (label if label.size else pred).shape))
        self._add([*sums, weighted(means)])


def _widened(number: Any) -> Any:
    """A result of a user's function, in a type that can hold a long sum."""
    if isinstance(number, numpy.generic):
        return number.item()
    return number.astype(numpy.float64) if isinstance(number, numpy.ndarray) else number


def np(numpy_feval: Scorer, name: str | None = None, allow_extra_outputs: bool = False) -> CustomMetric:
    """A CustomMetric of a function of NumPy labels and predictions."""
    return CustomMetric(numpy_feval, name, allow_extra_outputs)


class PerPair(EvalMetric):
    """A metric that is a sum and a count for each label array and its prediction."""

    def __init__(self, name: str, output_names: Names, label_names: Names, **kwargs: Any) -> None:
        super().__init__(name, output_names, label_names, has_global_stats=True, **kwargs)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        raise NotImplementedError

    def update(self, labels: Any, preds: Any) -> None:
        self._add([self._score(label, pred) for label, pred in host_pairs(labels, preds)])


class Statistics(Protocol):
    """What a metric keeps of some examples. A checkpoint saves the attributes that are plain numbers."""

    def pooled(self, other: Self) -> Self:
        """The statistics of the examples of both."""


_Statistics = TypeVar("_Statistics", bound=Statistics)


class Summarised(EvalMetric, Generic[_Statistics]):
    """A metric of statistics that are pooled over batches (`micro`), or scored batch by batch (`macro`)."""

    _of_nothing: Callable[[], _Statistics]
    _local: _Statistics
    _global: _Statistics

    def __init__(self, name: str, output_names: Names, label_names: Names, average: str, **kwargs: Any) -> None:
        if average not in ("macro", "micro"):
            raise InvalidArgument(f"average must be 'macro' or 'micro', not {average!r}")
        self.average = average
        super().__init__(name, output_names, label_names, **{"has_global_stats": True, **kwargs})

    def _statistics(self, label: HostArray, pred: HostArray) -> _Statistics:
        raise NotImplementedError

    def _score(self, statistics: _Statistics) -> float:
        raise NotImplementedError

    def _macro_terms(self, parts: list[_Statistics]) -> list[_Statistics]:
        """What `macro` takes for batches, given the statistics of each pair of arrays in one update."""
        return [_pooled(parts)]

    def update(self, labels: Any, preds: Any) -> None:
        pairs = host_pairs(labels, preds)
        if not pairs:
            return
        parts = [self._statistics(*pair) for pair in pairs]
        if self.average == "macro":
            self._add([(self._score(term), 1) for term in self._macro_terms(parts)])
            return
        self._local, self._global = _pooled([self._local, *parts]), _pooled([self._global, *parts])
        self._add([(0, sum(label.size for label, _ in pairs))])
        self.sum_metric = self._score(self._local) * self.num_inst
        self.global_sum_metric = self._score(self._global) * self.global_num_inst

    def reset(self) -> None:
        super().reset()
        self._local, self._global = self._of_nothing(), self._of_nothing()

    def reset_local(self) -> None:
        super().reset_local()
        self._local = self._of_nothing()


def _pooled(parts: list[_Statistics]) -> _Statistics:
    return functools.reduce(lambda first, second: first.pooled(second), parts)
