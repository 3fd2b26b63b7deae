"""One unit of a recurrent cell, compiled for every device. See `maths` for the language.

The `*_slopes` formulas use nothing but arithmetic without literals, so they also run on whole arrays.
"""

from typing import Any

from nbtensor_ops import maths
from nbtensor_ops.formulas import sigmoid
from nbtensor_ops.language import Number, inline

MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")
RELU, TANH, LSTM, GRU = range(len(MODES))
GATE_COUNTS = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}


@inline
def _through_sigmoid(grad: Number, y: Number) -> Number:
    scaled = grad * y
    return scaled - scaled * y


@inline
def _through_tanh(grad: Number, y: Number) -> Number:
    return grad - grad * y * y


@inline
def lstm(sums: Any, old_cell: Number) -> Any:
    """`(state, cell, gates)` from the sums for the input, forget, candidate and output gates."""
    admit, keep, candidate, emit = sigmoid(sums[0]), sigmoid(sums[1]), maths.tanh(sums[2]), sigmoid(sums[3])
    cell = keep * old_cell + admit * candidate
    return emit * maths.tanh(cell), cell, (admit, keep, candidate, emit)


@inline
def lstm_slopes(state_grad: Number, cell_grad: Number, gates: Any, old_cell: Number, tanh_of_cell: Number) -> Any:
    """The gradients of the old cell and of the four sums."""
    admit, keep, candidate, emit = gates
    grad = cell_grad + _through_tanh(state_grad * emit, tanh_of_cell)
    return grad * keep, (
        _through_sigmoid(grad * candidate, admit),
        _through_sigmoid(grad * old_cell, keep),
        _through_tanh(grad * admit, candidate),
        _through_sigmoid(state_grad * tanh_of_cell, emit),
    )


@inline
def gru(sums: Any, recalled: Number, old_state: Number) -> Any:
    """`(state, gates)` from the sums for the reset, update and candidate gates.

    The candidate's sum has the input's part alone; `recalled` is the old state's part, which the reset gate scales.
    """
    reset, update = sigmoid(sums[0]), sigmoid(sums[1])
    candidate = maths.tanh(sums[2] + reset * recalled)
    return candidate + update * (old_state - candidate), (reset, update, candidate)


@inline
def gru_slopes(state_grad: Number, gates: Any, recalled: Number, old_state: Number) -> Any:
    """The gradients of the old state where it is passed on directly, of `recalled`, and of the three sums."""
    reset, update, candidate = gates
    passed = state_grad * update
    for_candidate = _through_tanh(state_grad - passed, candidate)
    for_reset = _through_sigmoid(for_candidate * recalled, reset)
    for_update = _through_sigmoid(state_grad * (old_state - candidate), update)
    return passed, for_candidate * reset, (for_reset, for_update, for_candidate)
