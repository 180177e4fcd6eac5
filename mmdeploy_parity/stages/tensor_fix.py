"""``--fix`` for an ONNX model with the user's own toolkit settings. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.causes.general import RKNN_CAUSES
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.repair.holdout import hold_out
from mmdeploy_parity.repair.price import latency_ms
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import ConfigChange, RepairResult, StageResult
from mmdeploy_parity.runners.onnx import OnnxEngine
from mmdeploy_parity.runtimes.rknn.explain.contract import input_contract
from mmdeploy_parity.runtimes.rknn.repair.edits import EditedBuild, save_build, settings_of
from mmdeploy_parity.runtimes.rknn.repair.mend import BUILD_CAUSES, Mended, mend
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME, Simulator
from mmdeploy_parity.stages.recheck import (
    NO_SAMPLE_LEFT,
    NOTHING_TRIED,
    OUT_OF_BUDGET,
    UNCONFIRMED,
    Recheck,
    found_causes,
)
from mmdeploy_parity.stages.tensor_judge import RknnRun, TensorJudge
from mmdeploy_parity.store.work_dir import WorkDir

_ADVICE = {cause.id: cause.advice for cause in RKNN_CAUSES}


def fix_rknn(
    result: RepairResult,
    judge: TensorJudge,
    rknn: RknnRun,
    stages: Sequence[StageResult],
    folder: WorkDir,
    budget: Budget,
) -> None:
    """Repair the build and the call, and fill in ``result``.

    Args:
        stages: The check of ``rknn``: the simulator's stage, and then that of a board if there is one.
    """
    # An accepted cause would drown what the other repairs gain, so it is repaired with them.
    found = found_causes(stages[:1], 'accepted')
    in_call = [cause for cause in found if cause.startswith('input_')]
    result.verdict, result.reason = ('fail' if 'fail' in (stage.verdict for stage in stages) else 'inconclusive'), ''
    result.remaining = found_causes(stages, 'suspected')
    folder.private.mkdir(parents=True, exist_ok=True)
    with folder.claim(), tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch:
        mended = Mended(EditedBuild(rknn.model.build), True, [], [])
        fitted: list[int] = []
        if stages[0].verdict == 'fail' and (set(found) - set(in_call) or stages[0].unexplained):
            with judge.run.terminal.step('Repairing the RKNN model'):
                mended, fitted = _mend(judge, rknn, found, Path(scratch), budget)
        if mended.edited_build.changes or (in_call and budget.builds):
            verdict, result.verdict = result.verdict, 'inconclusive'
            try:
                _recheck(result, judge, rknn, mended, fitted if mended.edited_build.changes else [], folder)
            except RunnerError as error:
                result.verdict, result.reason = verdict, judge.run.explain_error(error)
            else:
                others = [cause for cause in result.remaining if cause not in (*in_call, *BUILD_CAUSES)]
                _account(
                    result, [*in_call, *mended.repaired], list(dict.fromkeys([*mended.remaining, *others])), stages
                )
    if budget.exhausted and result.verdict != 'pass':
        judge.run.notice(OUT_OF_BUDGET)
    result.reason = result.reason or NOTHING_TRIED
    for cause in result.remaining:
        tried = result.stages and cause in (*in_call, *mended.repaired)
        no_repair = f'{"No repair passed. " * (cause in BUILD_CAUSES)}{_ADVICE.get(cause, "It was not repaired.")}'
        result.reasons[cause] = UNCONFIRMED if tried else no_repair


def _mend(
    judge: TensorJudge, rknn: RknnRun, found: Collection[str], scratch: Path, budget: Budget
) -> tuple[Mended, list[int]]:
    """Return the repaired conversion, and the positions of the samples that it is fitted to."""

    def fails(position: int) -> bool:
        return not judge.case(rknn, [position]).judge([rknn.outputs[position]]).passes

    fitted, _ = hold_out(judge.positions, fails)
    case = judge.case(rknn, fitted)
    return mend(case, found, scratch, budget, may_split=True, python=judge.settings.rknn_python), fitted


def _recheck(
    result: RepairResult, judge: TensorJudge, rknn: RknnRun, mended: Mended, fitted: Sequence[int], folder: WorkDir
) -> None:
    """Build from the saved files, which shows that they reproduce the result, and judge that build."""
    conversion, terminal = mended.edited_build, judge.run.terminal
    onnx_file, settings_file = folder.path / rknn.model.build.onnx_file.name, folder.path / 'rknn.json'
    rknn_file = onnx_file.with_suffix('.rknn')
    rknn_file.unlink(missing_ok=True)  # An earlier repair's must not stand beside this one's settings.
    save_build(conversion.build, onnx_file, settings_file)
    model = RknnModel(read_build(settings_file, onnx_file))
    with Worker(judge.settings.rknn_python) as worker:
        with terminal.step(f'Building the repaired RKNN model ({model.build.precision})'):
            simulator = Simulator(worker, model.build)
            simulator.export(rknn_file)
        samples = terminal.track(rknn.inputs, 'Running the simulator')
        outputs = [conversion.join(model.infer(simulator, model.right_feed(inputs))) for inputs in samples]
    plain = judge.settings.model_copy(update=dict(explain=False, accept=[]))
    judge = replace(judge, run=Recheck(judge.run), settings=plain)
    stage = judge.stage('onnx2rknn', RUNTIME, model.build.precision, outputs)
    # It must pass on every sample, but only those that it never saw are evidence.
    if stage.verdict == 'pass' and fitted:
        unseen = [position for position in judge.positions if position not in fitted]
        if unseen:
            stage = replace(judge, left_out={*judge.left_out, *fitted}).stage(
                'onnx2rknn', RUNTIME, model.build.precision, outputs
            )
            stage.notes = [f'Left out, since the repair was fitted to them: {plural(len(fitted), "sample")}.']
        else:
            stage.verdict, stage.reason = 'inconclusive', NO_SAMPLE_LEFT
    stage.model_files = [str(rknn_file)]
    result.stages = [*result.stages, stage]
    result.model_files, result.rknn_settings = [str(rknn_file), str(onnx_file)], str(settings_file)
    result.changes = _changed_settings(rknn.model.build, model.build)
    result.attachments = _attachments(conversion, model, rknn)
    result.price.file_bytes = rknn.file_bytes, rknn_file.stat().st_size
    if model.build.quantises:
        result.price.layers_out_of_int8 = len(simulator.kept_in_fp16)
    if conversion.build.onnx_file != rknn.model.build.onnx_file:
        before, after = latency_ms([(OnnxEngine(side.onnx), rknn.inputs[0]) for side in (rknn.model, model)])
        result.price.onnxruntime_latency_ms = before, after


def _account(result: RepairResult, repaired: list[str], remaining: list[str], first: Sequence[StageResult]) -> None:
    """A repair counts if the recheck passes, or fails with other causes known to remain."""
    recheck = result.stages[-1]
    counts = recheck.verdict == 'pass' or (recheck.verdict == 'fail' and remaining)
    result.applied = repaired if counts else []
    result.remaining = [] if recheck.verdict == 'pass' else [*remaining, *([] if counts else repaired)]
    recheck.unexplained = recheck.verdict == 'fail' and not remaining
    # The verdict comes last, so that a run that is stopped before this leaves no pass.
    if recheck.verdict == 'pass' and any(step.differs for stage in first[1:] for step in stage.ladder):
        result.reason = 'The repaired model passes in the simulator, but this board departs from the simulator.'
    else:
        result.verdict, result.reason = recheck.verdict, recheck.reason


def _changed_settings(before: RknnBuild, after: RknnBuild) -> list[ConfigChange]:
    old, new = (
        {f'{name}.{key}': value for name, section in settings_of(build).items() for key, value in section.items()}
        for build in (before, after)
    )
    return [
        ConfigChange(file='RKNN settings', key=key, before=repr(old.get(key)), after=repr(new.get(key)))
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def _attachments(conversion: EditedBuild, model: RknnModel, rknn: RknnRun) -> list[Attachment]:
    contract, code = input_contract(model, rknn.inputs, takes_bgr=rknn.takes_bgr)
    if conversion.split:
        code.text += f'\n{conversion.split.calling_code}'
    changes = [Attachment(title='Changes', text='\n'.join(conversion.changes))] if conversion.changes else []
    return [*changes, contract, code]
