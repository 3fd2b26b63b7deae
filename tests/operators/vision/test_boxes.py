"""Operators on boxes against plain loops, with ties, and on inputs that a diverged network would give."""

import json

import numpy as np
import pytest

import detection_reference as reference
import nbtensor as mx
from nbtensor import autograd, nd, sym

every_seed = pytest.mark.parametrize("seed", range(6))
QUARTERS = [[[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1], [0, 0.5, 0.5, 1], [0.5, 0, 1, 0.5]]]


def boxes(rng, *shape):
    """On a coarse grid, so that overlaps tie and meet thresholds exactly."""
    starts = rng.integers(0, 6, (*shape, 2))
    return np.concatenate([starts, starts + rng.integers(1, 5, (*shape, 2))], -1) / 8


def call(name, *inputs, **options):
    out = getattr(nd.contrib, name)(*map(nd.array, inputs), **options)
    return [part.asnumpy() for part in out] if isinstance(out, list) else out.asnumpy()


@every_seed
def test_nms_keeps_the_order_of_ties(seed):
    rng = np.random.default_rng(seed)
    size = (2, 2, 45, 1)
    x = np.concatenate([rng.integers(-1, 3, size), rng.integers(-1, 5, size), boxes(rng, *size[:3]), np.ones(size)], -1)
    x[..., -1] = np.arange(45)
    options = {"overlap_thresh": [0.5, 0.25][seed % 2], "id_index": [0, 0, -1][seed % 3], "background_id": seed % 2}
    options |= {"valid_thresh": seed % 2, "force_suppress": seed > 2} | ({"topk": 20} if seed % 4 else {})
    want = [[reference.nms(rows, **options) for rows in images] for images in x]
    np.testing.assert_array_equal(call("box_nms", x, **options), want)


def test_a_box_with_nan_neither_suppresses_nor_is_suppressed():
    x = [
        [0, 4, np.nan, 1, 2, 2],
        [0, 3, 1, 1, 2, 2],
        [0, 2, 1, np.nan, 2, 2],
        [0, 1, 1, 1, 2, 2],
        [0, np.nan, 9, 9, 1, 1],
    ]
    assert call("box_nms", x, in_format="center", out_format="center")[:, 1].tolist() == [4, 3, 2, -1, -1]


def test_nms_converts_every_survivor_and_its_gradient():
    x = nd.array([[0, 1, -1, 0, 3, 2], [0, 2, -1, 0, 3, 2], [0, 0, 5, 5, 6, 6]])
    x.attach_grad()
    with autograd.record():
        out = nd.contrib.box_non_maximum_suppression(x, out_format="center")
    out.backward(nd.arange(1, 19).reshape(3, 6))
    assert out.asnumpy().tolist() == [[0, 2, 1, 1, 4, 2], [-1] * 6, [-1] * 6]
    assert x.grad.asnumpy().tolist() == [[0] * 6, [1, 2, -3.5, -4, 6.5, 8], [0] * 6]
    assert call("box_nms", out.asnumpy(), in_format="center")[0].tolist() == [0, 2, -1, 0, 3, 2]
    assert call("box_nms", x.asnumpy(), topk=0).tolist() == x.asnumpy().tolist()


@pytest.mark.parametrize("counts", [(3, 200), (200, 190)])
def test_iou_in_both_formats(counts):
    rng = np.random.default_rng(0)
    a, b = (boxes(rng, count) for count in counts)
    a[0], b[0], b[1] = 0, 0, [1, 1, 0, 0]
    want = reference.ious(a, b)
    np.testing.assert_allclose(call("box_iou", a[None], b.reshape(2, -1, 4)), want.reshape(1, len(a), 2, -1), 1e-6)
    centres = [list(map(reference.centre, part)) for part in (a, b)]
    np.testing.assert_allclose(call("box_iou", *centres, format="center"), want, 1e-6)


@every_seed
def test_matching_takes_the_first_of_equal_scores(seed):
    scores = np.random.default_rng(seed).integers(0, 2 + 9 * (seed % 2), (2, 40, 30))
    topk, sign = [None, 3][seed // 3], [1, 1, -1][seed % 3]
    got = call("bipartite_matching", sign * scores, threshold=0, is_ascend=sign < 0, topk=topk or -1)
    for at, matrix in enumerate(scores):
        np.testing.assert_equal([part[at] for part in got], reference.matching(matrix, 0, topk))


def test_matching_skips_nan_and_rounds_no_position():
    np.testing.assert_equal(call("bipartite_matching", [[np.nan, 5], [3, 2]], threshold=0), [[1, 0], [1, 0]])
    scores = nd.one_hot(nd.array([2049]), 2050, dtype="float16")
    assert nd.contrib.bipartite_matching(scores, threshold=0)[0].item() == 2049


def test_decoding_undoes_encoding_and_clips_sizes():
    rng = np.random.default_rng(0)
    anchors, refs, matches = boxes(rng, 2, 9), boxes(rng, 2, 3), rng.integers(0, 3, (2, 9))
    offsets, _ = call("box_encode", np.ones((2, 9)), matches, anchors, refs, np.zeros(4), [1, 2, 3, 4])
    got = call("box_decode", offsets, anchors, std1=2, std2=3, std3=4, format="corner")
    np.testing.assert_allclose(got, refs[[[0], [1]], matches], atol=1e-6)
    np.testing.assert_allclose(
        call("box_decode", [[[0, 0, 9, 0]]], [[[0, 0, 2, 2]]], clip=np.log(3)), [[[-3, -1, 3, 1]]], 1e-6
    )


def test_priors_follow_steps_and_offsets():
    got = call("MultiBoxPrior", np.ones((1, 1, 2, 1)), sizes=0.25, steps=(0.5, 0.25), offsets=(0, 1), clip=True)
    assert got.tolist() == [[[0, 0, 0.5, 0.125], [0, 0.375, 0.5, 0.625]]]


@pytest.mark.parametrize(("ratio", "least"), [(-1, 0), (1.5, 0), (1, 30), (1e30, 0)])
def test_targets_and_hard_negatives(ratio, least):
    rng = np.random.default_rng(least)
    anchors, scores = boxes(rng, 80), rng.normal(size=(3, 4, 7))[..., rng.integers(0, 7, 80)]
    labels = np.concatenate([rng.integers(0, 3, (3, 4, 1)), boxes(rng, 3, 4)], -1)
    labels[1, 2], labels[2] = -1, -1
    got = call("MultiBoxTarget", [anchors], labels, scores, negative_mining_ratio=ratio, minimum_negative_samples=least)
    for image, count in enumerate((4, 2)):
        want = reference.targets(anchors, labels[image, :count], scores[image], ratio, least)
        for part, expected in zip(got, want, strict=True):
            np.testing.assert_allclose(part[image], expected, atol=1e-5)
    assert not got[1][2].any() and (got[2][2] == -1).all()


@every_seed
def test_detections_drop_an_overlap_that_equals_the_threshold(seed):
    rng = np.random.default_rng(seed)
    anchors, scores, offsets = boxes(rng, 50), rng.integers(0, 5, (2, 3, 50)) / 4, np.zeros((2, 200))
    want = [reference.detections(*parts, anchors, 0.5) for parts in zip(scores, offsets, strict=True)]
    np.testing.assert_array_equal(call("MultiBoxDetection", scores, offsets, [anchors], threshold=0.5), want)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, [[0, 8], [0, 7], [0, 6], [0, 1]]),
        ({"background_id": 1}, [[0, 9], [0, 4], [0, 3], [0, 2]]),
        ({"background_id": -1}, [[0, 9], [1, 8], [1, 7], [1, 6]]),
        ({"nms_topk": 2}, [[0, 8], [0, 7], [-1, 8], [-1, 7]]),
        ({"nms_threshold": 0, "threshold": 2}, [[0, 6], [0, 8], [0, 7], [-1, -1]]),
    ],
)
def test_options_of_detections(options, want):
    got = call("MultiBoxDetection", [[[9, 2, 3, 4], [1, 6, 8, 7]]], np.zeros((1, 16)), QUARTERS, **options)
    assert got[0, :, :2].tolist() == want


@every_seed
def test_proposals(seed):
    rng = np.random.default_rng(seed)
    scores, offsets, info = rng.integers(0, 9, (1, 2, 5, 6)), rng.normal(0, 0.1, (1, 4, 5, 6)), [[80, 100, 1]]
    options = {"rpn_post_nms_top_n": 5 + 7 * seed, "rpn_min_size": 0, "scales": 5, "ratios": 1, "output_score": True}
    regions, found = call("Proposal", scores, offsets, info, **options)
    want = reference.proposals(scores[0], offsets[0], info[0], 80, len(regions))
    np.testing.assert_allclose(np.hstack([regions[:, 1:], found]), want, atol=1e-4)


def test_small_proposals_and_those_on_padding_come_last():
    offsets = np.zeros((1, 4, 1, 3))
    offsets[0, 2, 0, 0] = -12
    options = {"scales": 1, "ratios": 1, "rpn_post_nms_top_n": 3, "iou_loss": True, "output_score": True}
    regions, found = call("Proposal", np.ones((1, 2, 1, 3)), offsets, [[16, 47, 1]], rpn_min_size=8, **options)
    assert regions.tolist() == [[0, 16, 0, 31, 15], [0, -4, -4, 7, 19], [0, 32, 0, 46, 15]]
    assert found.ravel().tolist() == [1, -1, -1]


SHAPES = {
    "box_nms": [(2, 9, 6)],
    "box_iou": [(2, 3, 4), (5, 4)],
    "box_decode": [(2, 3, 4), (1, 3, 4)],
    "MultiBoxDetection": [(2, 3, 9), (2, 36), (1, 9, 4)],
    "MultiBoxTarget": [(1, 9, 4), (2, 3, 5), (2, 3, 9)],
    "MultiProposal": [(2, 24, 2, 2), (2, 48, 2, 2), (2, 3)],
}


@pytest.mark.parametrize("name", SHAPES)
def test_wild_predictions_and_empty_batches_give_a_result(name):
    rng, shapes = np.random.default_rng(0), SHAPES[name]
    options = {"negative_mining_ratio": 3} if name == "MultiBoxTarget" else {}
    wild = [rng.choice([np.nan, np.inf, -np.inf, 3e38, -3e38, 0, 1, 2], shape) for shape in shapes]
    inputs = [np.ones(x.shape) if x.shape in ((2, 3, 5), (2, 3)) else x for x in wild]
    for given in (inputs, [x[:0] if len(x) == 2 else x for x in inputs]):
        out = getattr(nd.contrib, name)(*map(nd.array, given), **options)
        first = out[0] if isinstance(out, list) else out
        assert len(first) == len(given[name == "MultiBoxTarget"]) * (300 if name == "MultiProposal" else 1)


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "box_nms"])
def test_targets_and_detections_are_constants(name):
    inputs = [nd.random.uniform(0.1, 1, shape) for shape in SHAPES[name]]
    for x in inputs:
        x.attach_grad()
        x.grad[:] = 1
    with autograd.record():
        out = getattr(nd.contrib, name)(*inputs)
    autograd.backward(out)
    assert not any(x.grad.asnumpy().any() for x in inputs)


ONE = np.ones


@pytest.mark.parametrize(
    ("name", "inputs", "options", "message"),
    [
        ("box_nms", [ONE((2, 5))], {}, "5 columns"),
        ("box_nms", [ONE((2, 6))], {"id_index": 1}, "different"),
        ("box_nms", [ONE(6)], {}, "boxes, columns"),
        ("box_iou", [ONE((2, 4)), ONE((2, 5))], {}, r"\(2, 5\)"),
        ("box_iou", [ONE((2, 4))] * 2, {"format": "centre"}, "format"),
        ("bipartite_matching", [ONE((2, 2))], {}, "threshold"),
        ("box_encode", [[[1]], [[1]], ONE((1, 1, 4)), ONE((1, 1, 4)), ONE(4), ONE(4)], {}, "box 1 of only 1"),
        ("box_encode", [[[1]], [[np.nan]], ONE((1, 1, 4)), ONE((1, 1, 4)), ONE(4), ONE(4)], {}, "box nan"),
        ("box_decode", [ONE((1, 2, 4)), ONE((1, 3, 4))], {}, "anchors must"),
        ("MultiBoxPrior", [ONE((1, 1, 2, 2))], {"sizes": ()}, "one or more"),
        ("MultiBoxPrior", [ONE((1, 1, 2, 2))], {"steps": (1, -1)}, "both steps"),
        ("MultiBoxTarget", [QUARTERS, [[[0, 0, 0, 1, np.nan]]], ONE((1, 2, 4))], {}, "label of image 0"),
        ("MultiBoxTarget", [QUARTERS, ONE((1, 1, 4)), ONE((1, 2, 4))], {}, "four corners"),
        ("MultiBoxDetection", [ONE((1, 2, 4)), ONE((1, 16)), QUARTERS], {"background_id": 2}, "background_id"),
        ("Proposal", list(map(ONE, SHAPES["MultiProposal"])), {}, "use MultiProposal"),
        ("MultiProposal", list(map(ONE, SHAPES["MultiProposal"])), {"scales": 8}, r"\(batch, 6, height"),
        ("Proposal", [ONE((1, 24, 1, 1)), ONE((1, 48, 1, 1)), [[9, np.nan, 1]]], {}, "im_info"),
    ],
)
def test_bad_input_is_named(name, inputs, options, message):
    with pytest.raises(mx.MXNetError, match=f"{name}: .*{message}"):
        call(name, *inputs, **options)


def test_symbols_have_mxnets_names():
    with mx.name.NameManager():
        assert sym.contrib.box_nms().list_outputs() == ["box_nms0_output0"]
        assert sym.contrib.MultiBoxTarget()[1].list_outputs() == ["multiboxtarget0_loc_mask"]
        proposal = sym.contrib.Proposal(output_score=True)
    assert proposal.list_outputs() == ["proposal0_output", "proposal0_score"]
    shapes = proposal.infer_shape(proposal0_cls_prob=(1, 24, 5, 6))[:2]
    assert shapes == ([(1, 24, 5, 6), (1, 48, 5, 6), (1, 3)], [(300, 5), (300, 1)])


def test_a_graph_with_old_spellings_loads():
    priors = {"sizes": "[0.1,0.141]", "ratios": "(1,2,0.5)", "clip": "False", "steps": "(-1.0, -1.0)"}
    nodes = [
        {"op": "null", "name": "data", "inputs": []},
        {"op": "_contrib_MultiBoxPrior", "name": "anchors", "attr": priors, "inputs": [[0, 0]]},
        {"op": "Concat", "name": "rows", "attr": {"dim": "2", "num_args": "2"}, "inputs": [[1, 0], [1, 0]]},
        {"op": "_contrib_box_nms", "name": "nms", "attr": {"coord_start": "4", "topk": "3L"}, "inputs": [[2, 0]]},
    ]
    got = sym.load_json(json.dumps({"nodes": nodes, "heads": [[3, 0]]})).eval(data=nd.ones((1, 1, 2, 2)))[0]
    anchors = call("MultiBoxPrior", ONE((1, 1, 2, 2)), sizes=(0.1, 0.141), ratios=(1, 2, 0.5))
    np.testing.assert_array_equal(got.asnumpy(), call("box_nms", np.tile(anchors, 2), coord_start=4, topk=3))
    assert (got.asnumpy()[0, 0] > 0).all()
