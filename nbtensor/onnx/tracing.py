"""Tracing a block down to the operators that have rules, and lining up its traces for different sizes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import _Densify, expand
from nbtensor.core.errors import MXNetError, NeedsValues
from nbtensor.core.graph import Entry, ancestors
from nbtensor.core.modes import Scope
from nbtensor.core.op import Op
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.tracing import Trace
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.nesting import Layout, as_arguments, values_in
from nbtensor.gluon.tracing.graph_cache import MisleadingShape
from nbtensor.onnx.rules import RULES


class SizeMatters(MXNetError):
    """No one graph does what the block does at two sizes. The message says why."""


class Step(NamedTuple):
    """An operator, a captured array, or with None the next input. `inputs` has a step and its output for each."""

    source: Op | Tensor | None
    inputs: tuple[tuple[int, int], ...]
    specs: Sequence[Spec]
    within: str = ""  # the composite operator that it is a part of

    @property
    def name(self) -> str:
        """The operator's name, or what else the step is."""
        return self.source.name if isinstance(self.source, Op) else "an input" if self.source is None else "an array"

    @property
    def ranks(self) -> list[int]:
        """The number of axes of each output."""
        return [spec.ndim for spec in self.specs]


class Listing(NamedTuple):
    """The steps that lead to a block's outputs, of which the first are its inputs."""

    steps: list[Step]
    outputs: list[tuple[int, int]]


class _RuleTrace(Trace):
    """Expands the composites that have no rule. To blocks it is an ordinary trace, not one for a saved symbol."""

    def __init__(self) -> None:
        super().__init__()
        self.within = ""
        self.wholes: dict[Any, str] = {}

    def apply(self, op: Op, inputs: Sequence[Tensor], common: Mapping[str, Any] | None, shares: bool) -> list[Tensor]:
        if isinstance(op, _Densify):  # it bears the name of the operator that it serves
            return [inputs[0].tostype(DENSE)]
        outer = self.within
        try:
            if op.is_composite and op.name not in RULES:
                self.within = outer or op.name
                return expand(op, inputs)
            self.keeps_composites = True
            outputs = super().apply(op, inputs, common, shares)
            self.wholes[self.nodes[-1]] = outer
            return outputs
        finally:
            self.keeps_composites, self.within = False, outer


@contextlib.contextmanager
def _attributes_kept(block: Block) -> Iterator[None]:
    """A forward may keep a size or a traced array in an attribute."""
    earlier = [(vars(inner), vars(inner).copy()) for _, inner in block._walk()]
    try:
        yield
    finally:
        for attributes, copy in earlier:
            attributes.update(copy)
            for name in attributes.keys() - copy.keys():
                del attributes[name]


def _listing(block: Block, run: Any, layout: Layout, specs: Sequence[Spec]) -> Listing:
    trace = _RuleTrace()
    inputs = [trace.variable(spec) for spec in specs]
    with _attributes_kept(block), Scope(False, False), specs[0].ctx, trace.active():
        heads = [trace.entry_of(out) for out in values_in(run(*as_arguments(layout, inputs)))]
    steps: list[Step] = []
    places: dict[Entry, tuple[int, int]] = {}
    for node in dict.fromkeys([*trace.variables[: len(specs)], *ancestors(heads)]):
        sources = tuple([places[entry] for entry in node.inputs])
        if node.op and node.op.name == "_copy":  # a composite adds one at those sizes at which it does nothing
            places[node, 0] = sources[0]
            continue
        places |= {(node, index): (len(steps), index) for index in range(len(node.plan.outputs))}
        steps.append(Step(node.op or trace.captured.get(node), sources, node.plan.outputs, trace.wholes.get(node, "")))
    return Listing(steps, [places[head] for head in heads])


def listing_of(block: Any, layout: Layout, specs: Sequence[Spec]) -> Listing:
    """What the block does in prediction, to arrays or else, like `hybridize`, to symbols."""
    try:
        return _listing(block, block._run, layout, specs)
    except Exception as error:  # whatever user code raises when it is given arrays
        if not isinstance(error, MisleadingShape | NeedsValues):
            with contextlib.suppress(Exception):  # if both fail, the error about arrays says more
                return _listing(block, block._forward_through_symbols, layout, specs)
        raise


def _idle(step: Step, spec: Spec) -> Step | None:
    """A step like this one, which leaves an array of `spec` as it is."""
    changes: dict[str, dict[str, Any]] = {
        "_take_region": {"spans": tuple(map(range, spec.shape))},
        "_view_as": {"shape": spec.shape},
        "_stretch": {"shape": spec.shape},
    }
    if not isinstance(op := step.source, Op) or op.name not in changes or step.ranks != [spec.ndim]:
        return None
    return step._replace(source=op.replace(**changes[op.name]), specs=[spec])


def lined_up(listing: Listing, model: Listing) -> Listing:
    """`listing` with the steps of `model`. At some sizes, above all 1, operators skip a reshape or a slice as idle."""
    steps: list[Step] = []
    twins: dict[tuple[int, int], tuple[int, int]] = {}  # each value of the model, in the listing
    following = 0
    for number, wanted in enumerate(model.steps):
        inputs = tuple([twins[entry] for entry in wanted.inputs])
        own = listing.steps[following] if following < len(listing.steps) else None
        if own and (own.name, own.inputs, own.ranks) == (wanted.name, inputs, wanted.ranks):
            steps.append(own._replace(inputs=wanted.inputs))
            twins |= {(number, index): (following, index) for index in range(len(own.specs))}
            following += 1
        elif inputs and (idle := _idle(wanted, listing.steps[inputs[0][0]].specs[inputs[0][1]])):
            steps.append(idle)
            twins[number, 0] = inputs[0]
        else:
            raise SizeMatters(f"the operators or the ranks of their results change, from {wanted.name} on")
    if following < len(listing.steps) or [twins[entry] for entry in model.outputs] != listing.outputs:
        raise SizeMatters("other arrays become the outputs")
    return Listing(steps, model.outputs)
