"""The sentence that goes with each verdict. It names things as the user does, and blames the party at fault."""

from __future__ import annotations

from mmdeploy_parity.results.report import RepairResult, Report, StageResult

_SIMULATOR = 'rknn-simulator'
_AROUND_THE_MODEL = {
    'application': 'your program',
    'results': "your program's results file",
    'mmdeploy-sdk': "mmdeploy's SDK",
    'recorded': 'the board',
}
_PROGRAM_MUST_CHANGE = 'The model is right as it is, and your program must change'


def subject(stage: StageResult) -> str:
    """Name what a stage has checked."""
    if stage.runtime in _AROUND_THE_MODEL:
        return _AROUND_THE_MODEL[stage.runtime]
    return f"{_model_name(stage)} on your program's input" if stage.fed_by_program else _model_name(stage)


def _model_name(stage: StageResult) -> str:
    if stage.runtime == _SIMULATOR:
        rebuilt = ', rebuilt from the ONNX file' if stage.rebuilt else ''
        return f'the RKNN model ({stage.precision}, simulator{rebuilt})'
    if stage.runtime != 'onnxruntime':
        return f'the converted model ({stage.runtime}, {stage.precision})'
    return 'the ONNX model' if stage.precision == 'fp32' else f'the ONNX model ({stage.precision})'


def stage_title(stage: StageResult) -> str:
    """Name a stage. That of a conversion also says which step it follows."""
    step = '' if stage.runtime in _AROUND_THE_MODEL or stage.fed_by_program else f', after {stage.after}'
    return capitalised(f'{subject(stage)}{step}')


def stage_headline(stage: StageResult) -> str:
    return f'{_statement(subject(stage), stage)}. {stage.reason}'.rstrip()


def repair_title(repair: RepairResult) -> str:
    if not repair.stages:
        return 'The repair'
    return 'The repaired model' if repair.changes_model else 'The unchanged model, fed rightly'


def repair_headline(repair: RepairResult) -> str:
    if not repair.stages:
        return repair.reason
    if not repair.changes_model and repair.verdict == 'pass':
        return f'{_PROGRAM_MUST_CHANGE}. With the right input: {repair.reason}'
    deciding = [stage for stage in repair.stages if stage.verdict == repair.verdict]
    if not deciding:  # Something else than the model holds the verdict down, and the reason names it.
        return repair.reason
    return f'{_statement(repair_title(repair), deciding[-1])}. {repair.reason}'


def run_headline(report: Report) -> str:
    """Say what the exit code means, in a sentence without figures."""
    repair, verdict = report.repair, report.final_verdict
    stages = [stage for stage in report.stages if stage.verdict == verdict]
    if not (repair and repair.stages):
        return _headline_of(stages, verdict)
    if verdict == 'pass' and not repair.changes_model:
        return _PROGRAM_MUST_CHANGE
    if rechecked := [stage for stage in repair.stages if stage.verdict == verdict]:
        return _statement(repair_title(repair), rechecked[-1])
    # The repaired model passes, so it is what lies around it that does not.
    return _headline_of([stage for stage in stages if stage.runtime in _AROUND_THE_MODEL], verdict)


def _headline_of(stages: list[StageResult], verdict: str) -> str:
    """Speak of the last stage if all pass, and otherwise of the first that has the run's verdict."""
    if not stages:
        return 'This run cannot tell whether the conversion is right'
    stage = stages[-1] if verdict == 'pass' else stages[0]
    if lies_in_program(stage) and stage.runtime not in _AROUND_THE_MODEL:
        return 'Your program feeds the model wrongly'
    return _statement(subject(stage), stage)


def lies_in_program(stage: StageResult) -> bool:
    """Whether the user's program accounts for all of a stage's gap."""
    proven = stage.causes_with('proven')
    return bool(proven) and not stage.unexplained and all(cause.in_program for cause in proven)


def runs_on_npu(stage: StageResult) -> bool:
    return stage.runtime == _SIMULATOR


def capitalised(text: str) -> str:
    return text if text.startswith('mmdeploy') else f'{text[:1].upper()}{text[1:]}'


def _statement(name: str, stage: StageResult) -> str:
    reference = 'the first run' if stage.baseline else stage.reference
    if stage.verdict == 'fail':
        predicate = f'does not match {reference}'
    elif stage.verdict == 'pass':
        predicate = f'matches {reference}' + (', but for what you accept' if stage.causes_with('accepted') else '')
    else:
        predicate = f'may or may not match {reference}' if stage.summary.samples else 'could not be checked'
    return capitalised(f'{name} {predicate}')
