"""Writes docs/operators.md from the operators' definitions: `python tools/operator_reference.py`.

A row of a kernel table may have a condition, and a composite has no table of its own. So an operator that may have a
sparse or a host kernel is called on small arrays of each storage type, and the plans that it gets are reported.
"""

import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nbtensor as mx
from nbtensor.core.observation import OBSERVER
from nbtensor.core.op import BUILDERS, OMITTED, OPERATORS, KernelEntry, Op
from nbtensor.core.plan import Plan, forget_plans
from nbtensor.core.spec import DENSE, STYPES
from nbtensor.on_demand import SOURCES
from nbtensor.operators.api import __all__ as top_level
from nbtensor.operators.api import contrib, linalg, random, sparse

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

Every operator of the first table but `unique` works in both `nd` and `sym`, and `help` gives its arguments.
`python tools/operator_reference.py` writes this page from the definitions.

**Sparse storage** lists the storage types of the inputs and of the first output: `d` is dense, `csr` is CSR and `rsp`
is row_sparse. It holds for matrices and default attributes. Other attributes can choose another kernel, as
`transpose_a` does for `dot`. Any other sparse input falls back on a dense copy with a warning, or is refused.

**Devices** says `host` where a GPU's arrays are computed on the CPU; see [GPU](gpu.md).

| Operator | Summary | Sparse storage | Devices |
|---|---|---|---|
"""
LATER = """
## Operators that load on first use

These are for dense arrays, unless their `help` says otherwise. [GPU](gpu.md) lists those that are computed on the host.
`onehot_encode`, `reset_arrays` and the `multi_` steps in `contrib` work only in `nd`.

| Operator | Summary |
|---|---|
"""
SHORT = {DENSE: "d", "csr": "csr", "row_sparse": "rsp"}
MATRIX = (2, 2)

# Values for the attributes that have no default, by the attribute's name.
REQUIRED = {
    "a_min": -1, "a_max": 1, "axis": 0, "begin": 0, "end": 1, "shape": MATRIX, "stype": "csr",
    "low": 0, "high": 2, "lr": 0.1, "num_hidden": 2, "input_dim": 2, "output_dim": 2, "act_type": "relu",
    "num_outputs": 2, "indices_or_sections": 2, "k": 1, "count": 0,
}  # fmt: skip
# The shapes of the inputs and further attributes, where a matrix for each required input will not do.
SAMPLES: dict[str, tuple[list[tuple[int, ...]], dict[str, Any]]] = {
    "Concat": ([MATRIX, MATRIX], {"dim": 0}),
    "CTCLoss": ([(3, 1, 3), (1, 1)], {}),
    "Embedding": ([MATRIX, MATRIX], {}),
    "contrib.SparseEmbedding": ([MATRIX, MATRIX], {}),
    "FullyConnected": ([MATRIX, MATRIX], {"no_bias": True}),
    "ElementWiseSum": ([MATRIX, MATRIX], {}),
    "LinearRegressionOutput": ([MATRIX, MATRIX], {}),
    "LogisticRegressionOutput": ([MATRIX, MATRIX], {}),
    "MAERegressionOutput": ([MATRIX, MATRIX], {}),
    "SVMOutput": ([MATRIX, (2,)], {}),
    "Softmax": ([MATRIX, (2,)], {}),
    "Reshape": ([MATRIX], {"shape": MATRIX}),
    "batch_dot": ([(1, 2, 2), (1, 2, 2)], {}),
    "batch_take": ([MATRIX, (2,)], {}),
    "choose_element_0index": ([MATRIX, (2,)], {}),
    "squeeze": ([(2, 1)], {}),
    "Cast": ([MATRIX], {"dtype": "float64"}),
    "broadcast_to": ([MATRIX], {"shape": MATRIX}),
    "flip": ([MATRIX], {"axis": 0}),
    "contrib.rand_zipfian": ([(2,)], {"num_sampled": 2, "range_max": 3}),
    "take": ([MATRIX, (2,)], {}),
    "sample_negatives": ([MATRIX, (2,)], {}),
    "sparse.with_data": ([MATRIX, (4,)], {}),
    "sparse.retain": ([MATRIX, (1,)], {}),
    "contrib.group_adagrad_update": ([MATRIX, MATRIX, (2, 1)], {}),
}


class HostKernels:
    """An observer that notes whether any plan computes on the host."""

    found = False

    def observe_plan(self, op: Op, plan: Plan) -> None:
        self.found |= plan.kernel_name.endswith("on_host")


def core_paths() -> list[str]:
    """The operators that `import nbtensor` loads, by their paths below `nd`."""
    paths = list(top_level)
    for module in (contrib, linalg, random, sparse):
        prefix = module.__name__.rpartition(".")[2]
        paths += [f"{prefix}.{name}" for name in module.__all__ if module is not sparse or name not in top_level]
    return paths


def later_paths() -> list[str]:
    """The same for those that load on first use."""
    paths = [path.removeprefix("nbtensor.ndarray.") for path in SOURCES if path.startswith("nbtensor.ndarray.")]
    return paths + [f"image.{name}" for name in mx.nd.image.__all__]


def with_names(paths: list[str]) -> list[tuple[Callable[..., Any], list[str]]]:
    """Each operator's function with all of its names, in alphabetical order."""
    functions: dict[Callable[..., Any], list[str]] = {}
    for path in sorted(paths, key=lambda path: ("." in path, path)):
        namespace, _, name = path.rpartition(".")
        functions.setdefault(getattr(getattr(mx.nd, namespace, mx.nd), name), []).append(path)
    return sorted(functions.items(), key=lambda item: item[1][0].lower())


def is_sparse(entry: KernelEntry) -> bool:
    """Whether a kernel takes any sparse input."""
    return bool({*entry.pattern} - {DENSE, ...})


def is_plain(function: Callable[..., Any]) -> bool:
    """Whether the definitions alone show that a function has only dense kernels, none of them on the host."""
    entries = [(op.__module__, entry) for op in OPERATORS.values() for entry in op.kernels if not is_sparse(entry)]
    on_host = {module for module, entry in entries if entry.function.__name__.endswith("on_host")}
    ops = [OPERATORS[name] for name, builder in BUILDERS.items() if builder is function and name in OPERATORS]
    return bool(ops) and not any(
        op.expands_sparse
        or op.takes_sparse is not Op.takes_sparse
        or op.__module__ in on_host
        or any(map(is_sparse, op.kernels))
        for op in ops
    )


def allows_none(parameter: inspect.Parameter) -> bool:
    """Whether None is a value of the parameter, rather than the mark of one left out."""
    return any(word in str(parameter.annotation) for word in ("None", "Optional", "Any"))


def sample_call(function: Callable[..., Any], name: str) -> tuple[list[tuple[int, ...]], dict[str, Any]]:
    """The shapes of a function's inputs, and its attributes."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    required = [p.name for p in named if p.default is p.empty or (p.default is OMITTED and not allows_none(p))]
    shapes, attributes = SAMPLES.get(name, ([MATRIX for key in required if key not in REQUIRED], {}))
    return shapes, {key: REQUIRED[key] for key in required if key in REQUIRED} | attributes


def probe(function: Callable[..., Any], name: str) -> tuple[str, str]:
    """The sparse storage types that a function takes without a fallback, and its devices."""
    shapes, attributes = sample_call(function, name)
    rules, on_host = {}, {}
    for stypes in itertools.product(*[STYPES if len(shape) == 2 else [DENSE] for shape in shapes]):
        inputs = [mx.nd.ones(shape).tostype(stype) for shape, stype in zip(shapes, stypes, strict=True)]
        kernels = HostKernels()
        forget_plans()
        OBSERVER.append(kernels)
        try:
            with mx.nd.sparse.strict_mode():
                result = function(*inputs, **attributes)
        except mx.MXNetError:
            continue
        finally:
            OBSERVER.remove(kernels)
        key = ",".join(SHORT[stype] for stype in stypes)
        on_host[key] = kernels.found
        if set(stypes) - {DENSE}:
            rules.setdefault(SHORT[(result[0] if isinstance(result, list | tuple) else result).stype], []).append(key)
    if not on_host:
        raise SystemExit(f"cannot call {name}; add it to SAMPLES in {Path(__file__).name}")
    exceptions = " ".join(f"({key})" for key, found in on_host.items() if found)
    devices = "CPU, host" if all(on_host.values()) else f"CPU, GPU; host for {exceptions}" if exceptions else "CPU, GPU"
    return "<br>".join(" ".join(f"({key})" for key in keys) + f" → {out}" for out, keys in rules.items()), devices


def row(function: Callable[..., Any], names: list[str], *cells: str) -> str:
    """An operator's line of a table."""
    summary = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split()).replace("|", r"\|")
    return f"| {' | '.join([', '.join(f'`{name}`' for name in names), summary, *cells])} |\n"


def render() -> str:
    """The text of the page."""
    core = [
        row(function, names, *(("", "CPU, GPU") if is_plain(function) else probe(function, names[0])))
        for function, names in with_names(core_paths())
    ]
    return "".join([INTRODUCTION, *core, LATER, *itertools.starmap(row, with_names(later_paths()))])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
