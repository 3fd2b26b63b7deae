"""Optimizer steps as operators. Each takes dense, row-sparse or CSR weights and gradients.

A lazy step applies the rule only to the rows that a row-sparse gradient stores: the others keep
their weight and state. Pass `out=weight` to update in place; states always are. A `clip_gradient`
of 0 or less means no clipping. The states of a float16 weight should be float32.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, Unpack

from nbtensor.core import storage
from nbtensor.core.arguments import FLOAT16, FLOAT32, DType, Shape, as_bool, as_float
from nbtensor.core.array import Array, T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply, view
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.modes import local
from nbtensor.core.op import ANY, BUILDERS, OMITTED, OPERATORS, SPARSE, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec, common_shape
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, RowSparse, Storage
from nbtensor.operators.elementwise.pointwise import Rule, unify
from nbtensor.operators.update_pieces import dense_pieces, has_half_state
from nbtensor_ops import update_rules
from nbtensor_ops.backend import Buffer
from nbtensor_ops.dtypes import computing_dtype, working_dtype

_LAZY_BY_DEFAULT: dict[Any, Any] = {
    update_rules.ftrl: None,
    **dict.fromkeys(
        (update_rules.nesterov, update_rules.rmsprop, update_rules.rmsprop_centered, update_rules.adadelta), False
    ),
    **dict.fromkeys((update_rules.ftml, update_rules.sign_sgd, update_rules.signum), False),
}
# Which of its states a rule of these operators keeps squares in.
_SQUARES: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((update_rules.adam, update_rules.adamw, update_rules.ftml, update_rules.ftrl), (1,)),
    **dict.fromkeys((update_rules.adagrad, update_rules.row_adagrad), (0,)),
    **dict.fromkeys((update_rules.rmsprop, update_rules.rmsprop_centered), (0,)),
    update_rules.adadelta: (0, 1),
}
# float16 rounds these, and whatever lies beyond them, to zero and to infinity.
_HALF_UNDERFLOW, _HALF_OVERFLOW = 2.0**-25, 65520


class Update(Op):
    """One step of `rule` on `(weight, grad, *states)`, giving a new weight. `hyper` is as `update_rules` says."""

    float_only = True
    writes: ClassVar[tuple[int, ...]] = (2, 3, 4)
    name: str
    rule: Rule
    state_names: tuple[str, ...]
    lazy: bool | None  # None: only for a row-sparse weight
    hyper: tuple[float, ...]
    options: Any

    def __post_init__(self) -> None:
        self.key, self.varying = (type(self), self.name, self.lazy), (self.hyper,)
        self.__dict__["input_names"] = ("weight", "grad", *self.state_names)

    def attributes(self) -> dict[str, Any]:
        return dict(self.options)

    def infer_shape(self, weight: Spec, grad: Spec, *states: Spec) -> Shape:
        if self.rule is not update_rules.row_adagrad:
            common_shape((weight, *states))
        elif weight.stype == CSR or not weight.ndim or states[0].shape not in (weight.shape[:1], (weight.shape[0], 1)):
            raise InvalidArgument(f"needs one element of history for each row of a weight of shape {weight.shape}")
        if any((state.stype == CSR) != (weight.stype == CSR) for state in states):
            raise InvalidArgument("the states must be csr exactly if the weight is")
        return common_shape((weight, grad))

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        count = 2 if self.rule is update_rules.row_adagrad else len(inputs)
        inputs[:count] = [unify(*inputs[:count], outputs[0])] * count

    def infer_dtype(self, *inputs: DType) -> DType | list[DType]:
        own, wide = working_dtype(inputs[0]), computing_dtype(inputs[0])
        super().infer_dtype(own, inputs[1], *[own if dtype == wide else dtype for dtype in inputs[2:]])
        return inputs[0]

    def gradient(self, step: Step, grad: Tensor, *inputs: Tensor) -> NoReturn:
        raise MXNetError(f"{self.name} has no gradient; detach its inputs, or write the update with other operators")

    def is_lazy(self, weight: Storage) -> bool:
        """Whether a row-sparse gradient changes only its own rows."""
        return (type(weight) is RowSparse if self.lazy is None else self.lazy) and type(weight) is not Csr

    def written_rows(self, weight: Storage, grad: Storage, *states: Storage) -> Buffer | None:
        return grad.indices if type(grad) is RowSparse and self.is_lazy(weight) else None

    def launch(self, backend: Backend, rows: Buffer | None, grad: Buffer, tables: Sequence[Buffer], hyper: Any) -> None:
        """Step one of the `dense_pieces` in place."""
        if has_half_state(tables):
            self._launch_widened(backend, grad, tables, hyper)
        elif self.rule is update_rules.row_adagrad:
            backend.update_by_row(rows, grad, tables[0], tables[1], hyper)
        else:
            backend.update(self.rule, rows, grad, tables[0], tables[1:], hyper)

    def _launch_widened(self, backend: Backend, grad: Buffer, tables: Sequence[Buffer], hyper: Any) -> None:
        """Step copies, and keep them only if float16 can hold them: a square that is lost makes later steps explode."""
        weight, states = backend.copy(tables[0]), [backend.cast(state, FLOAT32) for state in tables[1:]]
        self.launch(backend, None, grad, [weight, *states], hyper)
        for at in _SQUARES.get(self.rule, ()):
            squares = backend.to_host(states[at])
            is_outside = (squares <= _HALF_UNDERFLOW) | (squares >= _HALF_OVERFLOW)
            if tables[1 + at].dtype == FLOAT16 and (is_outside & (squares > 0) & (squares < math.inf)).any():
                raise InvalidArgument(
                    f"{self.name}: the squares that {self.state_names[at]!r} keeps are outside the range of float16; "
                    "make that array float32"
                )
        for table, new in zip(tables, (weight, *states), strict=True):
            backend.assign(table, new if new.dtype == table.dtype else backend.cast(new, table.dtype))

    @kernel(DENSE, ANY, ...)
    @kernel(SPARSE, ANY, ..., gives=SPARSE)
    def step(self, plan: Plan, weight: Storage, grad: Storage, *rest: Any) -> Storage:
        backend = plan.backend
        weight = weight if plan.aliases else storage.copy(backend, weight)
        tables, hyper = (weight, *rest[:-1]), rest[-1]
        for rows, values, buffers in dense_pieces(backend, grad, tables, self.is_lazy(weight)):
            self.launch(backend, rows, values, buffers, hyper)
        return weight


class _UpdateInPlace(Update):
    writes = (0, 2, 3, 4)

    def aliases(self, *inputs: Spec) -> bool:
        return True

    def _is_one_launch(self, weight: Spec, grad: Spec, *states: Spec) -> bool:
        is_direct = grad.stype == DENSE or (grad.stype == ROW_SPARSE and bool(self.lazy))
        are_plain = all(state.stype == DENSE and state.dtype != FLOAT16 for state in states)
        return is_direct and are_plain and self.rule is not update_rules.row_adagrad

    @kernel(DENSE, ANY, ..., when=_is_one_launch)
    def dense_step(self, plan: Plan, weight: Buffer, grad: Buffer | RowSparse, *rest: Any) -> Buffer:
        if type(grad) is not RowSparse:
            plan.backend.update(self.rule, None, grad, weight, rest[:-1], rest[-1])
        elif len(grad.indices):
            plan.backend.update(self.rule, grad.indices, grad.values, weight, rest[:-1], rest[-1])
        return weight


class OptimizerStep(_UpdateInPlace):
    """An optimizer counts its steps, and so has the key that a bfloat16 weight needs to be rounded at random."""

    bfloat16_inputs = (0,)


def apply_step(
    name: str,
    rule: Rule,
    inputs: dict[str, Any],
    options: dict[str, Any],
    shared: tuple[Any, ...],
    own: Sequence[float],
    common: Any,
    rate_factor: float = 1.0,
) -> Any:
    """Apply the step called `name`. `own` are the rule's hyperparameters after the four that all share."""
    wd, rescale, clip, lazy = shared
    options |= {"wd": wd, "rescale_grad": rescale, "clip_grad" if rule is update_rules.ftml else "clip_gradient": clip}
    if lazy != _LAZY_BY_DEFAULT.get(rule, True):
        options["lazy_update"] = lazy  # saved only if needed, since MXNet does not know it for every step
    given = (options.get("lr", 1.0), wd, rescale, -1.0 if clip is None else clip, *own, 0.0, 0.0, 0.0, 0.0)
    hyper = [value if type(value) is float else as_float(value, f"each hyperparameter of {name}") for value in given]
    hyper[0] *= rate_factor
    weight, mode = inputs["weight"], local.mode
    in_place = isinstance(weight, Array) and common.get("out") is weight and len(common) == 1 and mode.builder is None
    op = (_UpdateInPlace if in_place else Update)(
        name=name,
        rule=rule,
        state_names=tuple(inputs)[2:],
        lazy=None if lazy is None else as_bool(lazy, "lazy_update"),
        hyper=tuple(hyper[: update_rules.HYPERPARAMETERS]),
        options=options,
    )
    recording = mode.recording
    try:
        mode.recording = recording and "out" not in common  # a step that is stored is never part of the graph
        if not in_place:
            return apply(op, list(inputs.values()), common)
        view(op, *inputs.values())
        return weight
    finally:
        mode.recording = recording


@builds("sgd_update")
def sgd_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    lr: float = OMITTED,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
    **common: Unpack[Common],
) -> T:
    """`w -= lr * (g + wd * w)`, where `g` is the rescaled and clipped gradient."""
    inputs = {"weight": weight, "grad": grad}
    options = {"lr": lr}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step("sgd_update", update_rules.sgd, inputs, options, shared, [], common)


@builds("sgd_mom_update")
def sgd_mom_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mom: T = OMITTED,
    lr: float = OMITTED,
    momentum: float = 0.0,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
    **common: Unpack[Common],
) -> T:
    """`mom = momentum * mom - lr * (g + wd * w)`; `w += mom`."""
    inputs = {"weight": weight, "grad": grad, "mom": mom}
    options = {"lr": lr, "momentum": momentum}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step("sgd_mom_update", update_rules.sgd_momentum, inputs, options, shared, [momentum], common)


@builds("nag_mom_update")
def nag_mom_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mom: T = OMITTED,
    lr: float = OMITTED,
    momentum: float = 0.0,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = False,
    **common: Unpack[Common],
) -> T:
    """`sgd_mom_update` with Nesterov's look-ahead."""
    inputs = {"weight": weight, "grad": grad, "mom": mom}
    options = {"lr": lr, "momentum": momentum}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step("nag_mom_update", update_rules.nesterov, inputs, options, shared, [momentum], common)


@builds("adam_update")
def adam_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mean: T = OMITTED,
    var: T = OMITTED,
    lr: float = OMITTED,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
    **common: Unpack[Common],
) -> T:
    """An Adam step. The bias correction is the caller's, and goes into `lr`."""
    inputs = {"weight": weight, "grad": grad, "mean": mean, "var": var}
    options = {"lr": lr, "beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step(
        "adam_update", update_rules.adam, inputs, options, shared, [1 - beta1, 1 - beta2, epsilon], common
    )


@builds("ftrl_update")
def ftrl_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    z: T = OMITTED,
    n: T = OMITTED,
    lr: float = OMITTED,
    lamda1: float = 0.01,
    beta: float = 1.0,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool | None = None,
    **common: Unpack[Common],
) -> T:
    """An FTRL-Proximal step. By default it is lazy only for a row-sparse weight."""
    inputs = {"weight": weight, "grad": grad, "z": z, "n": n}
    options = {"lr": lr, "lamda1": lamda1, "beta": beta}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step("ftrl_update", update_rules.ftrl, inputs, options, shared, [lamda1, beta], common)


@builds("_sparse_adagrad_update")
def adagrad_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    history: T = OMITTED,
    lr: float = OMITTED,
    epsilon: float = 1e-07,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
    **common: Unpack[Common],
) -> T:
    """`history += g * g`; `w -= lr * (g / sqrt(history + epsilon) + wd * w)`."""
    inputs = {"weight": weight, "grad": grad, "history": history}
    options = {"lr": lr, "epsilon": epsilon}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step("_sparse_adagrad_update", update_rules.adagrad, inputs, options, shared, [epsilon], common)


@builds("_contrib_group_adagrad_update")
def group_adagrad_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    history: T = OMITTED,
    lr: float = OMITTED,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    epsilon: float = 1e-05,
    wd: float = 0.0,
    lazy_update: bool = True,
    **common: Unpack[Common],
) -> T:
    """AdaGrad with one element of `history` for each row, which grows by the mean of `g * g`."""
    inputs = {"weight": weight, "grad": grad, "history": history}
    options = {"lr": lr, "epsilon": epsilon}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step(
        "_contrib_group_adagrad_update", update_rules.row_adagrad, inputs, options, shared, [epsilon], common
    )


@builds("rmsprop_update")
def rmsprop_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    n: T = OMITTED,
    lr: float = OMITTED,
    gamma1: float = 0.95,
    epsilon: float = 1e-08,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    clip_weights: float = -1.0,
    lazy_update: bool = False,
    **common: Unpack[Common],
) -> T:
    """An RMSProp step. A positive `clip_weights` limits the new weight."""
    inputs = {"weight": weight, "grad": grad, "n": n}
    options = {"lr": lr, "gamma1": gamma1, "epsilon": epsilon, "clip_weights": clip_weights}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step(
        "rmsprop_update", update_rules.rmsprop, inputs, options, shared, [gamma1, epsilon, clip_weights], common
    )


@builds("rmspropalex_update")
def rmspropalex_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    n: T = OMITTED,
    g: T = OMITTED,
    delta: T = OMITTED,
    lr: float = OMITTED,
    gamma1: float = 0.95,
    gamma2: float = 0.9,
    epsilon: float = 1e-08,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    clip_weights: float = -1.0,
    lazy_update: bool = False,
    **common: Unpack[Common],
) -> T:
    """A centred RMSProp step with momentum `gamma2`."""
    inputs = {"weight": weight, "grad": grad, "n": n, "g": g, "delta": delta}
    options = {"lr": lr, "gamma1": gamma1, "gamma2": gamma2, "epsilon": epsilon, "clip_weights": clip_weights}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step(
        "rmspropalex_update",
        update_rules.rmsprop_centered,
        inputs,
        options,
        shared,
        [gamma1, epsilon, clip_weights, gamma2],
        common,
    )


@builds("_adadelta_update")
def adadelta_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    acc_g: T = OMITTED,
    acc_delta: T = OMITTED,
    rho: float = 0.9,
    epsilon: float = 1e-05,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = False,
    **common: Unpack[Common],
) -> T:
    """An AdaDelta step, which has no learning rate."""
    inputs = {"weight": weight, "grad": grad, "acc_g": acc_g, "acc_delta": acc_delta}
    options = {"rho": rho, "epsilon": epsilon}
    shared = wd, rescale_grad, clip_gradient, lazy_update
    return apply_step("_adadelta_update", update_rules.adadelta, inputs, options, shared, [rho, epsilon], common)


OPERATORS.update({name: Update for name, builder in BUILDERS.items() if builder.__module__ == __name__})
