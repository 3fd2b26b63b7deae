"""Symbol JSON: what loads must be the graph that a plain walk of the JSON finds, and must save and load again."""

import contextlib
import functools
import json
import warnings
from pathlib import Path
from random import Random
from typing import Any

import nbtensor as mx
from fuzz_targets.common import expect, mutated
from nbtensor.core.errors import FormatError

_SCRAPS = [*(bytes([byte]) for byte in b'[]{}",:-019 \\\0\xff'), b"[" * 5000, b"9" * 5000, b"null", b"\\ud800", b"1e9"]
_TEXTS = [
    *("", "0", "1", "-1", "2", "3", "1.5", "nan", "inf", "1e400", "True", "None", "two", "float16", "csr", "[]", "()"),
    *(
        "(0,)",
        "(1, 1)",
        "(-1, 0)",
        "(2, 3, 4)",
        "(None, 2)",
        "((1,),)",
        "1000000000",
        str(2**63),
        "(" * 5000,
        "9" * 5000,
    ),
    *(f"({2**40}, {2**40})", "(" + "1," * 100 + ")", "__import__('os')", "\0", "\ud800"),
]
_VALUES = [None, True, 0, 1, 2, -1, 2**64, 1.5, "null", [], {}, [0, 0], [[0, 0, 0]], [[0, 0, 0]] * 5, {"axis": 1}]
_NODE_ATTRIBUTES = [
    "__shape__",
    "__dtype__",
    "__storage_type__",
    "__lr_mult__",
    "__init__",
    "bias_wd_mult",
    "name",
    "out",
]


@functools.cache
def _samples() -> list[str]:
    sym, x = mx.sym, mx.sym.var("data", shape=(2, 3, 8, 8))
    image = sym.BatchNorm(sym.Convolution(x, kernel=(3, 3), stride=(1, 1), pad=(1, 1), num_filter=4, num_group=1))
    image = sym.Pooling(sym.LeakyReLU(image, act_type="prelu"), kernel=(2, 2), stride=(2, 2), pool_type="max")
    words = sym.Embedding(sym.var("ids", shape=(5, 2), dtype="int32"), input_dim=9, output_dim=4, sparse_grad=True)
    left, right = sym.split(sym.reshape(x, shape=(0, -1)), num_outputs=2, axis=1)
    clicks = sym.dot(sym.var("x", stype="csr", shape=(2, 9)), sym.var("w", stype="row_sparse", shape=(9, 1)))
    graphs = [
        sym.SoftmaxOutput(sym.FullyConnected(sym.Dropout(image, p=0.2), num_hidden=3)),
        sym.RNN(words, state_size=3, num_layers=1, mode="lstm", bidirectional=True),
        sym.Group([sym.concat(left * 2, right + left, dim=0), sym.topk(right, k=2, axis=1, ret_typ="both")]),
        sym.sum(sym.broadcast_add(clicks, sym.zeros((1, 3))), axis=1, keepdims=True) + sym.arange(0, 2).reshape((2, 1)),
        sym.tile(sym.transpose(sym.slice(x, begin=(0, 1), end=(1, None)), axes=(3, 2, 1, 0)), reps=(2, 1)),
    ]
    return [graph.tojson() for graph in graphs]


@functools.cache
def _operators() -> list[str]:
    return sorted({*mx.sym.__all__, *(node["op"] for text in _samples() for node in json.loads(text)["nodes"])})


def _places(value: Any) -> list[tuple[Any, Any]]:
    """Every container inside `value`, with each of its keys."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    return [place for key in keys for place in [(value, key), *_places(value[key])]]


def _damaged(random: Random, text: str) -> bytes:
    if random.random() < 0.25:
        return mutated(random, text.encode(), _SCRAPS)
    graph = json.loads(text)
    for _ in range(random.choice([1, 1, 2, 3])):
        node = random.choice(graph["nodes"])
        attributes, kind = node.setdefault("attrs", {}), random.randrange(8)
        if kind < 5:
            attributes[random.choice(list(attributes) if attributes and kind else _NODE_ATTRIBUTES)] = random.choice(
                _TEXTS
            )
        elif kind == 5:
            node.update(op=random.choice(_operators()), attrs=random.choice([{}, attributes]))
        else:
            container, key = random.choice(_places(graph))
            container[key] = random.choice(_VALUES)
            if random.random() < 0.3:
                del container[key]
            break
    return json.dumps(graph).encode()


def _wiring(graph: dict[str, Any]) -> tuple[list[Any], dict[int, Any]]:
    """The heads, and the name and inputs of each node that they reach, numbered in the order of a walk."""
    numbers: dict[int, int] = {}
    nodes = {}

    def visit(entry: list[int]) -> tuple[int, int]:
        if entry[0] not in numbers:
            node, number = graph["nodes"][entry[0]], numbers.setdefault(entry[0], len(numbers))
            # The loader adds the auxiliary states that old files leave out, so they are not compared.
            inputs = node["inputs"][:3] if node["op"].startswith("BatchNorm") else node["inputs"]
            nodes[number] = node["name"], node["op"] == "null", [visit(source) for source in inputs]
        return numbers[entry[0]], entry[1]

    return [visit(head) for head in graph["heads"]], nodes


def run_case(random: Random, path: Path) -> str:
    """Write, read and compare one file."""
    text, is_intact = random.choice(_samples()), random.random() < 0.02
    path.write_bytes(text.encode() if is_intact else _damaged(random, text))
    try:
        symbol = mx.sym.load(path)
    except FormatError as error:
        expect(not is_intact and str(path) in str(error), "a good file was refused, or the file is not named")
        return "refused"
    saved = symbol.tojson()
    expect(_wiring(json.loads(saved)) == _wiring(json.loads(path.read_bytes())), "the graph is not the file's")
    expect(saved == (text if is_intact else mx.sym.load_json(saved).tojson()), "saving and loading changes the graph")
    for use in (symbol.list_outputs, symbol.infer_shape_partial, symbol.infer_type):
        with contextlib.suppress(mx.MXNetError), warnings.catch_warnings(action="ignore"):
            use()
    return "loaded"
