"""Coordinates get no gradient by definition, so they are given in whole sixteenths, to which the calls round them."""

import numpy as np

import detection_reference as reference
from operator_table import Case, Fixed, Floats

ANCHORS = np.array([[0, 0, 4, 4], [1, 0, 5, 4], [4, 4, 8, 8], [0, 4, 3, 8], [5, 0, 8, 3]]) / 8
OBJECTS = np.array([[2, 0, 0, 0.5625, 0.5], [0, 0.625, 0.625, 0.875, 1]])
SCORES = np.array([[3, 1, 4, 1, 5], [9, 7, 6, 5, 0], [5, 2, 8, 11, 0]]) / 16
OFFSETS = np.arange(48).reshape(2, 4, 2, 3) % 7 / 16 - 0.25
MOVES = OFFSETS.ravel()[:20].reshape(1, 5, 4)
OBJECTNESS = np.arange(24).reshape(2, 2, 2, 3) * 7 % 24 / 16
INFO = [[32, 48, 1], [40, 50, 1]]
ROIS = [[0, 1, 0.5, 6, 4.5], [1, -3, 2, 3, 9], [-1, 0, 0, 1, 1]]
TURNED = [[0, 3, 2, 4, 3, 30], [1, 1, 3, 8, 2, -100]]
PROPOSING = {"rpn_post_nms_top_n": 7, "rpn_min_size": 0, "scales": (4,), "ratios": (1,)}


def sixteenths(values):
    return Fixed(16 * np.array(values))


def on_boxes(name, inputs, expected, **options):
    return Case(
        name,
        lambda F, *given: getattr(F.contrib, name)(*[F.round(x) / 16 for x in given], **options),
        tuple(map(sixteenths, inputs)),
        lambda *given: expected(*[x / 16 for x in given]),
    )


def on_regions(name, channels, rois, expected, label="", **options):
    def call(F, x, rois):
        return getattr(F if name == "ROIPooling" else F.contrib, name)(x, F.round(rois) / 16, **options)

    shared = {key: value for key, value in options.items() if key != "output_dim"}
    inputs = (2, channels, 3, 4), sixteenths(rois)
    return Case(name + label, call, inputs, lambda x, rois: expected(x, rois / 16, **shared))


def suppressed(F, scores, boxes):
    rows = F.concat(F.zeros_like(scores), scores, F.round(boxes) / 16, dim=1)
    return F.contrib.box_nms(rows, 0.5, topk=4, out_format="center")


def suppressed_with_numpy(scores, boxes):
    rows = reference.nms(np.hstack([0 * scores, scores, boxes / 16]), topk=4)
    return np.array([[*row[:2], *reference.centre(row[2:])] if row[0] == 0 else row for row in rows])


def encoded(samples, matches, anchors, refs, means, stds):
    masks = np.repeat(samples[..., None] > 0, 4, -1)
    offsets = [reference.encode(box, refs[0, int(at)]) for box, at in zip(anchors[0], matches[0], strict=True)]
    return [masks * (offsets - means) / stds, masks]


def priors(x):
    sides = [(0.5 * 2 / 3, 0.5), (0.25 * 2 / 3, 0.25), (2 / 3, 0.25)]
    pixels = np.ndindex(2, 3)
    return [[[reference.corners([(x + 0.5) / 3, (y + 0.5) / 2, *side]) for y, x in pixels for side in sides]]]


def proposals(scores, offsets, info):
    rows = [reference.proposals(*parts, 64, 7) for parts in zip(scores, offsets, info, strict=True)]
    return [np.vstack([np.c_[[at] * 7, own[:, :4]] for at, own in enumerate(rows)]), np.vstack(rows)[:, 4:]]


CASES = [
    Case("box_nms", suppressed, (Floats((5, 1), -0.5, 2), sixteenths(ANCHORS)), suppressed_with_numpy),
    on_boxes("box_iou", (ANCHORS, OBJECTS[:, 1:]), reference.ious),
    on_boxes("bipartite_matching", [SCORES], lambda x: reference.matching(x, 0.2), threshold=0.2),
    on_boxes(
        "box_encode",
        ([[1, 0, 1, -1, 1]], [[0, 0, 1, 1, 1]], [ANCHORS], [OBJECTS[:, 1:]], [0, 0.5, 0, 1], [1, 2, 0.5, 4]),
        encoded,
    ),
    on_boxes(
        "box_decode",
        (MOVES, [ANCHORS]),
        lambda x, anchors: np.array([list(map(reference.decode, anchors[0], x[0] * [1, 2, 1, 3]))]),
        **{"std1": 2, "std3": 3, "format": "corner"},
    ),
    on_boxes("MultiBoxPrior", [np.ones((1, 1, 2, 3))], priors, sizes=(0.5, 0.25), ratios=(1, 4)),
    on_boxes(
        "MultiBoxTarget",
        ([ANCHORS], [OBJECTS], [SCORES]),
        lambda *inputs: [part[None] for part in reference.targets(*[x[0] for x in inputs], ratio=0.5)],
        negative_mining_ratio=0.5,
    ),
    on_boxes(
        "MultiBoxDetection",
        ([SCORES], MOVES.reshape(1, 20), [ANCHORS]),
        lambda *inputs: reference.detections(*[x[0] for x in inputs])[None],
    ),
    on_boxes("Proposal", (OBJECTNESS[:1], OFFSETS[:1], INFO[:1]), lambda *x: proposals(*x)[0], **PROPOSING),
    on_boxes("MultiProposal", (OBJECTNESS, OFFSETS, INFO), proposals, output_score=True, **PROPOSING),
    on_regions("ROIPooling", 2, ROIS, reference.roi_pooling, pooled_size=(2, 2), spatial_scale=0.5),
    on_regions("ROIAlign", 2, ROIS, reference.roi_align, pooled_size=(1, 2), spatial_scale=0.5),
    on_regions(
        *("ROIAlign", 2, ROIS, reference.roi_align, "_sensitive"),
        **{"pooled_size": (2, 1), "spatial_scale": 0.5, "sample_ratio": 2, "position_sensitive": True, "aligned": True},
    ),
    on_regions("RROIAlign", 1, TURNED, reference.rotated_roi_align, pooled_size=(1, 2), spatial_scale=0.5),
    on_regions(
        *("PSROIPooling", 4, ROIS, reference.position_sensitive_pooling),
        **{"spatial_scale": 0.5, "output_dim": 1, "pooled_size": 2, "group_size": 2},
    ),
]
