"""Calls with one long axis, for every operator that sums. `operators/test_precision.py` runs them.

The terms are all positive and repeat, since that is where rounding errors pile up rather than cancel.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from nbtensor import nd
from nbtensor.gluon.loss import L2Loss, SoftmaxCELoss
from nbtensor.operators.lookup.bags import embedding_bag
from nbtensor.operators.lookup.padded import padded_embedding
from nbtensor.operators.lookup.quantized import quantized_embedding_bag
from operator_table import C, D, R

N = -1  # the long axis
# With these sizes, the sum of 10^7 terms, or of as many products, fits float16.
SMALL, FACTOR = 2**-10, 2**-5


def stretched(shape, length):
    return tuple(length if size == N else size for size in shape)


def repeating(pattern, shape):
    return np.resize(np.tile(pattern, 4096), shape)  # which is slow for a short pattern


@dataclasses.dataclass(frozen=True)
class Terms:
    """An input that gets a gradient. Its values are near `size`, and every dtype holds them exactly."""

    shape: tuple
    size: float = 1.0
    stype: str = D
    pattern: tuple = (0.9, 1.1, 1.7)

    def array(self, length, dtype):
        pattern = (np.array(self.pattern) * self.size).astype("float16").astype(dtype)
        array = nd.array(repeating(pattern, stretched(self.shape, length)), dtype=dtype)
        return array if self.stype == D else array.tostype(self.stype)


@dataclasses.dataclass(frozen=True)
class Ids:
    """An input without a gradient that holds one number throughout. No dtype means the one under test."""

    shape: tuple
    value: int = 1
    dtype: str | None = "int64"

    def array(self, length, dtype):
        return nd.full(stretched(self.shape, length), self.value, dtype=self.dtype or dtype)


@dataclasses.dataclass(frozen=True)
class Long:
    """`call(*inputs)`, with head gradients near `head`. An axis that costs `shorter` times more is as much shorter."""

    name: str
    call: Callable
    inputs: tuple
    head: float = SMALL
    shorter: int = 1

    def __str__(self):
        return self.name


def operator(name, *inputs, label="", head=SMALL, shorter=1, **attributes):
    """A case that calls one function of `nd`. A bare shape is short for `Terms(shape)`."""

    def call(*arrays):
        function = nd
        for part in name.split("."):
            function = getattr(function, part)
        return function(*arrays, **attributes)

    specs = tuple(Terms(spec) if isinstance(spec, tuple) else spec for spec in inputs)
    return Long(f"{name}-{label}".rstrip("-"), call, specs, head, shorter)


def products(label, left, right, stypes=(D, D), name="dot", **attributes):
    factors = [Terms(shape, FACTOR, stype) for shape, stype in zip((left, right), stypes, strict=True)]
    return operator(name, *factors, label=label, head=FACTOR, **attributes)


def reductions(name, size, **attributes):
    layouts = {"row": ((1, N), 1), "column": ((N, 1), 0), "columns": ((N, 2), 0)}
    return [
        operator(name, Terms(layouts[layout][0], size, stype), label=f"{stype}-{layout}", head=64,
                 axis=layouts[layout][1], **attributes)
        for stype, layout in [(D, "row"), (D, "columns"), (C, "row"), (C, "column"), (R, "column")]
    ]  # fmt: skip


def bag(label, *inputs, head=SMALL, **attributes):
    return Long(f"bag-{label}", lambda *arrays: embedding_bag(*arrays, **attributes), inputs, head)


def quantized_mean(bags, scale):
    """Every row holds 0.1. It computes in float32 for any dtype, so the run in float64 gives the exact mean."""
    rows = bags.shape[1] if bags.stype == C else 2
    mean = quantized_embedding_bag(bags, nd.full((rows, 1), 127, dtype="int8"), nd.full((rows,), 0.1), mode="mean")
    return (0.1 if scale.dtype == np.float64 else mean.astype(scale.dtype)) * scale


def recurrent(x, parameters, state):
    return nd.RNN(x, parameters, nd.broadcast_to(state, (1, x.shape[1], 1)), state_size=1, num_layers=1, mode="gru")


NEAR_ONE = Terms((N,), pattern=(1 + 2**-5, 1 - 2**-5, 1 + 2**-10, 1, 1))  # the product of these five is 1 - 2**-20
BALANCED = Terms((N,), pattern=(2, 0.5))
ONE, TWO, TABLE = (1,), (2,), (3, 2)
STATISTICS = Ids(ONE, 0, None), Ids(ONE, 1, None)
LABEL = Ids(ONE, 1, None)
IMAGE, IMAGES = (1, 1, 1, N), (N, 1, 1, 1)

REDUCTIONS = [
    Long("multi_sum_sq", lambda x: nd.multi_sum_sq(x) * nd.all_finite(x) * nd.multi_all_finite(x), (Terms((N,)),)),
    *reductions("sum", SMALL),
    *reductions("mean", 30),
    *reductions("norm", 8)[::2],
    operator("norm", Terms((N,), SMALL), label="l1", ord=1),
    operator("_internal._square_sum", Terms((1, N), FACTOR, R), head=1, axis=1, keepdims=True),
    operator("nansum", Terms((N,), SMALL)),
    operator("moments", Terms((N,), 300), head=64),
    operator("cumsum", Terms((N,), SMALL)),
    operator("prod", NEAR_ONE, head=1, shorter=10),
    operator("nanprod", BALANCED, head=1, shorter=10),
    operator("softmax", (N,), head=1000),
    operator("softmin", (N,), head=1000),
    operator("logsumexp", (N,), head=1000, shorter=4),
    operator("sparse.row_softmax", Terms((1, N), stype=C), head=1000, shorter=4),
    operator("log_softmax", (N, 2), axis=0),
]
PRODUCTS = [
    products("vectors", (N,), (N,)),
    products("tiles", (1, N), (N, 2)),
    products("transposed", (N, 2), (N, 2), transpose_a=True),
    products("gradient", (N, 2), (2, 1)),
    products("csr-vector", (1, N), (N,), (C, D)),
    products("csr", (1, N), (N, 2), (C, D)),
    products("transposed-csr-vector", (N, 1), (N,), (C, D), transpose_a=True),
    products("transposed-csr", (N, 1), (N, 2), (C, D), transpose_a=True),
    products("csr-gradient", (1, 1), (1, N), (C, D)),
    products("dense-csr", (1, N), (N, 1), (D, C)),
    products("csr-csr", (1, N), (N, 1), (C, C)),
    products("row-sparse", (1, N), (N, 1), (R, D)),
    products("", (2, 1, N), (2, N, 1), name="batch_dot"),
    Long("topk_dot", lambda *x: nd.topk_dot(*x, 1)[0], (Terms((1, N), FACTOR), Terms((1, N), FACTOR)), FACTOR),
    operator("linalg.gemm2", (1, N), (N, 1), head=1000, alpha=2**-10),
    operator("linalg.gemm", (1, N), (N, 1), (1, 1), head=1000, alpha=2**-10),
    operator("linalg.syrk", (1, N), head=1000, alpha=2**-10),
    Long("sumlogdiag", lambda x: nd.linalg.sumlogdiag(nd.diag(x)), (Terms((N,)),), shorter=5000),
    operator("FullyConnected", (N, 1), (1, 1), ONE, num_hidden=1),
]
LOOKUPS = [
    operator("Embedding", Ids((N,)), TABLE, input_dim=3, output_dim=2),
    operator("Embedding", Ids((N,)), Terms((3, 2), stype=R), label="row_sparse", input_dim=3, output_dim=2),
    Long("columns", lambda x, ids: x[:, ids], (Terms((1, 3), stype=C), Ids((N,)))),
    Long("rows", lambda x, ids: x[ids], (Terms((3, 2), stype=R), Ids((N,)))),
    operator("contrib.SparseEmbedding", Ids((N,)), Terms((3, 1), stype=R), input_dim=3, output_dim=1),
    operator("take", (1, 3), Ids((N,)), label="axis", axis=1),
    operator("take", Terms((1, 3), stype=C), Ids((N,)), label="csr-columns", axis=1),
    operator("gather_nd", TABLE, Ids((2, N))),
    operator("gather_nd", Terms(TABLE, stype=C), Ids((2, N)), label="csr"),
    Long("padded", padded_embedding, (Ids((N,)), Terms(TABLE)), SMALL),
    Long("quantized", quantized_mean, (Ids((1, N)), Terms((1, 1))), 1),
    Long("quantized-csr", lambda x, y: quantized_mean(x.tostype(C), y), (Ids((1, N), 1, "float32"), Terms((1, 1))), 1),
    bag("sum", Ids((1, N)), Terms(TABLE, SMALL)),
    bag("mean", Ids((1, N)), Terms(TABLE, 30), Terms((1, N)), head=100, mode="mean", use_weights=True),
    bag("many", Ids((N, 1)), Terms((3, 1))),
    bag("wide", Ids((1, 1), 0), Terms((1, N)), Terms((1, 1)), use_weights=True),
    bag("csr-mean", Terms((1, N), stype=C), Terms((N, 1), 30), head=1000, mode="mean"),
]
BROADCASTS = [
    *(operator(f"broadcast_{name}", (N,), Terms(ONE, 1.5)) for name in ("add", "sub", "mul", "div", "mod", "power")),
    *(operator(f"broadcast_{name}", (N,), Terms(ONE, 1.5)) for name in ("hypot", "maximum", "minimum")),
    operator("broadcast_like", ONE, Ids((N,))),
    Long("broadcast_to", lambda x, n: nd.broadcast_to(x, n.shape), (Terms(ONE), Ids((N,)))),
    Long("broadcast_axis", lambda x, n: nd.broadcast_axis(x, 0, len(n)), (Terms(ONE), Ids((N,)))),
    Long("pad", lambda x, n: nd.pad(x, "edge", (0,) * 7 + (len(n),)), (Terms((1, 1, 1, 1)), Ids((N,)))),
    Long("tile", lambda x, n: nd.tile(x, len(n)), (Terms(ONE), Ids((N,)))),
    operator("LeakyReLU", Terms((N, 1), -1), ONE, act_type="prelu"),
]
LAYERS = [
    operator("BatchNorm", (N, 1), ONE, ONE, *STATISTICS, fix_gamma=False),
    operator("BatchNorm", IMAGE, ONE, ONE, *STATISTICS, label="global", fix_gamma=False, use_global_stats=True),
    operator("BatchNorm_v1", IMAGE, ONE, ONE, *STATISTICS, fix_gamma=False),
    operator("LayerNorm", (1, N), (N,), (N,)),
    operator("InstanceNorm", (1, 1, N), ONE, ONE),
    operator("GroupNorm", (1, 1, N), ONE, ONE, num_groups=1),
    operator("L2Normalization", (1, N), head=1000),
    operator("LRN", (1, N, 1, 1), nsize=3, shorter=10),
    operator("SoftmaxActivation", (1, N), head=1000),
    operator("SoftmaxOutput", (1, N), LABEL),
    operator(
        "SoftmaxOutput",
        (N, 2),
        Ids((N,), 1, None),
        label="valid",
        grad_scale=10_000,
        normalization="valid",
        use_ignore=True,
        shorter=4,
    ),
    operator("SVMOutput", (1, N), LABEL),
    operator("MakeLoss", (N,), grad_scale=10_000, normalization="valid"),
    operator("softmax_cross_entropy", Terms((N, 2), pattern=(5.5, 0)), Ids((N,), 0, None), head=1),
    Long("class_loss", lambda x, y: SoftmaxCELoss()(x, y), (Terms((1, N)), LABEL), head=1000),
    Long("weighted_loss", lambda *x: L2Loss()(*x), (Terms((1, N), 30), Terms((1, N)), Terms((1, 1))), head=32),
    operator("CTCLoss", (1, 1, N), Ids((1, 1), 1, None), head=1000),
    Long("RNN", recurrent, (Terms((1, N, 1)), Terms((12,), 0.25), Terms((1, 1, 1))), shorter=4),
]
IMAGE_OPERATORS = [
    operator("Convolution", IMAGE, (1, 1, 1, 2), ONE, label="wide", kernel=(1, 2), num_filter=1),
    operator("Convolution", IMAGES, (1, 1, 1, 1), ONE, label="batch", kernel=(1, 1), num_filter=1, shorter=10),
    operator("Convolution", Terms((1, N, 1, 1), FACTOR), Terms((1, N, 1, 1), FACTOR), ONE, label="channels", head=1,
             kernel=(1, 1), num_filter=1, shorter=10),
    operator("Deconvolution", IMAGE, (1, 1, 1, 2), kernel=(1, 2), num_filter=1, shorter=4),
    operator("UpSampling", IMAGE, (1, 1, 4, 4), scale=2, sample_type="bilinear", num_filter=1, shorter=10),
    operator("Pooling", Terms(IMAGE, 30), label="global", head=1000, global_pool=True, pool_type="avg"),
    Long("Pooling-window", lambda x: nd.Pooling(x, kernel=(1, x.shape[3] - 1), pool_type="avg"), (Terms(IMAGE, 30),),
         head=1000, shorter=100),
    operator("Pooling_v1", Terms(IMAGE, SMALL), global_pool=True, pool_type="sum"),
    operator("contrib.AdaptiveAvgPooling2D", Terms(IMAGE, 30), head=1000, output_size=(1, 7), shorter=100),
    Long("BilinearResize2D", lambda x, n: nd.contrib.BilinearResize2D(x, height=1, width=len(n)),
         (Terms((1, 1, 1, 2)), Ids((N,))), shorter=4),
]  # fmt: skip
COLOURS = [
    operator("image.adjust_lighting", (N, 1, 3), alpha=(0.5, 0.25, 0.125), shorter=100),
    operator("image.random_lighting", (N, 1, 3), alpha_std=0, shorter=100),
    *(operator(f"image.random_{name}", (N, 1, 3), min_factor=0.5, max_factor=0.5, shorter=10)
      for name in ("contrast", "saturation")),
]  # fmt: skip
THETA = Terms((1, 6), 0.125)
SAMPLERS = [
    operator("contrib.SyncBatchNorm", (N, 1), ONE, ONE, *STATISTICS, fix_gamma=False, shorter=10),
    operator("contrib.BatchNormWithReLU", IMAGE, ONE, ONE, *STATISTICS, fix_gamma=False, use_global_stats=True,
             shorter=10),
    Long("IdentityAttachKLSparseReg", lambda x, moving: nd.IdentityAttachKLSparseReg(x, moving_avg=moving),
         (Terms((N, 1), 0.5), Ids(ONE, 0, None)), shorter=10),
    Long("GridGenerator", lambda x, n: nd.GridGenerator(x, "affine", (2, len(n))), (THETA, Ids((N,))), shorter=10),
    Long("SpatialTransformer", lambda x, theta, n: nd.SpatialTransformer(x, theta, (2, len(n)), "affine", "bilinear"),
         (Terms((1, 1, 2, 2)), THETA, Ids((N,))), shorter=10),
    operator("Correlation", IMAGE, IMAGE, kernel_size=3, max_displacement=0, pad_size=1, shorter=10),
    operator("contrib.DeformableConvolution", (N, 1, 1, 1), Ids((N, 2, 1, 1), 0, None), (1, 1, 1, 1), ONE,
             kernel=(1, 1), num_filter=1, shorter=100),
    operator("contrib.ModulatedDeformableConvolution", (N, 1, 1, 1), Ids((N, 2, 1, 1), 0, None), (N, 1, 1, 1),
             (1, 1, 1, 1), ONE, kernel=(1, 1), num_filter=1, shorter=100),
    operator("contrib.DeformablePSROIPooling", (1, 1, 1, 1), Ids((N, 5), 0, None), spatial_scale=1, output_dim=1,
             group_size=1, pooled_size=1, sample_per_part=2, no_trans=True, shorter=100),
]  # fmt: skip

# In these the long axis is a sequence, the columns of a system or the samples of a density, where there is one.
ONE_BY_ONE, SEQUENCE = (N, 1, 1), Terms((N, 1, 2), FACTOR)
MATRIX_OPERATORS = [
    Long("selfatt_qk", lambda x: nd.contrib.interleaved_matmul_selfatt_qk(x.reshape(1, 1, -1), heads=1),
         (Terms((3, N)),), head=64, shorter=1000),
    operator("contrib.interleaved_matmul_encdec_qk", (1, 1, 1), SEQUENCE, heads=1, shorter=10),
    operator("contrib.interleaved_matmul_selfatt_valatt", Terms((N, 1, 3), FACTOR), Terms((1, 1, N), FACTOR), heads=1,
             head=1, shorter=10),
    operator("contrib.interleaved_matmul_encdec_valatt", SEQUENCE, Terms((1, 1, N), FACTOR), heads=1, head=1,
             shorter=10),
    *(operator(f"linalg.{name}", (1, 1), (1, N), shorter=10) for name in ("trmm", "trsm")),
    *(operator(f"linalg.{name}", ONE_BY_ONE, head=1, shorter=1000) for name in ("potrf", "potri", "inverse", "syevd")),
    operator("linalg.maketrian", (N, 3), head=1, shorter=100),
    operator("linalg.gelqf", (1, N), head=1, shorter=100),
    operator("random_pdf_dirichlet", (N, 2), (2,), is_log=True, shorter=10),
]  # fmt: skip

LONG_CASES = [
    *REDUCTIONS,
    *PRODUCTS,
    *LOOKUPS,
    *BROADCASTS,
    *LAYERS,
    *IMAGE_OPERATORS,
    *COLOURS,
    *SAMPLERS,
    *MATRIX_OPERATORS,
]
