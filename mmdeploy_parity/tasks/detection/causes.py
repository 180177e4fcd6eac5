"""Hand a detector's evidence to the experiments in PyTorch, and take their results back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from itertools import takewhile

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.case import DetectorCase, Outputs, differs
from mmdeploy_parity.explain.causes.fixed_shape import FixedInputShape
from mmdeploy_parity.explain.causes.graph import CheckpointMismatch
from mmdeploy_parity.explain.detector import DetectorInvestigation
from mmdeploy_parity.explain.experiments import FeatureCache, detector_trials
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.explain.file_shape import Refusal, find_refusal
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.models.rounding import rounding_variants
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.results.explanation import Finding


def settle_proposal_ties(
    case: DetectorCase, evidence: Evidence[Detections]
) -> tuple[Mapping[str, Detections], list[str]]:
    """Where a tie among proposals is all that separates the two models, let PyTorch decide it the other way."""
    if not rounding_variants(case.reference.model):
        return {}, []
    reference, converted = evidence.reference, evidence.converted.predictions
    trials = detector_trials(case, case.accepted_imitations, evidence.samples, reference, converted, FeatureCache())
    # Once one image truly differs the verdict is decided, and each further one would cost ten runs.
    agreeing = trials.predictions(frozenset(), takewhile(partial(trials.agrees, frozenset()), evidence.samples))
    settled = {name: found for name, found in agreeing.items() if found is not reference[name]}
    images = plural(len(settled), 'image')
    note = f'Proposals tie in {images}. PyTorch was run with each tie decided as in the converted model.'
    return settled, [note] if settled else []


def explain_detector(case: DetectorCase, evidence: Evidence[Detections], search: Search, mismatch: str | None) -> None:
    """Run the investigation, and let the reference take on the accepted causes that it has proven.

    Args:
        mismatch: A sentence on the checkpoint's weights that did not load, if there are any.
    """
    explanation, samples = search.explanation, evidence.samples
    reference, converted = evidence.reference, evidence.converted.predictions
    refusal = find_refusal(case, samples, converted)
    if refusal:
        refused_gap = case.gap(reference, converted, refusal.samples)
        # The other causes are sought where the file gives results.
        samples = [*(sample for sample in samples if sample not in refusal.samples), *refusal.copies]
        reference, converted = {**reference, **refusal.reference}, {**converted, **refusal.converted}
    investigation = DetectorInvestigation(case, samples, reference, converted, search)
    try:
        if refusal and not differs(case.gap(reference, converted, samples)):
            explanation.unexplained = False
        else:
            investigation.run()
    finally:
        if refusal:
            explanation.findings.append(_fixed_shape(case, refusal, refused_gap, investigation.reconciled))
        if mismatch:
            _mention_checkpoint(explanation, mismatch)
    if investigation.reconciled and all(finding.status == 'accepted' for finding in explanation.findings):
        explanation.accepted_reference, undone = investigation.reconciled
        if undone is not converted:
            explanation.accepted_converted = undone


def _fixed_shape(
    case: DetectorCase, refusal: Refusal, refused_gap: DetectionSummary, reconciled: tuple[Outputs, Outputs] | None
) -> Finding:
    height, width = refusal.shape
    ours, theirs = reconciled or (refusal.reference, refusal.converted)
    method = "Refused images were run again, resized so that their input has the file's shape."
    # That the file runs is the effect. Whether its results are then right is a matter of the other causes.
    ran = case.gap(ours, theirs, refusal.copies)
    contrast = Contrast(method, Judgement('fail', '', refused_gap, math.inf), Judgement('pass', '', ran, 0.0))
    evidence = f'It takes {width}x{height}, and refuses {plural(len(refusal.samples), "image")}.'
    finding = tested_finding(FixedInputShape(), 'input', contrast, evidence=evidence)
    finding.can_accept = False
    return finding


def _mention_checkpoint(explanation: Explanation, mismatch: str) -> None:
    cause = CheckpointMismatch()
    found = next((finding for finding in explanation.findings if finding.id == cause.id), None)
    if found:
        found.evidence += f' {mismatch}'
    elif explanation.unexplained:
        explanation.findings.append(cause.finding('suspected', 'checkpoint', evidence=mismatch))
