import numpy as np
from scipy import special, stats

from operator_table import Case, Fixed, Floats

SAMPLES, POSITIVE, CHANCE = Floats((2, 3), 0.5, 3), Floats((2,), 1, 3), Floats((2,), 0.2, 0.8)
COUNTS = Fixed([[0, 1, 4], [2, 0, 3]], None)


def density(name, inputs, log_density, is_log):
    def reference(x, *parameters):
        logarithm = log_density(x, *[parameter[:, None] for parameter in parameters])
        return logarithm if is_log else np.exp(logarithm)

    return Case(f"pdf_{name}", lambda F, *x: getattr(F, f"random_pdf_{name}")(*x, is_log=is_log), inputs, reference)


def dirichlet(x, alpha):
    """SciPy's refuses the points off the simplex that finite differences visit."""
    return ((alpha - 1) * np.log(x)).sum(-1) + special.gammaln(alpha.sum(-1)) - special.gammaln(alpha).sum(-1)


CASES = [
    density("normal", ((2, 3), (2,), POSITIVE), stats.norm.logpdf, False),
    density("uniform", (SAMPLES, CHANCE, POSITIVE), lambda x, a, b: stats.uniform.logpdf(x, a, b - a), False),
    density("exponential", (SAMPLES, POSITIVE), lambda x, rate: stats.expon.logpdf(x, scale=1 / rate), True),
    density("gamma", (SAMPLES, POSITIVE, POSITIVE), lambda x, a, rate: stats.gamma.logpdf(x, a, scale=1 / rate), False),
    density("poisson", (COUNTS, POSITIVE), stats.poisson.logpmf, True),
    density("negative_binomial", (COUNTS, POSITIVE, CHANCE), stats.nbinom.logpmf, False),
    density(
        "generalized_negative_binomial",
        (COUNTS, POSITIVE, CHANCE),
        lambda x, mu, alpha: stats.nbinom.logpmf(x, 1 / alpha, 1 / (1 + mu * alpha)),
        True,
    ),
    density("dirichlet", (Floats((2, 2, 3), 0.1, 0.6), Floats((2, 3), 1, 3)), dirichlet, True),
]
