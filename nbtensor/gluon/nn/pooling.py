"""Pooling layers, and padding by reflection."""

from types import ModuleType
from typing import Any, Unpack

from nbtensor.core.arguments import ShapeLike, as_bool, as_choice, as_ints
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.nn.convolution import for_each_axis
from nbtensor.gluon.v1.naming import named
from nbtensor.operators.vision.sliding import LAYOUTS


class _Pooling(HybridBlock):
    """`Pooling` over `rank` axes. The strides default to the window's size; `ceil_mode` keeps a partial last window."""

    def __init__(
        self, rank: int, pool_type: str, pool_size: ShapeLike, strides: ShapeLike | None, padding: ShapeLike,
        ceil_mode: bool, layout: str, count_include_pad: bool | None, **kwargs: Unpack[Naming]
    ) -> None:  # fmt: skip
        super().__init__(**kwargs)
        self._kwargs: dict[str, object] = {
            "kernel": for_each_axis(pool_size, "pool_size", rank, 1),
            "stride": for_each_axis(pool_size if strides is None else strides, "strides", rank, 1),
            "pad": for_each_axis(padding, "padding", rank, 0),
            "global_pool": False,
            "pool_type": pool_type,
            "layout": as_choice(layout, "layout", LAYOUTS[rank]),
            "pooling_convention": "full" if as_bool(ceil_mode, "ceil_mode") else "valid",
            "count_include_pad": None if count_include_pad is None else as_bool(count_include_pad, "count_include_pad"),
        }

    def _alias(self) -> str:
        return "pool"

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The pooled `x`."""
        return F.Pooling(x, **self._kwargs, **named(F))

    def __repr__(self) -> str:
        template = (
            "{0}(size={kernel}, stride={stride}, padding={pad}, ceil_mode={1}, "
            "global_pool={global_pool}, pool_type={pool_type}, layout={layout})"
        )
        return template.format(type(self).__name__, self._kwargs["pooling_convention"] == "full", **self._kwargs)


class _GlobalPooling(_Pooling):
    def __init__(self, rank: int, pool_type: str, layout: str, **kwargs: Unpack[Naming]) -> None:
        super().__init__(rank, pool_type, 1, None, 0, True, layout, None, **kwargs)
        self._kwargs["global_pool"] = True


class MaxPool1D(_Pooling):
    """The maximum of each window of (batch, channels, width) data."""

    def __init__(
        self, pool_size: ShapeLike = 2, strides: ShapeLike | None = None, padding: ShapeLike = 0,
        layout: str = "NCW", ceil_mode: bool = False, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(1, "max", pool_size, strides, padding, ceil_mode, layout, None, **kwargs)


class MaxPool2D(_Pooling):
    """The maximum of each window of (batch, channels, height, width) data."""

    def __init__(
        self, pool_size: ShapeLike = (2, 2), strides: ShapeLike | None = None, padding: ShapeLike = 0,
        layout: str = "NCHW", ceil_mode: bool = False, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(2, "max", pool_size, strides, padding, ceil_mode, layout, None, **kwargs)


class MaxPool3D(_Pooling):
    """The maximum of each window of (batch, channels, depth, height, width) data."""

    def __init__(
        self, pool_size: ShapeLike = (2, 2, 2), strides: ShapeLike | None = None, padding: ShapeLike = 0,
        ceil_mode: bool = False, layout: str = "NCDHW", **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(3, "max", pool_size, strides, padding, ceil_mode, layout, None, **kwargs)


class AvgPool1D(_Pooling):
    """The mean of each window of (batch, channels, width) data."""

    def __init__(
        self, pool_size: ShapeLike = 2, strides: ShapeLike | None = None, padding: ShapeLike = 0,
        layout: str = "NCW", ceil_mode: bool = False, count_include_pad: bool = True, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(1, "avg", pool_size, strides, padding, ceil_mode, layout, count_include_pad, **kwargs)


class AvgPool2D(_Pooling):
    """The mean of each window of (batch, channels, height, width) data."""

    def __init__(
        self, pool_size: ShapeLike = (2, 2), strides: ShapeLike | None = None, padding: ShapeLike = 0,
        ceil_mode: bool = False, layout: str = "NCHW", count_include_pad: bool = True, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(2, "avg", pool_size, strides, padding, ceil_mode, layout, count_include_pad, **kwargs)


class AvgPool3D(_Pooling):
    """The mean of each window of (batch, channels, depth, height, width) data."""

    def __init__(
        self, pool_size: ShapeLike = (2, 2, 2), strides: ShapeLike | None = None, padding: ShapeLike = 0,
        ceil_mode: bool = False, layout: str = "NCDHW", count_include_pad: bool = True, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(3, "avg", pool_size, strides, padding, ceil_mode, layout, count_include_pad, **kwargs)


class GlobalMaxPool1D(_GlobalPooling):
    """The maximum over the spatial axis, which stays with size 1, of (batch, channels, width) data."""

    def __init__(self, layout: str = "NCW", **kwargs: Unpack[Naming]) -> None:
        super().__init__(1, "max", layout, **kwargs)


class GlobalMaxPool2D(_GlobalPooling):
    """The maximum over the spatial axes, which stay with size 1, of (batch, channels, height, width) data."""

    def __init__(self, layout: str = "NCHW", **kwargs: Unpack[Naming]) -> None:
        super().__init__(2, "max", layout, **kwargs)


class GlobalMaxPool3D(_GlobalPooling):
    """The maximum over the spatial axes, which stay with size 1, of (batch, channels, depth, height, width) data."""

    def __init__(self, layout: str = "NCDHW", **kwargs: Unpack[Naming]) -> None:
        super().__init__(3, "max", layout, **kwargs)


class GlobalAvgPool1D(_GlobalPooling):
    """The mean over the spatial axis, which stays with size 1, of (batch, channels, width) data."""

    def __init__(self, layout: str = "NCW", **kwargs: Unpack[Naming]) -> None:
        super().__init__(1, "avg", layout, **kwargs)


class GlobalAvgPool2D(_GlobalPooling):
    """The mean over the spatial axes, which stay with size 1, of (batch, channels, height, width) data."""

    def __init__(self, layout: str = "NCHW", **kwargs: Unpack[Naming]) -> None:
        super().__init__(2, "avg", layout, **kwargs)


class GlobalAvgPool3D(_GlobalPooling):
    """The mean over the spatial axes, which stay with size 1, of (batch, channels, depth, height, width) data."""

    def __init__(self, layout: str = "NCDHW", **kwargs: Unpack[Naming]) -> None:
        super().__init__(3, "avg", layout, **kwargs)


class ReflectionPad2D(HybridBlock):
    """Mirrors the borders of images. `padding` is one width for all sides, or the eight numbers that `pad` takes."""

    def __init__(self, padding: ShapeLike = 0, **kwargs: Unpack[Naming]) -> None:
        super().__init__(**kwargs)
        widths = as_ints(padding, "padding")
        if len(widths) not in (1, 8) or min(widths) < 0:
            raise InvalidArgument(f"padding must be one or eight widths of at least 0, not {padding!r}")
        self._padding = widths if len(widths) == 8 else (0,) * 4 + widths * 4

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The padded images."""
        return F.pad(x, mode="reflect", pad_width=self._padding)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(padding={self._padding})"
