"""The comparators, by the kind of their summaries."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.compare.comparator import Comparator, Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.compare.final.base import FinalComparator
from mmdeploy_parity.compare.final.classification import FinalClassification
from mmdeploy_parity.compare.final.keypoints import FinalKeypoints
from mmdeploy_parity.compare.final.multi_label import FinalMultiLabel
from mmdeploy_parity.compare.final.poses import FinalPoses
from mmdeploy_parity.compare.final.segmentation import FinalSegmentation
from mmdeploy_parity.compare.measures.base import TaskComparator
from mmdeploy_parity.compare.measures.classification import ClassificationComparator
from mmdeploy_parity.compare.measures.embedding import EmbeddingComparator
from mmdeploy_parity.compare.measures.keypoints import KeypointComparator
from mmdeploy_parity.compare.measures.segmentation import SegmentationComparator
from mmdeploy_parity.compare.measures.text import TextComparator
from mmdeploy_parity.compare.tensors import TensorComparator
from mmdeploy_parity.results.detections import SelectionRules
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.settings import Tolerance

TASK_COMPARATORS: dict[str, type[TaskComparator]] = {
    ClassificationComparator.kind: ClassificationComparator,
    SegmentationComparator.kind: SegmentationComparator,
    KeypointComparator.kind: KeypointComparator,
    TextComparator.kind: TextComparator,
    EmbeddingComparator.kind: EmbeddingComparator,
}
FINAL_COMPARATORS: dict[str, type[FinalComparator]] = {
    FinalClassification.kind: FinalClassification,
    FinalSegmentation.kind: FinalSegmentation,
    FinalKeypoints.kind: FinalKeypoints,
    FinalMultiLabel.kind: FinalMultiLabel,
    FinalPoses.kind: FinalPoses,
}
COMPARATORS: dict[str, type[Comparator]] = {
    DetectionComparator.kind: DetectionComparator,
    TensorComparator.kind: TensorComparator,
    **TASK_COMPARATORS,
}


def comparator_of(stage: StageResult, class_names: Sequence[str] = ()) -> Comparator:
    """Return the comparator that judges as a stage's result says."""
    threshold = Criteria.score_threshold if stage.score_threshold is None else stage.score_threshold
    rules = stage.selection_rules or SelectionRules()
    kinds = FINAL_COMPARATORS if getattr(stage.summary, 'rules', None) else COMPARATORS
    samples_differ = stage.summary.control is not None
    criteria = Criteria(stage.tolerance or Tolerance(), threshold, rules, class_names, samples_differ)
    return kinds[stage.summary.kind](criteria)
