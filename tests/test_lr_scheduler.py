import pytest

from nbtensor.lr_scheduler import CosineScheduler, FactorScheduler, MultiFactorScheduler, PolyScheduler


@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (lambda: FactorScheduler(2, 0.5, 0.3, base_lr=1), [1, 1, 0.5, 0.5, 0.3, 0.3]),
        (lambda: MultiFactorScheduler([1, 4], 0.1, base_lr=1), [1, 0.1, 0.1, 0.1, 0.01, 0.01]),
        (lambda: PolyScheduler(4, 17, final_lr=1), [10, 5, 2, 1, 1]),
        (lambda: CosineScheduler(3, 4), [3, 1, 0, 0]),
        (lambda: PolyScheduler(5, 4, pwr=1, warmup_steps=3, warmup_begin_lr=1), [2, 3, 4, 2, 0]),
        (lambda: FactorScheduler(3, 0.5, 0, 4, 3, 1, "constant"), [1, 1, 4, 2]),
    ],
)
def test_rates_from_the_first_update_and_after_a_jump(make, rates):
    scheduler, updates = make(), range(1, len(rates) + 1)
    assert [scheduler(update) for update in updates] == pytest.approx(rates)
    assert [make()(update) for update in updates] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: FactorScheduler(0), "step"),
        (lambda: FactorScheduler(1, 2), "factor"),
        (lambda: MultiFactorScheduler([3, 3]), "rising"),
        (lambda: CosineScheduler(5, warmup_steps=5), "max_update"),
        (lambda: PolyScheduler(5, warmup_begin_lr=1), "warmup_begin_lr"),
        (lambda: PolyScheduler(5, warmup_mode="cubic"), "warmup_mode"),
    ],
)
def test_bad_settings(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
