"""The keywords that optimizers pass on to their bases. Only type checkers import this.

An optimizer that names a keyword itself, to give it a default, takes a set without that one.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypedDict

from nbtensor.symbol import Symbol


class Multipliers(Protocol):
    """What an optimizer reads from a Gluon parameter."""

    @property
    def lr_mult(self) -> float: ...

    @property
    def wd_mult(self) -> float: ...


class _Shared(TypedDict, total=False):
    rescale_grad: float
    param_idx2name: Mapping[Any, str] | None
    wd: float
    clip_gradient: float | None
    lr_scheduler: Callable[[int], float] | None
    sym: Symbol | None
    begin_num_update: int
    param_dict: Mapping[Any, Multipliers] | None


class SettingsButRate(_Shared, total=False):
    """The keywords of `Optimizer`, less `learning_rate`."""

    multi_precision: bool


class Settings(SettingsButRate, total=False):
    """The keywords of `Optimizer`."""

    learning_rate: float | None


class LazySettingsButRate(SettingsButRate, total=False):
    """`SettingsButRate` and `lazy_update`."""

    lazy_update: bool


class LazySettingsButPrecision(_Shared, total=False):
    """`Settings` and `lazy_update`, less `multi_precision`."""

    learning_rate: float | None
    lazy_update: bool
