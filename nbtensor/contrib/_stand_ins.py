"""The modules of `mxnet.contrib` that nbtensor lacks. They can be imported, and only using them is an error.

Many scripts import `quantization` at the top, for an option that is off by default.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

from nbtensor.core.errors import MXNetError
from nbtensor.missing import message

# The public names of each module, apart from its submodules.
MODULES = {
    "autograd": """
        TrainingStateScope backward compute_gradient grad grad_and_loss mark_variables set_is_training test_section
        train_section
    """,
    "onnx": "export_model get_model_metadata import_model import_to_gluon",
    "onnx.onnx2mx": "",
    "onnx.onnx2mx.import_model": "get_model_metadata import_model",
    "onnx.onnx2mx.import_onnx": "GraphProto",
    "onnx.onnx2mx.import_to_gluon": "import_to_gluon",
    "quantization": """
        calib_graph combine_histogram quantize_graph quantize_model quantize_model_mkldnn quantize_net quantize_net_v2
    """,
    "svrg_optimization": "",
    "svrg_optimization.svrg_module": "SVRGModule",
    "svrg_optimization.svrg_optimizer": "",
    "tensorboard": "LogMetricsCallback",
    "tensorrt": "get_use_fp16 init_tensorrt_params set_use_fp16",
}


class NotInNbtensor(MXNetError, NotImplementedError):
    """A program has used a part of MXNet that nbtensor lacks."""


class _Lacking(type):
    """A missing function or class. It is a class so that a script can define a subclass and never use it."""

    _path: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotInNbtensor(message(cls._path))

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(message(cls._path))


def stand_in(name: str) -> ModuleType:
    """Make and register one of `MODULES`, with its submodules."""
    path, names = f"nbtensor.contrib.{name}", MODULES[name].split()
    children = {key.rpartition(".")[2]: stand_in(key) for key in MODULES if key.rpartition(".")[0] == name}
    module = sys.modules[path] = module_from_spec(ModuleSpec(path, None, is_package=bool(children)))
    lacking = {each: _Lacking(each, (), {"_path": f"{path}.{each}", "__module__": path}) for each in names}

    def look_up(wanted: str) -> NoReturn:
        raise AttributeError(f"{message(path)}, so it has no {wanted!r}")

    vars(module).update(lacking, **children, __all__=names, __doc__=f"{message(path)}.", __getattr__=look_up)
    return module
