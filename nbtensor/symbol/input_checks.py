"""Nodes that refuse inputs for which an exported graph would not compute what its block does."""

from collections.abc import Mapping, Sequence

from nbtensor.core.errors import InvalidArgument
from nbtensor.symbol.attributes import from_text

# The attribute of such a node: the shape that its first input must have, with None for any size.
REQUIRED_SHAPE = "__required_shape__"

Required = tuple[int | None, ...]


def required_shape(attrs: Mapping[str, str]) -> Required:
    """The shape in the attributes of a node that has one."""
    shape = from_text(REQUIRED_SHAPE, attrs[REQUIRED_SHAPE])
    if not isinstance(shape, tuple) or not all(size is None or type(size) is int for size in shape):
        raise InvalidArgument(f"{REQUIRED_SHAPE} must be a tuple of sizes and None, not {attrs[REQUIRED_SHAPE][:80]!r}")
    return shape


def described(shape: Required) -> str:
    """A required shape, for a message."""
    return str(shape).replace("None", "any")


def check_input(attrs: Mapping[str, str], shape: Sequence[int], is_partial: bool) -> None:
    """Check the shape of a node's first input. In a partial shape, 0 is an unknown size."""
    required = required_shape(attrs)
    pairs = [(size, want) for size, want in zip(shape, required, strict=False) if size or not is_partial]
    if len(shape) != len(required) or any(want not in (None, size) for size, want in pairs):
        raise InvalidArgument(
            f"got the shape {tuple(shape)}, but this graph was exported for the shape {described(required)} and "
            "computes what its block does only for that; export the block again after a call with the new shape"
        )
