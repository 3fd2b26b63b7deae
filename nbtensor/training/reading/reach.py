"""The walk from a function to all the Python state that it can read.

Variables are followed exactly. Attributes are followed by name: one that any reached code reads counts on every
reached object. That can only watch too much, which costs a trace and never gives a wrong result.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextlib
import datetime
import functools
import importlib.util
import inspect
import operator
import os
import pickle
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from nbtensor.core.array import Array
from nbtensor.training.reading.name_uses import ANY_ATTRIBUTE, ATTRIBUTE, LENGTH, METHOD, WHOLE, Use, uses_of
from nbtensor.training.reading.origins import (
    STATELESS,
    Origin,
    globals_of,
    is_log,
    origin_of,
    outside_effect,
    package_of,
)

Reader = Callable[[], Any]
MISSING = object()
PLAIN = (bool, int, float, complex, str, bytes, types.NoneType, np.number, np.bool_)

_MAX_ITEMS, _MAX_BYTES, _MAX_OBJECTS = 1024, 2**18, 2000
_MAPPINGS = (dict, types.MappingProxyType)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()))
_CONTAINERS = (list, tuple, set, frozenset, collections.deque, *_MAPPINGS, *_VIEWS)
_SUBSCRIPTED = (list, tuple, dict, collections.deque, collections.OrderedDict, collections.defaultdict)
_FUNCTIONS = (types.FunctionType, types.MethodType, partial)
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview)
# Objects that stand for others, and the attributes that hold those.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_READING_FILES = {"read_text", "read_bytes", "load", "loadtxt", "genfromtxt", "fromfile", "exists"}
_MAKING = {"__init__", "__new__", "__post_init__"}
_LOOKING_UP = {"__getattr__", "__getattribute__", "__get__"}
_NOT_COMPUTING = {"__repr__", "__str__", "__eq__", "__hash__", "__del__", "__setattr__", "__getstate__", "__setstate__"}
_READING = {"__call__", "__getitem__", "__iter__", "__next__", "__len__", "__bool__", "__float__", "__array__"}


def read(reader: Reader) -> Any:
    """What `reader` gives, or MISSING if there is no such variable, item or attribute."""
    try:
        return reader()
    except Exception:  # a library's property may raise anything
        return MISSING


def _weakly(holder: object) -> object:
    try:
        return weakref.proxy(holder)
    except TypeError:
        return holder


class Reach:
    """The state that a call can read. `roots` are the function and then its arguments, each with a name.

    Each table has a name beside what it watches. With `wants_code_only` the walk serves `mentions` alone: it passes
    over most of the libraries' state, and over what cannot be watched.
    """

    def __init__(self, roots: Sequence[tuple[object, str]], wants_code_only: bool = False) -> None:
        self._wants_code_only = wants_code_only
        self._attributes: dict[str, Use] = {}
        self._optional: set[str] = set()
        self._reads_any_attribute = False
        self._packages: set[str] = set()  # installed ones that hold the user's code
        self._bases: dict[type, tuple[list[type], dict[str, Any]]] = {}
        for root, _ in roots if wants_code_only else roots[:1]:
            self._note_package(getattr(root, "__globals__", {}) if inspect.isroutine(root) else globals_of(type(root)))
        self._has_learned = True
        while self._has_learned:  # names that were found late also count on the objects that were found early
            self._start()
            self._walk(roots)

    def _start(self) -> None:
        self.places: dict[object, tuple[Reader, str]] = {}  # each holds one object
        self.measures: dict[object, tuple[Reader, str]] = {}  # lengths, shapes and bytes, to be compared with ==
        self.collections: dict[object, tuple[Collection[Any], str]] = {}
        self.generators: dict[int, tuple[Reader, str]] = {}
        self.arrays: dict[int, Array] = {}
        self.obstacle: str | None = None  # what the code does that cannot be watched
        self.has_side_effects = False  # such as tallies and logs, which a replay would leave out
        self._objects_left, self._is_complete = _MAX_OBJECTS, True
        self._has_learned = False

    def _walk(self, roots: Sequence[tuple[object, str]]) -> None:
        self._waiting: collections.deque[tuple[object, Use, str]] = collections.deque()
        for value, name in roots:
            self._follow(value, {WHOLE}, name)
        seen: dict[int, tuple[object, Use]] = {}
        while self._waiting and (self._wants_code_only or not self.obstacle):
            value, use, name = self._waiting.popleft()
            known = seen.get(id(value))
            if known is None or not use <= known[1]:
                seen[id(value)] = value, (use := use | known[1] if known else use)
                self._objects_left -= 1
                try:
                    self._visit(value, use, name)
                except Exception as error:  # objects may do anything when they are looked at
                    self.obstacle, self._is_complete = f"uses {name}, which cannot be inspected: {error!r}", False
            if self._objects_left < 0:
                self.obstacle, self._is_complete = f"reads more objects than can be watched, such as {name}", False
                return

    def mentions(self, attributes: Collection[str]) -> bool:
        """Whether the code may read one of these attributes, of any object."""
        is_unknown = self._reads_any_attribute or not self._is_complete
        return is_unknown or not self._attributes.keys().isdisjoint(attributes)

    def _follow(self, value: object, use: Use, name: str) -> None:
        if isinstance(value, Array):
            self.arrays[id(value)] = value
        elif value is print or is_log(value):
            self.has_side_effects = True
        elif type(value) is not object and not isinstance(value, STATELESS):
            self._waiting.append((value, use or {WHOLE}, name))

    def _watch(self, holder: object, key: object, reader: Reader, use: Use, name: str) -> None:
        value = read(reader)
        self.has_side_effects |= not use and isinstance(value, PLAIN + _CONTAINERS + _BUFFERS)
        if use or not (value is MISSING or isinstance(value, PLAIN + _CONTAINERS + _BUFFERS)):
            self.places.setdefault((id(holder), key), (reader, name))
            self._follow(value, use, name)

    def _note_package(self, namespace: dict[str, object]) -> None:
        if origin_of(namespace) is Origin.INSTALLED and package_of(namespace) not in self._packages:
            self._packages.add(package_of(namespace))
            self._bases, self._has_learned = {}, True

    def _is_users(self, namespace: dict[str, object]) -> bool:
        origin = origin_of(namespace)
        if origin is Origin.INSTALLED and package_of(namespace) not in self._packages:
            modules = [value for value in namespace.values() if isinstance(value, types.ModuleType)]
            return any(package_of(vars(module)) == "nbtensor" for module in modules)
        return origin is not Origin.FIXED

    def _use_of(self, attribute: str, owners_use: Collection[object] = ()) -> Use:
        is_open = self._reads_any_attribute or ANY_ATTRIBUTE in owners_use
        return {WHOLE} if is_open else self._attributes.get(attribute, {WHOLE})

    def _read_among(self, names: Collection[str], use: Use) -> list[str]:
        if self._reads_any_attribute or ANY_ATTRIBUTE in use:
            return [name for name in names if name in self._attributes or not str(name).startswith("__")]
        return sorted(self._attributes.keys() & names)

    def _visit(self, value: Any, use: Use, name: str) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            self._visit_method(value, name)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value, name)
        elif isinstance(value, type):
            self._visit_class(value, use, None, name)
        elif isinstance(value, _BUFFERS):
            self._visit_buffer(value, use, name)
        elif type(value) in _WRAPPERS:
            for attribute in _WRAPPERS[type(value)]:
                self._follow(getattr(value, attribute), {WHOLE}, name)
        elif isinstance(value, weakref.ref):
            self._follow(value(), {WHOLE}, name)
        elif not self._visit_generator(value, name):
            if isinstance(value, _CONTAINERS):
                self._visit_container(value, use, name)
            if type(value) not in _CONTAINERS:
                self._visit_instance(value, use, name)

    # ---- code

    def _visit_function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_users(namespace):
            self._visit_library_function(function)
            for cell in cells.values():  # a decorator holds the user's function
                if isinstance(inner := read(partial(getattr, cell, "cell_contents")), _FUNCTIONS):
                    self._follow(inner, {WHOLE}, function.__name__)
            return
        uses = uses_of(code)
        self.has_side_effects |= uses.assigns
        if not _READING_FILES.isdisjoint(uses.attributes):
            self.obstacle = "reads a file"
        for name, use in uses.attributes.items():
            if name not in self._attributes or not use <= self._attributes[name]:
                self._attributes[name], self._has_learned = use | self._attributes.get(name, use), True
        if not uses.optional <= self._optional or uses.reads_any_attribute > self._reads_any_attribute:
            self._optional |= uses.optional
            self._reads_any_attribute |= uses.reads_any_attribute
            self._has_learned = True
        for name in ("__code__", "__defaults__") if function.__defaults__ else ("__code__",):  # a reload replaces them
            self.places[id(function), name] = partial(getattr, function, name), function.__qualname__
        for name, cell in cells.items():
            if name in uses.variables and name != "__class__":
                self._watch(cell, None, partial(getattr, cell, "cell_contents"), uses.variables[name], name)
        for name, use in uses.globals.items():
            self._watch(namespace, name, partial(namespace.get, name, MISSING), use, name)
            if name not in namespace:
                self._follow(vars(builtins).get(name), use, name)
        positional = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        for name, default in [*positional, *(function.__kwdefaults__ or {}).items()]:
            if uses.variables.get(name) or not isinstance(default, _CONTAINERS):
                self._follow(default, uses.variables.get(name, set()), name)
            else:
                self.has_side_effects |= name in uses.variables
        for name in self._read_among(vars(function), set()):
            reader = partial(vars(function).get, name, MISSING)
            self._watch(function, name, reader, self._use_of(name), f"{function.__name__}.{name}")
        for name, level in uses.imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
                for module in (name, name.partition(".")[0]):
                    self._follow(sys.modules.get(module), {WHOLE}, module)

    def _visit_library_function(self, function: object) -> None:
        self.obstacle = self.obstacle or outside_effect(function)
        if function is os.getenv:
            self._follow(os.environ, {WHOLE}, "os.environ")

    def _visit_method(self, method: Any, name: str) -> None:
        owner, function = method.__self__, getattr(method, "__func__", None)
        if isinstance(function, types.FunctionType) and self._is_users(function.__globals__):
            self._follow_method(function, owner, "self")
        elif isinstance(owner, types.ModuleType | None):
            self._visit_library_function(method)
        elif isinstance(owner, type) and method.__name__ in ("now", "utcnow", "today"):
            self.obstacle = "reads the clock"
        elif isinstance(owner, _CONTAINERS) and method.__name__ == "append":
            self.has_side_effects = True
        else:
            self._follow(function, {WHOLE}, name)
            self._follow(owner, {WHOLE, METHOD}, name)

    def _follow_method(self, function: types.FunctionType, owner: object, name: str) -> None:
        code = function.__code__
        use = uses_of(code).variables.get(code.co_varnames[0]) if code.co_argcount else {WHOLE}
        self._follow(function, {WHOLE}, function.__name__)
        self._follow(owner, use or {ATTRIBUTE}, name)

    def _visit_module(self, module: types.ModuleType, name: str) -> None:
        namespace = vars(module)
        if origin_of(namespace) is not Origin.FIXED:
            for key in [*self._read_among(namespace, set()), *self._optional]:
                self._watch(namespace, key, partial(namespace.get, key, MISSING), self._use_of(key), f"{name}.{key}")
            self._follow(namespace.get("__getattr__"), {WHOLE}, name)
        elif package_of(namespace) not in ("nbtensor", "numpy"):
            self.has_side_effects |= package_of(namespace) in ("logging", "warnings")
            for key in self._attributes.keys() & namespace.keys():
                if key != "modules":
                    self._follow(namespace[key], self._attributes[key], f"{name}.{key}")

    def _bases_of(self, kind: type) -> tuple[list[type], dict[str, Any]]:
        """The user's classes among `kind` and its bases, and the members of the others."""
        if kind not in self._bases:
            own = [base for base in kind.__mro__ if self._is_users(globals_of(base))]
            inherited: dict[str, Any] = {}
            for base in kind.__mro__[-2::-1]:
                inherited |= {} if base in own else vars(base)
            self._bases[kind] = own, inherited
        return self._bases[kind]

    def _visit_class(self, kind: type, use: Use, instance: object, name: str) -> list[str]:
        """Watch the members that the code may read of `instance`, or of the class itself. Returns their names."""
        if issubclass(kind, datetime.date) and self._attributes.keys() & {"now", "utcnow", "today"}:
            self.obstacle = "reads the clock"
        own, inherited = self._bases_of(kind)
        members = {key: member for base in own for key, member in vars(base).items()}
        keys = self._read_among(members, use)
        for key, member in members.items():
            if not isinstance(member, types.FunctionType | property) or key in _NOT_COMPUTING:
                continue
            if key in _MAKING:
                is_called = instance is None and WHOLE in use
            elif key.startswith("__"):
                is_called = key in _LOOKING_UP or use != {ATTRIBUTE}
            else:
                is_called = key in inherited  # the library calls what the user overrides
            if is_called and key not in keys:
                keys.append(key)
        for base in own:
            for key in [*keys, *self._optional]:
                label = f"{base.__name__}.{key}"
                self._watch(base, key, partial(vars(base).get, key, MISSING), self._use_of(key, use), label)
                member = vars(base).get(key)
                method = member.fget if isinstance(member, property) else member
                if instance is not None and isinstance(method, types.FunctionType):
                    self._follow_method(method, instance, name)
        return keys

    # ---- data

    def _visit_instance(self, value: Any, use: Use, name: str) -> None:
        own, inherited = self._bases_of(type(value))
        keys = self._visit_class(type(value), use, value, name) if own else []
        if not self._wants_code_only:
            keys += self._read_inherited(value, inherited, use, name)
        held = vars(value) if type(value).__dictoffset__ or isinstance(value, threading.local) else {}
        self._follow(held.get("__wrapped__"), {WHOLE}, name)
        if self._wants_code_only and not own:  # it may hold the user's code, as a CustomMetric does
            keys += [key for key, item in held.items() if callable(item) or isinstance(item, list)]
        self._watch_attributes(value, held, [*self._read_among(held, use), *keys], use, name)

    def _watch_attributes(self, value: object, held: dict[str, Any], keys: list[str], use: Use, name: str) -> None:
        own, holder = self._bases_of(type(value))[0], _weakly(value)
        for key in dict.fromkeys([*keys, *self._optional]):
            base = next((base for base in type(value).__mro__ if key in vars(base)), None)
            member = vars(base)[key] if base else None
            if key.startswith("__") or (base in own and isinstance(member, property)):
                continue  # the code has been followed
            is_method = hasattr(type(member), "__get__") and not hasattr(type(member), "__set__")
            # A method is made anew at each lookup, so what is watched is whether the instance hides it.
            reader = partial(held.get, key, MISSING) if is_method else partial(getattr, holder, key, MISSING)
            self._watch(value, key, reader, self._use_of(key, use), f"{name}.{key}")

    def _read_inherited(self, value: object, inherited: dict[str, Any], use: Use, name: str) -> list[str]:
        """The members from a library's classes to watch. Its methods are taken to read all that the object holds."""
        keys = self._read_among(inherited, use)
        methods = [key for key in keys if callable(inherited[key])]
        fields = [key for key in keys if key not in methods and not key.startswith("__")]
        stable = [key for key in fields if is_same(*[read(partial(getattr, value, key)) for _ in range(2)])]
        if isinstance(value, _CONTAINERS):
            return stable
        is_used = use != {ATTRIBUTE} and _READING & inherited.keys()
        if methods or METHOD in use or is_used or stable != fields or "__getattr__" in inherited:
            if "__next__" in inherited and not isinstance(inherited["__next__"], types.FunctionType):
                self.obstacle = f"advances the iterator {name}"
            elif not (type(value).__dictoffset__ or hasattr(value, "__slots__")):
                self.obstacle = f"uses {name}, a {type(value).__name__} whose state cannot be watched"
            self._follow(value, {ANY_ATTRIBUTE}, name)
        return stable

    def _visit_container(self, container: Any, use: Use, name: str) -> None:
        is_mapping = isinstance(container, _MAPPINGS)
        if type(container) in _SUBSCRIPTED and all(type(part) is tuple or part == LENGTH for part in use):
            if LENGTH in use:
                self.measures[id(container)] = container.__len__, f"len({name})"
            for (key,) in use - {LENGTH}:
                reader = (
                    partial(container.get, key, MISSING) if is_mapping else partial(operator.getitem, container, key)
                )
                self._watch(container, (key,), reader, {WHOLE}, f"{name}[{key!r}]")
        elif len(container) > _MAX_ITEMS:
            self.obstacle = f"reads {name}, which has too many items to be watched"
        else:
            for part, items in enumerate((container.keys(), container.values()) if is_mapping else (container,)):
                if not isinstance(items, tuple | frozenset):
                    self.collections[id(container), part] = items, name
                if not all(issubclass(kind, PLAIN) for kind in set(map(type, items))):
                    for key, item in zip(container if is_mapping else range(len(items)), items, strict=True):
                        self._follow(item, {WHOLE}, f"{name}[{key!r}]" if isinstance(key, int | str) else name)
        if isinstance(container, collections.defaultdict):
            self._follow(container.default_factory, {WHOLE}, name)

    def _visit_buffer(self, buffer: Any, use: Use, name: str) -> None:
        is_array = isinstance(buffer, np.ndarray)
        self.measures[id(buffer)] = partial(operator.attrgetter("shape", "dtype") if is_array else len, buffer), name
        if use == {LENGTH}:
            return
        if (buffer if is_array else memoryview(buffer)).nbytes > _MAX_BYTES or (is_array and buffer.dtype.hasobject):
            self.obstacle = f"reads the array {name}, whose values cannot be watched; make it an NDArray"
        else:
            self.measures[id(buffer), bytes] = buffer.tobytes if is_array else partial(bytes, buffer), name

    def _visit_generator(self, value: Any, name: str) -> bool:
        """Note `value` if it is a source of random numbers, and say whether it is."""
        if isinstance(value, random.SystemRandom):
            self.obstacle = f"draws from {name}"
        elif isinstance(value, random.Random):
            self.generators[id(value)] = value.getstate, name
        elif type(value).__module__.startswith("numpy.random"):
            self.generators[id(value)] = partial(pickle.dumps, value), name
        else:
            return False
        return True


def is_same(first: Any, second: Any) -> bool:
    """Whether these are one object, or numbers, text or tuples of the same type and value."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) <= _MAX_ITEMS and all(map(is_same, first, second))
    if isinstance(first, float | complex | np.inexact):  # NaN equals itself, and the two zeros differ
        return np.array(first).tobytes() == np.array(second).tobytes()
    return isinstance(first, PLAIN) and bool(first == second)
