"""The base of initializers, their registry, and those that choose among others."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, Self, TypeVar, overload

import numpy as np

from nbtensor import ndarray as nd
from nbtensor import registry
from nbtensor.core.arguments import as_float
from nbtensor.core.array import Array, Tensor
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.modes import Scope
from nbtensor.initializer.filling import Recipe, fill_with
from nbtensor_ops.backend import HostArray

_Class = TypeVar("_Class", bound=type)
_Ready = TypeVar("_Ready", bound="Initializer | Mixed | Load")


def _not_negative(value: float, what: str) -> float:
    if not 0 <= as_float(value, what) < math.inf:
        raise InvalidArgument(f"{what} must be finite and not negative, but is {value}")
    return value


def _as_json(value: Any) -> Any:
    return value.asnumpy().tolist() if isinstance(value, nd.NDArray) else value.tolist()


class InitDesc(str):
    """A parameter's name, with its attributes and the initializer of the whole model."""

    attrs: Mapping[str, Any]
    global_init: "Filler | None"

    def __new__(cls, name: str, attrs: Mapping[str, Any] | None = None, global_init: "Filler | None" = None) -> Self:
        desc = super().__new__(cls, name)
        desc.attrs, desc.global_init = attrs or {}, global_init
        return desc


# Fills an array, given its name: an Initializer, a Mixed, a Load or a function.
Filler = Callable[[InitDesc, Tensor], object]


class Initializer:
    """The base of initializers. A subclass defines `_init_weight`; the end of a name says what is a weight."""

    _verbose = False
    _print_func: Callable[[Tensor], object] | None = None
    _kwargs: Mapping[str, Any] = {}

    def __init__(self, **kwargs: object) -> None:
        self._kwargs = kwargs

    def set_verbosity(self, verbose: bool = False, print_func: Callable[[Tensor], object] | None = None) -> Self:
        """Log `print_func(array)`, by default the root mean square, of each array that is initialized."""
        self._verbose, self._print_func = verbose, print_func
        return self

    def dumps(self) -> str:
        """The name and arguments as JSON, which `create` accepts."""
        return json.dumps([type(self).__name__.lower(), self._kwargs], default=_as_json)

    def __call__(self, desc: str, arr: Tensor) -> None:
        """Fill `arr`, by the `__init__` attribute of `desc` if it has one, else by how the name ends."""
        if not isinstance(desc, str):
            raise WrongType(f"an initializer needs the parameter's name, not {type(desc).__name__}")
        if not isinstance(arr, Array | Recipe):
            raise WrongType(f"an initializer fills an NDArray, not {type(arr).__name__}")
        own = None
        if isinstance(desc, InitDesc):
            desc.global_init = desc.global_init or self
            own = desc.attrs.get("__init__")
        with Scope(False, None):
            if own:
                chosen = create(own)
                getattr(chosen, "_init_weight", chosen)(desc, arr)
            else:
                self._method_for(desc)(desc, arr)
            if self._verbose and isinstance(arr, nd.NDArray):
                summary = self._print_func(arr) if self._print_func else float(arr.norm()) / math.sqrt(arr.size or 1)
                logging.info("Initialized %s as %s: %s", desc, own or type(self).__name__, summary)

    def _method_for(self, name: str) -> Callable[[str, Tensor], None]:
        if not isinstance(name, InitDesc):  # MXNet keeps older rules for plain strings
            if name.startswith("upsampling"):
                return self._init_bilinear
            if name.startswith("stn_loc") and name.endswith(("weight", "bias")):
                return self._init_zero if name.endswith("weight") else self._init_loc_bias
        for suffix in ("weight", "bias", "gamma", "beta"):
            if name.endswith(suffix):
                return getattr(self, f"_init_{suffix}")
        if name.endswith(("min", "moving_mean", "running_mean", "moving_inv_var", "moving_avg")):
            return self._init_zero
        return self._init_one if name.endswith(("max", "moving_var", "running_var")) else self._init_default

    def _init_zero(self, name: str, arr: Tensor) -> None:
        fill_with(arr, 0)

    def _init_one(self, name: str, arr: Tensor) -> None:
        fill_with(arr, 1)

    _init_bias = _init_beta = _init_zero
    _init_gamma = _init_one

    def _init_loc_bias(self, name: str, arr: Tensor) -> None:
        fill_with(arr, [1, 0, 0, 0, 1, 0])

    def _init_bilinear(self, name: str, arr: Tensor) -> None:
        if len(arr.shape) != 4:
            raise InvalidArgument(f"Bilinear needs a weight with 4 axes, but {name} has shape {arr.shape}")
        factor = math.ceil(arr.shape[3] / 2)
        centre = (2 * factor - 1 - factor % 2) / (2 * factor)
        fill_with(arr, np.outer(*[1 - np.abs(np.arange(size) / factor - centre) for size in arr.shape[2:]]))

    def _init_weight(self, name: str, arr: Tensor) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _init_weight")

    def _init_default(self, name: str, arr: Tensor) -> None:
        raise InvalidArgument(
            f"cannot tell how to initialize {name!r}: end its name in weight, bias, gamma or beta, "
            "or give the variable an initializer of its own with init="
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Initializer):
            return NotImplemented
        return self is other or (type(self) is type(other) and self.dumps() == other.dumps())

    def __hash__(self) -> int:
        return hash(type(self))


register = registry.get_register_func(Initializer, "initializer")
_alias = registry.get_alias_func(Initializer, "initializer")
_create = registry.get_create_func(Initializer, "initializer")


def alias(*aliases: str) -> Callable[[_Class], _Class]:
    """A decorator that registers an Initializer subclass under `aliases`, as well as its own name."""
    decorate = _alias(*aliases)
    return lambda klass: register(decorate(klass))


@overload
def create(name: str, *args: object, **kwargs: object) -> Initializer: ...
@overload
def create(name: _Ready) -> _Ready: ...
def create(name: "str | Initializer | Mixed | Load", *args: object, **kwargs: object) -> "Initializer | Mixed | Load":
    """An initializer from its registered name or from `dumps()`. An initializer is returned as it is."""
    if isinstance(name, Mixed | Load) and not (args or kwargs):
        return name
    made: Initializer = _create(name, *args, **kwargs)
    return made


def _as_filler(init: str | Filler, what: str) -> Filler:
    filler = create(init) if isinstance(init, str) else init
    if isinstance(filler, type) or not callable(filler):
        raise WrongType(f"{what} must be an initializer such as init.Xavier(), or the name of one, not {init!r}")
    return filler


class Load:
    """Takes values from a dict of arrays or a `.params` file, and the rest from `default_init`."""

    def __init__(
        self,
        param: FilePath | Mapping[str, Tensor | HostArray],
        default_init: str | Filler | None = None,
        verbose: bool = False,
    ) -> None:
        arrays = nd.load(param) if isinstance(param, str | os.PathLike) else param
        if not isinstance(arrays, Mapping):
            raise WrongType("Load needs a dict of arrays, or a file of named arrays")
        self.param = {re.sub("^(arg|aux):", "", name): array for name, array in arrays.items()}
        self.default_init: Callable[..., object] | None = (
            None if default_init is None else _as_filler(default_init, "default_init")
        )
        self.verbose = verbose

    def __call__(self, name: str, arr: Tensor) -> None:
        if name in self.param:
            if self.param[name].shape != arr.shape:
                raise InvalidArgument(f"{name} has shape {arr.shape}, but the loaded one has {self.param[name].shape}")
            with Scope(False, None):
                fill_with(arr, self.param[name])
        elif self.default_init is None:
            raise InvalidArgument(f"{name} is not among the loaded parameters, and there is no default_init")
        else:
            self.default_init(name, arr)
        if self.verbose:
            logging.info("Initialized %s by %s", name, "loading" if name in self.param else "default")


class Mixed:
    """Uses the initializer of the first regular expression that matches the start of the name."""

    def __init__(self, patterns: Sequence[str], initializers: Sequence[str | Filler]) -> None:
        if any(isinstance(given, str) or not isinstance(given, Sized) for given in (patterns, initializers)):
            raise WrongType("Mixed needs a list of patterns and a list of initializers")
        if len(patterns) != len(initializers):
            raise InvalidArgument(f"Mixed got {len(patterns)} patterns for {len(initializers)} initializers")
        self.map: list[tuple[re.Pattern[str], Callable[..., object]]] = [
            (re.compile(pattern), _as_filler(init, f"the initializer for {pattern!r}"))
            for pattern, init in zip(patterns, initializers, strict=True)
        ]

    def __call__(self, name: str, arr: Tensor) -> None:
        for pattern, initializer in self.map:
            if pattern.match(name):
                initializer(name, arr)
                return
        raise InvalidArgument(f"{name} matches none of the patterns; add '.*' as the last one")
