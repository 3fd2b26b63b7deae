"""Tells whether the Python state that a function reads is still what it was when the function was traced."""

from __future__ import annotations

import itertools
import pickle
import random
import weakref
from operator import is_
from typing import Any

import numpy as np

from nbtensor.core.array import Array
from nbtensor.core.graph import tick
from nbtensor.gluon.tracing.changes import changes
from nbtensor.gluon.tracing.model_reach import ModelReach
from nbtensor.training.reading.reach import MISSING, Reader, is_same, read


class Guards:
    """Make one just before `function` is traced, call `settle` just after, and ask `hold` before each replay.

    `constants` are the arguments that are not arrays.
    """

    def __init__(self, function: object, *constants: object) -> None:
        self._roots = [(function, "the function"), *[(item, "an argument") for item in _constants_in(constants)]]
        self._changed: str | None = None
        reach = ModelReach(self._roots)
        self._obstacle = reach.obstacle
        shared = [(random.getstate, "random"), (_numpy_state, "np.random")]
        self._generators = [(state, state(), name) for state, name in [*shared, *reach.generators.values()]]
        self._note(reach, is_weak=False)

    def _note(self, reach: ModelReach, is_weak: bool) -> None:
        """Take the present values as the baseline."""
        self._dead: list[object] = []
        self._is_weak = is_weak
        self._places = [(reader, self._kept(read(reader)), name) for reader, name in reach.places.values()]
        self._measures = [(reader, reader(), name) for reader, name in reach.measures.values()]
        self._collections = [(items, [*items], name) for items, name in reach.collections.values()]
        self._blocks = [(weakref.ref(block), name) for block, name in reach.blocks.items()]
        self._parameters = weakref.WeakSet(reach.parameters)
        self._arrays = weakref.WeakValueDictionary(reach.arrays)
        self._checked_at: int | None = changes.latest
        self._noted_at = tick()

    def _kept(self, value: object) -> Reader:
        """What gives `value` back. A model that the program drops must be free to die."""
        if self._is_weak and type(value).__weakrefoffset__:
            return weakref.ref(value, self._dead.append)
        return itertools.repeat(value).__next__

    def settle(self) -> str | None:
        """Why the function must run at every call, if it must. The present values become the baseline."""
        drawn = [name for state, before, name in self._generators if state() != before]
        written = self._differences()
        reach = ModelReach(self._roots)
        self._note(reach, is_weak=True)
        self._generators = []
        if written:  # the trace saw the old value
            self._changed, self._checked_at = written[0][0], None
        # Filling in what was absent or None happens once, so the next trace may do.
        rewritten = [name for name, before in written if before is not None and before is not MISSING]
        if obstacle := self._obstacle or reach.obstacle:
            return f"the function {obstacle}"
        if drawn:
            return f"the function draws from {drawn[0]}; the operators in nd.random can be compiled"
        return f"the function changes {rewritten[0]}, which it also reads" if rewritten else None

    def hold(self) -> bool:
        """Whether nothing has changed since `settle`. Once it is False, it stays so."""
        if self._checked_at != changes.latest or self._dead:
            return self._hold_on_a_closer_look()
        try:
            for reader, kept, _ in self._places:
                if reader() is not kept():
                    return self._hold_on_a_closer_look()
            for reader, measure, _ in self._measures:
                if reader() != measure:
                    return self._hold_on_a_closer_look()
            for items, before, _ in self._collections:
                if len(items) != len(before) or not all(map(is_, items, before)):
                    return self._hold_on_a_closer_look()
        except Exception:  # a variable or an item is absent
            return self._hold_on_a_closer_look()
        return True

    def _hold_on_a_closer_look(self) -> bool:
        """A number may have been replaced by its equal, and the block that has changed may be another model's."""
        if self._changed is None:
            latest = changes.latest
            names = [name for name, _ in self._differences()]
            blocks = [(reference(), name) for reference, name in self._blocks]
            names += [name for block, name in blocks if block is None or block._changed_at > self._noted_at]
            if not names:
                self._checked_at = latest
                return True
            self._changed, self._checked_at = names[0], None
        self._places, self._measures, self._collections = [], [], []  # lets go of the old values
        return False

    def _differences(self) -> list[tuple[str, Any]]:
        """The name and the old value of all that differs. Equal numbers become the baseline, to be found quickly."""
        found = []
        for at, (reader, kept, name) in enumerate(self._places):
            value, before = read(reader), kept()
            if not is_same(value, before) or (before is None and isinstance(kept, weakref.ref)):
                found.append((name, before))
            elif value is not before:
                self._places[at] = reader, self._kept(value), name
        found += [(name, before) for reader, before, name in self._measures if read(reader) != before]
        for items, before, name in self._collections:
            if len(items) == len(before) and all(map(is_same, items, before)):
                before[:] = items
            else:
                found.append((name, before))
        return found

    def what_changed(self) -> str:
        """The name of what made `hold` fail, such as `self.scale`. Empty while it holds."""
        return self._changed or ""

    def watches(self, array: object) -> bool:
        """Whether `array` is a reached Parameter's, or `hold` would notice another array taking its place."""
        if self._arrays.get(id(array)) is array:
            return True
        return any(array is held for parameter in self._parameters for held in parameter._traced_arrays())


def _constants_in(nest: object) -> list[object]:
    """The caller compares each call's lists and dicts itself, and the arrays in them must not be kept."""
    if type(nest) is dict:
        nest = [*nest.values()]
    if type(nest) is list or type(nest) is tuple:
        return [item for part in nest for item in _constants_in(part)]
    return [] if isinstance(nest, Array) else [nest]


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))
