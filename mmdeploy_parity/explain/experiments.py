"""Run the reference with any set of imitations, without running its backbone again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.case import DetectorCase, Outputs
from mmdeploy_parity.explain.search import BoxTrials, Hypothesis
from mmdeploy_parity.explain.trials import Samples
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.models.rounding import rounding_variants
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.upstream.patching import replaced

_FEATURE_BYTES = 1 << 30


class FeatureCache:
    """Keeps what the backbone and the convolutional heads made of each input, until its budget is spent.

    Attributes:
        pinned: The samples whose features are kept beyond that budget.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._bytes = 0
        self.pinned: Samples = ()

    def imitation(self, sample: ImageSample, input_key: Hashable) -> Imitation:
        @contextmanager
        def patch(model: Any) -> Iterator[None]:
            heads = [getattr(model, name, None) for name in ('rpn_head', 'bbox_head')]
            # A transformer's head reads what its encoder made of the image's metadata, which imitations change.
            stages = [(model, 'extract_feat')]
            stages += [(head, 'forward') for head in heads if head is not None and hasattr(head, 'prior_generator')]
            with ExitStack() as stack:
                for number, (owner, name) in enumerate(stages):
                    remembered = self._remembering(getattr(owner, name), sample, (sample, input_key, number))
                    stack.enter_context(replaced(owner, name, remembered))
                yield

        return Imitation('feature cache', patch=patch)

    def _remembering(self, compute: Callable, sample: ImageSample, key: Hashable) -> Callable:
        def remembered(*arguments: Any) -> Any:
            if key not in self._results:
                result = compute(*arguments)
                if self._bytes > _FEATURE_BYTES and sample not in self.pinned:
                    return result
                self._results[key] = result
                self._bytes += _size(result)
            return _copied(self._results[key])

        return remembered


def _size(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return sum(map(_size, value)) if isinstance(value, (list, tuple)) else 0


def _copied(value: Any) -> Any:
    """Copy the cached tensors, since some heads post-process in place."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def detector_trials(
    case: DetectorCase,
    imitations: Sequence[Imitation],
    samples: Samples,
    baseline: Outputs,
    target: Outputs,
    features: FeatureCache,
) -> BoxTrials:
    """Return the trials of some imitations, innermost first. The accepted ones among them are always applied."""
    reference, accepted = case.reference, {cause.id for cause in case.accepted}

    def run(sample: ImageSample, hypothesis: Hypothesis, rounding: Sequence[Imitation] = ()) -> Detections:
        active = [imitation for imitation in imitations if imitation.id in hypothesis | accepted]
        if not any(imitation.changes_features for imitation in active):
            active.append(features.imitation(sample, repr(reference.steps(active))))
        return reference.run(sample, [*active, *rounding])

    suspects = [imitation.id for imitation in imitations if imitation.id not in accepted]
    ties = [partial(run, rounding=[variant]) for variant in rounding_variants(reference.model)]
    trials = BoxTrials(
        run, case.comparator, samples, baseline, target, case.progress, suspects=suspects, tie_breaks=ties
    )
    features.pinned = trials.witnesses
    return trials
