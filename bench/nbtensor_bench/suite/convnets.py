"""ResNet-18 and MobileNetV2 with random weights, described once for all libraries."""

import operator
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nbtensor_bench.suite.data import Data

# Of every batch and layer normalisation.
NORM_EPSILON = 1e-5


class Convolution(NamedTuple):
    """A square convolution without a bias, and the batch normalisation after it."""

    weight: Any
    norm: list[Any]  # gamma, beta, mean and variance
    stride: int
    groups: int

    @property
    def padding(self) -> int:
        """What keeps an image's size at stride 1."""
        return self.weight.shape[-1] // 2

    def folded(self) -> list[Any]:
        """The weight and bias of a single convolution with the same result."""
        gamma, beta, mean, variance = self.norm
        scale = gamma / np.sqrt(variance + NORM_EPSILON)
        return [self.weight * scale.reshape(-1, 1, 1, 1), beta - scale * mean]


class Residual(NamedTuple):
    """The sum of two lists of layers on one input."""

    body: list[Any]
    shortcut: list[Any]


def assemble(
    layers: list[Any],
    convolution: Callable[[Convolution], Callable[[Any], Any]],
    named: Mapping[str, Callable[[Any], Any]],
    add: Callable[[Any, Any], Any] = operator.add,
) -> Callable[[Any], Any]:
    """`layers` as a function, from one library's parts. `named` has "relu", "relu6" and "pool", a 3x3 maximum."""

    def function_of(layer: Any) -> Callable[[Any], Any]:
        if isinstance(layer, Residual):
            body, shortcut = (assemble(branch, convolution, named, add) for branch in layer)
            return lambda x: add(body(x), shortcut(x))
        return named[layer] if isinstance(layer, str) else convolution(layer)

    functions = [function_of(layer) for layer in layers]

    def forward(x: Any) -> Any:
        for function in functions:
            x = function(x)
        return x

    return forward


def _convolution(data: Data, channels: int, out: int, side: int, stride: int = 1, groups: int = 1) -> Convolution:
    fan_in = channels // groups * side**2
    weight = data.normal(out, channels // groups, side, side, scale=(1.5 / fan_in) ** 0.5)
    return Convolution(weight, [centre + data.normal(out, scale=0.1) for centre in (1, 0, 0, 1)], stride, groups)


def resnet(data: Data) -> list[Any]:
    """ResNet-18's layers up to its global average, and the dense layer after that."""
    layers: list[Any] = [_convolution(data, 3, 64, 7, 2), "relu", "pool"]
    widths = [64, *(64 << block // 2 for block in range(8))]
    for channels, out in pairwise(widths):
        stride = 1 if channels == out else 2
        body = [_convolution(data, channels, out, 3, stride), "relu", _convolution(data, out, out, 3)]
        layers += [Residual(body, [] if stride == 1 else [_convolution(data, channels, out, 1, stride)]), "relu"]
    return [layers, *data.layers(512, 1000)]


def mobilenet(data: Data) -> list[Any]:
    """MobileNetV2's layers up to its global average, and the dense layer after that."""
    layers: list[Any] = [_convolution(data, 3, 32, 3, 2), "relu6", _convolution(data, 32, 32, 3, groups=32), "relu6"]
    layers.append(_convolution(data, 32, 16, 1))
    widths = [16, *[24] * 2, *[32] * 3, *[64] * 4, *[96] * 3, *[160] * 3, 320]
    for channels, out in pairwise(widths):
        wide, stride = 6 * channels, 1 if out in (channels, 96, 320) else 2
        body = [_convolution(data, channels, wide, 1), "relu6", _convolution(data, wide, wide, 3, stride, wide)]
        body += ["relu6", _convolution(data, wide, out, 1)]
        layers += [Residual(body, [])] if channels == out else body
    return [[*layers, _convolution(data, 320, 1280, 1), "relu6"], *data.layers(1280, 1000)]
