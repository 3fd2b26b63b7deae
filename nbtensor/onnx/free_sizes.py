"""Finding the axes of a block's inputs that may have any size, and a graph that is right for all of them.

Python code can do anything with a size that it reads. So the block is traced and translated at many sizes, and an axis
stays free only if one graph is all of those translations. Any other axis has a fixed size, which runtimes check.
"""

import contextlib
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from nbtensor.core.array import TRACED
from nbtensor.core.errors import MXNetError, NeedsValues, user_frame
from nbtensor.core.spec import CSR, Spec, spec_of
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.nesting import Layout
from nbtensor.gluon.rnn import RecurrentCell
from nbtensor.onnx.graph import Graph
from nbtensor.onnx.merging import NoFormula, merged
from nbtensor.onnx.tracing import Listing, SizeMatters, lined_up, listing_of
from nbtensor.onnx.translation import Interface, translate

# The position of an input and one of its axes; and axes that change together.
Place = tuple[int, int]
Group = tuple[Place, ...]
Shapes = tuple[tuple[int, ...], ...]

# Past any size at which a forward is likely to change its ways, as `x[:1000]` and `min(len(x), 512)` do. It has
# many divisors, so that it and the size before it show where a quotient is rounded.
_LARGE = 151_200
_FEWEST_SIZES, _MOST_GROUPS_TRIED = 4, 64


def _replaced(shapes: Shapes, new: Mapping[Place, int]) -> Shapes:
    return tuple(tuple(new.get((at, axis), size) for axis, size in enumerate(shape)) for at, shape in enumerate(shapes))


def _subsets(places: Sequence[Place]) -> list[Group]:
    """The groups to try among axes of one size, the smallest first."""
    by_axis, by_input = defaultdict(list), defaultdict(list)
    for place in places:
        by_input[place[0]].append(place)
        by_axis[place[1]].append(place)
    one_of_each = itertools.islice(itertools.product(*by_input.values()), _MOST_GROUPS_TRIED)
    counts = range(1, len(places) if 2 ** len(places) <= _MOST_GROUPS_TRIED else 2)
    any_few = [group for count in counts for group in itertools.combinations(places, count)]
    return sorted(dict.fromkeys([*map(tuple, by_axis.values()), *one_of_each, *any_few, tuple(places)]), key=len)


class _Search:
    def __init__(self, block: Block, layout: Layout, specs: Sequence[Spec], interface: Interface) -> None:
        self._block, self._layout, self._specs, self._interface = block, layout, specs, interface
        self.example = self.base = tuple([spec.shape for spec in specs])
        self._listings: dict[Shapes, Listing | None] = {self.example: (listing := listing_of(block, layout, specs))}
        if not listing.outputs:
            raise MXNetError(f"the forward of {type(block).__name__} gives no array, so there is nothing to export")
        parameters = block.collect_params().items()
        self._labels = {id(array): name for name, parameter in parameters for array in parameter._arrays.values()}
        self._graphs: dict[tuple[Shapes, int], Graph] = {}
        self._shared: dict[Hashable, Any] = {}
        self._ratios: dict[Place, int] = {}  # the size of an axis over that of its group, where they differ

    def _size(self, group: Group) -> int:
        at, axis = group[0]
        return self.base[at][axis] // self._ratios.get(group[0], 1)

    def _resized(self, sizes: Mapping[Group, int]) -> Shapes:
        new = {place: size * self._ratios.get(place, 1) for group, size in sizes.items() for place in group}
        return _replaced(self.base, new)

    def _listing(self, shapes: Shapes) -> Listing | None:
        if shapes not in self._listings:
            specs = [
                spec_of(new, x.dtype, x.stype, x.ctx, x.is_mask) for new, x in zip(shapes, self._specs, strict=True)
            ]
            try:
                with warnings.catch_warnings(action="ignore"):  # the example has given them
                    self._listings[shapes] = listing_of(self._block, self._layout, specs)
            except Exception as error:  # whatever user code raises for a size that it does not take
                if isinstance(error, NeedsValues) or TRACED in str(error):  # it does take it, but in another way
                    raise MXNetError(f"cannot export a forward that for the shapes {shapes} reads values") from error
                self._listings[shapes] = None
        return self._listings[shapes]

    def graph_for(self, tried: Iterable[Shapes]) -> Graph:
        """A graph for those of the shapes that the block takes."""
        listings = {shapes: found for shapes in tried if (found := self._listing(shapes))}
        model = max(listings.values(), key=lambda listing: len(listing.steps))
        for shapes, listing in listings.items():
            if (shapes, id(model)) not in self._graphs:
                graph = translate(lined_up(listing, model), Graph(self._shared), self._interface, self._labels)
                self._graphs[shapes, id(model)] = graph
        return merged([self._graphs[shapes, id(model)] for shapes in listings])

    def _can_grow(self, group: Group) -> bool:
        size = self._size(group)
        return any(self._listing(self._resized({group: other})) for other in (2 * size, size + 1) if other)

    def groups(self) -> list[Group]:
        """The smallest groups of axes that the block lets change, leading axes first."""
        equal = defaultdict(list)
        for at, spec in enumerate(self._specs):
            for axis, size in enumerate(spec.shape[:1] if spec.stype == CSR else spec.shape):
                equal[size].append((at, axis))
        if 1 in equal:  # an axis of size 1 may seem to change alone, only because the others are broadcast
            equal[1] = [*next(filter(self._can_grow, _subsets(equal[1])[::-1]), ())]
            self.base = self._resized({tuple(equal[1]): 2})
        groups: list[Group] = []
        for places in filter(None, equal.values()):
            taken: set[Place] = set()
            for group in _subsets(places):
                if taken.isdisjoint(group) and self._can_grow(group):
                    groups.append(group)
                    taken.update(group)
        # The first axes may also be multiples of one batch size, as with three negatives for each sample in a vector.
        left = {(at, 0): shape[0] for at, shape in enumerate(self.base) if shape and shape[0]}
        left = {place: size for place, size in left.items() if not any(place in group for group in groups)}
        self._ratios = {place: size // math.gcd(*left.values()) for place, size in left.items()}
        groups += filter(self._can_grow, [tuple(left)] if left else [])
        return sorted(groups, key=lambda group: min(place[::-1] for place in group))

    def trials(self, group: Group) -> list[Shapes]:
        """Shapes that show that the group is free, or none if the block takes too few. Raises `SizeMatters`."""
        size = max(self._size(group), 1)
        tried, large = [self.base], (_LARGE // size + 2) * size
        for sizes in [size + 1, 2 * size], [1, 2, 3, 4, 5, 3 * size, 21 * size], [_LARGE - 1, _LARGE, large]:
            # The small ones are judged first, since a forward that loops over the axis would take long at the others.
            with contextlib.suppress(NoFormula):
                self.graph_for(tried)
            tried += filter(self._listing, [self._resized({group: other}) for other in sizes])
        self.graph_for(tried)
        return tried if len(set(tried)) > _FEWEST_SIZES else []

    def joint_graph(self, trials: Mapping[Group, list[Shapes]]) -> Graph:
        """A graph in which all these groups are free. Axes that are not have the sizes of the example."""
        sizes = [(group, self._size(group), number) for number, group in enumerate(trials)]
        together = [
            self._resized(dict.fromkeys(trials, 1)),
            self._resized({group: size + 7 + number for group, size, number in sizes}),
            self._resized({group: size * (2 + number) for group, size, number in sizes}),
        ]
        free = {place for group in trials for place in group}
        fixed = {
            (at, axis): size
            for at, shape in enumerate(self.example)
            for axis, size in enumerate(shape)
            if (at, axis) not in free
        }
        tried = itertools.chain([self.base, self.example], together, *trials.values())
        return self.graph_for([_replaced(shapes, fixed) for shapes in tried])


def _report_fixed_first_axis(block: Block, first: Spec, is_second_free: bool, cause: SizeMatters | None) -> None:
    """That is as it should be if the axis counts the steps of sequences, whose batch is the second."""
    name = type(block).__name__
    if is_second_free and any(isinstance(inner, RecurrentCell) for _, inner in block._walk()):
        return
    if cause and not (is_second_free and first.ndim > 2):
        raise MXNetError(f"cannot export this {name} with a free batch size: at another one, {cause}")
    problem = f"the first axis of this {name}'s input cannot be free, so its file takes only the size of the example"
    warnings.warn(f"{problem}: at another one, {cause or 'forward fails'}", stacklevel=user_frame()[2])


def graph_of(block: Block, layout: Layout, specs: Sequence[Spec], interface: Interface) -> Graph:
    """The block's graph, with as many free sizes as can be shown to be right."""
    search = _Search(block, layout, specs, interface)
    search.graph_for([search.example])  # names an operator that has no rule, before any search
    trials: dict[Group, list[Shapes]] = {}
    causes: dict[Group, SizeMatters] = {}
    for group in search.groups():
        try:
            if found := search.trials(group):
                trials[group] = found
        except SizeMatters as cause:
            causes[group] = cause
    while True:
        try:
            graph = search.joint_graph(trials)
            break
        except SizeMatters as cause:
            causes[trials.popitem()[0]] = cause
    free = {place for group in trials for place in group}
    if (0, 0) not in free:
        reason = next((reason for group, reason in causes.items() if (0, 0) in group), None)
        _report_fixed_first_axis(block, specs[0], (0, 1) in free, reason)
    return graph
