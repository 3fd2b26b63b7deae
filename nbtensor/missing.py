"""The names that MXNet 1.9.1 has and nbtensor lacks, and the errors or stand-ins for them."""

import opcode
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from nbtensor import on_demand

# Each key lists namespaces below `nbtensor`, and its value lists what they all lack.
_TABLE = {
    "": """
        error executor_manager image img is_np_array is_np_shape libinfo library log notebook np np_array np_shape
        npx numpy numpy_extension onnx recordio registry rtc set_np_shape th torch use_np use_np_array use_np_shape
        util
    """,
    "autograd": "get_symbol",
    "base": """
        NotImplementedForSymbol NotSupportedForSparseNDArray c_array c_str check_call classproperty data_dir
        data_dir_default py_str register_error with_metaclass
    """,
    "context": "gpu_memory_info",
    "gluon": "model_zoo",
    "gluon.contrib": "cnn data",
    "gluon.contrib.estimator": "utils",
    "gluon.contrib.nn": "SyncBatchNorm basic_layers",
    "gluon.contrib.rnn": """
        Conv1DGRUCell Conv1DLSTMCell Conv1DRNNCell Conv2DGRUCell Conv2DLSTMCell Conv2DRNNCell Conv3DGRUCell
        Conv3DLSTMCell Conv3DRNNCell conv_rnn_cell rnn_cell
    """,
    "gluon.data": "RecordFileDataset vision",
    "gluon.nn": "BatchNormReLU",
    "gluon.utils": "HookHandle replace_file shape_is_known",
    "io": """
        ImageDetRecordIter ImageRecordInt8Iter ImageRecordIter ImageRecordIter_v1 ImageRecordUInt8Iter
        ImageRecordUInt8Iter_v1 MNISTIter MXDataIter utils
    """,
    "kvstore": "KVStoreBase KVStoreServer base kvstore_server",
    "metric": "Caffe Torch",
    "module": "PythonLossModule PythonModule python_module",
    "ndarray": "CachedOp imdecode onehot_encode",
    "ndarray symbol": """
        BilinearSampler Correlation GridGenerator IdentityAttachKLSparseReg ROIPooling SpatialTransformer all_finite
        amp_cast amp_multicast col2im fill_element_0index ftml_update histogram im2col image lamb_update_phase1
        lamb_update_phase2 linalg_det linalg_extracttrian linalg_gelqf linalg_inverse linalg_maketrian linalg_potrf
        linalg_potri linalg_slogdet linalg_trmm linalg_trsm mp_lamb_update_phase1 mp_lamb_update_phase2
        mp_nag_mom_update mp_sgd_mom_update mp_sgd_update multi_all_finite multi_lars multi_mp_sgd_mom_update
        multi_mp_sgd_update multi_sgd_mom_update multi_sgd_update multi_sum_sq np npx numpy numpy_extension
        preloaded_multi_mp_sgd_mom_update preloaded_multi_mp_sgd_update preloaded_multi_sgd_mom_update
        preloaded_multi_sgd_update random_pdf_dirichlet random_pdf_exponential random_pdf_gamma
        random_pdf_generalized_negative_binomial random_pdf_negative_binomial random_pdf_normal random_pdf_poisson
        random_pdf_uniform ravel_multi_index register reset_arrays signsgd_update signum_update unravel_index
    """,
    "ndarray.contrib": "multi_adamw_update multi_lamb_update multi_mp_adamw_update multi_mp_lamb_update",
    "ndarray.contrib symbol.contrib": """
        BatchNormWithReLU DeformableConvolution DeformablePSROIPooling ModulatedDeformableConvolution
        MultiBoxDetection MultiBoxPrior MultiBoxTarget MultiProposal PSROIPooling Proposal ROIAlign RROIAlign
        SyncBatchNorm adamw_update allclose bipartite_matching box_decode box_encode box_iou box_nms
        box_non_maximum_suppression calibrate_entropy count_sketch dequantize dgl_adjacency
        dgl_csr_neighbor_non_uniform_sample dgl_csr_neighbor_uniform_sample dgl_graph_compact dgl_subgraph edge_id fft
        hawkesll ifft index_array interleaved_matmul_encdec_qk interleaved_matmul_encdec_valatt
        interleaved_matmul_selfatt_qk interleaved_matmul_selfatt_valatt mp_adamw_update quadratic quantize
        quantize_asym quantize_v2 quantized_act quantized_batch_norm quantized_concat quantized_conv
        quantized_elemwise_add quantized_elemwise_mul quantized_embedding quantized_flatten quantized_fully_connected
        quantized_pooling quantized_rnn requantize
    """,
    "ndarray.linalg symbol.linalg": "det extracttrian gelqf inverse maketrian potrf potri slogdet syevd trmm trsm",
    "operator": """
        NDArrayOp NumpyOp OperatorArguments PythonOp get_all_registered_operators get_operator_arguments
    """,
    "optimizer": "LARS Test ccSGD",
    "profiler": "set_kvstore_handle",
    "rnn": "BaseConvRNNCell ConvGRUCell ConvLSTMCell ConvRNNCell rnn_unroll",
    "runtime": "Feature Features feature_list",
    "test_utils": """
        DummyIter assert_almost_equal_ignore_nan assert_almost_equal_with_err assert_exception assign_each
        assign_each2 checkShapes check_consistency check_gluon_hybridize_consistency check_speed chi_square_check
        collapse_sum_like compare_ndarray_tuple compare_optimizer create_2d_tensor create_sparse_array
        create_sparse_array_zd create_vector default_atols default_dtype default_numeric_eps default_rtols
        discard_stderr download download_model effective_dtype environment gen_buckets_probs_with_ppf get_atol
        get_bz2_data get_cifar10 get_etol get_identity_mat get_identity_mat_batch get_im2rec_path get_mnist
        get_mnist_iterator get_mnist_pkl get_mnist_ubyte get_rtol get_tolerance get_tols get_zip_data has_tvm_ops
        is_aarch64_run is_cd_run is_op_runnable locationError mean_check new_matrix_with_real_eigvals_2d
        new_matrix_with_real_eigvals_nd new_orthonormal_matrix_2d new_sym_matrix_with_real_eigvals_2d
        new_sym_matrix_with_real_eigvals_nd np_reduce numeric_grad rand_coord_2d rand_sparse_ndarray random_arrays
        random_sample random_uniform_arrays retry same_array same_symbol_structure set_default_context
        shuffle_csr_column_indices simple_forward var_check verify_generator
    """,
}  # fmt: skip

MISSING = frozenset(
    ".".join(filter(None, ("nbtensor", namespace, name)))
    for namespaces, names in _TABLE.items()
    for namespace in namespaces.split(" ")
    for name in names.split()
) - {*on_demand.SOURCES, *on_demand.MODULES}

# What each class lacks.
MISSING_MEMBERS = {
    "DataLoader": "clean refresh",
    "Executor": "get_optimized_symbol",
    "HybridBlock": "optimize_for",
    "NDArray": "as_nd_ndarray as_np_ndarray handle slice_assign slice_assign_scalar writable",
    "Symbol": "as_nd_ndarray as_np_ndarray get_backend_symbol gradient handle optimize_for",
}

# MXNet defines a package's names in these submodules, and programs import from them. Here each is the package itself.
_FLATTENED = {
    "nbtensor.gluon.nn": ("conv_layers",),
    "nbtensor.gluon.rnn": ("rnn_cell", "rnn_layer"),
    "nbtensor.io": ("io",),
    "nbtensor.kvstore": ("kvstore",),
    "nbtensor.ndarray": ("ndarray", "op", "utils"),
    "nbtensor.optimizer": ("optimizer",),
    "nbtensor.rnn": ("io", "rnn", "rnn_cell"),
    "nbtensor.symbol": ("op",),
}


def message(path: str) -> str:
    """What to say of a missing name."""
    return f"MXNet has {path.replace('nbtensor', 'mxnet', 1)}, but nbtensor does not implement it"


def explain_missing(namespace: str) -> None:
    """Make a module explain its missing names. Call it after the module's own `__getattr__`, if it has one.

    A plain `__getattr__` would make type checkers accept every misspelt name.
    """
    module, flattened = sys.modules[namespace], _FLATTENED.get(namespace, ())
    sys.modules.update({f"{namespace}.{name}": module for name in flattened})
    members = vars(module)
    own = members.get("__getattr__")

    def look_up(name: str) -> Any:
        if name in flattened:
            return module
        path = f"{namespace}.{name}"
        if path in on_demand.SOURCES or path in on_demand.MODULES:
            return members.setdefault(name, on_demand.load(path))
        if path in MISSING:
            # `from module import name` would replace an AttributeError with its own message.
            caller = sys._getframe(1)
            is_import = caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]
            raise (ImportError if is_import else AttributeError)(message(path))
        if own is None:
            raise AttributeError(f"module {namespace!r} has no attribute {name!r}")
        return own(name)

    members["__getattr__"] = look_up


class _MissingMember:
    def __init__(self, path: str) -> None:
        self.path = path

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(message(self.path))


def explain_missing_members(owner: type) -> None:
    """Make a class explain the methods and attributes that it lacks. Subclasses and instances may still define them."""
    for name in MISSING_MEMBERS[owner.__name__].split():
        setattr(owner, name, _MissingMember(f"{owner.__name__}.{name}"))


class _MissingModules:
    """The last finder on the import path, which explains `import nbtensor.image` and the like."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name in MISSING:
            raise ModuleNotFoundError(message(name), name=name)


sys.meta_path.append(_MissingModules())
