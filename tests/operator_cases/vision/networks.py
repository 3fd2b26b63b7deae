"""Convolution, pooling, the normalisations and the image operators."""

import numpy as np
from scipy import ndimage

import network_reference as reference
from operator_table import Case, Fixed, Floats

IMAGES = (2, 2, 3, 4)
MEAN, VARIANCE = Fixed([0.5, -0.25]), Fixed([2.0, 0.5])


def case(label, name, inputs, expected, options=(), **attributes):
    def call(F, *arrays):
        return getattr(F.contrib if name.endswith("2D") else F, name)(*arrays, **attributes)

    return Case(f"{name}-{label}", call, inputs, expected, **dict(options))


def convolution(label, name, data, weight, **settings):
    function = reference.deconvolution if name == "Deconvolution" else reference.convolution
    filters = weight[1] * settings.get("num_group", 1) if name == "Deconvolution" else weight[0]
    sizes = {"kernel": weight[2:], "num_filter": filters, "no_bias": False}
    return case(label, name, (data, weight, (filters,)), lambda *x: function(*x, **settings), **sizes, **settings)


def pooling(label, data, **settings):
    return case(label, "Pooling", (data,), lambda x: reference.pooling(x, **settings), **settings)


def channels_last(function, **settings):
    return lambda *arrays: np.moveaxis(function(*[np.moveaxis(x, -1, 1) for x in arrays], **settings), 1, -1)


def batch_norm(label, data, expected, training=True, name="BatchNorm", **attributes):
    gamma = Fixed([2, 3]) if attributes.get("fix_gamma", True) else (2,)  # a fixed one is overwritten
    return case(label, name, (data, gamma, (2,), MEAN, VARIANCE), expected, {"training": training}, **attributes)


def with_statistics(spread):
    return lambda x, g, b, *_: [reference.batch_norm(x, 1, b), x.mean((0, 2, 3)), spread(x.var((0, 2, 3)))]


def lrn(alpha, beta, knorm, nsize):
    def expected(x):
        return x / (knorm + alpha * ndimage.uniform_filter1d(x * x, nsize, 1, mode="constant")) ** beta

    return case(beta, "LRN", ((2, 5, 2, 2),), expected, alpha=alpha, beta=beta, knorm=knorm, nsize=nsize)


def l2_normalization(mode, axes):
    return case(mode, "L2Normalization", (IMAGES,), lambda x: x / np.sqrt((x * x).sum(axes, keepdims=True)), mode=mode)


def pad(mode, **constant):
    def expected(x):
        return np.pad(
            x, ((0, 0), (0, 0), (2, 1), (0, 3)), mode, **{f"{key}s": value for key, value in constant.items()}
        )

    return case(mode, "pad", (IMAGES,), expected, mode=mode, pad_width=(0, 0, 0, 0, 2, 1, 0, 3), **constant)


def enlarged(x, scale):
    return np.kron(x, np.ones((scale, scale)))


def zoomed(height, width, align_corners=True):
    def expected(x, *_):
        factors = (1, 1, height / x.shape[2], width / x.shape[3])
        return ndimage.zoom(x, factors, order=1, mode="nearest", grid_mode=not align_corners)

    return expected


def cell_means(x):
    rows, columns = (slice(0, 2), slice(1, 3)), (slice(0, 2), slice(1, 3), slice(2, 4))
    return np.stack([np.stack([x[..., row, column].mean((2, 3)) for column in columns], -1) for row in rows], -2)


def space_to_depth(x):
    return np.concatenate([x[..., row::2, column::2] for row in range(2) for column in range(2)], 1)


def depth_to_space(x):
    out = np.zeros((len(x), x.shape[1] // 4, 2 * x.shape[2], 2 * x.shape[3]))
    for block, part in enumerate(np.split(x, 4, 1)):
        out[..., block // 2 :: 2, block % 2 :: 2] = part
    return out


OVERHANG = {"kernel": (2, 3), "stride": (2, 2), "pad": (0, 1), "pooling_convention": "full"}
LAST = {"kernel": (2, 2), "num_filter": 3, "no_bias": True, "layout": "NHWC"}
ZERO_BORDER = ((0, 0), (0, 0), (0, 1), (1, 2))

CASES = [
    convolution("1d", "Convolution", (2, 2, 7), (3, 2, 3), stride=(2,), pad=(2,), dilate=(2,)),
    convolution("2d", "Convolution", IMAGES, (3, 2, 2, 3), pad=(1, 1)),
    convolution("3d", "Convolution", (1, 2, 3, 2, 3), (2, 2, 2, 1, 2), stride=(1, 2, 2), pad=(1, 0, 1)),
    convolution("depthwise", "Convolution", IMAGES, (2, 1, 2, 2), num_group=2),
    convolution("pointwise", "Convolution_v1", IMAGES, (3, 2, 1, 1)),
    case("NHWC", "Convolution", ((1, 3, 3, 2), (3, 2, 2, 2)), channels_last(reference.convolution), **LAST),
    convolution("2d", "Deconvolution", (1, 2, 2, 3), (2, 3, 3, 2), stride=(2, 3), pad=(1, 0), adj=(1, 2)),
    convolution("groups", "Deconvolution", (2, 4, 3), (4, 1, 2), stride=(2,), dilate=(2,), num_group=2),
    case("NHWC", "Deconvolution", ((1, 2, 3, 2), (2, 2, 2, 3)), channels_last(reference.deconvolution), **LAST),
    case(
        "target", "Deconvolution", ((1, 2, 3), (2, 1, 3)),
        lambda x, w: reference.deconvolution(x, w, stride=(2,))[..., 2:6],
        kernel=3, stride=2, num_filter=1, target_shape=4,
    ),
    *[pooling(kind, IMAGES, pool_type=kind, **OVERHANG) for kind in ("max", "avg", "sum")],
    pooling("avg-inside", IMAGES, pool_type="avg", count_include_pad=False, **OVERHANG),
    pooling("avg-3d", (1, 2, 2, 3, 3), pool_type="avg", kernel=(2, 2, 2), pad=(1, 0, 0)),
    pooling("same", (2, 2, 5), kernel=(3,), stride=(2,), pooling_convention="same"),
    pooling("l2", IMAGES, pool_type="lp", p_value=2, kernel=(2, 2)),
    pooling("l3", Floats(IMAGES, -2, -0.5), pool_type="lp", p_value=3, kernel=(2, 2)),
    case("NHWC", "Pooling", (IMAGES,), channels_last(reference.pooling, kernel=(2, 2)), kernel=(2, 2), layout="NHWC"),
    *[
        case(f"global-{kind}", "Pooling", (IMAGES,), lambda x, f=f: f(x, (2, 3), keepdims=True), pool_type=kind,
             global_pool=True)
        for kind, f in {"max": np.max, "avg": np.mean, "sum": np.sum}.items()
    ],
    case("max", "Pooling_v1", (IMAGES,), lambda x: reference.pooling(np.pad(x, ((0, 0),) * 2 + ((1, 1),) * 2), (2, 2)),
         kernel=(2, 2), pad=(1, 1)),
    case("avg", "Pooling_v1", (IMAGES,), lambda x: reference.pooling(np.pad(x, ZERO_BORDER), (2, 3), "avg", (2, 2)),
         pool_type="avg", **OVERHANG),
    batch_norm("train", IMAGES, lambda x, g, b, *_: reference.batch_norm(x, g, b), fix_gamma=False),
    batch_norm("last", (5, 2), lambda x, g, b, *_: reference.batch_norm(x, g, b), fix_gamma=False, axis=-1),
    batch_norm("predict", IMAGES, reference.batch_norm, training=False, fix_gamma=False),
    batch_norm("global", IMAGES, reference.batch_norm, fix_gamma=False, use_global_stats=True),
    batch_norm("statistics", IMAGES, with_statistics(lambda v: (v + 1e-3) ** -0.5), output_mean_var=True),
    batch_norm("statistics", IMAGES, with_statistics(lambda v: v), name="BatchNorm_v1", output_mean_var=True),
    case("last", "LayerNorm", (IMAGES, (4,), (4,)), lambda *x: reference.layer_norm(*x)[0]),
    case("inner", "LayerNorm", (IMAGES, (3,), (3,)), lambda *x: reference.layer_norm(*x, 2), axis=2,
         output_mean_var=True),
    case("2d", "InstanceNorm", (IMAGES, (2,), (2,)), lambda *x: reference.group_norm(*x, 1e-3)[0]),
    case("1d", "GroupNorm", ((2, 4, 3), (2,), (2,)), reference.group_norm, num_groups=2, output_mean_var=True),
    lrn(0.5, 0.75, 2.0, 3),
    lrn(1.5, 0.6, 1.0, 5),
    l2_normalization("instance", (1, 2, 3)),
    l2_normalization("channel", 1),
    l2_normalization("spatial", (2, 3)),
    pad("constant", constant_value=1.5),
    pad("edge"),
    pad("reflect"),
    case("centre", "Crop", (IMAGES,), lambda x: x[..., 0:2, 1:3], h_w=(2, 2), center_crop=True),
    case("like", "Crop", (IMAGES, (1, 1, 2, 1)), lambda x, _: x[..., 1:3, 2:3], offset=(1, 2)),
    case("nearest", "UpSampling", (IMAGES,), lambda x: enlarged(x, 3), scale=3, sample_type="nearest"),
    case("concat", "UpSampling", ((1, 1, 2, 2), (1, 2, 1, 1)), lambda a, b: np.hstack([enlarged(a, 2), enlarged(b, 4)]),
         scale=2, sample_type="nearest"),
    case("sum", "UpSampling", ((1, 2, 1, 2), (1, 2, 2, 4)), lambda a, b: enlarged(a, 2) + b,
         scale=2, sample_type="nearest", multi_input_mode="sum"),
    case("bilinear", "UpSampling", ((1, 2, 2, 2), (2, 1, 4, 4)),
         lambda x, w: reference.deconvolution(x, w, stride=(2, 2), pad=(1, 1), num_group=2),
         scale=2, sample_type="bilinear", num_filter=2),
    case("size", "BilinearResize2D", (IMAGES,), zoomed(5, 3), height=5, width=3),
    case("edges", "BilinearResize2D", (IMAGES,), zoomed(6, 6, False), scale_height=2, scale_width=1.5,
         align_corners=False),
    case("odd", "BilinearResize2D", (IMAGES,), zoomed(5, 8), scale_height=2, scale_width=2, mode="odd_scale"),
    case("parity", "BilinearResize2D", (IMAGES,), zoomed(3, 5), mode="to_odd_up"),
    case("like", "BilinearResize2D", (IMAGES, (1, 1, 2, 5)), zoomed(2, 5), mode="like"),
    case("overlapping", "AdaptiveAvgPooling2D", (IMAGES,), cell_means, output_size=(2, 3)),
    case("even", "AdaptiveAvgPooling2D", (IMAGES,), lambda x: reference.pooling(x, (3, 2), "avg", (3, 2)),
         output_size=(1, 2)),
    case("2", "space_to_depth", ((1, 2, 2, 4),), space_to_depth, block_size=2),
    case("2", "depth_to_space", ((1, 8, 1, 2),), depth_to_space, block_size=2),
]  # fmt: skip
