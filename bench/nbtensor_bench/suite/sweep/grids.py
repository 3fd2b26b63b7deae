"""The sweep's cases for sampling on grids and for windows as columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.sweep.case import Case


def cases(data: Data, mx: Any, torch: Any) -> Iterator[Case]:
    """Each case in nbtensor and in PyTorch, whose grids have their coordinates on the last axis."""
    nd, F, batch = mx and mx.nd, torch and torch.nn.functional, data.count(16)

    def transforms() -> Any:
        return (np.array([1, 0, 0, 0, 1, 0]) + 0.15 * data.normal(batch, 6)).astype(data.dtype)

    def sampling(name: str, channels: int, side: int) -> Case:
        def grid() -> Any:  # a flow, whose points keep clear of whole pixels, where the slope jumps
            pixels = np.indices((side, side))[::-1] + data.rng.uniform(0.1, 0.9, (batch, 2, side, side))
            return ((pixels + data.rng.randint(-2, 2, pixels.shape)) * 2 / (side - 1) - 1).astype(data.dtype)

        return Case(
            name,
            [(batch, channels, side, side), grid],
            lambda x, grid: nd.BilinearSampler(x, grid),
            lambda x, grid: F.grid_sample(x, grid.permute(0, 2, 3, 1), align_corners=True),
        )

    def windows(stride: int) -> Iterator[Case]:
        ours = {"kernel": (3, 3), "stride": (stride, stride), "pad": (1, 1)}
        yield Case(
            f"im2col with stride {stride}",
            [(batch, 16, 56, 56)],
            lambda x: nd.im2col(x, **ours),
            lambda x: F.unfold(x, 3, padding=1, stride=stride),
        )
        yield Case(
            f"col2im with stride {stride}",
            [(batch, 16 * 9, (56 // stride) ** 2)],
            lambda x: nd.col2im(x, (56, 56), **ours),
            lambda x: F.fold(x, 56, 3, padding=1, stride=stride),
        )

    yield sampling("BilinearSampler of images", 3, 128)
    yield sampling("BilinearSampler of features", 64, 48)
    yield Case(
        "GridGenerator",
        [transforms],
        lambda theta: nd.GridGenerator(theta, "affine", (128, 128)),
        lambda theta: F.affine_grid(theta.view(-1, 2, 3), (batch, 1, 128, 128), align_corners=True).permute(0, 3, 1, 2),
    )
    yield from windows(1)
    yield from windows(2)
