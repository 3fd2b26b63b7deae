"""Adding up what the samples of a region contribute to a sum over the batch."""

from nbtensor_ops.cuda.generated.parts import part_of
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.cuda.language import Flat, FlatOut, Real, element, fold, split, strided
from nbtensor_ops.formulas import add
from nbtensor_ops.language import inline
from nbtensor_ops.layout import power_of_two_from
from nbtensor_ops.recording import Place


@inline
def _add_samples(
    task: int, lanes: int, terms: Flat, count: int, size: int, chunk: int, divisor: Real, out: FlatOut
) -> None:
    at, lane = split(task, lanes)
    number, column = split(at, size)
    total = element(out, 0)
    for row in strided(number * chunk + lane, min(number * chunk + chunk, count), lanes):
        total += terms[row * size + column]
    total = fold(add, total, lanes)
    if lane == 0:
        out[at] = total / divisor


def record_total(recording: DeviceRecording, terms: Place, divisor: float, out: Place) -> None:
    """Record each column's total over `divisor`. Chunks of rows follow from the shape, and so does the rounding."""
    device, (count, size) = recording.device, terms.shape
    # Few columns would leave a warp's loads scattered in any case, so a whole block shares their rows.
    lanes = 1 if size >= device.warp else device.block if count > device.warp else power_of_two_from(count)
    chunk = max(lanes, 2) * device.span
    chunks = -(-count // chunk)
    sums = out if chunks == 1 else recording.temporary((chunks, size), out.dtype)
    arguments = lanes, terms, count, size, chunk, float(divisor) if chunks == 1 else 1.0, sums
    recording.add(part_of(_add_samples, chunks * size, *arguments, lanes=lanes, dtype=out.dtype))
    if chunks > 1:
        record_total(recording, sums, divisor, out)
