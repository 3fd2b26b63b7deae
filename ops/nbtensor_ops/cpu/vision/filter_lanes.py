"""Convolution, its transpose and its weight gradient as one product, which `filter_tiles` computes.

|                 | Rows             | Terms                | Lanes    | Panels come from      |
|-----------------|------------------|----------------------|----------|-----------------------|
| Convolution     | output positions | channels and taps    | filters  | the weight            |
| Its transpose   | output positions | filters and taps     | channels | the weight            |
| Weight gradient | channels, taps   | images and positions | filters  | the output's gradient |
"""

import math

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.reductions import reduce
from nbtensor_ops.cpu.vision.filter_tiles import multiply_panels, pack_panels
from nbtensor_ops.cpu.vision.grids import CLASHING_PITCH, Grids, shares_of
from nbtensor_ops.cpu.vision.tables import lattice, remembered
from nbtensor_ops.direct_windows import clamped
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOAT32, INT64, grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, Real
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES, load, store
from nbtensor_ops.windows import UNBOUNDED, Bounds, Window, is_modest, three_axes

# Blocks of terms are added one after another, which would drift in a longer sum.
MOST_TERMS = 1 << 15
_ROWS_PER_BAND = 192
# A band has a whole number of tiles and of vectors.
_BAND_UNIT = 48
# A weight gradient is summed in parts until it has this many tasks, if each part still has enough terms.
_ENOUGH_TASKS = 48
_FEWEST_TERMS = 640
_CLASHING_PLANES = 32
# A block of terms should read about this many lines of the data. It also bounds the terms of a running sum.
_LINES_PER_BLOCK = 72
_MOST_TERMS_PER_LINE = 4
_ROWS_AHEAD = 17

_IN_ORDER = np.zeros((0, 2), INT64)


class Product:
    """The tables for reading `planes` planes of `size` for each group, from `-front` on over an `extent`.

    `multiply_panels` and `pack_panels` describe them. `band` is the number of outputs in a band.
    """

    rows: Buffer
    bands: Buffer
    band: int
    terms: Buffer
    runs: Buffer
    places = _IN_ORDER

    def __init__(self, size: Shape, front: Shape, extent: Shape, planes: int, terms_per_line: int) -> None:
        size, front, extent = three_axes(size), three_axes(front, 0), three_axes(extent)
        self.meets_padding = any(pad > 0 or span - pad > n for n, pad, span in zip(size, front, extent, strict=True))
        self.grids, self.pitch, self.steps = None, math.prod(size), (size[1] * size[2], size[2], 1)
        self.corner = -sum(pad * step for pad, step in zip(front, self.steps, strict=True))
        if self.meets_padding or (planes >= _CLASHING_PLANES and self.pitch % CLASHING_PITCH == 0):
            self.grids = Grids(size, [[-pad] for pad in front], (1, 1, 1), extent)
            self.pitch, self.steps, self.corner = self.grids.pitch, self.grids.steps, 0
        self.group_step = planes * self.pitch
        # Where each line serves several terms, there is time to wait for it without a prefetch.
        terms_per_block = _LINES_PER_BLOCK * min(terms_per_line, _MOST_TERMS_PER_LINE)
        self.blocking = terms_per_block, _ROWS_AHEAD if terms_per_line <= 2 else 0

    def positions(self, counts: Shape, gaps: Shape) -> list[Buffer]:
        """For each axis, where `counts` elements lie that are `gaps` apart."""
        axes = zip(counts, gaps, self.steps[-len(counts) :], strict=True)
        return [np.arange(count) * (gap * step if count > 1 else 0) for count, gap, step in axes]

    def arrange(self, sources: Buffer, phases: Buffer | None = None, phase_count: int = 1) -> None:
        """Cut the outputs into bands, given where each reads, and sort every band by phase."""
        count = len(sources)
        bands = -(-count // (_ROWS_PER_BAND * min(phase_count, 4)))
        self.band = band = -(-count // (bands * _BAND_UNIT)) * _BAND_UNIT
        starts, numbers = np.arange(0, count, band), np.arange(count)
        if phases is None:
            counts = np.minimum(count - starts, band)
        else:
            keys = numbers // band * phase_count + phases
            counts, numbers = np.bincount(keys, minlength=len(starts) * phase_count), np.argsort(keys, kind="stable")
            sources = sources[numbers]
        # Tiles have 4 or 6 rows. Those that fill them up go to the spare row of the totals.
        lengths = np.maximum(counts + counts % 2, 4) * (counts > 0)
        ends = np.concatenate([[0], lengths.cumsum()])
        fillers_before = ends[:-1] + counts - counts.cumsum()
        places = slice(count) if phases is None else np.arange(count) + fillers_before.repeat(counts)
        self.rows = np.empty((ends[-1] + _ROWS_AHEAD, 2), INT64)
        self.rows[:, 0], self.rows[:, 1] = sources[-1] + self.corner, band
        self.rows[places, 0], self.rows[places, 1] = sources + self.corner, numbers % band
        self.bands = ends[np.arange(0, len(counts), phase_count)[:, None] + np.arange(phase_count + 1)]

    def table_bytes(self) -> int:
        """The memory that the tables take."""
        return sum(table.nbytes for table in (self.rows, self.bands, self.terms, self.runs, self.places))

    def pack(self, source: Buffer, groups: int, lanes: int, columns: int, steps: Shape) -> tuple[Buffer, bool]:
        """The panels, and whether the zeros of the padding will make NaN of them. `steps` go by group and segment."""
        panels = empty((groups * -(-lanes // LANES), len(self.terms), LANES), source.dtype)
        work = len(panels) * len(self.terms) // columns, grain_for(2 * LANES * columns)
        is_spoiled = pack_panels[source.dtype](*work, source, *steps, lanes, columns, self.places, panels)
        return panels, self.meets_padding and bool(is_spoiled)

    def multiply(self, x: Buffer, panels: Buffer, groups: int, bias: Buffer, bounds: Bounds, out: Buffer) -> None:
        """Write `out`, which is (images, lanes of all groups, *rows)."""
        parts, x = len(self.runs), self.grids.of(x) if self.grids else x
        tasks, terms = parts * len(out) * len(self.bands) * len(panels), len(self.terms) // parts
        shares = shares_of(tasks, min(self.band, len(self.rows)) * (terms + LANES))
        sums = out if parts == 1 else empty((parts * len(out), *out.shape[1:]), x.dtype)
        tables = self.group_step, self.rows, self.bands, self.terms, self.runs, *self.blocking
        limits, totals = bounds if parts == 1 else UNBOUNDED, empty((shares, 2, (self.band + 1) * LANES), x.dtype)
        multiply_panels[x.dtype](shares, 1, x, *tables, panels, groups, bias, *limits, totals, sums)
        if parts > 1:
            total = reduce(add, sums.reshape(parts, out.size), (0,))
            _clamp[x.dtype](out.size, grain_for(1), total, *bounds, out)


@kernel([FLOAT32])
def _clamp(lo: int, hi: int, x: Flat, low: Real, high: Real, out: FlatOut) -> None:
    for at in range(lo, hi, LANES):
        store(out, at, hi - at, clamped(load(x, at, hi - at), low, high))


def _parts(terms: int, wanted: int) -> Buffer:
    """The first and the end of each part of a sum, none of which is too long."""
    parts = max(-(-terms // MOST_TERMS), wanted)
    return (np.arange(parts)[:, None] + np.arange(2)) * terms // parts


def _under_windows(size: Shape, window: Window, out_size: Shape, channels: int, terms_per_line: int) -> Product | None:
    axes = zip(out_size, window.stride, window.spans(), strict=True)
    extent = tuple([(count - 1) * step + span for count, step, span in axes])
    is_worthwhile = is_modest(math.prod(extent), size, window, out_size)
    return Product(size, window.pad, extent, channels, terms_per_line) if is_worthwhile else None


@remembered(Product.table_bytes)
def forward_product(size: Shape, window: Window, out_size: Shape, channels: int) -> Product | None:
    """The tables of a convolution with `channels` in each group, unless its planes would be almost all padding."""
    product = _under_windows(size, window, out_size, channels, window.kernel[-1])
    if product:
        product.arrange(lattice(*product.positions(out_size, window.stride)))
        product.terms = lattice(np.arange(channels) * product.pitch, *product.positions(window.kernel, window.dilate))
        product.runs = _parts(len(product.terms), 1)
    return product


@remembered(Product.table_bytes)
def gradient_product(x: Shape, window: Window, y: Shape, groups: int) -> Product | None:
    """The tables of a weight gradient, from the shapes of the data and the output."""
    channels = x[1] // groups
    product = _under_windows(x[2:], window, y[2:], channels, _MOST_TERMS_PER_LINE)
    if product:
        product.arrange(lattice(np.arange(channels) * product.pitch, *product.positions(window.kernel, window.dilate)))
        product.terms = lattice(np.arange(x[0]) * (x[1] * product.pitch), *product.positions(y[2:], window.stride))
        count, tasks = len(product.terms), groups * len(product.bands) * -(-y[1] // groups // LANES)
        product.runs = _parts(count, min(-(-_ENOUGH_TASKS // tasks), count // _FEWEST_TERMS))
    return product


@remembered(Product.table_bytes)
def transposed_product(size: Shape, window: Window, out_size: Shape, filters: int) -> Product | None:
    """The tables of a transposed convolution with `filters` in each group, from planes of `size`.

    Along an axis, tap `k` takes output `i` from `(i + pad) // stride - k * dilate // stride`, if both divisions leave
    the same remainder. That is their phase. The outputs that no tap reaches have a last phase, with no terms.
    """
    axes = list(zip(out_size, window.spans(), window.stride, window.pad, strict=True))
    front = tuple([(span - 1) // step - pad // step for _, span, step, pad in axes])
    extent = tuple([(n - 1 + pad) // step + 1 + ahead for (n, _, step, pad), ahead in zip(axes, front, strict=True)])
    if not is_modest(math.prod(extent), size, window, out_size):
        return None
    product = Product(size, front, extent, filters, -(-window.kernel[-1] // window.periods()[-1]))
    count = window.phase_count()
    sources, shifts, output_phases, tap_phases, between = [], [], [], [], count
    for length, ahead, step, period, taps, stride, dilate, pad in zip(
        out_size, front, product.steps[-len(size) :], window.periods(), *window, strict=True
    ):
        places, remainders = np.divmod(np.arange(length) + pad, stride)
        moves, tap_remainders = np.divmod(np.arange(taps) * dilate, stride)
        known, between = np.sort(tap_remainders[:period]), between // min(taps, period)
        found = np.minimum(np.searchsorted(known, remainders), len(known) - 1)
        sources.append((places + ahead) * step)
        shifts.append(-moves * step)
        output_phases.append(np.where(known[found] == remainders, found * between, count))
        tap_phases.append(np.searchsorted(known, tap_remainders) * between)
    phases, tap_phase = np.minimum(lattice(*output_phases), count), lattice(*tap_phases)
    phase_count = max(count, int(phases.max()) + 1)
    product.arrange(lattice(*sources), phases if phase_count > 1 else None, phase_count)

    # The terms go by phase, then by filter, then by tap.
    widths = np.bincount(tap_phase, minlength=phase_count)
    starts, ranks = np.concatenate([[0], np.cumsum(widths)]), np.argsort(np.argsort(tap_phase, kind="stable"))
    product.places = np.stack([ranks + starts[tap_phase] * (filters - 1), widths[tap_phase]], axis=1)
    product.runs, numbers = starts[None] * filters, np.arange(filters)[:, None]
    product.terms = np.empty(filters * len(ranks), INT64)
    product.terms[product.places[:, 0] + numbers * product.places[:, 1]] = numbers * product.pitch + lattice(*shifts)
    return product
