"""The first few elements of each row of a float32 product, which is never stored.

A task takes a band of rows through a piece of the columns. It computes a tile's rows of one block of columns at a time,
in the order of sums that `gemm` would use, and offers them to each row's list while they are in the first-level cache.
"""

from typing import Any, NamedTuple

from nbtensor_ops.cpu.linalg.blocks import even_share
from nbtensor_ops.cpu.linalg.epilogue import NOTHING, finish_block, kernel_arguments
from nbtensor_ops.cpu.linalg.gemm import order_of_sums
from nbtensor_ops.cpu.linalg.packing import pack_strips
from nbtensor_ops.cpu.linalg.tiles import TILE_ROWS, multiply_strip, strip_width, tile_height
from nbtensor_ops.cpu.lookup.candidates import GROUP, LARGEST_KEY, list_size, offer, read_lists, start_list
from nbtensor_ops.cpu.lookup.grouping import NO_IDS
from nbtensor_ops.cpu.reductions import inner_product
from nbtensor_ops.kernel import FLOAT32, INT64, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRowsOut, Ids, Real, inline
from nbtensor_ops.launcher import get_num_threads
from nbtensor_ops.products import Epilogue, Product
from nbtensor_ops.routines import Stage

# How the right factor is stored.
_DEPTH_FIRST, _DEPTH_LAST, _PACKED = range(3)
# A packed block stays in the second-level cache, and a tile's scores for it in the first.
_BLOCK_ELEMENTS, _MOST_COLUMNS = 32 << 10, 8 * GROUP
_MOST_ROWS = 170 * TILE_ROWS
_DEEPEST = 4096
# Limits on what more threads may add: to the lists, and to the packed blocks.
_MOST_LIST_BYTES, _MOST_SCRATCH_BYTES = 24 << 20, 24 << 20
# Multiplications that are worth a task.
_TASK_WORK = 1 << 21
# Filling a list again costs about as much for each kept score as packing this many elements.
_LIST_COST = 800


class Ranking(NamedTuple):
    """How many elements to take, and which come first. Ties keep their order."""

    kept: int
    is_ascending: bool
    is_nan_first: bool


@inline
def _tile_scores(left: Any, right: Any, depth: int, stretch: int, target: Any, height: int, width: int) -> None:
    """Each step prefetches some of what `right` says will be needed next."""
    (a, a_at, a_row, a_step), (b, b_at, (wanted, wanted_at, pace)), (out, at, block) = left, right, target
    strip = strip_width(out)
    for k in range(0, depth, stretch):
        tile, terms = (a, a_at + k * a_step, a_row, a_step), min(stretch, depth - k)
        for j in range(0, width, strip):
            part = b, b_at + j * depth + k * strip, strip, (wanted, wanted_at, pace)
            multiply_strip(tile, part, terms, (out, at + j, block, k > 0), height, min(strip, width - j), True)
            wanted_at += terms * pace


@kernel([FLOAT32])
def _offer_scores(
    lo: int, hi: int, scratch: FlatOut, packed: Flat, a: Flat, b: Flat, bias: Flat, residual: Flat,
    low: Real, high: Real, steps: int, rows: int, depth: int, columns: int, a_row: int, a_step: int, b_form: int,
    stretch: int, block: int, band: int, piece: int, parts: int, count: int, direction: int, nan_key: int,
    indptr: Ids, indices: Ids, offset: int, lists: IdRowsOut,
) -> None:  # fmt: skip
    """The range is of `parts`, as in `blocks`. `packed` is `scratch` again. A `stretch` of 0 takes inner products."""
    bands, own, strip = (rows + band - 1) // band, scratch.size // parts * lo, strip_width(scratch)
    tasks, room, blocks = len(lists) // rows * bands, own + TILE_ROWS * block, 1
    while blocks * block < piece:
        blocks *= 2
    for task in range(tasks * lo // parts, tasks * hi // parts):
        first, start, first_list = task % bands * band, task // bands * piece, task // bands * rows
        last, stop, jump = min(first + band, rows), min(start + piece, columns), int(blocks * 0.618) | 1
        pace = min(strip // ((last - first + TILE_ROWS - 1) // TILE_ROWS) + 1, 16) if b_form != _DEPTH_FIRST else 0
        for row in range(first, last):
            start_list(lists, first_list + row)
        for turn in range(blocks):
            # In this scattered order, few blocks of sorted scores beat all that came before them.
            column, following = start + (turn * jump & blocks - 1) * block, turn + 1
            width, row = min(block, stop - column), first
            if width <= 0:
                continue
            while start + (following * jump & blocks - 1) * block >= stop:
                following += 1
            wanted_at = (start + (following * jump & blocks - 1) * block) * depth
            source, b_at = b, column * depth
            if stretch and b_form != _PACKED:
                stored = (b, b_at, depth, True) if b_form == _DEPTH_LAST else (b, column, columns, False)
                pack_strips(stored, depth, width, scratch, room)
                source, b_at = packed, room
            while row < last:
                height = tile_height(last - row)
                if stretch:
                    left, right = (a, row * a_row, a_row, a_step), (source, b_at, (b, wanted_at, pace))
                    _tile_scores(left, right, depth, stretch, (scratch, own, block), height, width)
                    wanted_at += width // strip * depth * pace
                for j in range(0 if stretch else width):
                    for i in range(height):
                        scratch[own + i * block + j] = inner_product(a, (row + i) * depth, b, b_at + j * depth, depth)
                if steps != NOTHING:
                    finish_block((bias, residual, low, high, steps), scratch, own, height, width, column, block)
                for i in range(height):
                    line, skipped = first_list + row + i, (indptr, indices, row + i, offset)
                    offer(scratch, own + i * block, width, column, lists, line, (count, direction, nan_key), skipped)
                row += height


def can_rank(product: Product, epilogue: Epilogue, count: int) -> bool:
    """Whether `rank_into` takes a float32 product."""
    stack, rows, depth, columns = product[:4]
    fits = stack == 1 and rows > 0 and 0 < depth <= _DEEPEST and 0 < count <= columns < LARGEST_KEY and columns > 1
    return fits and not epilogue.has_residual and order_of_sums(product, FLOAT32) is not None


def most_rows(count: int) -> int:
    """How many rows to give `rank_into` at once, so that their lists stay within half the limit."""
    return max(_MOST_LIST_BYTES // (16 * list_size(count)), 1)


def _cut(product: Product, count: int, block: int) -> tuple[int, int]:
    """The rows in a band and the columns in a piece. Each band packs the columns again, and each piece fills lists."""
    _, rows, depth, columns = product[:4]
    work, threads = (rows + TILE_ROWS) * depth * columns, get_num_threads()
    wanted, bands, pieces = min(threads, work // _TASK_WORK) or 1, -(-rows // _MOST_ROWS), 1
    most_pieces = min(_MOST_LIST_BYTES // (8 * rows * list_size(count)), columns // block)
    while bands * pieces % wanted and bands * pieces < 4 * wanted:
        can_band = rows >= (bands + 1) * TILE_ROWS
        if pieces < most_pieces and (
            not can_band or pieces * rows * (count + 8) * _LIST_COST < bands * depth * columns
        ):
            pieces += 1
        elif can_band:
            bands += 1
        else:
            break
    return even_share(rows, bands, TILE_ROWS), even_share(columns, pieces, block)


def rank_into(
    on: Stage, values: Any, places: Any, inputs: Any, product: Product, epilogue: Epilogue, is_packed: bool,
    ranking: Ranking, skipped: tuple[Any, Any, int] | None = None,
) -> None:  # fmt: skip
    """Write the first elements of each row of what `prepare_matmul` makes of `inputs`, and their int64 columns.

    `skipped` is the indptr and indices of the entries to pass over, and the index that stands for the first column.
    """
    (_, rows, depth, columns, transpose_a, transpose_b), (count, is_ascending, is_nan_first) = product, ranking
    stretch, block = (
        order_of_sums(product, FLOAT32),
        min(max(_BLOCK_ELEMENTS // depth // GROUP, 1) * GROUP, _MOST_COLUMNS),
    )
    (band, piece), room = _cut(product, count, block), block * (TILE_ROWS + (depth if stretch and not is_packed else 0))
    pieces = -(-columns // piece)
    parts = min(-(-rows // band) * pieces, _MOST_SCRATCH_BYTES // (4 * room))
    scratch, lists = on.temporary((parts, room), FLOAT32), on.temporary((pieces * rows, list_size(count)), INT64)
    forms = *((1, rows) if transpose_a else (depth, 1)), _PACKED if is_packed else int(transpose_b)
    order = count, 1 if is_ascending else -1, -LARGEST_KEY if is_nan_first else LARGEST_KEY
    pattern = skipped or (NO_IDS, NO_IDS, 0)
    fixed = *kernel_arguments(epilogue, FLOAT32), rows, depth, columns, *forms, stretch, block, band, piece, parts
    on.launch(_offer_scores[FLOAT32], parts, 1, scratch, scratch, *inputs, *fixed, *order, *pattern, lists)
    read_lists(on, lists, values, places)
    on.release(scratch, lists)
