"""Vocabularies, and word vectors from files."""

import gzip
import re
from collections import Counter

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd
from nbtensor.contrib import text
from nbtensor.io import text as text_files

embedding, Vocabulary, count = text.embedding, text.vocab.Vocabulary, text.utils.count_tokens_from_str
VECTORS = "the 1 2\ncafé 0.5 -3e-1\n# 3 4\n"


def loaded(tmp_path, content=VECTORS, **options):
    path = tmp_path / "vectors.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return embedding.CustomEmbedding(path, **options)


def table_of(vectors):
    return list(zip(vectors.idx_to_token, vectors.idx_to_vec.asnumpy().astype("f8").round(6).tolist(), strict=True))


def test_counting():
    assert count(" a b  B\nc a\n") == Counter(a=2, b=1, B=1, c=1)
    assert count("a.b|a", ".", "|") == count("a, b;a", "(,|;) ?") == Counter(a=2, b=1)
    known = Counter(a=2)
    assert count("A", to_lower=True, counter_to_update=known) is known == Counter(a=3)


def test_a_vocabulary_orders_by_count_and_then_by_token():
    counter = Counter({"b": 2, "a": 2, "c": 5, "d": 1, "pad": 9, "<unk>": 7})
    assert Vocabulary(counter, min_freq=2).idx_to_token == ["<unk>", "pad", "c", "a", "b"]
    vocabulary = Vocabulary(counter, most_freq_count=2, reserved_tokens=["pad"])
    assert vocabulary.token_to_idx == {"<unk>": 0, "pad": 1, "c": 2, "a": 3}
    assert (vocabulary.to_indices("a"), vocabulary.to_indices(("b", "c"))) == (3, [0, 2])
    assert (vocabulary.to_tokens(np.int64(1)), vocabulary.to_tokens([3, 0])) == ("pad", ["a", "<unk>"])
    assert Vocabulary(Counter([("a", "b")])).to_indices(("a", "b")) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Vocabulary(min_freq=0), "min_freq"),
        (lambda: Vocabulary(reserved_tokens=["<unk>"]), "must differ"),
        (lambda: Vocabulary(["a"]), "Counter"),
        (lambda: Vocabulary().to_tokens(-1), "outside"),
        (lambda: count("a", "(("), "token_delim"),
        (lambda: embedding.create("word2vec"), "fasttext, glove"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (VECTORS, {}),
        ("3 2\n" + VECTORS.replace("\n", " \n"), {}),
        ("\ufeff\r\n" + VECTORS.replace("\n", "\r\n\r\n").rstrip(), {}),
        (VECTORS.replace(" ", "  "), {}),
        (VECTORS.replace(" ", "\t"), {"elem_delim": "\t"}),
        (VECTORS.replace(" ", " , "), {"elem_delim": ","}),
        (VECTORS.replace(" ", ", "), {"elem_delim": ", "}),
        (VECTORS.encode("utf-16"), {}),
        (VECTORS.encode("utf-16"), {"encoding": "utf-16"}),
        (VECTORS.encode("latin-1"), {"encoding": "latin-1"}),
        (gzip.compress(VECTORS.encode(), mtime=0), {}),
    ],
    ids=lambda value: "",
)
def test_every_way_of_saving_gives_the_same_vectors(tmp_path, content, options):
    expected = [("<unk>", [0, 0]), ("the", [1, 2]), ("café", [0.5, -0.3]), ("#", [3, 4])]
    assert table_of(loaded(tmp_path, content, **options)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"x 1", "has 1 numbers, but the first line says 2"),
        (b"x 1 2 3", "has 3 numbers"),
        (b"x", "has 0 numbers"),
        (b"x 1,5 2", "'1,5' is not"),
        (b"x 1e39 2", "'1e39' is not a finite"),
        (b"x - 2", "'-' is not"),
        (b"x\t0 1 2", "holds a tab"),
        (b"caf\xe9 1 2", "pass the file's encoding"),
    ],
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(text_files, "CHUNK_BYTES", 64)
    with pytest.raises(mx.MXNetError, match=f"vectors.txt, line 41: .*{message}"):
        loaded(tmp_path, b"".join(b"w%d 1 2\n" % at for at in range(40)) + line + b"\n")


def test_random_vectors_are_read_exactly_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK_BYTES", 500)
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(200, 7)) * 10.0 ** rng.integers(-20, 20, (200, 7))).astype("f4")
    vectors = loaded(tmp_path, "".join(f"w{at} {' '.join(map(str, row))}\n" for at, row in enumerate(rows)))
    np.testing.assert_equal(vectors.get_vecs_by_tokens([f"w{at}" for at in range(200)]).asnumpy(), rows)


def test_odd_files_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="repeats 1 tokens, such as 'a'"):
        assert table_of(loaded(tmp_path, "a 1\n<unk> 7\na 2\n")) == [("<unk>", [7]), ("a", [1])]
    with pytest.warns(UserWarning, match="has 3 vectors, but its first line says 9"):
        loaded(tmp_path, "9 2\n" + VECTORS)
    with pytest.raises(mx.MXNetError, match="holds no vectors"):
        loaded(tmp_path, "\n")
    with pytest.raises(mx.MXNetError, match=r"line 1: .*elem_delim"):
        loaded(tmp_path, "a,1,2\n")


def test_tokens_that_the_file_lacks_get_the_unknown_vector(tmp_path):
    vocabulary = Vocabulary(Counter(new=2, the=1), unknown_token="?")
    whole = loaded(tmp_path, init_unknown_vec=nd.ones, reserved_tokens=["pad"])
    assert table_of(whole)[:3] == [("<unk>", [1, 1]), ("pad", [1, 1]), ("the", [1, 2])]
    part = loaded(tmp_path, vocabulary=vocabulary)
    assert table_of(part) == [("?", [0, 0]), ("new", [0, 0]), ("the", [1, 2])]
    both = embedding.CompositeEmbedding(vocabulary, [whole, part])
    assert table_of(both) == [("?", [1, 1, 0, 0]), ("new", [1, 1, 0, 0]), ("the", [1, 2, 1, 2])]


def test_looking_up_and_replacing_vectors(tmp_path):
    vectors = loaded(tmp_path)
    vectors.update_token_vectors("<unk>", nd.array([8, 9]))
    vectors.update_token_vectors(["#", "the"], nd.array([[5, 5], [6, 6]]))
    with pytest.raises(ValueError, match="'new' is unknown"):
        vectors.update_token_vectors(["the", "new"], nd.zeros((2, 2)))
    assert vectors.get_vecs_by_tokens("The").asnumpy().tolist() == [8, 9]
    assert vectors.get_vecs_by_tokens(["The", "#"], lower_case_backup=True).asnumpy().tolist() == [[6, 6], [5, 5]]
    assert vectors.get_vecs_by_tokens([]).shape == (0, 2)


@pytest.mark.parametrize("kind", ["glove", "fasttext"])
def test_a_pretrained_file_is_read_from_its_folder(tmp_path, kind):
    name = embedding.get_pretrained_file_names()[kind][1]
    path = tmp_path / kind / name
    with pytest.raises(FileNotFoundError, match=f"put it at {re.escape(str(path))}"):
        embedding.create(kind, pretrained_file_name=name, embedding_root=tmp_path)
    with pytest.raises(KeyError, match="lists no such file"):
        embedding.create(kind, pretrained_file_name="misspelt", embedding_root=tmp_path)
    path.parent.mkdir()
    path.write_bytes(VECTORS.encode())
    assert embedding.create(kind.upper(), pretrained_file_name=name, embedding_root=tmp_path).vec_len == 2


def test_a_registered_class_can_be_created(monkeypatch, tmp_path):
    monkeypatch.setattr(embedding, "_registry", {})
    mine = embedding.register(type("Mine", (embedding.CustomEmbedding,), {}))
    loaded(tmp_path)
    assert type(embedding.create("mine", pretrained_file_path=tmp_path / "vectors.txt")) is mine
