"""The private names of MXNet's blocks and parameters that libraries use, as views of our own state."""

from collections.abc import Callable
from typing import Any

from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.initial_values import Contexts, as_contexts


class view:
    """A computed attribute that gives way to one of the same name that a subclass assigns for its own ends."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else self._read(instance)


def _following_data(read: Callable[[Any], Any]) -> property:
    """What a parameter that takes over another's `_data` copies too. Here it comes with the arrays."""
    return property(read, lambda self, value: None)


class PrivateParameterNames:
    """A base of `Parameter`."""

    @property
    def _data(self: Any) -> list[Tensor] | None:
        return list(self._arrays.values()) or None

    @_data.setter
    def _data(self: Any, arrays: list[Tensor] | None) -> None:
        self._arrays = {array.ctx: array for array in arrays or ()}

    _grad = _following_data(lambda self: [x.grad for x in self._arrays.values() if x.grad is not None] or None)
    _ctx_list = _following_data(lambda self: list(self._arrays) or None)
    _ctx_map = _following_data(lambda self: {ctx: at for at, ctx in enumerate(self._arrays)} or None)
    _trainer = None  # no parameter needs one

    @property
    def _deferred_init(self: Any) -> tuple[Any, ...]:
        return self._deferred or ()

    @_deferred_init.setter
    def _deferred_init(self: Any, deferred: tuple[Any, ...]) -> None:
        self._deferred = deferred or None

    def _check_and_get(self: Any, arrays: list[Tensor] | None, ctx: Any) -> Any:
        """The item of `_data` or `_grad` for a context, or all of them if `ctx` is `list`."""
        copies = self.list_data()
        arrays = arrays or copies  # the values may have been drawn only now
        return arrays if ctx is list else arrays[list(map(id, copies)).index(id(self._on(ctx)))]

    def _load_init(
        self: Any, data: Tensor, ctx: Contexts, cast_dtype: bool = False, dtype_source: str = "current"
    ) -> None:
        """Take a saved value, whose shape may have been put in `_shape` just before."""
        self._check_value(data)
        if data.dtype != self.dtype and not cast_dtype:
            raise InvalidArgument(f"parameter {self.name!r} has dtype {self.dtype}, but got dtype {data._spec.dtype}")
        if cast_dtype and dtype_source == "saved":
            self.cast(data.dtype)
        if any(array.shape != data.shape for array in self._arrays.values()):
            self._install(data, as_contexts(ctx) or list(self._arrays), False)
        else:
            self._assign(data, as_contexts(ctx), False)

    def _reduce(self: Any) -> Tensor:
        """A copy of the values, averaged over the contexts."""
        return self._average().copy()


class PrivateBlockNames:
    """A base of `Block`."""

    _prefix = view(lambda self: self._scope.prefix)
    _name = view(lambda self: self._scope.prefix.removesuffix("_"))
    _params = view(lambda self: self._scope.params)
    _active = view(lambda self: vars(self).get("_graphs") is not None)

    def _clear_cached_op(self: Any) -> None:
        self._note_change()
