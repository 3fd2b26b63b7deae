"""The optimizers whose fused step needs more than the elements at hand: norms, noise or a sum of gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Unpack

from nbtensor.core import storage, writes
from nbtensor.core.arguments import FLOAT32, as_bool, as_choice, as_int, is_float
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context, backend_of
from nbtensor.core.derived import forget_derived
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import Scope
from nbtensor.core.random_keys import next_key
from nbtensor.core.spec import CSR, DENSE
from nbtensor.ndarray.streamed import row_spans
from nbtensor.operators.update_pieces import Piece, dense_pieces, lamb_lengths, trust_ratio
from nbtensor.optimizer.base import Index, LazyOptimizer, at_least_zero, check_pair, decay_rate, register, zero_state
from nbtensor.optimizer.fused import SGD, Numbers
from nbtensor.optimizer.room import Room
from nbtensor.optimizer.rules import state_arrays, state_dtype, stores_every_row, widened
from nbtensor_ops import update_rules
from nbtensor_ops.backend import Buffer
from nbtensor_ops.dtypes import is_half

if TYPE_CHECKING:
    from nbtensor.optimizer.settings import LazySettingsButPrecision, LazySettingsButRate, Settings

Pieces = Callable[[], Iterable[Piece]]


def _norm(array: Tensor) -> float:
    backend, values, hyper = (
        backend_of(array.ctx),
        storage.values_of(array._data),
        (0.0,) * update_rules.HYPERPARAMETERS,
    )

    def length(x: Buffer) -> float:
        return backend.step_lengths(update_rules.raw_gradient, None, x, x, (), hyper)[0]

    if not is_half(values.dtype):
        return length(values)
    flat = values.reshape(values.size)
    return math.hypot(*[length(backend.cast(flat[start:stop], FLOAT32)) for start, stop in row_spans(flat.shape)])


class _InPieces(LazyOptimizer):
    """Launches its own kernels on the `dense_pieces` of a step."""

    _state_count: int

    def __init__(self, lazy_update: bool = False, **kwargs: Unpack[Settings]) -> None:
        super().__init__(lazy_update, **kwargs)

    def _check(self, weight: Tensor, grad: Tensor, state: Any) -> None:
        if not is_float(weight._spec.dtype):
            raise InvalidArgument(f"{type(self).__name__} needs a floating-point weight, not {weight._spec.dtype}")
        wanted = weight.shape, state_dtype(weight), weight.stype == CSR
        if [(x.shape, x.dtype, x.stype == CSR) for x in state_arrays(state)] != [wanted] * self._state_count:
            raise InvalidArgument("the state must be what create_state returned for this weight")

    def _may_allocate(self, weight: Tensor, grad: Tensor, state: Any) -> bool:
        is_direct = grad.stype == DENSE or self._is_lazy(weight, grad)
        return not (is_direct and all(map(stores_every_row, (weight, *state_arrays(state)))))

    def _make_room(self, weight: Tensor, grad: Tensor, state: Any) -> Room:
        return Room(weight.ctx, self._prepare_tables(weight, grad, state_arrays(state)))

    def _step(self, index: Index, ctx: Context, pieces: Pieces, rounding_key: int) -> None:
        raise NotImplementedError

    def update(self, index: Index, weight: Tensor, grad: Tensor, state: Any) -> None:
        """Step `weight` and `state` in place. The step is never recorded."""
        check_pair(weight, grad)
        self._check(weight, grad, state)
        writes.check_writable(weight)
        arrays, is_lazy = (weight, *state_arrays(state)), self._is_lazy(weight, grad)
        self._update_count(index)
        for array in arrays:
            writes.note_write(array, grad._data.indices if is_lazy else None)
        tables, backend = [array._data for array in arrays], backend_of(weight.ctx)
        pieces = functools.partial(dense_pieces, backend, grad._data, tables, is_lazy)
        self._step(index, weight.ctx, pieces, self._rounding_key(index, weight))
        forget_derived(weight)


@register
class LAMB(_InPieces):
    """Adam with each step scaled to the weight's norm, held between the bounds. Lazily, the norm of the step's rows.

    The default rate is 0.001.
    """

    _default_rate = 0.001
    _mixes_rows = True
    _state_count = 2

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        bias_correction: bool = True,
        **kwargs: Unpack[LazySettingsButRate],
    ) -> None:
        self.beta1, self.beta2 = decay_rate(beta1, "beta1"), decay_rate(beta2, "beta2")
        self.epsilon = at_least_zero(epsilon, "epsilon")
        self.bias_correction = as_bool(bias_correction, "bias_correction")
        self.lower_bound = None if lower_bound is None else at_least_zero(lower_bound, "lower_bound")
        self.upper_bound = None if upper_bound is None else at_least_zero(upper_bound, "upper_bound")
        super().__init__(learning_rate=learning_rate, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight), zero_state(weight)

    def _step(self, index: Index, ctx: Context, pieces: Pieces, rounding_key: int) -> None:
        backend, steps = backend_of(ctx), self._index_update_count[index]
        first, second = (1 - self.beta1**steps, math.sqrt(1 - self.beta2**steps)) if self.bias_correction else (1, 1)
        shared = self._get_wd(index), self.rescale_grad, self.clip_gradient or 0.0
        hyper = *shared, 1 - self.beta1, 1 - self.beta2, self.epsilon * second, second / first
        lengths = lamb_lengths(backend, pieces(), (0.0, *hyper))
        rate = self._get_lr(index) * trust_ratio(*lengths, self.lower_bound or 0, self.upper_bound or -1)
        for rows, grad, (weight, *states) in pieces():
            backend.update(update_rules.adamw, rows, grad, weight, states, (rate, *hyper, rounding_key))


@register
class SGLD(_InPieces):
    """Langevin dynamics: half a step of SGD, plus normal noise whose variance is the learning rate."""

    _is_random = True
    _state_count = 0

    def _step(self, index: Index, ctx: Context, pieces: Pieces, rounding_key: int) -> None:
        rate = at_least_zero(self._get_lr(index), "the learning rate of SGLD")
        hyper = rate / 2, self._get_wd(index), self.rescale_grad, self.clip_gradient or 0.0, math.sqrt(rate)
        key, drawn = next_key(ctx), 0
        for rows, grad, (weight,) in pieces():
            backend_of(ctx).langevin_step(rows, grad, weight, key, drawn, (*hyper, 0.0, 0.0, 0.0, rounding_key))
            drawn += grad.size


@register
class LARS(SGD):
    """SGD whose rate for each weight `w` is multiplied by `eta * |w| / (|g| + wd * |w| + eps)`, unless a norm is 0.

    A weight whose name in `param_idx2name` ends in `bias`, `beta` or `gamma` keeps the plain rate. With
    `momentum_correction`, a change of the learning rate rescales the momentum that has been gathered.
    """

    _mixes_rows = True
    _progress = ("last_lr", "cur_lr", "_rated_update")
    last_lr = cur_lr = 0.0
    _rated_update = 0  # the update whose rate is `cur_lr`

    def __init__(
        self,
        momentum: float = 0.0,
        lazy_update: bool = True,
        eta: float = 0.001,
        eps: float = 0,
        momentum_correction: bool = True,
        **kwargs: Unpack[Settings],
    ) -> None:
        self.eta, self.eps = at_least_zero(eta, "eta"), at_least_zero(eps, "eps")
        self.momentum_correction = as_bool(momentum_correction, "momentum_correction")
        super().__init__(momentum, lazy_update, **kwargs)

    def _check(self, weight: Tensor, grad: Tensor, state: Any) -> None:
        self._plan(self._rule(state), weight, grad, state_arrays(state))

    def _keeps_to_rows(self, weight: Tensor, grad: Tensor) -> bool:
        return False

    def _may_allocate(self, weight: Tensor, grad: Tensor, state: Any) -> bool:
        return grad.stype != DENSE or not stores_every_row(weight)

    def _make_room(self, weight: Tensor, grad: Tensor, state: Any) -> Room:
        return Room(weight.ctx, self._prepare_tables(weight, grad, state_arrays(state)))

    def _multiple(self, index: Index, weight: Tensor, grad: Tensor) -> float:
        if str(self.idx2name.get(index, index)).endswith(("bias", "beta", "gamma")):
            return 1.0
        size, length = _norm(weight), _norm(grad) * abs(self.rescale_grad)
        return self.eta * size / (length + self._get_wd(index) * size + self.eps) if size and length else 1.0

    def _numbers(self, index: Index) -> Numbers:
        rate = self.learning_rate
        if (self.num_update, rate) != (self._rated_update, self.cur_lr):
            self.last_lr, self.cur_lr, self._rated_update = self.cur_lr, rate, self.num_update
        correction = rate / self.last_lr if self.momentum_correction and self.last_lr else 1.0
        return self._get_lr(index) * self._rate_multiple, self.momentum * correction, 0.0, 0.0, 0.0

    def update(self, index: Index, weight: Tensor, grad: Tensor, state: Any) -> None:
        """Step `weight` and `state` in place. The step is never recorded."""
        self._check(weight, grad, state)
        self._rate_multiple = self._multiple(index, weight, grad)
        super().update(index, weight, grad, state)


@register
class LBSGD(SGD):
    """SGD for large batches: one step with the mean of every `batch_scale` gradients, at a multiple of the rate.

    The multiple rises to `batch_scale` over `warmup_epochs`, by `warmup_strategy`: `linear`, `power2` or `sqrt`.
    With `lars` it is the ratio of the weight's norm to the gradient's. `num_epochs` enters none of these.
    """

    _POWERS = {"linear": 1, "power2": 2, "sqrt": 0.5}

    def __init__(
        self,
        momentum: float = 0.0,
        multi_precision: bool = False,
        warmup_strategy: str = "linear",
        warmup_epochs: float = 5,
        batch_scale: int = 1,
        updates_per_epoch: int = 32,
        begin_epoch: int = 0,
        num_epochs: int = 60,
        **kwargs: Unpack[LazySettingsButPrecision],
    ) -> None:
        self.warmup_strategy = as_choice(warmup_strategy, "warmup_strategy", (*self._POWERS, "lars"))
        self.batch_scale, self.num_epochs = as_int(batch_scale, "batch_scale"), as_int(num_epochs, "num_epochs")
        if self.batch_scale < 1:
            raise InvalidArgument(f"batch_scale must be at least 1, but is {batch_scale}")
        self.warmup_epochs = at_least_zero(warmup_epochs, "warmup_epochs")
        self.updates_per_epoch = at_least_zero(updates_per_epoch, "updates_per_epoch")
        self.init_updates = at_least_zero(begin_epoch, "begin_epoch") * updates_per_epoch
        self._mixes_rows = warmup_strategy == "lars" or self.batch_scale > 1
        super().__init__(momentum, multi_precision=multi_precision, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        """The momentum or None. With a `batch_scale`, that and a list of the gradients' sum so far, if there is one."""
        momentum = super().create_state(index, weight)
        return momentum if self.batch_scale == 1 else (momentum, [])

    def _upgraded(self, state: Any) -> Any:
        has_needless_list = self.batch_scale == 1 and type(state) is tuple and type(state[-1]) is list and not state[-1]
        return widened(state[0] if has_needless_list else state)

    def _parts(self, state: Any) -> tuple[Tensor | None, list[Tensor]]:
        if self.batch_scale == 1:
            return state, []
        if type(state) is not tuple:
            raise InvalidArgument("the state was made without a batch_scale")
        return state

    def _check(self, weight: Tensor, grad: Tensor, state: Any) -> None:
        momentum, _ = self._parts(state)
        self._plan(self._rule(momentum), weight, grad, state_arrays(momentum))

    def _numbers(self, index: Index) -> Numbers:
        return self._scaled_rate, self.momentum, 0.0, 0.0, 0.0

    def _keeps_to_rows(self, weight: Tensor, grad: Tensor) -> bool:
        return not self._mixes_rows and self._is_lazy(weight, grad)

    def _may_allocate(self, weight: Tensor, grad: Tensor, state: Any) -> bool:
        return True

    def _make_room(self, weight: Tensor, grad: Tensor, state: Any) -> Room:
        (momentum, gathered), itemsize = self._parts(state), state_dtype(weight).itemsize
        size = self._prepare_tables(weight, grad, state_arrays(momentum))
        entry_bytes = itemsize if grad.stype == DENSE else itemsize + 8
        summed = sum(storage.values_of(term._data).size for term in (grad, *gathered)) * entry_bytes
        return Room(weight.ctx, size + 3 * summed, summed) if self.batch_scale > 1 else Room(weight.ctx, size)

    def _multiple(self, index: Index, weight: Tensor, mean: Tensor, seen: float) -> float:
        if self.warmup_strategy == "lars":
            size, length = _norm(weight) ** 2, _norm(mean) ** 2
            return min(max(math.sqrt(size / (length + self._get_wd(index) * size + 1e-18)), 0.01), 100)
        warmup = self.warmup_epochs * self.updates_per_epoch
        progress = 1 if seen >= warmup else (seen / warmup) ** self._POWERS[self.warmup_strategy]
        return 1 + (self.batch_scale - 1) * progress

    def update(self, index: Index, weight: Tensor, grad: Tensor, state: Any) -> None:
        """Add `grad` to the sum, and step if that is now complete."""
        self._check(weight, grad, state)
        momentum, gathered = self._parts(state)
        counted = self._index_update_count.get(index, self.begin_num_update) - self.begin_num_update
        seen, mean = self.init_updates + counted + 1, grad
        with Scope(False, None):
            if self.batch_scale > 1:
                summed = gathered[0] + widened(grad) if gathered else grad.astype(state_dtype(weight))
                if seen % self.batch_scale:
                    gathered[:] = [summed]
                    self._update_count(index)
                    return
                mean = (summed / self.batch_scale).astype(grad.dtype, copy=False)
            # As in MXNet, the rate is the one from before the step is counted.
            self._scaled_rate = self._get_lr(index) * self._multiple(index, weight, mean, seen)
        super().update(index, weight, mean, momentum)
        gathered.clear()
