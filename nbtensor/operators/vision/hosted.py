"""The base of the image operators whose kernels exist for the CPU alone, and are compiled on first use."""

from typing import Any, NoReturn

from nbtensor.core.arguments import FLOAT16, FLOAT32
from nbtensor.core.errors import MXNetError
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.step import Step
from nbtensor_ops import cpu
from nbtensor_ops.backend import Buffer


class Hosted(Op):
    """An operator that defines `compute` in place of a kernel."""

    float_only = True

    def compute(self, *inputs: Any) -> Any:
        """The output or a list of them, from NumPy arrays in which float16 has become float32."""
        raise NotImplementedError

    @kernel()
    def on_host(self, plan: Plan, *inputs: Buffer) -> Any:
        backend, dtype = plan.backend, plan.dtype
        result = self.compute(
            *[cpu.cast(x, FLOAT32) if x.dtype == FLOAT16 else x for x in map(backend.to_host, inputs)]
        )
        is_ready = plan.spec.ctx.device_type != "gpu" and dtype != FLOAT16
        outputs = [
            (out if is_ready else backend.from_host(out, dtype)).reshape(spec.shape)
            for out, spec in zip(result if plan.is_multiple else [result], plan.outputs, strict=True)
        ]
        return outputs if plan.is_multiple else outputs[0]


class HostedGradient(Hosted):
    """A gradient that has none of its own."""

    def gradient(self, step: Step, grad: Any, *inputs: Any) -> NoReturn:
        raise MXNetError("bilinear sampling and Correlation have no second derivative")
