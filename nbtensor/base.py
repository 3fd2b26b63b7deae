"""The base of nbtensor's errors, and groups of types, where MXNet programs import it from."""

import numpy as np

from nbtensor.core.errors import MXNetError
from nbtensor.missing import explain_missing

__all__ = ["MXNetError", "integer_types", "mx_real_t", "numeric_types", "string_types"]

integer_types = (int, np.int32, np.int64)
numeric_types = (float, int, np.generic)
string_types = (str,)
mx_real_t = np.float32

explain_missing(__name__)
