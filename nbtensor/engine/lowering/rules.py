"""What it means to lower a node: to record the launches that compute it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from nbtensor.core.arguments import INT64, Shape
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan, prepared
from nbtensor.core.spec import DENSE, Spec
from nbtensor_ops.recording import Place, Recording
from nbtensor_ops.routines import routine_parts


class CsrPlace(NamedTuple):
    """A CSR input of a replay. The number of its entries is `Late`."""

    values: Place
    indices: Place
    indptr: Place
    shape: Shape


def csr_input(recording: Recording, argument: int, spec: Spec) -> CsrPlace:
    """The places of the matrix that is an argument of a replay."""
    indices = recording.input(argument, "indices", None, INT64)
    values = recording.input(argument, "values", None, spec.dtype).view(indices.shape)
    return CsrPlace(values, indices, recording.input(argument, "indptr", (spec.shape[0] + 1,), INT64), spec.shape)


# Takes a Recording, a list with a Place for each output, and a Place or CsrPlace for each input. It releases the
# temporaries that it makes. If a launch that `may_fail` does, the plan's own kernel raises, or gives the result.
Lowering = Callable[..., None]


def as_producer(op: Op, plan: Plan) -> Lowering | None:
    """The lowering of a plan whose kernel is a `launcher.producer` or a `routine`."""
    run = prepared(plan).run
    parts = routine_parts(getattr(run, "unobserved", run))
    if parts is None:
        return None
    steps, shape, _ = parts
    return lambda recording, outputs, *inputs: steps(recording, outputs[0].view(shape), *inputs, *op.varying)


@functools.singledispatch
def lowering_of(op: Op, plan: Plan) -> Lowering | None:
    """How to record a call on the CPU with dense outputs and dense or CSR inputs, or None if it needs Python.

    Register a rule for a class of operators with `lowering_of.register`.
    """
    return as_producer(op, plan)


def dense_rule(*kinds: type[Op]) -> Callable[[Callable[[Any, Plan], Lowering | None]], Any]:
    """Register a rule for those calls of `kinds` whose inputs are dense, and in which no array is empty."""

    def register(rule: Callable[[Any, Plan], Lowering | None]) -> Any:
        def checked(op: Op, plan: Plan) -> Lowering | None:
            is_plain = all(spec.stype == DENSE and spec.size for spec in (*plan.inputs, *plan.outputs))
            return rule(op, plan) if is_plain else None

        for kind in kinds:
            lowering_of.register(kind, checked)
        return rule

    return register


class Lowered(Op):
    """An operator that exists only as launches. `parts` names those that it stands for."""

    name: str
    lowering: Lowering
    parts: tuple[str, ...]


@lowering_of.register
def _its_own(op: Lowered, plan: Plan) -> Lowering:
    return op.lowering
