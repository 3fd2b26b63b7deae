"""The operator that runs a user's Python code. `nbtensor.operator` has the classes that users derive from."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor.core import storage
from nbtensor.core.arguments import FLOAT32, DType, Shape, as_dtype, as_shape
from nbtensor.core.array import Tensor, Value, wrap
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.modes import local
from nbtensor.core.op import KernelEntry, Op, PartialShape, builds
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, STYPES, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import Storage
from nbtensor.operators.shape.creation import zeros_of

# What `operator.register` has been given, by `op_type`.
PROPERTIES: dict[str, Callable[..., Any]] = {}


class _Carrier(np.ndarray[Any, Any]):
    """The empty, hidden output that takes the user's operator, with all it has kept, from forward to backward."""

    operator: Any


class _Hooked(KernelEntry):
    """A kernel whose storage types are whatever the user's hooks say."""

    def match(self, op: Any, specs: Sequence[Spec]) -> tuple[str, ...] | None:
        return op.output_stypes([spec.stype for spec in specs])


@contextlib.contextmanager
def _user_code(is_train: bool | None = None) -> Iterator[None]:
    """Operators run at once and unrecorded, and share no work with the graph around them."""
    mode = local.mode
    outer = mode.builder, mode.recording, mode.training, mode.shared
    try:
        mode.builder, mode.recording, mode.shared = None, False, None
        mode.training = mode.training if is_train is None else is_train
        yield
    finally:
        mode.builder, mode.recording, mode.training, mode.shared = outer


def _new_arrays(plan: Plan, specs: Sequence[Spec]) -> list[Tensor]:
    return [wrap(storage.zeros(plan.backend, spec.shape, spec.dtype, spec.stype), spec) for spec in specs]


def _checked_stypes(stypes: Sequence[str], hook: str) -> tuple[str, ...]:
    """The storage types that a hook gave. One that it left undecided is dense."""
    if any(stype not in (*STYPES, "undefined") for stype in stypes):
        raise InvalidArgument(f"{hook} gave {list(stypes)}, but storage types are {', '.join(STYPES)}")
    return tuple(DENSE if stype == "undefined" else stype for stype in stypes)


def _forward(plan: Plan, *arguments: Any) -> list[Storage]:
    """Run the user's `forward`. Plans are shared, so the operator of this very call comes last in `arguments`."""
    *data, op = arguments
    inputs, outputs = list(map(wrap, data, plan.inputs)), _new_arrays(plan, plan.outputs[:-1])
    carrier, count = _Carrier((0,), FLOAT32), op.argument_count
    with _user_code(op.training):
        carrier.operator = op._operator(plan)
        carrier.operator.forward(
            is_train=op.training,
            req=["write"] * len(outputs),
            in_data=inputs[:count],
            out_data=list(outputs),
            aux=inputs[count:],
        )
    return [*[out._data for out in outputs], carrier]


class Custom(Op):
    """See `custom`. With `instances`, one operator of the user's serves every call with the same specs."""

    name = "Custom"
    op_type: str
    options: tuple[tuple[str, str], ...]
    prop: Any
    instances: dict[Any, Any] | None = None
    training: bool = False

    def __post_init__(self) -> None:
        self.key = Custom, type(self.prop), self.op_type, self.options
        arguments, states = self.prop.list_arguments(), self.prop.list_auxiliary_states()
        self.argument_count, self._outputs = len(arguments), tuple(self.prop.list_outputs())
        self.__dict__["input_names"] = (*arguments, *states)
        self.__dict__["writes"] = tuple(range(len(arguments), len(self.input_names)))

    @property
    def varying(self) -> tuple[Any, ...]:  # type: ignore[override]  # stored, it would be a reference cycle
        return (self,)

    def attributes(self) -> dict[str, Any]:
        return {"op_type": self.op_type, **dict(self.options)}

    def output_names(self) -> tuple[str, ...]:
        return self._outputs

    def call_hook(self, hook: str, *arguments: Any) -> Any:
        """Call an inference method of the user's, which refuses inputs by raising anything."""
        try:
            with _user_code():
                return getattr(self.prop, hook)(*arguments)
        except Exception as error:
            raise InvalidArgument(f"{hook} of {self.op_type!r} raised {type(error).__name__}: {error}") from error

    def _inferred(self, hook: str, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """What a hook says of the inputs, auxiliary states included, and of the outputs."""
        result = self.call_hook(hook, list(inputs[: self.argument_count]))
        counts = [self.argument_count, len(self._outputs), len(self.writes)]
        parts = [list(part) for part in result] if isinstance(result, list | tuple) else []
        parts += [[]] * (len(parts) == 2)
        if list(map(len, parts)) != counts:
            wanted = "lists for {} arguments, {} outputs and {} auxiliary states".format(*counts)
            raise InvalidArgument(f"{hook} of {self.op_type!r} must return {wanted}, not {result!r}")
        return parts[0] + parts[2], parts[1]

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if inputs and inputs[0] is not None and 0 not in inputs[0]:
            try:
                found, results = self._inferred("infer_shape", [list(shape or ()) for shape in inputs])
            except InvalidArgument:
                if None not in inputs[: self.argument_count]:
                    raise
                return  # it may need a shape that is still to come
            inputs[:], outputs[:] = ([as_shape(shape) or None for shape in part] for part in (found, results))

    def complete_dtypes(self, inputs: list[DType | None]) -> None:
        if inputs and inputs[0] is not None:
            found, _ = self._inferred("infer_type", [(dtype or inputs[0]).type for dtype in inputs])
            inputs[:] = map(as_dtype, found)

    def infer_dtype(self, *inputs: DType) -> list[DType]:
        return [*map(as_dtype, self._inferred("infer_type", [dtype.type for dtype in inputs])[1]), FLOAT32]

    def infer_shape(self, *inputs: Spec) -> list[Shape]:
        wanted, shapes = self._inferred("infer_shape", [list(spec.shape) for spec in inputs])
        for name, spec, shape in zip(self.input_names, inputs, wanted, strict=True):
            if as_shape(shape) != spec.shape:
                raise InvalidArgument(f"{self.op_type!r} needs {name} of shape {tuple(shape)}, not {spec.shape}")
        return [*map(as_shape, shapes), (0,)]

    def output_stypes(self, stypes: list[str]) -> tuple[str, ...] | None:
        """None if the hook asks for other storage types, which makes the call fall back on dense copies."""
        wanted, outputs = self._inferred("infer_storage_type", stypes)
        if wanted[: self.argument_count] != stypes[: self.argument_count]:
            return None
        return (*_checked_stypes(outputs, "infer_storage_type"), DENSE)

    def _operator(self, plan: Plan) -> Any:
        instances = {} if self.instances is None else self.instances
        key = tuple([(x.shape, x.dtype, x.stype) for x in plan.inputs])  # equal specs need not be one object
        if key not in instances:
            shapes, dtypes = [list(x.shape) for x in plan.inputs], [x.dtype.type for x in plan.inputs]
            count = self.argument_count
            instances[key] = self.prop.create_operator(plan.spec.ctx, shapes[:count], dtypes[:count])
        return instances[key]

    def python(self, plan: Plan, *specs: Spec) -> Callable[..., list[Storage]]:
        """The kernel. It does not hold this operator, since a cached plan would keep the user's arrays alive."""
        return functools.partial(_forward, plan)

    kernels = (_Hooked(python, (), DENSE, None, True),)

    def gradient(self, step: Step, grads: list[Tensor | None], *inputs: Tensor) -> Sequence[Tensor | None]:
        count, (*outputs, carrier) = self.argument_count, map(step.result, range(len(grads)))
        heads = [
            zeros_of(out) if grad is None or not self.prop.need_top_grad_ else grad
            for grad, out in zip(grads, outputs, strict=False)
        ]
        stypes = [[x.stype for x in part] for part in (heads, inputs[:count], outputs, inputs[count:])]
        result = self.call_hook("infer_storage_type_backward", *stypes[:3], [DENSE] * count, stypes[3])
        if not isinstance(result, list | tuple) or [*map(len, result[:4])] != [len(heads), count, len(heads), count]:
            raise InvalidArgument(f"infer_storage_type_backward of {self.op_type!r} must return lists like its own")
        head_stypes = _checked_stypes(result[0], "infer_storage_type_backward")
        heads = [x if x.stype == stype else x.tostype(stype) for x, stype in zip(heads, head_stypes, strict=True)]
        backward = _CustomBackward(
            source=self.key,
            grad_stypes=_checked_stypes(result[3], "infer_storage_type_backward"),
            requests=tuple(["write" if needed else "null" for needed in step.needs[:count]]),
            output_count=len(outputs),
            is_train=self.training,
        )
        results = apply(backward, [*heads, *outputs, *inputs, carrier])
        return [*(results if isinstance(results, list) else [results]), *[None] * (len(inputs) - count)]


class _CustomBackward(Op):
    """Takes the head gradients, the outputs, the inputs and the carrier, and gives each argument's gradient."""

    name = "_backward_Custom"
    source: Any
    grad_stypes: tuple[str, ...]
    requests: tuple[str, ...]
    output_count: int
    is_train: bool

    def output_names(self) -> tuple[str, ...]:
        return tuple(f"grad{position}" for position in range(len(self.requests)))

    def infer_shape(self, *specs: Spec) -> list[Shape]:
        return [spec.shape for spec in specs[2 * self.output_count :][: len(self.requests)]]

    def infer_dtype(self, *inputs: DType) -> list[DType]:
        return list(inputs[2 * self.output_count :][: len(self.requests)])

    def output_stypes(self, stypes: list[str]) -> tuple[str, ...]:
        return self.grad_stypes

    def python(self, plan: Plan, *data: Any) -> list[Storage]:
        arrays, grads, count = (
            list(map(wrap, data[:-1], plan.inputs)),
            _new_arrays(plan, plan.outputs),
            self.output_count,
        )
        with _user_code(self.is_train):
            data[-1].operator.backward(
                req=list(self.requests),
                out_grad=[head.copy() for head in arrays[:count]],  # other gradients may share them
                in_data=arrays[2 * count :][: len(grads)],
                out_data=arrays[count : 2 * count],
                in_grad=list(grads),
                aux=arrays[2 * count + len(grads) :],
            )
        return [grad._data for grad in grads]

    kernels = (_Hooked(python, (), DENSE, None, False),)

    def gradient(self, step: Step, grad: Any, *inputs: Tensor) -> Sequence[Tensor]:
        raise MXNetError("a Custom operator has no second derivative; autograd.Function can have one")


@builds("Custom")
def custom(*data: Any, op_type: str, name: str | None = None, attr: Any = None, out: Any = None, **kwargs: Any) -> Any:
    """Apply the operator that `operator.register(op_type)` defined.

    Inputs go by position or by the names that it lists. Other keywords reach its `CustomOpProp` as strings.
    """
    if op_type not in PROPERTIES:
        raise InvalidArgument(f"Custom: no operator is registered as {op_type!r}; call operator.register first")
    named = {key: value for key, value in kwargs.items() if isinstance(value, Value)}
    options = tuple(sorted((key, str(value)) for key, value in kwargs.items() if key not in named))
    try:
        prop = PROPERTIES[op_type](**dict(options))
    except TypeError as error:
        raise WrongType(f"Custom: {op_type!r} cannot take the arguments {dict(options)}: {error}") from error
    op = Custom(op_type=op_type, options=options, prop=prop)
    by_keyword = op.input_names[len(data) :]
    if len(data) > len(op.input_names) or named.keys() - set(by_keyword):
        given = f"{len(data)} by position and {list(named)} by name"
        raise InvalidArgument(f"Custom: {op_type!r} takes the inputs {list(op.input_names)}, but got {given}")
    return apply(op, [*data, *map(named.get, by_keyword)], {"name": name, "attr": attr, "out": out})
