"""Plans compiled steps for an H100 at real sizes and compiles their kernels, running none. Prints JSON about each."""

import json
import sys
from pathlib import Path

import numpy as np
from compile_kernels import facts_of

sys.path.insert(0, str(Path(__file__).parents[1]))
import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.core import context
from nbtensor_ops.cuda.runtime.backend import DeviceBackend
from nbtensor_ops.cuda.runtime.device import Device
from nbtensor_ops.cuda.runtime.simulator import Simulator
from step_models import MODELS, Sizes, compiled, parameter, rows_of, skewed_matrix


class Planner(Simulator):
    """Has the blocks and warps of a real GPU, and only notes what is launched."""

    warp, block, span, max_blocks = Device.warp, Device.block, Device.span, 32 * 132

    def __init__(self):
        super().__init__()
        self.launched = []

    def load(self, variant):
        return lambda *arguments: self.launched.append(variant)


def other_parts(rng, sizes):
    """Has the parts that the four models lack, so that the compiler has seen each."""
    tables, halves = gluon.nn.EmbeddingCollection([5, 7], 130), parameter(rng, 9, 130, dtype="bfloat16")
    bags, bias = gluon.nn.EmbeddingBag(9, 130, mode="mean", padding_idx=0), parameter(rng, 1, 130, grad_stype="default")
    for block in (tables, bags):
        block.initialize()

    def loss(fields, first, second, *matrices):
        rows = tables(fields).sum(axis=1) * rows_of(halves, first) + rows_of(halves, second) + bags(fields)
        rows = rows * tables([*matrices]).sum(axis=1)
        return nd.broadcast_add(rows, bias.data()).tanh().sum()

    def batch():
        matrices = [skewed_matrix(rng, sizes._replace(rows=rows)) for rows in (5, 7)]
        return [nd.zeros((sizes.batch, 2), dtype="int32"), nd.zeros(sizes.batch), nd.zeros(sizes.batch), *matrices]

    return [tables.weight, halves, bags.weight, bias], ("groupadagrad", {}), loss, batch


if __name__ == "__main__":
    device, known = Planner(), {}
    context._gpu_backends[mx.gpu()] = DeviceBackend(device)
    for model, sizes in (MODELS | {other_parts: Sizes(9, 64, 2, 130)}).items():
        with mx.gpu(), np.errstate(all="ignore"):
            _, step, new_batch = compiled(model, sizes)
            for batch in [new_batch() for _ in range(2)]:
                device.launched.clear()
                step(*batch, batch_size=1)
        generated = [variant for variant in device.launched if variant.name.startswith("generated")]
        kernels = [known.get(x.name) or known.setdefault(x.name, facts_of(x)) for x in generated]
        found = {"model": model.__name__, "launches": len(device.launched), "explanation": step.explain()}
        print(json.dumps({**found, "kernels": kernels}), flush=True)
