"""Whose code a module or a class is, and which library objects depend on the world outside the program."""

from __future__ import annotations

import contextlib
import datetime
import enum
import functools
import io
import logging
import numbers
import os
import pathlib
import re
import sys
import threading
import types

import numpy as np

from nbtensor.core.array import Value
from nbtensor.core.context import Context

_HEAP_TYPE = 1 << 9
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_CLOCKS = re.compile(r"(time|monotonic|perf_counter|process_time|thread_time|clock_gettime)(_ns)?|\w+time")
_UNPREDICTABLE = {"urandom", "getrandom", "uuid1", "uuid4", "open", "input", "eval", "exec", "globals"}

# Nothing that a computation reads of these can change.
STATELESS = (
    *(numbers.Number, str, bytes, range, slice, types.NoneType, types.EllipsisType, types.NotImplementedType),
    *(np.bool_, np.dtype, np.ufunc, type(np.sum), np.finfo, np.iinfo, Context, Value, pathlib.PurePath, re.Pattern),
    *(datetime.date, datetime.timedelta, contextlib.nullcontext),
    *(type(threading.Lock()), type(threading.RLock()), types.UnionType, types.GenericAlias, types.CodeType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
)


class Origin(enum.Enum):
    """Where code comes from. `FIXED` is nbtensor, NumPy and the standard library, whose own state is not watched."""

    FIXED, INSTALLED, USER = range(3)


@functools.lru_cache(1024)
def _origin(package: str, file: str | None) -> Origin:
    if package in ("nbtensor", "nbtensor_ops", "numpy"):
        return Origin.FIXED
    if file and ("site-packages" in file or "dist-packages" in file):
        return Origin.INSTALLED
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_FOLDER))
    return Origin.FIXED if is_standard else Origin.USER


def package_of(namespace: dict[str, object]) -> str:
    """The top-level package of the module with these globals."""
    return str(namespace.get("__name__")).partition(".")[0]


def origin_of(namespace: dict[str, object]) -> Origin:
    """The origin of the module with these globals."""
    return _origin(package_of(namespace), namespace.get("__file__"))


def globals_of(kind: type) -> dict[str, object]:
    """The globals of the module that defines a class. Empty if it has none, as after `exec`."""
    namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    is_homeless = kind.__module__ in ("builtins", "types", "abc") and kind.__name__ not in namespace
    return {} if is_homeless and kind.__flags__ & _HEAP_TYPE else namespace


def outside_effect(function: object) -> str | None:
    """What a library's function does that no guard can follow, if anything."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
    if module == "time" and _CLOCKS.fullmatch(name):
        return "reads the clock"
    is_standard = module in ("builtins", "io", "_io", "posix", "nt", "uuid")
    return f"calls {name}" if module == "secrets" or (is_standard and name in _UNPREDICTABLE) else None


def is_log(value: object) -> bool:
    """Whether `value` is a logger, or a stream to which a function would write and from which it would not read."""
    if value is sys.stdout or value is sys.stderr or isinstance(value, logging.Logger | logging.LoggerAdapter):
        return True
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())
