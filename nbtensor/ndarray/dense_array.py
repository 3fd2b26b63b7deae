"""The dense array, whose methods the sparse arrays inherit."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self, Unpack

import numpy as np

from nbtensor.core import storage
from nbtensor.core.arguments import Axes, DTypeLike, Shape, as_bool, as_choice, as_dtype, as_int, as_ints, as_number
from nbtensor.core.array import ARRAY_CLASSES, Array, Hollow, alias, become, wrap
from nbtensor.core.context import Context, as_context, backend_of
from nbtensor.core.dispatch import apply1, apply2, view
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.graph import Leaf
from nbtensor.core.modes import READS_VALUES, local, refuse_in_step
from nbtensor.core.op import Common
from nbtensor.core.spec import DENSE, expect_shape
from nbtensor.core.writes import add_to, keep_out_of_trace
from nbtensor.engine.gradient_buffers import GRAD_REQS
from nbtensor.engine.tape import backward
from nbtensor.missing import explain_missing_members
from nbtensor.ndarray import interchange, subscripts
from nbtensor.ndarray.conversion import from_numpy
from nbtensor.ndarray.integer_operators import bitwise, floor_divide, invert
from nbtensor.operators.elementwise import binary, casting
from nbtensor.operators.elementwise.binary import ADD, DIV, MUL, SUB, Binary
from nbtensor.operators.elementwise.scalar import combine
from nbtensor.operators.methods import Methods, shape_argument
from nbtensor.operators.shape.creation import zeros_of
from nbtensor.operators.shape.reshaping import ExpandDims, Flatten, Reshape, Squeeze
from nbtensor.operators.shape.slicing import Bounds, slice_between

# `files` appends the function that reads one array in MXNet's format.
RECORD_READER: list[Callable[[bytes], NDArray]] = []


class NDArray(Array, Methods):
    """An n-dimensional array. Make one with `nd.array`, `nd.zeros` and the like.

    Dense arrays are contiguous. `reshape`, `detach` and indexing that selects one contiguous
    run of rows give views; everything else copies.
    """

    __slots__ = ()

    def __init__(self, *handle: object) -> None:
        if handle != (None,):  # how MXNet's pickles begin an array, which `__setstate__` then fills
            raise WrongType(f"{type(self).__name__} has no public constructor; use nd.array or nd.sparse's functions")

    def __setstate__(self, state: dict[str, bytes]) -> None:
        """Become the array that MXNet pickled. Our own pickles have no state."""
        become(self, RECORD_READER[0](state["handle"]))

    # ---- values

    def asnumpy(self) -> np.ndarray[Any, Any]:
        """A dense NumPy copy."""
        if local.mode.builder is not None:
            refuse_in_step(READS_VALUES)
        if type(data := self._data) is np.ndarray:
            return data.copy()
        backend = backend_of(self._spec.ctx)
        host = backend.to_host(storage.to_dense(backend, data))
        return host.copy() if host is data else host

    def asscalar(self) -> Any:
        """The only element, as a NumPy scalar."""
        if self._spec.size != 1:
            raise InvalidArgument(f"an array of shape {self.shape} is not a scalar")
        if local.mode.builder is not None:
            refuse_in_step(READS_VALUES)
        return (data if type(data := self._data) is np.ndarray else self.asnumpy()).flat[0]

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self.asscalar().item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self.asnumpy().tolist()

    def __format__(self, specifier: str) -> str:
        """With a specifier such as `.3f`, the only element, or all of them as NumPy lays them out."""
        if not specifier:
            return str(self)
        if self.size == 1:
            return format(self.item(), specifier)
        return np.array2string(self.asnumpy(), formatter={"all": lambda number: format(number, specifier)})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy or self.stype != DENSE or not isinstance(self._data, np.ndarray):
            if copy is False:
                raise InvalidArgument(f"a {self.stype} array on {self.ctx} cannot become a NumPy array without a copy")
            return np.asarray(self.asnumpy(), dtype)
        refuse_in_step(READS_VALUES)
        shared = self._data.view()
        shared.flags.writeable = False  # a write would escape the stamp
        return np.asarray(shared, dtype, copy=copy)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        return interchange.export(self, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    __dlpack_device__ = interchange.dlpack_device
    __cuda_array_interface__ = property(interchange.cuda_array_interface)
    to_dlpack_for_read = interchange.to_dlpack_for_read
    to_dlpack_for_write = interchange.to_dlpack_for_write

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    def __bool__(self) -> bool:
        if self.size > 1:
            raise InvalidArgument(f"the truth value of an array of shape {self.shape} is ambiguous")
        return self.size == 1 and bool(self.asscalar())

    def __len__(self) -> int:
        if not self.shape:
            raise WrongType("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[NDArray]:
        return (self[row] for row in range(len(self)))

    def _label(self) -> str:
        return f"{type(self).__name__} {'x'.join(map(str, self.shape))} @{self.ctx}"

    def __repr__(self) -> str:
        return f"<{self._label()}, no values>" if isinstance(self, Hollow) else f"\n{self.asnumpy()}\n<{self._label()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._spec.is_mask:  # comparing it again makes the copy a mask too
            return operator.ne, (wrap(self._data, self._spec.unmasked()), 0)
        return from_numpy, (self.asnumpy(), self.ctx)

    def wait_to_read(self) -> None:
        """Return once the values are computed, which on the CPU they always are."""
        backend_of(self.ctx).synchronize()

    # ---- conversions

    def copy(self) -> Self:
        """A copy with the same storage type."""
        return casting.identity(self)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Self:
        """This array in another dtype. Without `copy`, the array itself if the cast would change nothing."""
        spec = self._spec
        if copy or as_dtype(dtype) != spec.dtype or (spec.is_mask and spec.dtype.kind in "iu"):
            return casting.cast(self, dtype)
        return self

    def tostype(self, stype: str) -> Any:
        """A copy with the storage type `default`, `csr` or `row_sparse`."""
        return casting.cast_storage(self, stype)

    def as_in_context(self, context: Context) -> Self:
        """This array if it is on `context`, else a copy there."""
        return self if context is self._spec.ctx else apply1(casting.CopyTo(ctx=as_context(context)), self)

    def copyto(self, other: NDArray | Context) -> Any:
        """Copy to a context, or into an array of the same shape, which keeps its dtype and storage type."""
        if isinstance(other, Context):
            return apply1(casting.CopyTo(ctx=other), self)
        if not isinstance(other, NDArray):
            raise WrongType(f"copyto needs an NDArray or a Context, not {type(other).__name__}")
        if other.shape != self.shape:
            raise InvalidArgument(f"cannot copy an array of shape {self.shape} into one of shape {other.shape}")
        subscripts.write_all(other, self)
        return other

    # ---- views and indexing

    def reshape(self, *sizes: Any, shape: Any = None, reverse: bool = False) -> Self:
        """A view with another shape; a copy if the array is sparse. See `nd.reshape` for the special sizes."""
        codes = as_ints(shape_argument(sizes, shape), "shape")
        return view(Reshape(shape=codes, reverse=as_bool(reverse, "reverse")), self)

    def flatten(self, inplace: bool = False) -> Self:
        """A matrix that keeps the first axis and merges all others: a copy, or with `inplace` a view."""
        return (view if inplace else apply1)(Flatten(), self)

    def expand_dims(self, axis: int, inplace: bool = False) -> Self:
        """The array with a new axis of size 1: a copy, or with `inplace` a view."""
        return (view if inplace else apply1)(ExpandDims(axis=as_int(axis, "axis")), self)

    def squeeze(self, axis: Axes = None, inplace: bool = False, **common: Unpack[Common]) -> Self:
        """The array without the given axes of size 1, or all of them: a copy, or with `inplace` a view."""
        if inplace and common:
            raise InvalidArgument(f"squeeze takes either inplace or {min(common)}")
        op = Squeeze(axis=as_ints(axis, "axis") or None)
        return view(op, self) if inplace else apply1(op, self, common)

    @property
    def T(self) -> Any:
        """A copy with the axes reversed."""
        return self if self.ndim < 2 else self.transpose()

    def __getitem__(self, key: Any) -> Any:
        return subscripts.read(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        subscripts.write(self, key, value)

    def _slices(self, begin: Bounds, end: Bounds, step: Bounds) -> tuple[tuple[slice, ...], Shape]:
        """The index for these bounds, and the shape that it selects."""
        op = slice_between(begin, end, step)
        shape = tuple(map(len, op.region(self.shape)))
        return tuple(itertools.starmap(slice, itertools.zip_longest(op.begin, op.end, op.step))), shape

    def slice_assign(self, rhs: NDArray, begin: Bounds, end: Bounds, step: Bounds = ()) -> Self:
        """Write `rhs`, which must have the shape of `slice(begin, end, step)`, into that slice. Returns this array."""
        if not isinstance(rhs, NDArray):
            raise WrongType(f"slice_assign: rhs must be an NDArray, not {type(rhs).__name__}")
        key, shape = self._slices(begin, end, step)
        expect_shape(rhs._spec, shape, "slice_assign: rhs")
        self[key] = rhs
        return self

    def slice_assign_scalar(self, value: float, begin: Bounds, end: Bounds, step: Bounds = ()) -> Self:
        """Fill `slice(begin, end, step)` with a number. Returns this array."""
        self[self._slices(begin, end, step)[0]] = as_number(value, "slice_assign_scalar: value")
        return self

    # ---- arithmetic

    __hash__ = Methods.__hash__

    def __add__(self, other: Any) -> Self:
        return apply2(ADD, self, other) if type(other) is NDArray else combine(ADD, self, other)

    def __sub__(self, other: Any) -> Self:
        return apply2(SUB, self, other) if type(other) is NDArray else combine(SUB, self, other)

    def __mul__(self, other: Any) -> Self:
        return apply2(MUL, self, other) if type(other) is NDArray else combine(MUL, self, other)

    def _in_place(self, op: Binary, other: Any) -> Self:
        mode = local.mode
        is_plain = self._spec.stype == DENSE and not mode.recording and mode.builder is None
        if (
            is_plain
            and op in (ADD, SUB)
            and self._spec.dtype.kind == "f"
            and isinstance(other, Array)
            and other.stype != DENSE
            and other._spec.unmasked() is self._spec.stored_as(other.stype)
        ):
            term: Any = other
            add_to(self, (term if op is ADD else -term)._data)
            return self
        return combine(op, self, other, {"out": self})

    def __iadd__(self, other: Any) -> Self:
        return self._in_place(ADD, other)

    def __isub__(self, other: Any) -> Self:
        return self._in_place(SUB, other)

    def __imul__(self, other: Any) -> Self:
        return self._in_place(MUL, other)

    def __itruediv__(self, other: Any) -> Self:
        return self._in_place(DIV, other)

    def __imod__(self, other: Any) -> Self:
        return self._in_place(binary.MOD, other)

    def __floordiv__(self, other: Any) -> Self:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Self:
        return floor_divide(other, self)

    def __and__(self, other: Any) -> Self:
        return bitwise("and", self, other)

    def __or__(self, other: Any) -> Self:
        return bitwise("or", self, other)

    def __xor__(self, other: Any) -> Self:
        return bitwise("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> NDArray:
        return invert(self)

    def __ifloordiv__(self, other: Any) -> Self:
        return casting.identity(self // other, out=self)

    def __iand__(self, other: Any) -> Self:
        return casting.identity(self & other, out=self)

    def __ior__(self, other: Any) -> Self:
        return casting.identity(self | other, out=self)

    def __ixor__(self, other: Any) -> Self:
        return casting.identity(self ^ other, out=self)

    # ---- gradients

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Give the array a gradient buffer of zeros, by default in its own storage type, and cut its history."""
        self._entry = Leaf(zeros_of(self._spec.for_gradient(), stype), as_choice(grad_req, "grad_req", GRAD_REQS)), 0

    @property
    def grad(self) -> Any:
        """The gradient buffer, or None if none is attached."""
        entry = self._entry
        return entry[0].grad if entry is not None and type(entry[0]) is Leaf else None

    def backward(self, out_grad: NDArray | None = None, retain_graph: bool = False, train_mode: bool = True) -> None:
        """`autograd.backward` with this array as the head. `out_grad` defaults to ones."""
        backward(self, out_grad, retain_graph, train_mode)

    def detach(self) -> NDArray:
        """A view of the same values that has no history."""
        if local.mode.builder is None:
            return alias(self, None)
        detached = view(casting.BlockGrad(), self)
        if not local.mode.builder.makes_symbols:
            keep_out_of_trace(detached)
        return detached


ARRAY_CLASSES[DENSE] = NDArray


explain_missing_members(NDArray)
