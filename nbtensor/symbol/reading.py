"""Reading MXNet's symbol JSON, of any version. Nothing in it is trusted."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from nbtensor import on_demand
from nbtensor.core.errors import FormatError, MXNetError, WrongType
from nbtensor.core.files import FilePath, finish_killed_save
from nbtensor.core.op import BUILDERS, Op, PartialShape
from nbtensor.core.spec import DENSE
from nbtensor.ndarray.file_kinds import known_kind
from nbtensor.symbol import attributes
from nbtensor.symbol.attributes import BARE_KEYS, describes_node, from_text, keyword_defaults, stored_keys
from nbtensor.symbol.building import SymbolMaker
from nbtensor.symbol.control_flow.operators import SUBGRAPH_OPERATORS, saved_operator
from nbtensor.symbol.nodes import Output, SymbolNode
from nbtensor.symbol.symbol import Symbol

MAX_BYTES = 256 << 20
MAX_OUTPUTS = 2_000_000
MAX_DENSE_ELEMENTS = 2**48
MAX_NESTING = 8

# Before this version, an axis of -1 made argmax and argmin search all axes.
_NEGATIVE_AXES_SINCE = 905
_UNVERSIONED = 800

_KINDS: dict[type, str] = {list: "a list", dict: "an object", str: "a string"}


class _Reader(SymbolMaker):
    """Builds one saved node, untouched by the name and attribute scopes around the call."""

    def __init__(self, name: str, attrs: dict[str, str]) -> None:
        super().__init__()
        self.name, self.attrs = name, attrs

    def describe(self, op: Op, common: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        return self.name, self.attrs


def _field(record: Any, key: str, kind: type, default: Any = None) -> Any:
    value = record.get(key, default)
    if type(value) is not kind:
        raise FormatError(f"{key!r} {f'must be {_KINDS[kind]}' if key in record else 'is missing'}")
    return value


def _strings(record: dict[str, Any], key: str) -> dict[str, str]:
    attrs = _field(record, key, dict, {})
    for name, value in attrs.items():
        if type(value) is not str:
            raise FormatError(f"the attribute {name[:80]!r} must be a string")
    return attrs


def _entries(record: dict[str, Any], key: str, nodes: list[SymbolNode]) -> list[Output]:
    entries = []
    for item in _field(record, key, list):
        if type(item) is not list or len(item) not in (2, 3) or any(type(number) is not int for number in item):
            raise FormatError(f"each of the {key} must be a list of 2 or 3 integers: node, output, version")
        if not 0 <= item[0] < len(nodes):
            raise FormatError(f"the {key} name node {item[0]}, which is not one of the {len(nodes)} earlier nodes")
        node = nodes[item[0]]
        if not 0 <= item[1] < node.output_count:
            raise FormatError(f"the {key} name output {item[1]} of {node.name!r}, which has {node.output_count}")
        entries.append((node, item[1]))
    return entries


def _check_dense_size(shape: PartialShape) -> None:
    if math.prod(size or 1 for size in shape or ()) > MAX_DENSE_ELEMENTS:
        raise FormatError(f"the shape {shape} has more than the limit of 2**48 elements")


def _variable(name: str, attrs: dict[str, str], inputs: list[Output]) -> SymbolNode:
    if inputs:
        raise FormatError("a variable cannot have inputs")
    shape, _ = attributes.declared_shape(attrs), attributes.declared_dtype(attrs)
    if attributes.declared_stype(attrs) == DENSE:
        _check_dense_size(shape)
    return SymbolNode(None, (), name, attrs)


def _pass_to_inputs(node: SymbolNode, attrs: Mapping[str, str]) -> None:
    """Give attributes such as `bias_wd_mult` to the variables that they name."""
    for position, (source, _) in enumerate(node.inputs):
        for key in BARE_KEYS:
            value = attrs.get(f"{node.input_name(position)}_{key}")
            if value is not None and source.op is None:
                source.attrs[f"__{key}__"] = value


def _operator(kind: str, name: str, attrs: dict[str, str], inputs: list[Output], version: int) -> SymbolNode:
    if kind not in BUILDERS:
        on_demand.load_operators()
    builder = BUILDERS.get(kind)
    if builder is None:
        raise FormatError(f"the operator {kind[:80]!r} is not one that nbtensor has")
    own, of_inputs, unknown = {}, {}, {}
    options: dict[str, Any] = {}
    for key, text in attrs.items():
        if describes_node(key):
            own[key] = text
        elif key.endswith(BARE_KEYS):
            of_inputs[key] = text
        elif kind == "Custom" and key not in ("name", "attr", "out"):
            options[key] = text
        elif key not in keyword_defaults(builder):
            unknown[key] = text
        elif key != "ctx":  # whatever binds the symbol chooses the device
            options[key] = from_text(key, text)
    if kind in ("argmax", "argmin") and version < _NEGATIVE_AXES_SINCE and options.get("axis") == -1:
        del options["axis"]
    if not inputs and isinstance(options.get("shape"), tuple):
        options["shape"] = attributes.partial_shape(options["shape"], "shape") or ()
        if options.get("dtype") == -1:
            del options["dtype"]
    node = _Reader(name, own).call(builder, [Symbol([entry]) for entry in inputs], options)._heads[0][0]
    if unknown and (node.op.attributes() or kind == "Custom"):
        raise FormatError(f"{kind} has no attribute {min(unknown)[:80]!r}")
    own.update(unknown)  # on an operator without attributes, MXNet takes any for the user's
    # The oldest files leave out auxiliary states, which have now been added.
    added = range(len(inputs), len(node.inputs))
    if list(node.inputs[: len(inputs)]) != inputs or any(at not in node.op.writes for at in added):
        raise FormatError(f"{kind} takes {len(node.inputs)} inputs with these attributes, but has {len(inputs)}")
    if not node.inputs:
        _check_dense_size(getattr(node.op, "shape", None))
    if of_inputs:
        _pass_to_inputs(node, of_inputs)
    return node


class _File:
    """Reads the graph of one file, and its subgraphs, within the limits."""

    def __init__(self, version: int) -> None:
        self.version, self._output_count, self._depth = version, 0, 0

    def graph(self, graph: Any) -> Symbol:
        if type(graph) is not dict:
            raise FormatError("the JSON must be an object with 'nodes' and 'heads'")
        if self._depth > MAX_NESTING:
            raise FormatError(f"its subgraphs are nested deeper than the limit of {MAX_NESTING}")
        self._depth += 1
        nodes: list[SymbolNode] = []
        for position, record in enumerate(_field(graph, "nodes", list)):
            try:
                nodes.append(_node(record, nodes, self))
            except MXNetError as error:
                name = record.get("name") if type(record) is dict else None
                label = f" ({name[:80]!r})" if type(name) is str else ""
                raise FormatError(f"node {position}{label}: {error}") from None
            self._output_count += nodes[-1].output_count
            if self._output_count > MAX_OUTPUTS:
                raise FormatError(f"its nodes have more than the limit of {MAX_OUTPUTS} outputs in all")
        self._depth -= 1
        heads = _entries(graph, "heads", nodes)
        if not heads:
            raise FormatError("it has no heads")
        return Symbol(heads)


def _node(record: Any, nodes: list[SymbolNode], file: _File) -> SymbolNode:
    if type(record) is not dict:
        raise FormatError("it must be an object")
    kind, name, inputs = _field(record, "op", str), _field(record, "name", str), _entries(record, "inputs", nodes)
    if record.get("control_deps") or (record.get("subgraphs") and kind not in SUBGRAPH_OPERATORS):
        raise FormatError(f"{kind[:80]} has subgraphs or control dependencies, which nbtensor does not run")
    attrs = _strings(record, "attr") | _strings(record, "attrs")
    if "param" in record and kind != "null":
        # The oldest files keep the operator's attributes apart from the user's, which can have any name.
        attrs = {k if describes_node(k) or k.endswith(BARE_KEYS) else f"__{k}__": v for k, v in attrs.items()}
    attrs = stored_keys(attrs | _strings(record, "param"))
    if kind == "null":
        return _variable(name, attrs, inputs)
    if kind in SUBGRAPH_OPERATORS:
        subgraphs = [file.graph(part) for part in _field(record, "subgraphs", list)]
        op = saved_operator(kind, attrs, subgraphs, len(inputs))
        return SymbolNode(op, inputs, name, {key: text for key, text in attrs.items() if describes_node(key)})
    try:
        return _operator(kind, name, attrs, inputs, file.version)
    except MXNetError:
        raise
    except Exception as error:  # builders expect Python's arguments, and a file can hold anything
        raise FormatError(f"{kind} cannot take these inputs and attributes: {error}") from None


def _version(graph: dict[str, Any]) -> int:
    stated = _field(graph, "attrs", dict, {}).get("mxnet_version", ["int", _UNVERSIONED])
    if type(stated) is not list or len(stated) != 2 or type(stated[1]) is not int:
        raise FormatError('mxnet_version must be ["int", a number]')
    return stated[1]


def _why_not_json(text: str | bytes, error: ValueError) -> str:
    if not text.strip():
        return "it is empty"
    kind = None
    if isinstance(text, bytes) and text[:1] not in b"{\xef\xfe\xff":  # JSON may start with a byte-order mark
        kind = known_kind(text[:8])
    return f"it is not valid JSON: {kind or error}"


def _graph(text: str | bytes) -> Symbol:
    if len(text) > MAX_BYTES:
        raise FormatError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        graph = json.loads(text)
    except RecursionError:
        raise FormatError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise FormatError(_why_not_json(text, error)) from None
    return _File(_version(graph) if type(graph) is dict else _UNVERSIONED).graph(graph)


def _read(text: str | bytes, origin: str) -> Symbol:
    try:
        return _graph(text)
    except FormatError as error:
        raise FormatError(f"cannot load a symbol from {origin}: {str(error)[:1000]}") from None


def load_json(json_str: str) -> Symbol:
    """The symbol that `Symbol.tojson`, or any version of MXNet, wrote as this text."""
    if not isinstance(json_str, str | bytes):
        raise WrongType(f"load_json needs a string, not {type(json_str).__name__}")
    return _read(json_str, "this JSON text")


def load(fname: FilePath) -> Symbol:
    """The symbol in a JSON file. A damaged file or an unknown operator is an error that names the file."""
    path = os.fspath(fname)
    finish_killed_save(path)
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_BYTES:
            raise FormatError(f"cannot load a symbol from {path}: it is larger than {MAX_BYTES >> 20} MiB")
        return _read(file.read(size or MAX_BYTES + 1), path)  # a pipe has no size
