"""Tables that have a row for each id in a fixed range."""

from types import ModuleType
from typing import Any, Unpack

from nbtensor.core.arguments import DTypeLike, as_bool, as_choice, as_optional_int
from nbtensor.core.array import T
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.core.spec import DENSE, ROW_SPARSE
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.file_parameter import FileParameter, check_stays_in_file
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.nn.basic_layers import positive_size
from nbtensor.gluon.nn.quantized import QuantizedEmbedding, QuantizedEmbeddingBag, quantized_bags, quantized_lookup
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.v1.naming import named
from nbtensor.operators.lookup.bags import embedding_bag
from nbtensor.operators.lookup.padded import as_padding, padded_embedding
from nbtensor.tables.read_ahead import reading_ahead


class Table(HybridBlock):
    """A block whose `weight` has a row of `output_dim` numbers for each of `input_dim` ids, in `path` if given."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        dtype: DTypeLike,
        init: InitLike,
        stypes: tuple[str, str],
        path: FilePath | None = None,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(**kwargs)
        shape = positive_size(input_dim, "input_dim"), positive_size(output_dim, "output_dim")
        self._input_dim, self._output_dim = shape
        self._sparse_grad = stypes[1] == ROW_SPARSE
        if path is None:
            weight = Parameter("weight", shape=shape, dtype=dtype, init=init, stype=stypes[0], grad_stype=stypes[1])
        elif stypes == (DENSE, ROW_SPARSE):
            weight = FileParameter("weight", path, shape, dtype, init)
        else:
            raise InvalidArgument("a path needs a dense table with sparse_grad=True, whose gradient fits in memory")
        self.weight = weight
        check_stays_in_file(weight, self.weight)  # `params` may have offered another
        self.weight._rounds_at_random = True

    def _register_attribute(self, name: str, old: object, value: object) -> object:
        check_stays_in_file(old, value)
        return super()._register_attribute(name, old, value)

    def _requested(self, ids: T, weight: T) -> T:
        return ids if self.weight._path is None else reading_ahead(ids, weight)

    def _look_up(self, F: ModuleType, ids: T, weight: T) -> T:
        sizes = {"input_dim": self._input_dim, "output_dim": self._output_dim}
        ids = self._requested(ids, weight)
        return F.Embedding(ids, weight, **sizes, dtype=self.weight.dtype, sparse_grad=self._sparse_grad, **named(F))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._input_dim} -> {self._output_dim}, {self.weight.dtype})"


class Embedding(Table):
    """The row of `weight` for each id.

    With `sparse_grad` the gradient is row-sparse. An id out of range is an error, except that without `sparse_grad`
    the padding -1 reads the first row. The id `padding_idx`, which may be -1, reads zeros and gives no gradient; with
    one, every other id must be in range.

    With `path` the table lives in that file, and may be larger than memory. `sparse_grad` is then the default.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        dtype: DTypeLike = "float32",
        weight_initializer: InitLike = None,
        sparse_grad: bool | None = None,
        padding_idx: int | None = None,
        path: FilePath | None = None,
        **kwargs: Unpack[Naming],
    ) -> None:
        sparse_grad = path is not None if sparse_grad is None else sparse_grad
        stypes = DENSE, ROW_SPARSE if as_bool(sparse_grad, "sparse_grad") else DENSE
        super().__init__(input_dim, output_dim, dtype, weight_initializer, stypes, path, **kwargs)
        self._padding_idx = None if padding_idx is None else as_padding(padding_idx, self._input_dim)

    def hybrid_forward(self, F: ModuleType, x: Any, weight: Any) -> Any:
        """The rows, in an array with one more axis than `x`."""
        if self._padding_idx is None:
            return self._look_up(F, x, weight)
        return padded_embedding(self._requested(x, weight), weight, self._padding_idx, self._sparse_grad, **named(F))

    def quantize(self, dtype: DTypeLike = "int8") -> QuantizedEmbedding:
        """A new block for serving, with a byte a value. Each is within 1/127 of its row's largest magnitude."""
        return quantized_lookup(self.weight, dtype, self._padding_idx)


class EmbeddingBag(Table):
    """The `sum` or `mean` of the rows of `weight` in each bag of ids. An empty bag gives zeros.

    Call it as `bag(ids, offsets=None, weights=None)`, where `ids` is one of:

    - a matrix with a bag in each row;
    - a vector, in which bag `i` starts at `offsets[i]`;
    - a CSR matrix with `input_dim` columns, whose values are the weights.

    Each row is multiplied by its id's weight, and `mean` divides by the number of ids. Ids equal to
    `padding_idx`, which may be -1, are left out. Any other id out of range is an error. With `path` the table
    lives in that file, and may be larger than memory.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        mode: str = "sum",
        dtype: DTypeLike = "float32",
        weight_initializer: InitLike = None,
        sparse_grad: bool = True,
        padding_idx: int | None = None,
        path: FilePath | None = None,
        **kwargs: Unpack[Naming],
    ) -> None:
        self._mode = as_choice(mode, "mode", ("sum", "mean"))
        self._padding_idx = as_optional_int(padding_idx, "padding_idx")
        stypes = DENSE, ROW_SPARSE if as_bool(sparse_grad, "sparse_grad") else DENSE
        super().__init__(input_dim, output_dim, dtype, weight_initializer, stypes, path, **kwargs)

    def hybrid_forward(self, F: ModuleType, ids: Any, offsets: Any = None, weights: Any = None, *, weight: Any) -> Any:
        """A row for each bag."""
        return embedding_bag(
            self._requested(ids, weight),
            weight,
            *[given for given in (offsets, weights) if given is not None],
            mode=self._mode,
            padding_idx=self._padding_idx,
            sparse_grad=self._sparse_grad,
            use_offsets=offsets is not None,
            use_weights=weights is not None,
            **named(F),
        )

    def quantize(self, dtype: DTypeLike = "int8") -> QuantizedEmbeddingBag:
        """A new block for serving, with a byte a value. See `Embedding.quantize`."""
        return quantized_bags(self.weight, dtype, self._mode, self._padding_idx)
