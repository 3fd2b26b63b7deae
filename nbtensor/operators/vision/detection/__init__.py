"""The operators of object detectors: boxes, anchors, suppression and pooling over regions."""
