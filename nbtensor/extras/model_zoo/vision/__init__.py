"""Networks that classify images, with the layers and the names of MXNet's, so that its files load."""

import re
import sys
from types import ModuleType
from typing import Any

from nbtensor.extras.model_zoo.vision import densenet, inception, mobilenet, resnet, squeezenet, vgg
from nbtensor.extras.model_zoo.vision.alexnet import AlexNet, alexnet
from nbtensor.extras.model_zoo.vision.common import Classifier, choice
from nbtensor.extras.model_zoo.vision.densenet import *  # noqa: F403
from nbtensor.extras.model_zoo.vision.inception import *  # noqa: F403
from nbtensor.extras.model_zoo.vision.mobilenet import *  # noqa: F403
from nbtensor.extras.model_zoo.vision.resnet import *  # noqa: F403
from nbtensor.extras.model_zoo.vision.squeezenet import *  # noqa: F403
from nbtensor.extras.model_zoo.vision.vgg import *  # noqa: F403

__all__ = ["AlexNet", "alexnet", "get_model"]
__all__ += densenet.__all__
__all__ += inception.__all__
__all__ += mobilenet.__all__
__all__ += resnet.__all__
__all__ += squeezenet.__all__
__all__ += vgg.__all__

# A model is called like its function, except that `mobilenet_v2_0_5` makes "mobilenetv2_0.5", and so on.
_MODELS = {
    re.sub(r"(?<=\d)_(?=\d+$)", ".", re.sub(r"(?<!\d)_v", "v", name)): globals()[name]
    for name in sorted(__all__)
    if name.islower() and not name.startswith("get_")
}


def get_model(name: str, **kwargs: Any) -> Classifier:
    """The network `name`, such as "resnet18_v1" or "mobilenet0.5", in any case. `kwargs` are for its function."""
    net: Classifier = choice(_MODELS, name.lower() if isinstance(name, str) else name, "name")(**kwargs)
    return net


class _Package(ModuleType):
    """Keeps `alexnet` the function when its module is imported under MXNet's path, which would rebind the name."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name == "alexnet" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
