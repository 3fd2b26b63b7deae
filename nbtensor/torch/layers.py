"""PyTorch's two embedding layers, on our kernels and with an optimizer of their own."""

from collections.abc import Mapping
from typing import Any, Self

import torch

from nbtensor.core.arguments import as_bool, as_choice, as_int, as_optional_int
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.optimizer import Optimizer
from nbtensor.torch.lookups import LookUp, Pool
from nbtensor.torch.passes import claim, refuse_stale_repeat, watch
from nbtensor.torch.sharing import FLOATS, buffer_of, empty_table
from nbtensor.torch.stepper import Stepper

_IDS = (torch.int64, torch.int32)
_MODES = ("sum", "mean")


def _check_tensor(tensor: Any, what: str, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise WrongType(f"{what} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise WrongType(f"{what} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if not tensor.is_cpu:
        raise InvalidArgument(f"nbtensor's tables for PyTorch run on the CPU alone, but {what} is on {tensor.device}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise InvalidArgument(f"{what} must be a dense tensor, not a nested or sparse one")


def _check_options(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None:
        raise InvalidArgument("max_norm is not supported by nbtensor's tables")
    if scale_grad_by_freq:
        raise InvalidArgument("scale_grad_by_freq is not supported by nbtensor's tables")


def _check_training() -> None:
    """Refuse what would have to change the gradient between `backward` and the step."""
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.float16:
        raise MXNetError(
            "nbtensor's tables cannot train under float16 autocast, because they step before a GradScaler unscales "
            "the gradients; use bfloat16"
        )
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        is_wrapped = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
        if is_wrapped or torch.distributed.get_world_size() > 1:
            raise MXNetError(
                "nbtensor's tables cannot train under DistributedDataParallel or on several ranks, because each rank "
                "would step its own copy; freeze the table, or use PyTorch's layer"
            )


def _new_table(rows: int, width: int, device: Any, dtype: torch.dtype | None) -> torch.Tensor:
    dtype, device = dtype or torch.get_default_dtype(), torch.device(device or torch.get_default_device())
    if dtype not in FLOATS:
        raise WrongType(f"dtype must be {' or '.join(map(str, FLOATS))}, not {dtype}")
    if device.type == "meta":
        return torch.empty(rows, width, dtype=dtype, device=device)
    if device.type != "cpu":
        raise InvalidArgument(f"nbtensor's tables for PyTorch run on the CPU alone, but device is {device}")
    return empty_table(rows, width, dtype)


class _Table(torch.nn.Module):
    """What the two layers share. It comes before PyTorch's layer among their bases."""

    def __init__(
        self,
        rows: int,
        width: int,
        stepper: Stepper,
        padding_idx: int | None,
        given: torch.Tensor | None,
        is_frozen: bool,
        device: Any,
        dtype: torch.dtype | None,
        **options: Any,
    ) -> None:
        _check_options(options["max_norm"], options["scale_grad_by_freq"])
        rows, width = as_int(rows, "num_embeddings"), as_int(width, "embedding_dim")
        if min(rows, width) < 1:
            raise InvalidArgument(f"num_embeddings and embedding_dim must be at least 1, but are {rows} and {width}")
        padding_idx = as_optional_int(padding_idx, "padding_idx")
        if padding_idx is not None and not -rows <= padding_idx < rows:
            raise InvalidArgument(f"padding_idx {padding_idx} is out of range for a table of {rows} rows")
        if given is not None:
            _check_tensor(given, "the weight", FLOATS)
            if given.shape != (rows, width):
                raise InvalidArgument(f"_weight must have the shape {rows, width}, not {tuple(given.shape)}")
        table = _new_table(rows, width, device, dtype) if given is None else given.to(device=device, dtype=dtype)
        super().__init__(rows, width, padding_idx=padding_idx, _weight=table, **options)
        if given is None:
            self.reset_parameters()
        self.weight.requires_grad_(not as_bool(is_frozen, "_freeze"))
        # The second differs if another layer had the weight first.
        self._own_stepper = self._weights_stepper = stepper
        self._stepper(self.weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._weights_stepper.weight is self.weight:
            claim(self.weight, self._weights_stepper)
            watch(self.weight)

    @classmethod
    def from_pretrained(
        cls, embeddings: torch.Tensor, freeze: bool = True, *, optimizer: str | Optimizer = "adagrad", **options: Any
    ) -> Self:
        """A layer on the memory of `embeddings`, which trains only if not `freeze`. `options` are the layer's."""
        _check_tensor(embeddings, "embeddings", FLOATS)
        if embeddings.dim() != 2:
            raise InvalidArgument(f"embeddings must have two axes, but has the shape {tuple(embeddings.shape)}")
        make: Any = cls
        return make(*embeddings.shape, optimizer, _weight=embeddings, _freeze=freeze, **options)

    def _stepper(self, weight: torch.Tensor) -> Stepper:
        if not weight.is_leaf:
            raise InvalidArgument("the weight must be a parameter, not the result of pruning or a parametrization")
        if self._weights_stepper.weight is not weight:
            self._weights_stepper = claim(weight, self._own_stepper)
        watch(weight)
        return self._weights_stepper

    def _checked(self, ids: torch.Tensor) -> tuple[torch.Tensor, Stepper]:
        """The weight and its stepper, for a lookup."""
        weight = self.weight
        _check_options(self.max_norm, self.scale_grad_by_freq)
        _check_tensor(weight, "the weight", FLOATS)
        _check_tensor(ids, "input", _IDS)
        if weight.requires_grad and torch.is_grad_enabled():
            _check_training()
        refuse_stale_repeat(stepper := self._stepper(weight))
        return weight, stepper

    @property
    def optimizer(self) -> Optimizer:
        """The nbtensor optimizer that steps the table. Its `set_learning_rate` changes the rate."""
        return self._stepper(self.weight).optimizer()

    def follow(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Step at the current rate of the group that has the weight in a PyTorch optimizer. None ends that."""
        stepper, followed = self._stepper(self.weight), None
        if optimizer is not None:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise WrongType(f"follow needs a PyTorch optimizer, not {type(optimizer).__name__}")
            if stepper.optimizer().lr_scheduler is not None:
                raise InvalidArgument("the table cannot follow an optimizer, because it has an lr_scheduler")
            has_weight = [any(x is self.weight for x in group["params"]) for group in optimizer.param_groups]
            if not any(has_weight):
                raise InvalidArgument("the optimizer to follow must have the table's weight among its parameters")
            followed = optimizer, has_weight.index(True)
        stepper.optimizer()  # keeps the rate that has been reached
        stepper.followed = followed

    def get_optimizer_state(self) -> torch.Tensor:
        """The optimizer's state, step count and settings, as a tensor of bytes for `torch.save`."""
        stepper = self._stepper(self.weight)
        stepper.optimizer()
        return torch.frombuffer(bytearray(stepper.updater.get_states(dump_optimizer=True)), dtype=torch.uint8)

    def set_optimizer_state(self, state: torch.Tensor) -> None:
        """Resume from what `get_optimizer_state` gave, for the same kind of optimizer and shape of table."""
        _check_tensor(state, "state", (torch.uint8,))
        self._stepper(self.weight).load(buffer_of(state).tobytes())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, optimizer={type(self._weights_stepper.updater.optimizer).__name__}"


class Embedding(_Table, torch.nn.Embedding):
    """`torch.nn.Embedding`, whose rows are stepped at the end of each backward pass that uses them.

    `optimizer` is an nbtensor Optimizer, or the name of one to make with `optimizer_params`. The other arguments are
    PyTorch's, of which `max_norm` and `scale_grad_by_freq` are refused.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        optimizer: str | Optimizer = "adagrad",
        optimizer_params: Mapping[str, Any] | None = None,
        padding_idx: int | None = None,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        stepper = Stepper(optimizer, optimizer_params)
        super().__init__(
            *(num_embeddings, embedding_dim, stepper, padding_idx, _weight, _freeze, device, dtype),
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The row of each id."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._look_up)(input)
        return self._look_up(input)

    def _look_up(self, ids: torch.Tensor) -> torch.Tensor:
        weight, stepper = self._checked(ids)
        return LookUp.apply(weight, ids, stepper, self)


class EmbeddingBag(_Table, torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` with the `mode` "sum" or "mean", which trains like `Embedding` and has its arguments."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        optimizer: str | Optimizer = "adagrad",
        optimizer_params: Mapping[str, Any] | None = None,
        padding_idx: int | None = None,
        mode: str = "mean",
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        include_last_offset: bool = False,
        _weight: torch.Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        stepper = Stepper(optimizer, optimizer_params)
        super().__init__(
            *(num_embeddings, embedding_dim, stepper, padding_idx, _weight, _freeze, device, dtype),
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            mode=as_choice(mode, "mode", _MODES),
            include_last_offset=as_bool(include_last_offset, "include_last_offset"),
        )

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """One vector for each bag. A bag is a row of `input`, or if that has one axis, starts at one of `offsets`."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._pool)(input, offsets, per_sample_weights)
        return self._pool(input, offsets, per_sample_weights)

    def _pool(self, ids: torch.Tensor, offsets: torch.Tensor | None, factors: torch.Tensor | None) -> torch.Tensor:
        weight, stepper = self._checked(ids)
        as_choice(self.mode, "mode", _MODES)
        if offsets is not None:
            _check_tensor(offsets, "offsets", _IDS)
        if ids.dim() != 2 if offsets is None else (ids.dim(), offsets.dim()) != (1, 1):
            raise InvalidArgument(
                "input must have two axes and no offsets, or one axis and offsets with one axis, but has the shape "
                f"{tuple(ids.shape)} and {'no offsets' if offsets is None else f'offsets of {tuple(offsets.shape)}'}"
            )
        if factors is not None:
            _check_tensor(factors, "per_sample_weights", FLOATS)
            if self.mode != "sum":
                raise InvalidArgument(f"per_sample_weights need the mode 'sum', not {self.mode!r}")
            if factors.shape != ids.shape:
                shapes = f"{tuple(ids.shape)}, not {tuple(factors.shape)}"
                raise InvalidArgument(f"per_sample_weights must have the shape of input, {shapes}")
        return Pool.apply(weight, factors, ids, offsets, stepper, self, torch.is_grad_enabled())
