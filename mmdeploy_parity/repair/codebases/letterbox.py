"""``restore=dict(letterbox=True)``: the padding that a Pad step adds after Resize is cropped off the scores."""

from __future__ import annotations

from typing import Any


def mark_letterbox(scores: Any, data_samples: list) -> None:
    """Note the padding in each sample, where mmseg's post-processing looks for that of the data preprocessor."""
    for sample in data_samples:
        width, height = (round(edge * factor) for edge, factor in zip(sample.ori_shape[::-1], sample.scale_factor))
        sample.set_metainfo(dict(img_padding_size=(0, scores.shape[3] - width, 0, scores.shape[2] - height)))
