"""A comparison of detections, in words."""

from __future__ import annotations

from typing import cast

from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.detections import DetectionSummary, PointHarm
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.settings import Tolerance

_COARSE = 0.1


def describe_gap(summary: DetectionSummary) -> str:
    """Say in one line how far apart two models are."""
    harm = summary.harm
    if harm is None or summary.non_finite_samples:
        return describe_outcomes(summary)
    counts = {
        'lost': harm.lost,
        'relabelled': harm.relabelled,
        'tipped over a cut by rounding': harm.objects - harm.kept - harm.lost - harm.relabelled,
        'invented': harm.invented,
    }
    parts = [f'{harm.kept} of {harm.objects} kept', *(f'{count} {kind}' for kind, count in counts.items() if count)]
    means = [f'mean IoU {1 - harm.overlap_error.value:.3f}'] if harm.overlap_error else []
    means += [f'mean mask IoU {1 - harm.mask_error.value:.3f}'] if harm.mask_error else []
    means += (
        [f'box bias {harm.box_bias.value:.1%}', f'score bias {harm.mean_score_change:+.3f}'] if harm.box_bias else []
    )
    return '; '.join(filter(None, [', '.join(parts), ', '.join(means), _describe_points(harm.keypoints)]))


def _describe_points(harm: PointHarm | None) -> str:
    if harm is None or harm.drift is None:
        return ''
    changed = f'{harm.moved} of {harm.points} keypoints moved, {harm.rescored} rescored'
    return f'{changed}, normalised mean error {harm.drift.value:.2g}'


def describe_outcomes(summary: DetectionSummary) -> str:
    """Say what the strict rules make of the boxes."""
    kinds = ('shifted', 'rescored', 'relabelled', 'missing', 'extra', 'borderline')
    counts = [f'{getattr(summary, kind)} {kind}' for kind in kinds if getattr(summary, kind)]
    extremes = [
        template.format(value)
        for template, value in (
            ('shift up to {:.3g} px', summary.max_shift_px),
            ('IoU down to {:.3f}', summary.min_iou),
            ('score delta up to {:.2g}', summary.max_score_delta),
            ('mask IoU down to {:.3f}', summary.min_mask_iou),
            ('keypoint shift up to {:.3g} px', summary.max_point_shift_px),
            ('keypoint score delta up to {:.2g}', summary.max_point_score_delta),
        )
        if value is not None
    ]
    share = f' ({summary.share:.0%})' if summary.harm and summary.share is not None else ''
    return '; '.join(filter(None, [', '.join([f'{summary.matched} matched{share}', *counts]), ', '.join(extremes)]))


def describe_basis(summary: DetectionSummary) -> str:
    """Say how much a verdict rests on."""
    return f'{plural(summary.reference_count, "detection")} of the reference in {plural(summary.samples, "image")}'


def describe_tolerance(tolerance: Tolerance, summary: DetectionSummary) -> str:
    if summary.harm and tolerance.max_loss is not None:
        limits = (
            ('{:.0%} lost or invented', tolerance.max_loss),
            ('mean IoU >= {:g}', tolerance.min_mean_iou),
            ('box bias {:.0%}', tolerance.max_box_bias),
            ('score bias {:g}', tolerance.max_score_bias),
        )
        return ', '.join(template.format(limit) for template, limit in limits if limit is not None)
    rules = [
        f'corners within {tolerance.max_shift_px:g} px' if tolerance.max_shift_px is not None else '',
        f'IoU >= {tolerance.min_iou:g}' if tolerance.min_iou is not None else '',
        f'score within {tolerance.max_score_delta:g}',
        f'mask IoU >= {tolerance.min_mask_iou:g}' if summary.min_mask_iou is not None else '',
        'the same for keypoints' if summary.keypoints else '',
    ]
    return ', '.join(filter(None, rules))


def summary_notes(stage: StageResult) -> list[str]:
    summary, notes = cast(DetectionSummary, stage.summary), []
    if harm := summary.harm:
        groups = [f'{group.lost} of the {group.objects} {group.name}' for group in harm.groups]
        notes += [f'Lost far more often than the others: {"; ".join(groups)}.'] if groups else []
        notes += [f'Images that lose all their objects: {len(harm.emptied)}.'] if harm.emptied else []
    # A gap that the export brings, such as a stretch, is not the work of rounding.
    own = cast(DetectionSummary, stage.versus_onnx or summary).harm
    if own and own.overlap_error and own.overlap_error.value > _COARSE and 2 * own.kept > own.objects:
        advice = ' If the graph decodes its own boxes, doing that on the host keeps them out of int8.'
        notes.append(
            f'The boxes are coarse: those that are kept have a mean IoU of {1 - own.overlap_error.value:.2f}. '
            f'That lowers mAP at high IoU.{advice * (stage.precision == "int8")}'
        )
    if summary.too_close_to_call:
        notes.append('The share is too close to call: its 95% interval includes the limit. Test on more images.')
    if summary.differences_below_threshold:
        notes.append(
            f'Differences below score {stage.score_threshold or 0:g}: {summary.differences_below_threshold}. '
            'They take no part in the verdict, but can move mAP.'
        )
    return notes
