"""A model with all that it needs to predict for new rows."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.modes import Scope
from nbtensor.io.table.examples import Examples
from nbtensor.io.table.labels import BINARY, MULTICLASS, Labels
from nbtensor.io.table.sources import TABLE, Source
from nbtensor.io.table.sparse_rows import LIBSVM, Matrix
from nbtensor.io.table.surveys import Coding
from nbtensor.models.networks import Feeder, batches_of, most_rows
from nbtensor.models.settings import Settings
from nbtensor_ops.backend import HostArray


def sigmoid(scores: HostArray) -> HostArray:
    """The probability for each log odds."""
    return np.exp(-np.logaddexp(0, -scores.astype(np.float64)))


def _source_of(table: Any) -> tuple[Source, str]:
    """Rows in memory, and the library that they come from."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(table).__mro__}
    if "scipy" in libraries and getattr(table, "ndim", 0) == 2:
        matrix = table.tocsr()
        if not np.isfinite(matrix.data).all():
            raise InvalidArgument("the matrix has a value that is NaN or infinite")
        return Source("the matrix", LIBSVM, [Matrix(matrix)]), "scipy"
    if libraries & {"pandas", "pyarrow"} and hasattr(table, "columns"):
        from nbtensor.io.table.typed import Frame  # brings in pyarrow

        return Source("the table", TABLE, [Frame(table)]), "pandas" if "pandas" in libraries else "pyarrow"
    raise WrongType(f"predict takes a pandas or pyarrow table, or a SciPy matrix, not a {type(table).__name__}")


@dataclasses.dataclass(eq=False, repr=False)
class TrainedModel:
    """What `nbtensor train` saves, and `load` returns. `net` is its Gluon block.

    A regression's prediction is `centre + scale * score`. `seen` has the training items of each user of `mf`, as the
    `indptr` and `indices` of a CSR matrix. `states` is the optimizer's, by parameter, if it has been loaded.
    """

    settings: Settings
    coding: Coding
    labels: Labels
    net: Any
    ctx: Context
    centre: float = 0.0
    scale: float = 1.0
    seen: tuple[HostArray, HostArray] | None = None
    states: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def task(self) -> str:
        """`binary`, `multiclass`, `regression` or `ranking`."""
        return self.labels.task

    @property
    def classes(self) -> list[str]:
        """The labels in order, as the training file wrote them. Of two, the second is the positive class."""
        return list(self.labels.classes)

    def __repr__(self) -> str:
        return f"TrainedModel({self.settings.model}, {self.task})"

    def scored(self, blocks: Iterable[Examples]) -> Iterator[tuple[Examples, HostArray]]:
        """Batches of a model's inputs, each with the block's scores for it."""
        feeder = Feeder(self.settings.model, self.coding, self.ctx)
        size = most_rows(self.settings.model or "", self.settings.rank, self.coding, self.labels)
        for rows in batches_of(blocks, size):
            with Scope(False, False), self.ctx:
                scores = self.net(*feeder.inputs(rows)).asnumpy()
            yield rows, scores

    def scores(self, source: Source) -> Iterator[HostArray]:
        """The block's scores for all the rows of a source, a batch at a time."""
        return (scores for _, scores in self.scored(map(self.coding.inputs, self.coding.read(source))))

    def outcomes(self, scores: HostArray) -> dict[str, HostArray]:
        """The columns of a prediction, with each class as its number."""
        if self.task == BINARY:
            return {"prediction": (scores[:, 0] > 0).astype(np.int64), "probability": sigmoid(scores[:, 0])}
        if self.task == MULTICLASS:
            return {"prediction": scores.argmax(axis=1)}
        return {"prediction": self.centre + self.scale * scores[:, 0].astype(np.float64)}

    def predict(self, table: Any) -> Any:
        """The columns that `nbtensor predict` writes, as a table of the same kind as the pandas or pyarrow `table`.

        A model of a LibSVM file takes a SciPy matrix, whose columns are the indices, and gives a dict of arrays.
        """
        source, library = _source_of(table)
        columns = self.outcomes(np.concatenate([*self.scores(source)] or [np.zeros((0, 1))]))
        if self.labels.classes:
            columns["prediction"] = np.array(self.labels.classes, object)[columns["prediction"]]
        if library == "pandas":
            import pandas

            return pandas.DataFrame(columns, table.index)
        if library == "pyarrow":
            import pyarrow

            return type(table).from_pydict({name: pyarrow.array(values) for name, values in columns.items()})
        return columns

    def recommend(self, user: object, k: int = 10, among: Iterable[object] | None = None) -> list[tuple[str, float]]:
        """The `k` best items for a user of `mf` with their scores, less those that the user had in training."""
        from nbtensor.models.recommending import Recommender

        return Recommender(self, among).for_user(str(user), k)

    def similar(self, item: object, k: int = 10, among: Iterable[object] | None = None) -> list[tuple[str, float]]:
        """The `k` other items of `mf` whose factors have the highest cosine with those of `item`."""
        from nbtensor.models.recommending import Recommender

        return Recommender(self, among).similar(str(item), k)
