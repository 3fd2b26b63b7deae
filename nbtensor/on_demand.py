"""The parts of MXNet's interface that few programs use, and that are therefore imported on first use."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_BOTH, _LINALG, _CONTRIB = "ndarray symbol", "ndarray.linalg symbol.linalg", "ndarray.contrib symbol.contrib"

# For each module of operators, the namespaces that offer its functions, and their names.
_OPERATORS = {
    "operators.api.assorted": {
        _BOTH: """
            fill_element_0index histogram random_pdf_dirichlet random_pdf_exponential random_pdf_gamma
            random_pdf_generalized_negative_binomial random_pdf_negative_binomial random_pdf_normal random_pdf_poisson
            random_pdf_uniform ravel_multi_index unravel_index
        """,
        _CONTRIB: "allclose edge_id hawkesll index_array quadratic",
        "ndarray": "onehot_encode",
    },
    "operators.api.attention": {
        _CONTRIB: """
            interleaved_matmul_encdec_qk interleaved_matmul_encdec_valatt interleaved_matmul_selfatt_qk
            interleaved_matmul_selfatt_valatt
        """,
    },
    "operators.api.batch_norms": {_BOTH: "IdentityAttachKLSparseReg", _CONTRIB: "BatchNormWithReLU SyncBatchNorm"},
    "operators.api.detection": {
        _BOTH: "ROIPooling",
        _CONTRIB: """
            MultiBoxDetection MultiBoxPrior MultiBoxTarget MultiProposal PSROIPooling Proposal ROIAlign RROIAlign
            bipartite_matching box_decode box_encode box_iou box_nms box_non_maximum_suppression
        """,
    },
    "operators.api.factorizations": {
        _BOTH: """
            linalg_det linalg_extracttrian linalg_gelqf linalg_inverse linalg_maketrian linalg_potrf linalg_potri
            linalg_slogdet linalg_trmm linalg_trsm
        """,
        _LINALG: "det extracttrian gelqf inverse maketrian potrf potri slogdet syevd trmm trsm",
    },
    "operators.api.grids": {
        _BOTH: "BilinearSampler Correlation GridGenerator SpatialTransformer col2im im2col",
        _CONTRIB: "DeformableConvolution DeformablePSROIPooling ModulatedDeformableConvolution",
    },
    "operators.api.precision": {_BOTH: "all_finite amp_cast amp_multicast multi_all_finite"},
    "operators.api.steps": {
        _BOTH: """
            ftml_update lamb_update_phase1 lamb_update_phase2 mp_lamb_update_phase1 mp_lamb_update_phase2
            mp_nag_mom_update mp_sgd_mom_update mp_sgd_update multi_lars multi_mp_sgd_mom_update multi_mp_sgd_update
            multi_sgd_mom_update multi_sgd_update multi_sum_sq preloaded_multi_mp_sgd_mom_update
            preloaded_multi_mp_sgd_update preloaded_multi_sgd_mom_update preloaded_multi_sgd_update reset_arrays
            signsgd_update signum_update
        """,
        _CONTRIB: "adamw_update mp_adamw_update",
        "ndarray.contrib": "multi_adamw_update multi_lamb_update multi_mp_adamw_update multi_mp_lamb_update",
    },
    "extras.image_operators": {},  # `nd.image` and `sym.image` offer these
}  # fmt: skip

# The same for classes and other functions.
_OTHERS = {
    "extras.record_iterators": {
        "io": "ImageDetRecordIter ImageRecordIter ImageRecordUInt8Iter MNISTIter MXDataIter",
    },
    "symbol.from_tape": {"autograd": "get_symbol"},
    "extras.record_dataset": {"gluon.data": "RecordFileDataset"},
}  # fmt: skip

# MXNet's path of a module, and the module that it stands for. Submodules follow.
_MODULES = {
    "contrib.amp": "extras.amp",
    "contrib.text": "extras.text",
    "gluon.data.vision": "extras.vision",
    "gluon.model_zoo": "extras.model_zoo",
    "image": "extras.image",
    "img": "extras.image",
    "ndarray.image": "extras.nd_image",
    "recordio": "extras.recordio",
    "symbol.image": "extras.sym_image",
}

MODULES = {f"nbtensor.{path}": f"nbtensor.{source}" for path, source in _MODULES.items()}
# The module that defines each name, by the name's full path.
SOURCES = {
    f"nbtensor.{namespace}.{name}": f"nbtensor.{source}"
    for source, offers in (_OPERATORS | _OTHERS).items()
    for namespaces, names in offers.items()
    for namespace in namespaces.split(" ")
    for name in names.split()
}


def names_in(namespace: str) -> list[str]:
    """The functions and classes that a namespace gets on first use."""
    return [path.rpartition(".")[2] for path in SOURCES if path.rpartition(".")[0] == namespace]


def load(path: str) -> Any:
    """What a key of `SOURCES` or `MODULES` stands for."""
    if path in MODULES:
        return importlib.import_module(path)
    namespace, _, name = path.rpartition(".")
    found = getattr(importlib.import_module(SOURCES[path]), name)
    if namespace.startswith("nbtensor.symbol"):
        return importlib.import_module("nbtensor.symbol.building").symbolic_version(name, found)
    return found


def load_operators() -> None:
    """Register every operator, as a saved graph may need."""
    for source in _OPERATORS:
        importlib.import_module(f"nbtensor.{source}")


class SecondNames:
    """An import hook that answers with the very module that `find` gives for a name, so that no class exists twice."""

    def __init__(self, find: Callable[[str], ModuleType | None]) -> None:
        self.find = find

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return None if self.find(name) is None else ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # The importer returns whatever is in sys.modules after this call.
        own = self.find(module.__name__)
        assert own is not None
        sys.modules[module.__name__] = own
        if not hasattr(own, "__path__"):  # the importer would ask no finder for the submodules that MXNet has here
            inner = [name for name in list(sys.modules) if name.startswith(f"{own.__name__}.")]
            sys.modules.update({module.__name__ + name.removeprefix(own.__name__): sys.modules[name] for name in inner})


def submodule(module: ModuleType, parts: Sequence[str]) -> ModuleType | None:
    """The module that is reached from `module` by these names, if there is one."""
    for part in parts:
        found = getattr(module, part, None)  # also finds short names, such as `nd`
        if not isinstance(found, ModuleType):
            path = f"{module.__name__}.{part}"
            if path not in sys.modules and not (hasattr(module, "__path__") and importlib.util.find_spec(path)):
                return None
            found = importlib.import_module(path)
        module = found
    return module


def _extra_module(name: str) -> ModuleType | None:
    if name.startswith("nbtensor."):
        for path, source in MODULES.items():
            if f"{name}.".startswith(f"{path}."):
                return submodule(importlib.import_module(source), name[len(path) :].split(".")[1:])
    return None


sys.meta_path.insert(0, SecondNames(_extra_module))
