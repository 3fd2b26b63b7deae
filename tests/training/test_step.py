import numpy as np
import pytest

import nbtensor as mx
from interruption import interrupted_everywhere
from nbtensor import autograd, nd
from nbtensor.core.writes import last_write
from nbtensor.training.step import sum_over_contexts, take_step

CONTEXTS = [mx.cpu(0), mx.cpu(1), mx.cpu(2)]


def sgd():
    return mx.optimizer.get_updater(mx.optimizer.SGD(learning_rate=0.5))


def subtract_half(key, grad, weight):
    weight -= 0.5 * grad


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("make_rule", [sgd, lambda: subtract_half])
def test_gradients_are_summed_and_replicas_follow(stype, make_rule):
    rng = np.random.default_rng(0)
    start, terms = rng.normal(size=(5, 2)).astype("f4"), rng.normal(size=(2, 5, 2)).astype("f4")
    terms[:, 1] = terms[0, 3] = 0
    weights = {"w": [nd.array(start, ctx) for ctx in CONTEXTS]}
    gradients = {"w": [nd.array(term, ctx).tostype(stype) for term, ctx in zip(terms, CONTEXTS[1:], strict=True)]}
    with autograd.record():
        take_step(make_rule(), gradients, weights.get)
    for weight in weights["w"]:
        np.testing.assert_allclose(weight.asnumpy(), start - 0.5 * terms.sum(0), rtol=1e-6)


def test_the_caller_says_how_to_sum_and_so_which_weights_move():
    weights = {key: [nd.zeros(2)] for key in "abc"}
    take_step(sgd(), {"a": [nd.ones(2)]}, weights.get, lambda own: sum_over_contexts(own) | {"b": nd.full(2, 4)})
    assert [weights[key][0].asnumpy().tolist() for key in "abc"] == [[-0.5, -0.5], [-2, -2], [0, 0]]


def test_one_bad_gradient_changes_no_weight():
    weights = {key: [nd.zeros(2)] for key in "ab"}
    with pytest.raises(mx.MXNetError, match="cannot update the weight 'b'"):
        take_step(sgd(), {"a": [nd.ones(2)], "b": [nd.ones(3)]}, weights.get)
    assert not weights["a"][0].asnumpy().any() and not last_write(weights["a"][0])


def test_a_large_state_that_was_being_read_from_its_file_survives_an_interruption(tmp_path):
    def prepare():
        step = mx.optimizer.get_updater(mx.optimizer.AdaGrad())
        return lambda: step._load(tmp_path / "states"), step

    saved, grad = prepare()[1], nd.ones(1 << 15)
    saved(0, grad, grad.copy())
    saved._save(tmp_path / "states")
    seen = set()
    for step in interrupted_everywhere(prepare, MemoryError):
        step.set_states(step.get_states())
        step(0, grad, grad.copy())
        seen.update(np.unique(step.states[0].asnumpy()).tolist())
    assert seen == {1, 2}
