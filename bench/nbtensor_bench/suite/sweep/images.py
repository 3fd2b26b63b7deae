"""The sweep's cases for the operators of `nd.image` that PyTorch can express."""

from collections.abc import Iterator
from typing import Any

from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.sweep.case import Case

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def cases(data: Data, mx: Any, torch: Any) -> Iterator[Case]:
    """Batches of photos of the usual size."""
    count = data.count(16)
    last, first = [(count, 224, 224, 3)], [(count, 3, 224, 224)]

    def normalized(x: Any) -> Any:
        return (x - x.new_tensor(_MEAN).view(3, 1, 1)) / x.new_tensor(_STD).view(3, 1, 1)

    yield Case("image.normalize", first, lambda x: mx.nd.image.normalize(x, _MEAN, _STD), normalized)
    yield Case(
        "image.to_tensor",
        last,
        lambda x: mx.nd.image.to_tensor(x),
        lambda x: x.permute(0, 3, 1, 2).contiguous() / 255,
        None,
    )
    yield Case("image.flip_left_right", last, lambda x: mx.nd.image.flip_left_right(x), lambda x: x.flip(2))
    yield Case(
        "image.crop", last, lambda x: mx.nd.image.crop(x, 8, 16, 200, 192), lambda x: x[:, 16:208, 8:208].contiguous()
    )
