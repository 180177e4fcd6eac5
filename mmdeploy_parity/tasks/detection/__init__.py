"""The detectors of mmdet, judged on their boxes, scores, labels and masks."""
