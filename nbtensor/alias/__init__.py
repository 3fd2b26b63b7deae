"""Making `import mxnet` give nbtensor."""

import os
import sys
from types import ModuleType

from nbtensor.core.errors import MXNetError
from nbtensor.on_demand import SecondNames, submodule

__all__ = ["install_as_mxnet"]

MXNET_VERSION = "1.9.1"
# A folder with an `mxnet.py`. `multiprocessing` hands `sys.path` to the processes that it starts, and so the alias.
_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")


def _own_module(name: str) -> ModuleType | None:
    """The module that stands for MXNet's module `name`."""
    package, *parts = name.split(".")
    return submodule(sys.modules["nbtensor"], parts) if package == "mxnet" else None


_FINDER = SecondNames(_own_module)


def install_as_mxnet() -> None:
    """From now on, `import mxnet` gives nbtensor, here and in the processes that `multiprocessing` starts.

    It then reports MXNet's version, and keys Gluon's parameters by their MXNet 1.x names.
    """
    own = sys.modules["nbtensor"]
    known = sys.modules.setdefault("mxnet", own)
    if known is not own and os.path.dirname(getattr(known, "__file__", None) or "") != _PATH:
        raise MXNetError("another mxnet has been imported already; call install_as_mxnet() before `import mxnet`")
    sys.modules["mxnet"], vars(own)["__version__"] = own, MXNET_VERSION
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if _PATH not in sys.path:
        sys.path.insert(1, _PATH)  # after the script's folder, which programs expect first


def inherit() -> None:
    """Install the alias if the process that started this one had it."""
    if _PATH in sys.path:
        install_as_mxnet()
