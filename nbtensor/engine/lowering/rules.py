"""What it means to lower a node: to record the launches that compute it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from nbtensor.core.arguments import Shape
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan, prepared
from nbtensor_ops import launcher
from nbtensor_ops.recording import Place


class CsrPlace(NamedTuple):
    """A CSR input of a replay. The number of its entries is `Late`."""

    values: Place
    indices: Place
    indptr: Place
    shape: Shape


# Takes a Recording, a list with a Place for each output, and a Place or CsrPlace for each input. It releases the
# temporaries that it makes. If it records a launch that `may_fail`, the plan's own kernel must then raise the error.
Lowering = Callable[..., None]


def as_producer(op: Op, plan: Plan) -> Lowering | None:
    """The lowering of a plan whose kernel is a single `launcher.producer`."""
    run = prepared(plan).run
    run = getattr(run, "unobserved", run)
    if launcher.producer_parts(run) is None:
        return None
    return lambda recording, outputs, *inputs: recording.produce(run, outputs[0], *inputs, *op.varying)


@functools.singledispatch
def lowering_of(op: Op, plan: Plan) -> Lowering | None:
    """How to record a call on the CPU with dense outputs and dense or CSR inputs, or None if it needs Python.

    Register a rule for a class of operators with `lowering_of.register`.
    """
    return as_producer(op, plan)


class Lowered(Op):
    """An operator that exists only as launches. `parts` names those that it stands for."""

    name: str
    lowering: Lowering
    parts: tuple[str, ...]


@lowering_of.register
def _its_own(op: Lowered, plan: Plan) -> Lowering:
    return op.lowering
