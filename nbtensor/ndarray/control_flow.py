"""Loops, branches and masks that run as plain Python. `symbol.control_flow` has their forms for graphs."""

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core.arguments import as_int, resolve_axis
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.modes import refuse_tracing
from nbtensor.ndarray.dense_array import NDArray
from nbtensor.operators.shape.creation import zeros_of
from nbtensor.operators.shape.joining import split, stack


def _arrays_in(nested: Any, what: str) -> list[NDArray]:
    if isinstance(nested, list | tuple):
        return [array for item in nested for array in _arrays_in(item, what)]
    if not isinstance(nested, NDArray):
        raise WrongType(f"{what} must be an NDArray or nested lists of them, not {type(nested).__name__}")
    return [nested]


def nested_like(model: Any, arrays: Sequence[Any]) -> Any:
    """`arrays` in lists that are nested like those of `model`."""
    remaining = iter(arrays)

    def fill(part: Any) -> Any:
        return [fill(item) for item in part] if isinstance(part, list | tuple) else next(remaining)

    return fill(model)


def _stacked(steps: list[Any], length: int, caller: str) -> Any:
    """The outputs of all steps along a new first axis, which zeros fill up to `length`."""
    rows = [_arrays_in(step, f"{caller}: a step's output") for step in steps]
    if len({len(row) for row in rows}) > 1:
        raise InvalidArgument(f"{caller}: every step must give the same number of outputs")
    columns = [stack(*column, *[zeros_of(column[0])] * (length - len(rows))) for column in zip(*rows, strict=True)]
    return nested_like(steps[0], columns)


def foreach(body: Callable[[Any, Any], Any], data: Any, init_states: Any, name: str = "foreach") -> tuple[Any, Any]:
    """Call `output, states = body(row, states)` for each row of `data`. Returns the stacked outputs and last states.

    Each may be an array or nested lists of them. `name` is for error messages. `hybridize` unrolls the loop.
    """
    arrays = _arrays_in(data, f"{name}: data")
    lengths = {len(array) for array in arrays}
    if len(lengths) != 1 or 0 in lengths:
        raise InvalidArgument(f"{name}: data needs one length, above 0, but has {sorted(lengths)}")
    length, states, outputs = lengths.pop(), init_states, []
    # One split has one gradient, where each `array[step]` would have a gradient as large as the array.
    rows = [_arrays_in(split(array, length, axis=0, squeeze_axis=True), name) for array in arrays]
    for row in zip(*rows, strict=True):
        output, states = body(nested_like(data, row), states)
        outputs.append(output)
    return _stacked(outputs, length, name), states


def while_loop(
    cond: Callable[..., Any], func: Callable[..., Any], loop_vars: Any, max_iterations: int, name: str = "while_loop"
) -> tuple[Any, Any]:
    """Call `output, loop_vars = func(*loop_vars)` while `cond(*loop_vars)`. Returns the outputs and last `loop_vars`.

    The outputs are stacked into `max_iterations` rows, with zeros for the steps not taken. If none is, they are `[]`.
    """
    refuse_tracing("while_loop")
    limit, outputs = as_int(max_iterations, "max_iterations"), list[Any]()

    def arguments() -> Sequence[Any]:
        return loop_vars if isinstance(loop_vars, list | tuple) else [loop_vars]

    while len(outputs) < limit and cond(*arguments()):
        output, loop_vars = func(*arguments())
        outputs.append([] if output is None else output)
    return _stacked(outputs, limit, name) if outputs else [], loop_vars


def cond(pred: NDArray, then_func: Callable[[], Any], else_func: Callable[[], Any], name: str = "cond") -> Any:
    """`then_func()` if the one element of `pred` is not zero, else `else_func()`."""
    refuse_tracing(name)
    return then_func() if pred else else_func()


def boolean_mask(data: NDArray, index: NDArray, axis: int = 0, name: str = "boolean_mask") -> NDArray:
    """The slices of `data` along `axis` at which the vector `index` is not zero."""
    if not isinstance(data, NDArray) or not isinstance(index, NDArray):
        raise WrongType(f"{name}: data and index must be NDArrays")
    refuse_tracing("boolean_mask")
    axis = resolve_axis(as_int(axis, "axis"), data.ndim)
    if index.shape != (data.shape[axis],):
        raise InvalidArgument(f"{name}: the index must have shape {(data.shape[axis],)}, not {index.shape}")
    return data[(*[slice(None)] * axis, index.asnumpy().nonzero()[0])]
