"""`nd.sparse`: the sparse arrays, their constructors, and the operators with sparse kernels."""

from nbtensor.core.errors import StorageFallbackError, StorageFallbackWarning
from nbtensor.core.fallback import is_strict, set_strict, strict_mode
from nbtensor.missing import explain_missing
from nbtensor.ndarray.constructors import csr_matrix, row_sparse_array
from nbtensor.ndarray.constructors import sparse_array as array
from nbtensor.ndarray.constructors import sparse_zeros as zeros
from nbtensor.ndarray.sparse_arrays import BaseSparseNDArray, CSRNDArray, RowSparseNDArray
from nbtensor.operators.api import sparse as _operators
from nbtensor.operators.api.sparse import *  # noqa: F403

empty = zeros

__all__ = [
    "BaseSparseNDArray", "CSRNDArray", "RowSparseNDArray", "StorageFallbackError", "StorageFallbackWarning", "array",
    "csr_matrix", "empty", "is_strict", "row_sparse_array", "set_strict", "strict_mode", "zeros",
]  # fmt: skip
__all__ += _operators.__all__

explain_missing(__name__)
