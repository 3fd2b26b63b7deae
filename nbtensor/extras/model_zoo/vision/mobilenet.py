"""MobileNet, from Howard and others, "MobileNets" (2017), and its V2, from Sandler and others, "MobileNetV2" (2018)."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from nbtensor.core.files import FilePath
from nbtensor.extras.model_zoo.vision.common import CPU, Classifier, chain, factory, fill, relu, with_weights
from nbtensor.gluon import HybridBlock, nn
from nbtensor.gluon.initial_values import Contexts

__all__ = [
    "MobileNet", "MobileNetV2", "get_mobilenet", "get_mobilenet_v2", "mobilenet0_5", "mobilenet0_25", "mobilenet0_75",
    "mobilenet1_0", "mobilenet_v2_0_5", "mobilenet_v2_0_25", "mobilenet_v2_0_75", "mobilenet_v2_1_0",
]  # fmt: skip

# Each stage's channels, its number of blocks, and the stride of its first. V2's also has its expansion.
_V1_STAGES = [(64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2)]
_V2_STAGES = [(16, 1, 1, 1), (24, 2, 2, 6), (32, 3, 2, 6), (64, 4, 2, 6), (96, 3, 1, 6), (160, 3, 2, 6), (320, 1, 1, 6)]


class RELU6(HybridBlock):
    """A rectifier that stops at 6."""

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """`x` clipped to the range from 0 to 6."""
        return F.clip(x, 0, 6, name="relu6")


def _unit(
    activation: Callable[[], HybridBlock] | None, channels: int, size: int = 1, stride: int = 1, groups: int = 1
) -> list[HybridBlock]:
    convolution = nn.Conv2D(channels, size, stride, size // 2, groups=groups, use_bias=False)
    return [convolution, nn.BatchNorm(), *([activation()] if activation else [])]


class MobileNet(Classifier):
    """Thirteen depthwise separable convolutions. `multiplier` scales the numbers of channels."""

    def __init__(self, multiplier: float = 1.0, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            channels = int(32 * multiplier)
            self.features = chain(*_unit(relu, channels, 3, 2))
            for full_channels, depth, first_stride in _V1_STAGES:
                for stride in [first_stride] + [1] * (depth - 1):
                    self.features.add(*_unit(relu, channels, 3, stride, groups=channels))
                    channels = int(full_channels * multiplier)
                    self.features.add(*_unit(relu, channels))
            self.features.add(nn.GlobalAvgPool2D(), nn.Flatten())
            self.output = nn.Dense(classes)


class LinearBottleneck(HybridBlock):
    """A depthwise convolution on `t` times the input's channels, between two of 1x1."""

    def __init__(self, in_channels: int, channels: int, t: int, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.use_shortcut, wide = stride == 1 and in_channels == channels, in_channels * t
        with self.name_scope():
            self.out = nn.HybridSequential()
            self.out.add(*_unit(RELU6, wide), *_unit(RELU6, wide, 3, stride, groups=wide), *_unit(None, channels))

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The convolutions, plus `x` if that has their shape."""
        return F.elemwise_add(self.out(x), x) if self.use_shortcut else self.out(x)


def _v2_features(multiplier: float) -> Iterator[HybridBlock]:
    channels = int(32 * multiplier)
    yield from _unit(RELU6, channels, 3, 2)
    for full_channels, depth, first_stride, expansion in _V2_STAGES:
        for stride in [first_stride] + [1] * (depth - 1):
            in_channels, channels = channels, int(full_channels * multiplier)
            yield LinearBottleneck(in_channels, channels, expansion, stride)
    yield from _unit(RELU6, int(1280 * max(multiplier, 1)))
    yield nn.GlobalAvgPool2D()


class MobileNetV2(Classifier):
    """Seventeen inverted residual blocks. `multiplier` scales the numbers of channels."""

    def __init__(self, multiplier: float = 1.0, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = fill(nn.HybridSequential(prefix="features_"), _v2_features(multiplier))
            self.output = output = nn.HybridSequential(prefix="output_")
            with output.name_scope():
                output.add(nn.Conv2D(classes, 1, use_bias=False, prefix="pred_"), nn.Flatten())


def get_mobilenet(
    multiplier: float, pretrained: bool = False, ctx: Contexts = CPU, root: FilePath | None = None, **kwargs: Any
) -> MobileNet:
    """A MobileNet. If `pretrained`, its parameters are loaded from the folder `root` onto `ctx`."""
    return with_weights(MobileNet(multiplier, **kwargs), f"mobilenet{float(multiplier)}", pretrained, ctx, root)


def get_mobilenet_v2(
    multiplier: float, pretrained: bool = False, ctx: Contexts = CPU, root: FilePath | None = None, **kwargs: Any
) -> MobileNetV2:
    """A MobileNetV2. If `pretrained`, its parameters are loaded from the folder `root` onto `ctx`."""
    return with_weights(MobileNetV2(multiplier, **kwargs), f"mobilenetv2_{float(multiplier)}", pretrained, ctx, root)


mobilenet0_25 = factory("mobilenet0_25", get_mobilenet, 0.25)
mobilenet0_5 = factory("mobilenet0_5", get_mobilenet, 0.5)
mobilenet0_75 = factory("mobilenet0_75", get_mobilenet, 0.75)
mobilenet1_0 = factory("mobilenet1_0", get_mobilenet, 1.0)
mobilenet_v2_0_25 = factory("mobilenet_v2_0_25", get_mobilenet_v2, 0.25)
mobilenet_v2_0_5 = factory("mobilenet_v2_0_5", get_mobilenet_v2, 0.5)
mobilenet_v2_0_75 = factory("mobilenet_v2_0_75", get_mobilenet_v2, 0.75)
mobilenet_v2_1_0 = factory("mobilenet_v2_1_0", get_mobilenet_v2, 1.0)
