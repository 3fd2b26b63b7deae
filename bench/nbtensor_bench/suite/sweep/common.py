"""The sweep's cases for the operators that most programs use."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.sweep.case import Case


def _forward(name: str, inputs: list[Any], ours: Callable[..., Any], theirs: Callable[..., Any], **rest: Any) -> Case:
    return Case(name, inputs, ours, theirs, None, **rest)


def _alike(name: str, inputs: list[Any], function: Callable[..., Any], **rest: Any) -> Case:
    return Case(name, inputs, function, function, **rest)


class _Cases:
    """Each public method gives a family of cases."""

    def __init__(self, data: Data, mx: Any, torch: Any) -> None:
        self._data, self._mx, self._torch = data, mx, torch
        self._names = data.count, mx and mx.nd, torch, torch and torch.nn.functional

    def _positive(self, *shape: int) -> Callable[[], Any]:
        return lambda: 0.5 + np.abs(self._data.normal(*shape))

    def _untied(self, *shape: int) -> Callable[[], Any]:
        """Different numbers, since libraries break ties differently."""
        size = math.prod(shape)
        return lambda: (self._data.rng.permutation(size) - size // 2).astype(self._data.dtype).reshape(shape)

    def _ids(self, limit: int, *shape: int) -> Callable[[], Any]:
        return lambda: self._data.classes(math.prod(shape), limit).reshape(shape)

    def elementwise(self) -> Iterator[Case]:
        n, nd, torch, F = self._names
        x, positive, clips = (n(1500), 900), self._positive(n(1500), 900), (n(40), 30, 25, 40)
        yield _alike("subtract", [x, x], lambda a, b: a - b)
        yield _alike("divide by a column", [x, self._positive(x[0], 1)], lambda a, b: a / b)
        yield _alike("add along two axes", [clips, (1, 30, 1, 40)], lambda a, b: a + b)
        yield _alike("multiply a column by a row", [(x[0], 1), (1, 900)], lambda a, b: a * b)
        yield _alike("multiply 100 numbers", [(100,), (100,)], lambda a, b: a * b)
        yield _alike("scale by a number", [x], lambda a: a * 1.5)
        yield _alike("power of two arrays", [positive, positive], lambda a, b: a**b)
        yield _alike("sqrt", [positive], lambda a: a.sqrt())
        yield _alike("log1p", [positive], lambda a: a.log1p())
        yield _alike("sin", [x], lambda a: a.sin())
        yield _alike("sigmoid", [clips], lambda a: a.sigmoid())
        yield _alike("clip", [clips], lambda a: a.clip(0, 2))
        yield _alike("compare", [x, x], lambda a, b: a < b, gradient=None)
        yield Case("erf", [x], lambda a: nd.erf(a), lambda a: a.erf())
        yield Case("maximum", [x, (1, 900)], lambda a, b: nd.maximum(a, b), lambda a, b: a.maximum(b))
        yield Case("gelu", [clips], lambda a: nd.LeakyReLU(a, act_type="gelu"), lambda a: F.gelu(a))
        yield Case("elu", [x], lambda a: nd.LeakyReLU(a, act_type="elu", slope=1), lambda a: F.elu(a))
        yield Case("where", [x, x], lambda a, b: nd.where(a < b, a, b), lambda a, b: torch.where(a < b, a, b))
        yield _forward("cast to float16", [clips], lambda a: a.astype("float16"), lambda a: a.half())
        yield _forward("cast to int32", [x], lambda a: a.astype("int32"), lambda a: a.int())

    def random(self) -> Iterator[Case]:
        n, nd, torch, F = self._names
        draw = functools.partial(_forward, inputs=[(n(300), 4000)], is_random=True)
        yield draw("random uniform", ours=lambda x: nd.random.uniform_like(x), theirs=lambda x: torch.rand_like(x))
        yield draw("random normal", ours=lambda x: nd.random.normal_like(x), theirs=lambda x: torch.randn_like(x))
        yield draw("dropout", ours=lambda x: nd.Dropout(x, 0.4, mode="always"), theirs=lambda x: F.dropout(x, 0.4))

    def reductions(self) -> Iterator[Case]:
        n, nd, torch, _ = self._names
        tall, wide, cube = (n(60_000), 20), (24, n(50_000)), (n(150), 90, 100)
        yield _alike("sum down a tall matrix", [tall], lambda x: x.sum(0))
        yield _alike("sum over the outer axes", [cube], lambda x: x.sum((0, 2)))
        yield _alike("mean of long rows", [wide], lambda x: x.mean(1))
        yield _alike("mean over the middle axis", [cube], lambda x: x.mean(1))
        yield Case("min of short rows", [self._untied(*tall)], lambda x: x.min(1), lambda x: x.amin(1))
        yield _alike("argmin over the middle axis", [self._untied(*cube)], lambda x: x.argmin(1), gradient=None)
        yield Case("norm of columns", [wide], lambda x: x.norm(axis=0), lambda x: x.norm(dim=0))
        yield Case("moments", [cube], lambda x: nd.moments(x, axes=2), lambda x: torch.var_mean(x, 2, False)[::-1])
        yield Case("cumsum down columns", [wide], lambda x: nd.cumsum(x, axis=0), lambda x: x.cumsum(0))
        yield Case("cumsum along rows", [cube], lambda x: nd.cumsum(x, axis=2), lambda x: x.cumsum(2))
        yield Case("softmax of long rows", [wide], lambda x: x.softmax(axis=1), lambda x: x.softmax(1))
        yield Case(
            "log_softmax of the middle axis", [cube], lambda x: x.log_softmax(axis=1), lambda x: x.log_softmax(1)
        )

    def ordering(self) -> Iterator[Case]:
        n, _, _, _ = self._names
        rows, columns = self._untied(n(300), 3000), self._untied(400, n(1000))
        yield Case("topk of rows", [rows], lambda x: x.topk(k=32, ret_typ="value"), lambda x: x.topk(32).values)
        yield _forward("topk of columns", [columns], lambda x: x.topk(axis=0, k=4), lambda x: x.topk(4, 0).indices)
        yield _forward("sort a vector", [self._untied(n(150_000))], lambda x: x.sort(), lambda x: x.sort().values)
        yield _alike("argsort of short rows", [self._untied(n(5000), 50)], lambda x: x.argsort(), gradient=None)

    def layout(self) -> Iterator[Case]:
        n, nd, torch, F = self._names
        matrix, images, parts = (n(1300), 1100), (n(20), 48, 36, 36), [(n(50), 60, 70)] * 5
        yield Case("transpose a matrix", [matrix], lambda x: x.transpose(), lambda x: x.t().contiguous())
        yield Case(
            "transpose to channels first",
            [(n(30), 120, 120, 3)],
            lambda x: x.transpose((0, 3, 1, 2)),
            lambda x: x.permute(0, 3, 1, 2).contiguous(),
        )
        yield Case("swap outer axes", [images], lambda x: x.swapaxes(0, 2), lambda x: x.swapaxes(0, 2).contiguous())
        yield Case("concat on the last axis", parts, lambda *x: nd.concat(*x, dim=2), lambda *x: torch.cat(x, 2))
        yield Case("stack on the first axis", parts, lambda *x: nd.stack(*x), lambda *x: torch.stack(x))
        yield Case("split channels", [images], lambda x: x.split(3), lambda x: [y.clone() for y in x.chunk(3, 1)])
        yield Case(
            "slice with a step",
            [matrix],
            lambda x: x.slice((1, 0), (None, None), (1, 2)),
            lambda x: x[1:, ::2].contiguous(),
        )
        yield _alike("flip the last axis", [images], lambda x: x.flip(3))
        yield _alike("tile rows", [(n(200), 1100)], lambda x: x.tile((6, 1)))
        yield Case("repeat elements", [(n(400), 1100)], lambda x: x.repeat(3, 1), lambda x: x.repeat_interleave(3, 1))
        yield Case(
            "pad by reflection",
            [images],
            lambda x: nd.pad(x, mode="reflect", pad_width=(0, 0, 0, 0, 2, 2, 2, 2)),
            lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
        )

    def lookups(self) -> Iterator[Case]:
        n, nd, _, F = self._names
        ids, words, rows = self._ids, n(80_000), n(3000)
        table, tokens = (words, 48), ids(words, n(400), 60)
        yield Case(
            "embedding, dense gradient",
            [tokens, table],
            lambda i, x: nd.Embedding(i, x, *table),
            lambda i, x: F.embedding(i, x),
        )
        yield Case(
            "embedding, sparse gradient",
            [tokens, table],
            lambda i, x: nd.Embedding(i, x, *table, sparse_grad=True),
            lambda i, x: F.embedding(i, x, sparse=True),
            "row_sparse",
        )
        yield Case(
            "take on the middle axis",
            [(n(100), 300, 40), ids(300, 200)],
            lambda x, i: x.take(i, axis=1),
            lambda x, i: x.index_select(1, i),
        )
        yield Case(
            "pick down columns",
            [(400, rows), ids(400, rows)],
            lambda x, i: x.pick(i, axis=0),
            lambda x, i: x.gather(0, i[None]),
        )
        yield Case(
            "gather_nd of rows",
            [(200, 200, 24), ids(200, 2, n(30_000))],
            lambda x, i: nd.gather_nd(x, i),
            lambda x, i: x[i[0], i[1]],
        )
        yield _forward(
            "one_hot", [ids(40, n(30_000))], lambda i: i.one_hot(40, dtype="int64"), lambda i: F.one_hot(i, 40)
        )

    def products(self) -> Iterator[Case]:
        n, nd, _, F = self._names
        yield Case("dot", [(n(350), 700), (700, 450)], lambda a, b: nd.dot(a, b), lambda a, b: a @ b)
        yield Case("dot, deep", [(n(20_000), 40)] * 2, lambda a, b: nd.dot(a, b, True), lambda a, b: a.t() @ b)
        yield Case(
            "dense layer on 8 rows",
            [(8, 1500), (n(1200), 1500), (n(1200),)],
            lambda x, weight, bias: nd.FullyConnected(x, weight, bias, num_hidden=len(bias)),
            lambda x, weight, bias: F.linear(x, weight, bias),
        )
        stacks = [(n(200), 50, 80), (n(200), 80, 40)]
        yield Case("batch_dot", stacks, lambda a, b: nd.batch_dot(a, b), lambda a, b: a.bmm(b))

    def _convolution(self, name: str, image: tuple[int, ...], weight: tuple[int, ...], stride: int, gap: int) -> Case:
        n, nd, _, F = self._names
        kernel, groups, padding = weight[2:], image[0] // weight[1], weight[2] // 2 * gap
        ours = {key: (value,) * len(kernel) for key, value in (("stride", stride), ("dilate", gap), ("pad", padding))}
        theirs = f"conv{len(kernel)}d"
        return Case(
            f"convolution {name}",
            [(n(6), *image), weight, weight[:1]],
            lambda *x: nd.Convolution(*x, kernel=kernel, num_filter=weight[0], num_group=groups, **ours),
            lambda *x: getattr(F, theirs)(*x, stride, padding, gap, groups),
        )

    def windows(self) -> Iterator[Case]:
        n, nd, _, F = self._names
        images = n(12), 40, 50, 50
        yield self._convolution("3x3, stride 2", (48, 40, 40), (96, 48, 3, 3), 2, 1)
        yield self._convolution("3x3, dilated", (32, 36, 36), (32, 32, 3, 3), 1, 2)
        yield self._convolution("1x1", (320, 14, 14), (160, 320, 1, 1), 1, 1)
        yield self._convolution("5x5, depthwise", (72, 30, 30), (72, 1, 5, 5), 1, 1)
        yield self._convolution("of sequences", (80, 500), (96, 80, 3), 1, 1)
        yield Case(
            "deconvolution",
            [(n(6), 96, 20, 20), (96, 48, 2, 2)],
            lambda x, weight: nd.Deconvolution(x, weight, kernel=(2, 2), stride=(2, 2), num_filter=48),
            lambda x, weight: F.conv_transpose2d(x, weight, stride=2),
        )
        yield Case(
            "max pooling",
            [self._untied(*images)],
            lambda x: nd.Pooling(x, kernel=(2, 2), stride=(2, 2)),
            lambda x: F.max_pool2d(x, 2),
        )
        yield Case(
            "average pooling",
            [images],
            lambda x: nd.Pooling(x, kernel=(3, 3), pool_type="avg", pad=(1, 1)),
            lambda x: F.avg_pool2d(x, 3, 1, 1),
        )

    def normalisations(self) -> Iterator[Case]:
        n, nd, _, F = self._names
        images, channels = (n(12), 40, 50, 50), [(40,)] * 2
        yield Case(
            "LayerNorm",
            [(n(100), 120, 96), (96,), (96,)],
            lambda *x: nd.LayerNorm(*x),
            lambda x, *scales: F.layer_norm(x, (96,), *scales),
        )
        yield Case(  # both use the batch's statistics only for a backward pass
            "BatchNorm of a matrix",
            [(16 + n(4000), 300), (300,), (300,), *[self._positive(300)] * 2],
            lambda *x: nd.BatchNorm(*x, eps=1e-5, fix_gamma=False),
            lambda x, gamma, beta, *moments: F.batch_norm(
                x, *[m.detach() for m in moments], gamma, beta, x.requires_grad
            ),
        )
        yield Case(
            "InstanceNorm",
            [images, *channels],
            lambda *x: nd.InstanceNorm(*x, eps=1e-5),
            lambda x, *scales: F.group_norm(x, 40, *scales),
        )
        yield Case(
            "L2Normalization of channels",
            [images],
            lambda x: nd.L2Normalization(x, mode="channel"),
            lambda x: F.normalize(x),
        )

    def _optimizer(self, name: str, ours: dict[str, Any], peer: str, **theirs: Any) -> Case:
        mx, shape = self._mx, (self._data.count(900), 1500)
        updater = functools.cache(
            lambda: mx.optimizer.get_updater(mx.optimizer.create(name, learning_rate=0.5, **ours))
        )

        @functools.cache
        def their_optimizer(weight: Any, grad: Any) -> Any:
            weight.grad = grad
            return getattr(self._torch.optim, peer)([weight], lr=0.5, **theirs)

        return _forward(
            f"optimizer {name}",
            [shape, self._positive(*shape)],  # far from the epsilons, which the libraries add in different places
            lambda weight, grad: updater()(0, grad, weight) or weight,
            lambda weight, grad: their_optimizer(weight, grad).step() or weight,
        )

    def optimizers(self) -> Iterator[Case]:
        yield self._optimizer("nag", {"momentum": 0.8}, "SGD", momentum=0.8, nesterov=True, fused=True)
        yield self._optimizer("adam", {"wd": 0.01}, "Adam", weight_decay=0.01, fused=True)
        yield self._optimizer("rmsprop", {"centered": True, "gamma2": 0}, "RMSprop", alpha=0.9, centered=True)

    def sparse(self) -> Iterator[Case]:
        from scipy import sparse  # slow to import

        n, nd, _, _ = self._names
        rows, columns = n(20_000), 30_000
        x, narrow = (functools.partial(self._data.matrix, rows, *rest) for rest in ((columns, 30), (100, 8)))
        case, alike = (functools.partial(make, gradient=None, peer="scipy") for make in (Case, _alike))
        yield alike("csr rows by id", [x, self._ids(rows, n(10_000))], lambda a, i: a[i])
        yield alike("csr columns by id", [x, self._ids(columns, 2000)], lambda a, i: a[:, i])
        yield alike("csr subtract", [x, x], lambda a, b: a - b)
        yield alike("csr mean of rows", [x], lambda a: a.mean(axis=1))
        yield case("csr multiply", [x, x], lambda a, b: a * b, lambda a, b: a.multiply(b))
        yield case("csr transpose", [x], lambda a: a.T, lambda a: a.T.tocsr())
        yield case("csr to dense", [narrow], lambda a: a.tostype("default"), lambda a: a.toarray())
        yield case("csr side by side", [x, narrow], lambda *a: nd.concat(*a, dim=1), lambda *a: sparse.hstack(a, "csr"))
        yield case("csr times 10 columns", [x, (columns, 10)], lambda a, b: nd.dot(a, b), lambda a, b: a @ b)


def cases(data: Data, mx: Any, torch: Any) -> Iterator[Case]:
    """Every case of this file."""
    families = _Cases(data, mx, torch)
    return (case for name in vars(_Cases) if not name.startswith("_") for case in getattr(families, name)())
