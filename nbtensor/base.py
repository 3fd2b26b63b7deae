"""The base of nbtensor's errors, where MXNet programs import it from."""

from nbtensor.core.errors import MXNetError

__all__ = ["MXNetError"]
