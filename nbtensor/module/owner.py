"""Loading, setting and reading the parameters of a Module or a BucketingModule."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from nbtensor import model
from nbtensor.core.array import Tensor
from nbtensor.core.completion import run_to_end
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.journal import Edition, edition
from nbtensor.core.modes import Scope
from nbtensor.initializer.base import Filler
from nbtensor.model import Params
from nbtensor.module.arguments import Log
from nbtensor.module.base_module import DEFAULT_INITIALIZER, BaseModule, Given, warn
from nbtensor.module.executor_group import ExecutorGroup
from nbtensor.module.parameters import Slot, seen_from_cpu, snapshot, values_for
from nbtensor.module.repeats import are_alike
from nbtensor.optimizer.archive import check_saved_together


def _merged(arg_params: Given, aux_params: Given) -> dict[str, Any]:
    for what, params in (("arg_params", arg_params), ("aux_params", aux_params)):
        if not isinstance(params, Mapping | None):
            raise WrongType(f"{what} must be a dict from names to arrays, not {type(params).__name__}")
    return {**(arg_params or {}), **(aux_params or {})}


class ParameterOwner(BaseModule):
    """`_current` is the Module in use, and `_slots` the parameters that belong here."""

    @property
    def _current(self) -> Any:
        raise NotImplementedError

    @property
    def _slots(self) -> Mapping[str, Slot]:
        raise NotImplementedError

    def __init__(self, logger: Log) -> None:
        super().__init__(logger)
        self._parameters: Any = None
        self._updates: Any = None
        # What `load` read, until `bind` and `init_optimizer` can apply it.
        self._arg_params: Given = None
        self._aux_params: Given = None
        self._states_file: tuple[str, Edition] | None = None
        self._owns_loaded = False  # whether nobody else has those arrays, so that `bind` may keep their memory

    def _require(self, action: str, params: bool = True, optimizer: bool = False) -> None:
        super()._require(action, params, optimizer)
        if params and self._parameters.half_set:
            raise MXNetError(f"a load stopped with only some of the parameters set; load them again before {action}")

    # ---- what `load` has read

    def _preload(self, arg_params: Given, aux_params: Given, is_disposable: bool = False) -> None:
        self._arg_params, self._aux_params = arg_params, aux_params
        self.params_initialized, self._owns_loaded = True, is_disposable

    def _preload_states(self, prefix: FilePath, epoch: int) -> None:
        path = os.path.abspath(model.checkpoint_file(prefix, epoch, "states"))
        self._states_file = path, edition(path)
        check_saved_together(path, model.checkpoint_file(prefix, epoch, "params"))

    # ---- parameters

    def get_params(self) -> tuple[Params, Params]:
        """Copies, on the CPU, of the arguments that are parameters and of the auxiliary states."""
        self._owns_loaded = False
        return self._collect_params(snapshot)

    def _own_params(self) -> tuple[Params, Params]:
        return self._collect_params(seen_from_cpu)

    def _collect_params(self, take: Callable[[Tensor], Tensor]) -> tuple[Params, Params]:
        if self.params_initialized and not self.binded:
            return dict(self._arg_params or {}), dict(self._aux_params or {})
        self._require("get_params")
        whole = self._parameters.average if self._updates is None else self._updates.whole
        groups: tuple[Params, Params] = {}, {}
        with Scope(False, None):
            for name, slot in self._slots.items():
                groups[slot.is_aux][name] = take(whole(name))
        return groups

    def _first_values(self, group: ExecutorGroup) -> dict[str, Tensor]:
        """Values for the parameters that a group adds, if the module has been loaded or initialized. Disposable."""
        slots = {name: group.slots[name] for name in group.new_arrays}
        if self.params_initialized and not self.binded:
            loaded = _merged(self._arg_params, self._aux_params)
            if missing := [name for name in slots if name not in loaded]:
                raise InvalidArgument(f"the loaded parameters lack {missing}; are they in data_names or label_names?")
            values = values_for(slots, loaded, None, self._owns_loaded)
            borrowed = () if self._owns_loaded else [name for name, x in values.items() if x is loaded[name]]
            return values | {name: snapshot(values[name]) for name in borrowed}
        return self._parameters.late_values(slots) if self.params_initialized else {}

    def _extras(self, given: Mapping[str, object]) -> list[str]:
        return [name for name in given if name not in self._slots and name not in self._current._roles.arguments]

    def _kept_extras(
        self, names: list[str], arg_params: Given, aux_params: Given, allow_extra: bool
    ) -> dict[str, tuple[Tensor, bool]]:
        if names and not allow_extra:
            warn(f"the symbol has no parameters {names}, so they are skipped; allow_extra=True says that is meant")
        return {}

    def init_params(
        self,
        initializer: Filler | None = DEFAULT_INITIALIZER,
        arg_params: Given = None,
        aux_params: Given = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """Set every parameter, or on an error none: from `arg_params` and `aux_params`, or else by `initializer`.

        A dict that is given must be complete, unless `allow_missing`. Once parameters have been set, it takes
        `force_init` to ask for other values.
        """
        self._require("init_params or set_params", params=False)
        if self.params_initialized and not force_init:
            self._check_same_params(initializer, arg_params, aux_params, is_fallback=False)
        else:
            run_to_end(self._steps_to_set(initializer, arg_params, aux_params, allow_missing, allow_extra))

    def _init_params_for_fit(
        self, initializer: Filler | None, arg_params: Given, aux_params: Given, allow_missing: bool, force_init: bool
    ) -> None:
        if self.params_initialized and not force_init:
            self._check_same_params(initializer, arg_params, aux_params, is_fallback=True)
        else:
            self.init_params(initializer, arg_params, aux_params, allow_missing, force_init)

    def _check_same_params(
        self, initializer: Filler | None, arg_params: Given, aux_params: Given, is_fallback: bool
    ) -> None:
        """Refuse a request for other values. A fallback initializer is only for parameters that were given none."""
        parameters, given = self._parameters, _merged(arg_params, aux_params)
        whole = parameters.average if self._updates is None else self._updates.whole
        for name in self._slots:
            if name in given and parameters.origins.is_news(name, given[name], whole):
                raise InvalidArgument(f"{name!r} is already initialized to other values; pass force_init=True")
        if initializer is None or initializer is DEFAULT_INITIALIZER or are_alike(initializer, parameters.initializer):
            return
        if any(name not in given and (name in parameters.drawn or not is_fallback) for name in self._slots):
            raise InvalidArgument(
                "the parameters are already initialized, and not by this initializer; pass force_init=True to draw "
                "new values, or leave the initializer out to keep them"
            )

    def _steps_to_set(
        self, initializer: Filler | None, arg_params: Given, aux_params: Given, allow_missing: bool, allow_extra: bool
    ) -> list[Callable[[], object]]:
        """Check the arguments of `init_params`, and return its writes, for `run_to_end`."""
        parameters, given = self._parameters, _merged(arg_params, aux_params)
        values = self._checked_values(initializer, arg_params, aux_params, allow_missing)
        waiting = self._kept_extras(self._extras(given), arg_params, aux_params, allow_extra)
        adopted = () if self.params_initialized else values.keys() - given.keys()

        def write(name: str) -> None:
            if self._updates is None:
                parameters.write({name: values[name]}, adopted)
            else:
                self._updates.write({name: values[name]})

        def finish() -> None:
            parameters.waiting |= waiting
            parameters.drawn = (parameters.drawn | values.keys()) - given.keys()
            parameters.origins.note(given)
            if initializer is not None:
                parameters.initializer = initializer
            self.params_initialized = True

        return [
            *([] if self._updates is None else [self._updates.synchronize]),
            lambda: parameters.half_set.update(values),
            *[functools.partial(write, name) for name in values],
            finish,
            lambda: parameters.half_set.difference_update(values),
        ]

    def _checked_values(
        self, initializer: Filler | None, arg_params: Given, aux_params: Given, allow_missing: bool
    ) -> dict[str, Tensor]:
        """What `init_params` is to write."""
        given, slots = _merged(arg_params, aux_params), self._slots
        drawn = [name for name in slots if (arg_params, aux_params)[slots[name].is_aux] is None and name not in given]
        if drawn and initializer is None and not allow_missing:
            raise InvalidArgument(f"the parameters {drawn} are missing, and there is no initializer")
        missing = [name for name in slots if name not in given and name not in drawn]
        if missing and not allow_missing:
            raise InvalidArgument(f"the parameters {missing} are missing; allow_missing=True does without them")
        return values_for(slots, given, initializer)

    def set_params(
        self,
        arg_params: Given,
        aux_params: Given,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        """Copy in new values: all of them, or on an error none. With `allow_missing`, the others keep theirs."""
        # Only here does MXNet refuse unknown names. Programs that load a part of a network rely on that.
        if allow_missing and not allow_extra and self.binded:
            extras = [
                name for name in self._extras(_merged(arg_params, aux_params)) if name not in self._parameters.waiting
            ]
            if extras:
                raise InvalidArgument(f"the symbol has no parameters {extras}; allow_extra=True skips them")
        super().set_params(arg_params, aux_params, allow_missing, force_init, allow_extra)
