"""Other results that fp32 rounding could have given a two-stage detector.

Two proposals can score the same to the last bit. Which one survives NMS is then arbitrary, and the second stage
refines each into a visibly different box. The final outputs show no trace of that tie, so it is found by running
the reference again with its proposals disturbed by no more than rounding does.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from mmdeploy_parity.models.reference import Imitation

# Each variant decides a tie either way, so ten all miss the converted model's choice once in a thousand times.
_VARIANTS = 10
_LOGIT_NOISE = 1e-5
_SCORE_NOISE = 2e-7
_DELTA_NOISE = 1e-6


def rounding_variants(model: torch.nn.Module) -> list[Imitation]:
    """Return seeded disturbances of the proposals. A detector without proposals has none."""
    if getattr(model, 'rpn_head', None) is None:
        return []
    return [Imitation(f'rounding {seed}', patch=partial(_disturb, seed)) for seed in range(_VARIANTS)]


def _disturb(seed: int, model: torch.nn.Module) -> AbstractContextManager:
    generator = torch.Generator().manual_seed(seed)

    def noise(like: torch.Tensor) -> torch.Tensor:
        return (2 * torch.rand(like.shape, generator=generator) - 1).to(like)

    def disturb_logits(logits: torch.Tensor) -> torch.Tensor:
        # Near a score of 1 it takes a large step of the logit to move the score by its last bit.
        return logits + noise(logits) * (_LOGIT_NOISE + (_SCORE_NOISE / torch.sigmoid(-logits)).clamp(max=1))

    def hook(_: Any, inputs: Any, outputs: tuple) -> tuple:
        logits, deltas, *others = outputs
        return (list(map(disturb_logits, logits)), [level + _DELTA_NOISE * noise(level) for level in deltas], *others)

    return model.rpn_head.register_forward_hook(hook)
