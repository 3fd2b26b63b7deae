"""ResNet, by He, Zhang, Ren and Sun.

V1 is from "Deep residual learning for image recognition" (2016), and V2 from "Identity mappings in deep residual
networks" (2016). Every block takes its output `channels` and its `stride`. With `downsample`, its shortcut is a
convolution that gives the input that shape.
"""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.extras.model_zoo.vision.common import (
    CPU,
    Classifier,
    chain,
    choice,
    factory,
    fill,
    relu,
    stem,
    with_weights,
)
from nbtensor.gluon import HybridBlock, nn
from nbtensor.gluon.initial_values import Contexts

__all__ = [
    "BasicBlockV1", "BasicBlockV2", "BottleneckV1", "BottleneckV2", "ResNetV1", "ResNetV2", "get_resnet",
    "resnet18_v1", "resnet18_v2", "resnet34_v1", "resnet34_v2", "resnet50_v1", "resnet50_v2", "resnet101_v1",
    "resnet101_v2", "resnet152_v1", "resnet152_v2",
]  # fmt: skip

_Block = Callable[..., HybridBlock]


def _conv1x1(channels: int, stride: int = 1, in_channels: int = 0) -> nn.Conv2D:
    return nn.Conv2D(channels, 1, stride, use_bias=False, in_channels=in_channels)


def _conv3x3(channels: int, stride: int, in_channels: int) -> nn.Conv2D:
    return nn.Conv2D(channels, 3, stride, 1, use_bias=False, in_channels=in_channels)


class _BlockV1(HybridBlock):
    _adds_to_shortcut = False  # the order of the terms sets that of a symbol's arguments

    def __init__(
        self, channels: int, stride: int, downsample: bool = False, in_channels: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.body = chain()
        for convolution in self._convolutions(channels, stride, in_channels):
            self.body.add(*([relu()] if len(self.body) else []), convolution, nn.BatchNorm())
        self.downsample = chain(_conv1x1(channels, stride, in_channels), nn.BatchNorm()) if downsample else None

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[nn.Conv2D]:
        raise NotImplementedError

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The rectified sum of the body and the shortcut."""
        terms = [self.body(x), x if self.downsample is None else self.downsample(x)]
        first, second = reversed(terms) if self._adds_to_shortcut else terms
        return F.Activation(first + second, act_type="relu")


class BasicBlockV1(_BlockV1):
    """Two 3x3 convolutions, each followed by a normalization."""

    _adds_to_shortcut = True

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[nn.Conv2D]:
        return [_conv3x3(channels, stride, in_channels), _conv3x3(channels, 1, channels)]


class BottleneckV1(_BlockV1):
    """A 3x3 convolution on a quarter of the channels, between two of 1x1. Each is followed by a normalization."""

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[nn.Conv2D]:
        narrow = channels // 4
        return [
            nn.Conv2D(narrow, 1, stride),
            _conv3x3(narrow, 1, narrow),
            nn.Conv2D(channels, 1),
        ]  # the files have biases


class _BlockV2(HybridBlock):
    def __init__(
        self, channels: int, stride: int, downsample: bool = False, in_channels: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        convolutions = self._convolutions(channels, stride, in_channels)
        self._depth = len(convolutions)
        for number, convolution in enumerate(convolutions, 1):
            setattr(self, f"bn{number}", nn.BatchNorm())
            setattr(self, f"conv{number}", convolution)
        self.downsample = _conv1x1(channels, stride, in_channels) if downsample else None

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[nn.Conv2D]:
        raise NotImplementedError

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The sum of the convolutions and the shortcut."""
        shortcut = x
        for number in range(1, self._depth + 1):
            x = F.Activation(getattr(self, f"bn{number}")(x), act_type="relu")
            if number == 1 and self.downsample is not None:
                shortcut = self.downsample(x)
            x = getattr(self, f"conv{number}")(x)
        return x + shortcut


class BasicBlockV2(_BlockV2):
    """Two 3x3 convolutions, each after a normalization and a rectifier."""

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[nn.Conv2D]:
        return [_conv3x3(channels, stride, in_channels), _conv3x3(channels, 1, channels)]


class BottleneckV2(_BlockV2):
    """A 3x3 convolution on a quarter of the channels, between two of 1x1. Each is after a normalization."""

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[nn.Conv2D]:
        narrow = channels // 4
        return [_conv1x1(narrow), _conv3x3(narrow, stride, narrow), _conv1x1(channels)]


def _stage(block: _Block, depth: int, stride: int, in_channels: int, channels: int) -> Iterator[HybridBlock]:
    yield block(channels, stride, channels != in_channels or stride > 1, in_channels=in_channels, prefix="")
    for _ in range(depth - 1):
        yield block(channels, 1, False, in_channels=channels, prefix="")


def _trunk(block: _Block, layers: Sequence[int], channels: Sequence[int], thumbnail: bool) -> Iterator[HybridBlock]:
    if len(channels) != len(layers) + 1:
        raise InvalidArgument(f"channels must have one more entry than layers, but they are {channels} and {layers}")
    yield from [_conv3x3(channels[0], 1, 0)] if thumbnail else stem(channels[0])
    for index, depth in enumerate(layers):
        blocks = _stage(block, depth, 2 if index else 1, channels[index], channels[index + 1])
        yield fill(nn.HybridSequential(prefix=f"stage{index + 1}_"), blocks)


class ResNetV1(Classifier):
    """A stem with `channels[0]`, and stages of `layers[i]` blocks with `channels[i + 1]`.

    With `thumbnail`, for small images, the stem is one convolution that keeps their size.
    """

    def __init__(
        self,
        block: _Block,
        layers: Sequence[int],
        channels: Sequence[int],
        classes: int = 1000,
        thumbnail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = chain(*_trunk(block, layers, channels, thumbnail), nn.GlobalAvgPool2D())
            self.output = nn.Dense(classes, in_units=channels[-1])


class ResNetV2(Classifier):
    """The same as `ResNetV1` for V2's blocks, with a normalization of the input and one after the last stage."""

    def __init__(
        self,
        block: _Block,
        layers: Sequence[int],
        channels: Sequence[int],
        classes: int = 1000,
        thumbnail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = chain(nn.BatchNorm(scale=False, center=False), *_trunk(block, layers, channels, thumbnail))
            self.features.add(nn.BatchNorm(), relu(), nn.GlobalAvgPool2D(), nn.Flatten())
            self.output = nn.Dense(classes, in_units=channels[-1])


_NARROW, _WIDE = [64, 64, 128, 256, 512], [64, 256, 512, 1024, 2048]
resnet_spec = {
    18: ("basic_block", [2, 2, 2, 2], _NARROW),
    34: ("basic_block", [3, 4, 6, 3], _NARROW),
    50: ("bottle_neck", [3, 4, 6, 3], _WIDE),
    101: ("bottle_neck", [3, 4, 23, 3], _WIDE),
    152: ("bottle_neck", [3, 8, 36, 3], _WIDE),
}
resnet_net_versions: list[type[ResNetV1 | ResNetV2]] = [ResNetV1, ResNetV2]
resnet_block_versions: list[dict[str, _Block]] = [
    {"basic_block": BasicBlockV1, "bottle_neck": BottleneckV1},
    {"basic_block": BasicBlockV2, "bottle_neck": BottleneckV2},
]


def get_resnet(
    version: int,
    num_layers: int,
    pretrained: bool = False,
    ctx: Contexts = CPU,
    root: FilePath | None = None,
    **kwargs: Any,
) -> ResNetV1 | ResNetV2:
    """Version 1 or 2 with 18, 34, 50, 101 or 152 layers. If `pretrained`, it is loaded from the folder `root`."""
    kind, layers, channels = choice(resnet_spec, num_layers, "num_layers")
    index = choice({1: 0, 2: 1}, version, "version")
    net = resnet_net_versions[index](resnet_block_versions[index][kind], layers, channels, **kwargs)
    return with_weights(net, f"resnet{num_layers}_v{version}", pretrained, ctx, root)


resnet18_v1 = factory("resnet18_v1", get_resnet, 1, 18)
resnet34_v1 = factory("resnet34_v1", get_resnet, 1, 34)
resnet50_v1 = factory("resnet50_v1", get_resnet, 1, 50)
resnet101_v1 = factory("resnet101_v1", get_resnet, 1, 101)
resnet152_v1 = factory("resnet152_v1", get_resnet, 1, 152)
resnet18_v2 = factory("resnet18_v2", get_resnet, 2, 18)
resnet34_v2 = factory("resnet34_v2", get_resnet, 2, 34)
resnet50_v2 = factory("resnet50_v2", get_resnet, 2, 50)
resnet101_v2 = factory("resnet101_v2", get_resnet, 2, 101)
resnet152_v2 = factory("resnet152_v2", get_resnet, 2, 152)
