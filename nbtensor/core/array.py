"""The state of an array, without the methods that `nbtensor.ndarray` gives it."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from nbtensor.core import storage
from nbtensor.core.arguments import Shape
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.graph import Entry, Leaf
from nbtensor.core.spec import Spec, spec_of
from nbtensor.core.storage import Storage


class Value:
    """Anything that operators take: an array or a symbol."""

    __slots__ = ()


T = TypeVar("T", bound=Value)

# An array and its views share one record of their last write. It also lists the views, once there is one, and ends
# with the functions that want to hear of writes, if any. Every operator makes one, so it is a list: an object with
# named fields takes twice as long to make. `writes` owns it.
Stamp = list[Any]
WRITTEN_AT, VIEWS, WATCHERS = range(3)
# In place of the views: in a trace, the memory of arrays that the graph cannot write to.
UNTRACED = True


class Array(Value):
    """A spec, storage, a write stamp and a place in a graph."""

    __slots__ = ("__weakref__", "_data", "_entry", "_spec", "_stamp")

    _spec: Spec
    _data: Any  # the kind of Storage that the spec names
    _stamp: Stamp
    _entry: Entry | None

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._spec.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._spec.ndim

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return self._spec.size

    @property
    def dtype(self) -> Any:
        """The NumPy scalar type of the elements, such as `numpy.float32`."""
        return self._spec.dtype.type

    @property
    def stype(self) -> str:
        """The storage type: `default`, `csr` or `row_sparse`."""
        return self._spec.stype

    @property
    def context(self) -> Context:
        """The device that holds the array."""
        return self._spec.ctx

    ctx = context


# An array as operators and gradient rules see it: real or traced, with arithmetic and operator methods. Those are
# written with the operators, in a layer above this one, so only the type checker looks up.
if TYPE_CHECKING:
    from nbtensor.ndarray.dense_array import NDArray

    Tensor = NDArray
else:
    Tensor = Array

# The class of each storage type. `nbtensor.ndarray` fills it in.
ARRAY_CLASSES: dict[str, type[Tensor]] = {}
_new = object.__new__


def wrap(data: Storage, spec: Spec, stamp: Stamp | None = None, entry: Entry | None = None) -> Tensor:
    """An array around `data`. See `view_of` for data that another array has too."""
    array = _new(ARRAY_CLASSES[spec.stype])
    array._data, array._spec = data, spec
    array._stamp, array._entry = stamp or [0, False], entry
    return array


def adopt(data: Storage, ctx: Context) -> Tensor:
    """An array that takes over new storage on `ctx`."""
    return wrap(data, spec_of(data.shape, storage.values_of(data).dtype, storage.stype_of(data), ctx))


class Hollow:
    """Marks an array that has a spec but no values. Asking for them raises `reason`."""

    __slots__ = ()


@functools.cache
def _hollow_class(stype: str, reason: str) -> type[Tensor]:
    def refuse(*_: object) -> NoReturn:
        raise MXNetError(reason)

    base = ARRAY_CLASSES[stype]
    return type(base.__name__, (base, Hollow), {"__slots__": (), "_data": property(refuse, refuse)})


TRACED = (
    "this array is being traced and has no values yet: a hybridized forward cannot read values, "
    "branch on them, or keep its arrays for later"
)
OVERWRITTEN = (
    "an array that this gradient needs was modified in place after the forward pass used it; "
    "call backward first, or write to a copy"
)


def hollow(spec: Spec, reason: str, entry: Entry | None) -> Tensor:
    """An array with no values, which raises `reason` if anything reads them."""
    array = object.__new__(_hollow_class(spec.stype, reason))
    array._spec, array._stamp, array._entry = spec, [0, False], entry
    return array


def alias(array: Array, entry: Entry | None) -> Tensor:
    """Another array on the same memory, at another place in the graph."""
    return wrap(array._data, array._spec, array._stamp, entry)


def become(blank: Array, array: Array) -> None:
    """Turn an object that has no state yet into another array on the memory of `array`."""
    blank.__class__ = type(array)
    blank._data, blank._spec, blank._stamp, blank._entry = array._data, array._spec, array._stamp, None


def stamp_of(array: Array) -> Stamp:
    """What `wrap` needs to make another array on the memory of `array`, which it does not keep alive."""
    return array._stamp


def view_of(base: Array, data: Storage, spec: Spec, start: int = 0) -> Tensor:
    """An array around `data`, which lies in the memory of `base` from its element `start` on."""
    view = wrap(data, spec, base._stamp)
    note_view(view, base, start)
    return view


def note_view(view: Array, base: Array, start: int) -> None:
    """List `view` in the stamp of `base`, as a weak reference, its family and its span of the family's memory.

    A family is an array and its views. A detached array starts another, since it takes no part in their history.
    """
    stamp = view._stamp = base._stamp
    views = stamp[VIEWS]
    if views is UNTRACED:
        return
    if not views:
        views = stamp[VIEWS] = {}
    # Python gives the ids of dead arrays to new ones, so the dict stays about as small as the number of live views.
    known = views.get(id(base))
    if known is None or known[0]() is not base:
        known = views[id(base)] = weakref.ref(base), object(), 0, base._spec.size
    start += known[2]
    views[id(view)] = weakref.ref(view), known[1], start, start + view._spec.size


def leaf_of(array: Array) -> Leaf | None:
    """The variable behind `array`, if it has a gradient buffer."""
    return array._entry[0] if array._entry and isinstance(array._entry[0], Leaf) else None


def check_fits(target: Array, source: Array, what: str) -> None:
    """Check that `source` has the shape and dtype of `target`, which is called `what`."""
    a, b = target._spec, source._spec
    if a.shape != b.shape or a.dtype != b.dtype:
        raise InvalidArgument(f"{what} has shape {a.shape} and dtype {a.dtype}, but needs {b.shape} and {b.dtype}")
