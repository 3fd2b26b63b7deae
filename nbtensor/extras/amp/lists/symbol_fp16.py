"""The operators of a graph that is converted to float16, by their saved names. One in no list keeps its dtype."""

# Their inputs are cast to float16.
FP16_FUNCS = ["Convolution", "Deconvolution", "FullyConnected", "RNN"]

# They compute in float16 if their input already is.
FP16_FP32_FUNCS = [
    "Activation", "BlockGrad", "Dropout", "Flatten", "LeakyReLU", "Pad", "Pooling", "Reshape", "SliceChannel",
    "SwapAxis", "UpSampling", "_copy", "abs", "clip", "depth_to_space", "expand_dims", "max", "min", "negative", "relu",
    "repeat", "reverse", "sigmoid", "slice", "slice_axis", "space_to_depth", "squeeze", "tanh", "tile", "transpose",
]  # fmt: skip

# They compute in float16 if all their inputs already are.
WIDEST_TYPE_CASTS = [
    "Concat", "_maximum", "_minimum", "add_n", "broadcast_add", "broadcast_maximum", "broadcast_minimum",
    "broadcast_sub", "elemwise_add", "elemwise_sub", "stack",
]  # fmt: skip

LOSS_OUTPUT_FUNCTIONS = [
    "LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput", "MakeLoss", "SVMOutput",
    "SoftmaxOutput", "make_loss",
]  # fmt: skip

# They overflow or lose too much in float16, so their inputs are cast back.
FP32_FUNCS = [
    "BatchNorm", "GroupNorm", "InstanceNorm", "L2Normalization", "LRN", "LayerNorm", "SoftmaxActivation", "_power",
    "_power_scalar", "batch_dot", "broadcast_div", "broadcast_mul", "broadcast_power", "dot", "elemwise_div",
    "elemwise_mul", "exp", "expm1", "log", "log1p", "log_softmax", "mean", "norm", "prod", "reciprocal", "rsqrt",
    "softmax", "softmin", "square", "sum", *LOSS_OUTPUT_FUNCTIONS,
]  # fmt: skip

# The same, where an attribute has one of these values.
CONDITIONAL_FP32_FUNCS = [("Activation", "act_type", ["softrelu"]), ("LeakyReLU", "act_type", ["elu", "selu"])]
