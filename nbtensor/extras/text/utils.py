"""Counting the tokens of a text."""

import re
from collections import Counter

from nbtensor.core.errors import InvalidArgument, WrongType

__all__ = ["count_tokens_from_str"]


def _pattern(delimiter: str, what: str) -> str:
    if not isinstance(delimiter, str):
        raise WrongType(f"{what} must be a string, not {delimiter!r}")
    pattern = re.escape(delimiter) if len(delimiter) == 1 else delimiter
    try:
        re.compile(pattern)
    except re.error as error:
        raise InvalidArgument(
            f"{what} must be one character or a regular expression, but has a fault: {error}"
        ) from None
    return pattern


def count_tokens_from_str(
    source_str: str,
    token_delim: str = " ",
    seq_delim: str = "\n",
    to_lower: bool = False,
    counter_to_update: Counter[str] | None = None,
) -> Counter[str]:
    """How often each token occurs, in a new Counter or added to `counter_to_update`.

    Tokens end at either delimiter, which is one character or else a regular expression.
    """
    if not isinstance(source_str, str):
        raise WrongType(f"source_str must be a string, not a {type(source_str).__name__}")
    if not isinstance(counter_to_update, Counter | None):
        raise WrongType(f"counter_to_update must be a Counter, not a {type(counter_to_update).__name__}")
    delimiters = re.compile(f"{_pattern(token_delim, 'token_delim')}|{_pattern(seq_delim, 'seq_delim')}")
    tokens = filter(None, delimiters.split(source_str)[:: delimiters.groups + 1])  # groups match delimiters
    counter = Counter[str]() if counter_to_update is None else counter_to_update
    counter.update(map(str.lower, tokens) if to_lower else tokens)
    return counter
