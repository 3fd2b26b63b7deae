"""`topk` and its relatives within the dense product that gives their scores, which are then never stored."""

from collections.abc import Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT32, INT64, DType, Shape
from nbtensor.core.graph import Node
from nbtensor.core.op import Op, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.engine.fusion.graph import Call, Graph, spec_at
from nbtensor.engine.fusion.products import sole_product
from nbtensor.operators.reductions.ordering import ArgMax, TopK
from nbtensor.operators.reductions.reduce import Extreme
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.cpu.linalg.ranking import Ranking, can_rank, rank_into
from nbtensor_ops.products import Epilogue, Product
from nbtensor_ops.routines import AT_ONCE, Stage

# Stored scores are ranked faster if a row has few of them, or few for each that is kept.
_FEWEST_COLUMNS, _COLUMNS_PER_KEPT = 2048, 500
# To spare the memory of more scores than this, some time is worth losing.
_MANY_SCORES, _COLUMNS_PER_KEPT_OF_MANY = 8 << 20, 16


class RankedProduct(Op):
    """The first few of each row of a product. Each output is the `value`, or else the column in its dtype."""

    name: str
    product: Product
    epilogue: Epilogue
    is_packed: bool
    ranking: Ranking
    shape: Shape
    results: tuple[str, ...]
    dtypes: tuple[DType, ...]
    is_multiple: bool

    def infer(self, *inputs: Spec) -> Any:
        metas = [(self.shape, dtype) for dtype in self.dtypes]
        return metas if self.is_multiple else metas[0]

    def rank(self, on: Stage, inputs: Sequence[Any]) -> tuple[Any, Any]:
        """Temporaries with the values and their columns, as matrices."""
        shape = self.product.rows, self.ranking.kept
        values, places = on.temporary(shape, FLOAT32), on.temporary(shape, INT64)
        rank_into(on, values, places, inputs, self.product, self.epilogue, self.is_packed, self.ranking)
        return values, places

    @kernel()
    def running_best(self, plan: Plan, *inputs: Buffer) -> Any:
        values, places = (found.reshape(self.shape) for found in self.rank(AT_ONCE, inputs))
        kinds = zip(self.results, self.dtypes, strict=True)
        outputs = [values if kind == "value" else plan.backend.cast(places, dtype) for kind, dtype in kinds]
        return outputs if self.is_multiple else outputs[0]


def _as_ranking(op: Op, rank: int) -> tuple[Ranking, tuple[str, ...]] | None:
    """What `op` takes from the last axis, if that is all it does, and its results."""
    if isinstance(op, Extreme) and op.axes(rank) == (rank - 1,):
        return Ranking(1, type(op).formula is formulas.minimum, True), ("value",)
    if isinstance(op, ArgMax) and op.axis in (-1, rank - 1):
        return Ranking(1, not op.finds_largest, True), ("indices",)
    if isinstance(op, TopK) and op.axis in (-1, rank - 1) and op.ret_typ != "mask":
        return Ranking(op.k, op.is_ascend, not op.is_ascend), op.results()
    return None


def _rank_in_product(node: Node, graph: Graph) -> Call | None:
    if not isinstance(node.op, Extreme | ArgMax | TopK):
        return None
    scores = spec_at(node.inputs[0])
    wanted, found = _as_ranking(node.op, scores.ndim), sole_product(node.inputs[0], graph)
    if not (wanted and found and scores.dtype == FLOAT32 and on_cpu(node.op, scores)):
        return None
    (ranking, results), (op, inputs), columns = wanted, found, found[0].product.columns
    if scores.size > _MANY_SCORES:
        fewest = _COLUMNS_PER_KEPT_OF_MANY * (ranking.kept + 16)
    else:
        fewest = max(_FEWEST_COLUMNS, _COLUMNS_PER_KEPT * ranking.kept)
    if scores.shape[-1:] != (columns,) or columns < fewest or not can_rank(op.product, op.epilogue, ranking.kept):
        return None
    return RankedProduct(
        name=f"_{op.name.lstrip('_')}_{node.op.name}",
        product=op.product,
        epilogue=op.epilogue,
        is_packed=op.is_packed,
        ranking=ranking,
        shape=node.plan.shape,
        results=results,
        dtypes=tuple([spec.dtype for spec in node.plan.outputs]),
        is_multiple=node.plan.is_multiple,
    ), inputs


FUSIONS = (_rank_in_product,)
