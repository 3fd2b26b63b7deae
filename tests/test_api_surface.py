"""The names that MXNet's sparse, recurrent, recommender and Gluon programs use all exist."""

import functools

import pytest

import nbtensor as mx

# Each key lists owners, and its value lists the names that they all have.
NAMES = {
    "mx": """
        cpu gpu Context Context.__enter__ current_context context.num_gpus MXNetError base.MXNetError nd ndarray sym
        symbol mod module init initializer kv kvstore AttrScope name.Prefix
    """,
    "random": "seed uniform normal randint",
    "test_utils": "rand_ndarray list_gpus assert_almost_equal",
    "nd": "array empty full eye save load waitall concatenate",
    "nd.random": "uniform normal randn randint multinomial shuffle",
    "nd.NDArray": """
        shape size ndim dtype context ctx stype grad T asnumpy asscalar astype as_in_context copy copyto tostype
        wait_to_read attach_grad backward detach reshape __len__ __iter__ __getitem__ __setitem__ __iadd__
    """,
    "nd.sparse": "csr_matrix row_sparse_array array zeros empty add subtract multiply divide",
    "nd.sparse sym.sparse": "dot retain cast_storage",
    "nd.sparse.CSRNDArray": "data indices indptr asscipy check_format",
    "nd.sparse.RowSparseNDArray": "data indices retain check_format",
    "nd sym": """
        FullyConnected Activation Convolution Pooling Dropout BatchNorm Embedding contrib.SparseEmbedding LeakyReLU
        Deconvolution LayerNorm InstanceNorm LRN L2Normalization RNN softmax log_softmax SoftmaxActivation
        SequenceMask SequenceLast SequenceReverse SoftmaxOutput Softmax MakeLoss make_loss LinearRegressionOutput
        LogisticRegressionOutput MAERegressionOutput BlockGrad stop_gradient smooth_l1 Custom Flatten Concat Reshape
        SliceChannel split Cast SwapAxis swapaxes Pad flatten concat reshape cast pad transpose expand_dims squeeze
        stack tile repeat flip reverse slice slice_axis slice_like reshape_like broadcast_to broadcast_axis
        broadcast_like identity zeros_like ones_like split_v2 shape_array size_array take pick one_hot where
        gather_nd topk sort argsort argmax argmin argmax_channel sum mean max min prod norm moments dot batch_dot
        linalg.gemm2 add_n ElementWiseSum _internal._square_sum square sqrt rsqrt cbrt exp expm1 log log1p log2
        log10 abs sign negative reciprocal relu sigmoid softsign erf clip round rint floor ceil trunc fix degrees
        radians sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh maximum minimum power
        sgd_update sgd_mom_update adam_update ftrl_update sparse.adagrad_update zeros ones arange elemwise_add
        elemwise_sub elemwise_mul elemwise_div broadcast_add broadcast_plus broadcast_sub broadcast_minus
        broadcast_mul broadcast_div broadcast_mod broadcast_power broadcast_maximum broadcast_minimum
        broadcast_equal broadcast_not_equal broadcast_greater broadcast_greater_equal broadcast_lesser
        broadcast_lesser_equal
    """,
    "sym": "Variable var Group load load_json",
    "sym.Symbol": """
        list_arguments list_outputs list_auxiliary_states list_inputs get_internals infer_shape infer_shape_partial
        infer_type attr attr_dict name tojson save bind simple_bind eval __getitem__ __iter__
    """,
    "executor": "Executor",
    "an_executor": """
        forward backward outputs arg_dict grad_dict aux_dict arg_arrays grad_arrays copy_params_from reshape
    """,
    "mod.Module mod.BucketingModule": """
        bind init_params set_params get_params init_optimizer fit score predict iter_predict forward backward
        forward_backward update update_metric prepare get_outputs get_input_grads get_states set_states
        save_checkpoint load save_params load_params save_optimizer_states load_optimizer_states output_names
    """,
    "mod.Module": "reshape",
    "mod.BucketingModule": "switch_bucket",
    "model": "load_checkpoint save_checkpoint BatchEndParam",
    "callback": "Speedometer do_checkpoint",
    "rnn": """
        RNNCell LSTMCell GRUCell FusedRNNCell SequentialRNNCell BidirectionalCell DropoutCell ResidualCell
        FusedRNNCell.unfuse BucketSentenceIter encode_sentences save_rnn_checkpoint load_rnn_checkpoint
        do_rnn_checkpoint
    """,
    "rnn.LSTMCell rnn.FusedRNNCell": "unroll begin_state reset pack_weights unpack_weights",
    "operator": "CustomOp CustomOpProp register",
    "autograd": """
        record pause train_mode predict_mode is_recording is_training backward mark_variables grad Function
    """,
    "gluon": """
        Constant HybridBlock.hybrid_forward HybridBlock.export SymbolBlock.imports contrib.nn.SparseEmbedding
        contrib.rnn.LSTMPCell
    """,
    "gluon.Block gluon.HybridBlock": """
        name_scope params prefix collect_params initialize hybridize register_child save_parameters load_parameters
        cast apply summary share_parameters
    """,
    "a_parameter": """
        data grad set_data row_sparse_data list_data list_grad zero_grad reset_ctx grad_req lr_mult wd_mult
    """,
    "gluon.ParameterDict": "get get_constant update initialize setattr zero_grad reset_ctx save load",
    "gluon.Trainer": "step learning_rate set_learning_rate allreduce_grads update save_states load_states",
    "gluon.nn": """
        Dense Sequential HybridSequential Conv1D Conv2D Conv2DTranspose MaxPool1D MaxPool2D AvgPool2D
        GlobalAvgPool2D GlobalMaxPool2D Flatten Embedding Activation LeakyReLU BatchNorm LayerNorm InstanceNorm
        Dropout Lambda HybridLambda
    """,
    "gluon.rnn": """
        RNN LSTM GRU LSTM.begin_state RNNCell LSTMCell GRUCell SequentialRNNCell BidirectionalCell DropoutCell
    """,
    "gluon.loss": """
        SoftmaxCrossEntropyLoss SoftmaxCELoss L2Loss L1Loss SigmoidBinaryCrossEntropyLoss SigmoidBCELoss KLDivLoss
        HuberLoss HingeLoss Loss
    """,
    "gluon.data": """
        DataLoader Dataset.transform Dataset.transform_first ArrayDataset SimpleDataset SequentialSampler
        RandomSampler BatchSampler
    """,
    "gluon.utils": "split_and_load split_data clip_global_norm",
    "io": "NDArrayIter DataBatch DataIter DataDesc LibSVMIter CSVIter PrefetchingIter ResizeIter",
    "kv": "create",
    "a_kvstore": "init push pull row_sparse_pull set_optimizer rank num_workers type",
    "optimizer": "create register get_updater Optimizer SGD NAG Adam AdaGrad Ftrl RMSProp AdaDelta",
    "lr_scheduler": "LRScheduler FactorScheduler MultiFactorScheduler PolyScheduler CosineScheduler",
    "init": """
        Xavier Normal Uniform Constant Zero One Orthogonal MSRAPrelu LSTMBias Mixed Load register InitDesc
        Initializer._init_weight
    """,
    "metric": """
        create Accuracy EvalMetric CompositeEvalMetric TopKAccuracy F1 Perplexity CrossEntropy NegativeLogLikelihood
        MSE RMSE MAE Loss CustomMetric np register check_label_shapes
    """,
    "sym._internal": """
        _plus _minus _mul _div _Plus _Minus _Mul _Div _copy _zeros _ones _arange _rnn_param_concat _plus_scalar
        _minus_scalar _rminus_scalar _mul_scalar _div_scalar _rdiv_scalar _power_scalar _maximum_scalar
        _minimum_scalar _equal_scalar _not_equal_scalar _greater_scalar _greater_equal_scalar _lesser_scalar
        _lesser_equal_scalar
    """,
}  # fmt: skip

# Owners that are not attributes of `mx`.
OBJECTS = {
    "mx": lambda: mx,
    "an_executor": lambda: mx.sym.relu(mx.sym.var("x")).simple_bind(mx.cpu(), x=(1,)),
    "a_parameter": lambda: mx.gluon.Parameter("weight"),
    "a_kvstore": lambda: mx.kv.create("local"),
}


def find(root, path):
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


@pytest.mark.parametrize(("owner", "key"), [(owner, key) for key in NAMES for owner in key.split()])
def test_names_exist(owner, key):
    root = OBJECTS[owner]() if owner in OBJECTS else find(mx, owner)
    assert [name for name in NAMES[key].split() if find(root, name) is None] == []


@pytest.mark.parametrize("name", ["acc", "ce", "mse", "rmse", "mae", "f1", "nll_loss"])
def test_short_names_of_metrics(name):
    assert isinstance(mx.metric.create(name), mx.metric.EvalMetric)


def test_a_saved_sparse_embedding_loads():
    text = mx.sym.contrib.SparseEmbedding(mx.sym.var("x"), input_dim=3, output_dim=2).tojson()
    assert "_contrib_SparseEmbedding" in text
    assert mx.sym.load_json(text).infer_shape(x=(5,))[1] == [(5, 2)]
