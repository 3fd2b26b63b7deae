"""The seldom used optimizer steps, which are imported on first use."""

from nbtensor.operators.steps.adamw import adamw_update, mp_adamw_update, multi_adamw_update, multi_mp_adamw_update
from nbtensor.operators.steps.lamb import (
    lamb_update_phase1,
    lamb_update_phase2,
    mp_lamb_update_phase1,
    mp_lamb_update_phase2,
    multi_lamb_update,
    multi_mp_lamb_update,
)
from nbtensor.operators.steps.sgd import (
    mp_nag_mom_update,
    mp_sgd_mom_update,
    mp_sgd_update,
    multi_mp_sgd_mom_update,
    multi_mp_sgd_update,
    multi_sgd_mom_update,
    multi_sgd_update,
    preloaded_multi_mp_sgd_mom_update,
    preloaded_multi_mp_sgd_update,
    preloaded_multi_sgd_mom_update,
    preloaded_multi_sgd_update,
)
from nbtensor.operators.steps.single import ftml_update, signsgd_update, signum_update
from nbtensor.operators.steps.surveys import multi_lars, multi_sum_sq, reset_arrays

__all__ = [
    "adamw_update", "ftml_update", "lamb_update_phase1", "lamb_update_phase2", "mp_adamw_update",
    "mp_lamb_update_phase1", "mp_lamb_update_phase2", "mp_nag_mom_update", "mp_sgd_mom_update", "mp_sgd_update",
    "multi_adamw_update", "multi_lamb_update", "multi_lars", "multi_mp_adamw_update", "multi_mp_lamb_update",
    "multi_mp_sgd_mom_update", "multi_mp_sgd_update", "multi_sgd_mom_update", "multi_sgd_update", "multi_sum_sq",
    "preloaded_multi_mp_sgd_mom_update", "preloaded_multi_mp_sgd_update", "preloaded_multi_sgd_mom_update",
    "preloaded_multi_sgd_update", "reset_arrays", "signsgd_update", "signum_update",
]  # fmt: skip
