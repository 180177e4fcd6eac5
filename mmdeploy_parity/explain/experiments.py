"""Run the reference with any set of imitations, without running its backbone again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from mmdeploy_parity.compare.detections import summarise
from mmdeploy_parity.compare.matching import ImageComparison
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import describe, log_error
from mmdeploy_parity.explain.case import DetectorCase, Outputs
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.models.rounding import rounding_variants
from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.upstream.patching import replaced

# The ids of the imitations that are switched on, beside the accepted ones.
Hypothesis = frozenset[str]

_FEATURE_BYTES = 1 << 30


class FeatureCache:
    """Keeps what the backbone and the convolutional heads made of each input, until its budget is spent."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._bytes = 0
        self.pinned: set[ImageSample] = set()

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
    """Some heads post-process in place."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


class Experiments:
    """Compares the imitating reference with a target, and remembers every result.

    Args:
        imitations: All that can be applied, innermost first. The accepted ones among them always are.
        baseline: The reference's outputs with only the accepted imitations.
        target: The outputs that are to be explained.
    """

    def __init__(
        self,
        case: DetectorCase,
        imitations: Sequence[Imitation],
        baseline: Outputs,
        target: Outputs,
        features: FeatureCache,
    ):
        self._case = case
        self._imitations = imitations
        self._accepted = {cause.id for cause in case.accepted}
        self._outputs = {(sample, Hypothesis()): found for sample, found in baseline.items()}
        self._comparisons: dict[tuple[ImageSample, Hypothesis], ImageComparison] = {}
        self.features = features
        self.target = target
        self.suspects = [imitation.id for imitation in imitations if imitation.id not in self._accepted]
        self.errors: set[str] = set()
        self._rounding: dict[ImageSample, list[Imitation]] = {}

    def output(self, sample: ImageSample, hypothesis: Hypothesis) -> Detections:
        if (sample, hypothesis) not in self._outputs:
            self._outputs[sample, hypothesis] = self._run(sample, hypothesis, self._rounding.get(sample, []))
        return self._outputs[sample, hypothesis]

    def _run(self, sample: ImageSample, hypothesis: Hypothesis, rounding: list[Imitation]) -> Detections:
        self._case.progress.check_time()
        reference = self._case.reference
        active = [imitation for imitation in self._imitations if imitation.id in hypothesis | self._accepted]
        try:
            if not any(imitation.changes_features for imitation in active):
                active.append(self.features.imitation(sample, repr(reference.steps(active))))
            return reference.run(sample, active + rounding)
        except Exception as error:  # An imitation may not fit this version of mmdet, or a user's subclass.
            if describe(error) not in self.errors:
                log_error(error)
                self.errors.add(describe(error))
            return Detections(finite=False)

    def compare(self, sample: ImageSample, hypothesis: Hypothesis) -> ImageComparison:
        if (sample, hypothesis) not in self._comparisons:
            comparison = self._case.compare(self.output(sample, hypothesis), self.target[sample])
            self._comparisons[sample, hypothesis] = comparison
        return self._comparisons[sample, hypothesis]

    def agrees_after_rounding(self, sample: ImageSample, hypothesis: Hypothesis) -> bool:
        """Whether the two agree, if need be with a tie among proposals decided otherwise. That decision then stays."""
        if self.compare(sample, hypothesis).agrees:
            return True
        for variant in rounding_variants(self._case.reference.model):
            output = self._run(sample, hypothesis, [variant])
            if self._case.compare(output, self.target[sample]).agrees:
                self._rounding[sample] = [variant]
                self._outputs = {key: value for key, value in self._outputs.items() if key[0] != sample}
                self._comparisons = {key: value for key, value in self._comparisons.items() if key[0] != sample}
                return True
        return False

    def gap(self, samples: Sequence[ImageSample], hypothesis: Hypothesis) -> DetectionSummary:
        return summarise((self.compare(sample, hypothesis) for sample in samples), self._case.criteria)
