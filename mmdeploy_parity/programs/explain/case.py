"""A program under investigation, and the experiments on it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from mmdeploy_parity.compare.comparator import Comparator, Judgement
from mmdeploy_parity.compare.loss import SAMPLES_FOR_A_LOSS, measure_loss
from mmdeploy_parity.compare.matching import compare_image
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.status import CLEAR, Contrast, tested_finding
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.programs.explain.faults import ProgramFault, with_faults
from mmdeploy_parity.programs.feed import Feed, Placement
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.names import seeded_subset

Samples = Sequence[ImageSample]
Predictions = Mapping[str, Detections]

# The catalogue words these for a model that normalises inside, which is not what an application has to hear.
_IN_AN_APPLICATION = {
    'input_normalized_twice': 'The program scales the input down once more than the model expects.',
    'input_not_normalized': 'The program leaves out normalisation that the model expects.',
    'input_mean_std': 'The program normalises with another mean or std than the model was trained on.',
    'input_channel_order': 'The program feeds the colour channels in reverse order.',
    'input_layout': "The program feeds the pixels in another layout than the model's.",
}


def as_programs_fault(finding: Finding) -> Finding:
    """Return a finding as one that lies in the user's program."""
    return _reworded(finding).model_copy(update={'in_program': True})


def _reworded(finding: Finding) -> Finding:
    if finding.id not in _IN_AN_APPLICATION:
        return finding
    words = dict(description=_IN_AN_APPLICATION[finding.id], advice='Prepare the input as the input contract says.')
    return finding.model_copy(update=dict(words, source='your program'))


@dataclass
class ProgramCase:
    """A program's detections, and the means to imitate it.

    Attributes:
        engine: Runs the ONNX model.
        replayed: By sample name, outputs that stand for the engine's on any feed.
        is_users: Whether the program is the user's own, and not mmdeploy's SDK.
    """

    samples: Samples
    target: Predictions
    engine: Engine
    comparator: Comparator[Detections]
    progress: Progress
    replayed: Mapping[str, Arrays] = field(default_factory=dict)
    accept: Collection[str] = ()
    is_users: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether every box must agree, so that one image can refute an imitation."""
        return self.comparator.criteria.tolerance.min_iou is None

    @cached_property
    def image(self) -> Callable[[ImageSample], np.ndarray]:
        return lru_cache(maxsize=16)(lambda sample: sample.read())

    @cached_property
    def outputs(self) -> Callable[[Feed, ImageSample], Arrays]:
        return lru_cache(maxsize=32)(lambda feed, sample: self.engine([feed.tensor(self.image(sample))]))

    def candidates(self, program: Program, sample: ImageSample) -> tuple[Detections, Placement]:
        self.progress.check_time()
        place = program.feed.place(self.image(sample))
        try:
            outputs = self.replayed.get(sample.name) or self.outputs(program.feed, sample)
            return program.candidates(outputs, place), place
        except RunnerError:  # The model does not take this shape, so the program cannot have fed it.
            return Detections(finite=False), place

    def run(self, program: Program, sample: ImageSample) -> Detections:
        return program.reading.read(*self.candidates(program, sample))

    def predictions(self, program: Program, samples: Samples) -> dict[str, Detections]:
        return {sample.name: self.run(program, sample) for sample in samples}

    def differences(self, first: Detections, second: Detections) -> int:
        comparison = compare_image(first, second, self.comparator.criteria)
        return sum(match.disagrees for match in comparison.matches) + (not comparison.finite)

    def beside_target(self, program: Program, sample: ImageSample) -> tuple[Detections, Detections]:
        """Return an imitation's detections and the target's, at a scale at which a limit in pixels means pixels.

        Among fractions of the image, half a pixel would be half of the image, and any two boxes would agree.
        """
        candidates, place = self.candidates(program, sample)
        ours, theirs = program.reading.read(candidates, place), self.target[sample.name]
        unit = program.reading.unit(place)
        return replace(ours, boxes=ours.boxes * unit), replace(theirs, boxes=theirs.boxes * unit)

    def loss(self, program: Program, samples: Samples) -> int:
        """Count the boxes in which an imitation differs from the target."""
        return sum(self.differences(*self.beside_target(program, sample)) for sample in samples)

    def judge(self, program: Program, samples: Samples) -> Judgement:
        ours, theirs = {}, {}
        for sample in samples:
            ours[sample.name], theirs[sample.name] = self.beside_target(program, sample)
        return self.comparator.judge(list(ours), ours, theirs)

    def closes(self, program: Program, samples: Samples) -> bool:
        if self.is_exact:
            return not any(self.loss(program, [sample]) for sample in samples)
        return not self.judge(program, samples).fails

    def counterexample(self, program: Program) -> ImageSample | None:
        """Return a sample on which an imitation is wrong, unless it stands for the target on the whole set."""
        if not self.is_exact and self.closes(program, self.samples):
            return None
        checked = self.progress.track(self.samples, 'Confirming the causes')
        return next((sample for sample in checked if self.loss(program, [sample])), None)

    def worst(self, expected: Predictions, count: int) -> list[ImageSample]:
        return sorted(self.samples, key=lambda one: -self.differences(expected[one.name], self.target[one.name]))[
            :count
        ]

    def needed(self, right: Program, faults: Sequence[ProgramFault], samples: Samples) -> list[ProgramFault]:
        """Leave out the faults without which the imitation still closes the gap."""
        kept = list(faults)
        for fault in reversed(faults):
            others = [other for other in kept if other is not fault]
            if self.closes(with_faults(right, others), samples):
                kept = others
        return kept

    def findings(
        self, right: Program, faults: Sequence[ProgramFault], samples: Samples, rivals: Sequence[str] = ()
    ) -> list[Finding]:
        """Measure the gap with each cause left out of an imitation that closes it."""
        # `closes` has found that it does, where a verdict on so few images may be undecided.
        closed = replace(self.judge(with_faults(right, faults), samples), verdict='pass')
        method = f'On {plural(len(samples), "image")}, a NumPy program imitated the other causes, then this one too.'
        findings = []
        for cause_id in dict.fromkeys(fault.id for fault in faults):
            own = [fault for fault in faults if fault.id == cause_id]
            opened = self.judge(with_faults(right, [fault for fault in faults if fault.id != cause_id]), samples)
            contrast = Contrast(method, opened, closed, 1 if self.is_exact else CLEAR) if opened.fails else None
            evidence = ' '.join(fault.evidence for fault in own)
            finding = tested_finding(
                find_cause(cause_id), own[0].half, contrast, evidence=evidence, rivals=rivals, accept=self.accept
            )
            if finding.status != 'suspected' and len(own) < len(faults):
                finding.loss = self._loss_alone(right, own)
            findings.append(as_programs_fault(finding) if self.is_users else _reworded(finding))
        return findings

    def _loss_alone(self, right: Program, faults: Sequence[ProgramFault]) -> float | None:
        samples = seeded_subset(self.samples, SAMPLES_FOR_A_LOSS)
        alone = self.predictions(with_faults(right, faults), samples)
        return measure_loss(self.comparator, self.predictions(right, samples), alone)

    def aimed_at(self, target: Predictions) -> ProgramCase:
        return replace(self, target=target)
