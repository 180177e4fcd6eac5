"""Run PyTorch and a converted detector over many images, never computing what the cache holds."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mmdeploy_parity.compare.pairing import require_pairable
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import RunnerError, ToolkitError
from mmdeploy_parity.explain.case import DetectorCase
from mmdeploy_parity.runners.host import MalformedOutputError
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError
from mmdeploy_parity.stages.base import ConvertedModel
from mmdeploy_parity.store.cache import OutputCache

if TYPE_CHECKING:
    from mmdeploy_parity.stages.job import Job

# The reference imitates the accepted causes. mAP is measured against PyTorch as it is.
REFERENCE, PYTORCH, CONVERTED = 'reference', 'pytorch', 'converted'


@dataclass
class Inferred:
    """What some images gave. Everything is keyed by sample name.

    Attributes:
        outputs: The detections of `REFERENCE`, `PYTORCH` and `CONVERTED`.
        errors: Why the converted model gave no result, and whether it ran but gave outputs of the wrong form.
        unreadable: Why an image could not be decoded.
        reused: How many results came from the cache.
    """

    outputs: dict[str, dict[str, Detections]] = field(
        default_factory=lambda: {side: {} for side in (REFERENCE, PYTORCH, CONVERTED)}
    )
    errors: dict[str, tuple[str, bool]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    reused: int = 0

    def add(self, other: Inferred) -> None:
        for side, outputs in other.outputs.items():
            self.outputs[side].update(outputs)
        self.errors.update(other.errors)
        self.unreadable.update(other.unreadable)
        self.reused += other.reused


def infer(
    job: Job, model: ConvertedModel, case: DetectorCase, samples: Sequence[ImageSample], sides: Sequence[str]
) -> Inferred:
    """Run ``sides`` on each image in turn, so that they share its decoding."""
    imitations = {REFERENCE: case.accepted_imitations, PYTORCH: []}
    inferred = Inferred()
    with ExitStack() as stack:
        caches = {}
        for side in sides:
            key = job.keys.converted(model) if side == CONVERTED else job.keys.reference(imitations[side])
            caches[side] = stack.enter_context(OutputCache(key, job.run.notice))
        # No key can cover a backend's drivers, so its outputs are kept only for resuming a run that did not finish.
        job.run.when_finished.append(caches[CONVERTED].discard)

        def run(side: str, sample: ImageSample) -> Detections:
            key = job.keys.sample(sample.path, job.digest(sample))
            found = caches[side].get(key)
            inferred.reused += found is not None
            if found is None:
                if side == CONVERTED:
                    found = _run_converted(case, sample, inferred)
                else:
                    found = case.reference.run(sample, imitations[side])
                require_pairable(found)  # Now, and not after the last image.
                if sample.name not in inferred.errors:
                    caches[side].put(key, found)
            return found

        for sample in job.run.terminal.track(samples, f'Comparing PyTorch with {model.runtime}'):
            try:
                for side in sides:
                    inferred.outputs[side][sample.name] = run(side, sample)
            except UnreadableImageError as error:
                inferred.unreadable[sample.name] = error.reason
    return inferred


def _run_converted(case: DetectorCase, sample: ImageSample, inferred: Inferred) -> Detections:
    try:
        return case.detector.run(sample, case.engine)
    except ToolkitError:
        raise
    except RunnerError as error:
        # A model that runs on some inputs and not on others is wrong, which is more than a crash would say.
        inferred.errors[sample.name] = str(error), isinstance(error, MalformedOutputError)
        return Detections()
