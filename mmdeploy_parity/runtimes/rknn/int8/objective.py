"""What counts as an error in a model's heads, as a number that has gradients."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from mmdeploy_parity.runtimes.rknn.int8.extremes import by_channel

# A detector's score is near 0 in most cells, so its logit is mostly below this. Its other channels are not.
_BACKGROUND_LOGIT = -2.5
# A box that is off by this many deviations of its channels is as bad as a score that is off by 1.
_BOX_DEVIATIONS = 2.0
_EDGES = 4
_TINY = 1e-12


def score_channels(head: Tensor) -> Tensor:
    """Tell which channels of a detector's map are the logits of scores."""
    return by_channel(head.detach()).median(1).values < _BACKGROUND_LOGIT


def holds_scores(head: Tensor, task: str) -> bool:
    """Tell whether a head is a detector's map of score logits, and of nothing else."""
    return task == 'detections' and head.ndim == 4 and bool(score_channels(head).all())


def projection(heads: Sequence[Tensor], task: str, generator: torch.Generator) -> Tensor:
    """Return the sum of the results with random signs. The mean square of its error is their squared error.

    Args:
        task: The kind of the comparator that judges the model.
    """
    if task == 'detections' and any(head.ndim == 4 and score_channels(head).any() for head in heads):
        results = _detections(heads)
    elif task in ('classification', 'text'):
        results = list(map(_probabilities, heads))
    else:
        results = list(map(_relative, heads))
    signs = (2.0 * torch.randint(2, result.shape, generator=generator) - 1 for result in results)
    return torch.stack([(result * sign).sum() for result, sign in zip(results, signs)]).sum()


def _relative(head: Tensor) -> Tensor:
    return head / head.detach().norm().clamp(min=_TINY)


def _probabilities(head: Tensor) -> Tensor:
    """Their square roots also count a class that is second by far, which rounding can still make the first."""
    logits = head.flatten(1) if head.shape[2:] == (1, 1) else head
    if logits.ndim > 3 or logits.shape[-1] == 1:
        return _relative(head)
    return (logits.log_softmax(-1) / 2).exp()


def _detections(heads: Sequence[Tensor]) -> list[Tensor]:
    """Return the scores, and the other channels weighted by their cell's score. Maps of one size share their cells."""
    levels = defaultdict(list)
    for head in heads:
        levels[head.shape[2:] if head.ndim == 4 else None].append(head)
    results = list(map(_relative, levels.pop(None, [])))
    for maps in levels.values():
        results += _level(maps)
    return results


def _level(maps: Sequence[Tensor]) -> list[Tensor]:
    masks = list(map(score_channels, maps))
    scores = [head[:, mask].sigmoid() for head, mask in zip(maps, masks) if mask.any()]
    if not scores:
        return list(map(_relative, maps))
    # Where objectness and classes have a map each, a score is their product.
    best = [score.detach().amax(1, keepdim=True).clamp(min=_TINY) for score in scores]
    confidence = torch.stack(best).prod(0)
    results = [score * confidence / own for score, own in zip(scores, best)]
    for head, mask in zip(maps, masks):
        if not mask.all():
            results.append(confidence * _in_units_of_scores(head[:, ~mask], is_among_scores=2 * mask.sum() > len(mask)))
    return results


def _in_units_of_scores(channels: Tensor, *, is_among_scores: bool | Tensor) -> Tensor:
    if is_among_scores:  # They are the logit of a common class, or those of a box as YOLOv5 has it.
        return 2 * channels.sigmoid()
    deviation = channels.detach().std(unbiased=False).clamp(min=_TINY)
    return channels / (_BOX_DEVIATIONS * deviation * math.sqrt(channels.shape[1] / _EDGES))
