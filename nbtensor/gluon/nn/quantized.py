"""Tables that serve from a byte a value."""

from types import ModuleType
from typing import Any, Self, Unpack

from nbtensor.core.arguments import FLOAT32, DTypeLike, as_choice, as_dtype, as_optional_int
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.initial_values import real_arrays
from nbtensor.gluon.nn.basic_layers import positive_size
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.v1.naming import named
from nbtensor.operators.lookup.quantized import INT8, quantized_embedding, quantized_embedding_bag
from nbtensor.tables.quantization import quantized


class QuantizedTable(HybridBlock):
    """A block that holds an int8 table. The names of its two parameters carry the version of their stored format."""

    def __init__(self, input_dim: int, output_dim: int, padding_idx: int | None, **kwargs: Unpack[Naming]) -> None:
        super().__init__(**kwargs)
        shape = positive_size(input_dim, "input_dim"), positive_size(output_dim, "output_dim")
        self._padding_idx = as_optional_int(padding_idx, "padding_idx")
        self.codes_v1 = Parameter("codes_v1", "null", shape, INT8, init="zeros", differentiable=False)
        self.peaks_v1 = Parameter("peaks_v1", "null", shape[:1], FLOAT32, init="zeros", differentiable=False)

    def _filled_from(self, weight: Parameter, dtype: DTypeLike) -> Self:
        """This block with the values of `weight`, on the same contexts."""
        if as_dtype(dtype) != INT8:
            raise InvalidArgument(f"a table can only be quantized to int8, not to {as_dtype(dtype)}")
        with real_arrays():
            values = quantized(weight._average())
        for parameter, value in zip((self.codes_v1, self.peaks_v1), values, strict=True):
            parameter._install(value, weight.list_ctx(), True)
        return self

    def cast(self, dtype: DTypeLike) -> None:
        """Refuse any dtype but float32, which is what it gives."""
        if as_dtype(dtype) != FLOAT32:
            raise InvalidArgument(f"a quantized table gives float32, and cannot be cast to {as_dtype(dtype)}")

    def __repr__(self) -> str:
        return "{}({} -> {}, int8)".format(type(self).__name__, *self.codes_v1.shape)


class QuantizedEmbedding(QuantizedTable):
    """What `Embedding.quantize` returns. Make one directly to load its parameters without a table of floats.

    It gives float32. The id `padding_idx` reads zeros, and any other id out of range is an error.
    """

    # `padded` for the quantized form of a table in which the id -1 reads the first row.
    _id_mode = "raise"

    def __init__(
        self, input_dim: int, output_dim: int, padding_idx: int | None = None, **kwargs: Unpack[Naming]
    ) -> None:
        super().__init__(input_dim, output_dim, padding_idx, **kwargs)

    def hybrid_forward(self, F: ModuleType, x: Any, codes_v1: Any, peaks_v1: Any) -> Any:
        """The rows, in an array with one more axis than `x`."""
        return quantized_embedding(x, codes_v1, peaks_v1, self._padding_idx, self._id_mode, **named(F))


class QuantizedEmbeddingBag(QuantizedTable):
    """What `EmbeddingBag.quantize` returns. It is called like that layer, and gives float32."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        mode: str = "sum",
        padding_idx: int | None = None,
        **kwargs: Unpack[Naming],
    ) -> None:
        self._mode = as_choice(mode, "mode", ("sum", "mean"))
        super().__init__(input_dim, output_dim, padding_idx, **kwargs)

    def hybrid_forward(
        self, F: ModuleType, ids: Any, offsets: Any = None, weights: Any = None, *, codes_v1: Any, peaks_v1: Any
    ) -> Any:
        """A row for each bag."""
        return quantized_embedding_bag(
            ids,
            codes_v1,
            peaks_v1,
            *[given for given in (offsets, weights) if given is not None],
            mode=self._mode,
            padding_idx=self._padding_idx,
            use_offsets=offsets is not None,
            use_weights=weights is not None,
            **named(F),
        )


def quantized_lookup(weight: Parameter, dtype: DTypeLike, padding_idx: int | None) -> QuantizedEmbedding:
    """The quantized form of a layer that looks ids up in `weight`. It accepts the ids that the layer does."""
    block = QuantizedEmbedding(weight.shape[0], weight.shape[1], padding_idx)
    if padding_idx is None and weight.grad_stype == weight.stype == "default":
        block._id_mode = "padded"
    return block._filled_from(weight, dtype)


def quantized_bags(weight: Parameter, dtype: DTypeLike, mode: str, padding_idx: int | None) -> QuantizedEmbeddingBag:
    """The quantized form of a layer that pools rows of `weight`."""
    return QuantizedEmbeddingBag(weight.shape[0], weight.shape[1], mode, padding_idx)._filled_from(weight, dtype)
