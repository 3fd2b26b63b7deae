"""The optimizer steps that are imported on first use, each with its published rule in NumPy."""

import dataclasses
from collections.abc import Callable

import numpy as np

from operator_table import as_list

SHAPE = (4, 3)
LRS, WDS, ETAS, COUNTS = (0.25, 0.5), (0.125, 0.0625), (0.75, 0.375), (3, 1)
RESCALE, CLIP, MOMENTUM, BETA1, BETA2, EPSILON = 0.75, 0.875, 0.8, 0.7, 0.9, 0.01
SHARED = {"rescale_grad": RESCALE, "clip_gradient": CLIP}
BETAS = {"beta1": BETA1, "beta2": BETA2, "epsilon": EPSILON}
ONE, SEVERAL = {"lr": LRS[0], "wd": WDS[0]}, {"lrs": LRS, "wds": WDS}


def clipped(grad, added=0):
    return np.clip(RESCALE * grad + added, -CLIP, CLIP)


# Each rule takes the number of the weight and its arrays, and gives the new weight and states.


def sgd(i, w, g):
    return [w - LRS[i] * (clipped(g) + WDS[i] * w)]


def momentum(i, w, g, mom):
    mom = MOMENTUM * mom - LRS[i] * (clipped(g) + WDS[i] * w)
    return w + mom, mom


def nesterov(i, w, g, mom):
    step = LRS[i] * (clipped(g) + WDS[i] * w)
    w = w + MOMENTUM * (MOMENTUM * mom - step) - step
    return w, MOMENTUM * mom - LRS[i] * (clipped(g) + WDS[i] * w)


def signsgd(i, w, g):
    return [w - LRS[i] * (np.sign(g) + WDS[i] * w)]


def signum(i, w, g, mom):
    mom = MOMENTUM * mom - (1 - MOMENTUM) * (clipped(g) + WDS[i] * w)
    return (1 - LRS[i] * 0.25) * w + LRS[i] * np.sign(mom), mom


def ftml(i, w, g, d, v, z):
    g, t = clipped(g, WDS[i] * w), COUNTS[i]
    v = BETA2 * v + (1 - BETA2) * g * g
    new_d = (1 - BETA1**t) / LRS[i] * (np.sqrt(v / (1 - BETA2**t)) + EPSILON)
    z = BETA1 * z + (1 - BETA1) * g - (new_d - BETA1 * d) * w
    return -z / new_d, new_d, v, z


def moments(g, mean, var):
    return BETA1 * mean + (1 - BETA1) * clipped(g), BETA2 * var + (1 - BETA2) * clipped(g) ** 2


def adamw(i, w, g, mean, var):
    mean, var = moments(g, mean, var)
    return w - ETAS[i] * (LRS[i] * mean / (np.sqrt(var) + EPSILON) + WDS[i] * w), mean, var


def lamb_direction(i, w, g, mean, var):
    (mean, var), t = moments(g, mean, var), COUNTS[i]
    return mean / (1 - BETA1**t) / (np.sqrt(var / (1 - BETA2**t)) + EPSILON) + WDS[i] * w, mean, var


def lamb_move(i, w, g, r1, r2):
    return w - LRS[i] * min(r1[0], 2) / r2[0] * g, r1, r2


def lamb(i, w, g, mean, var):
    direction, mean, var = lamb_direction(i, w, g, mean, var)
    return lamb_move(i, w, direction, [np.linalg.norm(w)], [np.linalg.norm(direction)])[0], mean, var


@dataclasses.dataclass(frozen=True)
class Step:
    """`states` has a letter for each: `s` for any numbers, `p` for positive ones, and `n` for one norm."""

    name: str
    rule: Callable
    states: str
    options: dict

    def __str__(self):
        return self.name

    has_master = property(lambda self: "mp_" in self.name)
    count = property(lambda self: 2 if "multi_" in self.name else 1)
    takes_lists = property(lambda self: self.count > 1 and "sgd" not in self.name)
    width = property(lambda self: 2 + len(self.states) + self.has_master)

    def inputs(self):
        """The values of each input, which float16 holds exactly, and whether it must be float32."""
        rng, inputs = np.random.default_rng(1), []
        for _ in range(self.count):
            for at, kind in enumerate("ss" + self.states + "s" * self.has_master):
                values = rng.integers(1, 32, 1 if kind == "n" else SHAPE) / 8
                inputs.append((values - 2.0625 if kind == "s" else values, self.has_master and at > 1))
        return inputs + [(np.array(x), True) for x in (LRS, WDS) if "preloaded" in self.name]

    def call(self, F, *inputs, **more):
        function = getattr(F.contrib if self.takes_lists or "adamw" in self.name else F, self.name)
        if self.takes_lists:
            inputs = [inputs[at :: self.width] for at in range(self.width)]
        outputs = function(*inputs, **self.options | more)
        return [outputs[at] for at in range(self.count)] if self.count > 1 else as_list(outputs)

    def expected(self, *inputs):
        """The outputs, and what the inputs then hold."""
        outputs, after = [], list(inputs)
        for index in range(self.count):
            start, stop = index * self.width, (index + 1) * self.width
            weight, grad, *states = inputs[start:stop]
            new, *states = self.rule(index, states.pop() if self.has_master else weight, grad, *states)
            outputs.append(new)
            after[start + 2 : start + 2 + len(states)] = states
            if self.has_master and self.rule is not lamb_direction:
                after[stop - 1] = new.copy()
        return outputs, after


WITH_MOMENTUM = SHARED | {"momentum": MOMENTUM}
STEPS = [
    Step("ftml_update", ftml, "pps", ONE | BETAS | {"t": 3, "rescale_grad": RESCALE, "clip_grad": CLIP}),
    Step("signsgd_update", signsgd, "", ONE | SHARED),
    Step("signum_update", signum, "s", ONE | WITH_MOMENTUM | {"wd_lh": 0.25}),
    Step("mp_sgd_update", sgd, "", ONE | SHARED),
    Step("mp_sgd_mom_update", momentum, "s", ONE | WITH_MOMENTUM),
    Step("mp_nag_mom_update", nesterov, "s", ONE | WITH_MOMENTUM),
]
for mp in ("", "mp_"):
    STEPS += [
        Step(f"multi_{mp}sgd_update", sgd, "", SEVERAL | SHARED | {"num_weights": 2}),
        Step(f"multi_{mp}sgd_mom_update", momentum, "s", SEVERAL | WITH_MOMENTUM | {"num_weights": 2}),
        Step(f"preloaded_multi_{mp}sgd_update", sgd, "", SHARED | {"num_weights": 2}),
        Step(f"preloaded_multi_{mp}sgd_mom_update", momentum, "s", WITH_MOMENTUM | {"num_weights": 2}),
        Step(f"{mp}adamw_update", adamw, "sp", ONE | SHARED | BETAS | {"eta": ETAS[0]}),
        Step(f"multi_{mp}adamw_update", adamw, "sp", SEVERAL | SHARED | BETAS | {"etas": ETAS}),
        Step(f"{mp}lamb_update_phase1", lamb_direction, "sp", SHARED | BETAS | {"t": 3, "wd": WDS[0]}),
        Step(f"{mp}lamb_update_phase2", lamb_move, "nn", {"lr": LRS[0], "upper_bound": 2}),
        Step(f"multi_{mp}lamb_update", lamb, "sp", SEVERAL | SHARED | BETAS | {"step_count": COUNTS, "upper_bound": 2}),
    ]
