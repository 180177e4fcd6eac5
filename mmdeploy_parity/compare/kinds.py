"""The comparators, by the kind of their summaries."""

from __future__ import annotations

from mmdeploy_parity.compare.comparator import Comparator, Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.compare.tensors import TensorComparator
from mmdeploy_parity.results.detections import SelectionRules
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.settings import Tolerance

COMPARATORS: dict[str, type[Comparator]] = {
    DetectionComparator.kind: DetectionComparator,
    TensorComparator.kind: TensorComparator,
}


def comparator_of(stage: StageResult) -> Comparator:
    """Return the comparator that judges as a stage's result says."""
    threshold = Criteria.score_threshold if stage.score_threshold is None else stage.score_threshold
    criteria = Criteria(stage.tolerance or Tolerance(), threshold, stage.selection_rules or SelectionRules())
    return COMPARATORS[stage.summary.kind](criteria)
