"""Conclusions about partly known shapes, drawn by trying an operator's own shape rule, which takes only whole ones."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from nbtensor.core.arguments import FLOAT32, Shape
from nbtensor.core.context import cpu
from nbtensor.core.errors import MXNetError
from nbtensor.core.op import Op, PartialShape
from nbtensor.core.plan import named_error
from nbtensor.core.spec import CSR, DENSE, spec_of
from nbtensor.engine.tracing import output_specs
from nbtensor.operators.shape.reshaping import Squeeze

# Tried in place of unknown sizes. They divide by every number up to 10, so that most splits and reshapes fit.
_LOW, _HIGH = 2520, 5040
# Trying unknown sizes in combination takes too long beyond these. Operators of many inputs define `complete`.
_MAX_UNKNOWNS, _MAX_TIED = 8, 3

# The position of an input or output, and one of its axes.
Place = tuple[int, int]


class ShapeRules:
    """Applies operators' shape rules, and remembers the results."""

    def __init__(self) -> None:
        self._results: dict[Any, list[Shape]] = {}

    def forward(self, op: Op, shapes: tuple[Any, ...]) -> list[Shape]:
        """The shapes of the outputs, given those of all inputs."""
        key = op.key, shapes
        if key not in self._results:
            stype = CSR if op.name == "_contrib_getnnz" else DENSE
            specs = [spec_of(shape, FLOAT32, stype, cpu()) for shape in shapes]
            if op.is_composite:
                result = [spec.shape for spec in output_specs(op, specs)]
            else:
                try:
                    found = op.infer_shape(*specs)
                except MXNetError as error:
                    raise named_error(op, error) from None
                result = found if isinstance(found, list) else [found]
            self._results[key] = result
        return self._results[key]


def _agreed(trials: Sequence[list[Shape]]) -> list[PartialShape]:
    """For each output, the sizes that are the same in all trials."""
    return [
        tuple([sizes[0] if len(set(sizes)) == 1 else 0 for sizes in zip(*shapes, strict=True)])
        if len(set(map(len, shapes))) == 1
        else None
        for shapes in zip(*trials, strict=True)
    ]


def _filled(shapes: Sequence[Any], sizes: Mapping[Place, int], rest: int) -> tuple[Shape, ...]:
    return tuple(
        tuple([known or sizes.get((at, axis), rest) for axis, known in enumerate(shape)])
        for at, shape in enumerate(shapes)
    )


def _size_at(trial: list[Shape] | None, place: Place) -> int | None:
    return trial[place[0]][place[1]] if trial and place[1] < len(trial[place[0]]) else None


class _Probe:
    """One operator on inputs of known ranks. `found` collects the unknown sizes that have only one answer."""

    def __init__(self, rules: ShapeRules, op: Op, inputs: Sequence[Any]) -> None:
        self.rules, self.op, self.inputs = rules, op, inputs
        self.unknowns = [(at, axis) for at, shape in enumerate(inputs) for axis, size in enumerate(shape) if not size]
        self.found: dict[Place, int] = {}

    def trial(self, sizes: Mapping[Place, int], rest: int = _LOW) -> list[Shape] | None:
        """The outputs for these sizes, with `rest` for the other unknown ones. None if the operator refuses them."""
        try:
            return self.rules.forward(self.op, _filled(self.inputs, sizes, rest))
        except MXNetError:
            return None

    def _ties(self) -> Iterator[tuple[tuple[Place, ...], list[Shape]]]:
        """The smallest sets of unknown sizes that can change together, each with the outputs after a change."""
        left = self.unknowns
        for count in range(1, _MAX_TIED + 1):
            trials = {tie: self.trial(dict.fromkeys(tie, _HIGH)) for tie in itertools.combinations(left, count)}
            uses = Counter(place for tie, moved in trials.items() if moved for place in tie)
            left = [place for place in left if place not in uses]
            for tie, moved in trials.items():
                if moved and all(uses[place] == 1 for place in tie):  # or else only a product of them is fixed
                    yield tie, moved

    def solve(self, wanted: Mapping[Place, int], low: list[Shape], high: list[Shape]) -> None:
        """Find the sizes on which the `wanted` sizes of the outputs depend linearly."""
        for tie, moved in self._ties():
            for place, target in wanted.items():
                before, after = (trial[place[0]][place[1]] for trial in (low, high))
                if _size_at(moved, place) != after:
                    continue  # other unknown sizes have a part in this one
                size = round(_LOW + (target - before) * Fraction(_HIGH - _LOW, after - before))
                nearby = range(max(size - 1, 1), size + 2)
                if [n for n in nearby if _size_at(self.trial(dict.fromkeys(tie, n)), place) == target] == [size]:
                    sizes = dict.fromkeys(tie, size)
                    broadcast = [
                        at for at in tie if size > 1 and _size_at(self.trial(sizes | {at: 1}), place) == target
                    ]
                    self.found |= {at: size for at in tie if at not in broadcast}
                    break

    def constrained(self, output: PartialShape) -> list[PartialShape]:
        """The outputs if the known sizes leave an unknown one few choices, as in `dot`."""
        known = {size for shape in self.inputs for size in shape if size}
        if output and 0 not in output:
            known.add(math.prod(output) // math.prod(filter(None, self.inputs[0])) or 1)
        for place in self.unknowns:
            if fits := [size for size in known if self.trial({place: size})]:
                # 1 broadcasts, and the others show whether a size is merely bounded, or need only divide.
                sizes = {1, *[near for size in fits for near in (size - 1 or 1, size, size + 1, 2 * size)]}
                trials = {(size, rest): self.trial({place: size}, rest) for size in sizes for rest in (_LOW, _HIGH)}
                fitting = {key: trial for key, trial in trials.items() if trial}
                if all((size, _HIGH) in fitting for size in fits):
                    if len(fitting) == 2:
                        self.found[place] = fits[0]
                    return _agreed(list(fitting.values()))
        return []


def _broadcast(inputs: Sequence[Any]) -> PartialShape:
    axes = itertools.zip_longest(*[shape[::-1] for shape in inputs], fillvalue=1)
    return tuple([max(sizes) if max(sizes) > 1 else min(sizes) for sizes in axes])[::-1]


def probe(rules: ShapeRules, op: Op, inputs: list[Any], outputs: Sequence[PartialShape]) -> list[PartialShape]:
    """What is known of the outputs although some input sizes are not. Fills in those that follow."""
    if isinstance(op, Squeeze) and op.axis is None:
        return []  # even the rank depends on the unknown sizes
    if op.name in ("RNN", "CTCLoss"):
        return []  # a trial may unroll thousands of steps
    if op.name in ("diag", "_linalg_extractdiag") or getattr(op, "keep_ratio", False):
        return []  # the smaller of two sizes is the same in all trials, and still unknown
    trials = _Probe(rules, op, inputs)
    low, high, is_small = trials.trial({}), trials.trial({}, _HIGH), len(trials.unknowns) <= _MAX_UNKNOWNS
    implied: list[PartialShape] = []
    if low and high:
        implied = _agreed([low, high])
        wanted = {
            (at, axis): size
            for at, (known, open_shape) in enumerate(zip(outputs, implied, strict=False))
            if known and open_shape and len(known) == len(open_shape)
            for axis, size in enumerate(known)
            if size and not open_shape[axis]
        }
        if wanted and is_small:
            trials.solve(wanted, low, high)
    elif not low and not high and is_small:
        implied = trials.constrained(outputs[0])
    if trials.found:
        inputs[:] = _filled(inputs, trials.found, 0)
    return implied or ([_broadcast(inputs)] if getattr(op, "broadcasts", False) else [])
