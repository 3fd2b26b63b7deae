"""Errors, where MXNet programs import them from."""

from nbtensor.core.errors import MXNetError
from nbtensor.missing import explain_missing

__all__ = ["InternalError", "MXNetError"]


class InternalError(MXNetError):
    """A fault in a library itself, rather than in how it was called."""


explain_missing(__name__)
