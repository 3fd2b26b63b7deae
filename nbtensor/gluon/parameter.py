"""Parameters: the arrays that a model learns, with their gradients."""

from __future__ import annotations

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from nbtensor.core.arguments import DType, DTypeLike, Shape, as_choice, as_dtype, as_ints
from nbtensor.core.array import Hollow, Tensor, alias, hollow, leaf_of
from nbtensor.core.context import Context, as_context, current_context
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType, user_frame
from nbtensor.core.graph import Leaf
from nbtensor.core.modes import Scope, local
from nbtensor.core.spec import DENSE, ROW_SPARSE, STYPES, spec_of
from nbtensor.engine.gradient_buffers import GRAD_REQS
from nbtensor.gluon.initial_values import Contexts, InitLike, as_contexts, as_initializer, initial_value, real_arrays
from nbtensor.gluon.stored_values import placed_as, stored_as, write_values
from nbtensor.gluon.tracing.changes import changes
from nbtensor.gluon.v1.private_names import PrivateParameterNames
from nbtensor.ndarray.constructors import array as new_array
from nbtensor.ndarray.dense_array import NDArray
from nbtensor.ndarray.streamed import fixed_table, source_of
from nbtensor.operators.lookup.rows import retain
from nbtensor.operators.shape.creation import zeros_of

if TYPE_CHECKING:
    from nbtensor.initializer.base import Filler
    from nbtensor.kvstore.sharding import Table
    from nbtensor.optimizer.base import Index
    from nbtensor.optimizer.updater import Updater
    from nbtensor.symbol import Symbol
    from nbtensor_ops.backend import HostArray

__all__ = ["DeferredInitializationError", "Parameter"]


class DeferredInitializationError(MXNetError):
    """A parameter has no values yet, because its shape is learned from the first call of its block."""


class _SymbolicCall(threading.local):
    # While a block runs on symbols: the variable that stands for each parameter.
    variables: dict[Parameter, Symbol] | None = None


symbolic_call = _SymbolicCall()


class _Renamings:
    # How often a parameter has been renamed after a dict had indexed its name.
    count = 0


renamings = _Renamings()

# Threads that make a block's first call together must agree on its values.
_first_values = threading.RLock()
os.register_at_fork(after_in_child=_first_values._at_fork_reinit)  # type: ignore[attr-defined]


class Parameter(PrivateParameterNames):
    """An array with a gradient, kept on one or more contexts.

    A size of 0 (or -1) in `shape` is unknown; with `allow_deferred_init` the block's first call settles
    it. `stype` and `grad_stype` are the storage types of the values and the gradient. Row-sparse
    values keep every row stored. The block that first holds a parameter puts its prefix before `name`.
    """

    # Set once a distributed Trainer has sharded the values. The arrays then have only their gradients.
    _table: Table | None = None
    _path: str | None = None  # of the file that holds the values, for a FileParameter
    _is_indexed = False
    _collected_at: tuple[str, ...] = ()  # its attribute paths in the latest `collect_params` under the alias
    # A file of parameters may have further arrays for this one, under its name with these endings.
    _saved_beside: tuple[str, ...] = ()
    # Set by the layers that hold tables: whether steps round float16 values at random. bfloat16 ones always are.
    _rounds_at_random = False
    # A distributed Trainer's way to make newly drawn values the same on every rank.
    _share_drawn: weakref.WeakMethod[Callable[[Parameter], None]] | None = None
    # Whether a subclass gives layers other values than the stored ones, as weight dropout does.
    _overrides_data = False

    def __init_subclass__(cls) -> None:
        cls._overrides_data = cls.data is not Parameter.data

    def __init__(
        self,
        name: str = "weight",
        grad_req: str = "write",
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike = "float32",
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        init: InitLike = None,
        allow_deferred_init: bool = False,
        differentiable: bool = True,
        stype: str = DENSE,
        grad_stype: str = DENSE,
    ) -> None:
        if not isinstance(name, str):
            raise WrongType(f"a Parameter's name must be a string, not {name!r}")
        self.name, self.lr_mult, self.wd_mult, self.init = name, lr_mult, wd_mult, init
        self._is_prefixed = False
        self._allow_deferred_init, self._differentiable = bool(allow_deferred_init), bool(differentiable)
        self._stype: str = as_choice(stype, "stype", STYPES)
        self._grad_stype: str = as_choice(grad_stype, "grad_stype", STYPES)
        self._dtype = as_dtype(dtype)
        self._arrays: dict[Context, Tensor] = {}
        # The initializer and the contexts, from `initialize` until the shape is known.
        self._deferred: tuple[Filler, list[Context]] | None = None
        self._var: Symbol | None = None
        self._shape: Shape | None = None
        self._shape = self._merged_shape(shape)
        self.grad_req = grad_req

    @property
    def name(self) -> str:
        """The MXNet 1.x name."""
        return self.__dict__["name"]

    @name.setter
    def name(self, name: str) -> None:
        self.__dict__["name"] = name
        renamings.count += self._is_indexed

    def _indexed_name(self) -> str:
        self._is_indexed = True
        return self.name

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.name} (shape={self._shape}, dtype={self._dtype})"

    def __getstate__(self) -> dict[str, Any]:
        grads = [array.grad for array in self._arrays.values()]
        return self.__dict__ | {"_var": None, "_share_drawn": None, "_grads": grads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        grads = state.pop("_grads")
        self.__dict__.update(state)
        if self._stype == ROW_SPARSE and not all(array._data.is_full for array in self._arrays.values()):
            self._arrays = {ctx: stored_as(array, self._stype, True) for ctx, array in self._arrays.items()}
        for array, grad in zip(self._arrays.values(), grads, strict=True):
            if leaf_of(array) is None:
                self._attach(array, grad)

    # ---- attributes

    @property
    def shape(self) -> Any:
        """The size of each axis, 0 where unknown. Assigning fills in the unknown sizes."""
        return self._shape

    @shape.setter
    def shape(self, shape: int | Sequence[int] | None) -> None:
        self._shape = self._merged_shape(shape)

    def _merged_shape(self, shape: int | Sequence[int] | None) -> Shape | None:
        if shape is None:
            return self._shape
        given = tuple([0 if size == -1 else size for size in as_ints(shape, "shape")])
        known = (0,) * len(given) if self._shape is None else self._shape
        if any(size < 0 for size in given):
            raise InvalidArgument(f"parameter {self.name!r} cannot have shape {given}")
        if len(known) != len(given) or any(a and b and a != b for a, b in zip(known, given, strict=True)):
            raise InvalidArgument(f"parameter {self.name!r} has shape {known}, which does not fit shape {given}")
        return tuple([a or b for a, b in zip(known, given, strict=True)])

    @property
    def _has_shape(self) -> bool:
        return self._shape is not None and all(self._shape)

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the values, and unless it is bfloat16, of the gradient. Assigning is `cast`."""
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: DTypeLike) -> None:
        self.cast(dtype)

    @property
    def stype(self) -> str:
        """The storage type of the values."""
        return self._stype

    @property
    def grad_stype(self) -> str:
        """The storage type of the gradient."""
        return self._grad_stype

    @property
    def grad_req(self) -> str:
        """Whether a backward pass replaces the gradient (`write`), adds to it (`add`) or computes none (`null`)."""
        return self._grad_req

    @grad_req.setter
    def grad_req(self, grad_req: str) -> None:
        as_choice(grad_req, "grad_req", GRAD_REQS)
        self._grad_req: str = grad_req if self._differentiable else "null"
        for array in self._arrays.values():
            leaf = leaf_of(array)
            if leaf is not None:
                leaf.grad_req = self._grad_req  # also for graphs that are already recorded
            if leaf is None or self._grad_req == "null":
                self._attach(array, None)

    # ---- getting values

    def initialize(
        self, init: InitLike = None, ctx: Contexts = None, default_init: InitLike = None, force_reinit: bool = False
    ) -> None:
        """Draw values from `init`, else the parameter's own `init`, else `default_init`, else `Uniform()`."""
        if self._arrays and not force_reinit:
            problem = f"parameter {self.name!r} is already initialized and keeps its values; pass force_reinit=True"
            warnings.warn(problem, stacklevel=user_frame()[2])
            return
        chosen = as_initializer(next((x for x in (init, self.init, default_init) if x is not None), "uniform"))
        contexts = as_contexts(ctx) or list(self._arrays) or [current_context()]
        self._check_initializable()
        if self._has_shape:
            self._draw(chosen, contexts)
        else:
            self._deferred = chosen, contexts

    def _check_initializable(self) -> None:
        if not self._has_shape and not self._allow_deferred_init:
            raise InvalidArgument(
                f"cannot initialize parameter {self.name!r}, whose shape {self._shape} is not fully known; "
                "give every size, or pass allow_deferred_init=True"
            )

    def _check_change(self, dtype: DType | None = None, contexts: list[Context] | None = None) -> None:
        """Raise if the values cannot have this dtype or these contexts. A block asks before it changes any."""

    def _check_assignable(self) -> None:
        """Raise if the values cannot be overwritten."""

    def _draw(self, init: Filler, contexts: list[Context]) -> None:
        with real_arrays():
            spec = spec_of(tuple(self.shape), self._dtype, self._stype, contexts[0])
            self._install(initial_value(init, self.name, spec), contexts, True)
            if self._share_drawn is not None and (share := self._share_drawn()) is not None:
                share(self)

    def _finish_deferred_init(self) -> None:
        """Draw the values that `initialize` put off, if the shape has become known."""
        with _first_values:
            if self._deferred is not None and self._has_shape:
                self._draw(*self._deferred)

    def _install(self, value: Tensor, contexts: list[Context], is_disposable: bool) -> None:
        """Make new arrays of `value`. It may be taken over if it is disposable."""
        if self._table is not None:
            self._table.assign(value)
            return
        arrays: dict[Context, Tensor] = {}
        with real_arrays():
            for ctx in contexts:
                placed = placed_as(value, self._dtype, ctx)
                arrays[ctx] = stored_as(placed, self._stype, is_disposable or placed is not value)
                self._attach(arrays[ctx], None)
        had_arrays, self._shape, self._arrays, self._deferred = bool(self._arrays), value.shape, arrays, None
        if had_arrays:
            changes.note_replaced_arrays()

    def _attach(self, array: Tensor, grad: Tensor | None) -> None:
        if self._grad_req == "null":
            array._entry = None
            return
        with real_arrays():
            grad = zeros_of(array._spec.for_gradient(), self._grad_stype) if grad is None else grad
            array._entry = Leaf(grad, self._grad_req), 0

    def set_data(self, data: Any) -> None:
        """Copy `data`, of any storage type and dtype, into the values on every context."""
        if isinstance(data, Hollow) or local.mode.builder is not None:
            raise MXNetError(f"parameter {self.name!r} cannot be set inside a hybridized forward")
        value = data if isinstance(data, Tensor) else new_array(data, dtype=self._dtype)
        self._check_value(value)
        self._assign(value, None, value is not data)

    def _check_value(self, value: Tensor, label: str | None = None) -> None:
        known, given = self._shape, value.shape
        if known is not None and (
            len(known) != len(given) or any(a and a != b for a, b in zip(known, given, strict=True))
        ):
            raise InvalidArgument(f"parameter {label or self.name!r} has shape {known}, but got shape {given}")

    def _assign(self, value: Tensor, contexts: list[Context] | None, is_disposable: bool) -> None:
        """Take a checked value: in place if possible, so that whoever holds the arrays sees it."""
        with _first_values, real_arrays():
            if not self._arrays or (contexts and contexts != list(self._arrays)):
                planned = self._deferred[1] if self._deferred else [current_context()]
                self._install(value, contexts or planned, is_disposable)
                return
            if any(map(source_of, self._arrays.values())):  # there is no memory to write to
                self._install(value, list(self._arrays), is_disposable)
                return
            for array in self._arrays.values():
                write_values(array, value)

    def cast(self, dtype: DTypeLike) -> None:
        """Convert the values and the gradient to `dtype`."""
        dtype = as_dtype(dtype)
        if dtype == self._dtype:
            return
        arrays = {}
        with real_arrays():
            for ctx, old in self._arrays.items():
                new = arrays[ctx] = old.astype(dtype)
                self._attach(new, None if old.grad is None else old.grad.astype(new._spec.for_gradient().dtype))
                if (old_leaf := leaf_of(old)) and (new_leaf := leaf_of(new)):
                    new_leaf.is_fresh = old_leaf.is_fresh
        self._dtype, self._arrays, self._var = dtype, arrays, None
        if arrays:
            changes.note_replaced_arrays()

    def reset_ctx(self, ctx: Contexts) -> None:
        """Move the values to one context or a list of them. The gradients start again from zero."""
        contexts = as_contexts(ctx) or [current_context()]
        if self._arrays:
            if contexts != list(self._arrays):
                if self._table is not None:
                    raise MXNetError(f"parameter {self.name!r} is sharded over the ranks, and cannot be moved")
                self._install(self._average(), contexts, False)
        elif self._deferred is not None:
            self._deferred = self._deferred[0], contexts
        else:
            raise self._no_values()

    def _average(self) -> Tensor:
        """One value for all contexts. Only statistics, such as BatchNorm's, differ between them."""
        first, *others = self.list_data()
        if source_of(first) is not None:
            # Until it is sharded, a parameter is streamed only from a fixed source.
            return cast(Tensor, fixed_table(first)) if self._table is None else self._table.whole()
        with real_arrays():
            others = [other.as_in_context(first.ctx) for other in others]
            if self._grad_req != "null" or self._dtype.kind != "f" or not others:
                return alias(first, None)
            return first + sum([other - first for other in others[1:]], others[0] - first) / (1 + len(others))

    # ---- what a parameter with more state than its values overrides

    def _traced_arrays(self) -> Iterable[Tensor]:
        """The arrays that a trace captures when it reads this parameter."""
        return self._arrays.values()

    def _follow(self, updater: Updater, index: Index) -> None:
        """Learn that `updater` keeps this parameter's optimizer state, under `index`."""

    def _saved(self) -> dict[str, Tensor]:
        """The arrays for a file of parameters, by what follows this parameter's name there."""
        return {"": self._average()}

    def _loader(self, label: str, value: Tensor, beside: Mapping[str, Tensor]) -> Callable[..., None]:
        """Check what was `_saved` under `label`. Returns a function like `_assign` that takes it."""
        self._check_value(value, label)
        return self._assign

    def _companions(self) -> dict[str, HostArray]:
        """The live host arrays that a checkpoint must save beside the values."""
        return {}

    def _check_resume(self, shape: Shape, companions: dict[str, HostArray]) -> None:
        """Raise unless a checkpoint's values of this shape, and their companions, fit."""
        if companions:
            raise InvalidArgument(f"parameter {self.name!r} has no use for the saved {', '.join(companions)}")
        self._check_value(hollow(spec_of(shape, self._dtype, DENSE, current_context()), "only a shape", None))

    def _resume(self, shape: Shape, companions: dict[str, HostArray]) -> None:
        """Take a checkpoint's companions, and get arrays of its shape for the values to be written to."""

    # ---- reading

    def _no_values(self) -> MXNetError:
        if self._deferred is not None:
            return DeferredInitializationError(
                f"parameter {self.name!r} is not initialized yet, since its shape {self._shape} is learned from "
                "the first call of its block; call the block on a batch, or give the size (in_units, in_channels)"
            )
        return MXNetError(
            f"parameter {self.name!r} has not been initialized; call initialize() or load_parameters() on its "
            "block. Blocks kept in a list or a dict are reached only if given to register_child"
        )

    def _copies(self) -> dict[Context, Tensor]:
        if not self._arrays:
            self._finish_deferred_init()
            if not self._arrays:
                raise self._no_values()
        return self._arrays

    def _on(self, ctx: Context | None) -> Tensor:
        arrays = self._arrays or self._copies()
        if ctx is None and len(arrays) == 1:
            (array,) = arrays.values()
            return array
        ctx = as_context(ctx)
        if ctx in arrays:
            return arrays[ctx]
        for other, array in arrays.items():
            if other.device_type != ctx.device_type and "gpu" not in (other.device_type, ctx.device_type):
                return array  # pinned and shared memory are the CPU's
        raise MXNetError(f"parameter {self.name!r} was initialized on {list(arrays)}, not on {ctx}; see reset_ctx")

    def data(self, ctx: Context | None = None) -> Tensor:
        """The values on `ctx`, by default the only context or else the current one. Not a copy."""
        if symbolic_call.variables is not None:
            return cast(Tensor, self.var())  # a forward written for arrays is running on symbols
        return self._on(ctx)

    def list_data(self) -> list[Tensor]:
        """The values on each context."""
        return list(self._copies().values())

    def _grad_of(self, array: Tensor) -> Tensor:
        leaf = leaf_of(array)
        if leaf is None:
            raise MXNetError(f"parameter {self.name!r} has no gradient, since its grad_req is 'null'")
        return leaf.grad

    def grad(self, ctx: Context | None = None) -> Tensor:
        """The gradient buffer on `ctx`."""
        return self._grad_of(self._on(ctx))

    def list_grad(self) -> list[Tensor]:
        """The gradient buffer on each context."""
        return [self._grad_of(array) for array in self.list_data()]

    def list_ctx(self) -> list[Context]:
        """The contexts that hold the values, or will once the shape is known."""
        return list(self._deferred[1] if self._deferred else self._copies())

    def zero_grad(self) -> None:
        """Set the gradient to zero on every context. A row-sparse one then stores no rows."""
        with real_arrays():
            for array in self._arrays.values():
                if array.grad is not None:
                    array.grad[:] = 0

    def row_sparse_data(self, row_id: Tensor) -> Tensor:
        """A row-sparse copy of the rows `row_id`, on their context. Its gradient is the parameter's."""
        if symbolic_call.variables is not None:
            return cast(Tensor, self.var())  # a forward written for arrays is running on symbols
        if not isinstance(row_id, Tensor):
            raise WrongType(f"row_id must be an NDArray, not {type(row_id).__name__}")
        return self._rows(self._on(row_id.ctx), row_id)

    def list_row_sparse_data(self, row_id: Tensor) -> list[Tensor]:
        """`row_sparse_data` on each context."""
        if not isinstance(row_id, Tensor):
            raise WrongType(f"row_id must be an NDArray, not {type(row_id).__name__}")
        return [self._rows(array, row_id.as_in_context(array.ctx)) for array in self.list_data()]

    def _rows(self, array: Tensor, row_id: Tensor) -> Tensor:
        if local.mode.builder is not None:
            return retain(array, row_id)
        with Scope(False, None):
            if self._table is None:
                rows = retain(array, row_id)
            else:
                rows = self._table.fetch_ids(row_id, self.name).as_in_context(array.ctx)
        rows._entry = array._entry  # so that the rows may be fetched before recording starts
        return rows

    def var(self) -> Symbol:
        """The symbol that stands for this parameter."""
        known = (symbolic_call.variables or {}).get(self)
        if known is not None:
            return known
        if self._var is None:
            self._var = self._new_var(self.name)
        return self._var

    def _new_var(self, name: str) -> Symbol:
        from nbtensor import symbol  # training on arrays does without it

        init = self.init if isinstance(self.init, str) or hasattr(self.init, "dumps") else None
        options: dict[str, Any] = {"lr_mult": self.lr_mult, "wd_mult": self.wd_mult, "init": init, "stype": self._stype}
        if self._grad_stype != self._stype:
            options["__grad_stype__"] = self._grad_stype  # for SymbolBlock; MXNet passes over it
        return symbol.var(name, shape=self._shape, dtype=self._dtype, **options)


def __getattr__(name: str) -> Any:
    """MXNet programs also import from here two classes that are built on this module, and the types of values."""
    if name == "tensor_types":
        from nbtensor.symbol import Symbol

        return Symbol, NDArray
    if name not in ("Constant", "ParameterDict"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(sys.modules["nbtensor.gluon"], name)
