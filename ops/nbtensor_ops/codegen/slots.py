"""The hash tables in which a fused update finds the slot of a row's sums. Each writes statements for one bucket."""

from nbtensor_ops.codegen.bound import BoundSource

# The sums of a bucket take at most this much of the stack, and their totals as much again.
SUM_BYTES = 1 << 16
_MOST_SLOTS = 512
# Sums this small can afford a slot for every cell.
_TINY_SUM_BYTES = 8


class Slots:
    """Rows take the slots from 1 on as they come, and `cells` name their slots. There is room for `most` rows.

    The statements use the variables `position` of a row, and `used` for how many there are.
    """

    _cells_per_row = 4
    # Whether the sums must be zeros at the start. If not, a new row starts from slot 0, which always is.
    needs_zeros = False
    # The text of the number of slots that may hold sums.
    in_use = "(used + 1)"

    def __init__(self, source: BoundSource, most: int, int32: str) -> None:
        self.source, self.most, self.cells = source, most, self._cells_per_row * most
        self._hash = f"position * 0x85EBCA6B >> {33 - self.cells.bit_length()} & {self.cells - 1}"
        source.line(f"cells, arrivals = stack({int32}, {self.cells}), stack({int32}, {most + 2})")

    @property
    def count(self) -> int:
        """The number of slots."""
        return self.most + 1

    def _search(self, goes_on: str) -> None:
        self.source.line(f"cell = {self._hash}")
        with self.source.block(f"while {goes_on}"):
            self.source.line(f"cell = cell + 1 & {self.cells - 1}")

    def find(self) -> None:
        """Look for the row, and count it if it is new."""
        # An empty cell names slot 0, so one test ends the search for a new row and for a known one.
        self.source.line("arrivals[0] = position")
        self._search("arrivals[cells[cell]] != position")
        self.source.line("old = cells[cell]")
        self.source.line("used += old == 0")

    def take(self) -> None:
        """Set the `slot` of the row that was looked for, and the one that holds its `old` sums."""
        self.source.line("slot = old | used & old - 1 >> 63")  # `old or used`, where a branch would be unpredictable
        self.source.line("cells[cell], arrivals[slot] = slot, position")

    def slot_of(self, number: str) -> str:
        """The text of the slot of a row, by the order of their arrival from 1 on."""
        return number

    def position_of(self, number: str) -> str:
        """The text of its position."""
        return f"arrivals[{number}]"


class _CellsAsSlots(Slots):
    """Each cell is a slot, and holds its row's position plus 1. That saves a load for each entry."""

    _cells_per_row = 2
    needs_zeros = True
    in_use = "len(cells)"

    @property
    def count(self) -> int:
        return self.cells

    def find(self) -> None:
        self._search("min(cells[cell], cells[cell] ^ position + 1) != 0")
        self.source.line("arrivals[used + 1] = cell")
        self.source.line("used += cells[cell] == 0")

    def take(self) -> None:
        self.source.line("old = slot = cell")
        self.source.line("cells[cell] = position + 1")

    def slot_of(self, number: str) -> str:
        return f"arrivals[{number}]"

    def position_of(self, number: str) -> str:
        return f"cells[arrivals[{number}]] - 1"


def slots_for(slot_bytes: int) -> tuple[type[Slots], int]:
    """The kind of table for sums of this size, and the most rows that it is to hold."""
    if slot_bytes <= _TINY_SUM_BYTES:
        return _CellsAsSlots, 2 * _MOST_SLOTS
    return Slots, min(1 << (SUM_BYTES // slot_bytes).bit_length() - 1, _MOST_SLOTS)
