"""List files, in which each line has an image's index, its labels and its path, with tabs between them."""

import csv
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.extras.record_files import read_lines


class Listed(NamedTuple):
    """An image in a list."""

    label: np.ndarray[Any, np.dtype[np.float64]]
    path: str


def read_list(path: str) -> dict[int, Listed]:
    """The images of a list file, by their indices."""
    images: dict[int, Listed] = {}

    def add(line: str) -> None:
        try:
            index, *labels, name = map(str.strip, next(csv.reader([line.rstrip()], "excel-tab")))
            key, label = int(index), np.array([float(text) for text in labels])
        except (ValueError, csv.Error):
            label, name = np.empty(0), ""
        lacks_path = line.rstrip(" ").endswith("\t") and not name.strip("+-.0123456789")
        if lacks_path or not label.size or not np.isfinite(label).all():
            raise ValueError(f"expected an index, numbers as labels and a path, with tabs between, not {line[:80]!r}")
        if key in images:
            raise ValueError(f"the index {key} appears twice")
        images[key] = Listed(label, name)

    read_lines(path, add)
    return images


def from_rows(rows: Iterable[Any]) -> dict[int, Listed]:
    """The images of a Python list, whose items hold labels or a list of them, and then a path."""
    images = {}
    for index, row in enumerate(rows):
        if not isinstance(row, list | tuple) or len(row) < 2:
            raise InvalidArgument(f"item {index} of imglist must be [label, path], not {row!r}")
        labels = [np.ravel(label.asnumpy() if isinstance(label, Tensor) else label) for label in row[:-1]]
        images[index] = Listed(np.concatenate(labels).astype(np.float64), row[-1])
    return images
