"""Normalisation layers. In each, `scale` and `center` say whether `gamma` and `beta` are learned."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, Unpack

from nbtensor.core.arguments import FLOAT16, FLOAT32, DTypeLike, as_bool, as_dtype, as_float, as_int, resolve_axis
from nbtensor.core.array import Tensor
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.v1.naming import named
from nbtensor.operators.vision.sliding import as_count


def _vector(name: str, length: int, init: InitLike, is_learned: bool, differentiable: bool = True) -> Parameter:
    grad_req = "write" if is_learned else "null"
    return Parameter(name, grad_req, (length,), init=init, allow_deferred_init=True, differentiable=differentiable)


class _Normalisation(HybridBlock):
    """A block whose parameters all have the length of the input's `axis`."""

    def __init__(
        self,
        axis: int,
        epsilon: float,
        center: bool,
        scale: bool,
        initializers: tuple[InitLike, InitLike],
        length: int,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(**kwargs)
        self._axis, self._epsilon = as_int(axis, "axis"), as_float(epsilon, "epsilon")
        self._center, self._scale = as_bool(center, "center"), as_bool(scale, "scale")
        self.gamma = _vector("gamma", length, initializers[0], self._scale)
        self.beta = _vector("beta", length, initializers[1], self._center)

    def infer_shape(self, x: Tensor, *_: object) -> None:
        """Take `in_channels` from `x`."""
        shape = (x.shape[resolve_axis(self._axis, x.ndim)],)
        for parameter in self._reg_params.values():
            parameter.shape = shape

    def __repr__(self) -> str:
        settings = f"eps={self._epsilon}, axis={self._axis}, center={self._center}, scale={self._scale}"
        return f"{type(self).__name__}({settings}, in_channels={self.gamma.shape[0]})"


class _BatchNorm(_Normalisation):
    """As in MXNet, a `BatchNormReLU` is no `BatchNorm`, so code that replaces or folds those leaves it alone."""

    def __init__(
        self,
        axis: int = 1,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        use_global_stats: bool = False,
        beta_initializer: InitLike = "zeros",
        gamma_initializer: InitLike = "ones",
        running_mean_initializer: InitLike = "zeros",
        running_variance_initializer: InitLike = "ones",
        in_channels: int = 0,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(axis, epsilon, center, scale, (gamma_initializer, beta_initializer), in_channels, **kwargs)
        self._kwargs: dict[str, object] = {
            "axis": self._axis,
            "eps": self._epsilon,
            "momentum": as_float(momentum, "momentum"),
            "fix_gamma": not self._scale,
            "use_global_stats": as_bool(use_global_stats, "use_global_stats"),
        }
        self.running_mean = _vector("running_mean", in_channels, running_mean_initializer, False, differentiable=False)
        self.running_var = _vector(
            "running_var", in_channels, running_variance_initializer, False, differentiable=False
        )

    def cast(self, dtype: DTypeLike) -> None:
        """Convert the parameters to `dtype`. For float16 they become float32, which the statistics need."""
        super().cast(FLOAT32 if as_dtype(dtype) == FLOAT16 else dtype)

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in self._kwargs.items())
        return f"{type(self).__name__}({settings}, in_channels={self.gamma.shape[0] or None})"


class BatchNorm(_BatchNorm):
    """Standardises each channel: in training by the batch's statistics, and otherwise by their running averages.

    With `use_global_stats` it always uses the averages, and leaves them as they are.
    """

    def hybrid_forward(self, F: ModuleType, x: Any, gamma: Any, beta: Any, running_mean: Any, running_var: Any) -> Any:
        """The normalised `x`."""
        return F.BatchNorm(x, gamma, beta, running_mean, running_var, **self._kwargs, **named(F))


class BatchNormReLU(_BatchNorm):
    """A `BatchNorm` followed by ReLU."""

    def hybrid_forward(self, F: ModuleType, x: Any, gamma: Any, beta: Any, running_mean: Any, running_var: Any) -> Any:
        """The normalised `x`, with zeros for its negative numbers."""
        return F.contrib.BatchNormWithReLU(x, gamma, beta, running_mean, running_var, **self._kwargs, **named(F))


class LayerNorm(_Normalisation):
    """Standardises along `axis`."""

    def __init__(
        self,
        axis: int = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: InitLike = "zeros",
        gamma_initializer: InitLike = "ones",
        in_channels: int = 0,
        prefix: str | None = None,
        params: Mapping[str, Parameter] | None = None,
    ) -> None:
        initializers = gamma_initializer, beta_initializer
        super().__init__(axis, epsilon, center, scale, initializers, in_channels, prefix=prefix, params=params)

    def hybrid_forward(self, F: ModuleType, x: Any, gamma: Any, beta: Any) -> Any:
        """The normalised `x`."""
        return F.LayerNorm(x, gamma, beta, axis=self._axis, eps=self._epsilon)


class InstanceNorm(_Normalisation):
    """Standardises each channel of each sample. The channels lie along `axis`."""

    def __init__(
        self,
        axis: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = False,
        beta_initializer: InitLike = "zeros",
        gamma_initializer: InitLike = "ones",
        in_channels: int = 0,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(axis, epsilon, center, scale, (gamma_initializer, beta_initializer), in_channels, **kwargs)

    def hybrid_forward(self, F: ModuleType, x: Any, gamma: Any, beta: Any) -> Any:
        """The normalised `x`."""
        x = x if self._axis == 1 else F.swapaxes(x, 1, self._axis)
        out = F.InstanceNorm(x, gamma, beta, eps=self._epsilon, **named(F))
        return out if self._axis == 1 else F.swapaxes(out, 1, self._axis)


class GroupNorm(_Normalisation):
    """Standardises each of `num_groups` groups of channels of each sample. Each group has one `gamma` and `beta`."""

    def __init__(
        self,
        num_groups: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: InitLike = "zeros",
        gamma_initializer: InitLike = "ones",
        prefix: str | None = None,
        params: Mapping[str, Parameter] | None = None,
    ) -> None:
        groups, initializers = as_count(num_groups, "num_groups"), (gamma_initializer, beta_initializer)
        super().__init__(1, epsilon, center, scale, initializers, groups, prefix=prefix, params=params)
        self._num_groups = groups

    def infer_shape(self, *_: object) -> None:
        """The parameters' shapes do not depend on the input."""

    def hybrid_forward(self, F: ModuleType, x: Any, gamma: Any, beta: Any) -> Any:
        """The normalised `x`."""
        return F.GroupNorm(x, gamma, beta, num_groups=self._num_groups, eps=self._epsilon)

    def __repr__(self) -> str:
        settings = f"num_groups={self._num_groups}, center={self._center}, scale={self._scale}"
        return f"{type(self).__name__}(eps={self._epsilon}, {settings})"
