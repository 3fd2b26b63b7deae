"""Every optimizer, with each set of options that gives it another rule or another kind of state."""

import nbtensor as mx

PLAIN = "sgd adam adamw adagrad groupadagrad ftrl rmsprop adadelta adamax nadam ftml lamb signum sgld dcasgd lbsgd"
OPTIMIZERS = {name: (name, {}) for name in PLAIN.split()} | {
    "momentum": ("sgd", {"momentum": 0.9}),
    "nag": ("nag", {"momentum": 0.9}),
    "centered": ("rmsprop", {"centered": True}),
    "sign": ("signum", {"momentum": 0}),
    "dcasgd momentum": ("dcasgd", {"momentum": 0.9}),
    "lars": ("lars", {"momentum": 0.9, "eta": 0.5}),
    "lbsgd sums": ("lbsgd", {"momentum": 0.9, "batch_scale": 2}),
}


def optimizer(case, **more):
    name, options = OPTIMIZERS[case]
    return mx.optimizer.create(name, **options, **more)


def updater(case, **more):
    mx.random.seed(0)  # for the noise of SGLD
    return mx.optimizer.get_updater(optimizer(case, **more))


def arrays_in(state):
    if isinstance(state, tuple | list):
        return [array for item in state for array in arrays_in(item)]
    return [] if state is None else [state]
