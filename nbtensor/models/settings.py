"""What a user may choose about a training run."""

import dataclasses
from typing import Any

from nbtensor.core.errors import InvalidArgument

MODELS = {
    "linear": "linear model",
    "fm": "factorization machine",
    "ffm": "field-aware factorization machine",
    "deepfm": "DeepFM",
    "dcn": "deep and cross network",
    "dlrm": "DLRM",
    "mf": "matrix factorization",
}
MAX_RANK = 4096
_FIXED = ("model", "task", "rank", "label", "categorical", "ignore")


@dataclasses.dataclass(frozen=True)
class Settings:
    """None means that the data decides, or else that the default holds. The command's options have the same names."""

    model: str | None = None
    task: str | None = None
    rank: int | None = None
    label: str | None = None
    categorical: tuple[str, ...] | None = None
    ignore: tuple[str, ...] | None = None
    weight: str | None = None
    split_by: str | None = None
    hold_out: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int | None = None

    @staticmethod
    def of(values: dict[str, Any]) -> "Settings":
        """The settings among some named values."""
        given: list[Any] = [values.get(field.name) for field in dataclasses.fields(Settings)]
        given = [tuple(value) if isinstance(value, list) else value for value in given]
        return Settings(*given)

    def checked(self) -> "Settings":
        """The same, with a model. Raises if they contradict each other."""
        model = self.model or ("mf" if self.task == "ranking" else "linear")
        if self.task == "ranking" and model != "mf":
            raise InvalidArgument(f"a ranking needs the model mf, not {model}")
        if self.task == "ranking" and self.label is not None:
            raise InvalidArgument("a ranking has no label: each row is an interaction")
        if self.rank is not None and model == "linear":
            raise InvalidArgument("a linear model has no factors, so it takes no rank")
        if self.split_by is not None and self.hold_out == 0:
            raise InvalidArgument("nothing is held out, so there is nothing to split by time")
        return dataclasses.replace(self, model=model)

    def continuing(self, older: "Settings", has_test: bool) -> "Settings":
        """The settings of a saved model, with those changes that its weights allow."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in _FIXED:
            new, old = given.pop(name, None), getattr(older, name)
            if new is not None and (sorted(new) != sorted(old or ()) if isinstance(new, tuple) else new != old):
                raise InvalidArgument(f"the saved model's {name} is {old!r}, and cannot be changed to {new!r}")
        if has_test or given.get("hold_out") == 0:  # the older way of splitting no longer applies
            given = {"split_by": None, "hold_out": None} | given
        return dataclasses.replace(older, **given).checked()
