"""Let a graph tell a letterbox's bars from the image, which may have the bars' colour at its edge."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmdeploy_parity.explain.causes.padding import MARK
from mmdeploy_parity.models.preprocessing import Steps, step_kind

# The one stock transform that turns an image into floats after its resize, and with these values does nothing else.
_TO_FLOATS = dict(type='Normalize', mean=[0, 0, 0], std=[1, 1, 1], to_rgb=False)
_PADDING = ('LetterResize', 'Pad')


def with_marked_bars(steps: Steps) -> tuple[Steps, list[float]] | None:
    """Return a pipeline that pads with a colour that no pixel has, and that colour in BGR.

    None if the step that pads also resizes, which on floats would round otherwise.
    """
    positions = [index for index, step in enumerate(steps) if step_kind(step) in _PADDING]
    if not positions:
        return steps, [MARK] * 3
    position = positions[0]
    pad, earlier = steps[position], steps[:position]
    if len(positions) > 1 or (step_kind(pad) == 'LetterResize' and not _is_resized_for(pad, earlier)):
        return None
    value = pad.get('pad_val', 0)
    plain = value.get('img', 0) if isinstance(value, dict) else value
    colour = (np.floor(np.broadcast_to(plain, 3)) + MARK).tolist()
    marked = {**pad, 'pad_val': {**(value if isinstance(value, dict) else {}), 'img': tuple(colour)}}
    to_floats = [] if earlier[-1] == _TO_FLOATS else [dict(_TO_FLOATS)]
    return [*earlier, *to_floats, marked, *steps[position + 1 :]], colour


def _is_resized_for(letterbox: dict[str, Any], earlier: Steps) -> bool:
    """Whether an earlier step leaves every image at a size that the letterbox takes as it is."""
    if letterbox.get('allow_scale_up', True) or letterbox.get('stretch_only'):
        return False
    scales = [step['scale'] for step in earlier if step_kind(step).endswith('Resize') and step.get('scale')]
    return bool(scales) and np.max(scales[-1]) <= np.min(letterbox['scale'])
