"""The layers' arguments, results and copies, against PyTorch's own layers. (A folder `torch` would shadow PyTorch.)"""

import copy
import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtensor as mx

torch = pytest.importorskip("torch")
from nbtensor.torch import Embedding, EmbeddingBag, terms  # noqa: E402

pytestmark = pytest.mark.slow
close, tensor = torch.testing.assert_close, torch.tensor
ROWS, WIDTH, RATE = 9, 4, 0.1
IDS = tensor([[1, 2, 1], [7, 0, 2]])


def pair(kind, **options):
    """Our layer and PyTorch's, with equal tables. Plain SGD shows any error in a gradient."""
    ours = kind(ROWS, WIDTH, "sgd", {"learning_rate": RATE}, **options)
    theirs = getattr(torch.nn, kind.__name__)(ROWS, WIDTH, **options)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def train(layer, ids=IDS):
    layer(ids).sin().sum().backward()
    return layer.weight.detach().clone()


def strided(values, dtype):
    return tensor(values, dtype=dtype).repeat_interleave(2)[::2]


bags = st.lists(st.lists(st.integers(0, ROWS - 1), max_size=5), min_size=1, max_size=4)


@settings(max_examples=80)
@given(
    st.lists(bags, min_size=1, max_size=3),
    st.sampled_from(["sum", "mean", "weighted"]),
    st.sampled_from([None, 0, -2]),
    st.booleans(),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_bags_give_and_learn_what_pytorchs_do(calls, mode, padding, has_last, dtype):
    options = {"mode": "mean" if mode == "mean" else "sum", "padding_idx": padding, "include_last_offset": has_last}
    results = []
    for layer in (layers := pair(EmbeddingBag, **options)):
        torch.manual_seed(0)
        outputs, factors = [], []
        for call in calls:
            ids, offsets = [x for bag in call for x in bag], np.cumsum([0, *map(len, call)]).tolist()
            factors.append(torch.rand(len(ids), requires_grad=True) if mode == "weighted" else None)
            outputs.append(layer(strided(ids, dtype), strided(offsets[: len(call) + has_last], dtype), factors[-1]))
        torch.cat(outputs).T.sin().sum().backward()
        results.append([outputs, [x.grad for x in factors if x is not None]])
    close(*results)
    close(layers[0].weight, layers[1].weight - RATE * layers[1].weight.grad)


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0, 3), (2, 3, 2), (70_000,)])
def test_embedding_takes_ids_of_any_shape_and_an_expanded_gradient(shape):
    (ours, theirs), ids = pair(Embedding, padding_idx=-1), torch.randint(ROWS, shape)
    for layer in (ours, theirs):
        layer.weight.data[-1] = 3  # the padding's row is read, but never stepped
    close(ours(ids), theirs(ids))
    (ours(ids).mul_(2).sum() + theirs(ids).mul_(2).sum()).backward()
    close(ours.weight, theirs.weight - RATE * theirs.weight.grad)


def test_bags_without_ids_and_ids_without_bags():
    layer, none = pair(EmbeddingBag, mode="sum", include_last_offset=True)[0], torch.zeros(0, dtype=torch.int64)
    before, factors = layer.weight.detach().clone(), torch.ones(3, requires_grad=True)
    outputs = layer(none.view(2, 0)), layer(none.view(0, 3)), layer(IDS[1], tensor([0]))
    assert [len(out) for out in outputs] == [2, 0, 0] and not outputs[0].any()
    torch.cat(outputs).sum().backward()
    assert torch.equal(layer.weight, before)
    layer(IDS[1], tensor([0, 1]), factors).sum().backward()
    assert (layer.weight != before).any(1).nonzero().tolist() == [[7]]
    close(factors.grad, tensor([before[7].sum(), 0, 0]))


def test_batches_of_new_sizes_need_no_new_recording():
    layer = pair(EmbeddingBag)[0]
    train(layer)
    before = [cache.cache_info().misses for cache in (terms._pooling, terms.fused_update)]
    for size in range(1, 30):
        train(layer, torch.randint(ROWS, (size, 30 - size)))
    assert [cache.cache_info().misses for cache in (terms._pooling, terms.fused_update)] == before


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
@pytest.mark.parametrize("dtype", [None, torch.float64, torch.bfloat16])
def test_a_seed_gives_pytorchs_table(kind, dtype):
    results = []
    for make in (kind, getattr(torch.nn, kind.__name__)):
        torch.manual_seed(3)
        results.append([make(num_embeddings=99, embedding_dim=5, padding_idx=-3, dtype=dtype).state_dict()])
        results[-1].append(torch.rand(1))
    close(*results, rtol=0, atol=0)


def test_a_pretrained_table_is_shared_and_frozen_unless_asked():
    values = torch.ones(ROWS, WIDTH)
    assert not Embedding.from_pretrained(values)(IDS).requires_grad
    layer = EmbeddingBag.from_pretrained(values, False, optimizer="sgd", mode="sum")
    layer(IDS).sum().backward()
    close(values[:3, 0], tensor([0.99, 0.98, 0.98]))


@pytest.mark.parametrize(
    "replace",
    [
        lambda layer, values: layer.load_state_dict({"weight": values}),
        lambda layer, values: layer.load_state_dict({"weight": values}, assign=True),
        lambda layer, values: setattr(layer.weight, "data", values.T.contiguous().T),
        lambda layer, values: layer.share_memory().weight.data.copy_(values),
        lambda layer, values: layer.to("meta").to_empty(device="cpu").weight.data.copy_(values),
    ],
)
def test_a_table_whose_memory_is_replaced_trains_on(replace):
    ours, theirs = pair(Embedding)
    train(ours)
    replace(ours, train(theirs))
    close(train(ours), theirs.weight - RATE * theirs.weight.grad)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float64, {}), (torch.float16, {}), (torch.bfloat16, {}), (torch.float16, {"multi_precision": True})],
)
def test_a_cast_keeps_the_optimizers_state(dtype, options):
    torch.manual_seed(0)
    plain = Embedding(ROWS, WIDTH, "adagrad", {"learning_rate": 0.5, **options})
    (100 * plain(IDS)).sum().backward()  # so much history that later steps are small
    cast = copy.deepcopy(plain)
    for now in (dtype, torch.float32):
        assert cast.to(now)(IDS).dtype == now
        close(train(cast).float(), train(plain), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_steps_of_a_half_table_are_not_lost(dtype):
    layer = Embedding(1000, WIDTH, "adagrad", {"learning_rate": 1e-4}, dtype=dtype)
    torch.nn.init.ones_(layer.weight)
    layer(torch.arange(1000)).sum().backward()
    assert 1 - layer.weight.double().mean().item() == pytest.approx(1e-4, rel=0.3)


def test_half_bags_are_summed_in_float32():
    layer = EmbeddingBag.from_pretrained(torch.full((ROWS, WIDTH), 6e4, dtype=torch.float16))
    close(layer(IDS), layer.weight[:2])


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def resumed(layer):
    saved, fresh = saved_and_loaded([layer.state_dict(), layer.get_optimizer_state()]), Embedding(ROWS, WIDTH, "adam")
    fresh.load_state_dict(saved[0])
    fresh.set_optimizer_state(saved[1])
    return fresh


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: saved_and_loaded(x, weights_only=False),
        resumed,
    ],
)
def test_a_copy_goes_on_alone_as_the_original_would(duplicate):
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.5)
    layer = Embedding(ROWS, WIDTH, "adam", {"learning_rate": 0.3, "lr_scheduler": schedule})
    before, twin = train(layer), duplicate(layer)
    steps = [train(twin), train(twin)]
    assert torch.equal(layer.weight, before)
    close([train(layer), train(layer)], steps, rtol=0, atol=0)


def test_state_for_another_table_or_optimizer_is_refused():
    train(layer := Embedding(ROWS, WIDTH, "adam"))
    for other, words in [(Embedding(ROWS + 1, WIDTH, "adam"), "shape"), (Embedding(ROWS, WIDTH), "Adam, not AdaGrad")]:
        with pytest.raises(ValueError, match=words):
            other.set_optimizer_state(layer.get_optimizer_state())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_norm": 1}, "max_norm"),
        ({"scale_grad_by_freq": True}, "scale_grad_by_freq"),
        ({"mode": "max"}, "mode"),
        ({"device": "cuda"}, "CPU"),
        ({"dtype": torch.int64}, "dtype"),
        ({"padding_idx": ROWS}, "padding_idx"),
        ({"_weight": torch.ones(2, 2)}, "shape"),
        ({"optimizer": 0}, "padding_idx"),
        ({"optimizer": "nonsense"}, "nonsense"),
        ({"optimizer": mx.optimizer.SGD(), "optimizer_params": {"wd": 1}}, "optimizer_params"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(options, words):
    with pytest.raises(mx.MXNetError, match=words):
        EmbeddingBag(ROWS, WIDTH, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ([tensor([[0, ROWS]])], IndexError, "id 9"),
        ([tensor([[-1]], dtype=torch.int32)], IndexError, "id -1"),
        ([IDS.float()], TypeError, "float32"),
        ([IDS.tolist()], TypeError, "list"),
        ([IDS.to("meta")], ValueError, "CPU"),
        ([IDS[0]], ValueError, "no offsets"),
        ([IDS, tensor([0])], ValueError, "two axes"),
        *[([IDS[0], tensor(offsets)], ValueError, "offsets must") for offsets in ([1], [0, 2, 1], [0, 4])],
        ([IDS, None, torch.ones(6)], ValueError, "shape of input"),
    ],
)
def test_bad_input_is_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        EmbeddingBag(ROWS, WIDTH, mode="sum")(*arguments)
