"""A block with its loss and its optimizer, which takes steps on batches."""

from typing import Any

import numpy as np

from nbtensor import autograd
from nbtensor import ndarray as nd
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.random_keys import own_stream
from nbtensor.gluon import HybridBlock, Trainer, nn
from nbtensor.gluon.loss import SampledSoftmaxLoss
from nbtensor.io.table.examples import Examples, starts_from
from nbtensor.io.table.labels import BINARY, MULTICLASS, RANKING
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.table.shelf import in_order
from nbtensor.io.table.table_coding import TableCoding
from nbtensor.models.dataset import Dataset
from nbtensor.models.networks import MOST_FIELDS, Feeder, network
from nbtensor.models.settings import Settings
from nbtensor.models.trained import TrainedModel
from nbtensor_ops.backend import HostArray

LEARNING_RATE = 0.1
# Each part's share of that rate. Factors overfit rare ids sooner than weights do, except in DLRM, which damps them.
_WEIGHT_SHARE, _LAYER_SHARE, _RANKING_SHARE = 0.7, 0.3, 2.0
_FACTOR_SHARES = {"fm": 0.45, "ffm": 0.45, "deepfm": 0.45, "dcn": 0.45, "dlrm": 1.0, "mf": 0.7}
_MF_DECAY = 0.06
# AdaGrad's `eps`, as if each weight had already had a few gradients, so that one row moves a new id little.
_HEAD_START, _RANKING_HEAD_START = 3.0, 1e-7
_TEMPERATURE = 0.15
_USUAL_CROWDING = 20  # the rates suit rows up to this, and are lowered beyond it


class _Loss(HybridBlock):
    """The summed loss of a batch. With a sum, AdaGrad's `eps` means the same at every batch size."""

    def __init__(self, net: Any, task: str, popularity: Any) -> None:
        super().__init__()
        self.net, self._task, self._popularity = net, task, popularity
        self.softmax = SampledSoftmaxLoss(_TEMPERATURE) if task == RANKING else None

    def forward(self, x: Any, numbers: Any, labels: Any, weights: Any) -> Any:
        if self.softmax is not None:
            items = x[:, 1]
            return self.softmax(*self.net.towers(x), items, self._popularity.take(items), weights).sum()
        scores = self.net(x, numbers)
        if self._task == MULTICLASS:
            losses = -nd.pick(nd.log_softmax(scores), labels)
        elif self._task == BINARY:
            losses = nd.Activation(scores.reshape(-1) * (1 - 2 * labels), act_type="softrelu")
        else:
            losses = 0.5 * (scores.reshape(-1) - labels).square()
        return (losses if weights is None else losses * weights).sum()


def _item_counts(data: Dataset, ranks: Ranks) -> HostArray:
    counts = np.zeros(data.coding.sizes[1], np.float32)
    for block in in_order(data.training.blocks):
        np.add.at(counts, block.ids[:, 1], np.float32(1))
    return ranks.rows(counts[None]).sum(axis=0)


def _crowding(data: Dataset, ranks: Ranks) -> float:
    """The mean sum of a row's squared inputs, which is how far a step on all its weights moves its score."""
    if isinstance(data.coding, TableCoding):
        return len(data.coding.sizes)
    totals = np.zeros((1, 2))
    for block in in_order(data.training.blocks[:: len(data.training.blocks) // 16 + 1]):
        totals += len(block), len(block.ids) if block.values is None else np.square(block.values).sum(dtype=float)
    rows, squares = ranks.rows(totals).sum(axis=0)
    return float(squares / rows)


class Learner:
    """Starts from seeded values, or from those of an `older` model. `model` is what it has learned so far."""

    def __init__(
        self, data: Dataset, settings: Settings, ctx: Context, ranks: Ranks, older: TrainedModel | None, jit: bool
    ) -> None:
        task, net = data.labels.task, network(settings.model or "", settings.rank, data.coding, data.labels)
        self.model = TrainedModel(settings, data.coding, data.labels, net, ctx, data.centre, data.scale)
        with own_stream(settings.seed or 0):
            net.initialize(ctx=ctx)
        self._parameters = {name: p for name, p in net._collected().items() if p.grad_req != "null"}
        self._tables = [block.weight for block in net._children.values() if isinstance(block, nn.EmbeddingCollection)]
        calm = (_USUAL_CROWDING / max(_crowding(data, ranks), _USUAL_CROWDING)) ** 0.5
        self._set_start(data, calm)
        states = {} if older is None else self._take_over(older)
        options = {"learning_rate": LEARNING_RATE if settings.learning_rate is None else settings.learning_rate}
        options |= {"eps": _RANKING_HEAD_START if task == RANKING else _HEAD_START, "wd": _MF_DECAY}
        store = "dist_sync" if ranks.count > 1 else "local"
        self.trainer = Trainer([*self._parameters.values()], "adagrad", options, store)
        self._set_rates(settings.model or "", task, calm)
        for index, name in enumerate(self._parameters):
            if name in states:
                self.trainer._updater.states[index] = states[name]
        popularity = nd.array(_item_counts(data, ranks), ctx) if task == RANKING else None
        self._loss, self._feeder = _Loss(net, task, popularity), Feeder(settings.model, data.coding, ctx)
        self._loss.hybridize()
        self._step = self.trainer.compile(self._loss) if jit else self._plain_step

    def _set_rates(self, model: str, task: str, calm: float) -> None:
        for name, parameter in self._parameters.items():
            parameter.lr_mult, parameter.wd_mult = calm * _LAYER_SHARE, 0.0
            if name.startswith(("weights.", "slopes.", "bias")):
                parameter.lr_mult = calm * _WEIGHT_SHARE
            elif task == RANKING:
                parameter.lr_mult = _RANKING_SHARE
            elif name.startswith("factors."):
                parameter.lr_mult, parameter.wd_mult = calm**2 * _FACTOR_SHARES[model], float(model == "mf")

    def _set_start(self, data: Dataset, calm: float) -> None:
        """Start from the best constant, and let what is missing or unknown count for nothing."""
        net, logs = self.model.net, np.log(data.class_shares)
        if len(logs):
            net.bias.set_data((np.diff(logs) if data.labels.task == BINARY else logs - logs.mean())[None])
        if hasattr(net, "factors"):
            factors = net.factors.weight.data()
            if calm < 1:
                factors *= calm
            if isinstance(data.coding, TableCoding):
                factors[starts_from(data.coding.sizes)[:-1]] = 0

    def _take_over(self, older: TrainedModel) -> dict[str, Any]:
        """Copy the older model's values, and return its optimizer's states with room for the new ids."""
        coding, states, ctx = self.model.coding, {}, self.model.ctx
        if len(coding.sizes) != len(older.coding.sizes) and older.settings.model in MOST_FIELDS:
            raise InvalidArgument(f"the file has a field that is new, which {older.settings.model} cannot add")
        rows = nd.array(coding.rows_of(older.coding), ctx, "int64")  # type: ignore[arg-type]  # both are of one kind
        for name, parameter in self._parameters.items():
            place: Any = rows if any(parameter is table for table in self._tables) else slice(None)
            parameter.data()[place] = older.net._collected()[name].data().as_in_context(ctx)
            if name in older.states:
                states[name] = nd.zeros_like(parameter.data())
                states[name][place] = older.states[name].as_in_context(ctx)
        return states

    def _plain_step(self, *batch: Any, batch_size: int) -> Any:
        with autograd.record():
            loss = self._loss(*batch)
        loss.backward()
        self.trainer.step(batch_size)
        return loss

    def step(self, rows: Examples) -> float:
        """Learn from a batch, and return its summed loss."""
        feeder = self._feeder
        loss = self._step(*feeder.inputs(rows), feeder.array(rows.labels), feeder.array(rows.weights), batch_size=1)
        return float(loss.asscalar())

    def states(self) -> dict[str, Any]:
        """The optimizer's state for each parameter."""
        states = self.trainer._updater.states
        return {name: states[index] for index, name in enumerate(self._parameters) if index in states}
