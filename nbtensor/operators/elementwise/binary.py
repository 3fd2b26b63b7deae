"""Elementwise operators on two arrays: their kernels, storage rules and gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from nbtensor.core.alignment import add_into, aligned, sum_row_sparse, values_at
from nbtensor.core.arguments import FLOAT16, FLOAT32, FLOAT64, INT64, DType, Shape
from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, BUILDERS, OPERATORS, SPARSE, Common, PartialShape, kernel
from nbtensor.core.plan import Plan, plan_for
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec, common_shape, one_dtype, spec_of
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, RowSparse, Sparse, Storage, as_dense, read_rows, values_of, with_values
from nbtensor.operators.elementwise.integers import fitted_result, must_not_wrap, needs_checks
from nbtensor.operators.elementwise.pointwise import Pointwise, Rule, SameShape, check_dtype, densely, evaluate
from nbtensor.operators.elementwise.slopes import HUGE, widened
from nbtensor.operators.reductions.factors import unbroadcast_product
from nbtensor.operators.shape.broadcasting import broadcast_shape, unbroadcast
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


def _covers(a: Spec, b: Spec) -> bool:
    return broadcast_shape(a.shape, b.shape) == a.shape


def _on_union(op: Binary, a: Spec, b: Spec) -> bool:
    return "both" in op.zero_if and a.shape == b.shape


def _on_left(op: Binary, a: Spec, b: Spec) -> bool:
    if op.formula is formulas.divide and (
        b.stype != DENSE or not op.broadcasts or (a.stype, a.shape) == (ROW_SPARSE, b.shape)
    ):
        return False  # as in MXNet, these give 0 / 0 where neither stores an entry
    return "left" in op.zero_if and _covers(a, b)


def _scales_rows(op: Binary, a: Spec, b: Spec) -> bool:
    return op.formula is formulas.multiply and a.ndim == b.ndim and a.shape[0] == b.shape[0] and b.stype != CSR


def _on_right(op: Binary, a: Spec, b: Spec) -> bool:
    return "right" in op.zero_if and _covers(b, a)


def _stretches_csr(op: Binary, a: Spec, b: Spec) -> bool:
    """A dense factor that already has the result's shape, so that a dense row or column beside it costs nothing."""
    return op.formula is formulas.multiply and _covers(*((a, b) if a.stype == DENSE else (b, a)))


def _is_outer_product(op: Binary, a: Spec, b: Spec) -> bool:
    return op.formula is formulas.multiply and (1, 1) in ((a.shape[0], b.shape[1]), (a.shape[1], b.shape[0]))


def _dense_by_nature(op: Binary, a: Spec, b: Spec) -> bool:
    return op.formula in (formulas.add, formulas.subtract, formulas.divide, formulas.tanh_slope)


class Binary(Pointwise):
    """`slopes` give each input's gradient from `(step, grad, a, b)`, before any summing over broadcast axes.

    `zero_if` says when the result is surely 0: when the `left` or the `right` operand is, or `both`.
    """

    input_names = ("lhs", "rhs")
    formula: Rule
    slopes: tuple[Rule | None, Rule | None]
    zero_if: tuple[str, ...]
    broadcasts: bool

    @functools.cached_property
    def strict(self) -> Binary:
        """The same operator for inputs of one shape, which is what Python's operators mean on symbols."""
        short = self.name.removeprefix("broadcast_")
        return self.replace(
            name=("elemwise_" if short in ("add", "sub", "mul", "div") else "_") + short, broadcasts=False
        )

    def infer_shape(self, a: Spec, b: Spec) -> Shape:
        return broadcast_shape(a.shape, b.shape) if self.broadcasts else common_shape((a, b))

    def infer_dtype(self, *inputs: DType) -> DType:
        return check_dtype(self.formula, one_dtype(inputs))

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if not self.broadcasts:
            super().complete(inputs, outputs)

    @kernel(DENSE, DENSE, prepares=True)
    def dense(self, plan: Plan, a: Spec, b: Spec) -> Callable[..., Buffer]:
        if needs_checks(self.formula, a.dtype):
            return functools.partial(evaluate, plan.backend, self.formula)
        return plan.backend.prepare_binary(self.formula, a.shape, b.shape, a.dtype)

    def _on_pattern(self, plan: Plan, pattern: Sparse, a: Storage, b: Storage) -> Sparse:
        operands = [values_at(plan.backend, operand, pattern) for operand in (a, b)]
        return pattern.with_values(evaluate(plan.backend, self.formula, *operands))

    @kernel(SPARSE, SPARSE, gives=SPARSE, when=_on_union)
    def union_of_entries(self, plan: Plan, a: Sparse, b: Sparse) -> Sparse:
        pattern, left, right = aligned(plan.backend, a, b)
        return pattern.with_values(evaluate(plan.backend, self.formula, left, right))

    @kernel(SPARSE, ANY, gives=SPARSE, when=_on_left)
    def left_entries(self, plan: Plan, a: Sparse, b: Storage) -> Sparse:
        return self._on_pattern(plan, a, a, b)

    @kernel(ROW_SPARSE, ANY, gives=ROW_SPARSE, when=_scales_rows)
    def left_rows(self, plan: Plan, a: RowSparse, b: Storage) -> RowSparse:
        return a.with_values(evaluate(plan.backend, self.formula, a.values, read_rows(plan.backend, b, a.indices)))

    @kernel(ANY, SPARSE, gives=SPARSE, when=_on_right)
    def right_entries(self, plan: Plan, a: Storage, b: Sparse) -> Sparse:
        return self._on_pattern(plan, b, a, b)

    @kernel(CSR, CSR, gives=CSR, when=_is_outer_product)
    def with_scipy_on_host(self, plan: Plan, a: Csr, b: Csr) -> Csr:
        from scipy import sparse  # slow to import

        product = sparse.kron(a.as_scipy(plan.backend), b.as_scipy(plan.backend), "coo")
        return Csr.from_scipy(plan.backend, product, plan.dtype)

    @kernel(DENSE, CSR, when=_stretches_csr)
    @kernel(CSR, DENSE, when=_stretches_csr)
    @kernel(ANY, ANY, when=_dense_by_nature)
    def dense_result(self, plan: Plan, a: Storage, b: Storage) -> Buffer:
        return evaluate(plan.backend, self.formula, as_dense(plan.backend, a), as_dense(plan.backend, b))

    def gradient(self, step: Step, grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if self.formula is formulas.multiply and grad._spec.stype == ROW_SPARSE and a.shape == b.shape:
            return step.needs[0] and apply2(_MUL_ROWS, grad, b), step.needs[1] and apply2(_MUL_ROWS, grad, a)
        if a._spec is b._spec:  # sums and products without broadcasting are the commonest nodes of all
            if self.formula is formulas.add:
                return grad, grad
            if self.formula is formulas.multiply:
                return step.needs[0] and apply2(MUL, grad, b), step.needs[1] and apply2(MUL, grad, a)
        if self.formula is formulas.multiply:
            return (
                step.needs[0] and unbroadcast_product(grad, b, a.shape),
                step.needs[1] and unbroadcast_product(grad, a, b.shape),
            )
        left, right = self.slopes
        for_a = left(step, grad, a, b) if left and step.needs[0] else None
        for_b = right(step, grad, a, b) if right and step.needs[1] else None
        if a._spec is b._spec:
            return for_a, for_b
        return (
            None if for_a is None else unbroadcast(for_a, a.shape),
            None if for_b is None else unbroadcast(for_b, b.shape),
        )


def _binary(name: str, formula: Rule, left: Rule | None = None, right: Rule | None = None, zero_if: str = "") -> Binary:
    op = Binary(name=name, formula=formula, slopes=(left, right), zero_if=tuple(zero_if.split()), broadcasts=True)
    OPERATORS[name] = Binary
    if name.startswith("broadcast_"):
        OPERATORS[op.strict.name] = Binary

        def build(lhs: Any = None, rhs: Any = None, **common: Unpack[Common]) -> Any:
            return apply2(op.strict, lhs, rhs, common)

        BUILDERS[op.strict.name] = BUILDERS[op.strict.name.title()] = build
    return op


def masked(x: Tensor, flags: Tensor) -> Tensor:
    """`x` where `flags` is not zero, else 0, even if `x` is infinite there."""
    return apply2(_MASKED, x, flags)


def _unchanged(step: Step, g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g


ADD = _binary("broadcast_add", formulas.add, _unchanged, _unchanged, "both")
SUB = _binary("broadcast_sub", formulas.subtract, _unchanged, lambda s, g, a, b: -g, "both")
MUL: Binary = _binary("broadcast_mul", formulas.multiply, zero_if="both left right")  # `gradient` has its slopes
# Keeps to the rows of a row-sparse gradient, so that a lazy update skips the rest of the table.
_MUL_ROWS = MUL.replace(name="_mul_rows", zero_if=("left",))
DIV = _binary(
    "broadcast_div",
    formulas.divide,
    lambda s, g, a, b: g / b,
    widened(FLOAT32, lambda s, g, a, b: -(g * s.result()) / b),
    "left",
)
MOD = _binary(
    "broadcast_mod", formulas.modulo, _unchanged, widened(FLOAT64, lambda s, g, a, b: -masked(g * (a / b).floor(), b))
)


def _mixed_power_slope(step: Step, g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * (a ** (b - 1) + b * apply2(_EXPONENT_DERIVATIVE, a, b - 1))


_BASE_DERIVATIVE: Binary = _binary(
    "_base_derivative",
    formulas.base_derivative,
    lambda s, g, a, b: g * b * apply2(_BASE_DERIVATIVE, a, b - (b != 0)),
    _mixed_power_slope,
)
_EXPONENT_DERIVATIVE: Binary = _binary(
    "_exponent_derivative",
    formulas.exponent_derivative,
    _mixed_power_slope,
    lambda s, g, a, b: g * s.result() * (a + (a == 0)).clip(-HUGE, HUGE).log(),
)
POWER = _binary(
    "broadcast_power",
    formulas.power,
    widened(FLOAT64, lambda s, g, a, b: g * apply2(_BASE_DERIVATIVE, a, b)),
    widened(FLOAT64, lambda s, g, a, b: g * apply2(_EXPONENT_DERIVATIVE, a, b)),
)


def _hypot_curvature(g: Tensor, a: Tensor, b: Tensor, factor: Tensor) -> Tensor:
    length = apply2(HYPOT, a, b)
    return g * factor * apply2(HYPOT_DERIVATIVE, b, a) / (length + (length == 0))


HYPOT_DERIVATIVE: Binary = _binary(
    "_hypot_derivative",
    formulas.hypot_derivative,
    lambda s, g, a, b: _hypot_curvature(g, a, b, apply2(HYPOT_DERIVATIVE, b, a)),
    lambda s, g, a, b: _hypot_curvature(g, a, b, -s.result()),
)
HYPOT: Binary = _binary(
    "broadcast_hypot",
    formulas.hypot,
    widened(FLOAT32, lambda s, g, a, b: g * apply2(HYPOT_DERIVATIVE, a, b)),
    widened(FLOAT32, lambda s, g, a, b: g * apply2(HYPOT_DERIVATIVE, b, a)),
)
MAXIMUM = _binary(
    "broadcast_maximum",
    formulas.maximum,
    lambda s, g, a, b: masked(g, densely(a) >= densely(b)),
    lambda s, g, a, b: masked(g, a < b),
    "both",
)
MINIMUM = _binary(
    "broadcast_minimum",
    formulas.minimum,
    lambda s, g, a, b: masked(g, densely(a) <= densely(b)),
    lambda s, g, a, b: masked(g, a > b),
    "both",
)
EQUAL = _binary("broadcast_equal", formulas.equal)
NOT_EQUAL = _binary("broadcast_not_equal", formulas.not_equal, zero_if="both")
GREATER = _binary("broadcast_greater", formulas.greater, zero_if="both")
GREATER_EQUAL = _binary("broadcast_greater_equal", formulas.greater_equal)
LESSER = _binary("broadcast_lesser", formulas.lesser, zero_if="both")
LESSER_EQUAL = _binary("broadcast_lesser_equal", formulas.lesser_equal)
LOGICAL_AND = _binary("broadcast_logical_and", formulas.logical_and, zero_if="left right")
LOGICAL_OR = _binary("broadcast_logical_or", formulas.logical_or, zero_if="both")
LOGICAL_XOR = _binary("broadcast_logical_xor", formulas.logical_xor, zero_if="both")
_MASKED = _binary("_masked", formulas.masked, lambda s, g, x, flags: masked(g, flags), None, "left right")


def slope_operator(formula: Rule, second: Rule | None, zero_if: str = "left") -> Callable[[Tensor, Tensor], Tensor]:
    """The fused gradient of a unary operator. `second(head * grad, value)` is its own gradient for the value."""
    op: Binary = _binary(
        f"_{formula.__name__}",
        formula,
        lambda s, head, grad, value: apply2(op, head, value),
        second and (lambda s, head, grad, value: second(head * grad, value)),
        zero_if,
    )
    return functools.partial(apply2, op)


square_slope = slope_operator(formulas.square_slope, lambda g, x: 2 * g, "left right")
relu_slope = slope_operator(formulas.relu_slope, None, "left right")
sigmoid_slope = slope_operator(formulas.sigmoid_slope, lambda g, y: g * (1 - 2 * y))
tanh_slope = slope_operator(formulas.tanh_slope, lambda g, y: -2 * g * y)
softrelu_slope = slope_operator(formulas.softrelu_slope, lambda g, x: sigmoid_slope(g, x.sigmoid()))


def _is_too_narrow(op: AddN, *terms: Spec) -> bool:
    """Whether partial sums might overflow the dtype, or be rounded to float16."""
    return must_not_wrap(terms[0].dtype) or (terms[0].dtype == FLOAT16 and len(terms) > 2)


class AddN(SameShape):
    """The sum of any number of arrays."""

    name = "add_n"
    input_names = ()
    num_args: int

    def infer_dtype(self, *inputs: DType) -> DType:
        return check_dtype(formulas.add, one_dtype(inputs))

    @kernel(CSR, ..., gives=CSR, when=_is_too_narrow)
    @kernel(ROW_SPARSE, ..., gives=ROW_SPARSE, when=_is_too_narrow)
    @kernel(ANY, ..., when=_is_too_narrow)
    def through_wider(self, plan: Plan, *terms: Storage) -> Storage:
        backend, dtype = plan.backend, FLOAT32 if plan.dtype.kind == "f" else INT64
        wide = plan_for(self, [spec_of(x.shape, dtype, x.stype, x.ctx) for x in plan.inputs])
        total = wide.run(*[with_values(term, backend.cast(values_of(term), dtype)) for term in terms])
        if dtype == FLOAT32:
            return with_values(total, backend.cast(values_of(total), plan.dtype))
        return with_values(total, fitted_result(backend, values_of(total), plan.dtype, self.name))

    @kernel()
    def dense(self, plan: Plan, *terms: Buffer) -> Buffer:
        return plan.backend.add_all(terms)

    @kernel(ROW_SPARSE, ..., gives=ROW_SPARSE)
    def union_of_rows(self, plan: Plan, *terms: RowSparse) -> RowSparse:
        return sum_row_sparse(plan.backend, terms)

    @kernel(CSR, ..., gives=CSR)
    def union_of_entries(self, plan: Plan, *terms: Sparse) -> Sparse:
        total = terms[0].with_values(plan.backend.copy(terms[0].values))
        for term in terms[1:]:
            pattern, left, right = aligned(plan.backend, total, term)
            total = pattern.with_values(plan.backend.add_all([left, right]))
        return total

    @kernel(ANY, ...)
    def dense_result(self, plan: Plan, *terms: Storage) -> Buffer:
        total = plan.backend.zeros(plan.shape, plan.dtype)
        for term in terms:
            add_into(plan.backend, total, term)
        return total

    def gradient(self, step: Step, grad: Tensor, *terms: Tensor) -> list[Tensor]:
        return [grad] * len(terms)


def count_inputs(name: str, inputs: Sequence[Any], num_args: int | None) -> int:
    """The number of inputs of an operator that takes any number, checked against `num_args`."""
    if not inputs or num_args not in (None, len(inputs)):
        raise InvalidArgument(f"{name}: needs {num_args or 'one or more'} inputs, but got {len(inputs)}")
    return len(inputs)


_SUM = AddN(num_args=0)


def sum_of(terms: Sequence[Tensor]) -> Tensor:
    """`add_n` for the gradient pass."""
    return apply(_SUM, terms)
