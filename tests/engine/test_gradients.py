import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.operators.elementwise.binary import Binary


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_rule_must_give_a_gradient_for_each_input(count, monkeypatch):
    monkeypatch.setattr(Binary, "gradient", lambda self, step, grad, a, b: [grad] * count)
    x = nd.ones(2)
    x.attach_grad()
    with autograd.record():
        y = x * x
    with pytest.raises(mx.MXNetError, match=f"broadcast_mul gave {count} gradients for 2 inputs"):
        y.backward()
