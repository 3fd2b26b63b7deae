"""Seldom used operators of several families, which `nd`, `sym` and their `contrib` import on first use."""

from nbtensor.operators.elementwise.quadratic import quadratic
from nbtensor.operators.lookup.coordinates import (
    edge_id,
    fill_element_0index,
    index_array,
    onehot_encode,
    ravel_multi_index,
    unravel_index,
)
from nbtensor.operators.random.densities import (
    random_pdf_dirichlet,
    random_pdf_exponential,
    random_pdf_gamma,
    random_pdf_generalized_negative_binomial,
    random_pdf_negative_binomial,
    random_pdf_normal,
    random_pdf_poisson,
    random_pdf_uniform,
)
from nbtensor.operators.reductions.closeness import allclose
from nbtensor.operators.reductions.histograms import histogram
from nbtensor.operators.sequence.hawkes import hawkesll

__all__ = [
    "allclose", "edge_id", "fill_element_0index", "hawkesll", "histogram", "index_array", "onehot_encode", "quadratic",
    "random_pdf_dirichlet", "random_pdf_exponential", "random_pdf_gamma", "random_pdf_generalized_negative_binomial",
    "random_pdf_negative_binomial", "random_pdf_normal", "random_pdf_poisson", "random_pdf_uniform",
    "ravel_multi_index", "unravel_index",
]  # fmt: skip
