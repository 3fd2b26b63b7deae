"""AlexNet, in the form of Krizhevsky's "One weird trick for parallelizing convolutional neural networks" (2014)."""

from typing import Any

from nbtensor.core.files import FilePath
from nbtensor.extras.model_zoo.vision.common import CPU, Classifier, chain, with_weights
from nbtensor.gluon import nn
from nbtensor.gluon.initial_values import Contexts

__all__ = ["AlexNet", "alexnet"]


class AlexNet(Classifier):
    """Five convolutions and three dense layers."""

    def __init__(self, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = chain(
                nn.Conv2D(64, 11, 4, 2, activation="relu"),
                nn.MaxPool2D(3, 2),
                nn.Conv2D(192, 5, 1, 2, activation="relu"),
                nn.MaxPool2D(3, 2),
                *[nn.Conv2D(channels, 3, 1, 1, activation="relu") for channels in (384, 256, 256)],
                nn.MaxPool2D(3, 2),
                nn.Flatten(),
            )
            for _ in range(2):
                self.features.add(nn.Dense(4096, "relu"), nn.Dropout(0.5))
            self.output = nn.Dense(classes)


def alexnet(pretrained: bool = False, ctx: Contexts = CPU, root: FilePath | None = None, **kwargs: Any) -> AlexNet:
    """An AlexNet. If `pretrained`, its parameters are loaded from the folder `root` onto `ctx`."""
    return with_weights(AlexNet(**kwargs), "alexnet", pretrained, ctx, root)
