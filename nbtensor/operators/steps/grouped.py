"""Steps of several weights in one call, with float32 master copies, or with hyperparameters that are arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

from nbtensor.core import storage
from nbtensor.core.arguments import FLOAT32, DType, Shape, as_float, as_items
from nbtensor.core.array import Array, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import Scope, local
from nbtensor.core.op import ANY, SPARSE, Op, PartialShape, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec, common_shape, one_dtype, require_float
from nbtensor.core.step import Step
from nbtensor.core.storage import RowSparse, Storage
from nbtensor.operators.elementwise.pointwise import Rule, unify
from nbtensor.operators.nn.multicast import numbered_outputs
from nbtensor.operators.update_pieces import dense_pieces, has_half_state
from nbtensor.operators.updates import Update
from nbtensor_ops.backend import Buffer
from nbtensor_ops.update_rules import HYPERPARAMETERS

MASTER = "weight32"
# The inputs that hold a hyperparameter for each weight, and its place among those of `update_rules`.
_PLACES = {"lrs": 0, "wds": 1, "rescale_grad": 2}
# The inputs that hold one number each.
_NUMBERS = ("rescale_grad", "r1", "r2")

Hyper = Sequence[float]


class Layout(NamedTuple):
    """The names of each weight's inputs, itself and its gradient first, and of those that follow them all."""

    each: tuple[str, ...]
    shared: tuple[str, ...] = ()


class Group(NamedTuple):
    """What belongs to one weight: specs, dtypes, shapes or storage."""

    weight: Any
    grad: Any
    states: list[Any]
    master: Any  # None if the weight itself is stepped
    numbers: dict[str, Any]

    @property
    def tables(self) -> list[Any]:
        """What the rule steps."""
        return [self.weight if self.master is None else self.master, *self.states]


class GroupedStep(Op):
    """One step of `rule` on each weight, giving the new ones. If `in_place` it writes them, and gives nothing."""

    gives_weights: ClassVar[bool] = True
    name: str
    rule: Rule
    layout: Layout
    lazy: bool
    in_place: bool
    hypers: tuple[Hyper, ...]
    options: Any

    def __post_init__(self) -> None:
        each, count = self.layout.each, len(self.hypers)
        self.key, self.varying = (type(self), self.name, count, self.lazy, self.in_place), (self.hypers,)
        self._states = [at for at, role in enumerate(each) if at > 1 and role not in (MASTER, *_NUMBERS)]
        names = each if count == 1 else [f"{role}_{index}" for index in range(count) for role in each]
        writes = [index * len(each) + at for index in range(count) for at in self._written()]
        self.__dict__.update(input_names=(*names, *self.layout.shared), writes=tuple(writes))
        self._single: Update = cached_op(
            Update, name=self.name, rule=self.rule, state_names=tuple(each[at] for at in self._states),
            lazy=self.lazy, hyper=(), options=None,
        )  # fmt: skip

    def _written(self) -> list[int]:
        """Which of each weight's inputs change."""
        masters = [at for at, role in enumerate(self.layout.each) if role == MASTER]
        return [0] * self.in_place + self._states + masters

    def _groups(self, inputs: Sequence[Any]) -> list[Group]:
        each, shared = self.layout
        end, groups = len(inputs) - len(shared), []
        for start in range(0, end, len(each)):
            own = inputs[start : start + len(each)]
            named = dict(zip((*each, *shared), (*own, *inputs[end:]), strict=True))
            numbers = {role: value for role, value in named.items() if role in _PLACES or role in _NUMBERS}
            groups.append(Group(own[0], own[1], [own[at] for at in self._states], named.get(MASTER), numbers))
        return groups

    def attributes(self) -> dict[str, Any]:
        return dict(self.options)

    def output_names(self) -> tuple[str, ...]:
        return numbered_outputs(len(self.hypers))

    def infer_shape(self, *inputs: Spec) -> list[Shape]:
        groups = self._groups(inputs)
        for group in groups:
            common_shape((group.weight, *group.tables))
            self._single.infer_shape(group.tables[0], group.grad, *group.states)
            if group.master is not None and not group.weight.stype == group.master.stype == DENSE:
                raise InvalidArgument(f"a weight and its {MASTER} must be dense")
            if not self.in_place and group.weight.stype != inputs[0].stype:
                raise InvalidArgument("weights of several storage types must be stepped in place, with out")
            for role, spec in group.numbers.items():
                size = 1 if role in _NUMBERS else len(groups)
                if spec.size != size or spec.stype != DENSE:
                    raise InvalidArgument(
                        f"{role} must be a dense array of size {size}, but has the shape {spec.shape}"
                    )
        return [] if self.in_place else [group.weight.shape for group in groups]

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        for group, output in zip(self._groups(range(len(inputs))), outputs, strict=True):
            alike = {group.weight, group.grad, *group.tables}
            shape = unify(output, *[inputs[at] for at in alike])
            for at in alike:
                inputs[at] = shape
            for role, at in group.numbers.items():
                inputs[at] = inputs[at] or (1 if role in _NUMBERS else len(outputs),)

    def infer_dtype(self, *inputs: DType) -> list[DType]:
        groups = self._groups(inputs)
        for group in groups:
            if group.master is None:
                self._single.infer_dtype(group.weight, group.grad, *group.states)
                continue
            if any(dtype != FLOAT32 for dtype in group.tables):
                raise InvalidArgument(f"{MASTER} and the states must be float32")
            require_float(group.weight if group.grad == FLOAT32 else one_dtype([group.weight, group.grad]))
        return [] if self.in_place else [group.weight for group in groups]

    def complete_dtypes(self, inputs: list[DType | None]) -> None:
        for group in self._groups(range(len(inputs))):
            alike = [group.weight, group.grad, *(group.states if group.master is None else ())]
            known = next(filter(None, [inputs[at] for at in alike]), None)
            for at in (*alike, *group.tables, *group.numbers.values()):
                inputs[at] = inputs[at] or (known if at in alike else FLOAT32)

    def gradient(self, step: Step, grad: Tensor, *inputs: Tensor) -> NoReturn:
        self._single.gradient(step, grad, *inputs)

    def written_rows(self, *inputs: Storage) -> Buffer | None:
        return self._single.written_rows(*inputs) if len(self.hypers) == 1 else None

    def _completed(self, backend: Backend, group: Group, hyper: Hyper) -> Hyper:
        """The numbers of a weight's step, once the arrays can be read."""
        return hyper

    def _apply_rule(self, backend: Backend, grad: Storage, tables: Sequence[Storage], hyper: Hyper) -> None:
        for rows, values, buffers in dense_pieces(backend, grad, tables, self._single.is_lazy(tables[0])):
            self._single.launch(backend, rows, values, buffers, hyper)

    def _step(self, backend: Backend, group: Group, hyper: Hyper) -> None:
        self._apply_rule(backend, group.grad, group.tables, hyper)
        if group.master is None:
            return
        if self.lazy and type(group.grad) is RowSparse:
            rows = group.grad.indices
            backend.put_rows(
                group.weight, rows, backend.cast(backend.gather_rows(group.master, rows), group.weight.dtype)
            )
        else:
            backend.assign(group.weight, backend.cast(group.master, group.weight.dtype))

    def _in_float32(self, backend: Backend, group: Group) -> Group:
        """`group` with the gradient that its master needs."""
        values = storage.values_of(group.grad)
        if group.master is None or values.dtype == FLOAT32:
            return group
        return group._replace(grad=storage.with_values(group.grad, backend.cast(values, FLOAT32)))

    def _read_hypers(self, backend: Backend, arrays: Mapping[str, Buffer], hypers: Sequence[Hyper]) -> Sequence[Hyper]:
        """`hypers` with the numbers in `arrays`. There are none if `rescale_grad` has the step skipped."""
        filled = [list(hyper) for hyper in hypers]
        for role in self.layout.shared:
            numbers = backend.to_host(arrays[role]).ravel().tolist()
            if role == "rescale_grad":
                if not 0 < abs(numbers[0]) < math.inf:
                    return []
                numbers *= len(filled)
            for hyper, number in zip(filled, numbers, strict=True):
                hyper[_PLACES[role]] = float(number)
        return filled

    @kernel(SPARSE, ANY, ..., gives=SPARSE)
    @kernel(DENSE, ANY, ...)
    def steps(self, plan: Plan, *arguments: Any) -> list[Storage]:
        backend, groups = plan.backend, self._groups(arguments[:-1])
        if not self.in_place:
            groups = [group._replace(weight=storage.copy(backend, group.weight)) for group in groups]
        hypers = self._read_hypers(backend, groups[0].numbers, arguments[-1])
        for group, hyper in zip(groups[1:], hypers[1:], strict=False):
            if has_half_state(group.tables):  # such a step may be refused, which must come before any other is taken
                copies = [storage.copy(backend, table) for table in group.tables]
                self._apply_rule(backend, group.grad, copies, hyper[:HYPERPARAMETERS])
        for group, hyper in zip(groups, hypers, strict=False):
            wide = self._in_float32(backend, group)
            self._step(backend, wide, self._completed(backend, wide, hyper))
        return [] if self.in_place else [group.weight for group in groups]


def for_each_weight(name: str, what: str, values: Any, count: int) -> tuple[float, ...]:
    """A list that must have a number for each weight."""
    items = as_items(values.asnumpy() if isinstance(values, Tensor) else values)
    if values is None or len(items) != count:
        raise InvalidArgument(f"{name}: {what} must have a number for each of the {count} weights")
    return tuple([as_float(item, f"each of the {what} of {name}") for item in items])


def interleaved(name: str, size: int, **lists: Sequence[Tensor]) -> list[Tensor]:
    """The arrays of the first weight, then those of the second, and so on. `size` is their number, or else 0."""
    lengths = {role: len(arrays) for role, arrays in lists.items()}
    if {*lengths.values()} != {size or lengths["weights"] or 1}:
        raise InvalidArgument(f"{name}: needs {size or 'equally many'} arrays in each list, but got {lengths}")
    return [array for group in zip(*lists.values(), strict=True) for array in group]


def apply_grouped(
    kind: type[GroupedStep],
    name: str,
    rule: Rule,
    layout: Layout,
    inputs: Sequence[Any],
    hypers: Sequence[Sequence[Any]],
    options: Mapping[str, Any],
    common: Any,
    lazy: bool = False,
) -> Any:
    """Apply the step called `name`, with the hyperparameters of `update_rules` for each weight, less trailing zeros."""
    out, width, what = common.get("out"), len(layout.each), f"each hyperparameter of {name}"
    weights, targets = inputs[: len(hypers) * width : width], out if isinstance(out, list | tuple) else [out]
    in_place = (
        kind.gives_weights
        and local.mode.builder is None
        and common.keys() <= {"out", "name"}
        and all(isinstance(weight, Array) for weight in weights)
        and [*map(id, targets)] == [*map(id, weights)]
    )
    numbers = [(*[as_float(x, what) for x in hyper], *[0.0] * (HYPERPARAMETERS - len(hyper))) for hyper in hypers]
    op = kind(name=name, rule=rule, layout=layout, lazy=lazy, in_place=in_place, hypers=(*numbers,), options=options)
    with Scope(None if out is None else False, None):  # a step that is stored is never part of the graph
        result = apply(op, inputs, None if in_place else common)
    return out if in_place else result


def limit(bound: float | None) -> float:
    """A bound such as `clip_gradient`, with -1 for none."""
    return -1.0 if bound is None else bound
