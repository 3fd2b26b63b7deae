"""Random columns that rows of a CSR pattern do not store, from the same streams as on the CPU."""

from nbtensor_ops.cpu.unseen_draws import tree_levels, tried_unseen, uniform_unseen, weigh_gaps, weighted_unseen
from nbtensor_ops.cuda.kernel import index_kernel, kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Ids, IdsOut, own_tasks, split
from nbtensor_ops.cuda.memory import assign, cast, empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.kernel import FLOAT64, INT64


@index_kernel
def _draw_uniformly(
    tasks: int, key: int, indptr: Ids, indices: Ids, columns: int, rows: Ids, count: int, out: IdsOut
) -> None:
    for i in own_tasks(tasks):
        row = rows[split(i, count)[0]]
        out[i] = uniform_unseen(key, i, (indices, indptr[row], indptr[row + 1]), columns)


def draw_unseen(key: int, indptr: Buffer, indices: Buffer, columns: int, rows: Buffer, count: int) -> Buffer:
    """For each of `rows` in turn, `count` uniform draws from the columns that it does not store, or -1 if none."""
    out = empty((len(rows) * count,), INT64)
    _draw_uniformly(len(out), key, indptr, indices, columns, rows, count, out)
    return out


@kernel([FLOAT64])
def _add_children(tasks: int, first: int, tree: FlatOut) -> None:
    for i in own_tasks(tasks):
        node = first + i
        tree[node] = tree[2 * node] + tree[2 * node + 1]


def weight_tree(weights: Buffer) -> Buffer:
    """The tree of a vector of weights. Its element 1 is their sum, and element 0 is unused."""
    tree = empty((2 * len(weights),), FLOAT64)
    assign(tree[len(weights) :], cast(weights, FLOAT64))
    for level in tree_levels(len(weights)):
        _add_children[FLOAT64](len(level), level.start, tree)
    return tree


@kernel([FLOAT64])
def _draw_by_trials(
    tasks: int, key: int, indptr: Ids, indices: Ids, tree: Flat, columns: int, rows: Ids, count: int, out: IdsOut
) -> None:
    for i in own_tasks(tasks):
        row = rows[split(i, count)[0]]
        out[i] = tried_unseen(key, i, (indices, indptr[row], indptr[row + 1]), tree, columns)


def draw_unseen_by_trials(key: int, indptr: Buffer, indices: Buffer, tree: Buffer, rows: Buffer, count: int) -> Buffer:
    """`draw_unseen` in proportion to weights. It gives up with -1 the more often, the more weight a row has seen."""
    out = empty((len(rows) * count,), INT64)
    _draw_by_trials[FLOAT64](len(out), key, indptr, indices, tree, len(tree) // 2, rows, count, out)
    return out


@kernel([FLOAT64])
def _weigh_gaps(tasks: int, indptr: Ids, indices: Ids, tree: Flat, columns: int, totals: FlatOut) -> None:
    for row in own_tasks(tasks):
        weigh_gaps((indices, indptr[row], indptr[row + 1]), tree, columns, totals, row)


@kernel([FLOAT64])
def _draw_by_gaps(
    tasks: int, key: int, indptr: Ids, indices: Ids, tree: Flat, columns: int, totals: Flat, rows: Ids, out: IdsOut
) -> None:
    for i in own_tasks(tasks):
        row = rows[i]
        out[i] = weighted_unseen(key, i, (indices, indptr[row], indptr[row + 1]), tree, columns, totals, row)


def draw_unseen_by_gaps(key: int, indptr: Buffer, indices: Buffer, tree: Buffer, rows: Buffer) -> Buffer:
    """One weighted draw for each of `rows`, or -1 if its unseen columns have no weight. It reads the whole pattern."""
    height, columns = len(indptr) - 1, len(tree) // 2
    totals, out = empty((len(indices) + height,), FLOAT64), empty(rows.shape, INT64)
    _weigh_gaps[FLOAT64](height, indptr, indices, tree, columns, totals)
    _draw_by_gaps[FLOAT64](len(out), key, indptr, indices, tree, columns, totals, rows, out)
    return out
