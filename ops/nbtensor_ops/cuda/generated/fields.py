"""Joining the CSR matrices of a collection's fields in two launches, however many fields there are.

Each sample gets a row for each field. Where that starts is a sum over the fields' own `indptr`, so it takes no scan.
"""

from collections.abc import Sequence
from typing import Any

from nbtensor_ops.cuda.generated.parts import MOST_WORDS, PartSource
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.cuda.sparse.patterns import row_of
from nbtensor_ops.kernel import INT64
from nbtensor_ops.recording import Place

# Each field takes five words of a launch's arguments.
MOST_FIELDS = MOST_WORDS // 5 - 1


def _record_starts(recording: DeviceRecording, matrices: Sequence[Any], indptr: Place) -> None:
    source = PartSource("join_rows", INT64)
    source.line(f"sample, field = split(task, {len(matrices)})")
    source.line("start = 0")
    for field, matrix in enumerate(matrices):
        source.line(f"start += {source.buffer('indptr', matrix.indptr)}[sample + ({field} < field)]")
    source.line(f"{source.buffer('out', indptr, True)}[task] = start")
    recording.add(source.part(indptr.size))


def record_joined(recording: DeviceRecording, matrices: Sequence[Any], starts: Sequence[int]) -> None:
    """Record the outputs `values`, `indices` and `indptr`. Each matrix has its columns moved to its one of `starts`."""
    count, samples = sum(matrix.indices.size for matrix in matrices), matrices[0].shape[0]
    values, indices = recording.output((count,), matrices[0].values.dtype), recording.output((count,), INT64)
    indptr = recording.output((samples * len(matrices) + 1,), INT64)
    _record_starts(recording, matrices, indptr)
    source = PartSource("join_entries", INT64)
    source.line(f"entry, samples = task, {source.number('samples', samples)}")
    for field, (matrix, start) in enumerate(zip(matrices, starts, strict=True)):
        own, size = source.buffer("indptr", matrix.indptr), source.number("size", matrix.indices.size)
        with source.block(f"if entry < {size}"):
            source.line(f"row = {source.use(row_of)}({own}, samples, entry)")
            source.line(f"at = {source.buffer('joined', indptr)}[row * {len(matrices)} + {field}] + entry - {own}[row]")
            column = f"{source.buffer('indices', matrix.indices)}[entry] + {source.number('start', start)}"
            source.line(f"{source.buffer('columns', indices, True)}[at] = {column}")
            source.line(f"{source.buffer('moved', values, True)}[at] = {source.buffer('values', matrix.values)}[entry]")
            source.line("return")
        source.line(f"entry -= {size}")
    recording.add(source.part(count))
