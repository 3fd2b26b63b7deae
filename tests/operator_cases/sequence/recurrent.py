import numpy as np

import recurrent_reference as reference
from operator_table import Case, Fixed, Floats

LENGTHS = Fixed([3, 1])
SEQUENCES = (3, 2, 2)


def rnn_case(name, mode, layers=1, sides=1, lengths=False, projection=None, clip=None):
    units, states = 2, 2 if mode == "lstm" else 1
    options = {"state_size": units, "num_layers": layers, "bidirectional": sides == 2, "mode": mode}
    options |= {"projection_size": projection, "use_sequence_length": lengths, "state_outputs": True}
    options |= {"lstm_state_clip_min": clip[0], "lstm_state_clip_max": clip[1]} if clip else {}
    vector = Floats((reference.count(mode, 2, units, layers, sides, projection),), -0.8, 0.8)
    shapes = [(layers * sides, 2, projection or units), (layers * sides, 2, units)][:states]

    def expected(x, parameters, *rest):
        return reference.rnn(
            mode, x, parameters, *rest[:states], sides=sides, lengths=rest[-1] if lengths else None, clip=clip
        )

    return Case(
        name, lambda F, *inputs: F.RNN(*inputs, **options), (SEQUENCES, vector, *shapes, *[LENGTHS] * lengths), expected
    )


def by_sequence(function, axis):
    """Applies `function(valid steps, padding)` to each sample."""

    def apply(x, lengths):
        samples = np.moveaxis(x, 1 - axis, 0)
        return np.stack([function(s[: int(n)], s[int(n) :]) for s, n in zip(samples, lengths, strict=True)])

    return apply


def sequence_cases(axis):
    inputs, options = ((3, 2, 2) if axis == 0 else (2, 3), LENGTHS), {"use_sequence_length": True, "axis": axis}
    masked = by_sequence(lambda valid, rest: np.concatenate([valid, rest * 0 - 7]), axis)
    mirrored = by_sequence(lambda valid, rest: np.concatenate([valid[::-1], rest]), axis)
    return [
        Case(
            f"SequenceMask_{axis}",
            lambda F, x, n: F.SequenceMask(x, n, value=-7, **options),
            inputs,
            lambda x, n: np.moveaxis(masked(x, n), 0, 1 - axis),
        ),
        Case(
            f"SequenceLast_{axis}",
            lambda F, x, n: F.SequenceLast(x, n, **options),
            inputs,
            by_sequence(lambda valid, rest: valid[-1], axis),
        ),
        Case(
            f"SequenceReverse_{axis}",
            lambda F, x, n: F.SequenceReverse(x, n, **options),
            inputs,
            lambda x, n: np.moveaxis(mirrored(x, n), 0, 1 - axis),
        ),
    ]


CASES = [
    rnn_case("RNN_relu", "rnn_relu"),
    rnn_case("RNN_tanh_layers", "rnn_tanh", layers=2),
    rnn_case("RNN_lstm", "lstm"),
    rnn_case("RNN_lstm_lengths", "lstm", sides=2, lengths=True),
    rnn_case("RNN_gru_lengths", "gru", sides=2, lengths=True),
    rnn_case("RNN_lstm_projected", "lstm", projection=1, lengths=True),
    rnn_case("RNN_lstm_clipped", "lstm", clip=(-0.4, 0.5)),
    Case(
        "rnn_param_concat",
        lambda F, a, b: F._internal._rnn_param_concat(a, b, dim=0),
        ((3,), (2,)),
        lambda a, b: np.concatenate([a, b]),
    ),
    *sequence_cases(0),
    *sequence_cases(1),
    Case(
        "Sequence_without_lengths",
        lambda F, x: [F.SequenceMask(x), F.SequenceLast(x), F.SequenceReverse(x)],
        (SEQUENCES,),
        lambda x: [x, x[-1], x[::-1]],
    ),
]
