"""Errors, groups of types and the folder for data, where MXNet programs import them from."""

import ctypes
import os
from collections.abc import Callable

import numpy as np

from nbtensor.core.errors import MXNetError
from nbtensor.missing import explain_missing

__all__ = [
    "MXNetError", "NotImplementedForSymbol", "NotSupportedForSparseNDArray", "data_dir", "data_dir_default",
    "integer_types", "mx_real_t", "numeric_types", "py_str", "string_types",
]  # fmt: skip

integer_types = (int, np.int32, np.int64)
numeric_types = (float, int, np.generic)
string_types = (str,)
mx_real_t = np.float32
NDArrayHandle = ctypes.c_void_p  # libraries import this type as they load, though no array here has a handle


class _DenseArraysOnly(MXNetError):
    _refuser: str

    def __init__(self, function: Callable[..., object], alias: str | None, *args: object) -> None:
        super().__init__(function, alias, *args)
        self.function, self.alias = function.__name__, alias

    def __str__(self) -> str:
        operator = f" (the operator {self.alias})" if self.alias else ""
        types = ", ".join(type(argument).__name__ for argument in self.args[2:])
        return f"{self.function}({types}){operator} works on a dense NDArray, but not on {self._refuser}"


class NotImplementedForSymbol(_DenseArraysOnly):
    """`function`, which is written `alias` as an operator, was called on a Symbol with `args`."""

    _refuser = "a Symbol"


class NotSupportedForSparseNDArray(_DenseArraysOnly):
    """`function`, which is written `alias` as an operator, was called on a sparse array with `args`."""

    _refuser = "a sparse array"


def py_str(x: bytes | str) -> str:
    """UTF-8 bytes as text. Text, which callbacks get here where MXNet gave bytes, stays as it is."""
    return x if isinstance(x, str) else x.decode()


def data_dir_default() -> str:
    """The folder for models and data sets when MXNET_HOME is not set."""
    return os.path.expanduser(os.path.join("~", ".mxnet"))


def data_dir() -> str:
    """The folder for models and data sets: MXNET_HOME, or else `~/.mxnet`."""
    return os.environ.get("MXNET_HOME") or data_dir_default()


explain_missing(__name__)
