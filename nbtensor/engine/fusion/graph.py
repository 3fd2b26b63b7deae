"""A traced graph while it is being rewritten: what runs in place of each node, and what still reads its results."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from nbtensor.core.array import TRACED, Tensor, hollow
from nbtensor.core.graph import Entry, Node
from nbtensor.core.op import Op
from nbtensor.core.plan import traced_plan
from nbtensor.core.spec import Spec

# The operator and inputs that give a node's output.
Call = tuple[Op, Sequence[Entry]]


def spec_at(entry: Entry) -> Spec:
    """The spec of one output of a traced node."""
    return entry[0].plan.outputs[entry[1]]


def array_at(entry: Entry) -> Tensor:
    """One output of a traced node, as an array that operators can be applied to."""
    return hollow(spec_at(entry), TRACED, entry)


def _planned(op: Op, inputs: Sequence[Entry]) -> Node:
    node = Node(op, inputs)
    node.plan = traced_plan(op, [source.plan.outputs[index] for source, index in inputs])
    return node


class Graph:
    """The `nodes` that give the `needed` entries. An entry keeps its name and its spec when its node is replaced.

    `parameters` are the variables that seldom change between runs.
    """

    def __init__(self, nodes: Sequence[Node], needed: Collection[Entry], parameters: Collection[Node]) -> None:
        self.runs = {node: node for node in nodes}
        # For each node that was added, the traced one that it serves.
        self.origins: dict[Node, Node] = {}
        self._order, self._current = list(nodes), nodes[0] if nodes else None
        read = [*needed, *[entry for node in nodes for entry in node.inputs]]
        # How often each entry is read, and each node's entries together. A node runs while any is.
        self._uses, self._node_uses = Counter(read), Counter([node for node, _ in read])
        # A replacement reads an input later than the chain did, which is wrong if something writes it in between.
        self._written = {node.inputs[i] for node in nodes for i in node.op.writes if i < len(node.inputs)}
        self._parameters = parameters

    def walk(self) -> Iterator[Node]:
        """The nodes that are still needed, inputs first. What is added meanwhile runs just before the latest one."""
        nodes, self._order = self._order, []
        for node in nodes:
            if self._node_uses.get(node):
                self._current = node
                yield node
                self._order.append(node)

    def call(self, entry: Entry) -> Call | None:
        """What now computes `entry`, or None for a variable."""
        run = self.runs.get(entry[0])
        return None if run is None else (run.op, run.inputs)

    def __call__(self, entry: Entry) -> Call | None:
        """The call behind an entry, if only one thing needs its result."""
        return self.call(entry) if self._uses[entry] == 1 else None

    def uses(self, entry: Entry) -> int:
        """How often `entry` is read, counting the outputs of the graph and what a backward pass needs."""
        return self._uses[entry]

    def is_parameter(self, entry: Entry) -> bool:
        """Whether an operator that `remembers` would keep what it makes of `entry` from one run to the next."""
        return entry[0] in self._parameters and entry not in self._written

    def add(self, op: Op, inputs: Sequence[Entry]) -> Entry:
        """The first output of a new node, which runs only if a replacement comes to read it."""
        assert self._current is not None
        node = _planned(op, inputs)
        self.runs[node], self.origins[node] = node, self.origins.get(self._current, self._current)
        self._order.append(node)
        return node, 0

    def replace(self, node: Node, op: Op, inputs: Sequence[Entry]) -> bool:
        """Have `op` compute the outputs of `node`, unless that would read an input too late. Says which."""
        if self._reads_written(inputs):
            return False
        old, self.runs[node] = self.runs[node], _planned(op, inputs)
        self._count(inputs, 1)
        self._count(old.inputs, -1)
        return True

    def _reads_written(self, inputs: Iterable[Entry]) -> bool:
        waiting = list(inputs) if self._written else []
        for entry in waiting:
            if entry in self._written:
                return True
            if entry[0] in self.origins and not self._node_uses.get(entry[0]):
                waiting += self.runs[entry[0]].inputs
        return False

    def _count(self, entries: Iterable[Entry], change: int) -> None:
        """Add or remove a use of each entry, and of the inputs of each node that thereby starts or stops running."""
        waiting = list(entries)
        for entry in waiting:
            node = entry[0]
            before = self._node_uses.get(node, 0)
            self._uses[entry], self._node_uses[node] = self._uses.get(entry, 0) + change, before + change
            if not (before and before + change) and node in self.runs:
                waiting += self.runs[node].inputs
