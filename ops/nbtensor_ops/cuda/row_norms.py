"""Standardising each row of a matrix, and the gradient of that. The parameters are those of `cpu.row_norms`."""

from nbtensor_ops import maths
from nbtensor_ops.cuda.kernel import kernel, team_for
from nbtensor_ops.cuda.language import Flat, FlatOut, Real, element, fold, lane_in, split, strided, team_tasks
from nbtensor_ops.cuda.memory import cast, empty
from nbtensor_ops.cuda.reductions import reduce
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOATS
from nbtensor_ops.maths import fma
from nbtensor_ops.summation import settle_when_due


@kernel(FLOATS)
def _standardise(
    tasks: int, lanes: int, x: Flat, gamma: Flat, beta: Flat, width: int, groups: int, eps: Real, out: FlatOut,
    means: FlatOut, spreads: FlatOut,
) -> None:  # fmt: skip
    """`groups` is the number of parameters that go by row, or 0 if they go by column."""
    size, zero = element(x, width), element(x, 0)
    for row in team_tasks(tasks, lanes):
        own = strided(row * width + lane_in(lanes), (row + 1) * width, lanes)
        total, recent, pending = zero, zero, 0
        for at in own:
            total, recent, pending = settle_when_due(total, recent + x[at], pending)
        mean = fold(add, total + recent, lanes) / size
        total, recent, pending = zero, zero, 0
        for at in own:
            total, recent, pending = settle_when_due(total, fma(x[at] - mean, x[at] - mean, recent), pending)
        variance = fold(add, total + recent, lanes) / size
        # A variance that overflows gives NaN, where it would give `beta`. To try again, we would have to wait.
        spread = maths.sqrt(variance + eps) + (variance - variance)
        for at in own:
            which = split(row, groups)[1] if groups else at - row * width
            out[at] = fma((x[at] - mean) / spread, gamma[which], beta[which])
        if lane_in(lanes) == 0:
            means[row], spreads[row] = mean, spread


def standardise_rows(x: Buffer, gamma: Buffer, beta: Buffer, eps: float, by_row: bool) -> tuple[Buffer, Buffer, Buffer]:
    """`(x - mean) / spread * gamma + beta`, then each row's `mean` and `spread`, which is `sqrt(variance + eps)`."""
    if x.dtype != gamma.dtype:
        out, means, spreads = standardise_rows(cast(x, gamma.dtype), gamma, beta, eps, by_row)
        return cast(out, x.dtype), means, spreads
    rows, width = x.shape
    results = empty(x.shape, x.dtype), empty((rows,), x.dtype), empty((rows,), x.dtype)
    _standardise[x.dtype](rows, team_for(width), x, gamma, beta, width, len(gamma) * by_row, eps, *results)
    return results


@kernel(FLOATS)
def _standardise_gradient(
    tasks: int, lanes: int, grad: Flat, x: Flat, gamma: Flat, means: Flat, spreads: Flat, width: int, groups: int,
    out: FlatOut, of_gamma: FlatOut,
) -> None:  # fmt: skip
    """`of_gamma` gets each element's term of the gradient of `gamma`."""
    size, zero = element(x, width), element(x, 0)
    for row in team_tasks(tasks, lanes):
        own, mean, spread = strided(row * width + lane_in(lanes), (row + 1) * width, lanes), means[row], spreads[row]
        total, recent, products, recent_products, pending = zero, zero, zero, zero, 0
        for at in own:
            head = grad[at] * gamma[split(row, groups)[1] if groups else at - row * width]
            recent_products = fma(head, (x[at] - mean) / spread, recent_products)
            products, recent_products, _ = settle_when_due(products, recent_products, pending)
            total, recent, pending = settle_when_due(total, recent + head, pending)
        offset, slope = fold(add, total + recent, lanes) / size, fold(add, products + recent_products, lanes) / size
        for at in own:
            head = grad[at] * gamma[split(row, groups)[1] if groups else at - row * width]
            standard = (x[at] - mean) / spread
            out[at], of_gamma[at] = (head - offset - standard * slope) / spread, grad[at] * standard


def standardise_rows_gradient(
    grad: Buffer, x: Buffer, gamma: Buffer, means: Buffer, spreads: Buffer, by_row: bool
) -> tuple[Buffer, Buffer, Buffer]:
    """The gradients of `x`, `gamma` and `beta`, given that of the first result of `standardise_rows`."""
    if x.dtype != gamma.dtype:
        wide = cast(grad, gamma.dtype), cast(x, gamma.dtype)
        out, of_gamma, of_beta = standardise_rows_gradient(*wide, gamma, means, spreads, by_row)
        return cast(out, x.dtype), of_gamma, of_beta
    (rows, width), count, out, terms = x.shape, len(gamma), empty(x.shape, x.dtype), empty(x.shape, x.dtype)
    launch = _standardise_gradient[x.dtype]
    launch(rows, team_for(width), grad, x, gamma, means, spreads, width, count * by_row, out, terms)
    cube = (rows // (count or 1), count, width) if by_row else (rows, count, 1)
    of_gamma, of_beta = (reduce(add, part.reshape(cube), (0, 2)).reshape(count) for part in (terms, grad))
    return out, of_gamma, of_beta
