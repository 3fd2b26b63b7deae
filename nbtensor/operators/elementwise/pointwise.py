"""What the elementwise families share: dtype rules, and evaluating a formula on buffers."""

from collections.abc import Callable
from typing import Any

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Backend
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import Op, PartialShape
from nbtensor.core.spec import DENSE, Spec, common_shape
from nbtensor.operators.elementwise.integers import evaluate_checked, needs_checks
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer

Rule = Callable[..., Any]

COMPARISONS = {
    *(formulas.equal, formulas.not_equal, formulas.greater, formulas.greater_equal, formulas.lesser),
    formulas.lesser_equal,
}
LOGICAL = {formulas.logical_not, formulas.logical_and, formulas.logical_or, formulas.logical_xor}
# These give truth values when all their operands are such.
_KEEP_TRUTHS = {formulas.multiply, formulas.maximum, formulas.minimum, formulas.masked, formulas.absolute}
_FOR_BOOLEANS = COMPARISONS | LOGICAL | _KEEP_TRUTHS


def unify(*shapes: PartialShape) -> PartialShape:
    """All that is known of one shape, from several partial views of it."""
    known = [shape for shape in shapes if shape is not None]
    if not known:
        return None
    same_rank = all(len(shape) == len(known[0]) for shape in known)
    if not same_rank or any(len(set(sizes) - {0}) > 1 for sizes in zip(*known, strict=True)):
        raise InvalidArgument(f"the shapes {' and '.join(dict.fromkeys(map(str, known)))} must be equal")
    return tuple(map(max, zip(*known, strict=True)))


class SameShape(Op):
    """An operator whose inputs and outputs all have one shape."""

    def infer_shape(self, *inputs: Any) -> Shape:
        return common_shape(inputs)

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        shape = unify(*inputs, *outputs)
        inputs[:], outputs[:] = [shape] * len(inputs), [shape] * len(outputs)


class Pointwise(SameShape):
    """A family whose members are made once each, and differ by name and formula rather than by attributes."""

    name: str

    def __post_init__(self) -> None:
        self.key = self.name

    def attributes(self) -> dict[str, Any]:
        return {}

    def gives_mask(self, *inputs: Spec) -> bool:
        formula = getattr(self, "formula", None)
        return formula in COMPARISONS | LOGICAL or (formula in _KEEP_TRUTHS and all(x.is_mask for x in inputs))


def check_dtype(formula: Rule, dtype: DType) -> DType:
    """`dtype`, if `formula` has a meaning for it."""
    if dtype.kind == "b" and formula not in _FOR_BOOLEANS:
        raise InvalidArgument("is not defined for bool; cast the array with astype first")
    return dtype


def evaluate(backend: Backend, formula: Rule, *operands: Buffer) -> Buffer:
    """`formula` of one or two buffers of any one dtype."""
    if needs_checks(formula, operands[0].dtype):
        return evaluate_checked(backend, formula, *operands)
    return (backend.unary if len(operands) == 1 else backend.binary)(formula, *operands)


def densely(x: Tensor) -> Tensor:
    """`x` in dense storage, for a result that is dense by nature and so is no fallback."""
    return x if x.stype == DENSE else x.tostype(DENSE)
