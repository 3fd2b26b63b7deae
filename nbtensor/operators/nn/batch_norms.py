"""The variants of BatchNorm that MXNet keeps under `contrib`."""

from typing import Any, Unpack

from nbtensor.core.arguments import as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, builds, cached_op
from nbtensor.operators.nn.normalization import BatchNorm, batch_settings, refuse_calibration
from nbtensor.operators.vision.sliding import as_count


class _SyncBatchNorm(BatchNorm):
    name = "_contrib_SyncBatchNorm"
    unsaved = ("axis",)
    ndev: int
    label: str

    def attributes(self) -> dict[str, Any]:
        # An operator's own `key` identifies its plan.
        return {"key" if name == "label" else name: value for name, value in super().attributes().items()}

    def expand(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        if self.ndev > 1 and self.training and not self.use_global_stats:
            raise InvalidArgument(
                f"cannot share a batch's statistics among {self.ndev} devices, since each runs its forward pass to the "
                "end before the next begins; train on one device, set use_global_stats, or pass num_devices=1 (to the "
                "operator, ndev=1) for each device to use its own statistics"
            )
        return super().expand(x, *parameters)

    def _spread(self, variance: Tensor, inverse: Tensor) -> Tensor:
        return variance


class _BatchNormWithReLU(BatchNorm):
    name = "_contrib_BatchNormWithReLU"

    def expand(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        out, *statistics = super().expand(x, *parameters)
        return [out.relu(), *statistics]


@builds("_contrib_SyncBatchNorm")
def sync_batch_norm(
    data: T = OMITTED,
    gamma: T = OMITTED,
    beta: T = OMITTED,
    moving_mean: T = OMITTED,
    moving_var: T = OMITTED,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    ndev: int = 1,
    key: str = "",
    **common: Unpack[Common],
) -> Any:
    """`BatchNorm` along axis 1 for a batch that is spread over `ndev` devices. Its third output is the variance.

    With more than one device it refuses to take the batch's statistics, but predicts and obeys `use_global_stats`.
    `key` names the layer to its peers on the other devices, and is kept in saved graphs.
    """
    flags = {"fix_gamma": fix_gamma, "use_global_stats": use_global_stats, "output_mean_var": output_mean_var}
    settings = batch_settings("SyncBatchNorm", eps, momentum, **flags)
    op = cached_op(_SyncBatchNorm, ndev=as_count(ndev, "SyncBatchNorm: ndev"), label=str(key), **settings)
    return apply(op, (data, gamma, beta, moving_mean, moving_var), common)


@builds("_contrib_BatchNormWithReLU")
def batch_norm_with_relu(
    data: T = OMITTED,
    gamma: T = OMITTED,
    beta: T = OMITTED,
    moving_mean: T = OMITTED,
    moving_var: T = OMITTED,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    cudnn_off: bool = False,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    **common: Unpack[Common],
) -> Any:
    """`BatchNorm`, with ReLU applied to its first output."""
    name = "BatchNormWithReLU"
    refuse_calibration(name, min_calib_range, max_calib_range)
    flags = {"fix_gamma": fix_gamma, "use_global_stats": use_global_stats, "output_mean_var": output_mean_var}
    op = cached_op(
        _BatchNormWithReLU, axis=as_int(axis, f"{name}: axis"), **batch_settings(name, eps, momentum, **flags)
    )
    return apply(op, (data, gamma, beta, moving_mean, moving_var), common)
