"""A comparison of detections, in words."""

from __future__ import annotations

from typing import cast

from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.settings import Tolerance


def describe_gap(summary: DetectionSummary) -> str:
    """Say in one line how far apart two models are."""
    kinds = ('shifted', 'rescored', 'relabelled', 'missing', 'extra', 'borderline')
    counts = [f'{getattr(summary, kind)} {kind}' for kind in kinds if getattr(summary, kind)]
    extremes = [
        template.format(value)
        for template, value in (
            ('shift up to {:.3g} px', summary.max_shift_px),
            ('IoU down to {:.3f}', summary.min_iou),
            ('score delta up to {:.2g}', summary.max_score_delta),
            ('mask IoU down to {:.3f}', summary.min_mask_iou),
        )
        if value is not None
    ]
    return '; '.join(filter(None, [', '.join([f'{summary.matched} matched', *counts]), ', '.join(extremes)]))


def describe_basis(summary: DetectionSummary) -> str:
    """Say how much a verdict rests on."""
    return f'{plural(summary.reference_count, "detection")} of PyTorch in {plural(summary.samples, "image")}'


def describe_tolerance(tolerance: Tolerance, summary: DetectionSummary) -> str:
    rules = [
        f'corners within {tolerance.max_shift_px:g} px' if tolerance.max_shift_px is not None else '',
        f'IoU >= {tolerance.min_iou:g}' if tolerance.min_iou is not None else '',
        f'score within {tolerance.max_score_delta:g}',
        f'mask IoU >= {tolerance.min_mask_iou:g}' if summary.min_mask_iou is not None else '',
    ]
    return ', '.join(filter(None, rules))


def summary_notes(stage: StageResult) -> list[str]:
    summary, notes = cast(DetectionSummary, stage.summary), []
    if summary.too_close_to_call:
        notes.append('The share is too close to call: its 95% interval includes the limit. Test on more images.')
    if summary.differences_below_threshold:
        notes.append(
            f'Differences below score {stage.score_threshold or 0:g}: {summary.differences_below_threshold}. '
            'They take no part in the verdict, but can move mAP.'
        )
    return notes
