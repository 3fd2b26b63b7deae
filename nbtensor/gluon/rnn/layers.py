"""Recurrent layers on the fused `RNN` operator."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Unpack

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.arguments import DTypeLike, as_bool, as_choice
from nbtensor.core.array import Array, Tensor, Value
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import local
from nbtensor.core.spec import DENSE
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.rnn.base_cell import zeros_for_batch
from nbtensor.operators.sequence import recurrent
from nbtensor.operators.sequence.recurrent import Architecture, architecture_of
from nbtensor.operators.sequence.unrolling import as_rate, checked_states, make_state


class _LayerOptions(Naming, total=False):
    use_sequence_length: bool


class _Layer(HybridBlock):
    """`options` go to the operator, and `initializers` is keyed by the kind of parameter."""

    l0_i2h_weight: Parameter

    def __init__(
        self,
        architecture: Architecture,
        layout: str,
        dropout: float,
        input_size: int,
        dtype: DTypeLike,
        initializers: dict[str, InitLike],
        options: dict[str, Any],
        use_sequence_length: bool = False,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(**kwargs)
        self._architecture, self._layout = architecture, as_choice(layout, "layout", ("TNC", "NTC"))
        self._hidden_size, self._num_layers = architecture.units, architecture.layers
        self._input_size, self._dir, self._mode = input_size, architecture.directions, architecture.mode
        self._operator = recurrent.RNN(
            mode=architecture.mode,
            state_size=architecture.units,
            num_layers=architecture.layers,
            bidirectional=architecture.directions == 2,
            projection_size=architecture.projection,
            p=as_rate(dropout, "dropout"),
            state_outputs=True,
            use_sequence_length=as_bool(use_sequence_length, "use_sequence_length"),
            **options,
        )
        shapes = architecture.parameter_shapes(input_size)
        self._packing_order = list(shapes)
        # MXNet lists the parameters sweep by sweep, which optimizer states and seeded initial values follow.
        for sweep in dict.fromkeys(name.partition("_")[0] for name in shapes):
            for kind, init in initializers.items():
                if (name := f"{sweep}_{kind}") in shapes:
                    setattr(
                        self,
                        name,
                        Parameter(name, shape=shapes[name], init=init, dtype=dtype, allow_deferred_init=True),
                    )

    def _saved_name(self, key: str) -> str:
        if key not in self._packing_order:
            return key
        sweep, _, kind = key.partition("_")
        side = f"{sweep[0]}_cell." if self._architecture.directions == 2 else ""
        return f"_unfused.{sweep[1:]}.{side}{kind}"

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        """The `shape`, `__layout__` and `dtype` of each state."""
        shapes, dtype = self._architecture.state_shapes(batch_size), np.dtype(self.l0_i2h_weight.dtype).name
        return [{"shape": shape, "__layout__": "LNC", "dtype": dtype} for shape in shapes]

    def begin_state(self, batch_size: int = 0, func: Callable[..., Value] = nd.zeros, **kwargs: object) -> list[Any]:
        """The initial states, each made by `func(name=..., shape=..., dtype=..., **kwargs)`."""
        infos = enumerate(self.state_info(batch_size))
        return [make_state(func, f"{self.prefix}h0_{index}", info, kwargs) for index, info in infos]

    def _check(self, inputs: Tensor) -> None:
        size = self.l0_i2h_weight.shape[1]
        if inputs.ndim != 3 or size not in (0, inputs.shape[2]):
            wanted = f"the layout {self._layout}" + (f" with {size} features" if size else "")
            raise InvalidArgument(f"{type(self).__name__} needs inputs of {wanted}, not of the shape {inputs.shape}")

    def infer_shape(self, inputs: Tensor, *_: object, **__: object) -> None:
        """Take the input size from `inputs`."""
        self._check(inputs)
        for side in "lr"[: self._architecture.directions]:
            weight = getattr(self, f"{side}0_i2h_weight")
            weight.shape = weight.shape[0], inputs.shape[2]

    def hybrid_forward(
        self, F: ModuleType, inputs: Any, states: Any = None, sequence_length: Any = None, **parameters: Any
    ) -> Any:
        """The top layer's outputs; and if `states` is given, a list of the final states too.

        A layer made with `use_sequence_length=True` takes the length of each sample.
        """
        if self._operator.use_sequence_length != (sequence_length is not None):
            raise InvalidArgument("pass a sequence_length if and only if the layer has use_sequence_length=True")
        if isinstance(inputs, Tensor):
            self._check(inputs)
        x = F.swapaxes(inputs, 0, 1) if self._layout == "NTC" else inputs
        shapes = self._architecture.state_shapes(x.shape[1] if isinstance(x, Array) else 0)
        initial = [zeros_for_batch(x, 1, shape) for shape in shapes] if states is None else states
        rest = checked_states(initial, len(shapes), self) + ([] if sequence_length is None else [sequence_length])
        outputs, *final = self._apply_operator(x, parameters, rest)
        outputs = F.swapaxes(outputs, 0, 1) if self._layout == "NTC" else outputs
        return outputs if states is None else (outputs, final)

    def _apply_operator(self, x: Tensor, parameters: dict[str, Tensor], rest: list[Tensor]) -> Any:
        weights = {name: parameters[name] for name in self._packing_order}
        is_dense = all(isinstance(array, Array) and array.stype == DENSE for array in (x, *rest))
        if is_dense and not getattr(local.mode.builder, "keeps_composites", False):
            return self._operator.on_parts(x, weights, *rest)  # only a saved graph needs the copy into one vector
        packed = recurrent.rnn_param_concat(*[weight.reshape((-1,)) for weight in weights.values()], dim=0)
        return apply(self._operator, (x, packed, *rest))

    def __repr__(self) -> str:
        net, rate = self._architecture, self._operator.p
        details = [f"{self.l0_i2h_weight.shape[1] or None} -> {net.units}", self._layout]
        details += [f"num_layers={net.layers}"] * (net.layers != 1) + [f"dropout={rate}"] * (rate != 0)
        return f"{type(self).__name__}({', '.join(details + ['bidirectional'] * (net.directions == 2))})"


def _by_kind(*initializers: InitLike) -> dict[str, InitLike]:
    return dict(zip(("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias", "h2r_weight"), initializers, strict=False))


class RNN(_Layer):
    """Layers of Elman cells, whose `activation` is `relu` or `tanh`, with `dropout` between them.

    `layer(x)` gives the outputs for a batch of sequences in `layout`; `layer(x, states)` gives the final states too.
    """

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        activation: str = "relu",
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        i2h_weight_initializer: InitLike = None,
        h2h_weight_initializer: InitLike = None,
        i2h_bias_initializer: InitLike = "zeros",
        h2h_bias_initializer: InitLike = "zeros",
        input_size: int = 0,
        dtype: DTypeLike = "float32",
        **kwargs: Unpack[_LayerOptions],
    ) -> None:
        mode = "rnn_" + as_choice(activation, "activation", ("relu", "tanh"))
        architecture = architecture_of(mode, hidden_size, num_layers, bidirectional)
        initializers = _by_kind(
            i2h_weight_initializer, h2h_weight_initializer, i2h_bias_initializer, h2h_bias_initializer
        )
        super().__init__(architecture, layout, dropout, input_size, dtype, initializers, {}, **kwargs)


class LSTM(_Layer):
    """Layers of LSTM cells, called like `RNN`. The states are the output, of `projection_size` if set, and the cell.

    The cell may be clipped at each step; with `state_clip_nan`, NaN then becomes `state_clip_min`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        input_size: int = 0,
        i2h_weight_initializer: InitLike = None,
        h2h_weight_initializer: InitLike = None,
        i2h_bias_initializer: InitLike = "zeros",
        h2h_bias_initializer: InitLike = "zeros",
        projection_size: int | None = None,
        h2r_weight_initializer: InitLike = None,
        state_clip_min: float | None = None,
        state_clip_max: float | None = None,
        state_clip_nan: bool = False,
        dtype: DTypeLike = "float32",
        **kwargs: Unpack[_LayerOptions],
    ) -> None:
        architecture = architecture_of("lstm", hidden_size, num_layers, bidirectional, projection_size)
        initializers = _by_kind(
            i2h_weight_initializer,
            h2h_weight_initializer,
            i2h_bias_initializer,
            h2h_bias_initializer,
            h2r_weight_initializer,
        )
        options = {
            "lstm_state_clip_min": state_clip_min,
            "lstm_state_clip_max": state_clip_max,
            "lstm_state_clip_nan": state_clip_nan,
        }
        super().__init__(architecture, layout, dropout, input_size, dtype, initializers, options, **kwargs)


class GRU(_Layer):
    """Layers of gated recurrent units, called like `RNN`."""

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        input_size: int = 0,
        i2h_weight_initializer: InitLike = None,
        h2h_weight_initializer: InitLike = None,
        i2h_bias_initializer: InitLike = "zeros",
        h2h_bias_initializer: InitLike = "zeros",
        dtype: DTypeLike = "float32",
        **kwargs: Unpack[_LayerOptions],
    ) -> None:
        architecture = architecture_of("gru", hidden_size, num_layers, bidirectional)
        initializers = _by_kind(
            i2h_weight_initializer, h2h_weight_initializer, i2h_bias_initializer, h2h_bias_initializer
        )
        super().__init__(architecture, layout, dropout, input_size, dtype, initializers, {}, **kwargs)
