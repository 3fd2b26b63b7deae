"""The table of operator cases, which the imperative, symbolic, hybridized and CUDA tests all run.

Each file under `operator_cases/` defines `CASES`, a list of `Case`. Every registered operator must be
reached by some case, forwards or in a gradient.
"""

import dataclasses
import functools
import importlib
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from nbtensor import autograd, nd

D, C, R = "default", "csr", "row_sparse"


@dataclasses.dataclass(frozen=True)
class Floats:
    """An input of the dtype under test, which gets a gradient. Its values are distinct and away from 0."""

    shape: tuple
    low: float = -2.0
    high: float = 2.0

    def draw(self, rng):
        count = int(np.prod(self.shape))
        spread = (rng.permutation(count) + rng.uniform(0.3, 0.7, count)) / max(count, 1)
        values = self.low + (self.high - self.low) * spread
        return (values + 0.05 * np.sign(values) * (np.abs(values) < 0.05)).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Fixed:
    """An input with given values and no gradient: ids, labels, masks, state. No dtype means the one under test."""

    values: object
    dtype: str | None = None

    def draw(self, rng):
        return np.array(self.values, self.dtype or "float64")


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of one or more operators.

    call:      `call(F, *inputs)` with F being `nd` or `sym`; gives one output or a list.
    inputs:    a shape (short for `Floats(shape)`), `Floats` or `Fixed` for each input.
    reference: the same in NumPy, on float64 arrays.
    gradient:  None to check against finite differences of `reference`; False if no gradient is defined; or for
               operators whose gradient is a definition, `gradient(heads, *inputs)` giving one for each `Floats`.
    sparse:    maps input storage types to the first output's; each must work without a fallback, both ways.
    random:    the output is drawn, so `reference(output, *inputs)` instead says whether it is plausible.
    training:  the mode to run in.
    second_order: whether to check the gradient of the gradient too.
    tolerance: a factor on the usual tolerances.
    arrays_only: the call uses something that only arrays have, such as indexing.
    """

    name: str
    call: Callable
    inputs: tuple
    reference: Callable
    gradient: Callable | bool | None = None
    sparse: dict = dataclasses.field(default_factory=dict)
    random: bool = False
    training: bool = False
    second_order: bool = True
    tolerance: float = 1.0
    arrays_only: bool = False

    def __str__(self):
        return self.name

    @property
    def specs(self):
        return [Floats(spec) if isinstance(spec, tuple) else spec for spec in self.inputs]

    @property
    def differentiable(self):
        """The positions of the inputs that get a gradient."""
        return [i for i, spec in enumerate(self.specs) if isinstance(spec, Floats) and self.gradient is not False]

    def rng(self):
        return np.random.default_rng(zlib.crc32(self.name.encode()))

    def values(self, stypes=None):
        """NumPy inputs. Those to be stored sparsely get zeros: whole rows, and for CSR single entries too."""
        rng = self.rng()
        values = [spec.draw(rng) for spec in self.specs]
        for position, (value, stype) in enumerate(zip(values, stypes or [D] * len(values), strict=True)):
            if stype != D and len(value) > 1:
                value[(position + 1) % len(value)] = 0
            if stype == C:
                value[rng.random(value.shape) < 0.4] = 0
        return values

    def arrays(self, dtype="float32", stypes=None, ctx=None):
        """`values` as NDArrays."""
        dtypes = [getattr(spec, "dtype", None) or dtype for spec in self.specs]
        parts = zip(self.values(stypes), dtypes, stypes or [D] * len(dtypes), strict=True)
        return [nd.array(value, ctx=ctx, dtype=own).tostype(stype) for value, own, stype in parts]

    def heads(self, outputs):
        """A repeatable NumPy head gradient for each output."""
        rng = self.rng()
        return [rng.integers(1, 9, out.shape) * rng.choice([-0.25, 0.25], out.shape) for out in outputs]

    def run(self, arrays, call=None):
        """The outputs of `call(*arrays)`, by default the case on `nd`, and the gradients under `heads`."""
        for position in self.differentiable:
            arrays[position].attach_grad()
        with autograd.record(train_mode=self.training):
            outputs = as_list(call(*arrays) if call else self.call(nd, *arrays))
        if self.differentiable:
            heads = zip(self.heads(outputs), outputs, strict=True)
            autograd.backward(outputs, [nd.array(head, ctx=out.ctx, dtype=out.dtype) for head, out in heads])
        return outputs, [arrays[position].grad for position in self.differentiable]


def as_list(result):
    return list(result) if isinstance(result, list | tuple) else [result]


@functools.cache
def all_cases():
    """Every case, in a fixed order."""
    tests = Path(__file__).parent
    names = sorted(
        ".".join(path.relative_to(tests).with_suffix("").parts) for path in tests.glob("operator_cases/**/*.py")
    )
    return [case for name in names for case in importlib.import_module(name).CASES]


def sparse_variants():
    """Each (case, input storage types, output storage type)."""
    return [(case, stypes, stype) for case in all_cases() for stypes, stype in case.sparse.items()]
