"""The arithmetic of recurrent cells in ordinary operators, for arrays and symbols alike.

`i2h` and `h2h` are the projections of the input and of the old state, with the gates side by side on axis 1.
With a `prefix`, the nodes get the names that they have in MXNet.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from nbtensor.core.array import Tensor
from nbtensor.operators import layers
from nbtensor.operators.arithmetic import elemwise_add, elemwise_mul
from nbtensor.operators.joining import split

# The name of an activation, or a function of one array or symbol.
Activation = str | Callable[..., Any]


class Update(NamedTuple):
    """The new state, the activated gates, and an LSTM's new cell or what a GRU's reset gate scales."""

    state: Tensor
    gates: tuple[Tensor, ...] = ()
    memory: Tensor = None


def _named(prefix: str | None, name: str) -> dict[str, Any]:
    return {} if prefix is None else {"name": prefix + name}


def _activate(x: Tensor, activation: Activation, **name: Any) -> Tensor:
    return layers.activation(x, activation, **name) if isinstance(activation, str) else activation(x, **name)


def plain(i2h: Tensor, h2h: Tensor, activation: Activation, prefix: str | None = None) -> Update:
    """One step of an Elman cell."""
    return Update(_activate(elemwise_add(i2h, h2h), activation, **_named(prefix, "out")))


def lstm(
    i2h: Tensor,
    h2h: Tensor,
    cell: Tensor,
    prefix: str | None = None,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    limit: Callable[[Tensor], Tensor] | None = None,
) -> Update:
    """One step of an LSTM. `limit` is applied to the new cell."""
    sums = split(elemwise_add(i2h, h2h), 4, **_named(prefix, "slice"))
    admit, keep, candidate, emit = gates = tuple(
        _activate(sums[index], activation if gate == "c" else gate_activation, **_named(prefix, gate))
        for index, gate in enumerate("ifco")
    )
    cell = elemwise_add(elemwise_mul(keep, cell), elemwise_mul(admit, candidate), **_named(prefix, "state"))
    cell = cell if limit is None else limit(cell)
    return Update(elemwise_mul(emit, _activate(cell, activation), **_named(prefix, "out")), gates, cell)


def gru(i2h: Tensor, h2h: Tensor, state: Tensor, prefix: str | None = None) -> Update:
    """One step of a GRU, whose reset gate acts after the projection."""
    given, recalled = split(i2h, 3, **_named(prefix, "i2h_slice")), split(h2h, 3, **_named(prefix, "h2h_slice"))
    reset = _activate(given[0] + recalled[0], "sigmoid", **_named(prefix, "r_act"))
    update = _activate(given[1] + recalled[1], "sigmoid", **_named(prefix, "z_act"))
    candidate = _activate(given[2] + reset * recalled[2], "tanh", **_named(prefix, "h_act"))
    state = elemwise_add((1 - update) * candidate, elemwise_mul(update, state), **_named(prefix, "out"))
    return Update(state, (reset, update, candidate), recalled[2])
