"""The arithmetic of recurrent cells in ordinary operators, for arrays and symbols alike.

`i2h` and `h2h` are the projections of the input and of the old state, with the gates side by side on `axis`.
With a `prefix`, the nodes get the names that they have in MXNet.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

from nbtensor.core.array import T
from nbtensor.operators.elementwise.arithmetic import elemwise_add, elemwise_mul
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.nn import dense, layers
from nbtensor.operators.shape.creation import ones_like, zeros_like
from nbtensor.operators.shape.joining import split

# The name of an activation, or a function of one array or symbol.
Activation = str | Callable[..., Any]


class Update(NamedTuple, Generic[T]):
    """The new state, the activated gates, and an LSTM's new cell or what a GRU's reset gate scales."""

    state: T
    gates: tuple[T, ...] = ()
    memory: Any = None  # like `state`, where the cell has one


def named(prefix: str | None, name: str) -> dict[str, Any]:
    """The keyword that names a node, unless there is no prefix."""
    return {} if prefix is None else {"name": prefix + name}


def _activate(x: T, activation: Activation, **name: Any) -> T:
    return layers.activation(x, activation, **name) if isinstance(activation, str) else activation(x, **name)


def projections(x: T, state: T, parameters: Sequence[T], width: int, prefix: str | None) -> tuple[T, T]:
    """`i2h` and `h2h`, from the parameters: the weights of each, then their biases."""
    return (
        dense.fully_connected(x, parameters[0], parameters[2], width, **named(prefix, "i2h")),
        dense.fully_connected(state, parameters[1], parameters[3], width, **named(prefix, "h2h")),
    )


def plain(i2h: T, h2h: T, activation: Activation, prefix: str | None = None) -> Update[T]:
    """One step of an Elman cell."""
    return Update(_activate(elemwise_add(i2h, h2h), activation, **named(prefix, "out")))


def lstm(
    i2h: T,
    h2h: T,
    cell: T,
    prefix: str | None = None,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    limit: Callable[[T], T] | None = None,
    state_name: str = "out",
    axis: int = 1,
) -> Update[T]:
    """One step of an LSTM. `limit` is applied to the new cell."""
    sums = split(elemwise_add(i2h, h2h), 4, axis, **named(prefix, "slice"))
    admit, keep, candidate, emit = gates = tuple(
        _activate(sums[index], activation if gate == "c" else gate_activation, **named(prefix, gate))
        for index, gate in enumerate("ifco")
    )
    cell = elemwise_add(elemwise_mul(keep, cell), elemwise_mul(admit, candidate), **named(prefix, "state"))
    cell = cell if limit is None else limit(cell)
    return Update(elemwise_mul(emit, _activate(cell, activation), **named(prefix, state_name)), gates, cell)


def gru(
    i2h: T, h2h: T, state: T, prefix: str | None = None, activation: Activation = "tanh", axis: int = 1
) -> Update[T]:
    """One step of a GRU, whose reset gate acts after the projection."""
    given = split(i2h, 3, axis, **named(prefix, "_i2h_slice"))
    recalled = split(h2h, 3, axis, **named(prefix, "_h2h_slice"))
    reset = _activate(given[0] + recalled[0], "sigmoid", **named(prefix, "_r_act"))
    update = _activate(given[1] + recalled[1], "sigmoid", **named(prefix, "_z_act"))
    candidate = _activate(given[2] + reset * recalled[2], activation, **named(prefix, "_h_act"))
    state = elemwise_add((1 - update) * candidate, elemwise_mul(update, state), **named(prefix, "out"))
    return Update(state, (reset, update, candidate), recalled[2])


def dropout_mask(like: T, rate: float) -> T:
    """What dropout would multiply by: ones outside training."""
    return layers.dropout(ones_like(like), rate)


def zoneout(new: T, old: T | None, rate: float) -> T:
    """`new`, except that in training each element keeps its `old` value, or else 0, with probability `rate`."""
    return where(dropout_mask(new, rate), new, zeros_like(new) if old is None else old) if rate else new
