"""Fully connected layers, dropout and flattening."""

import functools
import math
from types import ModuleType
from typing import Any, Unpack

from nbtensor.core.arguments import Axes, DTypeLike, as_bool, as_float, as_int, as_ints
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.nn.activations import Activation
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.v1.naming import named
from nbtensor.missing import fall_back_on_package


def positive_size(value: int, what: str) -> int:
    """A whole number above zero."""
    if as_int(value, what) < 1:
        raise InvalidArgument(f"{what} must be at least 1, not {value}")
    return int(value)


class Dense(HybridBlock):
    """`activation(x @ weight.T + bias)`, over all axes of `x` but the first, or without `flatten` over its last.

    Unless `in_units` is given, the first call settles it. `x` may be a CSR matrix, but the weight's gradient is dense;
    for wide CSR data, `EmbeddingBag(in_units, units)` gives the same product with a row-sparse gradient.
    """

    def __init__(
        self,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
        flatten: bool = True,
        dtype: DTypeLike = "float32",
        weight_initializer: InitLike = None,
        bias_initializer: InitLike = "zeros",
        in_units: int = 0,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(**kwargs)
        self._units, self._flatten = positive_size(units, "units"), as_bool(flatten, "flatten")
        self._in_units = in_units
        deferred = functools.partial(Parameter, dtype=dtype, allow_deferred_init=True)
        self.weight = deferred("weight", shape=(units, in_units), init=weight_initializer)
        has_bias = as_bool(use_bias, "use_bias")
        self.bias = deferred("bias", shape=(units,), init=bias_initializer) if has_bias else None
        with self.name_scope():
            self.act = None if activation is None else Activation(activation, prefix=f"{activation}_")

    def infer_shape(self, x: Tensor, *_: object) -> None:
        """Take `in_units` from `x`."""
        self.weight.shape = self._units, math.prod(x.shape[1:] if self._flatten else x.shape[-1:])

    def hybrid_forward(self, F: ModuleType, x: Any, weight: Any, bias: Any = None) -> Any:
        """The layer's output."""
        out = F.FullyConnected(
            x, weight, bias, num_hidden=self._units, no_bias=bias is None, flatten=self._flatten, **named(F)
        )
        return out if self.act is None else self.act(out)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.weight.shape[1] or None} -> {self._units}, {self.act or 'linear'})"


class Dropout(HybridBlock):
    """In training, zeroes each element with probability `rate` and scales up the rest. `axes` share one choice."""

    def __init__(self, rate: float, axes: Axes = (), **kwargs: Unpack[Naming]) -> None:
        if not 0 <= as_float(rate, "rate") <= 1:
            raise InvalidArgument(f"rate must be from 0 to 1, not {rate}")
        super().__init__(**kwargs)
        self._rate, self._axes = rate, as_ints(axes, "axes")

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """`x`, thinned out if in training."""
        return F.Dropout(x, p=self._rate, axes=self._axes, **named(F))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(p = {self._rate}, axes={self._axes})"


class Flatten(HybridBlock):
    """Merges all axes but the first."""

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """`x` as a matrix."""
        return F.Flatten(x)

    def __repr__(self) -> str:
        return type(self).__name__


fall_back_on_package(__name__)
