"""The kinds of argument that the methods of several modules take."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from nbtensor.core.context import Context
from nbtensor.kvstore import KVStore
from nbtensor.model import BatchEndParam, Params
from nbtensor.symbol import Symbol

Contexts = Context | Sequence[Context] | None
# The contexts of each group of layers, or a list of such dicts.
GroupContexts = Mapping[str, Contexts] | Sequence[Mapping[str, Contexts]] | None
# A DataDesc or a `(name, shape)` pair for each input.
Shapes = Iterable[Sequence[object]] | None
Store = str | KVStore | None
OptimizerParams = Mapping[str, object] | Iterable[tuple[str, object]] | None

_BatchCallback = Callable[[BatchEndParam], object]
BatchCallbacks = _BatchCallback | Sequence[_BatchCallback] | None
_EpochCallback = Callable[[int, Symbol, Params, Params], object]
EpochCallbacks = _EpochCallback | Sequence[_EpochCallback] | None


class Log(Protocol):
    """A logger, or the `logging` module itself."""

    @property
    def info(self) -> Callable[..., object]: ...

    @property
    def warning(self) -> Callable[..., object]: ...
