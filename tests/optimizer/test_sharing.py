"""One optimizer or schedule with several users, and what is freed when a user is deleted."""

import copy
import gc
import weakref

import pytest

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.lr_scheduler import FactorScheduler, MultiFactorScheduler
from optimizer_cases import OPTIMIZERS, arrays_in, optimizer


def parameter(**options):
    param = gluon.Parameter(shape=(1, 1), init="ones", **options)
    param.initialize()
    return param


def step(param, trainer, batch_size=1):
    with mx.autograd.record():
        loss = param.data().square().sum()
    loss.backward()
    trainer.step(batch_size)
    return param.data().asscalar()


@pytest.mark.parametrize("schedule", [lambda: FactorScheduler(2, 0.5), lambda: MultiFactorScheduler([1, 3], 0.5)])
@pytest.mark.parametrize("case", [case for case in OPTIMIZERS if case != "sgld"])
def test_trainers_that_share_an_optimizer_step_as_if_each_had_its_own(case, schedule):
    def train(is_shared):
        optimizers = [optimizer(case, learning_rate=0.1, wd=0.1, lr_scheduler=schedule()) for _ in range(2)]
        params = [parameter(), parameter(lr_mult=0.5, wd_mult=3)]
        trainers = [gluon.Trainer([params[k]], optimizers[0 if is_shared else k]) for k in range(2)]
        values = [step(params[k], trainers[k], 2 + k) for k in (0, 0, 0, 0, 1, 0, 1, 1, 1)]
        return [*values, *[trainer.learning_rate for trainer in trainers]]

    assert train(True) == pytest.approx(train(False), rel=1e-6)


def test_a_later_user_goes_on_with_the_schedule_but_inherits_nothing_else():
    shared = mx.optimizer.Adam(0.25, lr_scheduler=FactorScheduler(2, 0.5))
    first = parameter(lr_mult=0.0)
    trainer = gluon.Trainer([first], shared)
    for _ in range(2):
        step(first, trainer, 64)
    store, value = mx.kv.create(), nd.zeros(1)
    store.init(0, value)
    store.set_optimizer(shared)
    store.pushpull(0, nd.ones(1), value)
    assert value.asscalar() == pytest.approx(-0.125, rel=1e-5)  # a first step of Adam has the size of the rate
    assert step(first, trainer) == 1


def test_a_second_trainer_does_not_divide_by_the_batch_size_of_the_first():
    shared, params = mx.optimizer.SGD(learning_rate=1, rescale_grad=0.5), [parameter(), parameter()]
    assert [step(param, gluon.Trainer([param], shared), 4) for param in params] == [0.75, 0.75]


def test_each_trainer_saves_its_own_counts(tmp_path):
    shared, params = mx.optimizer.Adam(0.1), [parameter(), parameter()]
    trainers = [gluon.Trainer([param], shared) for param in params]
    for k in (0, 1, 1, 1):
        step(params[k], trainers[k])
    trainers[0].save_states(tmp_path / "states")
    resumed = copy.deepcopy(params[0])
    other = gluon.Trainer([resumed], "adam")
    other.load_states(tmp_path / "states")
    assert other.optimizer.num_update == 1 and step(resumed, other) == step(params[0], trainers[0])


def test_a_copy_of_a_trainer_keeps_the_multipliers_and_a_copy_of_its_optimizer_has_no_model():
    param = parameter(lr_mult=0.25)
    trainer = gluon.Trainer([param], "sgd", {"learning_rate": 1})
    assert step(*copy.deepcopy((param, trainer))) == 0.5
    copied = {}
    copy.deepcopy(trainer.optimizer, copied)
    assert id(param) not in copied


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("case", ["adam", "lamb", "lbsgd sums"])
def test_a_deleted_trainer_frees_the_model_even_if_the_optimizer_lives_on(case, no_cycle_collector):
    params, kept = gluon.ParameterDict(), optimizer(case, lr_scheduler=FactorScheduler(1), multi_precision=True)
    param = params.get("weight", shape=(1, 1), dtype="float16")
    params.initialize()
    trainer = gluon.Trainer(params, kept)
    step(param, trainer)
    watched = list(map(weakref.ref, (param.data(), param.grad(), *arrays_in(trainer._updater.states[0]))))
    del params, param, trainer
    assert [reference() for reference in watched] == [None] * len(watched)


def test_a_deleted_store_frees_its_values_and_states(no_cycle_collector):
    store = mx.kv.create()
    store.init(0, nd.ones(2))
    store.set_optimizer(mx.optimizer.Adam())
    store.push(0, nd.ones(2))
    watched = list(map(weakref.ref, (store._values[0], store._updater.optimizer, *store._updater.states[0])))
    del store
    assert [reference() for reference in watched] == [None] * 4


def test_modules_that_share_an_optimizer_find_multipliers_under_their_own_names():
    shared, modules = mx.optimizer.SGD(learning_rate=1), []
    shared.set_lr_mult({"b_weight": 0.25})
    for name in ("a_weight", "b_weight"):
        module = mx.mod.Module(mx.sym.MakeLoss(mx.sym.var("data") * mx.sym.var(name, shape=(1,))), label_names=None)
        module.bind([("data", (1,))])
        module.init_params(mx.init.Zero())
        module.init_optimizer(optimizer=shared)
        modules.append(module)
    for module in modules:
        module.forward_backward(mx.io.DataBatch([nd.ones(1)]))
        module.update()
    assert [value.asscalar() for module in modules for value in module.get_params()[0].values()] == [-1, -0.25]
