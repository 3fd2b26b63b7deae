"""Making `import mxnet` give nbtensor."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from nbtensor.core.errors import MXNetError

__all__ = ["install_as_mxnet"]


def _own_module(name: str) -> ModuleType | None:
    """The module that stands for MXNet's module `name`."""
    module = sys.modules["nbtensor"]
    for part in name.split(".")[1:]:
        found = getattr(module, part, None)  # also finds short names, such as `nd`
        if not isinstance(found, ModuleType):
            path = f"{module.__name__}.{part}"
            if not hasattr(module, "__path__") or importlib.util.find_spec(path) is None:
                return None
            found = importlib.import_module(path)
        module = found
    return module


class _Alias:
    """Answers for `mxnet.*` with nbtensor's own module objects, so that no class exists twice."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "mxnet" or _own_module(name) is None:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # The importer returns whatever is in sys.modules after this call.
        own = _own_module(module.__name__)
        assert own is not None
        sys.modules[module.__name__] = own


def install_as_mxnet() -> None:
    """From now on, `import mxnet` and imports of its submodules give nbtensor's modules in this process."""
    own = sys.modules["nbtensor"]
    if sys.modules.setdefault("mxnet", own) is not own:
        raise MXNetError("another mxnet has been imported already; call install_as_mxnet() before `import mxnet`")
    if not any(isinstance(finder, _Alias) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Alias())
