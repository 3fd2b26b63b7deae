"""The libraries that `run` compares nbtensor with, and the processes in which all of them run."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any, NamedTuple

from nbtensor import MXNetError
from nbtensor_bench.suite.problems import BENCHMARKS


class Peer(NamedTuple):
    """The modules that a peer needs, the benchmarks that it enters, and the settings that it can honour."""

    modules: tuple[str, ...]
    benchmarks: Collection[str]
    devices: tuple[str, ...] = ("cpu", "gpu")
    dtypes: tuple[str, ...] = ("float32", "float64")


_PREDICTIONS = ("resnet_inference", "mobilenet_inference", "top_k", "serving")
_PRODUCTS = ("csr_dot", "csr_t_dot")
_KERNELS = ("gather", "embedding_gradient", "lazy_adam", *_PRODUCTS)
_TABLES = ("collection", "retrieval", "pytorch_model")
PEERS = {
    "torch": Peer(("torch",), BENCHMARKS),
    "inductor": Peer(("torch",), ("logistic_regression", "mlp", "dlrm", "skipgram", "transformer", *_PREDICTIONS)),
    "jax": Peer(("jax",), BENCHMARKS.keys() - {*_PRODUCTS, *_TABLES, "graph_network"}, ("cpu",)),
    "onnxruntime": Peer(("onnxruntime", "onnx"), _PREDICTIONS, ("cpu",), ("float32",)),
    "mxnet": Peer(("mxnet",), BENCHMARKS.keys() - {*_TABLES}),
    "fbgemm": Peer(("fbgemm_gpu",), ("embedding_bags", "pytorch_model", "collection", "dlrm"), dtypes=("float32",)),
    "implicit": Peer(("implicit",), ("retrieval",), ("cpu",), ("float32",)),
    "scipy": Peer(("scipy",), _PRODUCTS, ("cpu",)),
}
# nbtensor enters twice: plain, and compiled in the benchmarks that have a model to compile.
OURS = {"nbtensor": BENCHMARKS.keys(), "compiled": BENCHMARKS.keys() - {*_KERNELS, "retrieval", "pytorch_model"}}
# The last is JAX's.
_THREAD_VARIABLES = ("NBTENSOR_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC")
# The folder goes last on the path, so that a peer's interpreter keeps its own NumPy.
_LAUNCH = "import sys; sys.path.append(sys.argv[1]); from nbtensor_bench.suite import worker; worker.main()"


def is_installed(python: str, *modules: str) -> bool:
    """Whether an interpreter has all the modules."""
    probe = f"import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, {modules!r})))"
    return subprocess.run([python, "-c", probe], check=False).returncode == 0


def why_not_run(name: str, device: str) -> str | None:
    """The reason why nbtensor cannot enter a benchmark here, if there is one."""
    if name != "pytorch_model":
        return None
    if device != "cpu":
        return f"not run with --device {device}"
    return None if is_installed(sys.executable, "torch") else "needs torch beside nbtensor"


def choose(named: list[tuple[str, str]] | None, device: str, dtype: str) -> tuple[dict[str, str], dict[str, str]]:
    """The interpreter of nbtensor and of each peer that will run, and the reason for each that is left out."""
    interpreters, left_out = dict.fromkeys(OURS, sys.executable), {}
    for name, python in named or [(name, sys.executable) for name in PEERS]:
        if name == "none":
            continue
        peer = PEERS[name]
        if not is_installed(python, *peer.modules):
            if named:
                raise MXNetError(f"{name} is not installed for {python}; it needs {' and '.join(peer.modules)}")
            left_out[name] = "not installed"
        elif device not in peer.devices or dtype not in peer.dtypes:
            left_out[name] = f"not run with --{f'dtype {dtype}' if device in peer.devices else f'device {device}'}"
        else:
            interpreters[name] = python
    return interpreters, left_out


class WorkerError(Exception):
    """A worker ended without a result."""


class Workers(contextlib.ExitStack):
    """A process for each library, which starts with its first request and ends with the `with` block."""

    def __init__(self, interpreters: dict[str, str], threads: int) -> None:
        super().__init__()
        self._interpreters, self._environment = (
            interpreters,
            os.environ | dict.fromkeys(_THREAD_VARIABLES, str(threads)),
        )
        self._running: dict[str, tuple[Any, IO[str]]] = {}

    def _start(self, library: str) -> tuple[Any, IO[str]]:
        command = [self._interpreters[library], "-c", _LAUNCH, str(Path(__file__).parents[1])]
        log, pipe = self.enter_context(tempfile.TemporaryFile("w+", errors="replace")), subprocess.PIPE  # noqa: SIM115
        process = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=log, env=self._environment)
        self.enter_context(process)
        self.callback(process.kill)  # it may be in a long step, and has nothing to save
        return process, log

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """The answer of the request's library. If its process fails, the next request starts another."""
        library = request["library"]
        if library not in self._running:
            self._running[library] = self._start(library)
        process, log = self._running[library]
        with contextlib.suppress(BrokenPipeError):  # the log says why it has ended
            process.stdin.write(json.dumps(request).encode() + b"\n")
        if answer := process.stdout.readline():
            return json.loads(answer)
        del self._running[library]
        status = process.wait()
        log.seek(0)
        messages = log.read().strip().splitlines() if status > 0 else []  # a signal leaves no message of its own
        raise WorkerError((messages or [f"exit status {status}"])[-1][:200])
