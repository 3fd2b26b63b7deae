"""Which variables and attributes a function's bytecode reads, and how much of each."""

from __future__ import annotations

import dis
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# A use is a set of these words, and of constant subscripts, each in a tuple of its own. The use of a tally or a log,
# which the code only adds to, is empty.
WHOLE, LENGTH, ATTRIBUTE, ANY_ATTRIBUTE = "whole", "length", "attribute", "any attribute"
METHOD = "method"  # one of a library, which was looked up before the code ran
Use = set[Any]

# What the instructions of all Python versions do, by the start of their names.
_KINDS = {
    "variable": ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "STORE_FAST_LOAD_FAST"),
    "global": ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"),
    "attribute": ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"),
    "constant": ("LOAD_CONST", "LOAD_SMALL_INT"),
    "subscript": ("BINARY_SUBSCR",),
    "padding": ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP", "NOT_TAKEN"),
}
_KIND_OF = {name: kind for kind, starts in _KINDS.items() for name in dis.opmap if name.startswith(starts)}
_LOADS = ("variable", "global", "attribute")
_LOGGING_METHODS = ("append", "appendleft", "extend", "add", "update", "clear")
_SIZES = ("shape", "size", "ndim", "dtype")
_READ_ANY_ATTRIBUTE = ("attrgetter", "methodcaller", "asdict", "astuple", "getmembers", "__getattribute__")
_OPERATOR_MODULES = ("F", "nd", "np", "nn", "sym")


class _Step(NamedTuple):
    kind: str
    argument: Any = None
    place: Any = None


def _steps_of(code: CodeType) -> Iterator[_Step]:
    for instruction in dis.get_instructions(code):
        kind, argument = _KIND_OF.get(instruction.opname, instruction.opname), instruction.argval
        if kind == "BINARY_OP" and instruction.argrepr == "[]":
            kind = "subscript"
        if kind == "variable" and isinstance(argument, tuple):  # two loads in one instruction
            yield from (_Step(kind, name) for name in argument)
        elif kind != "padding":
            place = instruction.positions
            yield _Step(kind, argument, place if place and place.col_offset is not None else None)


class NameUses:
    """The uses of the names in some code and in the code nested in it. Get them from `uses_of`."""

    def __init__(self, code: CodeType) -> None:
        self.variables: defaultdict[str, Use] = defaultdict(set)  # local ones and those of a closure
        self.globals: defaultdict[str, Use] = defaultdict(set)
        self.attributes: defaultdict[str, Use] = defaultdict(set)
        self.optional: set[str] = set()  # attributes whose absence the code can tell
        self.imports: list[tuple[str, int]] = []  # each with its number of leading dots
        self.reads_any_attribute = False
        self.assigns = False  # to something that outlives the call
        self._outer = code.co_freevars
        self._read(code)

    def _read(self, code: CodeType) -> None:
        steps = [*_steps_of(code), *[_Step("end")] * 5]
        # The target of `+=` is loaded and stored at the same place in the source.
        targets = {step.place for step in steps if step.kind in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")}
        containers = {step.place[::2] for step in steps if step.kind == "STORE_SUBSCR" and step.place}
        tables = {"variable": self.variables, "global": self.globals, "attribute": self.attributes}
        for at, (kind, name, place) in enumerate(steps):
            if kind in tables:
                use = _use_before(steps[at + 1 : at + 6])
                is_written = place and (place in targets or (place[::2] in containers and ATTRIBUTE not in use))
                tables[kind][name] |= set() if is_written else _use_by_len(steps, at) or use
                if name in ("getattr", "hasattr", "vars"):
                    self._read_lookup(steps, at + 1)
                elif name == "__dict__":
                    self._read_any_attribute(steps[at - 1])
                self.reads_any_attribute |= name in _READ_ANY_ATTRIBUTE
            elif kind == "IMPORT_NAME":
                self.imports.append((name, steps[at - 2].argument))
            elif kind == "IMPORT_FROM":
                self.attributes[name].add(WHOLE)
            self.reads_any_attribute |= kind == "MATCH_CLASS"
            self.assigns |= kind in ("STORE_ATTR", "STORE_GLOBAL") or (kind == "STORE_DEREF" and name in self._outer)
        if "AttributeError" in code.co_names:
            self.optional.update(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._read(constant)

    def _read_lookup(self, steps: list[_Step], at: int) -> None:
        """Note what `getattr` or the like reads, whose first argument starts at `at`."""
        while steps[at + 1].kind == "attribute":
            at += 1
        name = _constant_argument(steps[at + 1 : at + 4], 2)
        if steps[at].kind in _LOADS and isinstance(name, str):
            self.attributes[name].add(WHOLE)
            self.optional.add(name)
        else:
            self._read_any_attribute(steps[at])

    def _read_any_attribute(self, owner: _Step) -> None:
        if owner[:2] == ("variable", "self"):
            self.variables["self"].add(ANY_ATTRIBUTE)
        elif owner.kind not in _LOADS or owner.argument not in _OPERATOR_MODULES:
            self.reads_any_attribute = True


def _constant_argument(steps: list[_Step], position: int) -> object:
    """The constant that `steps` start with, if it is argument `position` (from 1) of a call with at most one more."""
    is_last = steps[1][:2] == ("CALL", position)
    has_default = steps[1].kind in ("constant", "variable", "global") and steps[2][:2] == ("CALL", position + 1)
    return steps[0].argument if steps[0].kind == "constant" and (is_last or has_default) else None


def _use_before(steps: list[_Step]) -> Use:
    """The use of a value that `steps` follow."""
    kind, argument, _ = steps[0]
    if kind == "constant" and steps[1].kind == "subscript" and isinstance(argument, int | str):
        is_log = steps[2].kind == "attribute" and steps[2].argument in ("append", "extend")
        return set() if is_log else {(argument,)}
    if kind != "attribute":
        is_assigned_to = kind == "STORE_ATTR" or (kind == "COPY" and steps[1].kind == "attribute")
        return {ATTRIBUTE if is_assigned_to else WHOLE}
    if argument == "get" and isinstance(key := _constant_argument(steps[1:], 1), int | str):
        return {(key,)}
    return set() if argument in _LOGGING_METHODS else {LENGTH if argument in _SIZES else ATTRIBUTE}


def _use_by_len(steps: list[_Step], at: int) -> Use | None:
    """The use of the value loaded at `at`, if it is the argument of `len`."""
    start = at
    while steps[start].kind == "attribute":
        start -= 1
    is_measured = steps[start].kind in _LOADS and steps[start - 1][:2] == ("global", "len")
    return {LENGTH} if is_measured and steps[at + 1][:2] == ("CALL", 1) else None


_known: weakref.WeakKeyDictionary[CodeType, NameUses] = weakref.WeakKeyDictionary()


def uses_of(code: CodeType) -> NameUses:
    """The uses of the names in `code`, which are worked out once."""
    return _known.get(code) or _known.setdefault(code, NameUses(code))
