"""Find each image's size inside the padded tensor, and clip boxes to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from mmdeploy_parity.explain.causes.padding import MARK, padding_is_recognisable


def image_extent(preprocessor: Any, images: torch.Tensor) -> torch.Tensor:
    """Return ``(width, height, width, height)`` for each image, in the shape (batch, 1, 4).

    Where a black border would pass for padding, that is the tensor's own size, as in stock mmdeploy.
    """
    settings = {
        key: getattr(preprocessor, key, default) for key, default in (('pad_size_divisor', 1), ('pad_value', 0))
    }
    settings.update(
        {key: getattr(preprocessor, key).flatten().tolist() for key in ('mean', 'std') if hasattr(preprocessor, key)}
    )
    has_marked_padding = settings['pad_size_divisor'] > 1 and padding_is_recognisable(settings)

    def length(line: torch.Tensor) -> torch.Tensor:
        positions = torch.ones_like(line[:, 0]).cumsum(1)
        if has_marked_padding:
            positions = positions * ((line - settings['pad_value']).abs().amax(1) > 0)
        return positions.amax(1)

    # Padding is added at the right and the bottom, so the first row and the first column tell all.
    width, height = length(images[:, :, 0, :]), length(images[:, :, :, 0])
    return torch.stack([width, height, width, height], 1).unsqueeze(1)


def letterbox_frame(preprocessor: Any, images: torch.Tensor, colour: Sequence[float]) -> torch.Tensor:
    """Return the corners of each image between bars of a marked BGR colour, in the shape (batch, 1, 4)."""
    mean, std = (
        float(getattr(preprocessor, key).flatten()[0]) if hasattr(preprocessor, key) else neutral
        for key, neutral in (('mean', 0), ('std', 1))
    )
    # No pixel has the mark in any channel, so the first tells all.
    marked = (colour[-1 if preprocessor._channel_conversion else 0] - mean) / std
    distance = (images[:, 0] - marked).abs()
    corners = []
    for line in (distance.amax(1), distance.amax(2)):
        is_image = (line > MARK / 4 / std).to(images.dtype)
        seen = is_image.cumsum(1)
        start = (seen == 0).to(images.dtype).sum(1)
        corners.append((start, start + is_image.sum(1)))
    (left, right), (top, bottom) = corners
    return torch.stack([left, top, right, bottom], 1).unsqueeze(1)


def clip(boxes: torch.Tensor, coder: Any, extent: torch.Tensor) -> torch.Tensor:
    """Clip (batch, n, 4) boxes, unless the head's box coder is set not to."""
    return torch.min(boxes.clamp(min=0), extent) if getattr(coder, 'clip_border', True) else boxes
