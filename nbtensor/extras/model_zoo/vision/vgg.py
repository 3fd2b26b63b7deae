"""VGG: Simonyan and Zisserman, "Very deep convolutional networks for large-scale image recognition" (2015)."""

from collections.abc import Sequence
from typing import Any

from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.extras.model_zoo.vision.common import CPU, Classifier, chain, choice, factory, relu, with_weights
from nbtensor.gluon import nn
from nbtensor.gluon.initial_values import Contexts
from nbtensor.initializer import Xavier

__all__ = ["VGG", "get_vgg", "vgg11", "vgg11_bn", "vgg13", "vgg13_bn", "vgg16", "vgg16_bn", "vgg19", "vgg19_bn"]

_DEPTHS = {11: [1, 1, 2, 2, 2], 13: [2, 2, 2, 2, 2], 16: [2, 2, 3, 3, 3], 19: [2, 2, 4, 4, 4]}
vgg_spec = {num_layers: (depths, [64, 128, 256, 512, 512]) for num_layers, depths in _DEPTHS.items()}


class VGG(Classifier):
    """Stages of `layers[i]` convolutions with `filters[i]` channels and a pooling, and then three dense layers."""

    def __init__(
        self,
        layers: Sequence[int],
        filters: Sequence[int],
        classes: int = 1000,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if len(layers) != len(filters):
            raise InvalidArgument(f"layers and filters must have one length, but are {layers} and {filters}")
        with self.name_scope():
            self.features = chain()
            for depth, channels in zip(layers, filters, strict=True):
                for _ in range(depth):
                    self.features.add(nn.Conv2D(channels, 3, 1, 1, weight_initializer=Xavier("gaussian", "out", 2)))
                    self.features.add(*([nn.BatchNorm()] if batch_norm else []), relu())
                self.features.add(nn.MaxPool2D(2, 2))
            for _ in range(2):
                self.features.add(nn.Dense(4096, "relu", weight_initializer="normal"), nn.Dropout(0.5))
            self.output = nn.Dense(classes, weight_initializer="normal")


def get_vgg(
    num_layers: int, pretrained: bool = False, ctx: Contexts = CPU, root: FilePath | None = None, **kwargs: Any
) -> VGG:
    """A VGG of 11, 13, 16 or 19 layers. If `pretrained`, its parameters are loaded from the folder `root`."""
    net = VGG(*choice(vgg_spec, num_layers, "num_layers"), **kwargs)
    return with_weights(net, f"vgg{num_layers}{'_bn' if kwargs.get('batch_norm') else ''}", pretrained, ctx, root)


vgg11 = factory("vgg11", get_vgg, 11)
vgg11_bn = factory("vgg11_bn", get_vgg, 11, batch_norm=True)
vgg13 = factory("vgg13", get_vgg, 13)
vgg13_bn = factory("vgg13_bn", get_vgg, 13, batch_norm=True)
vgg16 = factory("vgg16", get_vgg, 16)
vgg16_bn = factory("vgg16_bn", get_vgg, 16, batch_norm=True)
vgg19 = factory("vgg19", get_vgg, 19)
vgg19_bn = factory("vgg19_bn", get_vgg, 19, batch_norm=True)
