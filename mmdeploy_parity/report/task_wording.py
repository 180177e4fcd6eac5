"""A comparison by a task's own measure, in words."""

from __future__ import annotations

from typing import cast

from mmdeploy_parity.compare.kinds import FINAL_COMPARATORS, TASK_COMPARATORS
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.results.tasks import TaskSummary
from mmdeploy_parity.settings import Tolerance

# Healthy int8 builds of real models reach half of this.
_LARGE_RAW_ERROR = 1.0
_CLASSES_NAMED = 6


def describe_gap(summary: TaskSummary) -> str:
    """Say in one line how far apart two models are."""
    return '; '.join([describe_agreement(summary), *(f'{name} {value:.4g}' for name, value in summary.figures.items())])


def describe_agreement(summary: TaskSummary) -> str:
    """Give the task's own measure, without the further figures."""
    comparators = FINAL_COMPARATORS if summary.rules else TASK_COMPARATORS
    parts = [comparators[summary.kind].describe_agreement(summary)]
    if summary.non_finite_samples:
        parts.insert(0, f'NaN or infinity on {summary.non_finite_samples} of {plural(summary.samples, "sample")}')
    return '; '.join(parts)


def describe_basis(summary: TaskSummary) -> str:
    """Say how much a verdict rests on."""
    noun = FINAL_COMPARATORS[summary.kind].sample_noun if summary.rules else 'sample'
    return f'{summary.kind} on {plural(summary.samples, noun)}'


def class_facts(summary: TaskSummary) -> list[tuple[str, str]]:
    worst = sorted(summary.by_class.items(), key=lambda item: item[1])
    named = ', '.join(f'{name} {iou:.4f}' for name, iou in worst[:_CLASSES_NAMED])
    return [('IoU by class', named + ', ...' * (len(worst) > _CLASSES_NAMED))] if worst and worst[0][1] < 1 else []


def describe_tolerance(tolerance: Tolerance, summary: TaskSummary) -> str:
    if summary.rules == 'strict':
        return FINAL_COMPARATORS[summary.kind].describe_strict_limits(tolerance)
    limit = 1 - tolerance.min_share if tolerance.max_loss is None else tolerance.max_loss
    drift = f', a mean drift of {tolerance.max_drift:g}' if tolerance.max_drift is not None and summary.drift else ''
    return f'a loss of {100 * limit:.3g}% of the results{drift}'


def summary_notes(stage: StageResult) -> list[str]:
    summary = cast(TaskSummary, stage.summary)
    notes = [fault for fault in summary.faults if fault != stage.reason]
    if stage.verdict != 'fail' and not summary.rules and (summary.raw_error or 0) > _LARGE_RAW_ERROR:
        notes.append(
            f'The raw outputs have a relative L2 error of {summary.raw_error:.3g}, which this task does not feel. '
            'If your program reads their values too, check them without --task.'
        )
    return notes
