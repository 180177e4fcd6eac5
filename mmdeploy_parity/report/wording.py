"""Phrases that every form of the report shares."""

from __future__ import annotations

from types import ModuleType

from mmdeploy_parity.report import detection_wording, tensor_wording
from mmdeploy_parity.results.explanation import Experiment, Summary
from mmdeploy_parity.results.report import StageResult


def _wording(summary: Summary) -> ModuleType:
    return detection_wording if summary.kind == 'detections' else tensor_wording


def describe_gap(summary: Summary) -> str:
    """Say in one line how far apart two models are."""
    return _wording(summary).describe_gap(summary)


def stage_title(stage: StageResult) -> str:
    rebuilt = ', rebuilt from the ONNX file' if stage.rebuilt else ''
    return f'after {stage.after} ({stage.runtime}, {stage.precision}{rebuilt})'


def stage_facts(stage: StageResult) -> list[tuple[str, str]]:
    """Return a stage's figures as labelled lines."""
    if not stage.summary.samples:
        return []
    facts = [('Checked', _wording(stage.summary).describe_basis(stage.summary)), ('Gap', describe_gap(stage.summary))]
    if stage.versus_onnx:
        facts.append(('Against ONNX', describe_gap(stage.versus_onnx)))
    if stage.tolerance:
        facts.append(('Tolerance', _wording(stage.summary).describe_tolerance(stage.tolerance, stage.summary)))
    facts += [('Probe', f'{probe.name}: {probe.verdict}. {probe.reason}') for probe in stage.probes]
    return facts


def blame(stage: StageResult) -> list[str]:
    """Name the steps that bring a stage's gap, each with the places within it."""
    return [
        f'{step.step}: {"; ".join(step.places)}' if step.places else step.step for step in stage.ladder if step.differs
    ]


def describe_experiment(experiment: Experiment) -> list[tuple[str, str]]:
    return [
        ('Experiment', experiment.method),
        ('With this cause', describe_gap(experiment.gap_with)),
        ('Without it', describe_gap(experiment.gap_without)),
    ]


def next_step(stage: StageResult) -> str | None:
    """Say what to do about a failed stage."""
    proven = [cause.id for cause in stage.causes if cause.status == 'proven']
    if stage.verdict != 'fail':
        return None
    if stage.unexplained:
        return f'{"Part of the" if proven else "The"} gap is unexplained.'
    return f'To live with these differences and check all else, add: --accept {" ".join(proven)}' if proven else None
