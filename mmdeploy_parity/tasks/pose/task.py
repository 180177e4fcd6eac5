"""The task that checks a pose estimator, and the usual faults of a program around one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.causes.codebase import ExportedModel, editing
from mmdeploy_parity.explain.causes.imitated import Suspect
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.programs.explain.faults import POST_PROCESSING, PREPROCESSING
from mmdeploy_parity.tasks.codebases.program_faults import (
    changing,
    colour_faults,
    editing_result,
    filter_faults,
    program_fault,
)
from mmdeploy_parity.tasks.codebases.task import CodebaseTask
from mmdeploy_parity.tasks.pose.causes import AFFINE, BOX, POSE_CAUSES, USUAL_PADDING, codec_name
from mmdeploy_parity.tasks.pose.codebase import Pose
from mmdeploy_parity.tasks.pose.crop import StretchBox
from mmdeploy_parity.tasks.pose.peaks import leaving_peaks
from mmdeploy_parity.tasks.pose.people import LOWEST_SCORE, PEOPLE_CAUSES, People


def pose_faults(export: ExportedModel) -> Iterator[Suspect]:
    if isinstance(export.codebase, People):
        yield from filter_faults(export)
        yield from colour_faults(export)
        return
    for padding in sorted({1.0, USUAL_PADDING} - {export.step(BOX).get('padding', USUAL_PADDING)}):
        imitation = changing('app_padding', (BOX,), padding=padding)
        yield program_fault(PREPROCESSING, 'size', imitation, f'enlarges the box by a factor of {padding:g}')
    stretch = editing('app_resize', (AFFINE,), lambda step: StretchBox(tuple(step['input_size'])))
    yield program_fault(PREPROCESSING, 'size', stretch, 'stretches the bare box to the input')
    yield from filter_faults(export)
    yield from colour_faults(export)
    if codec_name(export) == 'MSRAHeatmap':
        plain = Imitation('app_rounding', patch=lambda model: leaving_peaks(model.head.decoder, lambda *_: True))
        yield program_fault(POST_PROCESSING, 'peaks', plain, "takes each heatmap's best cell, and does not refine it")

    def leave_in_input(found: Any) -> None:
        corner = found.input_center - found.input_scale / 2
        found.pred_instances.keypoints = (
            (found.pred_instances.keypoints - corner) / found.input_scale * found.input_size
        )

    unmapped = editing_result('app_rescale', leave_in_input)
    yield program_fault(POST_PROCESSING, 'mapping', unmapped, "leaves the points in the input's pixels")


class PoseTask(CodebaseTask):
    codebase_types = (Pose, People)
    causes = [*POSE_CAUSES, *PEOPLE_CAUSES]
    faults = pose_faults
    served = "mmpose's top-down estimators, RTMO and YOLOX-Pose"

    def prepare(self) -> None:
        super().prepare()
        if isinstance(self.codebase, People) and self.subject.settings.sdk:
            raise InputError("mmdeploy's SDK has no post-processing for RTMO or YOLOX-Pose. Leave out --sdk.")

    def not_checked(self, evidence: Evidence[Arrays]) -> list[str]:
        if isinstance(self.codebase, People):
            return [*super().not_checked(evidence), f'People with a score under {LOWEST_SCORE}.']
        boxes = 'Boxes: each whole image was taken for one object. A COCO file as --test-img gives boxes.'
        return [*super().not_checked(evidence), 'The detector that finds the boxes.' if self.subject.boxes else boxes]
