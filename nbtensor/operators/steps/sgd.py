"""SGD steps with a float32 master copy of the weight (`mp`), and of several weights in one call (`multi`).

A `multi` step takes the arrays of its first weight, then those of its second, and so on. A `preloaded` one takes its
rates and decays as two more arrays after those.
"""

from collections.abc import Sequence
from typing import Any, Unpack

from nbtensor.core.arguments import as_bool
from nbtensor.core.array import T
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import BUILDERS, OMITTED, OPERATORS, Common, builds
from nbtensor.operators.elementwise.pointwise import Rule
from nbtensor.operators.steps.grouped import MASTER, GroupedStep, Layout, apply_grouped, for_each_weight, limit
from nbtensor_ops import update_rules


def _own_numbers(options: dict[str, Any]) -> tuple[float, ...]:
    """The hyperparameters after the rate and the decay."""
    return options["rescale_grad"], limit(options["clip_gradient"]), options.get("momentum", 0.0)


def _with_master(name: str, rule: Rule, inputs: dict[str, Any], common: Any, **options: Any) -> Any:
    hyper = options["lr"], options["wd"], *_own_numbers(options)
    lazy = as_bool(options.get("lazy_update", False), "lazy_update")
    return apply_grouped(
        GroupedStep, name, rule, Layout((*inputs,)), [*inputs.values()], [hyper], options, common, lazy
    )


def _of_several(name: str, extras: tuple[str, ...], data: Sequence[Any], common: Any, **options: Any) -> Any:
    """`extras` names the inputs of each weight after its gradient. Rates that are no options are inputs."""
    layout = Layout(("weight", "grad", *extras), () if "lrs" in options else ("lrs", "wds"))
    count, left_over = divmod(len(data) - len(layout.shared), len(layout.each))
    if count < 1 or left_over or options["num_weights"] not in (None, count):
        last = " and then lrs and wds," if layout.shared else ""
        raise InvalidArgument(
            f"{name}: needs ({', '.join(layout.each)}) for each of {options['num_weights'] or 'its'} weights,{last} "
            f"but got {len(data)} arrays"
        )
    options["num_weights"] = count
    pairs = [(0.0, 0.0)] * count
    if not layout.shared:
        options |= {what: for_each_weight(name, what, options[what], count) for what in ("lrs", "wds")}
        pairs = list(zip(options["lrs"], options["wds"], strict=True))
    rule = update_rules.sgd_momentum if "mom" in extras else update_rules.sgd
    hypers = [(*pair, *_own_numbers(options)) for pair in pairs]
    return apply_grouped(GroupedStep, name, rule, layout, data, hypers, options, common, lazy=True)


@builds("mp_sgd_update")
def mp_sgd_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    weight32: T = OMITTED,
    lr: float = OMITTED,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
    **common: Unpack[Common],
) -> T:
    """`sgd_update` of the float32 `weight32`, in place. The result is that in the dtype of `weight`."""
    inputs = {"weight": weight, "grad": grad, MASTER: weight32}
    return _with_master(
        "mp_sgd_update", update_rules.sgd, inputs, common,
        lr=lr, wd=wd, rescale_grad=rescale_grad, clip_gradient=clip_gradient, lazy_update=lazy_update,
    )  # fmt: skip


@builds("mp_sgd_mom_update")
def mp_sgd_mom_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mom: T = OMITTED,
    weight32: T = OMITTED,
    lr: float = OMITTED,
    momentum: float = 0.0,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
    **common: Unpack[Common],
) -> T:
    """`sgd_mom_update` of the float32 `weight32`, in place. The result is that in the dtype of `weight`."""
    inputs = {"weight": weight, "grad": grad, "mom": mom, MASTER: weight32}
    return _with_master(
        "mp_sgd_mom_update", update_rules.sgd_momentum, inputs, common,
        lr=lr, momentum=momentum, wd=wd, rescale_grad=rescale_grad, clip_gradient=clip_gradient,
        lazy_update=lazy_update,
    )  # fmt: skip


@builds("mp_nag_mom_update")
def mp_nag_mom_update(
    weight: T = OMITTED,
    grad: T = OMITTED,
    mom: T = OMITTED,
    weight32: T = OMITTED,
    lr: float = OMITTED,
    momentum: float = 0.0,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    **common: Unpack[Common],
) -> T:
    """`nag_mom_update` of the float32 `weight32`, in place. The result is that in the dtype of `weight`."""
    inputs = {"weight": weight, "grad": grad, "mom": mom, MASTER: weight32}
    return _with_master(
        "mp_nag_mom_update", update_rules.nesterov, inputs, common,
        lr=lr, momentum=momentum, wd=wd, rescale_grad=rescale_grad, clip_gradient=clip_gradient,
    )  # fmt: skip


@builds("multi_sgd_update")
def multi_sgd_update(
    *data: T,
    lrs: Sequence[float] = OMITTED,
    wds: Sequence[float] = OMITTED,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    num_weights: int | None = None,
    **common: Unpack[Common],
) -> Any:
    """`sgd_update` of each `weight, grad` in `data`, with its own rate and decay."""
    return _of_several(
        "multi_sgd_update", (), data, common,
        lrs=lrs, wds=wds, rescale_grad=rescale_grad, clip_gradient=clip_gradient, num_weights=num_weights,
    )  # fmt: skip


@builds("multi_sgd_mom_update")
def multi_sgd_mom_update(
    *data: T,
    lrs: Sequence[float] = OMITTED,
    wds: Sequence[float] = OMITTED,
    momentum: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    num_weights: int | None = None,
    **common: Unpack[Common],
) -> Any:
    """`sgd_mom_update` of each `weight, grad, mom` in `data`, with its own rate and decay."""
    return _of_several(
        "multi_sgd_mom_update", ("mom",), data, common,
        lrs=lrs, wds=wds, momentum=momentum, rescale_grad=rescale_grad, clip_gradient=clip_gradient,
        num_weights=num_weights,
    )  # fmt: skip


@builds("multi_mp_sgd_update")
def multi_mp_sgd_update(
    *data: T,
    lrs: Sequence[float] = OMITTED,
    wds: Sequence[float] = OMITTED,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    num_weights: int | None = None,
    **common: Unpack[Common],
) -> Any:
    """`mp_sgd_update` of each `weight, grad, weight32` in `data`, with its own rate and decay."""
    return _of_several(
        "multi_mp_sgd_update", (MASTER,), data, common,
        lrs=lrs, wds=wds, rescale_grad=rescale_grad, clip_gradient=clip_gradient, num_weights=num_weights,
    )  # fmt: skip


@builds("multi_mp_sgd_mom_update")
def multi_mp_sgd_mom_update(
    *data: T,
    lrs: Sequence[float] = OMITTED,
    wds: Sequence[float] = OMITTED,
    momentum: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    num_weights: int | None = None,
    **common: Unpack[Common],
) -> Any:
    """`mp_sgd_mom_update` of each `weight, grad, mom, weight32` in `data`, with its own rate and decay."""
    return _of_several(
        "multi_mp_sgd_mom_update", ("mom", MASTER), data, common,
        lrs=lrs, wds=wds, momentum=momentum, rescale_grad=rescale_grad, clip_gradient=clip_gradient,
        num_weights=num_weights,
    )  # fmt: skip


@builds("preloaded_multi_sgd_update")
def preloaded_multi_sgd_update(
    *data: T,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    num_weights: int | None = None,
    **common: Unpack[Common],
) -> Any:
    """`multi_sgd_update` whose last two inputs are the rates and the decays."""
    return _of_several(
        "preloaded_multi_sgd_update", (), data, common,
        rescale_grad=rescale_grad, clip_gradient=clip_gradient, num_weights=num_weights,
    )  # fmt: skip


@builds("preloaded_multi_sgd_mom_update")
def preloaded_multi_sgd_mom_update(
    *data: T,
    momentum: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    num_weights: int | None = None,
    **common: Unpack[Common],
) -> Any:
    """`multi_sgd_mom_update` whose last two inputs are the rates and the decays."""
    return _of_several(
        "preloaded_multi_sgd_mom_update", ("mom",), data, common,
        momentum=momentum, rescale_grad=rescale_grad, clip_gradient=clip_gradient, num_weights=num_weights,
    )  # fmt: skip


@builds("preloaded_multi_mp_sgd_update")
def preloaded_multi_mp_sgd_update(
    *data: T,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    num_weights: int | None = None,
    **common: Unpack[Common],
) -> Any:
    """`multi_mp_sgd_update` whose last two inputs are the rates and the decays."""
    return _of_several(
        "preloaded_multi_mp_sgd_update", (MASTER,), data, common,
        rescale_grad=rescale_grad, clip_gradient=clip_gradient, num_weights=num_weights,
    )  # fmt: skip


@builds("preloaded_multi_mp_sgd_mom_update")
def preloaded_multi_mp_sgd_mom_update(
    *data: T,
    momentum: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    num_weights: int | None = None,
    **common: Unpack[Common],
) -> Any:
    """`multi_mp_sgd_mom_update` whose last two inputs are the rates and the decays."""
    return _of_several(
        "preloaded_multi_mp_sgd_mom_update", ("mom", MASTER), data, common,
        momentum=momentum, rescale_grad=rescale_grad, clip_gradient=clip_gradient, num_weights=num_weights,
    )  # fmt: skip


OPERATORS.update({name: GroupedStep for name, builder in BUILDERS.items() if builder.__module__ == __name__})
