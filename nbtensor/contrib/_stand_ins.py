"""The modules of `mxnet.contrib` that nbtensor lacks. They can be imported, and only using them is an error.

Many scripts import `amp` or `quantization` at the top, for an option that is off by default.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

from nbtensor.core.errors import MXNetError
from nbtensor.missing import message

_AMP = """
    convert_bucketing_module convert_hybrid_block convert_model convert_symbol init init_trainer
    list_conditional_fp32_ops list_fp32_ops list_loss_output_functions list_lp16_fp32_ops list_lp16_ops
    list_lp16_use_fp32_params list_widest_type_cast scale_loss unscale
"""
_OPERATOR_LISTS = "CONDITIONAL_FP32_FUNCS FP32_FUNCS LOSS_OUTPUT_FUNCTIONS WIDEST_TYPE_CASTS"

# The public names of each module, apart from its submodules.
MODULES = {
    "amp": _AMP,
    "amp.amp": _AMP,
    "amp.lists": "",
    "amp.lists.symbol_bf16": f"BF16_FP32_FUNCS BF16_FUNCS BF16_USE_FP32_PARAMS {_OPERATOR_LISTS}",
    "amp.lists.symbol_fp16": f"FP16_FP32_FUNCS FP16_FUNCS {_OPERATOR_LISTS}",
    "amp.loss_scaler": "LossScaler",
    "autograd": """
        TrainingStateScope backward compute_gradient grad grad_and_loss mark_variables set_is_training test_section
        train_section
    """,
    "io": "DataLoaderIter",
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
    "text": "",
    "text.embedding": "CompositeEmbedding CustomEmbedding FastText GloVe create get_pretrained_file_names register",
    "text.utils": "count_tokens_from_str",
    "text.vocab": "Vocabulary",
}


class NotInNbtensor(MXNetError, NotImplementedError):
    """A program has used a part of MXNet that nbtensor lacks."""


class _Lacking(type):
    """A missing function, class or list. It is a class so that a script can define a subclass and never use it."""

    _path: str

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotInNbtensor(message(cls._path))

    __call__ = __iter__ = __getitem__ = __contains__ = _refuse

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
