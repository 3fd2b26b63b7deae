"""One PyTorch model, with PyTorch's layers or with nbtensor's."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from nbtensor_bench.suite import with_torch
from nbtensor_bench.suite.data import Step
from nbtensor_bench.suite.problems import ADAGRAD_EPSILON, LEARNING_RATE

_OPTIONS = {"mode": "sum", "sparse": True, "include_last_offset": True}


def giving_tables(step: Step, tables: list[Any]) -> Step:
    """`step`, with the tables as its result."""

    def step_and_give(number: int) -> Callable[[], Any]:
        step(number)
        return lambda: [table.detach().cpu().numpy() for table in tables]

    return step_and_give


class Steps(with_torch.Steps):
    """With PyTorch's sparse layers and its optimizer."""

    def _layer(self, table: Any) -> Any:
        return torch.nn.EmbeddingBag(*table.shape, dtype=table.dtype, **_OPTIONS)

    def _optimizers(self, weights: list[Any]) -> list[Any]:
        return [torch.optim.Adagrad(weights, LEARNING_RATE, eps=ADAGRAD_EPSILON)]

    def pytorch_model(self) -> Step:
        layers = []
        for table in map(torch.from_numpy, self._problem.weights):
            layers.append(self._layer(table))
            layers[-1].load_state_dict({"weight": table})

        def loss(*batch: Any) -> Any:
            pooled = sum(layer(*bags) for layer, bags in zip(layers, batch[:4], strict=True))
            return (pooled - batch[4]).square().sum()

        weights = [layer.weight for layer in layers]
        return giving_tables(self._training(loss, *self._optimizers(weights)), weights)


class OurSteps(Steps):
    """With nbtensor's layers, which need no optimizer beside their own."""

    def _layer(self, table: Any) -> Any:
        layer: Any = importlib.import_module("nbtensor.torch").EmbeddingBag  # a peer's interpreter may lack it
        adagrad = {"learning_rate": LEARNING_RATE, "eps": ADAGRAD_EPSILON**2}  # it is added under the root
        return layer(*table.shape, "adagrad", adagrad, dtype=table.dtype, **_OPTIONS)

    def _optimizers(self, weights: list[Any]) -> list[Any]:
        return []
