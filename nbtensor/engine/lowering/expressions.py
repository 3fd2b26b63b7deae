"""Operators as statements of a generated kernel, or as mere views of what such statements read."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor.core.arguments import FLOAT32, FLOAT64, Shape
from nbtensor.core.context import backend_of, cpu
from nbtensor.core.graph import Node
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE
from nbtensor.engine.lowering.lookups import Rows
from nbtensor.operators.elementwise.binary import AddN, Binary
from nbtensor.operators.elementwise.parametric import Parametric, Slope
from nbtensor.operators.elementwise.scalar import Clip, WithScalar
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.linalg.dot import BatchDot
from nbtensor.operators.lookup.indexing import _Where
from nbtensor.operators.reductions.factors import _ProductSum
from nbtensor.operators.reductions.reduce import Mean, Sum, _SquareSum
from nbtensor.operators.shape.broadcasting import _Broadcasting
from nbtensor.operators.shape.creation import Full, Zeros, _OnesLike, _ZerosLike
from nbtensor.operators.shape.joining import Concat, _spans, _Stack
from nbtensor.operators.shape.reshaping import Reshaping
from nbtensor.operators.shape.slicing import Slicing, along
from nbtensor_ops import formulas, parametric_formulas
from nbtensor_ops.codegen.regions import choose
from nbtensor_ops.codegen.statements import Statement, Store, View
from nbtensor_ops.simd import LANES
from nbtensor_ops.summation import TERMS_PER_BLOCK

_ELEMENTWISE = (Unary, Binary, WithScalar, Clip, Parametric, Slope, AddN, _Where)
# Each tile leaves a partial sum of this size, and each term of a sum or part of a join lengthens the kernel.
_LARGEST_TOTAL, _MOST_INPUTS = 1024, 64


class _Declined(Exception):
    """The call is better left to its own kernel."""


def _are_floats(plan: Plan, count: int | None = None) -> bool:
    """Whether the output, and the first `count` inputs, are dense, of one dtype that regions take, and not empty."""
    specs = [plan.spec, *plan.inputs[:count]]
    is_float = plan.dtype in (FLOAT32, FLOAT64) and not (plan.is_multiple or plan.is_fallback)
    return is_float and all(spec.stype == DENSE and spec.dtype == plan.dtype and spec.size for spec in specs)


def is_elementwise(node: Node) -> bool:
    """Whether a generated kernel computes each element of a traced node from the same one of its inputs."""
    return isinstance(node.op, _ELEMENTWISE) and _are_floats(node.plan)


def _reshaped(view: View, shape: Shape) -> View:
    if (result := view.reshaped(shape)) is None:
        raise _Declined
    return result


class _Builder:
    """Collects the statements of one call."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.statements: list[Statement] = []

    def constant(self, value: float, shape: Shape = ()) -> View:
        with np.errstate(all="ignore"):
            return View.whole(Store(1, float(self.plan.dtype.type(value))), shape)

    def apply(self, formula: Callable[..., Any], *operands: View, numbers: Sequence[float] = ()) -> View:
        shape = np.broadcast_shapes(*[view.shape for view in operands])
        if not numbers and len(operands) < 3 and all(view.store.constant is not None for view in operands):
            backend, values = backend_of(cpu()), [np.full(1, view.store.constant, self.plan.dtype) for view in operands]
            result: Any = (backend.unary if len(values) == 1 else backend.binary)(formula, *values)
            return self.constant(result.item(), shape)
        target = View.whole(Store(math.prod(shape)), shape)
        self.statements.append(Statement(target, formula, tuple(x.broadcast(shape) for x in operands), (*numbers,)))
        return target

    def sum(self, terms: View, axes: Sequence[int], is_mean: bool = False) -> View:
        """The sum over `axes`, which keep the size 1."""
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(terms.shape))
        if (count := math.prod(terms.shape) // math.prod(kept)) == 1:
            return terms
        # Scaling by a power of two rounds nothing, and keeps a sum from overflowing where its mean does not.
        scale = 2.0 ** -count.bit_length()
        if is_mean:
            terms = self.apply(formulas.multiply, terms, self.constant(scale))
        total = View.whole(Store(math.prod(kept)), kept)
        statement = Statement(total.broadcast(terms.shape), None, (terms,), sums=True)
        samples = max(statement.sample_counts(), default=1) if statement.is_total else 1
        in_lanes = min(terms.shape[-1], LANES // 4) if kept[-1] == 1 else 1
        if count // samples > TERMS_PER_BLOCK * in_lanes or (statement.is_total and total.store.size > _LARGEST_TOTAL):
            raise _Declined
        if statement.is_total:
            self.statements.append(statement._replace(divisor=count * scale if is_mean else 1.0))
            return total
        self.statements.append(statement)
        return self.apply(formulas.divide, total, self.constant(count * scale)) if is_mean else total

    def join(self, parts: Sequence[View], sizes: Sequence[int], axis: int) -> View:
        """Each part has its one of `sizes` along `axis`, but may come in another shape."""
        whole = View.whole(Store(self.plan.spec.size), self.plan.shape)
        for part, span in zip(parts, _spans(sizes), strict=True):
            target = _reshaped(whole.sliced(along(whole.shape, axis, span)), part.shape)
            self.statements.append(Statement(target, None, (part,)))
        return whole


def _elementwise(op: Op, build: _Builder, x: View, *others: View) -> View:
    if isinstance(op, Unary | Binary):
        return build.apply(op.formula, x, *others)
    if isinstance(op, WithScalar):
        if op._computing_dtype(build.plan) != build.plan.dtype:
            raise _Declined
        if op._of_one:
            return build.apply(op._of_one, x)
        return build.apply(op.formula, *(x, build.constant(op.scalar))[:: -1 if op.is_reversed else 1])
    if isinstance(op, Clip):
        return build.apply(parametric_formulas.clip, x, x, numbers=op.varying)
    if isinstance(op, Parametric | Slope):
        return build.apply(op.formula, x, *(others or (x,)), numbers=op.numbers)
    if isinstance(op, _Where):
        rank = len(build.plan.shape)
        return build.apply(choose, _reshaped(x, x.shape + (1,) * (rank - len(x.shape))), *others)
    for term in others:
        x = build.apply(formulas.add, x, term)
    return x


def _thin_products(op: BatchDot, build: _Builder, a: View, b: View) -> View:
    """A stack of products with a vector, as a sum of products along axes that follow the order in memory."""
    stack, (rows, columns), depth = a.shape[:-2], build.plan.shape[-2:], a.shape[-2 if op.transpose_a else -1]
    if not stack:
        raise _Declined
    if depth == 1:
        return build.apply(formulas.multiply, _reshaped(a, (*stack, rows, 1)), _reshaped(b, (*stack, 1, columns)))
    if columns == 1 and (rows > 1 or not op.transpose_a):
        matrix, vector, is_depth_last = a, b, not op.transpose_a
    elif rows == 1:
        matrix, vector, is_depth_last = b, a, op.transpose_b
    else:
        raise _Declined
    vector = _reshaped(vector, (*stack, 1, depth) if is_depth_last else (*stack, depth, 1))
    return build.sum(build.apply(formulas.multiply, matrix, vector), (len(stack) + is_depth_last,))


def _expression(op: Op, build: _Builder, views: Sequence[View]) -> View | None:
    plan = build.plan
    if isinstance(op, Full | Zeros | _ZerosLike | _OnesLike) and _are_floats(plan, 0):
        return build.constant(op.varying[0] if isinstance(op, Full) else isinstance(op, _OnesLike), plan.shape)
    if isinstance(op, Rows) and _are_floats(plan, 0) and plan.inputs[0].size:  # the table may hold halves
        table, positions = views
        return table.looked_up(positions) if table.rows is None and table.store.constant is None else None
    if not views or not _are_floats(plan, 1):
        return None
    x = views[0]
    if isinstance(op, Reshaping):
        return x
    if isinstance(op, _Broadcasting):
        return x.broadcast(plan.shape)
    if isinstance(op, Slicing):
        region = op.region(*[spec.shape for spec in plan.inputs])
        return x.sliced(region) if len(region) == len(x.shape) and all(span.step > 0 for span in region) else None
    if not _are_floats(plan) or len(views) > _MOST_INPUTS:
        return None
    if isinstance(op, _ELEMENTWISE):
        return _elementwise(op, build, *views)
    if isinstance(op, Sum) and type(op) in (Sum, Mean, _SquareSum):
        terms = build.apply(formulas.square, x) if type(op) is _SquareSum else x
        return build.sum(terms, op.axes(len(x.shape)), type(op) is Mean)
    if isinstance(op, _ProductSum):
        kept = (1,) * (len(x.shape) - len(op.shape)) + op.shape
        return build.sum(build.apply(formulas.multiply, *views), [at for at, size in enumerate(kept) if size == 1])
    if type(op) is BatchDot:
        return _thin_products(op, build, *views)
    if isinstance(op, Concat):
        return build.join(views, [spec.shape[op.dim] for spec in plan.inputs], op.dim % len(plan.shape))
    if isinstance(op, _Stack):
        return build.join(views, [1] * len(views), op.axis % len(plan.shape))
    return None


def express(op: Op, plan: Plan, views: Sequence[View]) -> tuple[list[Statement], View] | None:
    """The statements of a call on these views of its inputs, and the view of its output. None if regions cannot.

    If there are any statements, the output is all of a store that they write.
    """
    build = _Builder(plan)
    try:
        result = _expression(op, build, views)
        return None if result is None else (build.statements, _reshaped(result, plan.shape))
    except _Declined:
        return None
