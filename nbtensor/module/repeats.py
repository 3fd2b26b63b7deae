"""Whether a repeated `init_params` or `init_optimizer` asks for anything that the module does not have already."""

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.writes import last_write
from nbtensor.kvstore import KVStore
from nbtensor.module.arguments import OptimizerParams, Store
from nbtensor.module.inputs import as_array
from nbtensor.optimizer import Optimizer


class _DefaultName(str):
    """Equals the name, but can be told from one that a caller has passed."""

    __slots__ = ()


DEFAULT_OPTIMIZER: str = _DefaultName("sgd")
DEFAULT_OPTIMIZER_PARAMS = (("learning_rate", 0.01),)
_ABSENT = object()


def are_alike(first: Any, second: Any) -> bool:
    """Whether two settings are equal, or are objects of one class with such attributes."""
    if first is second:
        return True
    if isinstance(first, np.ndarray | Tensor) or isinstance(second, np.ndarray | Tensor):
        return np.array_equal(np.asarray(first), np.asarray(second))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(are_alike(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_alike, first, second))
    if type(first) is type(second) and hasattr(first, "__dict__"):
        is_same_code = getattr(first, "__code__", None) is getattr(second, "__code__", None)
        return is_same_code and are_alike(vars(first), vars(second))
    return bool(first == second)


class Origins:
    """The arrays that parameters were last set from. It keeps none of them alive."""

    def __init__(self) -> None:
        self._arrays: dict[str, tuple[Callable[[], object], int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Origins, ()

    @staticmethod
    def _version(array: object) -> int:
        return last_write(array) if isinstance(array, Tensor) else 0

    def note(self, given: Mapping[str, object]) -> None:
        """Remember what has just been written."""
        for name, array in given.items():
            self._arrays.pop(name, None)
            if isinstance(array, Tensor | np.ndarray):
                self._arrays[name] = weakref.ref(array), self._version(array)

    def is_news(self, name: str, value: Any, current: Callable[[str], Tensor]) -> bool:
        """Whether `value` is neither what the parameter started from nor what it is now."""
        origin, version = self._arrays.get(name, (lambda: _ABSENT, 0))
        if origin() is value and self._version(value) == version:
            return False
        held = current(name)
        given = as_array(value, f"the parameter {name!r}").astype(held.dtype, copy=False)
        return not np.array_equal(np.asarray(given), np.asarray(held), equal_nan=True)


def given_settings(options: OptimizerParams) -> dict[str, Any]:
    """The `optimizer_params` that a caller has passed."""
    return {} if options is DEFAULT_OPTIMIZER_PARAMS else dict(options or ())


def differing_settings(optimizer: Optimizer, settings: Mapping[str, object]) -> list[str]:
    """The names of those `settings` that `optimizer` does not have."""
    return [name for name, value in settings.items() if not are_alike(getattr(optimizer, name, _ABSENT), value)]


class OptimizerRequest:
    """The arguments of the `init_optimizer` that is in force."""

    def __init__(self, optimizer: str | Optimizer, options: OptimizerParams, batch_size: int) -> None:
        self._batch_size = max(batch_size, 1)
        self._name = optimizer.lower() if isinstance(optimizer, str) else None
        self._settings = given_settings(options)
        self._first_schedule = copy.copy(self._settings.get("lr_scheduler"))  # training changes the one in use

    def _changes(self, current: Optimizer, settings: Mapping[str, object]) -> list[str]:
        def is_repeated(name: str) -> bool:
            first = self._first_schedule if name == "lr_scheduler" else _ABSENT
            return are_alike(first, settings[name]) or are_alike(self._settings.get(name, _ABSENT), settings[name])

        changes = [name for name in differing_settings(current, settings) if not is_repeated(name)]
        return changes + [name for name in self._settings if changes and name not in settings]

    def conflicts(
        self,
        current: Optimizer,
        store: KVStore | None,
        kvstore: Store,
        optimizer: str | Optimizer,
        options: OptimizerParams,
    ) -> list[str]:
        """The arguments that only a new optimizer could honour. A learning rate alone is not one."""
        if isinstance(optimizer, str):
            names = self._name, type(current).__name__.lower()
            is_same = optimizer is DEFAULT_OPTIMIZER or optimizer.lower() in names
        else:
            is_same = optimizer is current
        if isinstance(kvstore, str):
            is_same_store = "dist" not in kvstore or (store is not None and "dist" in store.type)
        else:
            is_same_store = kvstore is None or kvstore is store
        changes = self._changes(current, given_settings(options))
        if changes == ["learning_rate"] and current.lr_scheduler is None:
            changes = []
        return ["optimizer"] * (not is_same) + ["kvstore"] * (not is_same_store) + changes

    def average_over(self, current: Optimizer, batch_size: int) -> None:
        """Make a `rescale_grad` that was chosen for the first batch size fit another."""
        if self._name and "rescale_grad" not in self._settings and batch_size not in (0, self._batch_size):
            current.rescale_grad *= self._batch_size / batch_size
            self._batch_size = batch_size

    def renew(self, current: Optimizer, options: OptimizerParams) -> None:
        """Take on the learning rate of a request that has no `conflicts`."""
        settings = given_settings(options)
        if self._changes(current, settings):
            current.set_learning_rate(settings["learning_rate"])
            self._settings = settings


def refuse_new_optimizer(conflicts: list[str]) -> None:
    """Raise if there are `conflicts`."""
    if conflicts:
        raise InvalidArgument(
            f"the module already has an optimizer, and these arguments differ from its own: {', '.join(conflicts)}; "
            "call init_optimizer with force_init=True to start a new one, or leave them out to go on with it"
        )
