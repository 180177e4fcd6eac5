"""The codebases whose models are judged on their results. Importing this module fills the catalogue of causes."""

from __future__ import annotations

from typing import NamedTuple

from mmdeploy_parity.explain.causes import registered  # noqa: F401
from mmdeploy_parity.explain.causes.opset import OpsetTooLow
from mmdeploy_parity.registry import CAUSES
from mmdeploy_parity.tasks.classification.task import ClassificationTask
from mmdeploy_parity.tasks.codebases.sizes import NAMED_IN_CRASHES
from mmdeploy_parity.tasks.deployed import DeployedTask
from mmdeploy_parity.tasks.detection.task import DetectionTask
from mmdeploy_parity.tasks.pose.task import PoseTask
from mmdeploy_parity.tasks.segmentation.task import SegmentationTask


class Support(NamedTuple):
    """How the models of one codebase are checked.

    Attributes:
        task: Says which of the models it serves, and holds their causes and the faults of programs around them.
        stage: The name of the stage that runs the task.
    """

    task: type[DeployedTask]
    stage: str


# The keys are mmdeploy's names for the codebases.
CODEBASES = {
    'mmdet': Support(DetectionTask, 'DetectionParity'),
    'mmyolo': Support(DetectionTask, 'DetectionParity'),
    'mmseg': Support(SegmentationTask, 'SegmentationParity'),
    'mmpose': Support(PoseTask, 'PoseParity'),
    'mmpretrain': Support(ClassificationTask, 'ClassificationParity'),
}

# Where a detector has a cause of the same id, the catalogue keeps the detector's.
for _cause in (
    *SegmentationTask.causes,
    *PoseTask.causes,
    *ClassificationTask.causes,
    OpsetTooLow(),
    *NAMED_IN_CRASHES,
):
    if _cause.id not in CAUSES.module_dict:
        CAUSES.register_module(_cause.id, module=type(_cause))
