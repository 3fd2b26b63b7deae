"""What the iterators of this package share: their protocol, and how they take their many options."""

import dataclasses
import difflib
import math
from collections.abc import Callable
from typing import Any, Self

from nbtensor.core.arguments import DType, DTypeLike, Shape, as_bool, as_choice, as_float, as_int, as_ints
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.extras.image_operators.color import as_numbers
from nbtensor.io.batches import DataBatch, DataDesc, WholeBatchIter, as_count

Numbers = tuple[float, ...]


def _as_finite(value: Any, what: str) -> float:
    if not math.isfinite(as_float(value, what)):
        raise InvalidArgument(f"{what} must be finite, not {value}")
    return float(value)


_CONVERTERS: dict[Any, Callable[[Any, str], Any]] = {
    bool: as_bool,
    int: as_int,
    int | None: as_int,
    float: _as_finite,
    float | None: _as_finite,
    Shape: as_ints,
    Numbers: as_numbers,
}


@dataclasses.dataclass(kw_only=True)
class Options:
    """The keywords of an iterator. None stands for the default, as in MXNet."""

    batch_size: int = 0
    shuffle: bool = False
    seed: int = 0
    num_parts: int = 1
    part_index: int = 0
    dtype: DTypeLike = None
    data_name: str = "data"
    label_name: str = "softmax_label"
    prefetch_buffer: int = 4
    ctx: str = "gpu"  # a tuning hint

    @classmethod
    def parse(cls, iterator: object, given: dict[str, Any]) -> Self:
        """Checked options from the keywords that `iterator` was given."""
        kinds = {field.name: field.type for field in dataclasses.fields(cls)}
        for name in given.keys() - kinds.keys():
            advice = "".join(f"; did you mean {other!r}?" for other in difflib.get_close_matches(name, kinds, 1))
            raise WrongType(f"{type(iterator).__name__} got an unexpected keyword argument {name!r}{advice}")
        values = {name: value for name, value in given.items() if value is not None}
        for name, value in values.items():
            if convert := _CONVERTERS.get(kinds[name]):
                values[name] = convert(value, name)
        options = cls(**values)
        options.check()
        return options

    def check(self) -> None:
        """Refuse values that are out of range, or that contradict each other."""
        as_count(self.batch_size, "batch_size")
        as_choice(self.ctx, "ctx", ("cpu", "gpu"))
        self.require("part_index", 0, as_count(self.num_parts, "num_parts") - 1)
        self.require("prefetch_buffer", 0)

    def require(self, names: str, low: float, high: float = math.inf) -> None:
        """Refuse the options with these names unless they are from `low` to `high`."""
        for name in names.split():
            if not low <= getattr(self, name) <= high:
                wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise InvalidArgument(f"{name} must be {wanted}, not {getattr(self, name)}")

    def changed(self, names: str) -> list[str]:
        """Those of the options with these names that do not have their defaults."""
        return [name for name in names.split() if getattr(self, name) != getattr(type(self), name)]

    def forbid(self, names: str, when: str) -> None:
        """Refuse the options with these names, which would have no effect, unless they have their defaults."""
        if changed := self.changed(names):
            raise InvalidArgument(f"{changed[0]} cannot be used {when}")


class Batches:
    """A source of batches, one epoch at a time."""

    def __init__(self, data_shape: Shape, label_shape: Shape, dtype: DType) -> None:
        self.data_shape, self.label_shape, self.dtype = data_shape, label_shape, dtype

    def restart(self) -> None:
        """Begin the next epoch."""
        raise NotImplementedError

    def next(self) -> DataBatch | None:
        """The next batch, or None at the end of the epoch."""
        raise NotImplementedError


class MXDataIter(WholeBatchIter):
    """The base of `ImageRecordIter`, `ImageDetRecordIter` and `MNISTIter`, whose getters give arrays and not lists."""

    def __init__(self, handle: Batches, data_name: str = "data", label_name: str = "softmax_label") -> None:
        if not isinstance(handle, Batches):
            raise WrongType("an MXDataIter is made by ImageRecordIter and the like; derive your own from DataIter")
        super().__init__(handle.data_shape[0])
        self.handle, self._skips_loading = handle, False
        self.provide_data = [DataDesc(data_name, handle.data_shape, handle.dtype.type)]
        self.provide_label = [DataDesc(label_name, handle.label_shape)]

    def debug_skip_load(self) -> None:
        """Give one batch again and again until `reset`, to show how fast training is without reading."""
        self._skips_loading = True

    def reset(self) -> None:
        """Start the next epoch."""
        self.current_batch = None
        self.handle.restart()

    def _advance(self) -> DataBatch | None:
        return self.current_batch if self._skips_loading and self.current_batch else self.handle.next()

    def getdata(self) -> Any:
        """The images of the current batch."""
        return super().getdata()[0]

    def getlabel(self) -> Any:
        """The labels of the current batch."""
        return super().getlabel()[0]
