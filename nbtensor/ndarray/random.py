"""`nd.random`: arrays of random numbers. `nbtensor.random.seed` makes them repeatable."""

from nbtensor.operators.sampling import normal, uniform

__all__ = ["normal", "uniform"]
