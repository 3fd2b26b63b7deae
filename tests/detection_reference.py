"""The detection operators written with plain loops, one box or one point at a time."""

import itertools
import math

import numpy as np


def area(box, margin=0):
    return max(box[2] - box[0] + margin, 0) * max(box[3] - box[1] + margin, 0)


def iou(a, b, margin=0):
    shared = area([max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])], margin)
    return shared and shared / (area(a, margin) + area(b, margin) - shared)


def ious(first, second):
    return np.array([[iou(a, b) for b in second] for a in first])


def corners(box):
    x, y, width, height = box
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def centre(box):
    left, top, right, bottom = box
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def encode(anchor, box):
    (ax, ay, aw, ah), (x, y, width, height) = centre(anchor), centre(box)
    return np.array([(x - ax) / aw, (y - ay) / ah, math.log(width / aw), math.log(height / ah)])


def decode(anchor, offsets):
    (x, y, width, height), (dx, dy, dw, dh) = centre(anchor), offsets
    return corners([x + dx * width, y + dy * height, width * math.exp(dw), height * math.exp(dh)])


def greedy(items, clashes):
    kept = []
    for item in items:
        if not any(clashes(earlier, item) for earlier in kept):
            kept.append(item)
    return kept


def nms(rows, overlap_thresh=0.5, valid_thresh=0, topk=None, id_index=-1, background_id=-1, force_suppress=False):
    """For rows of a class, a score, four corners and anything else."""
    valid = [row for row in rows.tolist() if row[1] > valid_thresh and (id_index < 0 or row[0] != background_id)]
    kept = greedy(
        sorted(valid, key=lambda row: -row[1])[:topk],
        lambda a, b: (force_suppress or id_index < 0 or a[0] == b[0]) and iou(a[2:6], b[2:6]) > overlap_thresh,
    )
    return np.array(kept + [[-1] * rows.shape[1]] * (len(rows) - len(kept)), float)


def matching(scores, threshold, topk=None):
    pairs = sorted([pair for pair in np.ndindex(scores.shape) if scores[pair] > threshold], key=lambda at: -scores[at])
    columns, rows = np.full(scores.shape[0], -1), np.full(scores.shape[1], -1)
    for row, column in greedy(pairs, lambda a, b: a[0] == b[0] or a[1] == b[1])[:topk]:
        columns[row], rows[column] = column, row
    return [columns, rows]


def targets(anchors, objects, scores, ratio=-1, least=0):
    """For one image, with the default thresholds and variances."""
    table = ious(anchors, objects[:, 1:])
    matches = matching(table, 1e-6)[0]
    matches = np.where((matches < 0) & (table.max(1) > 0.5), table.argmax(1), matches)
    offsets, masks, classes = np.zeros(anchors.shape), np.zeros(anchors.shape), np.full(len(anchors), -float(ratio > 0))
    for at in np.flatnonzero(matches >= 0):
        label, *box = objects[matches[at]]
        offsets[at], masks[at], classes[at] = encode(anchors[at], box) / [0.1, 0.1, 0.2, 0.2], 1, label + 1
    if ratio > 0:
        far = [at for at in range(len(anchors)) if matches[at] < 0 and table[at].max() < 0.5]
        far.sort(key=lambda at: math.exp(scores[0, at]) / np.exp(scores[:, at]).sum())
        classes[far[: max(least, int(ratio * (matches >= 0).sum()))]] = 0
    return [offsets.ravel(), masks.ravel(), classes]


def detections(scores, offsets, anchors, threshold=0.01, nms_threshold=0.5):
    """For one image, with the default variances."""
    rows = [
        [own.argmax(), own.max(), *np.clip(decode(anchor, moves * [0.1, 0.1, 0.2, 0.2]), 0, 1)]
        for own, moves, anchor in zip(scores[1:].T, offsets.reshape(-1, 4), anchors, strict=True)
        if own.max() >= threshold
    ]
    rows.sort(key=lambda row: -row[1])
    kept = greedy(rows, lambda a, b: a[0] == b[0] and iou(a[2:], b[2:]) >= nms_threshold)
    rows = [row if any(row is other for other in kept) else [-1, *row[1:]] for row in rows]
    return np.array(rows + [[-1] * 6] * (len(anchors) - len(rows)))


def proposals(scores, offsets, info, side, count):
    """The corners and scores for one image, with square anchors of one `side`, a stride of 16 and no least size."""
    rows = []
    for y, x in np.ndindex(scores.shape[1:]):
        left, top, right, bottom = decode(corners([16 * x + 8, 16 * y + 8, side, side]), offsets[:, y, x])
        box = np.clip([left, top, right - 1, bottom - 1], 0, [info[1] - 1, info[0] - 1] * 2)
        rows.append([*box, scores[1, y, x]])
    kept = greedy(sorted(rows, key=lambda row: -row[4]), lambda a, b: iou(a[:4], b[:4], 1) > 0.7)
    return np.array(list(itertools.islice(itertools.cycle(kept), count)))


def interpolated(image, y, x):
    """Every channel at a point."""
    tents = [
        np.maximum(1 - abs(np.arange(size) - min(max(at, 0), size - 1)), 0) * (-1 <= at <= size)
        for at, size in zip((y, x), image.shape[1:], strict=True)
    ]
    return tents[0] @ image @ tents[1]


def pooled(data, rois, size, value, groups=(1, 1)):
    """Applies `value(channels, roi, row, column)` to each cell, with the channels of its group."""
    out = np.zeros((len(rois), data.shape[1] // math.prod(groups), *size))
    for at, row, column in np.ndindex(len(rois), *size):
        if rois[at][0] >= 0:
            image = data[int(rois[at][0])].reshape(-1, *groups, *data.shape[2:])
            own = image[:, row * groups[0] // size[0], column * groups[1] // size[1]]
            out[at, :, row, column] = value(own, np.array(rois[at][1:], float), row, column)
    return out


def points(length, cells, cell, samples):
    count = samples if samples > 0 else math.ceil(length / cells)
    return [(cell + (at + 0.5) / count) * length / cells for at in range(count)]


def roi_align(data, rois, pooled_size, spatial_scale, sample_ratio=-1, position_sensitive=False, aligned=False):
    def value(image, roi, row, column):
        left, top, right, bottom = roi * spatial_scale - 0.5 * aligned
        ys = points(max(bottom - top, 1 - aligned), pooled_size[0], row, sample_ratio)
        xs = points(max(right - left, 1 - aligned), pooled_size[1], column, sample_ratio)
        return np.mean([interpolated(image, top + y, left + x) for y in ys for x in xs], 0)

    return pooled(data, rois, pooled_size, value, pooled_size if position_sensitive else (1, 1))


def rotated_roi_align(data, rois, pooled_size, spatial_scale, sampling_ratio=-1):
    def value(image, roi, row, column):
        middle, (width, height) = complex(*roi[:2]) * spatial_scale, np.maximum(roi[2:4] * spatial_scale, 1)
        turned = [
            middle + complex(x - width / 2, y - height / 2) * np.exp(-1j * math.radians(roi[4]))
            for y in points(height, pooled_size[0], row, sampling_ratio)
            for x in points(width, pooled_size[1], column, sampling_ratio)
        ]
        return np.mean([interpolated(image, point.imag, point.real) for point in turned], 0)

    return pooled(data, rois, pooled_size, value)


def rounded(x):
    return np.sign(x) * np.floor(abs(x) + 0.5)


def touched(image, starts, sizes, cells, row, column):
    """The pixels (channels, n) of a cell, or a zero for each channel if it has none."""
    rows, columns = (
        slice(max(math.floor(start + at * size / count), 0), max(math.ceil(start + (at + 1) * size / count), 0))
        for start, size, count, at in zip(starts[::-1], sizes[::-1], cells, (row, column), strict=True)
    )
    pixels = image[:, rows, columns].reshape(len(image), -1)
    return pixels if pixels.size else np.zeros((len(image), 1))


def roi_pooling(data, rois, pooled_size, spatial_scale):
    def value(image, roi, *cell):
        box = rounded(roi * spatial_scale)
        return touched(image, box[:2], np.maximum(box[2:] - box[:2] + 1, 1), pooled_size, *cell).max(1)

    return pooled(data, rois, pooled_size, value)


def position_sensitive_pooling(data, rois, spatial_scale, pooled_size, group_size):
    def value(image, roi, *cell):
        box = (rounded(roi) + np.array([0, 0, 1, 1])) * spatial_scale
        return touched(image, box[:2], np.maximum(box[2:] - box[:2], 0.1), (pooled_size,) * 2, *cell).mean(1)

    return pooled(data, rois, (pooled_size,) * 2, value, (group_size,) * 2)
