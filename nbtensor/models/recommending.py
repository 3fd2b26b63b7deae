"""The best items for users, and similar items, from a matrix factorization."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import Scope
from nbtensor.io.batches import as_count
from nbtensor.io.table.examples import Examples, starts_from
from nbtensor.io.table.table_coding import Categories, TableCoding, keys_of
from nbtensor_ops.backend import HostArray

if TYPE_CHECKING:
    from nbtensor.models.trained import TrainedModel

_RESULTS_AT_ONCE = 2**17


def pairs_of(seen: tuple[HostArray, HostArray]) -> HostArray:
    """The users and items in `TrainedModel.seen`, as two columns."""
    starts, items = seen
    return np.column_stack([np.repeat(np.arange(len(starts) - 1), np.diff(starts)), items])


def seen_in(pairs: HostArray, sizes: list[int]) -> tuple[HostArray, HostArray]:
    """`TrainedModel.seen` for two columns of users and items."""
    places = np.sort(pairs[:, 0].astype(np.int64) * sizes[1] + pairs[:, 1])
    users, items = np.divmod(places[np.diff(places, prepend=-1) > 0], sizes[1])
    return starts_from(np.bincount(users, minlength=sizes[0])), items.astype(np.int32)


class Recommender:
    """Searches all the items of a model, or those `among` some ids. Ids that it does not know are left out."""

    def __init__(self, model: TrainedModel, among: Iterable[object] | None = None) -> None:
        if model.seen is None or not isinstance(model.coding, TableCoding):
            raise InvalidArgument(f"only the model mf can recommend, and this one is {model.settings.model}")
        if isinstance(among, str):
            raise InvalidArgument("among must be a list of items, not one text")
        self._model, (self.users, self.items) = model, model.coding.categories
        self._seen = Examples(model.seen[1], starts=model.seen[0])
        self._candidates, self.unknown = np.arange(1, len(self.items.keys) + 1), 0
        if among is not None:
            ids = self.items.ids(keys_of([*map(str, among)]))
            self._candidates, self.unknown = np.unique(ids[ids > 0]), int((ids == 0).sum())
            if len(ids) and not len(self._candidates):
                raise InvalidArgument("the model knows none of the items to choose among")
        self._places = np.full(len(self.items.keys) + 1, -1)
        self._places[self._candidates] = np.arange(len(self._candidates))

    def _rows(self, matrix: Any, ids: HostArray) -> Any:
        return matrix.take(nd.array(ids, self._model.ctx, "int64"))

    def _best(self, queries: Any, items: Any, k: int, excluded: Examples) -> tuple[HostArray, HostArray]:
        """For each query, the ids of the best candidates, then -1; and their scores."""
        places = self._places[excluded.ids]
        kept = Examples(places, starts=excluded.starts).keeping_entries(places >= 0)
        parts = np.ones(len(kept.ids), np.float32), kept.ids, kept.starts
        exclude = nd.sparse.csr_matrix(parts, (len(kept), len(items)), self._model.ctx)
        scores, found = nd.topk_dot(queries, items, min(k, len(items)), exclude)
        return np.append(self._candidates, -1)[found.asnumpy()], scores.asnumpy()

    def ranked(self, users: HostArray, k: int) -> Iterator[tuple[HostArray, HostArray, HostArray]]:
        """Some of the ids in `users` at a time, with the ids of their best items, then -1, and the raw scores."""
        step = max(1, _RESULTS_AT_ONCE // min(as_count(k, "k"), len(self._candidates) + 1))
        with Scope(False, False):
            queries, items = self._model.net.vectors()
            items = self._rows(items, self._candidates)
        for some in (users[at : at + step] for at in range(0, len(users), step)):
            yield some, *self._best(self._rows(queries, some), items, k, self._seen.take(some))

    def outcomes(self, scores: HostArray) -> HostArray:
        """Raw scores as `predict` gives them: a probability, a rating or a cosine."""
        return [*self._model.outcomes(scores.reshape(-1, 1)).values()][-1]

    @staticmethod
    def _id(categories: Categories, text: str, what: str) -> HostArray:
        if not (ids := categories.ids(keys_of([text])))[0]:
            raise InvalidArgument(f"the {what} {text!r} was not in the training data")
        return ids

    def _listed(self, ids: HostArray, scores: HostArray) -> list[tuple[str, float]]:
        texts = self.items.texts()
        return [(texts[id - 1], score) for id, score in zip(ids.tolist(), scores.tolist(), strict=True) if id > 0]

    def for_user(self, user: str, k: int) -> list[tuple[str, float]]:
        """The best items and their scores."""
        ((_, ids, scores),) = self.ranked(self._id(self.users, user, "user"), k)
        return self._listed(ids[0], self.outcomes(scores))

    def similar(self, item: str, k: int) -> list[tuple[str, float]]:
        """The other items that have the highest cosines, and those."""
        own = self._id(self.items, item, "item")
        with Scope(False, False):
            factors = self._model.net.factors.field_weight(1)
            query, items = (nd.L2Normalization(self._rows(factors, ids)) for ids in (own, self._candidates))
        ids, cosines = self._best(query, items, as_count(k, "k"), Examples(own, starts=np.arange(2)))
        return self._listed(ids[0], cosines[0])
