"""Dictionaries of parameters, keyed by attribute path and also searchable by MXNet 1.x name."""

from __future__ import annotations

import logging
from collections.abc import Container, Mapping
from typing import Any, Self

import numpy as np

from nbtensor.core.array import Tensor
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.modes import is_aliased
from nbtensor.core.spec import DENSE
from nbtensor.gluon.constant import Constant
from nbtensor.gluon.initial_values import Contexts, InitLike, as_contexts, as_initializer
from nbtensor.gluon.loading import load_values, read_named, save_named
from nbtensor.gluon.parameter import Parameter, renamings

# What `setattr` may change on each parameter.
_SETTABLE = ("grad_req", "lr_mult", "wd_mult", "init", "dtype", "shape")


def by_path(parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """The dict with attribute paths, by which stored files know parameters, for the names that the alias made its keys.

    A name stays where another parameter has the path.
    """
    found: dict[str, Parameter] = {}
    for key, parameter in parameters.items():
        if isinstance(parameters, ParameterDict):
            paths = parameters._paths.get(key)
        else:  # a dict that the user made from a collected one
            paths = parameter._collected_at if key == parameter.name else None
        for path in paths or (key,):
            if found.setdefault(path, parameter) is not parameter:
                found[key] = parameter
    return found


class ParameterDict(dict[str, Parameter]):
    """A dict of parameters. A key that it lacks is tried as a parameter's `name`.

    `get` creates parameters whose names start with `prefix`, unless `shared` already has them.
    """

    # The key for each name, and the count of renamings at which that held. It is made at the first search.
    _index: tuple[dict[object, str], int] | None = None
    # The attribute paths for each key that is a 1.x name. It is replaced, never changed.
    _paths: Mapping[str, tuple[str, ...]] = {}

    def __init__(self, prefix: str = "", shared: Mapping[str, Parameter] | None = None) -> None:
        if not isinstance(prefix, str):
            raise WrongType(f"prefix must be a string, not {type(prefix).__name__}")
        super().__init__()
        self._prefix = prefix
        self._shared: ParameterDict | None = None
        if isinstance(shared, ParameterDict):
            self._shared = shared
        elif shared is not None:
            self._shared = ParameterDict()
            self._shared |= shared

    @property
    def prefix(self) -> str:
        """What `get` puts before each name."""
        return self._prefix

    @property
    def _params(self) -> Self:
        """Where MXNet keeps the items."""
        return self

    def __repr__(self) -> str:
        rows = "".join(f"  {key}: {parameter!r}\n" for key, parameter in self.items())
        return f"{self._prefix}{' ' * bool(self._prefix)}(\n{rows})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_index": None}

    def __setitem__(self, key: str, parameter: Parameter) -> None:
        if not isinstance(parameter, Parameter):
            raise WrongType(f"{key!r} must be a Parameter, not {type(parameter).__name__}")
        if self._index is not None and not super().__contains__(key):
            self._index[0].setdefault(parameter._indexed_name(), key)
        else:
            self._index = None
        super().__setitem__(key, parameter)

    def setdefault(self, key: str, default: Parameter) -> Parameter:
        """As for any dict."""
        if not super().__contains__(key):
            self[key] = default
        return self[key]

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self._index = None
        return super().__ior__(other)

    def _named(self, name: object) -> Parameter | None:
        """The first parameter with this name."""
        if self._index is not None and self._index[1] == renamings.count:
            key = self._index[0].get(name)
            if key is None:
                return None
            if (found := super().get(key)) is not None and found.name == name:  # unless it has been removed
                return found
        keys: dict[object, str] = {item._indexed_name(): key for key, item in reversed(self.items())}
        self._index = keys, renamings.count
        return self[keys[name]] if name in keys else None

    def __missing__(self, name: str) -> Parameter:
        found = self._named(name) or by_path(self).get(name)
        if found is None:
            raise KeyError(f"no parameter {name!r} among {', '.join(self) or 'none'}")
        return found

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._named(name) is not None

    def _distinct(self) -> list[Parameter]:
        return list(dict.fromkeys(self.values()))

    # ---- creating

    def _shared_as(self, name: str) -> Parameter | None:
        """The parameter that `shared` offers for the unprefixed `name`."""
        if self._shared is None:
            return None
        found = self._shared._named(self._prefix + name)
        if found is None and self._shared.prefix == self._prefix:
            return dict.get(self._shared, name)
        return found

    def _key_for(self, name: str) -> str:
        return self._prefix + name

    def _find_or_add(self, name: str, new: Parameter | None) -> Any:
        found = self._named(self._prefix + name)
        if found is None:
            found = self._shared_as(name) or new
            if found is not None:
                found._is_prefixed = True
                self[self._key_for(name)] = found
        return found

    def get(self, name: str, *default: Any, **attributes: Any) -> Any:
        """The parameter `prefix + name`, created with `attributes` if absent. Given a default, `dict.get`."""
        if default:
            return self[name] if name in self else default[0]
        if not attributes and name in self and self._named(self._prefix + name) is None:
            return self[name]
        new = Parameter(self._prefix + name, **attributes)
        known = self._named(new.name) or self._shared_as(name)
        if known is not None:
            reconcile(known, new, attributes)
        return self._find_or_add(name, new)

    def get_constant(self, name: str, value: Any = None) -> Constant:
        """The constant `prefix + name`, created with `value` if absent."""
        known = self._named(self._prefix + name) or self._shared_as(name)
        if known is None and value is None:
            raise KeyError(f"no constant {self._prefix + name!r}; pass a value to create it")
        new = None if value is None else Constant(self._prefix + name, value)
        if known is not None and not isinstance(known, Constant):
            raise InvalidArgument(f"{known.name!r} is a Parameter, not a Constant")
        if known and new and not np.array_equal(known.value.asnumpy(), new.value.asnumpy()):
            raise InvalidArgument(f"the constant {known.name!r} already has another value")
        return self._find_or_add(name, new)

    def update(self, other: Mapping[str, Parameter]) -> None:  # type: ignore[override]
        """Add the parameters of `other`. One whose key is taken goes under its `name`, so that none is lost."""
        added: dict[str, Parameter] = {}
        for key, parameter in as_parameters(other, "update").items():
            keys = (k for k in (key, parameter.name) if added.get(k, dict.get(self, k, parameter)) is parameter)
            free = next(keys, None)
            if free is None:
                raise InvalidArgument(f"two different parameters are called {parameter.name!r}")
            added[free] = parameter
        for key, parameter in added.items():
            if not super().__contains__(key):
                self[key] = parameter
        self._paths = {**getattr(other, "_paths", {}), **self._paths}

    # ---- acting on every parameter

    def initialize(
        self, init: InitLike = None, ctx: Contexts = None, verbose: bool = False, force_reinit: bool = False
    ) -> None:
        """Initialize each parameter by its own `init`, else by `init`, which defaults to `Uniform()`."""
        default = as_initializer("uniform" if init is None else init)
        for parameter in self._distinct():
            parameter._check_initializable()
            parameter._check_change(contexts=as_contexts(ctx))
            if parameter.init is not None:
                as_initializer(parameter.init)
        for parameter in self._distinct():
            parameter.initialize(None, ctx, default, force_reinit)
            if verbose:
                logging.info("Initialized %s by %s", parameter.name, parameter.init or type(default).__name__)

    def zero_grad(self) -> None:
        """Set every gradient to zero."""
        for parameter in self.values():
            parameter.zero_grad()

    def reset_ctx(self, ctx: Contexts) -> None:
        """Move every parameter to one context or a list of them."""
        as_contexts(ctx)
        self.list_ctx()  # raises for an uninitialized parameter, before any has moved
        for parameter in self._distinct():
            parameter._check_change(contexts=as_contexts(ctx))
        for parameter in self._distinct():
            parameter.reset_ctx(ctx)

    def list_ctx(self) -> list[Context]:
        """The contexts that hold any of the parameters."""
        return list(dict.fromkeys(ctx for parameter in self.values() for ctx in parameter.list_ctx()))

    def setattr(self, name: str, value: object) -> None:
        """Set an attribute, such as `grad_req` or `lr_mult`, of every parameter."""
        if name not in _SETTABLE:
            raise InvalidArgument(f"setattr can set {', '.join(_SETTABLE)}, not {name!r}")
        for parameter in self._distinct():
            setattr(parameter, name, value)

    # ---- files

    def save(self, filename: FilePath, strip_prefix: str = "") -> None:
        """Save the values under their keys; with `strip_prefix`, under their keys or names less that prefix."""
        values = {}
        for key, parameter in self.items():
            name = next((name for name in (key, parameter.name) if name.startswith(strip_prefix)), None)
            if name is None:
                raise InvalidArgument(f"the name of parameter {key!r} does not start with {strip_prefix!r}")
            values[name.removeprefix(strip_prefix)] = parameter._saved()
        save_named(filename, values)

    def load(
        self,
        filename: FilePath,
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """`load_dict` from a file."""
        options = ctx, allow_missing, ignore_extra, cast_dtype, dtype_source
        values, paths = read_named(filename), by_path(self)
        load_values(self, values, *options, prefix=restore_prefix, aliases=paths, file=filename, is_disposable=True)

    def load_dict(
        self,
        param_dict: Mapping[str, Tensor],
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        filename: FilePath | None = None,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Set the parameters from arrays named without `restore_prefix`. See `Block.load_parameters`."""
        options = ctx, allow_missing, ignore_extra, cast_dtype, dtype_source
        load_values(self, param_dict, *options, prefix=restore_prefix, aliases=by_path(self), file=filename)


class OwnParameters(ParameterDict):
    """`Block.params`: the block's own parameters, without its children's. Under the alias, names are the keys."""

    def __init__(self, prefix: str = "", shared: Mapping[str, Parameter] | None = None) -> None:
        super().__init__(prefix, shared)
        self._is_keyed_by_name = is_aliased()

    def _key_for(self, name: str) -> str:
        return self._prefix + name if self._is_keyed_by_name or name in self.keys() else name

    def _follow(self, attributes: dict[str, Parameter], name: str, parameter: Parameter | None) -> None:
        """Set or remove one of the block's `attributes`, here too."""
        old = attributes.get(name)
        if parameter is None:
            attributes.pop(name, None)
        else:
            attributes[name] = parameter
        if self._is_keyed_by_name:
            if old is not None and old not in attributes.values():
                self.pop(old.name if dict.get(self, old.name) is old else name, None)
            if parameter is not None:
                self[parameter.name if dict.get(self, parameter.name, parameter) is parameter else name] = parameter
        elif parameter is None:
            self.pop(name, None)
        else:
            self._place(attributes, name, old is None)

    def _place(self, attributes: dict[str, Parameter], name: str, is_new: bool) -> None:
        # Those from `get` wait under a key of their own, after the others, until they are assigned.
        parameter, count = attributes[name], len(attributes) - is_new
        if len(self) == count + 1 and next(reversed(self.values())) is parameter:
            self.popitem()
        if len(self) == count:
            self[name] = parameter
            return
        waiting = {key: item for key, item in self.items() if key not in attributes and item is not parameter}
        self.clear()
        self.update(attributes)
        self.update(waiting)

    def _by_attribute(self, attributes: dict[str, Parameter]) -> Mapping[str, Parameter]:
        """The parameters under the last parts of their paths, given those that are `attributes` of the block."""
        if not self._is_keyed_by_name:
            return self
        assigned = set(attributes.values())
        others = {key: item for key, item in self.items() if item not in assigned}
        short = {key: key.removeprefix(self._prefix) for key in others}
        return attributes | {key if short[key] in attributes else short[key]: item for key, item in others.items()}


class CollectedParameters(ParameterDict):
    """The result of `Block.collect_params`, whose `get` creates nothing unless given attributes."""

    def get(self, name: str, *default: Any, **attributes: Any) -> Any:
        """The parameter with this key, this name, or this name after the prefix; else the default or None."""
        if attributes:
            return super().get(name, *default, **attributes)
        return super().get(name, self._named(self._prefix + name) or next(iter(default), None))


def as_parameters(parameters: object, caller: str) -> Mapping[str, Parameter]:
    """Check that `parameters` maps names to Parameters."""
    if isinstance(parameters, ParameterDict):
        return parameters  # checking it for each block that shares from it would take quadratic time
    if not isinstance(parameters, Mapping):
        raise InvalidArgument(f"{caller} needs a dict such as collect_params() gives, not {type(parameters).__name__}")
    for name, parameter in parameters.items():
        if not isinstance(parameter, Parameter):
            raise WrongType(f"{caller}: {name!r} must be a Parameter, not {type(parameter).__name__}")
    return parameters


def reconcile(known: Parameter, asked: Parameter, attributes: Container[str] = ("dtype",)) -> None:
    """Check that `known` can stand in for `asked` in shape, sparsity and `attributes`, and complete its shape."""
    shape = known._merged_shape(asked.shape)
    for attribute in ("dtype", "stype", "grad_stype", "grad_req", "lr_mult", "wd_mult"):
        have, want = getattr(known, attribute), getattr(asked, attribute)
        if have != want and (attribute in attributes or (attribute.endswith("stype") and want != DENSE)):
            raise InvalidArgument(f"parameter {known.name!r} has {attribute} {have}, but {want} is asked for")
    known.shape = shape
    if known.init is None:
        known.init = asked.init
