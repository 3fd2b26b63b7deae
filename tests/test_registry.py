from unittest import mock

import pytest

import nbtensor as mx
from nbtensor import registry


@pytest.fixture
def shapes():
    """A new base class, and its functions to register, to alias and to create."""

    class Shape:
        def __init__(self, *args, **kwargs):
            self.given = args, kwargs

    makers = registry.get_register_func, registry.get_alias_func, registry.get_create_func
    return Shape, *[make(Shape, "shape") for make in makers]


def test_every_way_to_create(shapes):
    base, register, alias, create = shapes
    box = register(alias("Crate")(type("Box", (base,), {})))
    assert registry.get_registry(base) == {"box": box, "crate": box}
    config = {"shape": "box", "name": 1}
    descriptions = config, '{"shape": "crate", "name": 1}', '["BOX", {"name": 1}]'
    for made in (create("Box", name=1), create(**config), *map(create, descriptions)):
        assert type(made) is box and made.given == ((), {"name": 1}) and create(made) is made
    assert create("box", 2).given == ((2,), {}) and config == {"shape": "box", "name": 1}


def test_a_name_can_be_taken_over_only_by_registering(shapes):
    base, register, _, create = shapes
    register(base, "a")
    registry.get_registry(base).clear()
    with pytest.warns(UserWarning, match="replaces"):
        other = register(type("Other", (base,), {}), "A")
    assert type(create("a")) is other


def test_bad_input(shapes):
    base, register, alias, create = shapes
    for attempt in (lambda: register(int), lambda: alias(base), lambda: create(base(), 1), create):
        with pytest.raises(TypeError):
            attempt()
    for name in ("box", "[1]", '["box", 1]', "{", "{}"):
        with pytest.raises(ValueError, match=r"unknown shape|does not describe"):
            create(name)
    assert not registry.get_registry(base)


@pytest.mark.parametrize(
    ("package", "base", "name"),
    [
        (mx.init, mx.init.Initializer, "zeros"),
        (mx.metric, mx.metric.EvalMetric, "acc"),
        (mx.optimizer, mx.optimizer.Optimizer, "sgd"),
    ],
)
def test_our_own_classes_use_the_same_registries(package, base, name):
    known = registry.get_registry(base)[name]
    assert type(package.create(name)) is known
    with mock.patch.dict(registry.registered(base)):
        own = registry.get_register_func(base, "thing")(type("Own", (known,), {}))
        assert type(package.create("own")) is own
