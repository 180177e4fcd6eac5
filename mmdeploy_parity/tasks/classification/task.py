"""The task that checks a classifier, and the usual faults of a program around one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.explain.causes.application import AppSoftmax
from mmdeploy_parity.explain.causes.codebase import ExportedModel, editing
from mmdeploy_parity.explain.causes.imitated import Suspect
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.explain.faults import POST_PROCESSING, PREPROCESSING
from mmdeploy_parity.tasks.classification.causes import (
    CLASSIFICATION_CAUSES,
    mend_head,
    sdk_crash_warning,
    sdk_lacks_head,
)
from mmdeploy_parity.tasks.classification.codebase import Classification, MultiLabel
from mmdeploy_parity.tasks.codebases.causes import RESIZES
from mmdeploy_parity.tasks.codebases.program_faults import (
    changing,
    colour_faults,
    editing_result,
    filter_faults,
    program_fault,
)
from mmdeploy_parity.tasks.codebases.task import CodebaseTask


def classification_faults(export: ExportedModel) -> Iterator[Suspect]:
    if crop := export.step('CenterCrop').get('crop_size'):

        def stretch(step: dict) -> dict:
            filtering = {key: step[key] for key in ('backend', 'interpolation') if key in step}
            return dict(type='Resize', scale=crop, **filtering)

        yield program_fault(
            PREPROCESSING, 'size', editing('app_resize', RESIZES, stretch), 'stretches the whole image, with no crop'
        )
        shorter = changing('app_resize', ('ResizeEdge',), scale=int(np.min(crop)))
        yield program_fault(PREPROCESSING, 'size', shorter, "resizes the shorter edge to the crop's size")
    yield from filter_faults(export)
    yield from colour_faults(export)
    softmax = editing_result(AppSoftmax.id, lambda found: found.set_pred_score(found.pred_score.softmax(0)))
    yield Suspect(AppSoftmax(), POST_PROCESSING, softmax, 'scores')

    def count_from_one(found: Any) -> None:
        found.pred_score = torch.nn.functional.pad(found.pred_score, (1, 0))  # set_pred_score refuses another length.

    yield program_fault(
        POST_PROCESSING, 'labels', editing_result('app_label_offset', count_from_one), 'counts labels from 1'
    )


class ClassificationTask(CodebaseTask):
    codebase_types = (Classification, MultiLabel)
    causes = CLASSIFICATION_CAUSES
    faults = classification_faults
    served = "mmpretrain's image classifiers"

    def not_checked(self, evidence: Evidence[Arrays]) -> list[str]:
        predictions = evidence.converted.predictions.values()
        if isinstance(self.codebase, MultiLabel):
            unlabelled = 'The scores of the classes that are no labels, which it does not return.'
            classes = getattr(self.export.model.head, 'num_classes', np.inf)
            omits = any(len(found) > 2 and len(found[0]) < classes for found in predictions)
            return [*super().not_checked(evidence), *([unlabelled] if omits else [])]
        counts = [len(found[1]) for found in predictions if len(found) > 1]
        few = [f'Any scores but the best {max(counts)}, which are all that it returns.'] if counts else []
        return [*super().not_checked(evidence), *few]

    def sdk_crash_warning(self, pipeline: dict[str, Any]) -> str | None:
        return sdk_crash_warning(self.hosted_by('sdk', pipeline).export)

    def mends_sdk_crash(self, pipeline: dict[str, Any]) -> bool:
        return sdk_lacks_head(pipeline)

    def mend_pipeline(self, pipeline: dict[str, Any]) -> list[str]:
        return [*super().mend_pipeline(pipeline), *mend_head(self.hosted_by('sdk', pipeline).export)]
