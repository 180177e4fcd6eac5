"""Explain why a converted detector's results are not the reference's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from mmdeploy_parity.compare.detections import DetectionComparator, judge
from mmdeploy_parity.compare.loss import SAMPLES_FOR_A_LOSS, measure_loss
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain import file_faults
from mmdeploy_parity.explain.case import DetectorCase, Outputs, contrast_of, differs
from mmdeploy_parity.explain.causes.general import OutputOrder
from mmdeploy_parity.explain.causes.graph import TracedShapeConstant
from mmdeploy_parity.explain.causes.proposals import SigmoidTail
from mmdeploy_parity.explain.causes.registered import applicable_causes
from mmdeploy_parity.explain.experiments import Experiments, FeatureCache, Hypothesis
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.explain.file_faults import Graft
from mmdeploy_parity.explain.ladder import Ladder
from mmdeploy_parity.explain.rewriters import blame_rewriters
from mmdeploy_parity.explain.search import Answer, search
from mmdeploy_parity.explain.status import tested_finding
from mmdeploy_parity.explain.trace.isolation import NO_FAULTY_OPERATOR
from mmdeploy_parity.explain.trace.layers import Layer
from mmdeploy_parity.explain.trace_size import prove_size_dependence
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.names import seeded_subset

_IMAGES_FOR_A_PARTIAL_PROOF = 32

_KNOWN = 'the known causes'
_STEP = 'the step that brings the gap'
_FILE = 'faults of the exported file'
_REWRITERS = 'unknown rewriters'


class Investigation:
    """Tries the known causes first. Only for what they leave does it look inside the file and the rewriters.

    Attributes:
        reconciled: The two sides' outputs on every sample with all the findings accounted for, if they then agree.
    """

    def __init__(
        self,
        case: DetectorCase,
        baseline: Outputs,
        converted: Outputs,
        explanation: Explanation,
        save: Callable[[], None],
    ):
        self.explanation = explanation
        self.reconciled: tuple[Outputs, Outputs] | None = None
        self._save = save
        self._case = case
        self._baseline = baseline
        self._converted = converted
        self._causes = {cause.id: cause for cause in applicable_causes(case.export)}
        self._features = FeatureCache()
        self._departures: list[Layer] = []
        self._errors: set[str] = set()

    def run(self) -> None:
        case, explanation = self._case, self.explanation
        case.progress.plan(_KNOWN, _STEP, _FILE, _REWRITERS)
        experiments, answer = self._search(self._converted)
        self._conclude(experiments, answer)
        self._save()
        case.progress.plan(_STEP, *(() if answer.closes else (_FILE, _REWRITERS)))
        with case.progress.step('Finding the step that brings the gap'):
            ladder = Ladder(case, answer.samples, self._baseline, self._converted)
            exporter_differs = ladder.exporter_differs
        if not answer.closes and not (exporter_differs and self._explain_file(ladder)):
            explanation.findings += self._suspected_layer()
        if self._errors and explanation.unexplained:
            explanation.notes.append(f'Some experiments could not run: {min(self._errors)}')
        self._save()
        case.progress.plan(_STEP, *([_REWRITERS] if explanation.unexplained else []))

        named = [self._causes[finding.id] for finding in explanation.findings if finding.id in self._causes]
        steps = ladder.steps(named)
        if answer.closes and all(cause.step != 'exporter or runtime' for cause in (*named, *case.accepted)):
            # PyTorch has given the file's very results, so a tie is all that can set the rewritten model apart.
            steps['exporter or runtime'].differs = False
        explanation.ladder = list(steps.values())
        steps['exporter or runtime'].places = [layer.description for layer in self._departures[:3]]
        if explanation.unexplained and steps['rewritten functions'].differs:
            self._save()
            case.progress.plan(_REWRITERS)
            known = [cause for cause in self._causes.values() if cause.id not in {other.id for other in case.accepted}]
            expected = ladder.on_deployed_input([cause for cause in known if cause.step != 'exporter or runtime'])
            if differs(case.gap(expected, ladder.rewritten_outputs)):
                steps['rewritten functions'].places[:0] = blame_rewriters(case, ladder, expected)

    def _search(self, target: Outputs, grafts: Sequence[Graft] = ()) -> tuple[Experiments, Answer]:
        imitations = [cause.imitate(self._case.export) for cause in self._causes.values()]
        imitations += [graft.imitation for graft in grafts]
        experiments = Experiments(self._case, imitations, self._baseline, target, self._features)
        return experiments, search(experiments, list(target), self._case.progress)

    def _explain_file(self, ladder: Ladder) -> bool:
        """Look for a fault of the file itself. Return whether one was proven."""
        case, explanation = self._case, self.explanation
        order = file_faults.find_output_order(case, ladder)
        if order and self._prove_output_order(ladder, order):
            return True
        if case.onnx_file is None:
            return False
        if self._prove_sigmoid_tail(ladder, case.onnx_file):
            return True
        with case.progress.step('Tracing the layers'):
            tracer = file_faults.trace(case, ladder, case.onnx_file, ladder.samples)
        explanation.layers, self._departures = tracer.errors(), tracer.departures()
        if not any(layer.port for layer in tracer.layers):
            explanation.notes.append("The file's nodes do not carry their modules' names, so no layer can be named.")

        by_size = prove_size_dependence(case, ladder, case.onnx_file, self._departures, list(self._converted))
        grafts = file_faults.grafts(case, ladder, tracer, is_frozen_size=by_size is not None)
        if grafts:
            experiments, answer = self._search(self._converted, grafts)
            if any(graft.imitation.id in answer.needed for graft in grafts) and (answer.closes or not by_size):
                self._conclude(experiments, answer, grafts)
                return True
        if by_size:
            where = self._departures[0].module if self._departures else 'the graph'
            # What the file would give at every size is what the rewritten model gives.
            self._conclude(*self._search(ladder.rewritten_outputs))
            finding = tested_finding(TracedShapeConstant(), where, by_size)
            explanation.findings.append(finding.model_copy(update=dict(can_accept=False)))
            self.reconciled = None
        return by_size is not None

    def _prove_output_order(self, ladder: Ladder, order: list[int]) -> bool:
        case = self._case

        def reordered(samples: Sequence[ImageSample]) -> Outputs:
            raw = ((sample, case.run_converted(ladder.prepared(sample)[0])) for sample in samples)
            return {sample: case.decode(sample, [outputs[index] for index in order]) for sample, outputs in raw}

        gap = case.gap(ladder.rewritten_outputs, reordered(ladder.samples))
        if differs(gap) or not gap.matched:
            return False
        self._conclude(*self._search(reordered(list(self._converted))))
        method = f"The model's outputs were read in the order {order}."
        contrast = contrast_of(method, case.gap(ladder.rewritten_outputs, self._converted), gap)
        where = case.export.heads[-1].path if case.export.heads else 'bbox_head'
        self.explanation.findings.append(tested_finding(OutputOrder(), where, contrast, accept=case.accept))
        return True

    def _prove_sigmoid_tail(self, ladder: Ladder, onnx_file: Path) -> bool:
        """Undo it in the file. The error depends on a logit's last bit, so PyTorch cannot imitate it."""
        case = self._case
        exact = file_faults.with_exact_sigmoid(case, onnx_file)
        if exact is None:
            return False
        try:
            undone = {sample: case.detector.run(sample, exact) for sample in ladder.samples}
            if not differs(case.gap(undone, self._converted)):
                return False
            undone = {sample: case.detector.run(sample, exact) for sample in self._converted}
        except RunnerError:
            return False
        experiments, answer = self._search(undone)
        if not answer.closes:
            return False
        self._conclude(experiments, answer)
        imitated = {sample: experiments.output(sample, answer.needed) for sample in undone}
        method = "PyTorch imitated the other causes, and the file's Sigmoid was replaced by 1 / (1 + exp(-x))."
        contrast = contrast_of(method, case.gap(imitated, self._converted), case.gap(imitated, undone))
        self.explanation.findings.append(tested_finding(SigmoidTail(), 'rpn_head', contrast, accept=case.accept))
        return True

    def _conclude(self, experiments: Experiments, answer: Answer, grafts: Sequence[Graft] = ()) -> None:
        case, explanation = self._case, self.explanation
        findings: dict[str, Finding] = {}
        for suspect in experiments.suspects:
            if suspect in answer.needed or suspect in answer.alternatives:
                finding = self._finding(suspect, experiments, answer, grafts)
                if finding:
                    findings.setdefault(finding.id, finding)
        explanation.findings = list(findings.values())
        explanation.unexplained = not answer.closes
        if answer.closes:
            imitated = {sample: experiments.output(sample, answer.needed) for sample in experiments.target}
            self.reconciled = imitated, experiments.target
        elif case.criteria.tolerance.min_share < 1:  # Such a model passes with a few boxes astray.
            remaining = experiments.gap(list(experiments.target), answer.needed)
            explanation.unexplained = judge(remaining, case.criteria)[0] != 'pass'
        if any(graft.is_only_a_place for graft in grafts if graft.imitation.id in answer.needed):
            explanation.unexplained = True
            explanation.notes.append(NO_FAULTY_OPERATOR)
            self.reconciled = None
        self._errors = experiments.errors

    def _finding(
        self, suspect: str, experiments: Experiments, answer: Answer, grafts: Sequence[Graft]
    ) -> Finding | None:
        replaces = answer.alternatives.get(suspect)
        without = answer.needed - {replaces or suspect}
        with_it = without | {suspect}
        samples = answer.samples if answer.closes else _telling_samples(experiments, answer, without, with_it)
        method = f'On {plural(len(samples), "image")}, PyTorch imitated the other causes, then this one too.'
        contrast = contrast_of(method, experiments.gap(samples, without), experiments.gap(samples, with_it))
        rivals = []
        if not contrast.without_cause.passes:
            if contrast.without_cause.summary.matched <= contrast.with_cause.summary.matched:  # type: ignore[union-attr]
                return None
            rivals = ['chance, since it brings no whole image into agreement']
        graft = next((graft for graft in grafts if graft.imitation.id == suspect), None)
        if graft:
            finding = graft.finding(contrast, rivals, self._case.accept)
        else:
            cause = self._causes[suspect]
            where = str(cause.locate(self._case.export))
            evidence = f'On these images either this or {replaces} accounts for the same boxes.' if replaces else ''
            finding = tested_finding(cause, where, contrast, evidence=evidence, rivals=rivals, accept=self._case.accept)
        # The loss of a cause that is the whole gap is the stage's own, and takes no run.
        if finding and finding.status != 'suspected' and (len(answer.needed) > 1 or not answer.closes or replaces):
            finding.loss = self._loss_alone(suspect, experiments)
        return finding

    def _loss_alone(self, suspect: str, experiments: Experiments) -> float | None:
        samples = seeded_subset(list(experiments.target), SAMPLES_FOR_A_LOSS)
        tracked = self._case.progress.track(samples, 'Measuring what each cause harms')
        alone = {sample.name: experiments.output(sample, Hypothesis([suspect])) for sample in tracked}
        baseline = {sample.name: self._baseline[sample] for sample in samples}
        if not all(found.finite for found in alone.values()):  # The imitation cannot run without the others.
            return None
        return measure_loss(DetectionComparator(self._case.criteria), baseline, alone)

    def _suspected_layer(self) -> list[Finding]:
        if not self._departures:
            return []
        layer = self._departures[0]
        evidence = f'{layer.description} is the first layer that departs even on correct inputs.'
        return [
            file_faults.classify(self._case.export.model, layer).finding('suspected', layer.module, evidence=evidence)
        ]


def _telling_samples(
    experiments: Experiments, answer: Answer, without: Hypothesis, with_it: Hypothesis
) -> list[ImageSample]:
    """While a gap remains, fewer differences may be chance. Bringing a whole image into agreement is not."""
    for sample in [*answer.samples, *list(experiments.target)[:_IMAGES_FOR_A_PARTIAL_PROOF]]:
        after = experiments.compare(sample, with_it)
        if after.agrees and after.matches and not experiments.compare(sample, without).agrees:
            return [sample]
    return answer.samples
