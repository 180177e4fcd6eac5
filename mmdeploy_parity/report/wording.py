"""Phrases that every form of the report shares."""

from __future__ import annotations

import re
from types import ModuleType

from mmdeploy_parity.report import detection_wording, task_wording, tensor_wording
from mmdeploy_parity.report.accuracy_wording import accuracy_facts
from mmdeploy_parity.report.advice import after_repair, proven_causes
from mmdeploy_parity.results.explanation import Experiment, Summary
from mmdeploy_parity.results.report import RepairResult, Report, StageResult
from mmdeploy_parity.results.tasks import TaskSummary

_WORDINGS = {'detections': detection_wording, 'tensors': tensor_wording}


def _wording(summary: Summary) -> ModuleType:
    return _WORDINGS.get(summary.kind, task_wording)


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
    if stage.summary.kind == 'detections' and stage.summary.harm:
        facts.append(('Strict rules', detection_wording.describe_outcomes(stage.summary)))
    if isinstance(stage.summary, TaskSummary):
        facts += task_wording.class_facts(stage.summary)
    if stage.versus_onnx:
        facts.append(('Against ONNX', describe_gap(stage.versus_onnx)))
    if stage.tolerance:
        facts.append(('Tolerance', _wording(stage.summary).describe_tolerance(stage.tolerance, stage.summary)))
    facts += [('Probe', f'{probe.name}: {probe.verdict}. {probe.reason}') for probe in stage.probes]
    return facts + accuracy_facts(stage)


def not_checked_facts(result: StageResult | RepairResult) -> list[tuple[str, str]]:
    return [('Not checked', ' '.join(result.not_checked))] if result.not_checked else []


def summary_notes(stage: StageResult) -> list[str]:
    """Return the notes that follow from a stage's figures."""
    return _wording(stage.summary).summary_notes(stage)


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


def next_command(report: Report) -> list[str] | None:
    """Return the command that repairs what this run has proven, if the run came from one of our commands."""
    command = report.provenance.command
    is_ours = any(re.search(r'(mmdeploy[-_]parity|deploy_parity\.py|__main__\.py)$', part) for part in command[:2])
    fixable = any(cause.can_fix for stage in report.stages if stage.verdict == 'fail' for cause in proven_causes(stage))
    return [*command, '--fix'] if is_ours and fixable and not report.repair and 'judge' not in command[:3] else None


def repair_facts(repair: RepairResult) -> list[tuple[str, str]]:
    """Return what a repair did and what it costs, as labelled lines."""
    facts = [('Result', repair.reason), *not_checked_facts(repair)]
    facts += [('Repaired', ', '.join(repair.applied))] if repair.applied else []
    facts += [('Remains', f'{cause}: {repair.reasons.get(cause, "")}') for cause in repair.remaining]
    if advice := after_repair(repair):
        facts.append(('Next', advice))
    price = repair.price
    if price.onnxruntime_latency_ms:
        before, after = price.onnxruntime_latency_ms
        facts.append(('Latency', f'{before:.1f} ms -> {after:.1f} ms in ONNX Runtime ({after / before:.2f} times)'))
    if price.file_bytes:
        facts.append(('Size', ' -> '.join(f'{size / 1e6:.2f} MB' for size in price.file_bytes)))
    facts += [('Price', note) for note in price.notes]
    if price.layers_out_of_int8 is not None:
        facts.append(('Left int8', f'{price.layers_out_of_int8} of the layers'))
    return facts


def repair_files(repair: RepairResult) -> list[tuple[str, str]]:
    configs = [
        ('Deploy config', repair.deploy_cfg),
        ('Model config', repair.model_cfg),
        ('Settings', repair.rknn_settings),
    ]
    return [('Model', file) for file in repair.model_files] + [(label, file) for label, file in configs if file]
