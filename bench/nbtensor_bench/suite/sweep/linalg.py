"""The sweep's cases for attention products, factorizations, densities and histograms."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.sweep.case import Case


def _attention(data: Data, nd: Any, torch: Any) -> Iterator[Case]:
    length, batch, heads, width = 128, data.count(8), 12, 64
    projection, weights = (length, batch, heads * 3 * width), (batch * heads, length, length)

    def part(x: Any, which: int) -> Any:
        return x.view(length, batch * heads, 3, width)[:, :, which].transpose(0, 1)

    yield Case(
        "interleaved attention scores",
        [projection],
        lambda x: nd.contrib.interleaved_matmul_selfatt_qk(x, heads=heads),
        lambda x: torch.bmm(part(x, 0) * width**-0.5, part(x, 1).mT),
    )
    yield Case(
        "interleaved attention values",
        [projection, weights],
        lambda x, w: nd.contrib.interleaved_matmul_selfatt_valatt(x, w, heads=heads),
        lambda x, w: torch.bmm(w, part(x, 2)).transpose(0, 1).reshape(length, batch, -1),
    )


def _factorizations(data: Data, nd: Any, torch: Any, count: int, order: int, label: str) -> Iterator[Case]:
    shape = count, order, order

    def near_identity() -> Any:
        """Symmetric and positive definite, with a determinant that float32 holds."""
        noise = data.normal(*shape, scale=0.1 / order**0.5)
        return noise + noise.mT + np.eye(order, dtype=data.dtype)

    def lower() -> Any:
        return np.tril(near_identity())

    def torch_lq(a: Any) -> list[Any]:
        return [factor.mT for factor in torch.linalg.qr(a.mT)]

    def ours_eigen(a: Any) -> list[Any]:
        vectors, values = nd.linalg.syevd(a)
        return [nd.batch_dot(vectors * values.exp().expand_dims(-1), vectors, transpose_a=True)]

    def torch_eigen(a: Any) -> list[Any]:
        values, vectors = torch.linalg.eigh(a)
        return [vectors * values.exp()[:, None] @ vectors.mT]

    def spread() -> Any:
        """Eigenvalues that lie apart, without which the gradient is mostly rounding error."""
        return near_identity() / order + np.diag(np.linspace(-2, 2, order, dtype=data.dtype))

    yield Case(f"potrf {label}", [near_identity], lambda a: nd.linalg.potrf(a), lambda a: torch.linalg.cholesky(a))
    yield Case(f"potri {label}", [lower], lambda a: nd.linalg.potri(a), lambda a: torch.cholesky_inverse(a.tril()))
    yield Case(
        f"trsm {label}",
        [lower, shape],
        lambda a, b: nd.linalg.trsm(a, b),
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
    )
    yield Case(f"trmm {label}", [shape, shape], lambda a, b: nd.linalg.trmm(a, b), lambda a, b: a.tril() @ b)
    yield Case(f"inverse {label}", [near_identity], lambda a: nd.linalg.inverse(a), lambda a: torch.linalg.inv(a))
    yield Case(f"det {label}", [near_identity], lambda a: nd.linalg.det(a), lambda a: torch.linalg.det(a))
    yield Case(f"slogdet {label}", [spread], lambda a: nd.linalg.slogdet(a)[1], lambda a: torch.linalg.slogdet(a)[1])
    yield Case(f"gelqf {label}", [near_identity], lambda a: nd.linalg.gelqf(a), torch_lq)
    # The exponential of a matrix does not depend on the signs of its eigenvectors.
    yield Case(f"exponential by syevd {label}", [spread], ours_eigen, torch_eigen)


def _statistics(data: Data, nd: Any, torch: Any) -> Iterator[Case]:
    rows = data.count(1000)

    def positive(*shape: int) -> Any:
        return lambda: 0.5 + np.abs(data.normal(*shape))

    def log_density(kind: str) -> Any:
        return lambda x, a, b: getattr(torch.distributions, kind)(a[:, None], b[:, None], False).log_prob(x)

    inputs = [positive(rows, 1000), positive(rows), positive(rows)]
    yield Case("normal log-density", inputs, lambda *x: nd.random_pdf_normal(*x, is_log=True), log_density("Normal"))
    yield Case("gamma log-density", inputs, lambda *x: nd.random_pdf_gamma(*x, is_log=True), log_density("Gamma"))
    yield Case(
        "histogram", [(rows, 1000)], lambda x: nd.histogram(x, 64, (-4, 4))[0], lambda x: x.histc(64, -4, 4), None
    )


def cases(data: Data, mx: Any, torch: Any) -> Iterator[Case]:
    """Every case of this file."""
    nd = mx and mx.nd
    yield from _attention(data, nd, torch)
    yield from _factorizations(data, nd, torch, data.count(10_000), 4, "of 4x4 matrices")
    yield from _factorizations(data, nd, torch, data.count(200), 32, "of 32x32 matrices")
    yield from _factorizations(data, nd, torch, 2, 2 * data.count(256), "of large matrices")  # a name ignores the size
    yield from _statistics(data, nd, torch)
