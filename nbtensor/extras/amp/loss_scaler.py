"""Finding the largest factor on the loss at which no gradient overflows."""

import warnings
from collections.abc import Iterable, Sequence

from nbtensor.core.array import Tensor
from nbtensor.core.context import Context
from nbtensor.core.errors import user_frame
from nbtensor.core.modes import Scope
from nbtensor.gluon.parameter import Parameter
from nbtensor.operators.api.precision import multi_all_finite

__all__ = ["LossScaler"]


def gradients_of(params: Iterable[Parameter]) -> list[Tensor]:
    """The gradient buffers of these parameters, on all their contexts."""
    return [grad for param in params if param.grad_req != "null" for grad in param.list_grad()]


def _are_finite(arrays: Sequence[Tensor]) -> bool:
    by_context: dict[Context, list[Tensor]] = {}
    for array in arrays:
        by_context.setdefault(array.ctx, []).append(array)
    with Scope(False, None):
        return all(multi_all_finite(*group).asscalar() for group in by_context.values())


class LossScaler:
    """A scale that starts at 2**16, is halved by an overflow, and doubles after 2,000 steps without one.

    It stays between 1 and 2**24. Powers of two change no digit of a gradient.
    """

    def __init__(self) -> None:
        self._loss_scale, self._max_loss_scale = 2.0**16, 2.0**24
        self._scale_seq_len, self._unskipped = 2000, 0
        self._carried = 1.0  # the factor that the gradients of the coming step have in them
        self._has_seen_overflow = False  # in gradients that the user may have clipped since

    @property
    def loss_scale(self) -> float:
        """The factor for the next loss."""
        return self._loss_scale

    def has_overflow(self, params: Iterable[Parameter]) -> bool:
        """Whether a gradient of `params` is infinite or NaN. The scale is adjusted as after a step."""
        has_overflowed = not _are_finite(gradients_of(params))
        self._adjust(has_overflowed)
        return has_overflowed

    def _adjust(self, has_overflowed: bool) -> None:
        self._unskipped = 0 if has_overflowed else self._unskipped + 1
        if has_overflowed and self._loss_scale <= 1:
            problem = "the gradients are infinite or NaN even at a loss scale of 1, so steps are being skipped"
            warnings.warn(problem, stacklevel=user_frame()[2])
        elif has_overflowed:
            self._loss_scale /= 2
        elif self._unskipped >= self._scale_seq_len:
            self._loss_scale, self._unskipped = min(self._loss_scale * 2, self._max_loss_scale), 0

    def _scale_for_backward(self) -> float:
        """The factor for a loss, which the gradients of the coming step will then carry."""
        self._carried = self._loss_scale
        return self._carried

    def _unscale(self, gradients: Sequence[Tensor], fresh: Sequence[Tensor]) -> None:
        self._has_seen_overflow |= not _are_finite(fresh)  # a stale gradient may hold an earlier overflow
        if self._carried != 1:
            with Scope(False, None):
                for grad in gradients:
                    grad *= 1 / self._carried  # float16 holds 2**-24, but not 2**16
            self._carried = 1.0

    def _factor_in(self, gradients: Sequence[Tensor]) -> float | None:
        """What a step must divide these gradients by, or None if it must be skipped."""
        return self._carried if not self._has_seen_overflow and _are_finite(gradients) else None

    def _count_step(self, has_overflowed: bool) -> None:
        self._carried, self._has_seen_overflow = 1.0, False
        self._adjust(has_overflowed)
