"""Values that are worked out from parameters, such as packed weights, and kept until one of those is written."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nbtensor.core.array import WATCHERS, Array
from nbtensor_ops.backend import Buffer

# One layer needs one form of its weight, whatever the batch. A few more allow for layers that share it.
_MOST_PER_ARRAY = 4


class _Kept:
    """A value, and the storage that it came from. `sources` is None once that has been written."""

    __slots__ = ("sources", "value")

    def __init__(self, sources: list[Any]) -> None:
        self.sources: list[Any] | None = sources
        self.value: Any = None

    def drop(self) -> None:
        self.sources = self.value = None


class _Dependents(dict[Hashable, _Kept]):
    """What is kept of one block of memory. It lives among the watchers of its stamp, and dies with it."""

    is_lent = keeps_nothing = False

    def __call__(self, written: Array | None = None, rows: Buffer | None = None) -> None:
        while self:
            self.pop(next(iter(self), None), _Kept([])).drop()

    def keep(self, key: Hashable, kept: _Kept) -> None:
        for old in [*self][: max(len(self) + 1 - _MOST_PER_ARRAY, 0)] + [key]:  # noqa: RUF005
            self.pop(old, _Kept([])).drop()
        self[key] = kept


def _dependents(array: Array) -> _Dependents:
    stamp = array._stamp
    if not any(type(watcher) is _Dependents for watcher in stamp[WATCHERS:]):
        stamp.append(_Dependents())
    return next(watcher for watcher in stamp[WATCHERS:] if type(watcher) is _Dependents)


def forget_derived(*arrays: Array) -> None:
    """Drop what is kept of `arrays`. A write that is noted before it is made ends with this, for other threads."""
    for array in arrays:
        for watcher in array._stamp[WATCHERS:]:
            if type(watcher) is _Dependents:
                watcher()


def note_lent(array: Array) -> None:
    """Never again keep anything of `array`, whose memory another library can write unnoticed."""
    _dependents(array).is_lent = True
    keep_nothing_of(array)


def keep_nothing_of(array: Array) -> None:
    """Work out anew at each use whatever is derived from `array`."""
    dependents = _dependents(array)
    dependents.keeps_nothing = True
    dependents()


class Derivation:
    """`compute` of the storage of the inputs at `positions`. Derivations with equal keys share their results."""

    __slots__ = ("_compute", "_key", "_latest", "_positions")

    def __init__(self, key: Hashable, compute: Callable[..., Any], positions: Sequence[int]) -> None:
        self._key, self._compute, self._positions, self._latest = key, compute, positions, _Kept([None])

    def of(self, inputs: Sequence[Array]) -> Any:
        """The value for these arrays as they are now."""
        kept = self._latest
        value, sources = kept.value, kept.sources
        if sources is not None:
            for position, source in zip(self._positions, sources):  # noqa: B905 (strict is slower)
                if inputs[position]._data is not source:
                    break
            else:
                if value is not None:
                    return value
        return self._look_up([inputs[position] for position in self._positions])

    def _look_up(self, arrays: Sequence[Array]) -> Any:
        sources, owners = [array._data for array in arrays], [_dependents(array) for array in arrays]
        key = self._key, *map(id, sources)  # while a value is kept, so are its sources, and their ids
        kept = owners[0].get(key)
        if kept is None or (value := kept.value) is None or kept.sources is None:
            kept = _Kept(sources)
            for owner in owners:  # first, so that a write during the computation drops its result
                owner.keep(key, kept)
            value = kept.value = self._compute(*sources)
            if kept.sources is None or any(owner.keeps_nothing for owner in owners):
                kept.drop()
        self._latest = kept
        return value
