"""How sparse rows become the rows of a CSR matrix."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from nbtensor.core.errors import FormatError
from nbtensor.io.table.ahead import ahead
from nbtensor.io.table.examples import Examples
from nbtensor.io.table.labels import Labels, absent_label, bad_weight
from nbtensor.io.table.ranks import ALONE
from nbtensor.io.table.sources import Source
from nbtensor.io.table.sparse_rows import LIBSVM, SparsePiece
from nbtensor.tables.id_index import IdIndex
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.examples import INT32, narrowed

_LARGEST_VALUE = 1e6  # a larger one is cut to this, so that no product overflows


def checked_labels(piece: SparsePiece, labels: Labels | None) -> HostArray:
    """The raw labels. Raises for a row that has none, one that `labels` lacks, or a bad weight."""
    raw, weights = piece.examples.labels, piece.examples.weights
    fault = absent_label(raw)
    if not fault and labels is not None and labels.classes and len(bad := np.flatnonzero(labels.encode(raw) < 0)):
        fault = bad[0], labels.unknown(piece.label_text(bad[0]))
    if not fault and weights is not None:
        fault = bad_weight(weights)
    if fault:
        raise FormatError(f"{piece.place(fault[0])}: {fault[1]}")
    return raw


@dataclasses.dataclass
class SparseCoding:
    """Column `i` of a model's input is the feature `keys[i]`, divided by `scales[i]` if there are scales.

    The features of each of the `fields` lie together, `sizes` of them, in the order of their keys.
    """

    kind: str
    keys: HostArray
    scales: HostArray | None
    fields: HostArray
    sizes: list[int]

    @functools.cached_property
    def _index(self) -> IdIndex:
        return IdIndex.over(self.keys)

    def rows_of(self, older: SparseCoding) -> HostArray:
        """This coding's column for each of an older one's."""
        return self._index.find(older.keys)[0]

    def in_order(self, examples: Examples, has_unknown: bool) -> Examples:
        """Rows of columns, without those that are -1, and as a CSR matrix must have them."""
        examples = examples.keeping_entries(examples.ids >= 0) if has_unknown else examples
        if self.kind == LIBSVM:  # its reader has sorted the keys, and the columns are in their order
            return examples
        from scipy import sparse  # slow to import

        values = np.ones(len(examples.ids)) if examples.values is None else examples.values
        matrix = sparse.csr_array((values, examples.ids, examples.starts), (len(examples), len(self.keys)), copy=True)
        matrix.sum_duplicates()
        values = None if examples.values is None and matrix.nnz == len(examples.ids) else matrix.data
        starts = matrix.indptr.astype(np.int64)
        return dataclasses.replace(examples, ids=matrix.indices.astype(INT32), values=values, starts=starts)

    def inputs(self, examples: Examples) -> Examples:
        """What a model gets for rows that `read` gave."""
        values = examples.values
        if self.scales is not None:
            with np.errstate(over="ignore"):
                values = (1 if values is None else values) / self.scales[examples.ids]
        if values is None:
            return examples
        return dataclasses.replace(examples, values=values.clip(-_LARGEST_VALUE, _LARGEST_VALUE).astype(np.float32))

    def read(self, source: Source, labels: Labels | None = None) -> Iterator[Examples]:
        """Every row, with its values as written. With `labels`, each must have its own."""
        source.expect(self.kind, "the training data was")
        for piece in ahead(source.sparse_pieces(ALONE, labels is not None)):
            ids, has_unknown = self._index.find(piece.examples.ids)
            piece.examples.labels = labels and labels.encode(checked_labels(piece, labels))
            yield self.in_order(dataclasses.replace(piece.examples, ids=narrowed(ids)[0]), has_unknown)
