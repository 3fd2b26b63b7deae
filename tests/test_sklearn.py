import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import check_estimator

import nbtensor as mx
import nbtensor.sklearn
from nbtensor.sklearn import FMClassifier, FMRegressor, LinearClassifier, LinearRegressor


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping check")
@pytest.mark.parametrize("name", nbtensor.sklearn.__all__)
def test_scikit_learns_checks(name):
    results = check_estimator(getattr(nbtensor.sklearn, name)(epochs=15, learning_rate=0.3))
    assert sum(result["status"] == "passed" for result in results) > 50


def test_weighted_probabilities_near_those_of_logistic_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 4)) * [1, 1e4, 1e-4, 1]
    y = np.array(["a", "b", "c"])[
        (x @ [[1, 0, -1], [0, 1e-4, 0], [1e4, 0, 0], [0] * 3] + rng.gumbel(size=(1500, 3))).argmax(1)
    ]
    weights = np.where(y == "b", 2.5, 1)
    wanted = LogisticRegression(C=100).fit(x / x.std(0), y, weights).predict_proba(x / x.std(0))
    fitted = LinearClassifier(epochs=15, random_state=0).fit(x, y, weights)
    assert np.abs(fitted.predict_proba(sparse.csc_matrix(x)) - wanted).mean() < 0.02


def test_a_product_is_learned_with_the_programs_random_numbers_and_tape_untouched():
    x = np.random.default_rng(0).normal(size=(400, 3))
    mx.random.seed(1)
    with mx.autograd.record():
        fitted = FMRegressor(2, epochs=10, learning_rate=0.3, random_state=0).fit(x, x[:, 0] * x[:, 1])
    drawn = mx.nd.random.uniform().asscalar()
    mx.random.seed(1)
    assert fitted.score(x, x[:, 0] * x[:, 1]) > 0.95 and drawn == mx.nd.random.uniform().asscalar()


def test_features_far_from_zero_need_no_scaler():
    x = np.random.default_rng(0).normal(size=(300, 3)) + np.array([2000, -50, 0])
    x[::2, 2] = 0
    y = x @ [1, 2, 3]
    dense, stored = (LinearRegressor(epochs=25, random_state=0).fit(form, y) for form in (x, sparse.coo_matrix(x)))
    assert dense.score(x, y) > 0.99 and dense.centres_ == pytest.approx([2000, -50, 0], abs=0.2)
    np.testing.assert_array_equal(dense.predict(sparse.csr_matrix(x)), stored.predict(x))


def test_a_pickle_names_only_the_estimator():
    x = np.eye(4)
    fitted = FMClassifier(epochs=1).fit(x, [0, 1, 2, 3], [1, 0, 1, 1])
    data = pickle.dumps(fitted)
    assert data.count(b"nbtensor.") == 1 and not fitted.predict_proba(x)[:, 1].any()
    np.testing.assert_array_equal(pickle.loads(data).predict_proba(x), fitted.predict_proba(x))
