"""The task that checks a segmentor, and the usual faults of a program around one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mmengine.structures import PixelData

from mmdeploy_parity.explain.causes.codebase import ExportedModel, editing
from mmdeploy_parity.explain.causes.imitated import Suspect
from mmdeploy_parity.programs.explain.faults import POST_PROCESSING, PREPROCESSING
from mmdeploy_parity.tasks.codebases.program_faults import (
    changing,
    colour_faults,
    editing_result,
    filter_faults,
    program_fault,
)
from mmdeploy_parity.tasks.codebases.task import CodebaseTask
from mmdeploy_parity.tasks.segmentation.causes import SEGMENTATION_CAUSES
from mmdeploy_parity.tasks.segmentation.codebase import Segmentation


def segmentation_faults(export: ExportedModel) -> Iterator[Suspect]:
    if export.step('Resize').get('keep_ratio'):
        stretch = changing('app_resize', ('Resize',), keep_ratio=False)
        yield program_fault(PREPROCESSING, 'size', stretch, "stretches the image to Resize's scale")
        unresized = editing('app_resize', ('Resize',), lambda _: dict(type='Resize', scale_factor=1.0))
        yield program_fault(PREPROCESSING, 'size', unresized, 'does not resize the image')
    yield from filter_faults(export)
    yield from colour_faults(export)

    def count_from_one(found: Any) -> None:
        found.pred_sem_seg = PixelData(data=found.pred_sem_seg.data + 1)

    yield program_fault(
        POST_PROCESSING, 'labels', editing_result('app_label_offset', count_from_one), 'counts labels from 1'
    )


class SegmentationTask(CodebaseTask):
    codebase_types = (Segmentation,)
    causes = SEGMENTATION_CAUSES
    faults = segmentation_faults
    served = "mmseg's encoder-decoder models"
