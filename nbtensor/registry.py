"""Classes that are found by name. Each base class has one registry, in which names have no case."""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from nbtensor.core.errors import InvalidArgument, WrongType, user_frame

__all__ = ["get_alias_func", "get_create_func", "get_register_func", "get_registry"]

_Class = TypeVar("_Class", bound=type)
_registries: dict[type, dict[str, type]] = {}


class Register(Protocol):
    """Registers a class by `name` or its own, and returns it."""

    def __call__(self, klass: _Class, name: str | None = None) -> _Class: ...


def registered(base_class: type) -> dict[str, type]:
    """The registry of `base_class` itself, which later registrations change."""
    if not isinstance(base_class, type):
        raise WrongType(f"a registry belongs to a class, not to {base_class!r}")
    return _registries.setdefault(base_class, {})


def get_registry(base_class: type) -> dict[str, type]:
    """A copy of the registry of `base_class`: its registered subclasses, by their names in lower case."""
    return dict(registered(base_class))


def get_register_func(base_class: type, nickname: str) -> Register:
    """A function and decorator `register(klass, name=None)`. Messages call such a class a `nickname`."""
    classes = registered(base_class)

    def register(klass: _Class, name: str | None = None) -> _Class:
        """Make a class known by `name` or its own, in any case. Works as a decorator."""
        if not (isinstance(klass, type) and issubclass(klass, base_class)):
            raise WrongType(f"only a subclass of {base_class.__name__} can be registered, not {klass!r}")
        if not isinstance(name, str | None):
            raise WrongType(f"the name of the {nickname} must be a string, not {name!r}")
        key = (name or klass.__name__).lower()
        if classes.get(key, klass) is not klass:
            warnings.warn(f"{klass} replaces {classes[key]} as the {nickname} {key!r}", stacklevel=user_frame()[2])
        classes[key] = klass
        return klass

    return register


def get_alias_func(base_class: type, nickname: str) -> Callable[..., Callable[[_Class], _Class]]:
    """A function `alias(*aliases)`, whose result is a decorator that registers a class under those names."""
    register = get_register_func(base_class, nickname)

    def alias(*aliases: str) -> Callable[[_Class], _Class]:
        """A decorator that makes a class known by each of `aliases`."""
        if not all(isinstance(name, str) for name in aliases):
            raise WrongType(f"alias takes names, as in @alias('name'), not {aliases!r}")

        def decorate(klass: _Class) -> _Class:
            for name in aliases:
                register(klass, name)
            return klass

        return decorate

    return alias


def _described(description: str | Mapping[str, Any], nickname: str) -> tuple[object, dict[str, Any]]:
    """The name and the arguments in a dict, or in the JSON of a dict or of a pair."""
    try:
        saved = json.loads(description) if isinstance(description, str) else description
        name, arguments = (saved[nickname], saved) if isinstance(saved, Mapping) else saved
        return name, {key: value for key, value in arguments.items() if arguments is not saved or key != nickname}
    except (ValueError, KeyError, AttributeError):
        raise InvalidArgument(f"{description!r} does not describe any {nickname}") from None


def get_create_func(base_class: type, nickname: str) -> Callable[..., Any]:
    """A function `create(name, *args, **kwargs)` that makes an instance of the class registered as `name`.

    `name` may also come as the keyword `nickname`. In its place may stand an instance, which is returned, a dict of
    keywords, or the JSON of such a dict or of `[name, keywords]`.
    """
    classes = registered(base_class)

    def create(*args: Any, **kwargs: Any) -> Any:
        """An instance of a registered class, from its name and arguments."""
        name, args = (args[0], args[1:]) if args else (kwargs.pop(nickname, None), ())
        if isinstance(name, base_class) and not (args or kwargs):
            return name
        saved: dict[str, Any] = {}
        if isinstance(name, Mapping) or (isinstance(name, str) and name.startswith(("[", "{"))):
            name, saved = _described(name, nickname)
        if not isinstance(name, str):
            raise WrongType(f"expected an instance of {base_class.__name__} alone, or the name of one, not {name!r}")
        if name.lower() not in classes:
            raise InvalidArgument(f"unknown {nickname} {name!r}; the known ones are {', '.join(sorted(classes))}")
        return classes[name.lower()](*args, **saved, **kwargs)

    return create
