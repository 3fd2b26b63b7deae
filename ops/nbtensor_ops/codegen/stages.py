"""Sorting the statements of a region into stages: loop nests over a tile of samples, one after the other."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from nbtensor_ops.codegen.statements import Statement, Store, View, joint_stride
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES

# How a stage runs: in vectors, in vectors that short rows leave partly empty, or element by element.
VECTORS, SHORT_ROWS, SCALARS = "vectors", "short rows", "scalars"


class Stage(NamedTuple):
    """Statements of one shape, whose first axis is the samples. They pass their results on in registers."""

    shape: Shape
    mode: str
    statements: list[Statement]


def _by_sample(view: View, count: int, is_positions: bool = False) -> View:
    """`view` with one axis for its `count` samples, followed by those of its other axes that are longer than 1."""
    axes = max(at for at in range(len(view.shape) + 1) if math.prod(view.shape[:at]) == count)
    inner = [(size, stride) for size, stride in zip(view.shape[axes:], view.strides[axes:], strict=True) if size != 1]
    sizes, strides = tuple(size for size, _ in inner), tuple(stride for _, stride in inner)
    step = joint_stride(view.shape[:axes], view.strides[:axes]) or 0
    if count == 1 and view.store.constant is None and not is_positions:
        step = math.prod(sizes)  # any step is right, and this one lets the axes merge
    rows = view.rows and _by_sample(view.rows, count, True)
    return view._replace(shape=(count, *sizes), strides=(step, *strides), rows=rows)


def merged_axes(shape: Sequence[int], views: Sequence[View]) -> list[tuple[int, int]]:
    """The first and the last axis of each run that every view crosses with one stride."""
    strides = [part.strides for view in views for part in (view, view.rows) if part is not None]
    runs = [(0, 0)]
    for axis in range(1, len(shape)):
        if all(own[axis - 1] == own[axis] * shape[axis] for own in strides):
            runs[-1] = runs[-1][0], axis
        else:
            runs.append((axis, axis))
    return runs


def _is_scattered(view: View) -> bool:
    """Whether neighbours along the last axis are neither neighbours in memory nor the same."""
    return view.strides[-1] not in (0, 1) or (view.rows is not None and view.rows.strides[-1] != 0)


def by_sample(statement: Statement, count: int) -> Statement:
    """`statement` with one first axis for its `count` samples."""
    operands = tuple(_by_sample(view, count) for view in statement.operands)
    return statement._replace(target=_by_sample(statement.target, count), operands=operands)


def _vectorisable(statement: Statement) -> Iterator[Statement]:
    """The statement, after copies of the operands that vectors cannot load."""
    operands = [*statement.operands]
    for at, view in enumerate(operands):
        if _is_scattered(view) and (statement.formula or statement.sums):
            operands[at] = View.whole(Store(math.prod(view.shape)), view.shape)
            yield Statement(operands[at], None, (view,))
    yield statement._replace(operands=tuple(operands))


def _mode(statement: Statement) -> str:
    views = statement.target, *statement.operands
    if any(map(_is_scattered, views)):
        return SCALARS
    is_flat = all(view.rows is None and joint_stride(view.shape, view.strides) is not None for view in views)
    # Apart, short rows do not keep the costly formulas beside them from filling their vectors.
    return VECTORS if is_flat or len(views[0].shape) == 1 or views[0].shape[-1] >= LANES else SHORT_ROWS


def in_stages(statements: Sequence[Statement], count: int) -> tuple[list[Stage], set[Store]]:
    """The CPU's stages for `count` samples. See `staged`."""
    return staged([part for whole in statements for part in _vectorisable(by_sample(whole, count))], _mode)


def staged(statements: Iterable[Statement], mode: Callable[[Statement], str]) -> tuple[list[Stage], set[Store]]:
    """The stages of statements `by_sample`, and the stores that one stage leaves in memory for another."""
    stages: list[Stage] = []
    # For each store: the last stage that writes it, and the view through which that stage has all of it in registers.
    written: dict[Store, tuple[int, View | None]] = {}
    passed_on: set[Store] = set()
    for statement in statements:
        target, kind = statement.target, (statement.target.shape, mode(statement))
        reads = [(view, *written[view.store]) for view in statement.operands if view.store in written]
        earliest = max([at + (view != held or stages[at][:2] != kind) for view, at, held in reads], default=0)
        number = next((at for at in range(earliest, len(stages)) if stages[at][:2] == kind), len(stages))
        if number == len(stages):
            stages.append(Stage(*kind, []))
        stages[number].statements.append(statement)
        passed_on.update(view.store for view, at, _ in reads if at != number)
        is_whole = not statement.sums and math.prod(target.shape) == target.store.size
        written[target.store] = max(number, written.get(target.store, (0,))[0]), target if is_whole else None
    return stages, passed_on
