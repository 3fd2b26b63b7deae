"""Compiles every variant of every CUDA kernel, and prints a line of JSON about each. Needs no GPU."""

import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from nbtensor_ops.cuda.compiler.ptx import assemble, ptx_of
from nbtensor_ops.cuda.kernel import KERNELS, Variant
from nbtensor_ops.cuda.language import Flat, FlatOut, own_tasks

ARCHITECTURES = ("sm_80", "sm_90")


def _widening(tasks: int, x: Flat, out: FlatOut):
    """The mistake that the float64 check exists for."""
    for i in own_tasks(tasks):
        out[i] = x[i] * 0.1


VARIANTS = [Variant(kernel.function, key) for kernel in KERNELS for key in kernel.served]
VARIANTS.append(Variant(_widening, np.dtype("float32")))


def facts(position):
    return facts_of(VARIANTS[position])


def facts_of(variant):
    ptx = ptx_of(variant)
    cubins, logs = zip(*(assemble(ptx, architecture) for architecture in ARCHITECTURES), strict=True)
    signature = ptx[ptx.index(".entry") :].partition(")")[0]
    return {
        "name": variant.name,
        "is_elf": [cubin.startswith(b"\x7fELF") for cubin in cubins],
        "spilled": [sum(map(int, re.findall(r"(\d+) bytes spill stores", log) or [-1])) for log in logs],
        "registers": [max(map(int, re.findall(r"Used (\d+) registers", log))) for log in logs],
        "stack": [sum(map(int, re.findall(r"(\d+) bytes stack frame", log) or [-1])) for log in logs],
        "float64": sorted(set(re.findall(r"^\s*(?:@\S+ )?([a-z][\w.]*\.f64[\w.]*)", ptx, re.MULTILINE))),
        "vector_access": bool(re.search(r"(ld|st)\.global(\.nc)?\.(v4\.[buf]32|v2\.[bu]64)", ptx)),
        "declared": [kind.replace("u", "i") + size for kind, size in re.findall(r"\.param \.(\w)(\d+)", signature)],
        "passed": [f"{dtype.kind.replace('u', 'i')}{8 * dtype.itemsize}" for _, dtype in variant.words()],
        "has_packs": any(parameter.pack > 1 for parameter in variant.parameters),
    }


if __name__ == "__main__":
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for found in pool.map(facts, range(len(VARIANTS)), chunksize=8):
            print(json.dumps(found))
