"""DenseNet-BC: Huang, Liu, van der Maaten and Weinberger, "Densely connected convolutional networks" (2017)."""

from collections.abc import Sequence
from typing import Any

from nbtensor.core.files import FilePath
from nbtensor.extras.model_zoo.vision.common import (
    CPU,
    Classifier,
    branches,
    chain,
    choice,
    factory,
    fill,
    relu,
    stem,
    with_weights,
)
from nbtensor.gluon import HybridBlock, nn
from nbtensor.gluon.contrib.nn import Identity
from nbtensor.gluon.initial_values import Contexts

__all__ = ["DenseNet", "densenet121", "densenet161", "densenet169", "densenet201"]

densenet_spec = {
    121: (64, 32, [6, 12, 24, 16]),
    161: (96, 48, [6, 12, 36, 24]),
    169: (64, 32, [6, 12, 32, 32]),
    201: (64, 32, [6, 12, 48, 32]),
}


def _convolution(channels: int, size: int) -> list[HybridBlock]:
    return [nn.BatchNorm(), relu(), nn.Conv2D(channels, size, padding=size // 2, use_bias=False)]


def _growing_layer(growth_rate: int, bn_size: int, dropout: float) -> HybridBlock:
    added = chain(*_convolution(bn_size * growth_rate, 1), *_convolution(growth_rate, 3))
    if dropout:
        added.add(nn.Dropout(dropout))
    return branches(Identity(), added)


class DenseNet(Classifier):
    """Stages of `block_config[i]` layers, each of which appends `growth_rate` channels to its input.

    A layer's bottleneck has `bn_size` times that many. Between stages, the channels and the width are halved.
    """

    def __init__(
        self,
        num_init_features: int,
        growth_rate: int,
        block_config: Sequence[int],
        bn_size: int = 4,
        dropout: float = 0,
        classes: int = 1000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features, channels = chain(*stem(num_init_features)), num_init_features
            for number, depth in enumerate(block_config, 1):
                if number > 1:
                    channels //= 2
                    self.features.add(chain(*_convolution(channels, 1), nn.AvgPool2D(2)))
                layers = (_growing_layer(growth_rate, bn_size, dropout) for _ in range(depth))
                self.features.add(fill(nn.HybridSequential(prefix=f"stage{number}_"), layers))
                channels += depth * growth_rate
            self.features.add(nn.BatchNorm(), relu(), nn.AvgPool2D(7), nn.Flatten())
            self.output = nn.Dense(classes)


def get_densenet(
    num_layers: int, pretrained: bool = False, ctx: Contexts = CPU, root: FilePath | None = None, **kwargs: Any
) -> DenseNet:
    """A DenseNet of 121, 161, 169 or 201 layers. If `pretrained`, it is loaded from the folder `root`."""
    net = DenseNet(*choice(densenet_spec, num_layers, "num_layers"), **kwargs)
    return with_weights(net, f"densenet{num_layers}", pretrained, ctx, root)


densenet121 = factory("densenet121", get_densenet, 121)
densenet161 = factory("densenet161", get_densenet, 161)
densenet169 = factory("densenet169", get_densenet, 169)
densenet201 = factory("densenet201", get_densenet, 201)
