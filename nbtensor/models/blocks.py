"""The ready models. Each is called as `net(x, numbers)`, and gives `outputs` scores for each row.

`x` has an id for each of the fields, whose numbers of ids are `sizes`. Or it is a CSR matrix with the columns of all
the fields side by side. `numbers` is a matrix of scaled numbers, and is left out if the model was made with none.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor import initializer
from nbtensor import ndarray as nd
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon import Constant, HybridBlock, Parameter, nn
from nbtensor.operators.lookup.fields import split_fields


def _factors(sizes: Sequence[int], width: int, spread: float = 0.02) -> nn.EmbeddingCollection:
    return nn.EmbeddingCollection(sizes, width, weight_initializer=initializer.Normal(spread))


def _layer(inputs: int, units: int, activation: str | None = None, use_bias: bool = True) -> nn.Dense:
    return nn.Dense(units, activation, use_bias, in_units=inputs, weight_initializer=initializer.Xavier())


def _perceptron(inputs: int, hidden: Sequence[int], outputs: int) -> nn.HybridSequential:
    layers, widths = nn.HybridSequential(), [inputs, *hidden]
    layers.add(*(_layer(before, units, "relu") for before, units in zip(widths, hidden, strict=False)))
    layers.add(_layer(widths[-1], outputs, use_bias=False))
    return layers


def _side_by_side(*parts: Any) -> Any:
    return nd.concat(*(part.flatten() for part in parts if part is not None), dim=1)


class Linear(HybridBlock):
    """A weight for each id and a slope for each number: linear or logistic regression."""

    def __init__(self, sizes: Sequence[int], numbers: int = 0, outputs: int = 1) -> None:
        super().__init__()
        self.weights = nn.EmbeddingCollection(sizes, outputs, weight_initializer="zeros")
        self.slopes = None
        if numbers:
            self.slopes = nn.Dense(outputs, use_bias=False, in_units=numbers, weight_initializer="zeros")
        self.bias = Parameter("bias", shape=(1, outputs), init="zeros")

    def forward(self, x: Any, numbers: Any = None) -> Any:
        sums = nd.dot(x, self.weights.weight.data()) if x.stype == "csr" else self.weights(x).sum(axis=1)
        if (self.slopes is None) != (numbers is None):
            raise InvalidArgument(f"this {type(self).__name__} was made with{'out' * (self.slopes is None)} numbers")
        return sums + self.bias.data() if self.slopes is None else sums + self.bias.data() + self.slopes(numbers)


class FM(Linear):
    """A factorization machine. Each id has `rank` factors, and each pair of ids adds the products of theirs.

    `mix` weighs the factors for each output. Half of them start out negative: with plain dot products, two ids that
    both go well with a third would have to go well with each other.
    """

    def __init__(self, sizes: Sequence[int], numbers: int = 0, outputs: int = 1, rank: int = 8) -> None:
        super().__init__(sizes, numbers, outputs)
        self.factors = _factors(sizes, self.width(len(sizes), rank))
        start = initializer.Constant(np.resize([1.0, -1.0], (1, rank))) if outputs == 1 else initializer.Normal(1.0)
        self.mix = Parameter("mix", shape=(outputs, rank), init=start)

    def width(self, fields: int, rank: int) -> int:
        """The number of factors that an id has."""
        return rank

    def pairs(self, x: Any) -> Any:
        """For each of the `rank` factors, the sum of its products over all pairs of ids."""
        if x.stype == "csr":
            table = self.factors.weight.data()
            return 0.5 * (nd.dot(x, table).square() - nd.dot(x.square(), table.square()))
        vectors = self.factors(x)
        return 0.5 * (vectors.sum(axis=1).square() - vectors.square().sum(axis=1))

    def forward(self, x: Any, numbers: Any = None) -> Any:
        return super().forward(x, numbers) + (self.pairs(x).expand_dims(1) * self.mix.data()).sum(axis=2)


class FFM(FM):
    """A field-aware factorization machine, in which an id has other factors for each field that it meets."""

    def __init__(self, sizes: Sequence[int], numbers: int = 0, outputs: int = 1, rank: int = 4) -> None:
        super().__init__(sizes, numbers, outputs, rank)
        self._sizes, self._shape = tuple(sizes), (-1, len(sizes), len(sizes), rank)
        self.own_field = Constant("own_field", np.eye(len(sizes), dtype="float32")[None, :, :, None])

    def width(self, fields: int, rank: int) -> int:
        return fields * rank

    def pairs(self, x: Any) -> Any:
        vectors = self.factors(x).reshape(self._shape)  # [row, field, the field that it meets, factor]
        if x.stype == "csr":
            squares = nd.dot(split_fields(x.square(), self._sizes), self.factors.weight.data().square())
        else:
            squares = vectors.square()
        with_itself = squares.reshape(self._shape) * self.own_field.data()
        return 0.5 * (vectors * vectors.swapaxes(1, 2) - with_itself).sum(axis=(1, 2))


class DeepFM(FM):
    """A factorization machine plus a perceptron with `hidden` units, which reads the same factors."""

    def __init__(
        self, sizes: Sequence[int], numbers: int = 0, outputs: int = 1, rank: int = 8, hidden: Sequence[int] = (64, 32)
    ) -> None:
        super().__init__(sizes, numbers, outputs, rank)
        self.deep = _perceptron(len(sizes) * rank + numbers, hidden, outputs)

    def forward(self, x: Any, numbers: Any = None) -> Any:
        return super().forward(x, numbers) + self.deep(_side_by_side(self.factors(x), numbers))


class DCN(Linear):
    """A deep and cross network. Each of the `crosses` multiplies the inputs by a low-rank map of the layer before."""

    def __init__(
        self,
        sizes: Sequence[int],
        numbers: int = 0,
        outputs: int = 1,
        rank: int = 8,
        hidden: Sequence[int] = (64, 32),
        crosses: int = 2,
    ) -> None:
        super().__init__(sizes, numbers, outputs)
        width, narrow = len(sizes) * rank + numbers, min(len(sizes), 4) * rank
        self.factors, self.crosses = _factors(sizes, rank), nn.HybridSequential()
        for _ in range(crosses):
            self.crosses.add(nn.HybridSequential())
            self.crosses[-1].add(_layer(width, narrow, use_bias=False), _layer(narrow, width))
        self.head, self.deep = _layer(width, outputs, use_bias=False), _perceptron(width, hidden, outputs)

    def forward(self, x: Any, numbers: Any = None) -> Any:
        linear = super().forward(x, numbers)
        crossed = inputs = _side_by_side(self.factors(x), numbers)
        for cross in self.crosses:
            crossed = inputs * cross(crossed) + crossed
        return linear + self.head(crossed) + self.deep(inputs)


class DLRM(Linear):
    """A perceptron turns the numbers into one more vector, and another reads the dot products of all the vectors."""

    def __init__(
        self, sizes: Sequence[int], numbers: int = 0, outputs: int = 1, rank: int = 8, hidden: Sequence[int] = (64, 32)
    ) -> None:
        super().__init__(sizes, numbers, outputs)
        self.factors, count = _factors(sizes, rank, 0.06), len(sizes) + bool(numbers)
        self.bottom = _perceptron(numbers, hidden[-1:], rank) if numbers else None
        self.pairs = Constant("pairs", nd.array(np.flatnonzero(np.tri(count)), dtype="int64"))
        self.top = _perceptron(rank + count * (count + 1) // 2, hidden, outputs)

    def forward(self, x: Any, numbers: Any = None) -> Any:
        linear, vectors = super().forward(x, numbers), self.factors(x)
        if self.bottom is not None:
            vectors = nd.concat(self.bottom(numbers).expand_dims(1), vectors, dim=1)
        products = nd.batch_dot(vectors, vectors, transpose_b=True).flatten().take(self.pairs.data(), axis=1)
        return linear + self.top(_side_by_side(vectors[:, 0], products))


class MatrixFactorization(Linear):
    """For two fields, users and items: the dot product of their factors, plus a bias for each."""

    def __init__(self, sizes: Sequence[int], rank: int = 32) -> None:
        super().__init__(sizes)
        self.factors = _factors(sizes, rank)

    def forward(self, x: Any, numbers: Any = None) -> Any:
        users, items = self.factors(x).split(2, axis=1, squeeze_axis=True)
        return super().forward(x, numbers) + (users * items).sum(axis=1, keepdims=True)

    def vectors(self) -> tuple[Any, Any]:
        """A row for each user and one for each item, whose dot products are the scores."""
        users, items = self.weights.field_weight(0) + self.bias.data(), self.weights.field_weight(1)
        return (
            nd.concat(self.factors.field_weight(0), users, nd.ones_like(users), dim=1),
            nd.concat(self.factors.field_weight(1), nd.ones_like(items), items, dim=1),
        )


class CosineFactorization(HybridBlock):
    """Matrix factorization for ranking, whose score is the cosine of a user's and an item's factors."""

    def __init__(self, sizes: Sequence[int], rank: int = 64) -> None:
        super().__init__()
        self.factors = _factors(sizes, rank, 0.1)

    def towers(self, x: Any) -> list[Any]:
        """The unit vectors of the users and of the items in `x`."""
        return [nd.L2Normalization(side) for side in self.factors(x).split(2, axis=1, squeeze_axis=True)]

    def forward(self, x: Any, numbers: Any = None) -> Any:
        users, items = self.towers(x)
        return (users * items).sum(axis=1, keepdims=True)

    def vectors(self) -> tuple[Any, Any]:
        """A row for each user and one for each item, whose dot products are the scores."""
        return nd.L2Normalization(self.factors.field_weight(0)), nd.L2Normalization(self.factors.field_weight(1))
