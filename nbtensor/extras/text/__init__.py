"""`contrib.text`: vocabularies, and word vectors from local files."""

from nbtensor.extras.text import embedding, utils, vocab

__all__ = ["embedding", "utils", "vocab"]
