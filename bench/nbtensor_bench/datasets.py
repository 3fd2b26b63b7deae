"""Two-class data for `train`: LibSVM files, or built-in synthetic clicks."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from scipy import sparse

import nbtensor as mx
from nbtensor_bench.cli import CommandError

# Sizes in stored entries. A block is shuffled as one, and what is too large to keep waits in a file.
BLOCK_ENTRIES = 2**23
MAX_KEPT_ENTRIES = 2**25

_HELD_OUT_SHARE = 0.2
_ANY_INDEX = 2**63 - 1
_ROWS_PER_READ = 1024
_LARGEST_LOOKUP = 2**25  # a table of this many indices is far faster than a search, and still small


class Block(NamedTuple):
    """A SciPy CSR matrix, and a label for each of its rows."""

    features: Any
    labels: Any

    def rows(self, chosen: Any) -> "Block":
        """Some of the examples."""
        return Block(self.features[chosen], self.labels[chosen])

    def entries(self) -> int:
        """How many values and labels are stored."""
        return int(self.features.nnz) + len(self.labels)


Blocks = Callable[[], Iterable[Block]]


class Dataset(NamedTuple):
    """Training and held-out examples, with features from -1 to 1 and labels of -1 and +1."""

    description: str
    features: int
    training_examples: int
    training: Blocks
    held_out: Blocks


def synthetic_clicks(seed: int, examples: int = 500_000, fields: int = 20, ids_per_field: int = 50_000) -> Dataset:
    """One id from each field, a few of them common and most rare. Ids and pairs of ids sway the click."""
    random = np.random.default_rng(seed)
    width = fields * ids_per_field
    ranks = (ids_per_field ** random.random((examples, fields), np.float32) ** 3).astype(np.int32) - 1
    columns = np.minimum(ranks, ids_per_field - 1) + np.arange(0, width, ids_per_field, dtype=np.int32)
    score = random.normal(0, 0.5, width).astype(np.float32)[columns].sum(axis=1)
    tastes = random.normal(0, 1, (4 * ids_per_field, 2))
    for first in (0, 2):
        score += (tastes[columns[:, first]] * tastes[columns[:, first + 1]]).sum(axis=1)
    labels = np.where(score - score.mean() - 1 > random.logistic(size=examples), 1, -1).astype(np.float32)
    parts = np.ones(columns.size, np.float32), columns.ravel(), np.arange(0, columns.size + 1, fields)
    everything, cut = (
        Block(sparse.csr_matrix(parts, (examples, width)), labels),
        round(examples * (1 - _HELD_OUT_SHARE)),
    )
    training, held_out = [everything.rows(slice(cut))], [everything.rows(slice(cut, None))]
    return Dataset("built-in synthetic clicks", width, cut, lambda: training, lambda: held_out)


def _read(path: str) -> Iterator[Block]:
    """The examples of a file, with their indices and labels as it has them."""
    batches = mx.io.LibSVMIter(path, (_ANY_INDEX,), batch_size=_ROWS_PER_READ, round_batch=False, dtype="float64")
    waiting: list[Block] = []
    entries = examples = 0
    for batch in batches:
        count = _ROWS_PER_READ - batch.pad
        block = Block(batch.data[0].asscipy()[:count], batch.label[0].asnumpy()[:count])
        if not (np.isfinite(block.features.data).all() and np.isfinite(block.labels).all()):
            row = next(i for i in range(count) if not np.isfinite([block.labels[i], *block.features[i].data]).all())
            raise CommandError(f"{path}, example {examples + row + 1}: cannot train on NaN or infinity")
        waiting.append(block)
        entries, examples = entries + block.entries(), examples + count
        if entries >= BLOCK_ENTRIES:
            yield _joined(waiting)
            waiting, entries = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    features, labels = zip(*blocks, strict=True)
    return Block(sparse.vstack(features, "csr"), np.concatenate(labels))


class _Shelf:
    """Holds blocks in memory until `MAX_KEPT_ENTRIES` are there, and the rest in a temporary file."""

    def __init__(self) -> None:
        self._entries = 0
        self._file: IO[bytes] | None = None

    def put(self, block: Block) -> Callable[[], Block]:
        """Returns a function that gives the block back."""
        self._entries += block.entries()
        if self._entries <= MAX_KEPT_ENTRIES:
            return lambda: block
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, os.SEEK_END)
            with open(self._file.fileno(), "wb", closefd=False) as writer:
                pickle.dump(block, writer, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            cause = f"cannot keep the examples in {tempfile.gettempdir()}: {error.strerror}"
            raise CommandError(f"{cause}; set TMPDIR to a folder with more room") from None
        return lambda: self._take(offset)

    def _take(self, offset: int) -> Block:
        assert self._file is not None
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(offset)
            block: Block = pickle.load(reader)
        return block


def _kept_if_small(blocks: Blocks) -> Blocks:
    """`blocks`, served from memory after one whole pass if they fit there."""
    kept: list[Block] = []

    def passes() -> Iterator[Block]:
        if kept:
            yield from kept
            return
        seen, entries = [], 0
        for block in blocks():
            entries += block.entries()
            seen.append(block)
            if entries > MAX_KEPT_ENTRIES:
                seen.clear()
            yield block
        kept.extend(seen)

    return passes


def _examples_of(path: str) -> Blocks:
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):  # a pipe can be read only once
        shelved = list(map(_Shelf().put, _read(path)))
        return lambda: (take() for take in shelved)
    return _kept_if_small(lambda: _read(path))


def _mixed(blocks: Iterable[Block], count: int, seed: int) -> Blocks:
    """The examples dealt at random into `count` blocks, so that each is a fair sample however the file is sorted."""
    random, shelf = np.random.default_rng([seed, 1]), _Shelf()
    piles: list[list[Callable[[], Block]]] = [[] for _ in range(count)]
    for block in blocks:
        dealt = np.array_split(random.permutation(len(block.labels)), count)
        for pile, rows in zip(random.permutation(count), dealt, strict=True):
            if len(rows):
                piles[pile].append(shelf.put(block.rows(np.sort(rows)) if count > 1 else block))
    return lambda: (_joined([take() for take in pile]) for pile in piles if pile)


def _listed(labels: Any) -> str:
    return ", ".join(f"{label:g}" for label in labels[:5]) + (", ..." if len(labels) > 5 else "")


class _Coding:
    """What a pass over the training file finds: its two labels, its features, and the largest size of each."""

    def __init__(self, blocks: Blocks, path: str) -> None:
        self.classes, self.indices, self.sizes = np.zeros(0), np.zeros(0, np.int64), np.zeros(0)
        self.block_lengths = []
        for features, labels in blocks():
            self.classes = np.union1d(self.classes, labels)
            if len(self.classes) > 2:
                raise CommandError(f"{path} has the labels {_listed(self.classes)}, but train needs two classes")
            indices = np.concatenate([self.indices, features.indices])
            sizes, in_order = np.concatenate([self.sizes, np.abs(features.data)]), np.sort(indices)
            self.indices = in_order[np.diff(in_order, prepend=-1) > 0]
            self.sizes = np.full(len(self.indices), np.finfo(float).tiny)
            np.maximum.at(self.sizes, self.columns_of(indices), sizes)
            self.block_lengths.append(len(labels))
        if len(self.classes) < 2:
            raise CommandError(f"every label in {path} is {_listed(self.classes)}, but train needs two classes")
        if not len(self.indices):
            raise CommandError(f"{path} has labels but no index:value pairs")

    def columns_of(self, indices: Any) -> Any:
        """The position of each of `indices` among the known ones. That of an unknown one is arbitrary."""
        if self.indices.max(initial=0) >= _LARGEST_LOOKUP:
            return np.searchsorted(self.indices, indices).clip(max=len(self.indices) - 1)
        table = np.zeros(self.indices.max(initial=0) + 1, np.int32)
        table[self.indices] = np.arange(len(self.indices))
        return table.take(indices, mode="clip")

    def check_labels(self, blocks: Blocks, path: str) -> None:
        """Refuse labels that the training file does not explain. Beside 1, a file may write 0 for -1 or -1 for 0."""
        known = (-1, 0, 1) if tuple(self.classes) in ((0, 1), (-1, 1)) else self.classes
        labels = np.zeros(0)
        for block in blocks():
            labels = np.union1d(labels, block.labels)
            if len(unknown := np.setdiff1d(labels, known)):
                raise CommandError(f"{path} has labels that training lacks: {_listed(unknown)}")
            if np.count_nonzero(labels != self.classes[1]) > 1:
                raise CommandError(f"{path} has both the labels -1 and 0, but training has only {self.classes[0]:g}")

    def apply(self, block: Block) -> Block:
        """Number the features densely and scale them. Those that training never saw count as zero."""
        features = block.features
        columns = self.columns_of(features.indices)
        is_known = self.indices[columns] == features.indices
        values = np.divide(features.data, self.sizes[columns], out=np.zeros(len(columns)), where=is_known)
        parts = values.astype(np.float32), columns, features.indptr.copy()
        scaled = sparse.csr_matrix(parts, (len(block.labels), len(self.indices)))
        scaled.eliminate_zeros()
        return Block(scaled, np.where(block.labels == self.classes[1], 1, -1).astype(np.float32))


def _held_out_count(examples: int) -> int:
    return max(1, round(examples * _HELD_OUT_SHARE))


def from_files(path: str, test_path: str | None, seed: int) -> Dataset:
    """The examples of LibSVM files. With no test file, a random fifth of the training file is held out."""
    examples = _examples_of(path)
    coding = _Coding(examples, path)
    count = sum(coding.block_lengths)

    def share(is_held_out: bool) -> Iterator[Block]:
        random = np.random.default_rng(seed)  # every pass draws the same split
        for block in examples():
            chosen = random.permutation(len(block.labels)) < _held_out_count(len(block.labels))
            yield block.rows(chosen == is_held_out)

    training: Blocks = examples
    if test_path is None:
        training, held_out = (lambda: share(False)), (lambda: share(True))
        count -= sum(map(_held_out_count, coding.block_lengths))
    else:
        test_examples = _examples_of(test_path)
        coding.check_labels(test_examples, test_path)  # now, and not after the training
    held: Blocks = held_out if test_path is None else test_examples
    negative, positive = coding.classes
    return Dataset(
        f"{path} (labels {negative:g} and {positive:g})",
        len(coding.indices),
        count,
        _mixed(map(coding.apply, training()), len(coding.block_lengths), seed),
        lambda: map(coding.apply, held()),
    )
