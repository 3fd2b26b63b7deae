"""A save: finding the rows that the folder lacks, choosing which of its files stay, and committing the result."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbtensor.core.partial_files import sync_folder
from nbtensor.training.checkpoints import folder as folders
from nbtensor.training.checkpoints.folder import Checkpoint, DamagedCheckpoint, FolderLock
from nbtensor.training.checkpoints.row_files import PLACE, Layer, Listing, RowFile, RowWriter, stacked_blocks
from nbtensor.training.checkpoints.rows import Rows, differing_rows
from nbtensor_ops.backend import HostArray

# A load has all the files open at once.
MOST_FILES = 128
# The files may hold this many times the bytes of the arrays. A save that would pass that writes everything anew.
_MOST_GROWTH = 2
# Beyond this share of an array's bytes, writing all of it costs little more, and frees its earlier layers.
_NEARLY_ALL = 0.85


class _Plan(NamedTuple):
    """The layers of an array that stay, and the new one: its bytes, and for each block a bit for each row to store.

    Without `bits`, it stores every row.
    """

    kept: Sequence[Layer]
    size: int
    bits: list[HostArray] | None = None

    def is_needed(self, rows: Rows) -> bool:
        return bool(self.size) or not self.kept or self.kept[-1].extent != rows.extent

    def places(self, rows: Rows) -> Iterator[HostArray | None]:
        for number, (start, stop) in enumerate(rows.extent.spans()):
            if self.bits is None:
                yield None
            else:
                chosen = np.flatnonzero(np.unpackbits(self.bits[number]).view(bool))
                yield None if len(chosen) == stop - start else chosen


def _changed_rows(rows: Rows, layers: Sequence[Layer], trusts_marks: bool) -> Iterator[HostArray]:
    """For each block, a bool for each row. Where writes were not followed, the saved rows are read and compared."""
    if trusts_marks and rows.marks is not None and layers and layers[-1].extent == rows.extent:
        return (np.array(rows.marks(*span)) for span in rows.extent.spans())
    saved = stacked_blocks(layers, rows.extent)
    return (differing_rows(rows.read(start, start + len(block), None), block) for start, block in saved)


def _plan(rows: Rows, layers: Sequence[Layer], merged: Sequence[RowFile], trusts_marks: bool) -> _Plan:
    """The new layer has the changed rows, and those of the layers in the `merged` files."""
    count, row_bytes = rows.extent
    if layers and (layers[-1].extent.row_bytes != row_bytes or layers[-1].extent.rows > count):
        layers = ()
    absorbed = [layer.chunks() for layer in layers if layer.file in merged]
    size, bits = 0, []
    for changed in _changed_rows(rows, layers, trusts_marks):
        for chunks in absorbed:
            changed[next(chunks)[0]] = True
        listed, whole = int(np.count_nonzero(changed)) * (row_bytes + PLACE.itemsize), len(changed) * row_bytes
        size += min(listed, whole)
        if size > _NEARLY_ALL * rows.extent.nbytes:
            return _Plan((), rows.extent.nbytes)
        bits.append(np.packbits(changed | (listed >= whole)))
    return _Plan(layers[: len(layers) - len(absorbed)], size, bits)


def _files_to_merge(files: Sequence[RowFile]) -> Sequence[RowFile]:
    """If there are too many: the latest files, from the first on that is no larger than its successors together."""
    if len(files) < MOST_FILES:
        return ()
    sizes = [file.listing.size for file in files]
    return files[next((at for at in range(1, len(files)) if sizes[at] <= sum(sizes[at + 1 :])), 1) :]


def _plans(
    arrays: Mapping[str, Rows], old: Checkpoint | None, trusts_marks: bool
) -> tuple[dict[str, _Plan], list[Listing]]:
    """A plan for each array, and the files that stay."""
    if old is not None:
        merged = _files_to_merge(old.files)
        plans = {name: _plan(rows, old.layers.get(name, ()), merged, trusts_marks) for name, rows in arrays.items()}
        used = {layer.file for plan in plans.values() for layer in plan.kept}
        kept = [file.listing for file in old.files if file in used]
        size = sum(file.size for file in kept) + sum(plan.size for plan in plans.values())
        if size <= _MOST_GROWTH * sum(rows.extent.nbytes for rows in arrays.values()):
            return plans, kept
    return {name: _Plan((), rows.extent.nbytes) for name, rows in arrays.items()}, []


def _write_rows(folder: str, arrays: Mapping[str, Rows], plans: Mapping[str, _Plan]) -> Listing:
    path = os.path.join(folder, folders.new_row_file_name())
    try:
        with open(path, "xb") as file:
            with contextlib.suppress(OSError):  # a checkpoint that was made private stays so
                shutil.copymode(os.path.join(folder, folders.INDEX_NAME), path)
            writer = RowWriter(file)
            for name, plan in plans.items():
                writer.add(name, arrays[name], plan.places(arrays[name]), is_first=not plan.kept)
            listing = writer.finish()
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(path)
        if isinstance(error, OSError) and error.errno and error.filename is None:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    sync_folder(folder)
    return listing


def _earlier_save(folder: str, known: object) -> Checkpoint | None:
    """What a save can build on. A damaged checkpoint is replaced whole."""
    with contextlib.suppress(DamagedCheckpoint):
        index = folders.read_index(folder)
        if index is None:  # with an empty index, a killed first save cannot be taken for an incomplete copy
            folders.write_index(folder, {})
            sync_folder(os.path.dirname(os.path.abspath(folder)))
        elif index:
            old = folders.open_listed(folder, index)
            old.find_layers(is_trusted=old.fingerprint == known)
            return old
    return None


def save(folder: str, arrays: Mapping[str, Rows], contents: object, known: object) -> object:
    """Make `folder` hold `arrays` and a tree of small `contents`, and return its fingerprint.

    The arrays' marks count only if the folder still has the fingerprint `known`.
    """
    os.makedirs(folder, exist_ok=True)
    with FolderLock(folder, is_exclusive=True):
        folders.remove_unlisted(folder)  # what killed saves left
        try:
            old = _earlier_save(folder, known)
            plans, files = _plans(arrays, old, old is not None and old.fingerprint == known)
            del old  # closes its files
            if needed := {name: plan for name, plan in plans.items() if plan.is_needed(arrays[name])}:
                files.append(_write_rows(folder, arrays, needed))
            del plans, needed
            index = {"id": os.urandom(8).hex(), "files": files, "arrays": [*arrays], "contents": contents}
            folders.write_index(folder, index)
            return folders.open_listed(folder, index).fingerprint
        finally:
            folders.remove_unlisted(folder)  # goes by the index on disk, so it is right wherever the save stopped
