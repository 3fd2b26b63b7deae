"""How the threads of a team share the columns of a table's row."""

import contextlib
from collections.abc import Iterator

from nbtensor_ops.cuda.generated.parts import PartSource
from nbtensor_ops.layout import power_of_two_from

# A thread has the loads of this many columns in flight, and finds the row once for all of them.
_MOST_HELD = 4


class Columns:
    """`lanes` threads take neighbouring columns of a row of `width`, and each holds `held` at a time, `lanes` apart.

    That fills the memory's sectors as wider loads would, for any dtype and alignment. The statements use the
    variable `lane`.
    """

    def __init__(self, width: int, warp: int) -> None:
        whole = power_of_two_from(width)
        self.width, self.lanes = width, min(whole, max(warp // 4, whole // _MOST_HELD), warp)
        self.held = min(-(-width // self.lanes), _MOST_HELD)
        self.is_one_round = width <= self.lanes * self.held

    @contextlib.contextmanager
    def rounds(self, source: PartSource) -> Iterator[list[str]]:
        """Open the loop over the row, which all lanes go through alike. Gives the columns to read, all within it."""
        step = self.lanes * self.held
        with (
            contextlib.nullcontext()
            if self.is_one_round
            else source.block(f"for j in strided(0, {self.width}, {step})")
        ):
            source.line(f"column = lane{'' if self.is_one_round else ' + j'}")
            columns = [f"column + {k * self.lanes}" for k in range(self.held)]
            yield [source.let("c", f"min({x}, {self.width - 1})" if self.width % step else x) for x in columns]

    def reaches(self, k: int) -> str | None:
        """The condition under which the row has this thread's column `k`, or None if it always has."""
        return f"column + {k * self.lanes} < {self.width}" if self.width % (self.lanes * self.held) else None

    def own(self, source: PartSource, k: int) -> contextlib.AbstractContextManager[None]:
        """Open a block that runs only if the row reaches this thread's column `k`."""
        return source.block(f"if {condition}") if (condition := self.reaches(k)) else contextlib.nullcontext()
