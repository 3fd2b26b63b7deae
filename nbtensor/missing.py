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
        api executor_manager libinfo library notebook np np_array np_shape npx numpy numpy_extension rtc set_np_shape
        th tvmop use_np use_np_array use_np_shape
    """,
    "base": "c_array c_str check_call classproperty register_error with_metaclass",
    "error": "register register_error",
    "gluon.contrib.data": "text",
    "gluon.contrib.estimator": "utils",
    "io": "ImageRecordInt8Iter ImageRecordIter_v1 ImageRecordUInt8Iter_v1 utils",
    "kvstore": "KVStoreBase KVStoreServer base kvstore_server",
    "metric": "Caffe Torch",
    "ndarray": "CachedOp imdecode",
    "ndarray symbol": "np npx numpy numpy_extension register",
    "ndarray.contrib symbol.contrib": """
        calibrate_entropy count_sketch dequantize dgl_adjacency dgl_csr_neighbor_non_uniform_sample
        dgl_csr_neighbor_uniform_sample dgl_graph_compact dgl_subgraph fft ifft quantize quantize_asym quantize_v2
        quantized_act quantized_batch_norm quantized_concat quantized_conv quantized_elemwise_add
        quantized_elemwise_mul quantized_embedding quantized_flatten quantized_fully_connected quantized_pooling
        quantized_rnn requantize
    """,
    "operator": """
        NDArrayOp NumpyOp OperatorArguments PythonOp get_all_registered_operators get_operator_arguments
    """,
    "optimizer": "Test ccSGD",
    "profiler": "set_kvstore_handle",
    "rnn": "rnn_unroll",
    "test_utils": """
        assert_almost_equal_ignore_nan assert_almost_equal_with_err assign_each assign_each2 checkShapes
        check_gluon_hybridize_consistency check_speed chi_square_check collapse_sum_like compare_ndarray_tuple
        compare_optimizer create_2d_tensor create_sparse_array create_sparse_array_zd create_vector default_atols
        default_numeric_eps default_rtols discard_stderr effective_dtype environment gen_buckets_probs_with_ppf get_atol
        get_etol get_identity_mat get_identity_mat_batch get_im2rec_path get_mnist_pkl get_rtol get_tolerance get_tols
        has_tvm_ops is_aarch64_run is_cd_run is_op_runnable locationError mean_check new_matrix_with_real_eigvals_2d
        new_matrix_with_real_eigvals_nd new_orthonormal_matrix_2d new_sym_matrix_with_real_eigvals_2d
        new_sym_matrix_with_real_eigvals_nd np_reduce rand_coord_2d random_arrays random_sample random_uniform_arrays
        retry same_symbol_structure shuffle_csr_column_indices simple_forward var_check verify_generator
    """,
    "util": "get_cuda_compute_capability np_ufunc_legal_option set_module wrap_np_binary_func wrap_np_unary_func",
}  # fmt: skip

MISSING = frozenset(
    ".".join(filter(None, ("nbtensor", namespace, name)))
    for namespaces, names in _TABLE.items()
    for namespace in namespaces.split(" ")
    for name in names.split()
)

# What each class lacks.
MISSING_MEMBERS = {
    "Executor": "get_optimized_symbol",
    "HybridBlock": "optimize_for",
    "NDArray": "as_nd_ndarray as_np_ndarray handle writable",
    "Symbol": "as_nd_ndarray as_np_ndarray get_backend_symbol gradient handle optimize_for",
}

# MXNet defines a package's names in these submodules, and programs import from them. Here each is the package itself.
_FLATTENED = {
    "nbtensor.gluon.contrib.cnn": ("conv_layers",),
    "nbtensor.gluon.contrib.data": ("sampler",),
    "nbtensor.gluon.contrib.nn": ("basic_layers",),
    "nbtensor.gluon.contrib.rnn": ("conv_rnn_cell", "rnn_cell"),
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
    own, later = members.get("__getattr__"), on_demand.names_in(namespace)
    if later:
        members["__all__"] = [*members["__all__"], *later]
        members["__dir__"] = lambda: sorted({*members, *later})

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


def fall_back_on_package(name: str) -> None:
    """Let a module offer its package's public names, since MXNet's module of that name defines more of them."""

    def look_up(wanted: str) -> Any:
        package = sys.modules[name.rpartition(".")[0]]
        if wanted not in getattr(package, "__all__", ()):
            raise AttributeError(f"module {name!r} has no attribute {wanted!r}")
        return getattr(package, wanted)

    vars(sys.modules[name])["__getattr__"] = look_up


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
