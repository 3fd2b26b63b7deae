"""Giving a metric a module's last outputs and their labels, by name and without the padding."""

from typing import Any

from nbtensor.metric import CompositeEvalMetric, EvalMetric
from nbtensor.module.inputs import as_array, batch_axis


def _pairs_by_position(metric: object) -> bool:
    """Whether the metric is one of ours, which compare the first label with the first output, and so on."""
    if not isinstance(metric, EvalMetric) or not type(metric).__module__.startswith("nbtensor."):
        return False
    parts = metric.metrics if isinstance(metric, CompositeEvalMetric) else []
    return metric.label_names is None and metric.output_names is None and all(map(_pairs_by_position, parts))


def _by_name(module: Any, given: Any) -> dict[str, Any]:
    """The labels by the names that their batch gave them, or else in the order of the bound ones."""
    given = [] if given is None else given if isinstance(given, list | tuple) else [given]
    bound = [item.name for item in module._exec_group.label_shapes]
    names = bound or module._roles.label_names
    own = dict(module._named_labels)
    if names and own.keys() >= set(names) and list(map(id, given)) == list(map(id, own.values())):
        return {name: own[name] for name in (bound or own)}
    labels = enumerate(given[: len(bound) or None])
    return {names[at] if at < len(names) else f"label{at}": label for at, label in labels}


def add_batch(metric: EvalMetric, module: Any, labels: Any, is_pre_sliced: bool) -> None:
    """See `Module.update_metric`."""
    group, pads = module._exec_group, module._pads
    axes = {item.name: batch_axis(item) for item in group.label_shapes}
    for index, (executor, span) in enumerate(zip(group.execs, group.slices, strict=True)):
        size = len(span)
        count = size - pads[index] if len(pads) == len(group.execs) else group.batch_size - pads[-1] - span.start
        if count <= 0 < size:
            continue
        count, named = min(count, size), _by_name(module, labels[index] if is_pre_sliced else labels)
        for name, label in named.items():
            array = as_array(label, "a label")
            share = array if is_pre_sliced else group.share(array, axes.get(name, 0), index)
            named[name] = group.real_input(share, name, size, count)
        if len(named) > 1 and _pairs_by_position(metric) and named.keys() == module._roles.label_positions.keys():
            named = {name: named[name] for name in module._roles.label_positions}
        outputs = group.real_outputs(executor.outputs, size, count)
        metric.update_dict(named, dict(zip(module._output_keys, outputs, strict=True)))
