"""From a block to an ONNX file."""

import os
from typing import Any

from nbtensor.core.array import Array
from nbtensor.core.errors import WrongType
from nbtensor.core.files import FilePath
from nbtensor.gluon import Block, SymbolBlock
from nbtensor.gluon.nesting import constants_in, flatten
from nbtensor.onnx.free_sizes import graph_of
from nbtensor.onnx.translation import Interface
from nbtensor.onnx.writing import write


def export(block: Block, example_inputs: Any, path: FilePath) -> None:
    """Write what `block` computes in prediction mode as an ONNX file, whose batch size is free.

    `example_inputs` is one array, or a tuple with the arguments of a call. Only their shapes, dtypes and storage types
    count. A CSR input becomes three: its data, indices and indptr. Weights of 2 GB or more go to `PATH.data`. If an
    operator has no ONNX form, or no graph suits every batch size, it raises an `MXNetError` and changes no file.
    """
    if not isinstance(block, Block):
        raise WrongType(f"export takes a Block, not a {type(block).__name__}; wrap a symbol in gluon.SymbolBlock")
    if not isinstance(path, str | os.PathLike):
        raise WrongType(f"path must name a file, not be a {type(path).__name__}")
    arrays: list[Any] = []
    arguments = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    layout = flatten((arguments, {}), arrays)
    strays = [x for x in constants_in(layout) if getattr(x, "shape", ())]  # such as NumPy arrays
    if strays or not arrays or not all(isinstance(x, Array) for x in arrays):
        found = type((strays or [example_inputs])[0]).__name__
        raise WrongType(f"example_inputs must be an NDArray or a tuple of them, but got a {found}; see nd.array")
    names = block._input_names if isinstance(block, SymbolBlock) else ()
    write(graph_of(block, layout, [x._spec for x in arrays], Interface(names)), type(block).__name__, path, {})
