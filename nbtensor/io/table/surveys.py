"""Choosing the survey and the coding for a kind of file."""

from nbtensor.core.errors import InvalidArgument
from nbtensor.io.table.columns import Request
from nbtensor.io.table.labels import Labels
from nbtensor.io.table.ranks import ALONE, Ranks
from nbtensor.io.table.sources import KIND_NAMES, TABLE, Source
from nbtensor.io.table.sparse_coding import SparseCoding
from nbtensor.io.table.sparse_survey import SparseSurvey
from nbtensor.io.table.table_coding import TableCoding
from nbtensor.io.table.table_survey import TableSurvey

Coding = TableCoding | SparseCoding
Survey = TableSurvey | SparseSurvey


def survey_of(
    source: Source,
    request: Request,
    task: str | None,
    ranks: Ranks = ALONE,
    seed: int = 0,
    older: Coding | None = None,
    labels: Labels | None = None,
) -> Survey:
    """A survey of `source`, which adds to an `older` coding with its `labels` if one is given."""
    if older is not None:
        source.expect(older.kind, "the model was trained on")
    if source.kind == TABLE:
        assert not isinstance(older, SparseCoding)
        return TableSurvey(source, request, task, ranks, seed, older, labels)
    if request.named() or request.is_pair:
        wanted = f"the column {request.named()[0]!r}" if request.named() else "columns of users and items"
        raise InvalidArgument(f"{source.name} looks like {KIND_NAMES[source.kind]}, so it cannot have {wanted}")
    assert not isinstance(older, TableCoding)
    return SparseSurvey(source, task, ranks, older, labels, request.has_two_zeros)
