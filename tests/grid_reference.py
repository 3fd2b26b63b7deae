"""Sampling, windows and correlation in plain NumPy and SciPy, on float64 arrays."""

import itertools

import numpy as np
from scipy import ndimage


def interpolated(planes, y, x):
    """Each plane at the points, with zeros around it."""
    return np.stack([ndimage.map_coordinates(plane, [y, x], order=1, mode="grid-constant") for plane in planes])


def bilinear_sampler(images, grids):
    height, width = images.shape[2:]
    pairs = zip(images, (grids + 1) / 2, strict=True)
    return np.stack([interpolated(image, y * (height - 1), x * (width - 1)) for image, (x, y) in pairs])


def affine_grid(theta, size):
    y, x = np.meshgrid(*[np.linspace(-1, 1, length) for length in size], indexing="ij")
    return np.einsum("nij,jhw->nihw", theta.reshape(-1, 2, 3), np.stack([x, y, np.ones(size)]))


def warped_grid(flow):
    size = flow.shape[2:]
    return (flow + np.indices(size)[::-1]) * 2 / (np.reshape(size[::-1], (2, 1, 1)) - 1) - 1


def im2col(x, kernel, stride, dilate, pad):
    padded, axes = np.pad(x, [(0, 0)] * 2 + [(p, p) for p in pad]), tuple(range(2, x.ndim))
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilate, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
    windows = windows[(..., *[slice(None, None, step) for step in (*stride, *dilate)])]
    return np.moveaxis(windows, axes, range(-len(axes), 0)).reshape(len(x), x.shape[1] * np.prod(kernel), -1)


def col2im(columns, output_size, **window):
    shape = (len(columns), columns.shape[1] // np.prod(window["kernel"]), *output_size)
    numbers = im2col(1 + np.arange(np.prod(shape)).reshape(shape), **window)  # the padding is number 0
    return np.bincount(numbers.ravel(), columns.ravel(), 1 + np.prod(shape))[1:].reshape(shape)


def correlation(a, b, kernel_size=1, max_displacement=1, stride1=1, stride2=1, pad_size=0, is_multiply=True):
    a, b = (np.pad(x, [(0, 0)] * 2 + [(pad_size, pad_size)] * 2) for x in (a, b))
    reach = max_displacement // stride2 * stride2
    moves = list(itertools.product(range(-reach, reach + 1, stride2), repeat=2))
    rows, columns = (range(max_displacement, n - max_displacement - kernel_size + 1, stride1) for n in a.shape[2:])
    out = np.zeros((len(a), len(moves), len(rows), len(columns)))
    for (at, (down, across)), (i, y), (j, x) in itertools.product(*map(enumerate, (moves, rows, columns))):
        first = a[..., y:, x:][..., :kernel_size, :kernel_size]
        second = b[..., y + down :, x + across :][..., :kernel_size, :kernel_size]
        out[:, at, i, j] = (first * second if is_multiply else abs(first - second)).mean((1, 2, 3))
    return out


def deformable_convolution(x, offset, mask, weight, bias, stride=(1, 1), dilate=(1, 1), pad=(0, 0)):
    """With a mask of None, that of the first paper. The numbers of groups follow from the shapes."""
    (batch, channels, height, width), kernel, size = x.shape, weight.shape[2:], offset.shape[2:]
    offset = offset.reshape(batch, -1, *kernel, 2, *size)
    groups, (rows, columns) = offset.shape[1], np.indices(size)
    taps, x = np.zeros((batch, groups, channels // groups, *kernel, *size)), x.reshape(batch, groups, -1, height, width)
    for n, group, i, j in np.ndindex(offset.shape[:4]):
        down = rows * stride[0] + i * dilate[0] - pad[0] + offset[n, group, i, j, 0]
        across = columns * stride[1] + j * dilate[1] - pad[1] + offset[n, group, i, j, 1]
        if mask is None:
            factor = (down >= 0) & (down < height) & (across >= 0) & (across < width)
            down, across = np.minimum(down, height - 1), np.minimum(across, width - 1)
        else:
            factor = mask.reshape(batch, groups, *kernel, *size)[n, group, i, j]
        taps[n, group, :, i, j] = factor * interpolated(x[n, group], down, across)
    taps = taps.reshape(batch, -1, weight[0].size, *size)
    out = np.einsum("ngthw,gft->ngfhw", taps, weight.reshape(taps.shape[1], -1, weight[0].size))
    return out.reshape(batch, -1, *size) + np.reshape(bias, (-1, 1, 1))


def deformable_pooling(x, rois, trans, spatial_scale, output_dim, group_size, pooled_size, sample_per_part, trans_std):
    out, limits = np.zeros((len(rois), output_dim, pooled_size, pooled_size)), np.array(x.shape[:1:-1])
    for region, channel, row, column in np.ndindex(out.shape):
        corners, place = np.floor(rois[region, 1:] + 0.5), np.array([column, row])
        start = corners[:2] * spatial_scale - 0.5
        extent = np.maximum((corners[2:] + 1) * spatial_scale - 0.5 - start, 0.1)
        kind, part = channel * (trans.shape[1] // 2) // output_dim, place * trans.shape[2] // pooled_size
        start = start + trans[region, 2 * kind : 2 * kind + 2, part[1], part[0]] * trans_std * extent
        steps = np.indices((sample_per_part,) * 2).reshape(2, -1).T / sample_per_part
        points = start + (place + steps) * extent / pooled_size
        points = points[((points >= -0.5) & (points <= limits - 0.5)).all(1)].clip(0, limits - 1)
        cell = place * group_size // pooled_size
        plane = x[int(rois[region, 0]), (channel * group_size + cell[1]) * group_size + cell[0]]
        out[region, channel, row, column] = interpolated([plane], *points.T[::-1]).sum() / max(len(points), 1)
    return out
