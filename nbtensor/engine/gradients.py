"""The one reverse walk. On a tape it computes gradients; in a trace it builds the backward graph."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nbtensor.core import storage
from nbtensor.core.alignment import add_into
from nbtensor.core.array import OVERWRITTEN, Array, Hollow, Tensor, alias, hollow, overwrite
from nbtensor.core.context import backend_of
from nbtensor.core.errors import MXNetError
from nbtensor.core.graph import Entry, Leaf, Node, creation_time, tick
from nbtensor.core.modes import local
from nbtensor.core.spec import DENSE
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.binary import sum_of

GRAD_REQS = ("write", "add", "null")

ALREADY_FREED = (
    "the graph has been freed by an earlier backward pass; "
    "pass retain_graph=True to that one to differentiate through it again"
)

# Terms of one gradient are summed this many at a time: few calls, and little memory held.
_TERMS_PER_SUM = 7


def _reachable(heads: Sequence[Entry], stops: Collection[Node]) -> list[Node]:
    """The nodes that gradients can flow to, inputs first. A node cut before its use is a constant."""
    nodes = list(dict.fromkeys([node for node, _ in heads if not node.cut_at]))
    seen = set(nodes)
    for node in nodes:
        if node in stops:
            continue
        for entry in node.inputs:
            if entry is not None and (source := entry[0]) not in seen:
                if not source.cut_at:
                    seen.add(source)
                    nodes.append(source)
                elif source.cut_at > node.time:
                    raise MXNetError(ALREADY_FREED)
    nodes.sort(key=creation_time)
    return nodes


def _leading_to(targets: Collection[Entry], nodes: Sequence[Node]) -> dict[Node, list[Entry | None]]:
    """For each node that depends on a target, its inputs, with None for each that does not."""
    needs: dict[Node, list[Entry | None]] = {}
    for node in nodes:
        entries = [entry if entry and (entry in targets or entry[0] in needs) else None for entry in node.inputs]
        if any(entries):
            needs[node] = entries
    return needs


def _inputs_as_recorded(node: Node) -> list[Tensor]:
    """The node's inputs at their place in the graph when it ran, and unreadable if written since."""
    inputs = []
    for array, entry in zip(node.values, node.inputs, strict=True):
        if array._stamp[0] > node.time:
            array = hollow(array._spec, OVERWRITTEN, entry)
        elif array._entry is not entry and not isinstance(array, Hollow):
            array = alias(array, entry)
        if node.plan.is_fallback and array.stype != DENSE and not isinstance(array, Hollow):
            array = array.tostype(DENSE)  # the forward call has reported it
        inputs.append(array)
    return inputs


def _leaf_stype(entry: Entry) -> str | None:
    return entry[0].grad._spec.stype if type(entry[0]) is Leaf else None


def backpropagate(
    heads: Sequence[Entry],
    head_grads: Sequence[Tensor],
    targets: Mapping[Entry, str | None] | None = None,
    stops: Collection[Node] = (),
) -> tuple[dict[Entry, Tensor], list[Node]]:
    """The gradients that reach the `targets`, by default all leaves, and the nodes on the way.

    `targets` maps each entry to the storage type in which its gradient will be kept, if known.
    The walk does not look behind `stops`.
    """
    mode, nodes = local.mode, _reachable(heads, stops)
    needs = None if targets is None else _leading_to(targets, nodes)
    step = Step(_leaf_stype if targets is None else targets.get)
    # A node stands for its own first output, which spares most lookups the hashing of a pair.
    terms: dict[Node | Entry, list[Tensor]] = {}
    found: dict[Entry, Tensor] = {}
    for entry, head_grad in zip(heads, head_grads, strict=True):
        terms.setdefault(entry if entry[1] else entry[0], []).append(head_grad)

    def total(entry: Entry) -> Tensor | None:
        parts = terms.pop(entry if entry[1] else entry[0], None)
        if parts is None:
            return None
        summed = parts[0] if len(parts) == 1 else sum_of(parts)
        if entry[0].op is None if targets is None else entry in targets:
            found[entry] = summed
        return summed

    grad: Any
    outer, exact = (mode.shared, mode.step), mode.recording
    try:
        mode.shared, mode.step = {}, step
        for node in reversed(nodes):
            op = node.op
            if op is None:
                total((node, 0))
                continue
            plan = node.plan
            if plan.is_multiple:
                grad = [total((node, index)) for index in range(len(plan.outputs))]
                if all(part is None for part in grad):
                    continue
            elif needs is None and (parts := terms.pop(node, None)):  # `total`, where it has nothing to note
                grad = parts[0] if len(parts) == 1 else sum_of(parts)
            elif (grad := total((node, 0))) is None:
                continue
            step.node = node
            step.needs = entries = node.inputs if needs is None else needs.get(node, ())
            if not entries:
                continue
            inputs = _inputs_as_recorded(node) if exact or plan.is_fallback else node.values
            for array in inputs:
                if array._stamp[0] > node.time:
                    inputs = _inputs_as_recorded(node)
                    break
            position = -1
            for part in op.gradient(step, grad, *inputs):
                position += 1
                if part is not None and (source := entries[position]) is not None:
                    key = source if source[1] else source[0]
                    if key not in terms:
                        terms[key] = [part]
                    elif len(parts := terms[key]) < _TERMS_PER_SUM - 1:
                        parts.append(part)
                    else:
                        terms[key] = [sum_of([*parts, part])]
    finally:
        mode.shared, mode.step = outer
    return found, nodes if needs is None else [node for node in nodes if node in needs or node.op is None]


def free(nodes: Sequence[Node]) -> None:
    """Let go of what the tape saved for these nodes."""
    now = tick()
    for node in nodes:
        if node.op is not None:
            node.cut_at = now
            node.inputs = node.values = ()
            node.op = node.results = node.stamps = None


def store_gradient(buffer: Array, grad: Tensor | None, grad_req: str, is_disposable: bool) -> None:
    """Apply `grad_req`, for every storage type. None is a gradient of zero.

    The storage of a disposable gradient may be taken over instead of copied.
    """
    spec = buffer._spec
    if grad_req == "null" or (grad is None and grad_req == "add"):
        return
    backend = backend_of(spec.ctx)
    if grad is not None and grad._spec.ctx is not spec.ctx:
        grad, is_disposable = grad.as_in_context(spec.ctx), True
    if spec.stype == DENSE and (grad is None or grad_req == "add" or grad._spec.stype != DENSE):
        if grad_req == "write":
            backend.fill(buffer._data, 0)
        if grad is not None:
            add_into(backend, buffer._data, grad._data)
        buffer._stamp[0] = tick()
    elif grad is None:
        overwrite(buffer, storage.zeros(backend, spec.shape, spec.dtype, spec.stype), True)
    else:
        if grad._spec.stype != spec.stype:
            grad, is_disposable = grad.tostype(spec.stype), True
        if grad_req == "add":
            grad, is_disposable = sum_of([buffer, grad]), True
        overwrite(buffer, grad._data, is_disposable)


def store_gradients(destinations: Sequence[tuple[Array, Tensor | None, str]], borrowed: Sequence[Array]) -> None:
    """`store_gradient` for each (buffer, gradient, grad_req). The `borrowed` arrays belong to the caller."""
    buffers, taken, safe = set(), set(), []
    for buffer, _, _ in destinations:
        buffers.add(id(buffer._stamp))
    for array in borrowed:
        taken.add(id(array._stamp))
    for buffer, grad, grad_req in destinations:
        is_disposable = False
        if grad is not None:
            # A head gradient may itself be one of the buffers, and be passed on unchanged to another.
            grad = grad.copy() if id(grad._stamp) in buffers else grad
            is_disposable = grad._entry is None and id(grad._stamp) not in taken
            taken.add(id(grad._stamp))
        safe.append((buffer, grad, grad_req, is_disposable))
    for arguments in safe:
        store_gradient(*arguments)
