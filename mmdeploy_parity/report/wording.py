"""Phrases that every form of the report shares."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import ModuleType

from mmdeploy_parity.report import detection_wording, task_wording, tensor_wording
from mmdeploy_parity.report.accuracy_wording import accuracy_facts
from mmdeploy_parity.report.advice import after_repair
from mmdeploy_parity.report.headlines import runs_on_npu
from mmdeploy_parity.report.text import percent
from mmdeploy_parity.results.explanation import Experiment, Finding, Summary
from mmdeploy_parity.results.report import BuildOption, RepairResult, Report, StageResult
from mmdeploy_parity.results.tasks import TaskSummary

_WORDINGS = {'detections': detection_wording, 'tensors': tensor_wording}


def _wording(summary: Summary) -> ModuleType:
    return _WORDINGS.get(summary.kind, task_wording)


def describe_gap(summary: Summary) -> str:
    """Say in one line how far apart two models are."""
    return _wording(summary).describe_gap(summary)


def describe_accepted_loss(stage: StageResult) -> str:
    """Name the accepted causes, and say what the file that ships loses with them."""
    assert stage.as_shipped and stage.accepted_loss is not None
    accepted = ', '.join(dict.fromkeys(cause.id for cause in stage.causes_with('accepted')))
    share, shipped = percent(stage.accepted_loss), stage.as_shipped
    gap = task_wording.describe_agreement(shipped) if isinstance(shipped, TaskSummary) else describe_gap(shipped)
    if shipped.kind == 'tensors':
        return f'With {accepted} accepted, the outputs are off by {share}: {gap}.'
    return f'With {accepted} accepted, {share} of the results are lost, changed or invented: {gap}.'


def describe_cause(cause: Finding) -> str:
    harm = '' if cause.loss is None else f', which harms {percent(cause.loss)} of the results'
    return f'{cause.id} at {cause.where}{harm}'


def stage_facts(stage: StageResult) -> list[tuple[str, str]]:
    """Return a stage's figures as labelled lines."""
    if not stage.summary.samples:
        return []
    facts = [('Checked', _wording(stage.summary).describe_basis(stage.summary))]
    if stage.accepted_loss is not None and stage.as_shipped:
        facts.append(('Accepted loss', f'{percent(stage.accepted_loss)}: {describe_gap(stage.as_shipped)}'))
        facts.append(('With those set aside', stage.remainder))
    else:
        facts += _gap_facts(stage)
    if stage.versus_onnx:
        facts.append(('Against ONNX', describe_gap(stage.versus_onnx)))
    if stage.tolerance:
        facts.append(('Tolerance', _wording(stage.summary).describe_tolerance(stage.tolerance, stage.summary)))
    facts += [('Probe', f'{probe.name}: {probe.verdict}. {probe.reason}') for probe in stage.probes]
    return facts + accuracy_facts(stage)


def _gap_facts(stage: StageResult) -> list[tuple[str, str]]:
    facts = [('Gap', describe_gap(stage.summary))]
    if stage.summary.kind == 'detections' and stage.summary.harm:
        facts.append(('Strict rules', detection_wording.describe_outcomes(stage.summary)))
    if isinstance(stage.summary, TaskSummary):
        facts += task_wording.class_facts(stage.summary)
    return facts


def assumed_facts(report: Report) -> list[tuple[str, str]]:
    return [('Assumed', report.assumed)] if report.assumed else []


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
    proven = [cause for stage in report.stages if stage.has_gap for cause in stage.causes_with('proven')]
    fixable = any(cause.can_fix and not cause.in_program for cause in proven)
    return [*command, '--fix'] if is_ours and fixable and not report.repair and 'judge' not in command[:3] else None


def repair_facts(repair: RepairResult) -> list[tuple[str, str]]:
    """Return what a repair did and what it costs, as labelled lines."""
    facts = [('Result', repair.reason), *not_checked_facts(repair)]
    for cause in repair.applied:
        facts.append(('Repaired', f'{cause}: {repair.effects[cause]}' if cause in repair.effects else cause))
    facts += [('Remains', f'{cause}: {repair.reasons.get(cause, "")}') for cause in repair.remaining]
    if advice := after_repair(repair):
        facts.append(('Next', advice))
    if repair.choice:
        facts.append(('Chosen', repair.choice))
    price = repair.price
    if latency := shipped_latency(repair):
        before, after = latency
        facts.append(('Latency', f'{before:.1f} ms -> {after:.1f} ms in ONNX Runtime ({after / before:.2f} times)'))
    if price.file_bytes:
        facts.append(('Size', ' -> '.join(f'{size / 1e6:.2f} MB' for size in price.file_bytes)))
    facts += [('Price', note) for note in price.notes]
    if price.layers_out_of_int8 is not None:
        facts.append(('Left int8', f'{price.layers_out_of_int8} of the layers'))
    return facts


def shipped_latency(repair: RepairResult) -> tuple[float, float] | None:
    """Return the latency before and after a repair. ONNX Runtime's says nothing about a model for an NPU."""
    return None if any(map(runs_on_npu, repair.stages)) else repair.price.onnxruntime_latency_ms


def build_table(repair: RepairResult) -> list[Sequence[str]]:
    """Return the builds to choose among, under a heading."""
    heading = ('Build', 'Verdict', 'Loss', 'fp16', 'Traffic', 'Size', 'Outputs')
    return [heading, *map(_build_row, repair.builds)] if repair.builds else []


def _build_row(build: BuildOption) -> Sequence[str]:
    shares = ['' if share is None else percent(share) for share in (build.loss, build.fp16_share)]
    sizes = ['' if size is None else f'{size / 1e6:.1f} MB' for size in (build.traffic_bytes, build.size_bytes)]
    name = f'{build.name} (chosen)' if build.chosen else build.name
    return (name, build.verdict, *shares, *sizes, 'same' if build.same_outputs else 'changed')


def repair_files(repair: RepairResult) -> list[tuple[str, str]]:
    configs = [
        ('Deploy config', repair.deploy_cfg),
        ('Model config', repair.model_cfg),
        ('Settings', repair.rknn_settings),
        ('Rebuild with', repair.convert_script),
    ]
    configs += [(f'Build: {build.name}', build.folder) for build in repair.builds if not build.chosen]
    return [('Model', file) for file in repair.model_files] + [(label, file) for label, file in configs if file]


def other_notes(stage: StageResult) -> list[str]:
    """Return the notes that do not follow from the figures. An older run does not say which those are."""
    of_figures = summary_notes(stage) if stage.summary_notes is None else stage.summary_notes
    return [note for note in stage.notes if note not in of_figures]
