"""Plans: an operator specialised to the specs of its inputs, with its kernel chosen."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core.array import ARRAY_CLASSES
from nbtensor.core.context import Context, backend_of, current_context
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.fallback import report_fallback
from nbtensor.core.observation import OBSERVER
from nbtensor.core.op import KernelEntry, Op
from nbtensor.core.spec import DENSE, Spec, check_bfloat16, spec_of
from nbtensor.core.storage import to_dense

# What the cached plans may take, and about what one takes with its key, besides a word or two for each input.
_MAX_BYTES, _BYTES_PER_PLAN, _BYTES_PER_INPUT = 16 << 20, 1200, 64


class Plan:
    """`run(*storage, *op.varying)` computes the outputs; `shape` and `dtype` are those of the first."""

    __slots__ = (
        *("aliases", "array_class", "backend", "dtype", "inputs", "is_fallback", "is_multiple", "kernel_name"),
        *("outputs", "pending", "run", "shape", "spec", "view_start"),
    )

    run: Callable[..., Any]

    def __init__(self, inputs: Sequence[Spec], outputs: Sequence[Spec], is_multiple: bool) -> None:
        self.inputs, self.outputs, self.is_multiple = inputs, outputs, is_multiple
        self.spec = outputs[0] if outputs else inputs[0]
        self.shape, self.dtype = self.spec.shape, self.spec.dtype
        self.backend = backend_of(self.spec.ctx)
        self.array_class = ARRAY_CLASSES[self.spec.stype]
        self.is_fallback = self.aliases = False
        self.kernel_name, self.view_start = "", 0
        self.pending: tuple[Op, KernelEntry] | None = None  # what `run` is yet to be made from


# Keyed by the operator's key and the inputs' specs. The simple ones have one new output and write nothing.
_plans: dict[tuple[Any, ...], Plan] = {}
SIMPLE_PLANS: dict[tuple[Any, ...], Plan] = {}
# Those that would be simple, but give the memory of a dense input.
VIEW_PLANS: dict[tuple[Any, ...], Plan] = {}
_traced_plans: dict[tuple[Any, ...], Plan] = {}
_held = [0]


def forget_plans() -> None:
    """Empty the plan caches."""
    _held[0] = 0
    _plans.clear()
    _traced_plans.clear()
    SIMPLE_PLANS.clear()
    VIEW_PLANS.clear()


def named_error(op: Op, error: MXNetError) -> MXNetError:
    """`error`, saying which operator it came from."""
    return type(error)(f"{op.name}: {str(error).removeprefix(f'{op.name}: ')}")


def _context(op: Op, specs: Sequence[Spec]) -> Context:
    for spec in specs:
        if spec.ctx is not specs[0].ctx and backend_of(spec.ctx) is not backend_of(specs[0].ctx):
            devices = " and ".join(dict.fromkeys(str(spec.ctx) for spec in specs))
            raise InvalidArgument(f"the inputs are on {devices}; move them to one device with as_in_context")
    return getattr(op, "ctx", None) or (specs[0].ctx if specs else current_context())


def _choose(op: Op, specs: Sequence[Spec]) -> tuple[KernelEntry, str | tuple[str, ...]] | None:
    for entry in op.kernels:
        stypes = entry.match(op, specs)
        if stypes is not None:
            return entry, stypes
    return None


def missing_kernel(specs: Sequence[Spec]) -> str:
    """What to say of an operator that cannot take these storage types."""
    return f"has no kernel for the storage types ({', '.join(spec.stype for spec in specs)})"


def _on_dense_copies(op: Op, specs: Sequence[Spec]) -> Plan:
    if all(spec.stype == DENSE for spec in specs) or any(specs[i].stype != DENSE for i in op.writes if i < len(specs)):
        raise InvalidArgument(missing_kernel(specs))
    dense = prepared(_make_plan(op, [spec.stored_as(DENSE) for spec in specs]))
    problem = getattr(op, "fallback", None) or f"{op.name} {missing_kernel(specs)} and falls back on dense copies"

    def run(*arguments: Any) -> Any:
        report_fallback(problem)
        return dense.run(*[to_dense(dense.backend, argument) for argument in arguments])

    plan = Plan(specs, dense.outputs, dense.is_multiple)
    plan.run, plan.kernel_name, plan.is_fallback = run, dense.kernel_name, True
    return plan


def _reporting(problem: str, run: Callable[..., Any]) -> Callable[..., Any]:
    def report_and_run(*arguments: Any) -> Any:
        report_fallback(problem)
        return run(*arguments)

    return report_and_run


def _on_snapshots(positions: list[int], run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, safe from another thread that gives the sparse inputs at `positions` new buffers meanwhile."""

    if positions == [0]:  # the usual case, at half the cost
        return lambda first, *rest: run(first.snapshot(), *rest)

    def run_on_snapshots(*arguments: Any) -> Any:
        steady = list(arguments)
        for position in positions:
            steady[position] = steady[position].snapshot()
        return run(*steady)

    return run_on_snapshots


_sparse_writer = threading.RLock()
os.register_at_fork(after_in_child=_sparse_writer._at_fork_reinit)  # type: ignore[attr-defined]


def _one_at_a_time(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, which may add rows to a sparse array and so move those that another thread is writing."""

    def run_alone(*arguments: Any) -> Any:
        with _sparse_writer:
            return run(*arguments)

    return run_alone


def _make_plan(op: Op, specs: Sequence[Spec]) -> Plan:
    check_bfloat16(op.bfloat16_inputs, specs)
    ctx, inferred = _context(op, specs), op.infer(*specs)
    chosen = _choose(op, specs)
    if chosen is None:
        return _on_dense_copies(op, specs)
    entry, stypes = chosen
    metas = inferred if isinstance(inferred, list) else [inferred]
    check_bfloat16(op.bfloat16_inputs, (), [dtype for _, dtype in metas])
    stypes = (stypes,) * len(metas) if isinstance(stypes, str) else stypes
    is_mask = op.gives_mask(*specs)
    outputs = [spec_of(shape, dtype, stype, ctx, is_mask) for (shape, dtype), stype in zip(metas, stypes, strict=True)]
    plan = Plan(specs, outputs, isinstance(inferred, list))
    plan.kernel_name, plan.aliases = entry.function.__name__, op.aliases(*specs)
    plan.view_start = op.view_start(*specs) if plan.aliases else 0
    if entry.prepares and plan.spec.stype == DENSE and plan.spec.size >= 2**63:
        raise InvalidArgument(f"a dense result of shape {plan.shape} has more elements than can be addressed")
    plan.pending = op, entry
    return plan


def _checked_plan(op: Op, specs: Sequence[Spec]) -> Plan:
    try:
        return _make_plan(op, specs)
    except MXNetError as error:
        raise named_error(op, error) from None


def _kernel_of(plan: Plan, op: Op, entry: KernelEntry) -> Callable[..., Any]:
    specs = plan.inputs
    run = entry.function(op, plan, *specs) if entry.prepares else functools.partial(entry.function, op, plan)
    if sparse := [at for at, spec in enumerate(specs) if spec.stype != DENSE]:
        if read_only := [at for at in sparse if at not in op.writes]:
            run = _on_snapshots(read_only, run)
        if len(read_only) < len(sparse):
            run = _one_at_a_time(run)
    if plan.spec.ctx.device_type == "gpu" and plan.kernel_name.endswith("on_host"):
        run = _reporting(f"{op.name} has no CUDA kernel for these inputs and is computed on the host", run)
    return run


def prepared(plan: Plan) -> Plan:
    """`plan`, with its `run`."""
    if (pending := plan.pending) is not None:
        try:
            plan.run = _kernel_of(plan, *pending)
        except MXNetError as error:
            raise named_error(pending[0], error) from None
        plan.pending = None
    return plan


def traced_plan(op: Op, specs: Sequence[Spec]) -> Plan:
    """A plan that has no `run` until it is `prepared`. Many nodes of a trace are fused with others, and never run."""
    key = (op.key, *specs)
    plan = _plans.get(key) or _traced_plans.get(key)
    if plan is None:
        plan = _checked_plan(op, specs)
        _keep(_traced_plans, key, plan)
    return plan


def _keep(cache: dict[tuple[Any, ...], Plan], key: tuple[Any, ...], plan: Plan) -> None:
    if _held[0] > _MAX_BYTES:
        forget_plans()
    _held[0] += _BYTES_PER_PLAN + _BYTES_PER_INPUT * (len(plan.inputs) + len(plan.outputs))
    cache[key] = plan


def plan_for(op: Op, specs: Sequence[Spec]) -> Plan:
    """The cached plan of a primitive operator. Raises if the operator cannot take these inputs."""
    key = (op.key, *specs)
    plan = _plans.get(key)
    if plan is None:
        plan = prepared(_checked_plan(op, specs))
        if OBSERVER:
            OBSERVER[0].observe_plan(op, plan)
        _keep(_plans, key, plan)
        if not (plan.is_multiple or op.writes or op.follows_training):
            if not plan.aliases:
                SIMPLE_PLANS[key] = plan
            elif plan.spec.stype == DENSE and not op.varying:
                VIEW_PLANS[key] = plan
    return plan
