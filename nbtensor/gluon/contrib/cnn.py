"""Deformable convolutional layers, which learn from their input where to put their taps."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from nbtensor.core.arguments import Shape, ShapeLike, as_bool, as_choice, as_int
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.nn.activations import Activation
from nbtensor.gluon.nn.convolution import for_each_axis
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.v1.naming import named
from nbtensor.missing import explain_missing
from nbtensor.operators.vision.sliding import as_count

__all__ = ["DeformableConvolution", "ModulatedDeformableConvolution"]


class _Deformable(HybridBlock):
    _op_name: str
    _numbers_per_tap: int
    _stems: tuple[str, str]  # of the two convolutions, in the order in which MXNet lists their parameters
    offset_weight: Parameter
    deformable_conv_weight: Parameter

    def __init__(
        self, channels: int, kernel_size: ShapeLike = (1, 1), strides: ShapeLike = (1, 1), padding: ShapeLike = (0, 0),
        dilation: ShapeLike = (1, 1), groups: int = 1, num_deformable_group: int = 1, layout: str = "NCHW",
        use_bias: bool = True, in_channels: int = 0, activation: str | None = None, weight_initializer: InitLike = None,
        bias_initializer: InitLike = "zeros", offset_weight_initializer: InitLike = "zeros",
        offset_bias_initializer: InitLike = "zeros", offset_use_bias: bool = True, op_name: str | None = None,
        adj: None = None, prefix: str | None = None, params: Mapping[str, Parameter] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(prefix, params)
        as_choice(self._op_name if op_name is None else op_name, "op_name", (self._op_name,))
        if adj is not None:
            raise InvalidArgument(f"adj belongs to transposed convolutions, so it must be None, not {adj!r}")
        shared: dict[str, Any] = {
            "kernel": for_each_axis(kernel_size, "kernel_size", 2, 1),
            "stride": for_each_axis(strides, "strides", 2, 1),
            "dilate": for_each_axis(dilation, "dilation", 2, 1),
            "pad": for_each_axis(padding, "padding", 2, 0),
            "num_group": as_count(groups, "groups"),
            "layout": as_choice(layout, "layout", ("NCHW",)),
        }
        deformable_groups = as_count(num_deformable_group, "num_deformable_group")
        self._taps = math.prod(shared["kernel"]) * deformable_groups
        self._kwargs_offset = shared | {
            "num_filter": self._numbers_per_tap * self._taps,
            "no_bias": not as_bool(offset_use_bias, "offset_use_bias"),
        }
        self._kwargs_deformable_conv = shared | {
            "num_filter": as_count(channels, "channels"),
            "no_bias": not as_bool(use_bias, "use_bias"),
            "num_deformable_group": deformable_groups,
        }
        in_channels = as_int(in_channels, "in_channels")
        convolutions = {
            "offset": (self._kwargs_offset, in_channels, offset_weight_initializer, offset_bias_initializer),
            "deformable_conv": (self._kwargs_deformable_conv, in_channels, weight_initializer, bias_initializer),
        }
        for stem in self._stems:
            for kind, parameter in zip(("weight", "bias"), _parameters(stem, *convolutions[stem]), strict=True):
                setattr(self, f"{stem}_{kind}", parameter)
        with self.name_scope():
            self.act = None if activation is None else Activation(activation, prefix=f"{activation}_")

    def infer_shape(self, x: Tensor, *_: object) -> None:
        """Take `in_channels` from `x`."""
        if x.ndim != 4:
            raise InvalidArgument(f"{type(self).__name__} needs data with the axes NCHW, not of shape {x.shape}")
        self.offset_weight.shape = _weight_shape(self._kwargs_offset, x.shape[1])
        self.deformable_conv_weight.shape = _weight_shape(self._kwargs_deformable_conv, x.shape[1])

    def _moves(self, F: ModuleType, predicted: Any) -> list[Any]:
        """The operator's inputs between the data and the weight."""
        return [predicted]

    def hybrid_forward(
        self, F: ModuleType, x: Any, offset_weight: Any, deformable_conv_weight: Any, offset_bias: Any = None,
        deformable_conv_bias: Any = None,
    ) -> Any:  # fmt: skip
        """The layer's output."""
        moves = self._moves(F, F.Convolution(x, offset_weight, offset_bias, **self._kwargs_offset))
        inputs = x, *moves, deformable_conv_weight, deformable_conv_bias
        out = getattr(F.contrib, self._op_name)(*inputs, **self._kwargs_deformable_conv, **named(F))
        return out if self.act is None else self.act(out)

    def __repr__(self) -> str:
        settings, shape = self._kwargs_deformable_conv, self.deformable_conv_weight.shape
        sizes = f"{shape[1] or None} -> {shape[0]}, kernel_size={settings['kernel']}, stride={settings['stride']}"
        return f"{type(self).__name__}({sizes}{'' if self.act is None else f', {self.act!r}'})"


def _weight_shape(settings: Mapping[str, Any], in_channels: int) -> Shape:
    filters, groups = settings["num_filter"], settings["num_group"]
    if in_channels % groups or filters % groups:
        raise InvalidArgument(
            f"groups ({groups}) must divide in_channels ({in_channels}), and the {filters} filters that make the "
            f"{'output' if 'num_deformable_group' in settings else 'offsets'}"
        )
    return (filters, in_channels // groups, *settings["kernel"])


def _parameters(
    stem: str, settings: Mapping[str, Any], in_channels: int, for_weight: InitLike, for_bias: InitLike
) -> tuple[Parameter, Parameter | None]:
    """The weight and the bias of one convolution."""
    shape = _weight_shape(settings, in_channels)
    weight = Parameter(f"{stem}_weight", shape=shape, init=for_weight, allow_deferred_init=True)
    return weight, None if settings["no_bias"] else Parameter(f"{stem}_bias", shape=shape[:1], init=for_bias)


class DeformableConvolution(_Deformable):
    """A `Conv2D` whose taps move by offsets that a second convolution, with the same window, predicts from the input.

    Each of `num_deformable_group` groups of input channels has offsets of its own. By default they start at zero.
    """

    _op_name, _numbers_per_tap, _stems = "DeformableConvolution", 2, ("offset", "deformable_conv")

    def _alias(self) -> str:
        return "deformable_conv"


class ModulatedDeformableConvolution(_Deformable):
    """A `DeformableConvolution` that also predicts a factor from 0 to 2 for each tap. By default that starts at 1."""

    _op_name, _numbers_per_tap, _stems = "ModulatedDeformableConvolution", 3, ("deformable_conv", "offset")

    def _alias(self) -> str:
        return "modulated_deformable_conv"

    def _moves(self, F: ModuleType, predicted: Any) -> list[Any]:
        offset = F.slice_axis(predicted, axis=1, begin=0, end=2 * self._taps)
        return [offset, F.sigmoid(F.slice_axis(predicted, axis=1, begin=2 * self._taps, end=None)) * 2]


explain_missing(__name__)
