"""Rank all tensors and weights at once, by the error that rounding each would cause in the results.

To first order that error is the sum of gradient times rounding error, so one backward pass for each sample serves all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.runtimes.rknn.int8.emulation import Emulation, rounded
from mmdeploy_parity.runtimes.rknn.int8.errors import EmulationError
from mmdeploy_parity.runtimes.rknn.int8.extremes import by_channel
from mmdeploy_parity.runtimes.rknn.int8.objective import projection
from mmdeploy_parity.runtimes.rknn.toolkit.build import Range

# One set of random signs is a noisy estimate, so a small calibration set is used more than once.
_FEWEST_PASSES = 8
# As a share of the whole model's error.
_PRICE_OF_HALVING = 0.002


@dataclass(frozen=True)
class Ranking:
    """Squared errors in the results.

    Attributes:
        ranges: The best of the ranges that were offered for each tensor.
        channels: The error that each channel of a tensor causes with that range.
        weights: The error that each node's rounded weights cause.
    """

    ranges: dict[str, Range]
    channels: dict[str, np.ndarray]
    weights: dict[str, float]

    @property
    def tensors(self) -> dict[str, float]:
        """The error of each tensor, largest first."""
        errors = {name: float(channels.sum()) for name, channels in self.channels.items()}
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    @property
    def total(self) -> float:
        return sum(self.tensors.values()) + sum(self.weights.values())


def rank(
    emulation: Emulation,
    samples: Sequence[Arrays],
    task: str,
    offers: Mapping[str, Sequence[Range]],
    progress: Progress,
) -> Ranking:
    """Measure each tensor's error with each of the ranges that are offered for it, and keep the best."""
    of_tensors, of_weights = _measure(emulation, samples, task, offers, progress)
    least = sum(float(errors.sum(1).min()) for errors in of_tensors.values()) + sum(of_weights.values())
    best = {name: _best(offers[name], errors.sum(1).numpy(), least) for name, errors in of_tensors.items()}
    ranking = Ranking(
        ranges={name: offers[name][index] for name, index in best.items()},
        channels={name: of_tensors[name][index].numpy() for name, index in best.items()},
        weights=of_weights,
    )
    if not 0 < ranking.total < np.inf:
        raise EmulationError('its gradients are 0 or not finite')
    return ranking


def _measure(
    emulation: Emulation,
    samples: Sequence[Arrays],
    task: str,
    offers: Mapping[str, Sequence[Range]],
    progress: Progress,
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Return what rounding costs the heads: for each tensor by offered range and channel, and for each weight."""
    weights = {key: value.detach().requires_grad_() for key, value in emulation.weights.items()}
    of_tensors: dict[str, Tensor] = {}
    of_weights = dict.fromkeys(weights, 0.0)
    generator, passes = torch.Generator().manual_seed(0), max(len(samples), _FEWEST_PASSES)
    for number in progress.timed(range(passes)):
        values = emulation.run(samples[number % len(samples)], weights=weights, with_gradients=True)
        heads = [values[name] for name in emulation.layers.heads if values[name].requires_grad]
        names = [name for name in offers if values[name].requires_grad]
        sources = [*(values[name] for name in names), *weights.values()]
        gradients = torch.autograd.grad(projection(heads, task, generator), sources, allow_unused=True)
        for name, gradient in zip(names, gradients):
            errors = _errors(values[name].detach(), gradient, offers[name])
            of_tensors[name] = of_tensors.get(name, 0) + errors / passes
        for key, gradient in zip(weights, gradients[len(names) :]):
            change = gradient * (emulation.int8_weights[key] - emulation.weights[key])
            of_weights[key] += float(change.reshape(len(change), -1).sum(1).square().sum()) / passes
    return {name: _shared_out(errors) for name, errors in of_tensors.items()}, of_weights


def _best(ranges: Sequence[Range], errors: np.ndarray, total: float) -> int:
    """A cut must pay for its risk: other samples have larger values, and a gradient misjudges a large change."""
    widths = np.ptp(ranges, axis=1) + np.finfo(np.float32).tiny
    return int(np.argmin(errors + _PRICE_OF_HALVING * total * widths.max() / widths))


def _errors(values: Tensor, gradient: Tensor | None, ranges: Sequence[Range]) -> Tensor:
    """Return a row for each range: the squared error of each channel by itself, and last that of all together."""
    rows = by_channel(values)
    slopes = torch.zeros_like(rows) if gradient is None else by_channel(gradient)
    errors = torch.stack([rounded(rows, span).sub_(rows).mul_(slopes).sum(1).double() for span in ranges])
    return torch.cat([errors, errors.sum(1, keepdim=True)], 1).square()


def _shared_out(errors: Tensor) -> Tensor:
    """Scale the channels' errors to that of the tensor.

    Their sum is the steadier estimate of it, but far too low where they all lean one way, as when coarse steps
    round the small negative values of SiLU to 0.
    """
    channels, together = errors[:, :-1], errors[:, -1:]
    return channels * (together / channels.sum(1, keepdim=True)).nan_to_num(1, posinf=1).clamp(min=1)
