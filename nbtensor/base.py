"""The base of nbtensor's errors, where MXNet programs import it from."""

from nbtensor.core.errors import MXNetError
from nbtensor.core.missing import explain_missing

__all__ = ["MXNetError"]

explain_missing(__name__)
