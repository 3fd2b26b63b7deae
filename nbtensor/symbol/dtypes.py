"""Dtype inference. It needs no shapes, so it rests on which of an operator's inputs and outputs share a dtype."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from nbtensor.core.arguments import FLOAT16, FLOAT32, INT64, DType
from nbtensor.core.errors import InvalidArgument
from nbtensor.operators.lookup.rows import Embedding
from nbtensor.symbol.attributes import declared_dtype
from nbtensor.symbol.nodes import Output, SymbolNode, touching

# Inputs that hold positions or lend a shape. Their dtype has no bearing on the rest.
_UNRELATED = {
    "condition", "data_lengths", "ids", "index", "index_vector", "indices", "label_lengths", "length", "offsets",
    "sequence_length", "shape_like",
}  # fmt: skip
_UNRELATED_AT = {
    **dict.fromkeys(("Embedding", "_contrib_SparseEmbedding", "_embedding_bag"), 0),
    **dict.fromkeys(("_gather_rows", "_replace_rows", "broadcast_like", "reshape_like"), 1),
}
_COUNTING = {"shape_array", "size_array", "_contrib_getnnz"}

Types = list[DType | None]


def _fixed_outputs(node: SymbolNode) -> Types:
    """For each output, the dtype that the operator's attributes give it, or None if it has the data's."""
    op = node.op
    dtype = INT64 if op.name in _COUNTING else None if isinstance(op, Embedding) else getattr(op, "dtype", None)
    if op.name == "topk":
        return {"indices": [dtype], "both": [None, dtype]}.get(op.ret_typ, [None])
    return [dtype] * node.output_count


def _refine(node: SymbolNode, inputs: Types, outputs: Types, is_strict: bool) -> None:
    op = node.op
    if hasattr(op, "complete_dtypes"):
        op.complete_dtypes(inputs, outputs)
        return
    related = [
        at for at in range(len(inputs)) if node.input_name(at) not in _UNRELATED and _UNRELATED_AT.get(op.name) != at
    ]
    # These take the data's dtype unless they have their own.
    followers = related[1:] if op.name == "BatchNorm" else [at for at in related if node.input_name(at) == "label"]
    fixed = _fixed_outputs(node)
    shared = [inputs[at] for at in related if at not in followers]
    if is_strict and len(names := {dtype.name for dtype in shared if dtype is not None}) > 1:
        problem = f"{op.name}: the inputs must have one dtype, but have {' and '.join(sorted(names))}"
        raise node.blamed(InvalidArgument(problem))
    if fixed[0] is None:
        shared.append(outputs[0])
    if isinstance(op, Embedding) and op.dtype != FLOAT32:
        shared.append(op.dtype)
    dtype = next((dtype for dtype in shared if dtype is not None), None)
    statistics = FLOAT32 if op.name == "BatchNorm" and dtype is not None and dtype == FLOAT16 else dtype
    for at in related:
        inputs[at] = statistics if at in followers else dtype
    outputs[:] = [own if own is not None else statistics if index else dtype for index, own in enumerate(fixed)]


def infer_dtypes(
    nodes: Sequence[SymbolNode], given: Mapping[str, DType], is_strict: bool, default: DType | None = None
) -> dict[Output, DType]:
    """The dtypes that follow from the `given` and declared ones. Variables that stay open get `default`, if any.

    With `is_strict`, inputs that disagree are an error; otherwise that is left to whatever runs the graph.
    """
    dtypes: dict[Output, DType] = {}
    for node in nodes:
        if node.op is None:
            dtype = given[node.name] if node.name in given else declared_dtype(node.attrs)
            if dtype is not None:
                dtypes[node, 0] = dtype
    operators = [node for node in nodes if node.op is not None]
    neighbours = touching(operators)

    def spread(start: Iterable[int]) -> None:
        queue = deque(dict.fromkeys(start))
        waiting = set(queue)
        while queue:
            position = queue.popleft()
            node = operators[position]
            results = node.outputs()
            inputs: Types = [dtypes.get(entry) for entry in node.inputs]
            outputs: Types = [dtypes.get(entry) for entry in results]
            _refine(node, inputs, outputs, is_strict)
            for entry, dtype in zip((*node.inputs, *results), (*inputs, *outputs), strict=True):
                if dtype is not None and entry not in dtypes:
                    dtypes[entry] = dtype
                    queue.extend(other for other in dict.fromkeys(neighbours[entry]) if other not in waiting)
                    waiting.update(neighbours[entry])
            waiting.discard(position)

    spread(range(len(operators)))
    # An embedding's table is float32 unless something else says otherwise.
    defaults = [(node.inputs[1], FLOAT32) for node in nodes if isinstance(node.op, Embedding)]
    if default is not None:
        defaults += [((node, 0), default) for node in nodes if node.op is None]
    for entry, dtype in defaults:
        if entry not in dtypes:
            dtypes[entry] = dtype
            spread(neighbours[entry])
    return dtypes
