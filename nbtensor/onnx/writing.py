"""Saving a graph as an ONNX file. Only this module imports the `onnx` package."""

import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from nbtensor import _OWN_VERSION
from nbtensor.core.arguments import DType
from nbtensor.core.errors import MXNetError
from nbtensor.core.files import FilePath, atomic_write, save_together
from nbtensor.onnx.graph import Constant, Graph, Node, Port
from nbtensor_ops.backend import HostArray
from nbtensor_ops.dtypes import is_bfloat16

try:
    from onnx import TensorProto, helper
except ModuleNotFoundError as error:
    raise MXNetError("ONNX files need onnx: run `pip install onnx`, or install the extra `onnx`") from error

DATA_SUFFIX = ".data"
_OPSET, _IR_VERSION = 18, 8
# A protobuf message holds under 2 GiB, and the nodes need room too.
_MOST_BYTES_INSIDE = 2**31 - 2**26
# Shape inference reads small tensors, and only if they are inside. The others are aligned, so that they can be mapped.
_FEWEST_BYTES_OUTSIDE, _ALIGNMENT = 1024, 4096


def _element_type(dtype: DType) -> int:
    return int(TensorProto.BFLOAT16 if is_bfloat16(dtype) else helper.np_dtype_to_tensor_dtype(dtype))


def _port(port: Port) -> Any:
    return helper.make_tensor_value_info(port.name, _element_type(port.dtype), port.shape)


def _node(node: Node) -> Any:
    values = {key: _element_type(x) if isinstance(x, np.dtype) else x for key, x in node.attributes.items()}
    return helper.make_node(node.kind, node.inputs, node.outputs, f"{node.note} {node.outputs[0]}".strip(), **values)


def _elements(constant: Constant) -> HostArray:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(constant.array, constant.dtype).reshape(-1)


def _fill(tensor: Any, name: str, constant: Constant, outside: tuple[BinaryIO, str] | None) -> None:
    tensor.name, tensor.data_type, elements = name, _element_type(constant.dtype), _elements(constant)
    tensor.dims.extend(constant.array.shape)
    if constant.dtype.hasobject:
        tensor.string_data.extend(text.encode(errors="replace") for text in elements)
    elif outside is None or elements.nbytes < _FEWEST_BYTES_OUTSIDE:
        tensor.raw_data = elements.tobytes()
    else:
        file, location = outside
        file.write(bytes(-file.tell() % _ALIGNMENT))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": file.tell(), "length": elements.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        file.write(elements.view(np.uint8).data)


def write(graph: Graph, name: str, path: FilePath, metadata: Mapping[str, str]) -> None:
    """Replace the file, and the one with its data if it needs that, or neither."""
    body = helper.make_graph(map(_node, graph.nodes), name, map(_port, graph.inputs), map(_port, graph.outputs))
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    model.producer_name, model.producer_version = "nbtensor", _OWN_VERSION
    helper.set_model_props(model, dict(metadata))
    data_path = os.fsdecode(path) + DATA_SUFFIX

    def add_constants(outside: tuple[BinaryIO, str] | None) -> None:
        for key, constant in graph.constants.items():
            _fill(model.graph.initializer.add(), key, constant, outside)

    def save() -> None:
        if sum(x.array.size * x.dtype.itemsize for x in graph.constants.values()) <= _MOST_BYTES_INSIDE:
            add_constants(None)
        else:
            with atomic_write(data_path) as data:
                add_constants((data, os.path.basename(data_path)))
        with atomic_write(path) as file:
            file.write(model.SerializeToString())

    save_together(save)
