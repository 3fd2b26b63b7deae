"""Checkpoints with the cells' parameters split by gate, which fused and unfused cells can both load."""

from collections.abc import Callable, Mapping, Sequence

from nbtensor import model
from nbtensor.core.arguments import as_int
from nbtensor.core.array import Tensor
from nbtensor.core.files import FilePath
from nbtensor.rnn.cells import BaseRNNCell, Weights
from nbtensor.symbol import Symbol

Cells = BaseRNNCell | Sequence[BaseRNNCell]


def _listed(cells: Cells) -> Sequence[BaseRNNCell]:
    return [cells] if isinstance(cells, BaseRNNCell) else cells


def save_rnn_checkpoint(
    cells: Cells,
    prefix: FilePath,
    epoch: int,
    symbol: Symbol | None,
    arg_params: Mapping[str, Tensor],
    aux_params: Mapping[str, Tensor],
) -> None:
    """`model.save_checkpoint`, after `unpack_weights` of each cell."""
    for cell in _listed(cells):
        arg_params = cell.unpack_weights(arg_params)
    model.save_checkpoint(prefix, epoch, symbol, arg_params, aux_params)


def load_rnn_checkpoint(cells: Cells, prefix: FilePath, epoch: int) -> tuple[Symbol, Weights, Weights]:
    """`model.load_checkpoint`, followed by `pack_weights` of each cell."""
    symbol, arg_params, aux_params = model.load_checkpoint(prefix, epoch)
    for cell in _listed(cells):
        arg_params = cell.pack_weights(arg_params)
    return symbol, arg_params, aux_params


def do_rnn_checkpoint(cells: Cells, prefix: FilePath, period: int = 1) -> Callable[..., None]:
    """An `epoch_end_callback` that calls `save_rnn_checkpoint` every `period` epochs."""
    period = max(1, as_int(period, "period"))

    def save(iter_no: int, sym: Symbol | None, arg: Weights, aux: Weights) -> None:
        if (iter_no + 1) % period == 0:
            save_rnn_checkpoint(cells, prefix, iter_no + 1, sym, arg, aux)

    return save
