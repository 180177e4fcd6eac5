"""A script beside a correct program around the same model, and the experiments that prove its faults.

Both sides run the very same model, so neither fp16 nor int8 can hide a fault of the script or pass for one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.compare.comparator import Criteria, Judgement
from mmdeploy_parity.compare.loss import SAMPLES_FOR_A_LOSS, measure_loss
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.explain.case import as_programs_fault
from mmdeploy_parity.programs.explain.faults import POST_PROCESSING, PREPROCESSING
from mmdeploy_parity.programs.feed import Feed, Placement
from mmdeploy_parity.programs.listener import Line
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Finding, LadderStep
from mmdeploy_parity.runtimes.script.boxes import DrawnBoxes
from mmdeploy_parity.runtimes.script.feeding import Feeding
from mmdeploy_parity.runtimes.script.observed import Call
from mmdeploy_parity.samples.names import seeded_subset


@dataclass
class ScriptCase:
    """What it takes to imitate a script with any of its faults.

    Attributes:
        calls: By the name of their sample.
        run: Gives the model's outputs for some fed arrays.
        decode: Gives the task's result for a sample's outputs, if it was resized in some way.
        candidates: Gives a detector's boxes before NMS in the same way, and where the picture lies in the input.
        read_lines: Where the script reads its images. ``drawing_lines`` says where it draws.
        boxes: Those that it has drawn, if any.
    """

    calls: Mapping[str, Call]
    feeding: Feeding
    run: Callable[[Arrays], Arrays]
    decode: Callable[[Any, Arrays, Feed], Any]
    candidates: Callable[[Any, Arrays, Feed], tuple[Detections, Placement]]
    read_lines: Sequence[Line]
    drawing_lines: Sequence[Line] = ()
    boxes: DrawnBoxes | None = None

    def observed(self, sample: Any) -> Any:
        """Return the script's own result: its boxes, or else what the outputs that it got stand for."""
        return self.boxes.drawn(sample.name) if self.boxes else self._decoded(sample, self.feeding.evidence)

    def imitated(self, sample: Any, kept: Collection[str] = ()) -> Any:
        """Return the result of a script that has only the ``kept`` causes. With none it is the correct program."""
        if self.boxes is None:
            return self._decoded(sample, kept)
        if set(kept) >= self.feeding.evidence.keys():
            return self.boxes.imitated(sample.name, kept)
        outputs = self.run(self.feeding.fed(self.calls[sample.name], kept))
        return self.boxes.imitated_on(*self.candidates(sample, outputs, self.feeding.resizing(kept)), kept)

    def explain(self, evidence: Evidence, search: Search) -> None:
        """Test each half by itself: the feed by the model's outputs, and the boxes by the outputs that it got."""
        explanation = search.explanation
        search.progress.plan("your script's faults")
        explanation.findings, is_explained = self._explain_boxes(evidence, search) if self.boxes else ([], True)
        samples = seeded_subset(evidence.samples, SAMPLES_FOR_A_LOSS)
        for cause_id in search.progress.track(list(self.feeding.evidence), "Testing your script's feed"):
            explanation.findings.append(self._test_feed(cause_id, evidence, samples, search))
            search.save()
        established = {finding.id for finding in explanation.findings if finding.status != 'suspected'}
        if established & self.feeding.evidence.keys():
            explanation.ladder.insert(0, LadderStep(step=f"your program's {PREPROCESSING}", differs=True))
        explanation.unexplained = not (is_explained and established)
        kept = {finding.id for finding in explanation.findings if finding.status != 'accepted'}
        is_accepting = len(kept) < len(explanation.findings)
        if is_accepting and is_explained and self.feeding.can_keep(kept & self.feeding.evidence.keys()):
            explanation.accepted_converted = {one.name: self.imitated(one, kept) for one in evidence.samples}

    def _decoded(self, sample: Any, kept: Collection[str]) -> Any:
        outputs = self.run(self.feeding.fed(self.calls[sample.name], kept))
        return self.decode(sample, outputs, self.feeding.resizing(kept))

    def _test_feed(self, cause_id: str, evidence: Evidence, samples: Sequence[Any], search: Search) -> Finding:
        setting, names = self.feeding.setting_of(cause_id), [sample.name for sample in samples]
        without, alone = (
            {sample.name: self._decoded(sample, kept) for sample in search.progress.timed(samples)}
            for kept in (setting, {*setting, cause_id})
        )
        comparator = copy(evidence.comparator)  # That of drawn boxes covers the very lowest scores.
        comparator.criteria = replace(comparator.criteria, score_threshold=Criteria.score_threshold)
        judge = comparator.judge_experiment
        count = plural(len(samples), evidence.comparator.sample_noun)
        method = f'On {count}, the model was fed with this fault alone, and then without it.'
        contrast = Contrast(method, judge(names, without, alone), judge(names, without, without))
        call = self.calls[names[0]]
        where = _place(call.lines, self.read_lines)
        words = self.feeding.evidence[cause_id]
        if self.read_lines and call.lines:
            words += f' Look between {self.read_lines[0]}, which reads the image, and the call at {where}.'
        finding = tested_finding(find_cause(cause_id), where, contrast, evidence=words, accept=search.accept)
        finding = as_programs_fault(finding)
        finding.evidence = f'{finding.evidence} {self.feeding.advice.get(cause_id, "")}'.rstrip()
        finding.loss = measure_loss(comparator, without, alone)
        finding.can_accept = len(samples) == SAMPLES_FOR_A_LOSS  # A loss on fewer samples is no ground for that advice.
        return finding

    def _explain_boxes(self, evidence: Evidence, search: Search) -> tuple[list[Finding], bool]:
        """Return the faults of the post-processing, and whether they account for every drawn box."""
        boxes, names = self.boxes, evidence.names
        assert boxes
        target = {name: boxes.drawn(name, unrounded=True) for name in names}

        def imitation(kept: Collection[str]) -> dict[str, Detections]:
            return {name: boxes.imitated(name, kept) for name in names}

        def judge(kept: Collection[str]) -> Judgement:
            return evidence.comparator.judge_experiment(names, imitation(kept), target)

        right, closed, where = judge(()), judge(boxes.evidence), _place(self.drawing_lines, self.read_lines)
        method = 'A NumPy program read the outputs that the script got, with the other causes, then with this one too.'
        findings = []
        for cause_id, words in boxes.evidence.items():
            contrast = Contrast(method, judge(boxes.evidence.keys() - {cause_id}), closed)
            words += f' Look between the call of the model and {where}, which draws the boxes.'
            finding = tested_finding(
                find_cause(cause_id), where, contrast, evidence=words, rivals=boxes.rivals, accept=search.accept
            )
            finding.loss = measure_loss(evidence.comparator, imitation(()), imitation({cause_id}))
            findings.append(as_programs_fault(finding))
        step = LadderStep(step=f"your program's {POST_PROCESSING}", differs=right.fails, gap=right.summary)
        search.explanation.ladder.append(step.model_copy(update={'places': [f'before {where}'] * right.fails}))
        if closed.fails and (shift := boxes.usual_shift()) is not None:
            corners = ', '.join(f'{round(value):+d}' for value in shift)
            search.explanation.notes.append(f'The misplaced boxes are off by about {corners} px in x1, y1, x2, y2.')
        is_sure = all(finding.status != 'suspected' for finding in findings)
        return findings, is_sure and not closed.fails


def _place(lines: Sequence[Line], read_lines: Sequence[Line]) -> str:
    """Name the line in the file that reads the images, rather than that of a helper which it calls."""
    near = [line for line in lines if read_lines and line.file == read_lines[0].file]
    return str([*near, *lines, 'your program'][0])
