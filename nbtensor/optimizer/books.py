"""What each Updater keeps to itself when several share an optimizer."""

from typing import Any

from nbtensor.optimizer.base import Optimizer


def _without_model(attributes: dict[str, Any]) -> dict[str, Any]:
    return attributes | {"param_dict": {}} if "param_dict" in attributes else attributes


class Books:
    """One Updater's step counts, and what it tells the optimizer about its weights.

    Users' optimizers read these from their own attributes. So the values live there while the books are open, and
    come back here when another Updater opens its own.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._counts: dict[str, Any] = {}
        self._imposed: dict[str, Any] = {}
        self._displaced: dict[str, Any] = {}
        if optimizer._books is not None:  # the state is new, so its steps are counted anew; the schedule goes on
            self._counts = {name: getattr(type(optimizer), name) for name in optimizer._progress}
            self._counts["_index_update_count"] = {}
            self._counts["_earlier_updates"] = optimizer.num_update - optimizer.begin_num_update
        self.open(optimizer)

    def open(self, optimizer: Optimizer) -> None:
        """Close the books that `optimizer` has, and give it these."""
        restored: dict[str, Any] = {}
        if (previous := optimizer._books) is not None:
            names = ("num_update", "_index_update_count", "_earlier_updates", *optimizer._progress)
            previous._counts, restored = {name: getattr(optimizer, name) for name in names}, previous._displaced
        self._displaced = {name: restored.get(name, getattr(optimizer, name)) for name in self._imposed}
        vars(optimizer).update(restored | self._counts | self._imposed, _books=self)

    def impose(self, optimizer: Optimizer, attributes: dict[str, Any]) -> None:
        """Give `optimizer` these attributes whenever the books are open."""
        self._imposed = attributes
        self.open(optimizer)

    def withdraw(self, optimizer: Optimizer) -> None:
        """Take back what was imposed."""
        if optimizer._books is self:
            vars(optimizer).update(self._displaced)
        self._imposed, self._displaced = {}, {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of an optimizer must not copy the model."""
        return vars(self) | {"_imposed": _without_model(self._imposed), "_displaced": _without_model(self._displaced)}
