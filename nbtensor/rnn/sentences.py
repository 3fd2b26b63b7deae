"""Sentences as batches of ids, in buckets of similar length."""

import bisect
import collections
import itertools
import logging
import random
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.arguments import DTypeLike, as_choice, as_dtype, as_int, as_ints
from nbtensor.core.errors import InvalidArgument
from nbtensor.io import DataBatch, DataDesc, DataIter
from nbtensor_ops.backend import HostArray


def encode_sentences(
    sentences: Iterable[Iterable[Hashable]],
    vocab: dict[Any, int] | None = None,
    invalid_label: int = -1,
    invalid_key: Hashable = "\n",
    start_label: int = 0,
    unknown_token: Hashable = None,
) -> tuple[list[list[int]], dict[Any, int]]:
    """The sentences as lists of ids, and the vocabulary.

    Without a `vocab`, a new one numbers the words from `start_label` and maps `invalid_key` to `invalid_label`. A word
    that a given `vocab` lacks becomes `unknown_token`, which is added to it if necessary, or else is an error.
    """
    is_new = vocab is None
    words = {invalid_key: invalid_label} if vocab is None else vocab
    taken = {invalid_label, *words.values()}
    free = (label for label in itertools.count(start_label) if label not in taken)

    def encode(word: Hashable) -> int:
        if word not in words and not is_new:
            if unknown_token is None:
                raise InvalidArgument(f"the word {word!r} is not in the vocabulary; pass an unknown_token")
            word = unknown_token
        if word not in words:
            words[word] = next(free)
        return words[word]

    encoded = [[encode(word) for word in sentence] for sentence in sentences]
    if is_new and unknown_token is not None:
        encode(unknown_token)
    return encoded, words


class BucketSentenceIter(DataIter):
    """Batches of sentences for a language model: the label of each id is the next id.

    Each sentence is padded with `invalid_label` to the smallest of `buckets` that holds it. By default the longest
    length is a bucket, as is each one with a whole batch of sentences. Buckets that are given also cap the length:
    longer sentences are left out. Rows of `invalid_label` fill a bucket's last batch, and `pad` counts them.
    Each epoch shuffles with the global generators of `random` and `numpy.random`.
    """

    def __init__(
        self,
        sentences: Sequence[Sequence[int]],
        batch_size: int,
        buckets: Sequence[int] | None = None,
        invalid_label: int = -1,
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: DTypeLike = "float32",
        layout: str = "NT",
    ) -> None:
        super().__init__(as_int(batch_size, "batch_size"))
        if self.batch_size < 1:
            raise InvalidArgument(f"batch_size must be positive, not {batch_size}")
        self.layout = as_choice(layout, "layout", ("NT", "TN"))
        self.data_name, self.label_name, self.dtype, self.invalid_label = data_name, label_name, dtype, invalid_label
        counts = collections.Counter(map(len, sentences))
        longest = max(counts, default=0)
        usual = [length for length, count in counts.items() if length and (count >= batch_size or length == longest)]
        sizes = sorted(set(as_ints(buckets, "buckets") or usual))
        if not sizes or sizes[0] < 1:
            raise InvalidArgument("needs buckets of positive length, or a sentence that is not empty")
        self.data = self._padded(sentences, sizes)
        self.buckets = [table.shape[1] for table in self.data]
        self.default_bucket_key = self.buckets[-1]
        self.provide_data, self.provide_label = self._describe(self.default_bucket_key)
        self.idx = [
            (bucket, start) for bucket, table in enumerate(self.data) for start in range(0, len(table), self.batch_size)
        ]
        self.reset()

    def _padded(self, sentences: Sequence[Sequence[int]], sizes: list[int]) -> list[HostArray]:
        """A table of sentences for each bucket that gets any."""
        groups = collections.defaultdict(list)
        for sentence in sentences:
            groups[bisect.bisect_left(sizes, len(sentence))].append(sentence)
        too_long, tables = groups.pop(len(sizes), ()), []
        if not groups:
            raise InvalidArgument(f"no sentence fits the buckets {sizes}")
        if too_long:
            logging.warning("left out %d sentences that are longer than the largest bucket", len(too_long))
        exact = np.float64 if as_dtype(self.dtype).kind == "f" else np.int64
        for bucket, group in sorted(groups.items()):
            table = np.full((len(group), sizes[bucket]), self.invalid_label, exact)
            for row, sentence in zip(table, group, strict=True):
                row[: len(sentence)] = sentence
            tables.append(self._in_own_dtype(table))
        return tables

    def _in_own_dtype(self, table: HostArray) -> HostArray:
        with np.errstate(all="ignore"):
            ids = table.astype(as_dtype(self.dtype))
        changed = table[(ids != table) & (table == np.trunc(table))]
        if changed.size:
            raise InvalidArgument(f"{ids.dtype} cannot hold the id {changed[0]:.0f}; pass dtype='int64'")
        return ids

    def _describe(self, length: int) -> list[list[DataDesc]]:
        shape = (self.batch_size, length) if self.layout == "NT" else (length, self.batch_size)
        dtype = as_dtype(self.dtype).type
        return [[DataDesc(name, shape, dtype, self.layout)] for name in (self.data_name, self.label_name)]

    def reset(self) -> None:
        """Shuffle the sentences and the batches, and start the next epoch."""
        self.curr_idx = 0
        random.shuffle(self.idx)
        for table in self.data:
            np.random.shuffle(table)

    def next(self) -> DataBatch:
        """The next batch, whose `bucket_key` is its length."""
        if self.curr_idx == len(self.idx):
            raise StopIteration
        bucket, start = self.idx[self.curr_idx]
        ids = self.data[bucket][start : start + self.batch_size]
        pad = self.batch_size - len(ids)
        if pad:
            ids = np.pad(ids, ((0, pad), (0, 0)), constant_values=self.invalid_label)
        following = np.full_like(ids, self.invalid_label)
        following[:, :-1] = ids[:, 1:]
        data, label = ([nd.array(x if self.layout == "NT" else x.T, dtype=self.dtype)] for x in (ids, following))
        self.curr_idx += 1
        return DataBatch(data, label, pad, None, self.buckets[bucket], *self._describe(self.buckets[bucket]))
