"""Writing a graph as MXNet's symbol JSON."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import BUILDERS
from nbtensor.symbol.attributes import describes_node, operator_attributes, to_text
from nbtensor.symbol.internal_operators import saved_form
from nbtensor.symbol.nodes import ControlFlow, Output, SymbolNode

MXNET_VERSION = 10901

# MXNet counts these operators' hidden outputs in `node_row_ptr`.
_ALL_OUTPUTS = {"BatchNorm": 3, "Dropout": 2, "InstanceNorm": 3, "L2Normalization": 2, "LayerNorm": 3, "LRN": 2}


def _name_and_attributes(node: SymbolNode) -> tuple[str, dict[str, str]]:
    if node.op is None:
        return "null", node.attrs
    stand_in = saved_form(node.op)
    if stand_in is not None:
        name, own = stand_in[0], {key: to_text(value) for key, value in stand_in[1].items()}
    elif node.op.name in BUILDERS or isinstance(node.op, ControlFlow):
        name, own = node.op.name, operator_attributes(node.op)
    else:
        raise node.blamed(InvalidArgument(f"the internal operator {node.op.name} has no form in MXNet's JSON"))
    # MXNet refuses any other attribute of an operator that is not between double underscores.
    return name, own | {key if describes_node(key) else f"__{key}__": value for key, value in node.attrs.items()}


def to_json(nodes: Sequence[SymbolNode], heads: Sequence[Output]) -> str:
    """The JSON of a graph whose `nodes` are in order, one node a line."""
    number = {node: position for position, node in enumerate(nodes)}
    lines, counts = [], []
    for node in nodes:
        name, attrs = _name_and_attributes(node)
        record: dict[str, Any] = {"op": name, "name": node.name}
        if attrs:
            record["attrs"] = dict(sorted(attrs.items()))
        record["inputs"] = [
            [number[source], index, int(at in node.op.writes)] for at, (source, index) in enumerate(node.inputs)
        ]
        if isinstance(node.op, ControlFlow) and node.op.subgraphs():
            record["subgraphs"] = [json.loads(part.tojson()) for part in node.op.subgraphs()]
        lines.append("    " + json.dumps(record, ensure_ascii=False))  # MXNet cannot read \u escapes
        counts.append(_ALL_OUTPUTS.get(name, node.output_count))
    rest = {
        "arg_nodes": [number[node] for node in nodes if node.op is None],
        "node_row_ptr": list(itertools.accumulate(counts, initial=0)),
        "heads": [[number[node], index, 0] for node, index in heads],
        "attrs": {"mxnet_version": ["int", MXNET_VERSION]},
    }
    parts = ['  "nodes": [\n' + ",\n".join(lines) + "\n  ]", *[f'  "{k}": {json.dumps(v)}' for k, v in rest.items()]]
    return "{\n" + ",\n".join(parts) + "\n}"
