"""Explain why a converted detector's results are not the reference's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mmdeploy_parity.compare.detections import judge
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain import file_faults
from mmdeploy_parity.explain.case import DetectorCase, Outputs, contrast_of, differs
from mmdeploy_parity.explain.causes.general import OutputOrder
from mmdeploy_parity.explain.causes.graph import TracedShapeConstant
from mmdeploy_parity.explain.causes.proposals import SigmoidTail
from mmdeploy_parity.explain.causes.registered import applicable_causes
from mmdeploy_parity.explain.detector_ladder import DetectorLadder
from mmdeploy_parity.explain.experiments import FeatureCache, detector_trials
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.explain.file_faults import Graft
from mmdeploy_parity.explain.output_order import closest_order
from mmdeploy_parity.explain.search import BoxTrials
from mmdeploy_parity.explain.status import tested_finding
from mmdeploy_parity.explain.trace.isolation import NO_FAULTY_OPERATOR
from mmdeploy_parity.explain.trace.layers import Layer
from mmdeploy_parity.explain.trace_size import prove_size_dependence
from mmdeploy_parity.explain.trials import Samples
from mmdeploy_parity.results.explanation import Finding

_IMAGES_FOR_A_PARTIAL_PROOF = 32

_KNOWN = 'the known causes'
_STEP = 'the step that brings the gap'
_FILE = 'faults of the exported file'
_REWRITERS = 'unknown rewriters'


class DetectorInvestigation:
    """Tries the known causes first. Only for what they leave does it look inside the file and the rewriters.

    Attributes:
        reconciled: The two sides' outputs on every sample with all the findings accounted for, if they then agree.
    """

    def __init__(self, case: DetectorCase, samples: Samples, baseline: Outputs, converted: Outputs, search: Search):
        self.reconciled: tuple[Outputs, Outputs] | None = None
        self._case, self._samples = case, samples
        self._baseline, self._converted = baseline, converted
        self._explanation, self._save = search.explanation, search.save
        self._causes = {cause.id: cause for cause in applicable_causes(case.export)}
        self._features = FeatureCache()
        self._departures: list[Layer] = []
        self._errors: set[str] = set()

    def run(self) -> None:
        progress, explanation = self._case.progress, self._explanation
        progress.plan(_KNOWN, _STEP, _FILE, _REWRITERS)
        trials = self._search(self._converted)
        self._conclude(trials)
        self._save()
        progress.plan(_STEP, *(() if trials.closes else (_FILE, _REWRITERS)))
        with progress.step('Finding the step that brings the gap'):
            ladder = DetectorLadder(self._case, trials.witnesses, self._baseline, self._converted)
            exporter_differs = ladder.judge(ladder.rewritten_outputs, self._converted).fails
        if not trials.closes and not (exporter_differs and self._explain_file(ladder)):
            explanation.findings += self._suspected_layer()
        if self._errors and explanation.unexplained:
            explanation.notes.append(f'Some experiments could not run: {min(self._errors)}')
        self._save()
        progress.plan(_STEP, *([_REWRITERS] if explanation.unexplained else []))
        self._report_steps(ladder, is_imitated=trials.closes)

    def _report_steps(self, ladder: DetectorLadder, *, is_imitated: bool) -> None:
        explanation = self._explanation
        named = [self._causes[finding.id] for finding in explanation.findings if finding.id in self._causes]
        steps = ladder.steps(named)
        if is_imitated and all(cause.step != 'exporter or runtime' for cause in (*named, *self._case.accepted)):
            # PyTorch has given the file's very results, so a tie is all that can set the rewritten model apart.
            steps['exporter or runtime'].differs = False
        explanation.ladder = list(steps.values())
        steps['exporter or runtime'].places = [layer.description for layer in self._departures[:3]]
        if explanation.unexplained and steps['rewritten functions'].differs:
            self._save()
            steps['rewritten functions'].places[:0] = self._unknown_rewriters(ladder)

    def _unknown_rewriters(self, ladder: DetectorLadder) -> list[str]:
        self._case.progress.plan(_REWRITERS)
        accepted = {cause.id for cause in self._case.accepted}
        known = [one for one in self._causes.values() if one.id not in accepted and one.step != 'exporter or runtime']
        expected = ladder.on_deployed_input(known)
        return ladder.blame_rewriters(expected) if ladder.judge(expected, ladder.rewritten_outputs).fails else []

    def _search(self, target: Outputs, grafts: Sequence[Graft] = (), samples: Samples | None = None) -> BoxTrials:
        imitations = [cause.imitate(self._case.export) for cause in self._causes.values()]
        imitations += [graft.imitation for graft in grafts]
        trials = detector_trials(
            self._case, imitations, samples or self._samples, self._baseline, target, self._features
        )
        trials.find()
        return trials

    def _explain_file(self, ladder: DetectorLadder) -> bool:
        """Look for a fault of the file itself. Return whether one was proven."""
        case, explanation = self._case, self._explanation
        if self._prove_output_order(ladder):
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

        by_size = prove_size_dependence(case, ladder, case.onnx_file, self._departures, self._samples)
        grafts = file_faults.grafts(case, ladder, tracer, is_frozen_size=by_size is not None)
        if grafts:
            trials = self._search(self._converted, grafts)
            if any(graft.imitation.id in trials.needed for graft in grafts) and (trials.closes or not by_size):
                self._conclude(trials, grafts)
                return True
        if by_size:
            where = self._departures[0].module if self._departures else 'the graph'
            # What the file would give at every size is what the rewritten model gives.
            self._conclude(self._search(ladder.rewritten_outputs, samples=ladder.samples))
            finding = tested_finding(TracedShapeConstant(), where, by_size)
            explanation.findings.append(finding.model_copy(update=dict(can_accept=False)))
            self.reconciled = None
        return by_size is not None

    def _other_order(self, ladder: DetectorLadder) -> list[int] | None:
        """Return the order of the model's outputs that is nearest to PyTorch's, if that is not their own."""
        sample = ladder.samples[0]
        expected = ladder.raw_outputs([sample])[sample.name]
        try:
            found = self._case.run_converted(ladder.prepared(sample)[0])
        except RunnerError:
            return None
        order = closest_order([expected], [found])[0] if len(found) == len(expected) else []
        return None if order == sorted(order) else order

    def _prove_output_order(self, ladder: DetectorLadder) -> bool:
        case, order = self._case, self._other_order(ladder)
        if order is None:
            return False

        def reordered(samples: Samples) -> Outputs:
            raw = ((sample, case.run_converted(ladder.prepared(sample)[0])) for sample in samples)
            return {sample.name: case.decode(sample, [outputs[index] for index in order]) for sample, outputs in raw}

        gap = case.gap(ladder.rewritten_outputs, reordered(ladder.samples))
        if differs(gap) or not gap.matched:
            return False
        self._conclude(self._search(reordered(self._samples)))
        method = f"The model's outputs were read in the order {order}."
        contrast = contrast_of(method, case.gap(ladder.rewritten_outputs, self._converted), gap)
        where = case.export.heads[-1].path if case.export.heads else 'bbox_head'
        self._explanation.findings.append(tested_finding(OutputOrder(), where, contrast, accept=case.accept))
        return True

    def _prove_sigmoid_tail(self, ladder: DetectorLadder, onnx_file: Path) -> bool:
        """Run the file with an exact Sigmoid. PyTorch cannot imitate the error, which depends on a logit's last bit."""
        case = self._case
        exact = file_faults.with_exact_sigmoid(case, onnx_file)
        if exact is None:
            return False
        try:
            if ladder.judge(case.run_deployed(ladder.samples, exact), self._converted).passes:
                return False
            undone = case.run_deployed(self._samples, exact)
        except RunnerError:
            return False
        trials = self._search(undone)
        if not trials.closes:
            return False
        self._conclude(trials)
        imitated = trials.predictions(trials.needed, self._samples)
        method = "PyTorch imitated the other causes, and the file's Sigmoid was replaced by 1 / (1 + exp(-x))."
        contrast = contrast_of(method, case.gap(imitated, self._converted), case.gap(imitated, undone))
        self._explanation.findings.append(tested_finding(SigmoidTail(), 'rpn_head', contrast, accept=case.accept))
        return True

    def _conclude(self, trials: BoxTrials, grafts: Sequence[Graft] = ()) -> None:
        case, explanation = self._case, self._explanation
        by_id = {graft.imitation.id: graft for graft in grafts}
        findings: dict[str, Finding] = {}
        for suspect in trials.suspects:
            is_found = suspect in trials.needed or suspect in trials.alternatives
            if is_found and (finding := self._finding(suspect, trials, by_id.get(suspect))):
                findings.setdefault(finding.id, finding)
        explanation.findings = list(findings.values())
        explanation.unexplained = not trials.closes
        if trials.closes:
            self.reconciled = trials.predictions(trials.needed, trials.samples), trials.target
        elif case.criteria.tolerance.min_share < 1:  # Such a model passes with a few boxes astray.
            remaining = case.gap(trials.predictions(trials.needed, trials.samples), trials.target)
            explanation.unexplained = judge(remaining, case.criteria)[0] != 'pass'
        if any(graft.is_only_a_place for suspect, graft in by_id.items() if suspect in trials.needed):
            explanation.unexplained = True
            explanation.notes.append(NO_FAULTY_OPERATOR)
            self.reconciled = None
        self._errors = trials.errors

    def _finding(self, suspect: str, trials: BoxTrials, graft: Graft | None) -> Finding | None:
        replaces = trials.alternatives.get(suspect)
        hypothesis = trials.needed - {replaces} | {suspect}
        samples = trials.witnesses if trials.closes else _telling_samples(trials, suspect)
        contrast = trials.contrast(suspect, hypothesis, samples)
        rivals = []
        if not contrast.without_cause.passes:
            if contrast.without_cause.summary.matched <= contrast.with_cause.summary.matched:  # type: ignore[union-attr]
                return None
            rivals = ['chance, since it brings no whole image into agreement']
        if graft:
            finding = graft.finding(contrast, rivals, self._case.accept)
        else:
            cause = self._causes[suspect]
            where = str(cause.locate(self._case.export))
            evidence = f'On these images either this or {replaces} accounts for the same boxes.' if replaces else ''
            finding = tested_finding(cause, where, contrast, evidence=evidence, rivals=rivals, accept=self._case.accept)
        # The loss of a cause that is the whole gap is the stage's own, and takes no run.
        if finding and finding.status != 'suspected' and (len(trials.needed) > 1 or not trials.closes or replaces):
            finding.loss = trials.loss_alone(suspect)
        return finding

    def _suspected_layer(self) -> list[Finding]:
        if not self._departures:
            return []
        layer = self._departures[0]
        evidence = f'{layer.description} is the first layer that departs even on correct inputs.'
        return [
            file_faults.classify(self._case.export.model, layer).finding('suspected', layer.module, evidence=evidence)
        ]


def _telling_samples(trials: BoxTrials, suspect: str) -> Samples:
    """Return an image that agrees only with the suspect, or else the witnesses. Fewer differences may be chance."""
    for sample in [*trials.witnesses, *trials.samples[:_IMAGES_FOR_A_PARTIAL_PROOF]]:
        after = trials.compare(trials.needed, sample)
        if after.agrees and after.matches and not trials.compare(trials.needed - {suspect}, sample).agrees:
            return [sample]
    return trials.witnesses
