"""Phrases that every form of the report shares."""

from __future__ import annotations

from types import ModuleType

from mmdeploy_parity.report import detection_wording, tensor_wording
from mmdeploy_parity.results.explanation import Summary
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
    return facts
