"""SqueezeNet: Iandola and others, "SqueezeNet: AlexNet-level accuracy with 50x fewer parameters" (2016)."""

from typing import Any

from nbtensor.core.files import FilePath
from nbtensor.extras.model_zoo.vision.common import (
    CPU,
    Classifier,
    branches,
    chain,
    choice,
    factory,
    relu,
    with_weights,
)
from nbtensor.gluon import HybridBlock, nn
from nbtensor.gluon.initial_values import Contexts

__all__ = ["SqueezeNet", "squeezenet1_0", "squeezenet1_1"]

# The first convolution's channels and size, and the squeezed channels of the fire modules after each pooling.
_VERSIONS = {
    "1.0": (96, 7, [[16, 16, 32], [32, 48, 48, 64], [64]]),
    "1.1": (64, 3, [[16, 16], [32, 32], [48, 48, 64, 64]]),
}


def _convolution(channels: int, size: int) -> HybridBlock:
    return chain(nn.Conv2D(channels, size, padding=size // 2), relu())


def _fire(squeezed: int) -> HybridBlock:
    return chain(_convolution(squeezed, 1), branches(_convolution(4 * squeezed, 1), _convolution(4 * squeezed, 3)))


class SqueezeNet(Classifier):
    """Eight fire modules. The `version` is "1.0", or "1.1", which pools earlier and so computes less."""

    def __init__(self, version: str, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        channels, size, stages = choice(_VERSIONS, version, "version")
        with self.name_scope():
            self.features = chain(nn.Conv2D(channels, size, 2), relu())
            for stage in stages:
                self.features.add(nn.MaxPool2D(3, 2, ceil_mode=True), *map(_fire, stage))
            self.features.add(nn.Dropout(0.5))
            self.output = chain(nn.Conv2D(classes, 1), relu(), nn.AvgPool2D(13), nn.Flatten())


def get_squeezenet(
    version: str, pretrained: bool = False, ctx: Contexts = CPU, root: FilePath | None = None, **kwargs: Any
) -> SqueezeNet:
    """A SqueezeNet. If `pretrained`, its parameters are loaded from the folder `root` onto `ctx`."""
    return with_weights(SqueezeNet(version, **kwargs), f"squeezenet{version}", pretrained, ctx, root)


squeezenet1_0 = factory("squeezenet1_0", get_squeezenet, "1.0")
squeezenet1_1 = factory("squeezenet1_1", get_squeezenet, "1.1")
