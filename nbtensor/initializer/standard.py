"""The initializers that MXNet defines."""

import math
from typing import Any

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.arguments import as_choice, as_float
from nbtensor.core.array import Array, Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.initializer.base import InitDesc, Initializer, _not_negative, alias, create, register
from nbtensor.initializer.filling import draw_normal, draw_uniform, fill_with
from nbtensor.ndarray.conversion import as_host
from nbtensor.operators.sequence.recurrent import architecture_of


@alias("zeros")
class Zero(Initializer):
    """Zeros. A sparse array stores nothing afterwards."""

    def __init__(self) -> None:
        super().__init__()

    _init_weight = Initializer._init_zero


@alias("ones")
class One(Initializer):
    """Ones."""

    def __init__(self) -> None:
        super().__init__()

    _init_weight = Initializer._init_one


@register
class Constant(Initializer):
    """A number, or an array that broadcasts to the weight."""

    def __init__(self, value: Any) -> None:
        if not isinstance(value, Array):
            as_host(value, "value")
        super().__init__(value=value)
        self.value = value

    def _init_weight(self, name: str, arr: Tensor) -> None:
        fill_with(arr, self.value)


@register
class Uniform(Initializer):
    """Numbers spread evenly between `-scale` and `scale`."""

    def __init__(self, scale: float = 0.07) -> None:
        super().__init__(scale=scale)
        self.scale = _not_negative(scale, "scale")

    def _init_weight(self, name: str, arr: Tensor) -> None:
        draw_uniform(arr, self.scale)


@register
class Normal(Initializer):
    """Normally distributed numbers with mean 0 and standard deviation `sigma`."""

    def __init__(self, sigma: float = 0.01) -> None:
        super().__init__(sigma=sigma)
        self.sigma = _not_negative(sigma, "sigma")

    def _init_weight(self, name: str, arr: Tensor) -> None:
        draw_normal(arr, self.sigma)


@register
class Orthogonal(Initializer):
    """`scale` times a random matrix whose rows, or columns if they are fewer, are orthonormal."""

    def __init__(self, scale: float = 1.414, rand_type: str = "uniform") -> None:
        super().__init__(scale=scale, rand_type=rand_type)
        self.scale, self.rand_type = as_float(scale, "scale"), as_choice(rand_type, "rand_type", ("uniform", "normal"))

    def _init_weight(self, name: str, arr: Tensor) -> None:
        shape = arr.shape[0], math.prod(arr.shape[1:])
        draw, first = (nd.random.uniform, -1) if self.rand_type == "uniform" else (nd.random.normal, 0)
        left, _, right = np.linalg.svd(draw(first, 1, shape=shape, dtype="float64").asnumpy(), full_matrices=False)
        fill_with(arr, self.scale * (left if left.shape == shape else right).reshape(arr.shape))


@register
class Xavier(Initializer):
    """Random numbers of scale `sqrt(magnitude / fan)`, where `factor_type` picks the fan: `in`, `out` or `avg`."""

    def __init__(self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3) -> None:
        super().__init__(rnd_type=rnd_type, factor_type=factor_type, magnitude=magnitude)
        self.rnd_type = as_choice(rnd_type, "rnd_type", ("uniform", "gaussian"))
        self.factor_type = as_choice(factor_type, "factor_type", ("avg", "in", "out"))
        self.magnitude = float(_not_negative(magnitude, "magnitude"))

    def _init_weight(self, name: str, arr: Tensor) -> None:
        if len(arr.shape) < 2:
            raise InvalidArgument(f"Xavier needs at least 2 axes, but {name} has shape {arr.shape}")
        fan_out, fan_in = (size * math.prod(arr.shape[2:]) for size in arr.shape[:2])
        fan = {"avg": (fan_in + fan_out) / 2, "in": fan_in, "out": fan_out}[self.factor_type]
        scale = math.sqrt(self.magnitude / (fan or 1))
        if self.rnd_type == "uniform":
            draw_uniform(arr, scale)
        else:
            draw_normal(arr, scale)


@register
class MSRAPrelu(Xavier):
    """Gaussian Xavier, scaled for rectifiers whose negative side has the given `slope`."""

    def __init__(self, factor_type: str = "avg", slope: float = 0.25) -> None:
        super().__init__("gaussian", factor_type, 2 / (1 + as_float(slope, "slope") ** 2))
        self._kwargs = {"factor_type": factor_type, "slope": slope}


@register
class Bilinear(Initializer):
    """The kernel with which a Deconvolution interpolates bilinearly."""

    def __init__(self) -> None:
        super().__init__()

    _init_weight = Initializer._init_bilinear


@register
class LSTMBias(Initializer):
    """Zeros, except for `forget_bias` in the second quarter, which belongs to the forget gate."""

    def __init__(self, forget_bias: float = 1.0) -> None:
        super().__init__(forget_bias=forget_bias)
        self.forget_bias = as_float(forget_bias, "forget_bias")

    def _init_weight(self, name: str, arr: Tensor) -> None:
        values, hidden = np.zeros(arr.shape), arr.shape[0] // 4
        values[hidden : 2 * hidden] = self.forget_bias
        fill_with(arr, values)


@register
class FusedRNN(Initializer):
    """Fills the packed parameters of the RNN operator, one gate at a time, with `init` or else the model's."""

    def __init__(
        self,
        init: str | Initializer | None,
        num_hidden: int,
        num_layers: int,
        mode: str,
        bidirectional: bool = False,
        forget_bias: float = 1.0,
    ) -> None:
        self._init = None if init is None else create(init)
        self._net = architecture_of(mode, num_hidden, num_layers, bidirectional)
        super().__init__(
            init=None if self._init is None else self._init.dumps(),
            **{"num_hidden": num_hidden, "num_layers": num_layers, "mode": mode},
            **{"bidirectional": bidirectional, "forget_bias": forget_bias},
        )

    def _init_weight(self, name: str, arr: Tensor) -> None:
        fallback, start = getattr(name, "global_init", None), 0
        initializer = self._init or fallback
        if initializer is None or initializer is self:
            raise InvalidArgument(f"FusedRNN needs an init for {name}, since the model has no other initializer")
        for piece, shape in self._net.gate_shapes(self._net.input_size(arr.size)).items():
            view = arr[start : start + math.prod(shape)].reshape(shape)
            start += view.size
            if piece.endswith("_f_bias"):
                view[:] = self._kwargs["forget_bias"]
            else:
                initializer(InitDesc(piece, global_init=fallback), view)
