"""Describing a module's inputs, and dividing a batch among its contexts."""

import copy
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.arguments import FLOAT32, as_dtype, as_shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context, as_context, backend_of
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.fallback import report_fallback
from nbtensor.core.spec import DENSE, Spec
from nbtensor.io import DataBatch, DataDesc
from nbtensor.module.arguments import Shapes
from nbtensor.ndarray.canonical import is_scipy
from nbtensor.ndarray.conversion import as_host


def as_names(names: Sequence[str] | None, what: str) -> list[str]:
    """A list of names, from a sequence of them or None."""
    if isinstance(names, str) or not all(isinstance(name, str) for name in names or ()):
        raise WrongType(f"{what} must be a list of names, not {names!r}")
    return list(names or ())


def as_descriptions(shapes: Shapes, what: str, typed: Collection[str] = ()) -> list[DataDesc]:
    """DataDescs from a list of them, or of `(name, shape)` pairs. The `typed` inputs declare their own dtype."""
    descriptions = []
    for item in shapes or ():
        if not isinstance(item, tuple | list) or len(item) < 2 or not isinstance(item[0], str):
            raise WrongType(f"{what} must be a list of DataDesc or (name, shape), but holds {item!r}")
        given = item if isinstance(item, DataDesc) else DataDesc(*item)
        shape = as_shape(given.shape, f"the shape of {given.name!r}")
        dtype = None if given.name in typed and as_dtype(given.dtype) == FLOAT32 else given.dtype
        descriptions.append(DataDesc(given.name, shape, dtype, given.layout))
    return descriptions


def groups_by_context(group2ctxs: Any, contexts: Sequence[Context]) -> list[dict[str, Context]]:
    """The `group2ctx` of each context's executor, from a list of those, or a dict of contexts or lists of them."""

    def for_each(given: Any, what: str) -> list[Any]:
        items = list(given) if isinstance(given, list | tuple) else [given]
        if len(items) not in (1, len(contexts)):
            raise InvalidArgument(f"{what} has {len(items)} items, but the module has {len(contexts)} contexts")
        return items * (len(contexts) // len(items))

    placed: list[dict[str, Context]] = [{} for _ in contexts]
    for at, groups in enumerate(for_each(group2ctxs or {}, "group2ctxs")):
        for group, places in groups.items():
            ctx = placed[at][group] = as_context(for_each(places, f"the group {group!r} of group2ctxs")[at])
            if backend_of(ctx) is not backend_of(contexts[at]):
                raise InvalidArgument(f"group2ctxs puts {group!r} on {ctx}, but a graph runs on one device")
    return placed


def batch_axis(description: DataDesc) -> int:
    """The axis along which an input is divided, or -1 if every context gets all of it."""
    axis = DataDesc.get_batch_axis(description.layout)
    return axis if axis < len(description.shape) else -1


def batch_size(descriptions: Sequence[DataDesc]) -> int:
    """The size of the first batch axis among the inputs, or 1 if they have none."""
    return next((item.shape[batch_axis(item)] for item in descriptions if batch_axis(item) >= 0), 1)


def divide(size: int, work_loads: Sequence[float]) -> list[range]:
    """A run of examples for each context, in proportion to its work load. The last takes up the rounding."""
    counts = [round(load * size / sum(work_loads)) for load in work_loads]
    stops = [*(min(stop, size) for stop in itertools.accumulate(counts[:-1])), size]
    return [range(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def part_of(array: Tensor, axis: int, span: range) -> Tensor:
    """One context's share of `array`."""
    if axis < 0 or len(span) == array.shape[axis]:
        return array
    return array[span.start : span.stop] if axis == 0 else nd.slice_axis(array, axis, span.start, span.stop)


def as_array(value: Any, what: str) -> Tensor:
    """An NDArray as it is, and NumPy or SciPy data as an NDArray of its own dtype."""
    if isinstance(value, nd.NDArray):
        return value
    if is_scipy(value):
        return nd.array(value)
    values = as_host(value, what)
    return nd.array(values, dtype=values.dtype.newbyteorder("="))


def with_input_names(batch: Any, iterator: object) -> Any:
    """`batch`, or if it has several arrays that only its iterator names, a copy that has those names."""
    named = batch
    for kind in ("data", "label") if hasattr(batch, "__dict__") else ():
        arrays = getattr(batch, kind, None)
        if not isinstance(arrays, list | tuple) or len(arrays) < 2 or getattr(batch, f"provide_{kind}", None):
            continue
        described = as_descriptions(getattr(iterator, f"provide_{kind}", None), f"provide_{kind}")
        if len(described) == len(arrays):
            named = copy.copy(named)
            by_name = {item.name: array for item, array in zip(described, arrays, strict=True)}
            setattr(named, f"provide_{kind}", resized(described, by_name))
    return named


def order_of(batch: object, kind: str, names: list[str]) -> list[str]:
    """The inputs that a batch's `data` or `label` go to: by its own descriptions if it has them, else `names`."""
    own = [item[0] for item in getattr(batch, f"provide_{kind}", None) or ()]
    if len(own) != len(getattr(batch, kind)):
        return names
    if set(names) <= set(own):
        return own
    if any(given != name and given in names for given, name in zip(own, names, strict=False)):
        raise InvalidArgument(f"the batch names its {kind} {own}, but the module takes {names}")
    return names


def named_arrays(batch: object, kind: str, described: Sequence[DataDesc]) -> dict[str, Tensor]:
    """A batch's `data` or `label`, by the names of the `described` inputs."""
    arrays, names = getattr(batch, kind, None), [item.name for item in described]
    if not isinstance(arrays, list | tuple):
        raise WrongType(f"expected a DataBatch, whose {kind} is a list of arrays, but got {type(batch).__name__}")
    order = order_of(batch, kind, names)
    if len(arrays) < len(order) or (kind == "data" and len(arrays) > len(order)):
        raise InvalidArgument(f"the batch has {len(arrays)} {kind} arrays, but the module takes {names}")
    return {name: as_array(arrays[order.index(name)], f"the input {name!r}") for name in names}


def resized(described: Sequence[DataDesc], arrays: Mapping[str, Tensor]) -> list[DataDesc]:
    """The descriptions of `arrays`, with their shapes."""
    return [DataDesc(x.name, arrays[x.name].shape, x.dtype, x.layout) for x in described if x.name in arrays]


def joined_batch(parts: list[Any], data: Sequence[DataDesc], labels: Sequence[DataDesc]) -> DataBatch:
    """One batch from a list with one for each context."""
    if not parts:
        raise InvalidArgument("the list of batches is empty")

    def joined(kind: str, described: Sequence[DataDesc]) -> list[Tensor]:
        named = [named_arrays(part, kind, described) for part in parts]
        return [join([arrays[item.name] for arrays in named], batch_axis(item)) for item in described]

    return DataBatch(joined("data", data), joined("label", labels) if getattr(parts[0], "label", None) else None)


def join(parts: list[Any], axis: int) -> Any:
    """The contexts' shares as one array, on the first one's context."""
    if axis < 0 or parts[0] is None:
        return parts[0]
    return nd.concat(*[part.as_in_context(parts[0].ctx) for part in parts], dim=axis)


def converted(array: Tensor, spec: Spec, name: str) -> Tensor:
    """`array` in the dtype and storage type that the input `name` was bound with."""
    own = array._spec
    if own.stype != DENSE and spec.stype == DENSE:
        report_fallback(f"the {own.stype} batch for {name!r} is made dense; declare Variable(stype={own.stype!r})")
    if own.dtype != spec.dtype:
        cast = array.astype(spec.dtype)
        if own.dtype.kind in "iu" and own.stype == DENSE and not np.array_equal(cast.astype(own.dtype), array):
            raise InvalidArgument(
                f"{name!r} is bound as {spec.dtype}, which cannot hold the {own.dtype} values of this batch; "
                f"bind it with DataDesc({name!r}, shape, dtype={own.dtype.name!r})"
            )
        array = cast
    return array if own.stype == spec.stype else array.tostype(spec.stype)
