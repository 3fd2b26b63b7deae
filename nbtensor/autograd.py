"""Automatic differentiation. Recording and training are two independent flags of each thread."""

from collections.abc import Sequence
from typing import Any, NoReturn

from nbtensor.core.arguments import as_choice
from nbtensor.core.array import Array, Hollow, Tensor, alias, check_fits, leaf_of
from nbtensor.core.dispatch import record as record_call
from nbtensor.core.errors import InvalidArgument, MXNetError, NeedsValues, WrongType
from nbtensor.core.graph import Entry, Leaf
from nbtensor.core.modes import Scope, local
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.core.step import Step
from nbtensor.core.writes import last_write, memory_id, shares_memory
from nbtensor.engine.gradient_buffers import GRAD_REQS
from nbtensor.engine.gradients import backpropagate, free
from nbtensor.engine.tape import array_list, backward, record_with, seeds
from nbtensor.missing import explain_missing
from nbtensor.ndarray.dense_array import NDArray
from nbtensor.operators.shape.creation import filled_gradients, zeros_of

__all__ = [
    "Function",
    "backward",
    "grad",
    "is_recording",
    "is_training",
    "mark_variables",
    "pause",
    "predict_mode",
    "record",
    "set_recording",
    "set_training",
    "train_mode",
]


def is_recording() -> bool:
    """Whether this thread is recording operators for differentiation."""
    return local.mode.recording


def is_training() -> bool:
    """Whether operators such as Dropout and BatchNorm behave as in training in this thread."""
    return local.mode.training


def set_recording(is_recording: bool) -> bool:
    """Turn recording on or off, and return the previous setting."""
    previous, local.mode.recording = local.mode.recording, bool(is_recording)
    return previous


def set_training(train_mode: bool) -> bool:
    """Turn training behaviour on or off, and return the previous setting."""
    previous, local.mode.training = local.mode.training, bool(train_mode)
    return previous


def record(train_mode: bool = True) -> Scope:
    """A `with` block that records, by default with training behaviour."""
    return Scope(True, bool(train_mode))


def pause(train_mode: bool = False) -> Scope:
    """A `with` block that does not record, so that its results are constants."""
    return Scope(False, bool(train_mode))


def train_mode() -> Scope:
    """A `with` block with training behaviour. It leaves recording as it is."""
    return Scope(None, True)


def predict_mode() -> Scope:
    """A `with` block without training behaviour. It leaves recording as it is."""
    return Scope(None, False)


def mark_variables(
    variables: NDArray | Sequence[NDArray],
    gradients: NDArray | Sequence[NDArray],
    grad_reqs: str | Sequence[str] = "write",
) -> None:
    """Make `backward` write (`write`), add (`add`) or not store (`null`) each variable's gradient in a buffer."""
    arrays, buffers = array_list(variables, "variables"), array_list(gradients, "gradients")
    requests = [grad_reqs] * len(arrays) if isinstance(grad_reqs, str) else list(grad_reqs)
    if not len(arrays) == len(buffers) == len(requests):
        raise InvalidArgument(f"got {len(arrays)} variables, {len(buffers)} gradients and {len(requests)} grad_reqs")
    for position, (array, buffer, request) in enumerate(zip(arrays, buffers, requests, strict=True)):
        as_choice(request, "grad_req", GRAD_REQS)
        check_fits(buffer, array, f"gradient buffer {position}")
    for array, buffer, request in zip(arrays, buffers, requests, strict=True):
        array._entry = Leaf(buffer, request), 0


def _in_graph_of(variables: list[NDArray], gradient: NDArray) -> NDArray:
    """`gradient`, made to depend on every variable, so that differentiating it gives zeros rather than nothing."""
    leaves, result = [array for array in variables if leaf_of(array)], alias(gradient, None)
    record_with(lambda grad: [grad, *[None] * len(leaves)], [gradient, *leaves], result)
    return result


def grad(
    heads: NDArray | Sequence[NDArray],
    variables: NDArray | Sequence[NDArray],
    head_grads: NDArray | Sequence[NDArray | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> list[Any]:
    """Return the gradients of `heads` for `variables`, leaving their gradient buffers alone.

    With `create_graph` the results are recorded, and so can be differentiated in turn; it is
    also the default of `retain_graph`. As in MXNet, the result is a list even for one array.
    """
    arrays = array_list(variables, "variables")
    targets: dict[Entry, str | None] = {}
    for position, array in enumerate(arrays):
        if array._entry is None:
            raise InvalidArgument(f"variable {position} is not in a recorded graph; call attach_grad before recording")
        if array._entry[0] in getattr(local.mode.builder, "bypassed", ()):
            raise NeedsValues("it asks for the gradient of a function of a table that it looks rows up in")
        leaf = leaf_of(array)
        targets[array._entry] = leaf.grad.stype if leaf else array.stype
    with Scope(bool(create_graph), bool(train_mode)):
        entries, given = seeds(heads, head_grads)
        found, nodes = backpropagate(entries, given, targets)
        results, taken = [], {memory_id(array) for array in given}
        for array in arrays:
            result = found[array._entry] if array._entry in found else zeros_of(array._spec.for_gradient())
            results.append(result.copy() if memory_id(result) in taken else result)
            taken.add(memory_id(result))
        if create_graph and local.mode.builder is None:
            results = [_in_graph_of(arrays, result) for result in results]
    if not (create_graph if retain_graph is None else retain_graph):
        free(nodes)
    return results


class Function:
    """An operator with a gradient of your own: define `forward` and `backward` on NDArrays.

    Use a new instance for each call. `backward` gets a gradient for each output (zeros for an
    unused one) and returns one for each input.
    """

    saved_tensors: tuple[Any, ...] = ()
    _was_recorded = False

    def save_for_backward(self, *args: Any) -> None:
        """Keep `args` as `saved_tensors`."""
        self.saved_tensors = args

    def forward(self, *inputs: Any) -> Any:
        """Compute the output, or a tuple of outputs."""
        raise NotImplementedError

    def backward(self, *output_grads: Any) -> Any:
        """Compute the gradient of the input, or a tuple with one for each input."""
        raise NotImplementedError

    def __call__(self, *inputs: NDArray) -> Any:
        arrays = array_list(inputs, f"the inputs of {type(self).__name__}")
        if local.mode.builder is not None:
            raise MXNetError(f"{type(self).__name__} runs Python code, so it cannot be part of a hybridized block")
        if self._was_recorded:
            raise MXNetError(f"this {type(self).__name__} already holds a recorded call; use a new instance")
        given = dict(vars(self))
        with Scope(False, None):
            result = self.forward(*inputs)
        if not local.mode.recording:
            return result
        outputs = array_list(result, f"the outputs of {type(self).__name__}.forward")
        outputs = [out.copy() if any(shares_memory(out, x) for x in arrays) else out for out in outputs]
        outputs = [alias(out, None) for out in outputs]
        saved = [(array, last_write(array)) for array in self.saved_tensors if isinstance(array, Array)]
        plan = Plan([array._spec for array in arrays], [out._spec for out in outputs], True)
        kept = {name: value for name, value in vars(self).items() if value is not given.get(name)}
        record_call(_FunctionCall(function=self, saved=saved, kept=kept), plan, arrays, outputs)
        self._was_recorded = True
        return outputs[0] if isinstance(result, Array) else type(result)(outputs)


class _FunctionCall(Op):
    function: Function
    saved: list[tuple[Array, int]]
    # The attributes that `forward` set, `saved_tensors` among them.
    kept: dict[str, Any]

    def _with_history(self, value: Any, known: list[Tensor], inputs: Sequence[Tensor]) -> Any:
        """What `forward` kept, for a recorded `backward`. Only its `known` inputs and outputs have a history."""
        if type(value) in (list, tuple):
            return type(value)([self._with_history(item, known, inputs) for item in value])
        if not isinstance(value, NDArray) or value._spec.is_mask or value._spec.dtype.kind != "f":
            return value
        for array in known:
            if shares_memory(array, value) and array.size == value.size:
                return array.reshape(value.shape) if array.shape != value.shape else array

        def refuse(grad: Tensor) -> NoReturn:
            raise MXNetError(
                f"the gradient of {type(self.function).__name__}.backward needs that of an array which forward "
                "computed without recording; compute it in backward from the saved inputs, or detach it there"
            )

        record_with(refuse, inputs, derived := alias(value, None))
        return derived

    def gradient(self, step: Step, grads: list[Tensor | None], *inputs: Tensor) -> list[Tensor | None]:
        name = f"{type(self.function).__name__}.backward"
        if any(last_write(array) != time for array, time in self.saved):
            raise MXNetError(f"an array saved for {name} was modified in place after the forward pass")
        if local.mode.recording:
            outputs = [step.result(index) for index in range(len(grads))]
            known = [array for array in (*inputs, *outputs) if not isinstance(array, Hollow)]
            for attribute, value in self.kept.items():
                setattr(self.function, attribute, self._with_history(value, known, inputs))
        # User code may write to what it is given, and may keep what it returns.
        result = self.function.backward(*[grad.copy() for grad in filled_gradients(step, grads)])
        results = list(result) if isinstance(result, list | tuple) else [result]
        if len(results) != len(inputs):
            raise InvalidArgument(f"{name} returned {len(results)} gradients for {len(inputs)} inputs")
        for position, (part, array) in enumerate(zip(results, inputs, strict=True)):
            if part is not None and not isinstance(part, Array):
                raise WrongType(f"{name} must return NDArrays, not {type(part).__name__}")
            if part is not None and step.needs[position]:
                check_fits(part, array, f"gradient {position} from {name}")
        return [None if part is None else part.copy() for part in results]


explain_missing(__name__)
