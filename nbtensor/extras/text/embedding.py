"""Vocabularies whose tokens have vectors. Nothing is downloaded: the vectors come from local files."""

import os
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.base import data_dir
from nbtensor.context import cpu, current_context
from nbtensor.core.array import Array, Tensor, adopt
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType, user_frame
from nbtensor.core.files import FilePath
from nbtensor.extras.text import pretrained_names
from nbtensor.extras.text.vector_files import read_vectors
from nbtensor.extras.text.vocab import Vocabulary

__all__ = [
    "CompositeEmbedding", "CustomEmbedding", "FastText", "GloVe", "create", "get_pretrained_file_names", "register",
]  # fmt: skip

_ROOT = os.path.join(data_dir(), "embeddings")
_Class = TypeVar("_Class", bound=type)
# Makes the vector of the unknown token, given `shape=width`.
Filler = Callable[..., Any]


class UnknownName(InvalidArgument, KeyError):
    """No embedding or pretrained file has this name. MXNet raises a KeyError for that."""

    __str__ = MXNetError.__str__  # a KeyError would quote the message


def _check_vocabulary(vocabulary: object) -> None:
    if not isinstance(vocabulary, Vocabulary):
        raise WrongType(f"vocabulary must be a Vocabulary, not a {type(vocabulary).__name__}")


class _TokenEmbedding(Vocabulary):
    """A vocabulary with a vector for each token. The keywords are those of `Vocabulary`."""

    pretrained_file_name_sha1: ClassVar[Collection[str]] = ()  # only the names in it are used
    _idx_to_vec: Tensor

    @property
    def vec_len(self) -> int:
        """The length of each vector."""
        return self._idx_to_vec.shape[1]

    @property
    def idx_to_vec(self) -> Tensor:
        """The vectors as rows, in the order of `idx_to_token`."""
        return self._idx_to_vec

    def _load_embedding(
        self,
        pretrained_file_path: FilePath,
        elem_delim: str,
        init_unknown_vec: Filler,
        encoding: str = "utf8",
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """Add the tokens of a file. With a `vocabulary`, keep only the vectors of its tokens, and take its numbers."""
        if vocabulary is not None:
            _check_vocabulary(vocabulary)
        position_of: dict[Any, int] = {}  # among the rows that are kept
        parts, repeated = [], []
        for tokens, rows in read_vectors(pretrained_file_path, elem_delim, encoding):
            kept = []
            for at, token in enumerate(tokens):
                if token in position_of:
                    repeated.append(token)
                elif vocabulary is None or token in vocabulary.token_to_idx or token == self.unknown_token:
                    position_of[token] = len(position_of)
                    kept.append(at)
            parts.append(rows[kept])
        if repeated:
            problem = f"{pretrained_file_path} repeats {len(repeated)} tokens, such as {repeated[0]!r}"
            warnings.warn(f"{problem}; each keeps its first vector", stacklevel=user_frame()[2])
        width = parts[0].shape[1]
        if self.unknown_token not in position_of:
            position_of[self.unknown_token] = len(position_of)
            parts.append(nd.array(init_unknown_vec(shape=width), dtype="float32").asnumpy().reshape(1, width))
        unknown, vectors = position_of[self.unknown_token], np.concatenate(parts)
        parts.clear()
        if vocabulary is None:
            self._idx_to_token += [token for token in position_of if token not in self._token_to_idx]
            self._token_to_idx = {token: index for index, token in enumerate(self._idx_to_token)}
        else:
            self._take_tokens(vocabulary)
        order = [unknown, *[position_of.get(token, unknown) for token in self._idx_to_token[1:]]]
        self._idx_to_vec = adopt(vectors[order], cpu()).as_in_context(current_context())

    def _take_tokens(self, vocabulary: Vocabulary) -> None:
        self._idx_to_token, self._token_to_idx = list(vocabulary.idx_to_token), dict(vocabulary.token_to_idx)
        self._unknown_token = vocabulary.unknown_token
        self._reserved_tokens = None if vocabulary.reserved_tokens is None else list(vocabulary.reserved_tokens)

    def _rows(self, indices: Sequence[int]) -> Tensor:
        return self._idx_to_vec.take(nd.array(indices, self._idx_to_vec.ctx, "int64"))

    def get_vecs_by_tokens(self, tokens: Any, lower_case_backup: bool = False) -> Tensor:
        """The vector of a token, or a row for each of a list. With `lower_case_backup`, an unknown one is lowered."""
        several = self._as_list(tokens)
        wanted = [tokens] if several is None else several
        if lower_case_backup:
            wanted = [token if token in self._token_to_idx else token.lower() for token in wanted]
        rows = self._rows(self.to_indices(wanted))
        return rows[0] if several is None else rows

    def update_token_vectors(self, tokens: Any, new_vectors: Tensor) -> None:
        """Replace the vector of a token, or those of a list. Each must be known, which the unknown token itself is."""
        several = self._as_list(tokens)
        wanted = [tokens] if several is None else several
        if not isinstance(new_vectors, Array):
            raise WrongType(f"new_vectors must be an NDArray, not a {type(new_vectors).__name__}")
        shape = len(wanted), self.vec_len
        if shape not in (new_vectors.shape, (1, *new_vectors.shape)):
            raise InvalidArgument(f"new_vectors must have the shape {shape}, but has {new_vectors.shape}")
        if unknown := [token for token in wanted if token not in self._token_to_idx]:
            raise InvalidArgument(
                f"the token {unknown[0]!r} is unknown; to change the vector of all such, pass {self.unknown_token!r}"
            )
        table = self._idx_to_vec
        rows = new_vectors.reshape(shape).astype(table.dtype).as_in_context(table.ctx)
        table[nd.array(self.to_indices(wanted), table.ctx, "int64")] = rows

    @classmethod
    def _get_pretrained_file(cls, embedding_root: FilePath, pretrained_file_name: str) -> str:
        """The path of a file in this class's folder under `embedding_root`."""
        kind = cls.__name__.lower()
        path = os.path.join(os.path.expanduser(embedding_root), kind, pretrained_file_name)
        if os.path.exists(path):
            return path
        if pretrained_file_name not in cls.pretrained_file_name_sha1:
            raise UnknownName(f"{path} does not exist, and get_pretrained_file_names({kind!r}) lists no such file")
        raise FileNotFoundError(
            f"nbtensor downloads no vectors: get {pretrained_file_name} from the {cls.__name__} project, unpack it, "
            f"and put it at {path}"
        )


_registry: dict[str, type[_TokenEmbedding]] = {}


def register(embedding_cls: _Class) -> _Class:
    """Make a subclass of an embedding known to `create` by its name, in any case. Works as a decorator."""
    if not (isinstance(embedding_cls, type) and issubclass(embedding_cls, _TokenEmbedding)):
        raise WrongType(f"only a subclass of a token embedding can be registered, not {embedding_cls!r}")
    _registry[embedding_cls.__name__.lower()] = embedding_cls
    return embedding_cls


def _registered(name: str) -> type[_TokenEmbedding]:
    if not isinstance(name, str) or name.lower() not in _registry:
        raise UnknownName(f"unknown embedding {name!r}; the known ones are {', '.join(sorted(_registry))}")
    return _registry[name.lower()]


def create(embedding_name: str, **kwargs: Any) -> Any:
    """The embedding registered as `embedding_name`, such as `"glove"`, made with `kwargs`."""
    return _registered(embedding_name)(**kwargs)


def get_pretrained_file_names(embedding_name: str | None = None) -> Any:
    """The published files of one embedding, or without a name a dict with those of each."""
    if embedding_name is None:
        return {name: get_pretrained_file_names(name) for name in _registry}
    return list(_registered(embedding_name).pretrained_file_name_sha1)


class CustomEmbedding(_TokenEmbedding):
    """The vectors in a text file, each on a line after its token, with `elem_delim` between the fields.

    With a `vocabulary` it has that one's tokens, and otherwise all those of the file. A token that the file lacks gets
    the vector of the unknown token: the file's, or else `init_unknown_vec(shape=width)`.
    """

    def __init__(
        self,
        pretrained_file_path: FilePath,
        elem_delim: str = " ",
        encoding: str = "utf8",
        init_unknown_vec: Filler = nd.zeros,
        vocabulary: Vocabulary | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._load_embedding(pretrained_file_path, elem_delim, init_unknown_vec, encoding, vocabulary)


@register
class GloVe(CustomEmbedding):
    """A `CustomEmbedding` of the file `embedding_root/glove/pretrained_file_name`."""

    pretrained_file_name_sha1 = pretrained_names.GLOVE

    def __init__(
        self,
        pretrained_file_name: str = "glove.840B.300d.txt",
        embedding_root: FilePath = _ROOT,
        init_unknown_vec: Filler = nd.zeros,
        vocabulary: Vocabulary | None = None,
        **kwargs: Any,
    ) -> None:
        path = GloVe._get_pretrained_file(embedding_root, pretrained_file_name)
        super().__init__(path, init_unknown_vec=init_unknown_vec, vocabulary=vocabulary, **kwargs)


@register
class FastText(CustomEmbedding):
    """A `CustomEmbedding` of the file `embedding_root/fasttext/pretrained_file_name`."""

    pretrained_file_name_sha1 = pretrained_names.FASTTEXT

    def __init__(
        self,
        pretrained_file_name: str = "wiki.simple.vec",
        embedding_root: FilePath = _ROOT,
        init_unknown_vec: Filler = nd.zeros,
        vocabulary: Vocabulary | None = None,
        **kwargs: Any,
    ) -> None:
        path = FastText._get_pretrained_file(embedding_root, pretrained_file_name)
        super().__init__(path, init_unknown_vec=init_unknown_vec, vocabulary=vocabulary, **kwargs)


class CompositeEmbedding(_TokenEmbedding):
    """The tokens of `vocabulary`, each with its vectors from one or several `token_embeddings` side by side."""

    def __init__(self, vocabulary: Vocabulary, token_embeddings: _TokenEmbedding | Sequence[_TokenEmbedding]) -> None:
        _check_vocabulary(vocabulary)
        sources: Any = token_embeddings if isinstance(token_embeddings, list | tuple) else [token_embeddings]
        if not sources or not all(isinstance(source, _TokenEmbedding) for source in sources):
            raise WrongType("token_embeddings must be an embedding, or a list of one or more")
        self._take_tokens(vocabulary)
        parts = [source._rows([0, *source.to_indices(self._idx_to_token[1:])]) for source in sources]
        self._idx_to_vec = nd.concat(*parts, dim=1)
