"""scikit-learn estimators. Each trains as `nbtensor train` does on a LibSVM file, with no rows held out."""

import numbers
from typing import Any, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from nbtensor.core.context import cpu
from nbtensor.core.modes import Scope
from nbtensor.io.table.labels import BINARY, MULTICLASS, REGRESSION
from nbtensor.io.table.ranks import ALONE
from nbtensor.io.table.sources import Source
from nbtensor.io.table.sparse_rows import LIBSVM, Matrix
from nbtensor.models.dataset import prepare
from nbtensor.models.fitting import Fitting, Watcher
from nbtensor.models.folder import from_files, to_files
from nbtensor.models.settings import MAX_RANK, Settings
from nbtensor_ops.backend import HostArray

__all__ = ["FMClassifier", "FMRegressor", "LinearClassifier", "LinearRegressor"]

_FLOATS = (np.float64, np.float32)
_MOST_REPEATED_ROWS = 2**16


def _centres(matrix: Any) -> HostArray:
    """The mean of each column that varies and is never 0, and 0 for the others, which would lose their sparsity."""
    centres = np.zeros(matrix.shape[1])
    full = np.flatnonzero(np.bincount(matrix.indices[matrix.data != 0]) >= matrix.shape[0])
    for column, values in zip(full, matrix[:, full].toarray().T, strict=True):
        centres[column] = values.mean(dtype=np.float64) if np.ptp(values) else 0
    return centres


def _source(matrix: Any, centres: HostArray, y: HostArray | None = None, weights: HostArray | None = None) -> Source:
    matrix = sparse.csr_array(matrix)
    if centres.any():
        matrix = matrix - sparse.csr_array(np.ones((matrix.shape[0], 1))) @ sparse.csr_array(centres[None])
    return Source("X", LIBSVM, [Matrix(matrix, y, weights, "X")])


def _checked_weights(weights: Any, y: HostArray) -> HostArray:
    if weights is None or isinstance(weights, numbers.Real):
        weights = np.full(len(y), 1.0 if weights is None else weights)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    check_consistent_length(weights, y)
    if weights.ndim != 1 or (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must have a weight from 0 up for each sample, and they cannot all be zero")
    return np.asarray(weights)


def _rows_to_train(matrix: Any, y: HostArray, weights: HostArray) -> tuple[Any, HostArray, HostArray]:
    """In a small set, a whole weight becomes so many rows, and the rows' order is made to follow from their contents.

    Steps on a few heavy rows would be noisy, and there the result would depend most on the order.
    """
    if weights.sum() > _MOST_REPEATED_ROWS or (weights % 1).any():
        return matrix, y, weights
    rows = np.repeat(np.arange(len(y)), weights.astype(np.int64))
    marks = sparse.csr_array((matrix.data * np.cos(matrix.indices), matrix.indices, matrix.indptr), matrix.shape).sum(1)
    rows = rows[np.lexsort((y[rows], marks[rows]))]
    return matrix[rows], y[rows], np.ones(len(rows))


class _Estimator(BaseEstimator):
    _model_name = "linear"

    def __init__(self, *, epochs: int | None = None, learning_rate: float = 0.1, random_state: Any = None) -> None:
        self.epochs, self.learning_rate, self.random_state = epochs, learning_rate, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"model_": to_files(self.model_)} if "model_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(
            state | {"model_": from_files(state["model_"], "the pickle")} if "model_" in state else state
        )

    def _settings(self) -> dict[str, Any]:
        if self.epochs is not None:
            check_scalar(self.epochs, "epochs", numbers.Integral, min_val=1)
        check_scalar(self.learning_rate, "learning_rate", numbers.Real, min_val=0, max_val=1000)
        seed = int(check_random_state(self.random_state).randint(2**31))
        return {"epochs": self.epochs and int(self.epochs), "learning_rate": float(self.learning_rate), "seed": seed}

    def _fit(self, X: Any, y: HostArray, sample_weight: Any, task: str) -> None:
        settings = Settings(self._model_name, task, hold_out=0, **self._settings())
        X, y, weights = _rows_to_train(sparse.csr_array(X), y, _checked_weights(sample_weight, y))
        centres = _centres(X)
        source = _source(X, centres, y, weights)
        with Scope(False, False):
            data = prepare(source, None, settings, ALONE, Watcher().read)
            fitting = Fitting(data, settings, cpu(), ALONE, Watcher())
            self.model_ = fitting.run()
        self.model_.states, self.centres_, self.n_iter_ = {}, centres, fitting.progress.epochs

    def _scores(self, X: Any) -> HostArray:
        check_is_fitted(self, "model_")
        X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=_FLOATS)
        return np.concatenate([*self.model_.scores(_source(X, self.centres_))], dtype=np.float64)


class _Factorizing(_Estimator):
    _model_name = "fm"

    def __init__(
        self, rank: int = 8, *, epochs: int | None = None, learning_rate: float = 0.1, random_state: Any = None
    ) -> None:
        super().__init__(epochs=epochs, learning_rate=learning_rate, random_state=random_state)
        self.rank = rank

    def _settings(self) -> dict[str, Any]:
        rank = check_scalar(self.rank, "rank", numbers.Integral, min_val=1, max_val=MAX_RANK)
        return super()._settings() | {"rank": int(rank)}


class _Classifier(ClassifierMixin, _Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model. A class whose samples all have the weight 0 is never predicted."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=_FLOATS)
        check_classification_targets(y)
        classes, numbered = np.unique(y, return_inverse=True)
        weights = _checked_weights(sample_weight, y)
        if (count := len(np.unique(numbered[weights > 0]))) < 2:
            raise ValueError(f"{type(self).__name__} needs samples of two classes or more, but y has only one class")
        rows = slice(None) if weights.all() else weights > 0
        self._fit(X[rows], numbered[rows], weights[rows], BINARY if len(classes) == count == 2 else MULTICLASS)
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> HostArray:
        """The log odds of the second of two classes, or else a score for each class."""
        scores = self._scores(X)
        if self.model_.task == BINARY:
            return scores[:, 0]
        of_all = np.full((len(scores), len(self.classes_)), -np.inf)
        of_all[:, np.array(self.model_.labels.raw, np.int64)] = scores
        return of_all

    def predict_proba(self, X: Any) -> HostArray:
        """The probability of each of `classes_`."""
        scores = self.decision_function(X)
        return np.asarray(special.expit(np.outer(scores, [-1, 1])) if scores.ndim == 1 else special.softmax(scores, 1))

    def predict(self, X: Any) -> HostArray:
        """The likeliest class of each sample."""
        scores = self.decision_function(X)
        return np.asarray(self.classes_[(scores > 0).astype(np.int64) if scores.ndim == 1 else scores.argmax(axis=1)])


class _Regressor(RegressorMixin, _Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=_FLOATS, y_numeric=True)
        self._fit(X, y.astype(np.float64), sample_weight, REGRESSION)
        return self

    def predict(self, X: Any) -> HostArray:
        """A number for each sample."""
        scores = self._scores(X)
        return self.model_.outcomes(scores)["prediction"]


class LinearClassifier(_Classifier):
    """Logistic regression for two or more classes. Without `epochs`, early stopping finds their number."""


class LinearRegressor(_Regressor):
    """Linear regression by least squares. Without `epochs`, early stopping finds their number."""


class FMClassifier(_Factorizing, _Classifier):
    """A factorization machine for two or more classes, with `rank` factors for each feature."""


class FMRegressor(_Factorizing, _Regressor):
    """A factorization machine for numbers, with `rank` factors for each feature."""
