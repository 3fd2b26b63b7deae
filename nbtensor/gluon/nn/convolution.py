"""Convolutional layers and their transposes."""

from types import ModuleType
from typing import Any, Unpack

from nbtensor.core.arguments import Shape, ShapeLike, as_bool, as_choice, as_int, as_ints
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.nn.activations import Activation
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.v1.naming import named
from nbtensor.operators.vision.sliding import LAYOUTS, as_count, per_axis


def for_each_axis(value: ShapeLike, what: str, rank: int, least: int) -> Shape:
    """A number of at least `least` for each spatial axis, given one for all or one for each."""
    numbers = as_ints(value, what)
    if not numbers:
        raise InvalidArgument(f"{what} must be a number, or one for each of {rank} axes, not {value!r}")
    return per_axis(numbers * rank if len(numbers) == 1 else numbers, what, rank, least)


class _Conv(HybridBlock):
    """A convolution over `rank` axes; with an `output_padding`, its transpose."""

    def __init__(
        self,
        rank: int,
        channels: int,
        kernel_size: ShapeLike,
        strides: ShapeLike,
        padding: ShapeLike,
        output_padding: ShapeLike | None,
        dilation: ShapeLike,
        groups: int,
        layout: str,
        activation: str | None,
        use_bias: bool,
        weight_initializer: InitLike,
        bias_initializer: InitLike,
        in_channels: int,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(**kwargs)
        self._channels, self._groups = as_count(channels, "channels"), as_count(groups, "groups")
        self._channels_last = as_choice(layout, "layout", LAYOUTS[rank]).endswith("C")
        self._is_transposed = output_padding is not None
        self._kwargs: dict[str, Any] = {
            "kernel": for_each_axis(kernel_size, "kernel_size", rank, 1),
            "stride": for_each_axis(strides, "strides", rank, 1),
            "dilate": for_each_axis(dilation, "dilation", rank, 1),
            "pad": for_each_axis(padding, "padding", rank, 0),
            "num_filter": self._channels,
            "num_group": self._groups,
            "no_bias": not as_bool(use_bias, "use_bias"),
            "layout": layout,
        }
        if output_padding is not None:
            self._kwargs["adj"] = for_each_axis(output_padding, "output_padding", rank, 0)
        self._in_channels = as_int(in_channels, "in_channels")
        shape = self._weight_shape(self._in_channels)
        self.weight = Parameter("weight", shape=shape, init=weight_initializer, allow_deferred_init=True)
        self.bias = (
            None
            if self._kwargs["no_bias"]
            else Parameter("bias", shape=(self._channels,), init=bias_initializer, allow_deferred_init=True)
        )
        with self.name_scope():
            self.act = None if activation is None else Activation(activation, prefix=f"{activation}_")

    def _alias(self) -> str:
        return "conv"

    def _weight_shape(self, in_channels: int) -> Shape:
        if in_channels % self._groups or self._channels % self._groups:
            raise InvalidArgument(
                f"groups ({self._groups}) must divide in_channels ({in_channels}) and channels ({self._channels})"
            )
        whole, grouped = (in_channels, self._channels) if self._is_transposed else (self._channels, in_channels)
        kernel, share = self._kwargs["kernel"], grouped // self._groups
        return (whole, *kernel, share) if self._channels_last else (whole, share, *kernel)

    def infer_shape(self, x: Tensor, *_: object) -> None:
        """Take `in_channels` from `x`."""
        layout = self._kwargs["layout"]
        if x.ndim != len(layout):
            raise InvalidArgument(f"{type(self).__name__} needs data with the axes {layout}, not of shape {x.shape}")
        self.weight.shape = self._weight_shape(x.shape[layout.index("C")])

    def hybrid_forward(self, F: ModuleType, x: Any, weight: Any, bias: Any = None) -> Any:
        """The layer's output."""
        operator = F.Deconvolution if self._is_transposed else F.Convolution
        out = operator(x, weight, bias, **self._kwargs, **named(F))
        return out if self.act is None else self.act(out)

    def __repr__(self) -> str:
        settings, shape = self._kwargs, self.weight.shape
        # MXNet shows the weight's two channel axes, so a transposed layer reads backwards.
        parts = {
            f"{shape[settings['layout'].index('C')] or None} -> {shape[0]}": True,
            f"kernel_size={settings['kernel']}, stride={settings['stride']}": True,
            f"padding={settings['pad']}": any(settings["pad"]),
            f"dilation={settings['dilate']}": max(settings["dilate"]) > 1,
            f"output_padding={settings.get('adj')}": any(settings.get("adj", ())),
            f"groups={self._groups}": self._groups > 1,
            "bias=False": self.bias is None,
            repr(self.act): self.act is not None,
        }
        return f"{type(self).__name__}({', '.join(text for text, is_shown in parts.items() if is_shown)})"


class Conv1D(_Conv):
    """A convolution of (batch, channels, width) data. The first call settles `in_channels`."""

    def __init__(
        self, channels: int, kernel_size: ShapeLike, strides: ShapeLike = 1, padding: ShapeLike = 0,
        dilation: ShapeLike = 1, groups: int = 1, layout: str = "NCW",
        activation: str | None = None, use_bias: bool = True, weight_initializer: InitLike = None,
        bias_initializer: InitLike = "zeros", in_channels: int = 0, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(
            1, channels, kernel_size, strides, padding, None, dilation, groups, layout, activation, use_bias,
            weight_initializer, bias_initializer, in_channels, **kwargs,
        )  # fmt: skip


class Conv2D(_Conv):
    """A convolution of (batch, channels, height, width) data. The first call settles `in_channels`."""

    def __init__(
        self, channels: int, kernel_size: ShapeLike, strides: ShapeLike = (1, 1), padding: ShapeLike = (0, 0),
        dilation: ShapeLike = (1, 1), groups: int = 1, layout: str = "NCHW",
        activation: str | None = None, use_bias: bool = True, weight_initializer: InitLike = None,
        bias_initializer: InitLike = "zeros", in_channels: int = 0, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(
            2, channels, kernel_size, strides, padding, None, dilation, groups, layout, activation, use_bias,
            weight_initializer, bias_initializer, in_channels, **kwargs,
        )  # fmt: skip


class Conv3D(_Conv):
    """A convolution of (batch, channels, depth, height, width) data. The first call settles `in_channels`."""

    def __init__(
        self, channels: int, kernel_size: ShapeLike, strides: ShapeLike = (1, 1, 1), padding: ShapeLike = (0, 0, 0),
        dilation: ShapeLike = (1, 1, 1), groups: int = 1, layout: str = "NCDHW",
        activation: str | None = None, use_bias: bool = True, weight_initializer: InitLike = None,
        bias_initializer: InitLike = "zeros", in_channels: int = 0, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(
            3, channels, kernel_size, strides, padding, None, dilation, groups, layout, activation, use_bias,
            weight_initializer, bias_initializer, in_channels, **kwargs,
        )  # fmt: skip


class Conv1DTranspose(_Conv):
    """The transpose of `Conv1D`. `output_padding` lengthens the far end of each axis."""

    def __init__(
        self, channels: int, kernel_size: ShapeLike, strides: ShapeLike = 1, padding: ShapeLike = 0,
        output_padding: ShapeLike = 0, dilation: ShapeLike = 1, groups: int = 1, layout: str = "NCW",
        activation: str | None = None, use_bias: bool = True, weight_initializer: InitLike = None,
        bias_initializer: InitLike = "zeros", in_channels: int = 0, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(
            1, channels, kernel_size, strides, padding, output_padding, dilation, groups, layout, activation, use_bias,
            weight_initializer, bias_initializer, in_channels, **kwargs,
        )  # fmt: skip


class Conv2DTranspose(_Conv):
    """The transpose of `Conv2D`. `output_padding` lengthens the far end of each axis."""

    def __init__(
        self, channels: int, kernel_size: ShapeLike, strides: ShapeLike = (1, 1), padding: ShapeLike = (0, 0),
        output_padding: ShapeLike = (0, 0), dilation: ShapeLike = (1, 1), groups: int = 1, layout: str = "NCHW",
        activation: str | None = None, use_bias: bool = True, weight_initializer: InitLike = None,
        bias_initializer: InitLike = "zeros", in_channels: int = 0, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(
            2, channels, kernel_size, strides, padding, output_padding, dilation, groups, layout, activation, use_bias,
            weight_initializer, bias_initializer, in_channels, **kwargs,
        )  # fmt: skip


class Conv3DTranspose(_Conv):
    """The transpose of `Conv3D`. `output_padding` lengthens the far end of each axis."""

    def __init__(
        self, channels: int, kernel_size: ShapeLike, strides: ShapeLike = (1, 1, 1), padding: ShapeLike = (0, 0, 0),
        output_padding: ShapeLike = (0, 0, 0), dilation: ShapeLike = (1, 1, 1), groups: int = 1, layout: str = "NCDHW",
        activation: str | None = None, use_bias: bool = True, weight_initializer: InitLike = None,
        bias_initializer: InitLike = "zeros", in_channels: int = 0, **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(
            3, channels, kernel_size, strides, padding, output_padding, dilation, groups, layout, activation, use_bias,
            weight_initializer, bias_initializer, in_channels, **kwargs,
        )  # fmt: skip
