"""Numbering tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor.core.arguments import as_int, as_optional_int
from nbtensor.core.errors import InvalidArgument, WrongType

__all__ = ["Vocabulary"]


class Vocabulary:
    """Numbers `unknown_token` as 0, then `reserved_tokens`, then the tokens of `counter` from the most frequent down.

    Tokens of equal count are in sorted order. At most `most_freq_count` of them are taken, and none that was counted
    fewer than `min_freq` times.
    """

    def __init__(
        self,
        counter: Mapping[Any, float] | None = None,
        most_freq_count: int | None = None,
        min_freq: float = 1,
        unknown_token: Any = "<unk>",
        reserved_tokens: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(counter, Mapping | None):
            raise WrongType(f"counter must map tokens to counts, as a Counter does, not be a {type(counter).__name__}")
        if isinstance(reserved_tokens, str):
            raise WrongType(f"reserved_tokens must be a list of tokens, not the string {reserved_tokens!r}")
        limit = as_optional_int(most_freq_count, "most_freq_count")
        if not min_freq > 0 or (limit or 0) < 0:
            raise InvalidArgument(
                f"min_freq must be positive and most_freq_count not negative, not {min_freq}, {limit}"
            )
        self._unknown_token = unknown_token
        self._reserved_tokens = None if reserved_tokens is None else list(reserved_tokens)
        special = [unknown_token, *(self._reserved_tokens or ())]
        if len(known := set(special)) < len(special):
            raise InvalidArgument("reserved_tokens must differ from each other and from unknown_token")
        counts = counter or {}
        frequent = sorted(token for token, count in counts.items() if count >= min_freq and token not in known)
        frequent.sort(key=counts.__getitem__, reverse=True)
        self._idx_to_token = special + frequent[:limit]
        self._token_to_idx = {token: index for index, token in enumerate(self._idx_to_token)}

    def __len__(self) -> int:
        return len(self._idx_to_token)

    @property
    def token_to_idx(self) -> dict[Any, int]:
        """The number of each token."""
        return self._token_to_idx

    @property
    def idx_to_token(self) -> list[Any]:
        """The tokens in the order of their numbers."""
        return self._idx_to_token

    @property
    def unknown_token(self) -> Any:
        """The token with the number 0, which stands for all that have none."""
        return self._unknown_token

    @property
    def reserved_tokens(self) -> list[Any] | None:
        """The tokens that have a number whatever their count, apart from the unknown one."""
        return self._reserved_tokens

    def _as_list(self, tokens: Any) -> list[Any] | None:
        """`tokens` as a list, or None if it is one token. Among n-grams, a tuple is a token itself."""
        if isinstance(tokens, tuple) and not isinstance(self._idx_to_token[-1], tuple):
            return list(tokens)
        return tokens if isinstance(tokens, list) else None

    def to_indices(self, tokens: Any) -> Any:
        """The number of a token, or a list for a list of them. An unknown token gives 0."""
        if (several := self._as_list(tokens)) is None:
            return self._token_to_idx.get(tokens, 0)
        return [self._token_to_idx.get(token, 0) for token in several]

    def to_tokens(self, indices: int | Sequence[int]) -> Any:
        """The token with a number, or a list for a list of them."""
        if isinstance(indices, list | tuple):
            return [self.to_tokens(index) for index in indices]
        if not 0 <= (index := as_int(indices, "the index of a token")) < len(self):
            raise InvalidArgument(f"the index {index} is outside this vocabulary of {len(self)} tokens")
        return self._idx_to_token[index]
