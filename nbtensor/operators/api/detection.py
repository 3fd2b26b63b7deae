"""The operators of object detectors, which `on_demand` offers in `nd`, `sym` and their `contrib`."""

from nbtensor.operators.vision.detection.boxes import bipartite_matching, box_decode, box_encode, box_iou
from nbtensor.operators.vision.detection.multibox import multibox_detection as MultiBoxDetection
from nbtensor.operators.vision.detection.multibox import multibox_prior as MultiBoxPrior
from nbtensor.operators.vision.detection.multibox import multibox_target as MultiBoxTarget
from nbtensor.operators.vision.detection.proposals import multi_proposal as MultiProposal
from nbtensor.operators.vision.detection.proposals import proposal as Proposal
from nbtensor.operators.vision.detection.regions import position_sensitive_pooling as PSROIPooling
from nbtensor.operators.vision.detection.regions import roi_align as ROIAlign
from nbtensor.operators.vision.detection.regions import roi_pooling as ROIPooling
from nbtensor.operators.vision.detection.regions import rotated_roi_align as RROIAlign
from nbtensor.operators.vision.detection.suppression import box_nms
from nbtensor.operators.vision.detection.suppression import box_nms as box_non_maximum_suppression

__all__ = [
    "MultiBoxDetection", "MultiBoxPrior", "MultiBoxTarget", "MultiProposal", "PSROIPooling", "Proposal", "ROIAlign",
    "ROIPooling", "RROIAlign", "bipartite_matching", "box_decode", "box_encode", "box_iou", "box_nms",
    "box_non_maximum_suppression",
]  # fmt: skip
