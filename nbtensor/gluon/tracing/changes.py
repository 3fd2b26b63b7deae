"""When blocks and parameters last changed, so that a cached graph can tell cheaply that it is current."""

from nbtensor.core.graph import tick


class _Changes:
    __slots__ = ("arrays_replaced_at", "latest")

    def __init__(self) -> None:
        self.latest = self.arrays_replaced_at = 0

    def note(self) -> None:
        """Make every cache check its blocks before its next use. Call it once the change is complete."""
        self.latest = tick()

    def note_replaced_arrays(self) -> None:
        """A parameter has new arrays, and any graph may have captured the old ones."""
        self.arrays_replaced_at = tick()
        self.note()


changes = _Changes()
