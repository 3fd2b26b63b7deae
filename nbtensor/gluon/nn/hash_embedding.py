"""A table for ids that have no fixed range."""

from typing import Any, Unpack

from nbtensor.core.arguments import DTypeLike
from nbtensor.core.array import Tensor, Value, adopt
from nbtensor.core.context import cpu
from nbtensor.core.errors import InvalidArgument, NeedsValues, WrongType
from nbtensor.core.modes import local
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.nn.basic_layers import positive_size


class HashEmbedding(HybridBlock):
    """A row of `output_dim` numbers for each int64 id, added when training meets the id. The gradient is row-sparse.

    An id without a row reads zeros. Only calls in training mode change the table. An id gets its row in the call in
    which it has occurred `min_count` times. At `max_rows`, the row that has been unused the longest makes room, with
    its optimizer state reset, and its id starts over. `len(table)` counts the rows.
    """

    def __init__(
        self,
        output_dim: int,
        min_count: int = 1,
        max_rows: int | None = None,
        dtype: DTypeLike = "float32",
        weight_initializer: InitLike = None,
        **kwargs: Unpack[Naming],
    ) -> None:
        from nbtensor.gluon.hashed_weight import HashedWeight  # most programs never need it
        from nbtensor.tables.id_map import MOST_SLOTS, IdMap

        if max_rows is not None and (max_rows := positive_size(max_rows, "max_rows")) > MOST_SLOTS:
            raise InvalidArgument(f"max_rows must be at most {MOST_SLOTS}, not {max_rows}")
        id_map = IdMap(positive_size(min_count, "min_count"), max_rows)
        super().__init__(**kwargs)
        self.weight = HashedWeight(positive_size(output_dim, "output_dim"), id_map, dtype, weight_initializer)

    def forward(self, x: Any) -> Any:
        """The rows, in an array with one more axis than `x`."""
        if not isinstance(x, Value):
            raise WrongType(f"{type(self).__name__} needs an NDArray, not a {type(x).__name__}; see nd.array")
        if not isinstance(x, Tensor) or getattr(local.mode.builder, "keeps_composites", False):
            self.weight.var()  # refuses symbols, and a trace that is for saving
        return self.weight.rows_of(x)

    def __len__(self) -> int:
        if local.mode.builder is not None:
            raise NeedsValues("it reads the length of a HashEmbedding, which changes")
        return self.weight._map.held.count

    def __bool__(self) -> bool:
        return True  # also while it has no rows, like any other layer

    def ids(self) -> Tensor:
        """The id of each row, as int64. `weight.data()[:len(table)]` has the rows in the same order."""
        return adopt(self.weight._map.held.ids[: len(self)].copy(), cpu())

    def __repr__(self) -> str:
        weight = self.weight
        return f"{type(self).__name__}({weight._map.held.count} ids -> {weight.shape[1]}, {weight.dtype})"
