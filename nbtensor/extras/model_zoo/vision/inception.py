"""Inception v3: Szegedy and others, "Rethinking the Inception architecture for computer vision" (2016)."""

from collections.abc import Iterator
from typing import Any

from nbtensor.core.files import FilePath
from nbtensor.extras.model_zoo.vision.common import CPU, Classifier, branches, chain, fill, relu, with_weights
from nbtensor.gluon import HybridBlock, nn
from nbtensor.gluon.contrib.nn import HybridConcurrent
from nbtensor.gluon.initial_values import Contexts

__all__ = ["Inception3", "inception_v3"]

_Paths = Iterator[HybridBlock]
_ROW, _COLUMN = (1, 7), (7, 1)


def _unit(channels: int, size: int | tuple[int, int] = 1, stride: int = 1, is_padded: bool = True) -> HybridBlock:
    height, width = (size, size) if isinstance(size, int) else size
    padding = (height // 2, width // 2) if is_padded else 0
    return chain(nn.Conv2D(channels, size, stride, padding, use_bias=False), nn.BatchNorm(epsilon=0.001), relu())


def _halving(channels: int) -> HybridBlock:
    return _unit(channels, 3, 2, is_padded=False)


def _pooled(channels: int) -> HybridBlock:
    return chain(nn.AvgPool2D(3, 1, 1), _unit(channels))


def _on_35(pooled_channels: int) -> _Paths:
    yield chain(_unit(64))
    yield chain(_unit(48), _unit(64, 5))
    yield chain(_unit(64), _unit(96, 3), _unit(96, 3))
    yield _pooled(pooled_channels)


def _from_35_to_17() -> _Paths:
    yield chain(_halving(384))
    yield chain(_unit(64), _unit(96, 3), _halving(96))
    yield chain(nn.MaxPool2D(3, 2))


def _on_17(inner: int) -> _Paths:
    yield chain(_unit(192))
    yield chain(_unit(inner), _unit(inner, _ROW), _unit(192, _COLUMN))
    yield chain(_unit(inner), _unit(inner, _COLUMN), _unit(inner, _ROW), _unit(inner, _COLUMN), _unit(192, _ROW))
    yield _pooled(192)


def _from_17_to_8() -> _Paths:
    yield chain(_unit(192), _halving(320))
    yield chain(_unit(192), _unit(192, _ROW), _unit(192, _COLUMN), _halving(192))
    yield chain(nn.MaxPool2D(3, 2))


def _forked(*units: HybridBlock) -> HybridBlock:
    return chain(chain(*units), branches(chain(_unit(384, (1, 3))), chain(_unit(384, (3, 1)))))


def _on_8() -> _Paths:
    yield chain(_unit(320))
    yield _forked(_unit(384))
    yield _forked(_unit(448), _unit(384, 3))
    yield _pooled(192)


class Inception3(Classifier):
    """Eleven modules of parallel paths, on grids of 35, 17 and 8 cells a side. It takes images of 299x299."""

    def __init__(self, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        modules = {
            **{f"A{number}_": _on_35(channels) for number, channels in enumerate((32, 64, 64), 1)},
            "B_": _from_35_to_17(),
            **{f"C{number}_": _on_17(channels) for number, channels in enumerate((128, 160, 160, 192), 1)},
            "D_": _from_17_to_8(),
            "E1_": _on_8(),
            "E2_": _on_8(),
        }
        with self.name_scope():
            self.features = chain(_halving(32), _unit(32, 3, is_padded=False), _unit(64, 3), nn.MaxPool2D(3, 2))
            self.features.add(_unit(80), _unit(192, 3, is_padded=False), nn.MaxPool2D(3, 2))
            self.features.add(*[fill(HybridConcurrent(1, prefix), paths) for prefix, paths in modules.items()])
            self.features.add(nn.AvgPool2D(8), nn.Dropout(0.5))
            self.output = nn.Dense(classes)


def inception_v3(
    pretrained: bool = False, ctx: Contexts = CPU, root: FilePath | None = None, **kwargs: Any
) -> Inception3:
    """An Inception3. If `pretrained`, its parameters are loaded from the folder `root` onto `ctx`."""
    return with_weights(Inception3(**kwargs), "inceptionv3", pretrained, ctx, root)
