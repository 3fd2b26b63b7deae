"""What the networks share.

Saved files know a layer by its place in the tree, or by a number that counts the layers of its kind in the order in
which they were made. So neither the nesting nor that order may change, even where it looks needless.
"""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from nbtensor.core.arguments import as_bool, as_choice
from nbtensor.core.context import cpu
from nbtensor.core.files import FilePath
from nbtensor.extras.model_zoo.model_store import get_model_file
from nbtensor.gluon import HybridBlock, nn
from nbtensor.gluon.contrib.nn import HybridConcurrent
from nbtensor.gluon.initial_values import Contexts

CPU = cpu()
_Network = TypeVar("_Network", bound=HybridBlock)
_Value = TypeVar("_Value")


class Classifier(HybridBlock):
    """`features` of a batch of images with the layout NCHW, and then `output`, which gives a score for each class."""

    features: nn.HybridSequential
    output: HybridBlock

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The scores, before any softmax."""
        return self.output(self.features(x))


def chain(*layers: HybridBlock) -> nn.HybridSequential:
    """The layers in turn, in a block that adds nothing to their prefixes."""
    block = nn.HybridSequential(prefix="")
    block.add(*layers)
    return block


def branches(*paths: HybridBlock) -> HybridConcurrent:
    """The same for paths that get one input, and whose channels are joined."""
    block = HybridConcurrent(1, prefix="")
    block.add(*paths)
    return block


def fill(block: nn.HybridSequential, layers: Iterable[HybridBlock]) -> nn.HybridSequential:
    """Add to `block` the layers that a generator makes, which thus take its prefix."""
    with block.name_scope():
        block.add(*layers)
    return block


def relu() -> nn.Activation:
    """A rectifier."""
    return nn.Activation("relu")


def stem(channels: int) -> list[HybridBlock]:
    """The first layers of ResNet and DenseNet, which shrink an image to a quarter of its width."""
    return [nn.Conv2D(channels, 7, 2, 3, use_bias=False), nn.BatchNorm(), relu(), nn.MaxPool2D(3, 2, 1)]


def choice(table: Mapping[Any, _Value], key: object, what: str) -> _Value:
    """The entry of `table` that the argument `what` names."""
    return table[as_choice(key, what, list(table))]


def with_weights(net: _Network, name: str, pretrained: bool, ctx: Contexts, root: FilePath | None) -> _Network:
    """`net`, which if `pretrained` gets the parameters of the model `name` from the folder `root`, on `ctx`."""
    if as_bool(pretrained, "pretrained"):
        net.load_parameters(get_model_file(name, root), ctx)
    return net


def factory(name: str, get: Callable[..., _Network], *arguments: object, **fixed: object) -> Callable[..., _Network]:
    """The function `name`, which calls `get` with these arguments and its own."""

    def make(pretrained: bool = False, ctx: Contexts = CPU, root: FilePath | None = None, **kwargs: Any) -> _Network:
        return get(*arguments, pretrained, ctx, root, **(fixed | kwargs))

    written = [*map(repr, arguments), "pretrained, ctx, root", *(f"{key}={value}" for key, value in fixed.items())]
    make.__doc__ = f"`{get.__name__}({', '.join(written)}, **kwargs)`."
    make.__name__ = make.__qualname__ = name
    make.__module__ = get.__module__
    return make
