"""The layers that MXNet keeps under `contrib`."""

import contextlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Unpack

from nbtensor import ndarray as nd
from nbtensor.core.arguments import DTypeLike, as_int, as_items
from nbtensor.core.context import num_gpus
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.launch import launched_ranks
from nbtensor.core.spec import ROW_SPARSE
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.nn.basic_layers import positive_size
from nbtensor.gluon.nn.containers import HybridSequential, Sequential
from nbtensor.gluon.nn.embeddings import Table
from nbtensor.gluon.nn.normalization import BatchNorm
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.v1.naming import named
from nbtensor.missing import explain_missing

__all__ = [
    "Concurrent", "HybridConcurrent", "Identity", "PixelShuffle1D", "PixelShuffle2D", "PixelShuffle3D",
    "SparseEmbedding", "SyncBatchNorm",
]  # fmt: skip


class _Branches:
    def __init__(
        self, axis: int = -1, prefix: str | None = None, params: Mapping[str, Parameter] | None = None
    ) -> None:
        super().__init__(prefix, params)  # type: ignore[call-arg]
        self.axis = as_int(axis, "axis")

    def _joined(self: Any, F: ModuleType, *args: Any) -> Any:
        return F.concat(*[block(*args) for block in self], dim=self.axis)

    def _empty_like(self: Any) -> Any:
        return (HybridConcurrent if isinstance(self, HybridBlock) else Concurrent)(self.axis, self.prefix)


class Concurrent(_Branches, Sequential):
    """Gives its input to each of its blocks, and joins their outputs along `axis`."""

    def forward(self, x: Any, *others: Any) -> Any:
        """The joined outputs."""
        return self._joined(nd, x, *others)


class HybridConcurrent(_Branches, HybridSequential):
    """A `Concurrent` that hybridizes into one graph."""

    def hybrid_forward(self, F: ModuleType, x: Any, *others: Any) -> Any:
        """The joined outputs."""
        return self._joined(F, x, *others)


class Identity(HybridBlock):
    """Returns its input, for a shortcut in a `Concurrent`."""

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """`x`."""
        return x


class SparseEmbedding(Table):
    """An `Embedding` whose weight and gradient are both row-sparse."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        dtype: DTypeLike = "float32",
        weight_initializer: InitLike = None,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(input_dim, output_dim, dtype, weight_initializer, (ROW_SPARSE, ROW_SPARSE), **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.weight._table is None or kwargs or len(args) != 1 or not isinstance(args[0], nd.NDArray):
            return super()._run(args, kwargs)
        return self.hybrid_forward(nd, args[0], self.weight.row_sparse_data(args[0]))  # no graph can fetch rows

    def hybrid_forward(self, F: ModuleType, x: Any, weight: Any) -> Any:
        """The rows, in an array with one more axis than `x`."""
        return self._look_up(F, x, weight)


class SyncBatchNorm(BatchNorm):
    """A `BatchNorm` for batches that are spread over `num_devices` devices: by default, all that hold its parameters.

    Devices cannot share a batch's statistics, so with several it refuses to train, unless `use_global_stats` is set.
    With `num_devices=1` each device uses the statistics of its own part.
    """

    def __init__(
        self, in_channels: int = 0, num_devices: int | None = None, momentum: float = 0.9, epsilon: float = 1e-5,
        center: bool = True, scale: bool = True, use_global_stats: bool = False, beta_initializer: InitLike = "zeros",
        gamma_initializer: InitLike = "ones", running_mean_initializer: InitLike = "zeros",
        running_variance_initializer: InitLike = "ones", **kwargs: Unpack[Naming],
    ) -> None:  # fmt: skip
        super().__init__(
            1, momentum, epsilon, center, scale, use_global_stats, beta_initializer, gamma_initializer,
            running_mean_initializer, running_variance_initializer, in_channels, **kwargs,
        )  # fmt: skip
        self._counts_devices = num_devices is None
        del self._kwargs["axis"]
        devices = max(num_gpus(), 1) * launched_ranks() if num_devices is None else num_devices
        self._kwargs |= {"ndev": positive_size(devices, "num_devices"), "key": self.prefix}

    def hybrid_forward(self, F: ModuleType, x: Any, gamma: Any, beta: Any, running_mean: Any, running_var: Any) -> Any:
        """The normalised `x`."""
        settings = self._kwargs
        if self._counts_devices:
            with contextlib.suppress(MXNetError):  # a symbol that is made before `initialize` counts on every GPU
                settings = settings | {"ndev": len(self.gamma.list_ctx()) * launched_ranks()}
        return F.contrib.SyncBatchNorm(x, gamma, beta, running_mean, running_var, **settings, **named(F))


class _PixelShuffle(HybridBlock):
    _rank: int

    def __init__(self, factor: int | Sequence[int], **kwargs: Unpack[Naming]) -> None:
        super().__init__(**kwargs)
        factors = tuple([positive_size(size, "factor") for size in as_items(factor)])
        if len(factors) not in (1, self._rank):
            raise InvalidArgument(f"factor must be one number or {self._rank}, not {factor!r}")
        self._factors = factors * (self._rank // len(factors))

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """`x` with its channels spread over its other axes."""
        # One axis at a time, since the last factor varies fastest among the channels. Reshape's
        # special sizes (0 keeps an axis, -4 splits one, -3 merges two) leave every size open.
        for axis in reversed(range(self._rank)):
            x = F.reshape(x, shape=(0, -4, -1, self._factors[axis], -2))
            x = F.transpose(x, axes=(0, 1, *range(3, axis + 4), 2, *range(axis + 4, self._rank + 3)))
            x = F.reshape(x, shape=(*[0] * (axis + 2), -3, -2))
        return x

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._factors if self._rank > 1 else self._factors[0]})"


class PixelShuffle1D(_PixelShuffle):
    """Turns shape `(N, C * f, W)` into `(N, C, W * f)`."""

    _rank = 1


class PixelShuffle2D(_PixelShuffle):
    """Turns shape `(N, C * f1 * f2, H, W)` into `(N, C, H * f1, W * f2)`."""

    _rank = 2


class PixelShuffle3D(_PixelShuffle):
    """Turns shape `(N, C * f1 * f2 * f3, D, H, W)` into `(N, C, D * f1, H * f2, W * f3)`."""

    _rank = 3


explain_missing(__name__)
