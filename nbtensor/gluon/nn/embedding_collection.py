"""Many tables of one width as a single layer."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, Unpack

from nbtensor.core.arguments import DTypeLike, as_int, as_items
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.core.files import FilePath
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.nn.basic_layers import positive_size
from nbtensor.gluon.nn.embeddings import Table
from nbtensor.operators.lookup.bags import embedding_bag
from nbtensor.operators.lookup.fields import field_bags, field_rows, split_fields, starts_of


class EmbeddingCollection(Table):
    """A table for each field, with `sizes[field]` rows of `dim` numbers. It gives `(batch, fields, dim)`.

    It takes ids of shape `(batch, fields)`, or a list with a CSR matrix `(batch, sizes[field])` for each field, whose
    values weight a sum of rows, or one CSR matrix that has those side by side. An id outside its own field's size is
    an error. The tables lie one after another in `weight`, so a step has one lookup, one row-sparse gradient and one
    update. With `path` they live in that file.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        dim: int,
        dtype: DTypeLike = "float32",
        weight_initializer: InitLike = None,
        path: FilePath | None = None,
        **kwargs: Unpack[Naming],
    ) -> None:
        self._sizes = tuple([positive_size(size, "each of sizes") for size in as_items(sizes)])
        if not self._sizes:
            raise InvalidArgument("sizes must name at least one field")
        shape = sum(self._sizes), positive_size(dim, "dim")
        super().__init__(*shape, dtype, weight_initializer, (DENSE, ROW_SPARSE), path, **kwargs)

    def hybrid_forward(self, F: ModuleType, x: Any, weight: Any) -> Any:
        """A row for each field of each sample."""
        if isinstance(x, Tensor) and x.stype == CSR:
            return self._pooled(F, split_fields(x, self._sizes), weight)
        if not isinstance(x, list | tuple):
            return self._look_up(F, field_rows(x, self._sizes), weight)
        if len(x) != len(self._sizes):
            raise InvalidArgument(f"{type(self).__name__} has {len(self._sizes)} fields, but got {len(x)} matrices")
        for field, bags in enumerate(x):
            if isinstance(bags, Tensor) and bags.stype != CSR:
                raise InvalidArgument(f"{type(self).__name__} needs a list of CSR matrices, but field {field} is not")
        return self._pooled(F, field_bags(*x, sizes=self._sizes), weight)

    def _pooled(self, F: ModuleType, bags: Any, weight: Any) -> Any:
        pooled = embedding_bag(self._requested(bags, weight), weight)
        return F.reshape(pooled, shape=(-1, len(self._sizes), self._output_dim))

    def field_weight(self, field: int) -> Tensor:
        """The table of one field, as a view of `weight.data()`."""
        if not 0 <= as_int(field, "field") < len(self._sizes):
            raise OutOfRange(f"field must be from 0 to {len(self._sizes) - 1}, not {field}")
        start, stop = starts_of(self._sizes)[int(field) : int(field) + 2]
        return self.weight.data()[start:stop]

    def __repr__(self) -> str:
        rows = f"{len(self._sizes)} fields, {self._input_dim} rows"
        return f"{type(self).__name__}({rows} -> {self._output_dim}, {self.weight.dtype})"
