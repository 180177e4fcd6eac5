"""Hand a detector's evidence to the experiments in PyTorch, and take their results back."""

from __future__ import annotations

from collections.abc import Mapping

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.case import DetectorCase, Outputs
from mmdeploy_parity.explain.causes.graph import CheckpointMismatch
from mmdeploy_parity.explain.detector import Investigation
from mmdeploy_parity.explain.experiments import Experiments, FeatureCache, Hypothesis
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.runners.rounding import rounding_variants


def by_sample(evidence: Evidence[Detections]) -> tuple[Outputs, Outputs]:
    """Return the reference's detections and the converted model's, keyed as the experiments key them."""
    reference = {sample: evidence.reference[sample.name] for sample in evidence.samples}
    return reference, {sample: evidence.converted.predictions[sample.name] for sample in evidence.samples}


def settle_proposal_ties(
    case: DetectorCase, evidence: Evidence[Detections]
) -> tuple[Mapping[str, Detections], list[str]]:
    """Where a tie among proposals is all that separates the two models, let PyTorch decide it the other way."""
    if not rounding_variants(case.reference.model):
        return {}, []
    reference, converted = by_sample(evidence)
    experiments = Experiments(case, case.accepted_imitations, reference, converted, FeatureCache())
    settled = {}
    for sample in evidence.samples:
        # Once one image truly differs the verdict is decided, and each further one would cost ten runs.
        if not experiments.agrees_after_rounding(sample, Hypothesis()):
            break
        found = experiments.output(sample, Hypothesis())
        if found is not reference[sample]:
            settled[sample.name] = found
    images = plural(len(settled), 'image')
    note = f'Proposals tie in {images}. PyTorch was run with each tie decided as in the converted model.'
    return settled, [note] if settled else []


def explain_detector(case: DetectorCase, evidence: Evidence[Detections], search: Search, mismatch: str | None) -> None:
    """Run the investigation, and let the reference take on the accepted causes that it has proven.

    Args:
        mismatch: A sentence on the checkpoint's weights that did not load, if there are any.
    """
    explanation = search.explanation
    reference, converted = by_sample(evidence)
    investigation = Investigation(case, reference, converted, explanation, search.save)
    try:
        investigation.run()
    finally:
        if mismatch:
            _mention_checkpoint(explanation, mismatch)
    for finding in explanation.findings:
        if finding.id in search.accept and finding.status == 'proven':
            finding.status = 'accepted'
    if investigation.reconciled and all(finding.status == 'accepted' for finding in explanation.findings):
        imitated, undone = investigation.reconciled
        explanation.accepted_reference = {sample.name: found for sample, found in imitated.items()}
        if undone is not converted:
            explanation.accepted_converted = {sample.name: found for sample, found in undone.items()}


def _mention_checkpoint(explanation: Explanation, mismatch: str) -> None:
    cause = CheckpointMismatch()
    found = next((finding for finding in explanation.findings if finding.id == cause.id), None)
    if found:
        found.evidence += f' {mismatch}'
    elif explanation.unexplained:
        explanation.findings.append(cause.finding('suspected', 'checkpoint', evidence=mismatch))
