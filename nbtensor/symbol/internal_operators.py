"""The MXNet operators that stand, in a saved graph, for the internal ones that indexing and views leave in a trace."""

from typing import Any

from nbtensor.operators.slicing import Region


def _bounds(region: Region) -> dict[str, Any]:
    return {
        "begin": [span.start if span else 0 for span in region],
        "end": [(None if span.stop < 0 else span.stop) if span else 0 for span in region],
        "step": [span.step if span else 1 for span in region],
    }


def saved_form(op: Any) -> tuple[str, dict[str, Any]] | None:
    """The name and attributes to save in place of those of `op`, if it is such an operator."""
    if op.name == "_copyto":
        return "_copy", {}
    if op.name in ("_view_as", "_stretch") and op.shape and 0 not in op.shape:
        return "Reshape" if op.name == "_view_as" else "broadcast_to", {"shape": op.shape}
    if op.name == "_take_region":
        return "slice", _bounds(op.spans)
    return None
