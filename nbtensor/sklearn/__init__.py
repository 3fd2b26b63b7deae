"""scikit-learn estimators over the ready models, for SciPy matrices and arrays."""

from nbtensor.sklearn.estimators import FMClassifier, FMRegressor, LinearClassifier, LinearRegressor

__all__ = ["FMClassifier", "FMRegressor", "LinearClassifier", "LinearRegressor"]
