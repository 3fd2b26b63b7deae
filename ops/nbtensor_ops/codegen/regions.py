"""One CPU kernel for the statements of a region. It takes a tile of samples through all stages while it is in cache."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor_ops.codegen.source import Source
from nbtensor_ops.codegen.stages import SCALARS, Stage, in_stages, merged_axes
from nbtensor_ops.codegen.statements import Statement, Store, View
from nbtensor_ops.cpu.partial_sums import add_partial_sums
from nbtensor_ops.cpu.reductions import fold, padded
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import grain_for
from nbtensor_ops.language import Argument, Number, inline
from nbtensor_ops.maths import where
from nbtensor_ops.recording import DType, Place, Recording
from nbtensor_ops.simd import LANES

# In elements: what a thread's stack holds between stages, and what a tile should have and may have in one array.
_STACK, _USUAL_TILE, _LARGEST_TILE = 16384, 1024, 16384
_ELEMENTS_AHEAD = 1536
# Reading an element of a table's row takes about as long as this many formulas.
_LOOKUP_COST = 6


@inline
def choose(flag: Number, if_set: Number, if_zero: Number) -> Number:
    """The formula of `where`."""
    return where(flag != 0, if_set, if_zero)


def _tile_size(widest: int, stacked: int) -> int:
    """Samples in a tile. Totals are summed tile by tile, so this must depend on shapes alone."""
    size = max(_USUAL_TILE // widest // LANES, 1) * LANES
    return max(min(size, _LARGEST_TILE // widest, _STACK // max(stacked, 1)), 1)


class _Writer:
    """Writes the kernel. `arguments` gets what each of its parameters stands for."""

    def __init__(self, dtype: DType, stages: Sequence[Stage]) -> None:
        self.source, self.stages = Source("region", dtype), stages
        self.arguments: list[Any] = []
        # For each store in memory: its buffer, and where the tile's part of it begins, unless that follows the sample.
        self.buffers: dict[Store, tuple[str, str | None]] = {}
        views = [view for stage in stages for statement in stage.statements for view in statement.operands]
        # Other sizes may change from batch to batch, so they are parameters.
        self._words = {size: str(size) for size in (0, 1, *[view.row_size for view in views])}
        self._prefetched: set[tuple[Store, Store]] = set()

    def parameter(self, stem: str, role: Argument, argument: Any) -> str:
        self.arguments.append(argument)
        return self.source.parameter(stem, role)

    def integer(self, number: int) -> str:
        return self.parameter("size", Argument("int64", 0), number)

    def _word(self, number: int) -> str:
        if number not in self._words:
            self._words[number] = self.integer(number)
        return self._words[number]

    def _real(self, number: float) -> str:
        return self.parameter("number", Argument(None, 0), number)

    def _position(self, view: View, indices: Sequence[tuple[str, int]]) -> str:
        """The flat index of an element of the tile, given a variable for some of the axes, without any row's offset."""
        origin = self.buffers[view.store][1] or f"first * {self._word(view.strides[0])}"
        steps = [f"{index} * {self._word(view.strides[axis])}" for index, axis in indices if view.strides[axis]]
        return " + ".join([origin, *steps, *[self._word(view.start)] * (view.start != 0)])

    def _locate(self, view: View, indices: Sequence[tuple[str, int]], is_first_use: bool = False) -> tuple[str, str]:
        """Variables for where an element is and, at the first use of a table's rows, for what to prefetch."""
        source, within = self.source, self._position(view, indices)
        if view.rows is None:
            return source.let("at", within), ""
        positions, entry = self.buffers[view.rows.store][0], source.let("entry", self._position(view.rows, indices))
        at = source.let("at", f"{positions}[{entry}] * {view.row_size} + {within}")
        if not is_first_use:
            return at, ""
        later = f"min({entry} + {2 + _ELEMENTS_AHEAD // (view.row_size + LANES)}, len({positions}) - 1)"
        return at, source.let("ahead", f"{positions}[{later}] * {view.row_size} + {within}")

    def _is_first_use(self, view: View) -> bool:
        if view.rows is None or (view.store, view.rows.store) in self._prefetched:
            return False
        self._prefetched.add((view.store, view.rows.store))
        return True

    def _extent(self, shape: Sequence[int], run: tuple[int, int]) -> str:
        size = self._word(math.prod(shape[max(run[0], 1) : run[1] + 1]))
        return size if run[0] else f"count * {size}"

    def _copy_scalars(self, stage: Stage) -> None:
        for statement in stage.statements:
            target, (view,) = statement.target, statement.operands
            with contextlib.ExitStack() as loops:
                indices = [(self.source.fresh("i"), axis) for axis in range(len(stage.shape))]
                for index, axis in indices:
                    extent = self._extent(stage.shape, (axis, axis))
                    loops.enter_context(self.source.block(f"for {index} in range({extent})"))
                if view.store.constant is None:
                    buffer, (at, ahead) = (
                        self.buffers[view.store][0],
                        self._locate(view, indices, self._is_first_use(view)),
                    )
                    if ahead:
                        self.source.line(f"prefetch({buffer}, {ahead})")
                value = f"{buffer}[{at}]" if view.store.constant is None else self._real(view.store.constant)
                self.source.line(f"{self.buffers[target.store][0]}[{self._position(target, indices)}] = {value}")

    def _clear(self, target: View) -> None:
        """Zero the tile's part of a sum."""
        source, (buffer, origin) = self.source, self.buffers[target.store]
        share = math.prod(size for size, stride in zip(target.shape[1:], target.strides[1:], strict=True) if stride)
        size = source.let("share", f"count * {self._word(share)}" if target.strides[0] else self._word(share))
        with source.block(f"for j in range(0, {size}, {LANES})"):
            source.line(f"store({buffer}, {origin or f'first * {self._word(share)}'} + j, {size} - j, zero)")

    def _vector_loop(
        self, stage: Stage, loaded: Sequence[View], indices: Any, run: Any, sums: Mapping[View, str]
    ) -> None:
        """The innermost loop. `sums` has a variable for each sum along it."""
        source, values = self.source, {}
        stored = [s.target for s in stage.statements if s.target.store in self.buffers and s.target not in sums]
        places = {view: self._locate(view, indices, self._is_first_use(view)) for view in (*loaded, *stored)}
        for view in loaded:
            buffer, (at, ahead) = self.buffers[view.store][0], places[view]
            if not view.strides[-1]:
                values[view] = source.let("x", f"splat({buffer}, {buffer}[{at}])")
            if ahead and (view.row_size % LANES or not view.strides[-1]):  # the row may end in one more cache line
                source.line(
                    f"prefetch({buffer}, {ahead} + {view.strides[-1]} * ({self._extent(stage.shape, run)} - 1))"
                )
        extent = source.let("extent", self._extent(stage.shape, run))
        is_whole = math.prod(stage.shape[max(run[0], 1) : run[1] + 1]) % LANES == 0
        lanes = str(LANES) if is_whole else f"{extent} - j"

        def value_of(view: View) -> str:
            if view.store.constant is not None:
                return f"splat(model, {self._real(view.store.constant)})"
            if view not in values:
                buffer, (at, ahead) = self.buffers[view.store][0], places[view]
                if ahead:
                    source.line(f"prefetch({buffer}, {ahead} + j)")
                values[view] = source.let("x", f"load({buffer}, {at} + j, {lanes})")
            return values[view]

        with source.block(f"for j in range(0, {extent}, {LANES})"):
            for target, formula, operands, numbers, is_sum, _ in stage.statements:
                value = ", ".join([*map(value_of, operands), *map(self._real, numbers)])
                value = source.let("x", f"{source.use(formula)}({value})") if formula else value
                if target in sums:
                    source.line(f"{sums[target]} = {sums[target]} + {source.use(padded)}({value}, {lanes}, zero)")
                    continue
                if not is_sum:
                    values[target] = value
                if target in places:
                    where_to = f"{self.buffers[target.store][0]}, {places[target][0]} + j, {lanes}"
                    source.line(f"store({where_to}, {f'load({where_to}) + ' * is_sum}{value})")

    def _nest(self, stage: Stage) -> None:
        source, targets = self.source, [statement.target for statement in stage.statements]
        operands = [view for statement in stage.statements for view in statement.operands]
        loaded = [view for view in dict.fromkeys(operands) if view.store.constant is None and view not in targets]
        runs = merged_axes(stage.shape, [*loaded, *[view for view in targets if view.store in self.buffers]])
        # A sum along the last axis stays in a register from the outermost loop on beyond which its target stands still.
        depths = {}
        for statement in stage.statements:
            if statement.sums:
                moves = [bool(statement.target.strides[last]) for _, last in runs]
                if not moves[-1]:
                    depths[statement.target] = max(
                        [at + 1 for at, is_moving in enumerate(moves) if is_moving], default=0
                    )
                if not moves[-1] and all(moves[: depths[statement.target]]):
                    continue
                self._clear(statement.target)
        sums: dict[View, str] = {}

        def loop(indices: list[tuple[str, int]]) -> None:
            own = [target for target, depth in depths.items() if depth == len(indices)]
            sums.update({target: source.let("total", "zero") for target in own})
            run = runs[len(indices)]
            if run is runs[-1]:
                self._vector_loop(stage, loaded, indices, run, sums)
            else:
                with source.block(f"for {(index := source.fresh('i'))} in range({self._extent(stage.shape, run)})"):
                    loop([*indices, (index, run[1])])
            for target in own:
                element = f"{self.buffers[target.store][0]}[{self._locate(target, indices)[0]}]"
                earlier = f"{element} + " * (not all(target.strides[axis] for _, axis in indices))
                source.line(f"{element} = {earlier}lane({source.use(fold)}({source.use(add)}, {sums[target]}), 0)")

        loop([])

    def write(self, count: int, tile: int, stacked: Mapping[Store, int]) -> None:
        """`stacked` has the offset on the stack of each store that lives there."""
        source, samples, size = self.source, self.integer(count), self.integer(tile)
        source.line("zero = splat(model, 0)")
        if stacked:
            source.line(f"room = stack(model, {_STACK})")
        self.buffers |= {store: ("room", self.integer(offset)) for store, offset in stacked.items()}
        with source.block("for tile in range(lo, hi)"):
            source.line(f"first = tile * {size}")
            source.line(f"count = min({size}, {samples} - first)")
            for stage in self.stages:
                (self._copy_scalars if stage.mode == SCALARS else self._nest)(stage)


def record_region(
    recording: Recording, statements: Sequence[Statement], count: int, places: Mapping[Store, Place], dtype: DType
) -> None:
    """Record the launches that compute `statements` for `count` samples. `places` has the inputs and the outputs."""
    stages, passed_on = in_stages(statements, count)
    ordered = [statement for stage in stages for statement in stage.statements]
    targets = dict.fromkeys(statement.target.store for statement in ordered)
    in_scalars = {s.target.store for stage in stages if stage.mode == SCALARS for s in stage.statements}
    inner = [store for store in targets if store not in places and (store in passed_on or store in in_scalars)]
    per_sample = sum(store.size for store in inner) // count
    tile = _tile_size(max(math.prod(stage.shape[1:]) for stage in stages), per_sample if per_sample <= _STACK else 0)
    tiles, totals = -(-count // tile), [statement for statement in statements if statement.is_total]

    made = {s.target.store: recording.temporary((tiles, s.target.store.size), dtype) for s in totals}
    stacked, used = {}, 0
    for store in inner:
        if per_sample <= _STACK:
            stacked[store], used = used, used + tile * store.size // count
        else:
            made[store] = recording.temporary((store.size,), dtype)
    writer = _Writer(dtype, stages)
    for store, place in (dict(places) | made).items():
        role = Argument(None if place.dtype == dtype else place.dtype.name, 1, store in targets)
        writer.buffers[store] = writer.parameter("buffer", role, place), None
    for statement in totals:
        store = statement.target.store
        writer.buffers[store] = writer.buffers[store][0], f"tile * {writer.integer(store.size)}"
    writer.source.line(f"model = {next(writer.buffers[store][0] for store in targets if store in places)}")
    writer.write(count, tile, stacked)

    weights = [1 + _LOOKUP_COST * sum(view.rows is not None for view in s.operands) for s in ordered]
    cost = sum(weight * math.prod(s.target.shape[1:]) for weight, s in zip(weights, ordered, strict=True))
    recording.launch(writer.source.load(), tiles, grain_for(tile * cost // 2), *writer.arguments)
    for statement in totals:
        sums, out = made[statement.target.store], places[statement.target.store]
        grain = LANES * grain_for(tiles * LANES)
        recording.launch(add_partial_sums[dtype], out.size, grain, sums, statement.divisor, out)
    recording.release(*made.values())
