import functools

import pytest

from nbtensor import optimizer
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
    assert [scheduler(update) for update in updates] == pytest.approx(rates)  # also when it has gone past them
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


SCHEDULES = [
    functools.partial(FactorScheduler, 3, 0.5),
    functools.partial(MultiFactorScheduler, [3], 0.5),
    functools.partial(PolyScheduler, 6),
    functools.partial(CosineScheduler, 6),
]


def rates_of(schedule):
    return [schedule(update) for update in range(1, 8)]


@pytest.mark.parametrize("warmup_steps", [0, 2])
@pytest.mark.parametrize("make", SCHEDULES)
def test_a_rate_counts_whether_the_optimizer_or_the_schedule_is_given_it(make, warmup_steps):
    wanted = rates_of(make(base_lr=0.3, warmup_steps=warmup_steps))
    for name in optimizer.Optimizer.opt_registry:
        for own, scheduled in ((0.3, None), (None, 0.3), (0.3, 0.3)):
            schedule = make(base_lr=scheduled, warmup_steps=warmup_steps)
            assert rates_of(optimizer.create(name, learning_rate=own, lr_scheduler=schedule).lr_scheduler) == wanted


def test_without_any_rate_the_defaults_are_mxnets_and_an_assigned_one_counts():
    assigned = FactorScheduler(3)
    assigned.base_lr = 2
    schedules = [FactorScheduler(3), CosineScheduler(6), assigned]
    assert [optimizer.Adam(lr_scheduler=schedule).learning_rate for schedule in schedules] == [0.001, 0.01, 2]


def test_two_different_rates_are_refused_unless_mxnet_replaces_one_throughout():
    for schedule in (CosineScheduler(6, 0.3), PolyScheduler(6, 0.3), FactorScheduler(3, base_lr=0.3, warmup_steps=2)):
        with pytest.raises(ValueError, match=r"learning_rate is 0\.5, but the base_lr .* is 0\.3"):
            optimizer.SGD(learning_rate=0.5, lr_scheduler=schedule)
    assert optimizer.SGD(learning_rate=0.5, lr_scheduler=FactorScheduler(3, base_lr=0.3)).learning_rate == 0.5


@pytest.mark.parametrize("make", SCHEDULES)
def test_optimizers_that_share_a_schedule_keep_their_rates(make):
    shared = make()
    first = optimizer.SGD(learning_rate=1, lr_scheduler=shared)
    assert rates_of(shared) == rates_of(make(base_lr=1))
    second = optimizer.SGD(learning_rate=4, lr_scheduler=shared)
    assert [rates_of(each.lr_scheduler) for each in (first, second)] == [rates_of(make(base_lr=k)) for k in (1, 4)]


def test_a_function_decides_the_rate_alone():
    class Halving:
        base_lr = 8

        def __call__(self, update):
            return self.base_lr / 2**update

    for schedule in (lambda update: 8, Halving().__call__, functools.partial(max, 8)):
        assert optimizer.Adam(lr_scheduler=schedule).learning_rate == 8
        with pytest.raises(ValueError, match="leave learning_rate out"):
            optimizer.Adam(0.5, lr_scheduler=schedule)
    assert [optimizer.Adam(rate, lr_scheduler=Halving()).learning_rate for rate in (None, 0.5)] == [8, 0.5]
