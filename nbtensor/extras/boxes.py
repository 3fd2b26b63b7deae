"""The labelled boxes of an image. Each row has a class, then left, top, right and bottom as shares of the image."""

from typing import Any

import numpy as np

from nbtensor.core.errors import FormatError

Boxes = np.ndarray[Any, np.dtype[Any]]
# Left, top, right and bottom, as shares of an image. It may reach outside.
Window = tuple[float, float, float, float]


def split_label(label: Any, source: str) -> tuple[Boxes, Boxes]:
    """The header and the boxes of a flat label, whose first two numbers are the lengths of the header and of a row."""
    flat = np.ravel(label)
    if (
        flat.size < 2
        or not (2 <= flat[0] <= flat.size and flat[1] >= 5)
        or (flat.size - flat[0]) % flat[1]
        or flat[0] % 1
    ):
        wanted = "the header's length (2 or more), each object's length (5 or more), and then whole objects"
        raise FormatError(f"{source}: a label must hold {wanted}, but has {flat.size} numbers, starting {flat[:2]}")
    return flat[: int(flat[0])], flat[int(flat[0]) :].reshape(-1, int(min(flat[1], 2**31)))


def areas(boxes: Boxes) -> Boxes:
    """The area of each box."""
    return np.maximum(boxes[:, 3] - boxes[:, 1], 0) * np.maximum(boxes[:, 4] - boxes[:, 2], 0)


def shared_areas(boxes: Boxes, window: Window) -> Boxes:
    """The area of each box that is inside `window`."""
    sides = np.minimum(boxes[:, 3:5], window[2:]) - np.maximum(boxes[:, 1:3], window[:2])
    return np.maximum(sides, 0).prod(1)


def coverages(boxes: Boxes, window: Window) -> Boxes:
    """The share of each box that is inside `window`."""
    return shared_areas(boxes, window) / np.maximum(areas(boxes), 1e-30)


def seen_through(boxes: Boxes, window: Window) -> Boxes:
    """The boxes as shares of `window`, cut off at its edges."""
    left, top, right, bottom = window
    moved = boxes.astype(np.result_type(boxes, np.float32))
    moved[:, 1:5] = ((boxes[:, 1:5] - (left, top) * 2) / ((right - left, bottom - top) * 2)).clip(0, 1)
    return moved


def mirrored(boxes: Boxes) -> Boxes:
    """The boxes of the mirrored image."""
    moved = boxes.copy()
    moved[:, [1, 3]] = 1 - boxes[:, [3, 1]]
    return moved
