"""The part that each column of a table plays, and finding the columns in a file."""

import dataclasses
from collections.abc import Iterable, Sequence

from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.io.lines import quoted
from nbtensor.io.table.heading import numbered_names
from nbtensor.io.table.sources import TableFile

MAX_COLUMNS = 10_000
_NAMES_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user says of the columns. With `is_pair`, the only features are a user and an item."""

    label: str | None = None
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    weight: str | None = None
    time: str | None = None
    has_label: bool = True
    is_pair: bool = False
    has_two_zeros: bool = False  # see `SparseSurvey`
    sorts_features: bool = False  # by name, so that the order of the columns changes no result

    def named(self) -> list[str]:
        """All the names that it mentions."""
        return [name for name in (self.label, self.weight, self.time, *self.categorical, *self.ignore) if name]


@dataclasses.dataclass
class Columns:
    """The `names` of the training file's columns, by their parts. A column that has no part is ignored."""

    names: list[str]
    has_header: bool
    categorical: list[str]
    numeric: list[str]
    label: str | None
    weight: str | None
    time: str | None

    @property
    def features(self) -> list[str]:
        """The columns that a prediction needs."""
        return self.categorical + self.numeric

    def make_categorical(self, names: Iterable[str]) -> None:
        """Move some of the numeric columns."""
        chosen = {*self.categorical, *names} & {*self.features}
        self.categorical = [name for name in self.names if name in chosen]
        self.numeric = [name for name in self.numeric if name not in chosen]

    def sort_features(self) -> None:
        """Put them in the order of their names, and not in that of the file."""
        self.categorical.sort(key=str.casefold)
        self.numeric.sort(key=str.casefold)

    def positions(self, file: TableFile, needed: Sequence[str], wished: Sequence[str | None] = ()) -> dict[str, int]:
        """Where `file` has each of the `needed` columns, and those of the `wished` ones that it has."""
        names = file.names
        if not self.has_header and not (file.has_header and {*needed} <= {*names} <= {*self.names}):
            names = numbered_names(len(self.names))
            if len(file.names) == len(names) - 1 and self.label is not None and self.label not in needed:
                names.remove(self.label)
            if len(file.names) != len(names):
                raise FormatError(f"{file.name} has {len(file.names)} columns, but training had {len(self.names)}")
        elif not file.has_header:
            raise FormatError(f"{file.name} has no header, so the column {needed[0]!r} cannot be found in it")
        finder = _Finder(file.name, names)
        present = [name for name in wished if name is not None and finder.matches(name)]
        return {name: finder.position(name) for name in (*needed, *present)}


class _Finder:
    """Finds a name as it is written, or else in other capitals."""

    def __init__(self, file_name: str, names: list[str]) -> None:
        self._file_name, self._names, self._folded = file_name, names, dict[str, list[int]]()
        for position, name in enumerate(names):
            self._folded.setdefault(name.casefold(), []).append(position)

    def matches(self, name: str) -> list[int]:
        alike = self._folded.get(name.strip().casefold(), [])
        return [position for position in alike if self._names[position] == name] or alike

    def position(self, name: str) -> int:
        found = self.matches(name)
        if len(found) > 1:
            raise FormatError(f"{self._file_name} has {len(found)} columns named {name!r}")
        if not found:
            shown = ", ".join(map(quoted, self._names[:_NAMES_SHOWN])) + ", ..." * (len(self._names) > _NAMES_SHOWN)
            raise FormatError(f"{self._file_name} has no column {name!r}; its columns are {shown}")
        return found[0]


def choose_columns(file: TableFile, request: Request) -> Columns:
    """The parts that `request` gives. Features count as numeric until they turn out to hold text."""
    if len(file.names) > MAX_COLUMNS:
        raise FormatError(f"{file.name} has {len(file.names):,} columns, and the limit is {MAX_COLUMNS:,}")
    finder, parts = _Finder(file.name, file.names), dict[str, str]()

    def cast(wanted: str, part: str) -> str:
        name = file.names[finder.position(wanted)]
        if parts.setdefault(name, part) != part:
            raise InvalidArgument(f"the column {name!r} cannot be both {parts[name]} and {part}")
        return name

    weight, time, label = (
        None if name is None else cast(name, part)
        for name, part in ((request.weight, "the weight"), (request.time, "the time"), (request.label, "the label"))
    )
    for name in request.ignore:
        cast(name, "ignored")
    # A column without a name is the index that pandas writes, or follows a separator at the end of each line.
    features = [name for name in file.names if name and name not in parts]
    if request.has_label and label is None and features:
        label = cast(features.pop(0), "the label")
    categorical = [cast(name, "categorical") for name in request.categorical]
    if len(features) < 1 + request.is_pair:
        lack = "a user and an item" if request.is_pair else "features"
        advice = "; cells must be separated by commas, tabs, semicolons or bars" * (len(file.names) == 1)
        raise FormatError(f"{file.name} has no columns left for {lack}{advice}")
    if request.is_pair:
        features = features[:2]
        if unused := [name for name in categorical if name not in features]:
            raise InvalidArgument(f"the column {unused[0]!r} cannot be a feature: only the user and the item are")
    columns = Columns(file.names, file.has_header, [], features, label, weight, time)
    columns.make_categorical(features if request.is_pair else categorical)
    return columns
