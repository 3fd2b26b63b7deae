import pytest

import nbtensor as mx
from nbtensor import rnn


def test_a_new_vocabulary_skips_the_invalid_label():
    encoded, vocab = rnn.encode_sentences(["ab", "bc"], invalid_label=1)
    assert (encoded, vocab) == ([[0, 2], [2, 3]], {"\n": 1, "a": 0, "b": 2, "c": 3})


def test_unknown_words():
    assert rnn.encode_sentences(["axy"], {"a": 0}, unknown_token="?") == ([[0, 1, 1]], {"a": 0, "?": 1})
    with pytest.raises(mx.MXNetError, match="'x' is not in the vocabulary"):
        rnn.encode_sentences(["ax"], {"a": 0})


@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_each_epoch_has_every_sentence_padded_to_its_bucket(layout, caplog):
    sentences = [[1], [2, 3], [4, 5, 6], [7, 8, 9, 10], [1] * 12]
    batches = rnn.BucketSentenceIter(sentences, 2, [4, 9, 2], invalid_label=0, layout=layout)
    assert "left out 1 sentences" in caplog.text
    assert (batches.buckets, batches.default_bucket_key) == ([2, 4], 4)
    for _ in range(2):
        pairs = []
        for batch in batches:
            assert batch.provide_data[0].shape == batch.data[0].shape
            assert batch.bucket_key == batch.data[0].shape[layout.index("T")]
            rows = [(x[0] if layout == "NT" else x[0].T).asnumpy().tolist() for x in (batch.data, batch.label)]
            pairs += zip(*rows, strict=True)
        assert sorted(pairs) == [
            ([1, 0], [0, 0]),
            ([2, 3], [3, 0]),
            ([4, 5, 6, 0], [5, 6, 0, 0]),
            ([7, 8, 9, 10], [8, 9, 10, 0]),
        ]
        batches.reset()


def test_default_buckets_are_the_lengths_that_fill_a_batch_and_the_longest():
    assert rnn.BucketSentenceIter([[1], [1, 2], [3, 4], [1, 2, 3], [1] * 5], 2).buckets == [2, 5]
    with pytest.raises(mx.MXNetError, match="needs buckets"):
        rnn.BucketSentenceIter([[], []], 2)


@pytest.mark.parametrize("buckets", [None, [4, 30]])
@pytest.mark.parametrize("layout", ["NT", "TN"])
@pytest.mark.parametrize("batch_size", [3, 100])
def test_every_epoch_gives_every_sentence_once(buckets, layout, batch_size):
    sentences = [[word] * length for word, length in enumerate([2] * 7 + [5] * 4 + [1, 9, 21])]
    batches = rnn.BucketSentenceIter(sentences, batch_size, buckets, layout=layout)
    for _ in range(2):
        found = []
        for batch in batches:
            ids, labels = (x[0].asnumpy() if layout == "NT" else x[0].asnumpy().T for x in (batch.data, batch.label))
            real = batch_size - batch.pad
            assert len(ids) == batch_size and (ids[real:] == -1).all() and (labels[real:] == -1).all()
            found += [row[row >= 0].tolist() for row in ids[:real]]
        assert sorted(found) == sentences
        batches.reset()


@pytest.mark.parametrize(("dtype", "word"), [("float32", 2**24 + 1), ("float16", 2049), ("int8", 200)])
def test_an_id_that_the_dtype_cannot_hold_is_refused(dtype, word):
    with pytest.raises(mx.MXNetError, match=f"{dtype} cannot hold the id {word}"):
        rnn.BucketSentenceIter([[1, word]], 1, dtype=dtype)
    assert rnn.BucketSentenceIter([[1, word]], 1, dtype="int64").next().data[0].asnumpy().tolist() == [[1, word]]
