"""The functions of `contrib.amp`, of which those that scale the loss are defined here."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT16, FLOAT32, DTypeLike, as_choice, as_dtype
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.graph import Leaf, ancestors, tick
from nbtensor.core.modes import Scope
from nbtensor.core.writes import last_write
from nbtensor.engine.tape import GraphCall, array_list
from nbtensor.extras.amp.conversion import Condition, convert_hybrid_block, convert_model, convert_symbol
from nbtensor.extras.amp.lists import symbol_bf16, symbol_fp16
from nbtensor.extras.amp.loss_scaler import LossScaler, gradients_of
from nbtensor.gluon.trainer import Trainer

__all__ = [
    "convert_hybrid_block", "convert_model", "convert_symbol", "init", "init_trainer", "list_conditional_fp32_ops",
    "list_fp32_ops", "list_loss_output_functions", "list_lp16_fp32_ops", "list_lp16_ops", "list_widest_type_cast",
    "scale_loss", "unscale",
]  # fmt: skip

_amp_initialized = False  # libraries read it, to keep their constants within the range of float16


def _is_float16(target_dtype: DTypeLike) -> bool:
    return bool(as_choice(as_dtype(target_dtype).name, "target_dtype", ("float16", "bfloat16")) == "float16")


def init(
    target_dtype: DTypeLike = "float16",
    target_precision_ops: Sequence[str] | None = None,
    conditional_fp32_ops: Sequence[Condition] | None = None,
    fp32_ops: Sequence[str] | None = None,
) -> None:
    """Note that the program uses mixed precision. Operators still compute in the dtypes of their inputs.

    To compute in float16, cast the model or convert it. Only the conversions take lists of operators.
    """
    global _amp_initialized
    _is_float16(target_dtype)
    if target_precision_ops or conditional_fp32_ops or fp32_ops:
        raise InvalidArgument(
            "amp.init does not change the dtypes that operators compute in, so it takes no lists of them; "
            "pass them to convert_hybrid_block, or cast the layers"
        )
    _amp_initialized = True


def _checked_trainer(trainer: object) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise WrongType(f"loss scaling needs a gluon.Trainer, not a {type(trainer).__name__}")
    return trainer


def _scaler_of(trainer: Trainer) -> LossScaler:
    scaler = _checked_trainer(trainer)._amp_loss_scaler
    if not isinstance(scaler, LossScaler):
        raise MXNetError("this Trainer does not scale losses yet; call amp.init_trainer on it first")
    return scaler


def init_trainer(optimizer_or_trainer: Trainer) -> None:
    """Have a Trainer undo the factor of `scale_loss`, and skip each step whose gradients are not finite."""
    trainer = _checked_trainer(optimizer_or_trainer)
    if trainer._has_compiled:
        raise MXNetError("this Trainer has a compiled step, which cannot scale its loss")
    if trainer._store is not None and trainer._store.num_workers > 1:
        raise MXNetError(
            "loss scaling cannot run on several ranks, where a sum of finite gradients may overflow unseen"
        )
    trainer._amp_loss_scaler = trainer._amp_loss_scaler or LossScaler()


def _refuse_output_layers(losses: Sequence[Tensor]) -> None:
    """Their gradients would lack the factor by which the step divides."""
    for node in ancestors(loss._entry for loss in losses if loss._entry):
        hybridized = getattr(node.op, "function", None) if isinstance(node.op, GraphCall) else None
        for inner in [node] if hybridized is None else hybridized.forward.traced_nodes:
            name = getattr(getattr(inner.op, "layer", inner.op), "name", "")  # a composite is on the tape as its parts
            if name in symbol_fp16.LOSS_OUTPUT_FUNCTIONS:
                raise InvalidArgument(f"{name} makes a gradient of its own, which cannot be scaled; use gluon.loss")


def _scaled(loss: Tensor, scale: float) -> Tensor:
    return (loss.astype(FLOAT32) if loss.dtype == FLOAT16 else loss) * scale  # float16 ends below 2**16


@contextlib.contextmanager
def _unscaled_elsewhere(losses: Sequence[Tensor], trainer: Trainer, scale: float) -> Iterator[None]:
    """Take the factor out of the gradients that `trainer` does not step, since nothing else would."""
    own = set(map(id, gradients_of(trainer._params)))
    nodes = ancestors(loss._entry for loss in losses if loss._entry)
    others = [node for node in nodes if isinstance(node, Leaf) and id(node.grad) not in own]
    started_at = tick()
    with Scope(False, None):
        for grad in [leaf.grad for leaf in others if leaf.grad_req == "add"]:
            grad *= scale
    try:
        yield
    finally:
        with Scope(False, None):
            for grad in [leaf.grad for leaf in others if last_write(leaf.grad) > started_at]:
                grad *= 1 / scale


@contextlib.contextmanager
def scale_loss(loss: Tensor | Sequence[Tensor], optimizer_or_trainer: Trainer) -> Iterator[Any]:
    """Gives the loss, or a list of losses, times the trainer's scale. Go backward from that in the `with` block."""
    scaler, losses = _scaler_of(optimizer_or_trainer), array_list(loss, "the losses")
    _refuse_output_layers(losses)
    scale = scaler._scale_for_backward()
    with Scope(True, None):
        scaled = [_scaled(each, scale) for each in losses]
    with _unscaled_elsewhere(losses, optimizer_or_trainer, scale):
        yield scaled if isinstance(loss, list | tuple) else scaled[0]


def unscale(optimizer_or_trainer: Trainer) -> None:
    """Divide the trainer's gradients by the scale now, so that they can be clipped or read before the step."""
    scaler, trainer = _scaler_of(optimizer_or_trainer), optimizer_or_trainer
    fresh = [leaf.grad for leaf in trainer._pending(ignore_stale_grad=True)[1]]
    scaler._unscale(gradients_of(trainer._params), fresh)


def list_lp16_ops(target_dtype: DTypeLike) -> list[str]:
    """The operators whose inputs a conversion casts to `target_dtype`."""
    return symbol_fp16.FP16_FUNCS if _is_float16(target_dtype) else symbol_bf16.BF16_FUNCS


def list_lp16_fp32_ops(target_dtype: DTypeLike) -> list[str]:
    """The operators that compute in whichever dtype reaches them."""
    return symbol_fp16.FP16_FP32_FUNCS if _is_float16(target_dtype) else symbol_bf16.BF16_FP32_FUNCS


def list_widest_type_cast(target_dtype: DTypeLike) -> list[str]:
    """The operators that compute in the widest dtype among their inputs."""
    return (symbol_fp16 if _is_float16(target_dtype) else symbol_bf16).WIDEST_TYPE_CASTS


def list_fp32_ops(target_dtype: DTypeLike) -> list[str]:
    """The operators whose inputs a conversion casts back."""
    return (symbol_fp16 if _is_float16(target_dtype) else symbol_bf16).FP32_FUNCS


def list_conditional_fp32_ops(target_dtype: DTypeLike) -> list[tuple[str, str, list[str]]]:
    """Each operator, attribute and values for which a conversion casts the inputs back."""
    return (symbol_fp16 if _is_float16(target_dtype) else symbol_bf16).CONDITIONAL_FP32_FUNCS


def list_loss_output_functions(target_dtype: DTypeLike) -> list[str]:
    """The output layers, which make gradients of their own."""
    return (symbol_fp16 if _is_float16(target_dtype) else symbol_bf16).LOSS_OUTPUT_FUNCTIONS
