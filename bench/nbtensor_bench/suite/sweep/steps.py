"""The sweep's cases for the optimizer steps and checks that take several arrays in one call."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.sweep.case import Case

_COUNT = 4


def cases(data: Data, mx: Any, torch: Any) -> Iterator[Case]:
    """Each against PyTorch's fused optimizer, or its operator on lists of tensors."""
    nd, shape = mx and mx.nd, (data.count(600), 800)
    # The gradients are far from the epsilons, which the libraries add in different places.
    weights, grads = [shape] * _COUNT, [lambda: 0.5 + np.abs(data.normal(*shape))] * _COUNT

    @functools.cache
    def zeros(role: str) -> list[Any]:
        return [nd.zeros(shape, dtype=data.dtype) for _ in range(_COUNT)]

    @functools.cache
    def their_optimizer(kind: str, *arrays: Any, **options: Any) -> Any:
        for weight, grad in zip(arrays[:_COUNT], arrays[_COUNT:], strict=True):
            weight.grad = grad
        return getattr(torch.optim, kind)(arrays[:_COUNT], lr=0.5, weight_decay=0.01, fused=True, **options)

    def momentum(*x: Any) -> Any:
        arrays = [array for group in zip(x[:_COUNT], x[_COUNT:], zeros("mom"), strict=True) for array in group]
        options = {"lrs": [0.5] * _COUNT, "wds": [0.01] * _COUNT, "momentum": 0.8}
        return nd.multi_sgd_mom_update(*arrays, **options, out=x[:_COUNT])[0]

    def adamw(*x: Any) -> Any:
        """Betas of 0 need no bias correction, which PyTorch makes and this operator does not."""
        arrays = x[:_COUNT], x[_COUNT:], zeros("mean"), zeros("var")
        rates = {"lrs": [1] * _COUNT, "wds": [0.01] * _COUNT, "etas": [0.5] * _COUNT}
        return nd.contrib.multi_adamw_update(*arrays, 1, **rates, beta1=0, beta2=0, out=x[:_COUNT])[0]

    both = [*weights, *grads]
    yield Case(
        "multi_sgd_mom_update", both, momentum, lambda *x: their_optimizer("SGD", *x, momentum=0.8).step() or x[0], None
    )
    yield Case(
        "multi_adamw_update",
        both,
        adamw,
        lambda *x: their_optimizer("AdamW", *x, betas=(0.0, 0.0)).step() or x[0],
        None,
    )
    yield Case(
        "multi_sum_sq",
        weights,
        lambda *x: nd.multi_sum_sq(*x),
        lambda *x: torch.stack(torch._foreach_norm(x)).square(),
        None,
    )
    yield Case(
        "multi_all_finite",
        weights,
        lambda *x: nd.multi_all_finite(*x),
        lambda *x: torch.stack(torch._foreach_norm(x)).isfinite().all().float().reshape(1),
        None,
    )
