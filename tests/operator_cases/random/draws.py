import numpy as np

from operator_table import C, Case, Fixed

COUNT = 2000
UNUSED = (Fixed([0]),)  # a block needs an input
# The parameters of each distribution, with its mean and standard deviation.
DISTRIBUTIONS = {
    "uniform": ((1, 4), 2.5, 0.75**0.5),
    "normal": ((-1, 2), -1, 2),
    "exponential": ((4,), 0.25, 0.25),
    "gamma": ((4, 0.5), 2, 1),
    "poisson": ((4,), 4, 2),
    "negative_binomial": ((2, 0.5), 2, 2),
    "generalized_negative_binomial": ((3, 2 / 3), 3, 3),
}


def distribution_cases(kind, parameters, mean, spread):
    def is_plausible(out, *inputs):
        out = out.astype("f8")
        return out.size == COUNT and abs(out.mean() - mean) < 0.12 * spread and abs(out.std() / spread - 1) < 0.15

    calls = {
        f"random_{kind}": (lambda F, x: getattr(F, f"random_{kind}")(*parameters, shape=COUNT), UNUSED),
        f"{kind}_like": (lambda F, x: getattr(F.random, f"{kind}_like")(x, *parameters), (Fixed(np.zeros(COUNT)),)),
        f"sample_{kind}": (
            lambda F, *arrays: getattr(F, f"sample_{kind}")(*arrays, shape=COUNT // 2),
            tuple(Fixed([value] * 2) for value in parameters),
        ),
    }
    return [Case(name, call, inputs, is_plausible, random=True) for name, (call, inputs) in calls.items()]


def is_shuffled(out, x):
    return sorted(map(tuple, out)) == sorted(map(tuple, x)) and not np.array_equal(out, x)


CASES = [
    *[case for kind, facts in DISTRIBUTIONS.items() for case in distribution_cases(kind, *facts)],
    Case(
        "randint",
        lambda F, x: F.random.randint(-2, 3, 200),
        UNUSED,
        lambda out, x: out.dtype == "int32" and set(out) == set(range(-2, 3)),
        random=True,
    ),
    Case(
        "multinomial",
        lambda F, p: F.random.multinomial(p, 100),
        (Fixed([[0.5, 0, 0.5], [0, 1, 0]]),),
        lambda out, p: list(map(set, out)) == [{0, 2}, {1}],
        random=True,
    ),
    Case(
        "shuffle",
        lambda F, x: F.random.shuffle(x),
        (Fixed(np.arange(40).reshape(20, 2)),),
        is_shuffled,
        sparse={(C,): C},
        random=True,
    ),
]
