"""What all optimizers share: step counts, learning rates, weight decay and float32 master weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from nbtensor import registry
from nbtensor.core import storage, writes
from nbtensor.core.arguments import FLOAT32, DType, Shape, as_bool, as_float, as_int
from nbtensor.core.array import Array, Tensor, adopt
from nbtensor.core.context import backend_of
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE
from nbtensor.lr_scheduler import starting_at
from nbtensor.operators.shape.creation import zeros
from nbtensor.operators.update_pieces import prepare_step
from nbtensor.optimizer.room import Room
from nbtensor.optimizer.rules import refresh_master, rounding_key, state_dtype, stores_every_row, widened
from nbtensor.tables.mapped import copy_beside, mapping_of, zeros_beside
from nbtensor_ops.dtypes import is_bfloat16, is_half, working_dtype

if TYPE_CHECKING:
    from nbtensor.optimizer.books import Books
    from nbtensor.optimizer.settings import Multipliers, Settings
    from nbtensor.symbol import Symbol

# What a weight is known by: its position or its name.
Index = int | str
_Class = TypeVar("_Class", bound=type)


class ScheduledRate(MXNetError, UserWarning):
    """The learning rate cannot be set because a scheduler decides it. MXNet raises a UserWarning for that."""


def at_least_zero(value: float, what: str) -> float:
    """A finite number that is not negative."""
    if not 0 <= as_float(value, what) < math.inf:
        raise InvalidArgument(f"{what} must be finite and not negative, but is {value}")
    return float(value)


def finite(value: float, what: str) -> float:
    """A finite number."""
    if not math.isfinite(as_float(value, what)):
        raise InvalidArgument(f"{what} must be finite, but is {value}")
    return float(value)


def decay_rate(value: float, what: str) -> float:
    """The share of a moving average that is kept, which must leave something to the new value."""
    if not 0 <= as_float(value, what) < 1:
        raise InvalidArgument(f"{what} must be at least 0 and below 1, but is {value}")
    return float(value)


def zero_state(weight: Tensor, shape: Shape | None = None) -> Tensor:
    """Zeros to hold state for `weight`. Dense ones take memory only where they are written, or lie beside its file."""
    shape = weight.shape if shape is None else shape
    if (mapping := mapping_of(weight)) is not None:
        return zeros_beside(mapping.path, shape, state_dtype(weight), weight.ctx)
    return zeros(shape, weight.ctx, state_dtype(weight), DENSE if stores_every_row(weight) else weight.stype)


def copied_state(weight: Tensor, dtype: DType) -> Tensor:
    """State that starts as a copy of `weight` in `dtype`. It is in a file if the weight is."""
    mapping = mapping_of(weight)
    return weight.detach().astype(dtype) if mapping is None else copy_beside(mapping.path, weight, dtype, weight.ctx)


def check_pair(weight: Tensor, grad: Tensor) -> None:
    """Check that `grad` can be the gradient of `weight`."""
    for what, array in (("weight", weight), ("gradient", grad)):
        if not isinstance(array, Array):
            raise WrongType(f"the {what} must be an NDArray, not {type(array).__name__}")
    is_alike = (weight.shape, working_dtype(weight._spec.dtype)) == (grad.shape, grad._spec.dtype)
    if not is_alike or backend_of(weight.ctx) is not backend_of(grad.ctx):
        raise InvalidArgument(f"the weight is {_describe(weight)}, but its gradient is {_describe(grad)}")


def _describe(array: Tensor) -> str:
    return f"{array._spec.dtype} of shape {array.shape} on {array.ctx}"


class Optimizer:
    """The base of optimizers. A subclass defines `update`, and `create_state` if it has state.

    Gradients are multiplied by `rescale_grad`, then limited to a positive `clip_gradient` either way. An `lr_scheduler`
    starts from `learning_rate`, if that is given. Per-weight multipliers of the rate and of the decay `wd` come from
    `param_dict` (Gluon parameters), or else `set_lr_mult`, `set_wd_mult` and the attributes of `sym`. Of the names
    in `param_idx2name`, only those that end in `_weight` or `_gamma` decay. With `multi_precision`, a float16 or
    bfloat16 weight is stepped in a float32 copy.
    """

    opt_registry: dict[str, type]
    aggregate_num = 0  # if a user's optimizer sets this, it is given lists of up to so many weights of one dtype
    _default_rate = 0.01
    # Attributes that steps change, and that are therefore saved with the state. The class has their first values.
    _progress: tuple[str, ...] = ()
    _earlier_updates = 0  # how far the schedule had gone, beyond `begin_num_update`, when the step counts began
    _books: Books | None = None  # of the Updater that used this optimizer last
    _mixes_rows = False  # whether the step of a row depends on other rows
    _is_random = False

    def __init__(
        self,
        rescale_grad: float = 1.0,
        param_idx2name: Mapping[Any, str] | None = None,
        wd: float = 0.0,
        clip_gradient: float | None = None,
        learning_rate: float | None = None,
        lr_scheduler: Callable[[int], float] | None = None,
        sym: Symbol | None = None,
        begin_num_update: int = 0,
        multi_precision: bool = False,
        param_dict: Mapping[Any, Multipliers] | None = None,
    ) -> None:
        if lr_scheduler is not None and not callable(lr_scheduler):
            raise WrongType(f"lr_scheduler must be an LRScheduler, not {lr_scheduler!r}")
        if not isinstance(param_idx2name, Mapping | None):
            raise WrongType(f"param_idx2name must be a dict from indices to names, not {param_idx2name!r}")
        self.rescale_grad, self.wd = finite(rescale_grad, "rescale_grad"), finite(wd, "wd")
        limit = 0.0 if clip_gradient is None else as_float(clip_gradient, "clip_gradient")
        if math.isnan(limit):
            raise InvalidArgument("clip_gradient must be a number or None, but is nan")
        self.clip_gradient = limit if limit > 0 else None
        self.num_update = self.begin_num_update = as_int(begin_num_update, "begin_num_update")
        if self.num_update < 0:
            raise InvalidArgument(f"begin_num_update must not be negative, but is {begin_num_update}")
        self.multi_precision = as_bool(multi_precision, "multi_precision")
        self.lr = self._default_rate if learning_rate is None else finite(learning_rate, "learning_rate")
        self.lr_scheduler: Any = None
        if lr_scheduler is not None:
            self.lr_scheduler = starting_at(lr_scheduler, self.lr, is_given=learning_rate is not None)
        self._index_update_count: dict[Index, int] = {}
        self.idx2name = dict(param_idx2name or {})
        self.param_dict: Mapping[Any, Any] = param_dict or {}  # Gluon's Parameters, a layer above this one
        self.sym_info = () if sym is None else (sym.attr_dict(), sym.list_arguments())
        self.set_lr_mult({})
        self.set_wd_mult({})

    @staticmethod
    def register(klass: _Class) -> _Class:
        """Make an Optimizer subclass known to `create` by its name, in any case. Works as a decorator."""
        return registry.get_register_func(Optimizer, "optimizer")(klass)

    @staticmethod
    def create_optimizer(name: str, **kwargs: object) -> Any:
        """The optimizer registered as `name`, made with `kwargs`."""
        if not isinstance(name, str):
            raise WrongType(f"expected the name of an optimizer, not {name!r}")
        return registry.get_create_func(Optimizer, "optimizer")(name, **kwargs)

    @property
    def learning_rate(self) -> float:
        """The current rate, before any multiplier."""
        return self.lr if self.lr_scheduler is None else self.lr_scheduler(self.num_update)

    def set_learning_rate(self, lr: float) -> None:
        """Change the rate of an optimizer that has no scheduler."""
        if self.lr_scheduler is not None:
            raise ScheduledRate("cannot set the learning rate of an optimizer that has an lr_scheduler")
        self.lr = finite(lr, "the learning rate")

    def _symbol_multipliers(self, attribute: str) -> dict[Index, float]:
        attributes, names = self.sym_info or ({}, ())
        return {name: float(attributes[name][attribute]) for name in names if attribute in attributes.get(name, ())}

    def set_lr_mult(self, args_lr_mult: Mapping[Any, float]) -> None:
        """Set the multipliers of the rate, by index or name. They replace those set before."""
        given = {key: finite(value, f"the lr_mult of {key}") for key, value in args_lr_mult.items()}
        self.lr_mult = self._symbol_multipliers("__lr_mult__") | given

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        """Set the multipliers of the weight decay, by index or name. They replace those set before."""
        given = {key: finite(value, f"the wd_mult of {key}") for key, value in args_wd_mult.items()}
        exempt: dict[Index, float] = {n: 0.0 for n in self.idx2name.values() if not n.endswith(("_weight", "_gamma"))}
        self.wd_mult = exempt | self._symbol_multipliers("__wd_mult__") | given

    def create_state(self, index: Index, weight: Tensor) -> Any:
        """The state that `update` needs for `weight`: None, an array, or a tuple of them."""
        return None

    def update(self, index: Index, weight: Tensor, grad: Tensor, state: Any) -> None:
        """Step `weight` and `state` in place."""
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def create_state_multi_precision(self, index: Index, weight: Tensor) -> Any:
        """`create_state`, or the pair of a float32 copy and its state if `multi_precision` applies."""
        if not (self.multi_precision and is_half(weight._spec.dtype)):
            return self.create_state(index, weight)
        master = copied_state(weight, FLOAT32)
        return master, self.create_state(index, master)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """`update`, for a state from `create_state_multi_precision`. With `aggregate_num`, the arguments are lists."""
        if not (self.multi_precision and is_half((weight[0] if type(weight) is list else weight)._spec.dtype)):
            self.update(index, weight, grad, state)
        elif type(weight) is list:
            for arguments in zip(index, weight, grad, state, strict=True):
                self._update_master(*arguments, as_lists=True)
        else:
            self._update_master(index, weight, grad, state)

    def _update_master(self, index: Index, weight: Tensor, grad: Tensor, state: Any, as_lists: bool = False) -> None:
        master, state = state
        refresh_master(master, weight, grad if self._keeps_to_rows(master, grad) else None)
        arguments: tuple[Any, ...] = index, master, grad.astype(FLOAT32), state
        if as_lists:
            arguments = tuple([item] for item in arguments)
        self.update(*arguments)
        self._copy_stepped(master, weight, grad)

    def _copy_stepped(self, source: Tensor, target: Tensor, grad: Tensor) -> None:
        """Bring `target` up to date with `source`, which has just been stepped by `grad`."""
        if not (self._keeps_to_rows(source, grad) and stores_every_row(target)):
            source.copyto(target)
            return
        backend, rows = backend_of(source.ctx), grad._data.indices
        stepped = storage.RowSparse(storage.read_rows(backend, source._data, rows), rows, source.shape)
        moved = adopt(stepped, source.ctx).astype(target.dtype, copy=False).as_in_context(target.ctx)._data
        writes.put_rows(target, moved.indices, moved.values)

    def _room_to_copy(self, source: Tensor, target: Tensor, grad: Tensor) -> Room:
        """The memory that `_copy_stepped` takes on the device of `target`."""
        is_by_rows = self._keeps_to_rows(source, grad) and stores_every_row(target)
        copied = storage.values_of((grad if is_by_rows else source)._data)
        size = copied.size * source._spec.dtype.itemsize
        return Room(target.ctx, 2 * size, 0 if stores_every_row(target) else size)

    def _is_lazy(self, weight: Tensor, grad: Tensor) -> bool:
        """Whether the rule skips the rows that `grad` does not store."""
        return False

    def _keeps_to_rows(self, weight: Tensor, grad: Tensor) -> bool:
        """Whether `update` is known to neither read nor write the rows that `grad` does not store."""
        return self._is_lazy(weight, grad)

    def _upgraded(self, state: Any) -> Any:
        """`state` as `create_state` makes it, where files of release 0.1 have it otherwise."""
        return state

    def _may_allocate(self, weight: Tensor, grad: Tensor, state: Any) -> bool:
        """Whether steps with arrays like these need `_make_room`."""
        return False

    def _make_room(self, weight: Tensor, grad: Tensor, state: Any) -> Room:
        """Allocate what `update` is sure to keep, changing no value, and say what else it needs."""
        return Room(weight.ctx)

    def _check(self, weight: Tensor, grad: Tensor, state: Any) -> None:
        """Raise if `update` would refuse these arrays."""

    def _update_count(self, index: Any) -> None:
        """Count a step of one weight or of several."""
        counts = self._index_update_count
        for key in index if type(index) is list or type(index) is tuple else (index,):
            counts[key] = count = counts.get(key, self.begin_num_update) + 1
            if count + self._earlier_updates > self.num_update:
                self.num_update = count + self._earlier_updates

    def _rounding_key(self, index: Index, weight: Tensor) -> int:
        """For the step that has just been counted; 0 if `weight` is rounded to the nearest, or not at all."""
        dtype = weight._spec.dtype
        if dtype.itemsize != 2 or not (
            getattr(self.param_dict.get(index), "_rounds_at_random", 0) or is_bfloat16(dtype)
        ):
            return 0
        return rounding_key(index, self._index_update_count[index])

    def _multiplier(self, index: Index, table: Mapping[Index, float]) -> float:
        return table[index] if index in table else table.get(self.idx2name.get(index, index), 1.0)

    def _get_lr(self, index: Index) -> float:
        """The rate of one weight."""
        lr = self.lr if self.lr_scheduler is None else self.lr_scheduler(self.num_update)
        param = self.param_dict.get(index)
        return lr * (self._multiplier(index, self.lr_mult) if param is None else param.lr_mult)

    def _get_wd(self, index: Index) -> float:
        """The decay of one weight."""
        param = self.param_dict.get(index)
        return self.wd * (self._multiplier(index, self.wd_mult) if param is None else param.wd_mult)

    def _get_lrs(self, indices: Sequence[Index]) -> list[float]:
        return [self._get_lr(index) for index in indices]

    def _get_wds(self, indices: Sequence[Index]) -> list[float]:
        return [self._get_wd(index) for index in indices]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"param_dict": {}}  # a copy of an optimizer must not copy the model


Optimizer.opt_registry = registry.registered(Optimizer)


class LazyOptimizer(Optimizer):
    """An optimizer that can skip the rows which a row_sparse gradient does not store."""

    lazy_update: bool | None  # None: only for a row_sparse weight

    def __init__(self, lazy_update: bool | None, **kwargs: Unpack[Settings]) -> None:
        self.lazy_update = None if lazy_update is None else as_bool(lazy_update, "lazy_update")
        super().__init__(**kwargs)

    def _is_lazy(self, weight: Tensor, grad: Tensor) -> bool:
        is_wanted = weight._spec.stype == ROW_SPARSE if self.lazy_update is None else self.lazy_update
        return is_wanted and grad._spec.stype == ROW_SPARSE and weight._spec.stype != CSR

    def _upgraded(self, state: Any) -> Any:
        return widened(state)

    def _prepare_tables(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor]) -> int:
        """`prepare_step` for arrays."""
        tables = [array._data for array in (weight, *states)]
        return prepare_step(backend_of(weight.ctx), grad._data, tables, self._is_lazy(weight, grad))


register = Optimizer.register
create = Optimizer.create_optimizer
