"""Run a user's script, and judge what it has built, fed and drawn."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from mmdeploy_parity.check.conclude import without_outputs
from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.plain.options import PlainOptions
from mmdeploy_parity.drivers.plain.programs import ProgramStages
from mmdeploy_parity.drivers.repair.loop import Repairing, mention_earlier_repair
from mmdeploy_parity.drivers.repair.settings import SettingsConversion, written_names
from mmdeploy_parity.drivers.script.stage import ScriptStage
from mmdeploy_parity.drivers.script.subject import Subject, choose_model
from mmdeploy_parity.drivers.simulate import STAGE_TYPE, Board, Built, run_later_stages, simulate
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.programs.application import RUNTIME
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import SCRIPT_ENDING, Attachment
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.runtimes.rknn.stand_in.served import ServedModel
from mmdeploy_parity.runtimes.script.observed import Observed
from mmdeploy_parity.runtimes.script.process import Command, Ending, run_script
from mmdeploy_parity.runtimes.script.watcher import Watcher
from mmdeploy_parity.samples.arrays import find_samples
from mmdeploy_parity.samples.datasets import lists_images
from mmdeploy_parity.settings import ParitySettings

_OUTPUT = 'script_output.txt'


@dataclass(frozen=True)
class ScriptOptions:
    """The arguments of ``run`` of the same names."""

    inputs: Sequence[str]
    model: str | None
    max_samples: int
    script_seconds: float

    def __post_init__(self) -> None:
        if self.max_samples < 1 or not self.script_seconds > 0:
            raise InputError('--max-samples and --script-seconds must be above 0.')


def check_script(
    run: Run,
    settings: ParitySettings,
    command: Command,
    script: ScriptOptions,
    options: PlainOptions,
    budget: Budget | None,
) -> None:
    """Check, and repair the build if there is a budget for that."""
    if not any(map(lists_images, script.inputs)):
        find_samples(script.inputs, ['any input'])  # A mistyped path should not cost a build.
    run.depend_on('script', command.script)
    run.expect(['to_backend'])
    scratch = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory(prefix='mmdeploy_parity_')))
    observed = Observed(scratch, script.max_samples)
    watcher = Watcher(run, observed, settings.rknn_python, script.inputs, options.model_input)
    with closing(watcher.toolkit):
        with run.terminal.step(f'Running {command.script.name}'):
            ending = run_script(command, watcher, run.files.claim(_OUTPUT), script.script_seconds)
        if ending.loop:
            run.notice(f'{command.script.name} would not end by itself, and was stopped: {ending.loop}.')
        trouble = _Trouble(run, command.script.name, ending, watcher.toolkit.refusals)
        model, others = choose_model(watcher.toolkit.models, observed, script.model)
        if model is None or not (script.inputs or observed.calls_of(model)):
            trouble.report(_nothing_to_judge(model))
            return
        subject = Subject(run, settings, options, model, observed, script.inputs)
        _judge(subject, trouble, others, is_chosen=script.model is not None, budget=budget)


@dataclass(frozen=True)
class _Trouble:
    """What went wrong in a script's run, if anything did."""

    run: Run
    name: str
    ending: Ending
    refusals: Sequence[str]

    @property
    def reason(self) -> str:
        failure = [f'{self.name} {self.ending.failure}.'] if self.ending.failure else []
        return ' '.join([*failure, *self.refusals[:1]])

    @property
    def attachments(self) -> list[Attachment]:
        printed = Attachment(title='Its output', path=_OUTPUT)
        last_words = [Attachment(title=SCRIPT_ENDING, text=self.ending.last_words)]
        return [printed, *last_words * bool(self.ending.failure and self.ending.last_words)]

    def report(self, otherwise: str = '') -> None:
        """Give the script a stage that has nothing to judge."""
        blank = ConvertedModel(RUNTIME, 'fp32', []).blank_result(STAGE_TYPE, 'to_backend')
        blank.attachments = self.attachments
        self.run.finish(without_outputs(blank, self.reason or otherwise, crashed=bool(self.reason)))


def _nothing_to_judge(model: ServedModel | Path | None) -> str:
    if isinstance(model, ServedModel):
        deed = f'{"loaded" if model.record else "built"} {model.name}, and has not run it'
        record = ' Its record is saved, so other scripts can load it.' * bool(model.file and not model.record)
        return f'It has {deed}. To check that model, add --inputs with some images.{record}'
    return 'It has neither built nor run a model, with rknn.api, rknnlite.api or ONNX Runtime.'


def _judge(
    subject: Subject, trouble: _Trouble, others: Sequence[str], *, is_chosen: bool, budget: Budget | None
) -> None:
    run, model = subject.run, subject.model
    doubts = []
    if others and not is_chosen:
        reason = f'The script also uses {", ".join(others)}. Check each of its models in turn, with --model FILE.'
        doubts.append(Limit(verdict='inconclusive', reason=reason))
    later = ProgramStages(run, subject.settings, subject.plain, may_change_nms=subject.options.nms_iou is None).stages
    is_build_at_fault = isinstance(model, ServedModel) and model.crash is not None
    if subject.has_checkable_feed:
        limits = [Limit(verdict='inconclusive', reason=trouble.reason)] if trouble.reason else []
        is_cut_short = bool(trouble.ending.failure or trouble.ending.loop)
        stage = ScriptStage(subject, [*limits, *doubts], others, trouble.attachments, is_cut_short=is_cut_short)
        later.insert(0, stage.judge)
    elif (trouble.reason and not is_build_at_fault) or subject.why_unchecked:
        later.insert(0, lambda *_: trouble.report(subject.why_unchecked))
    if not later:
        run.report.pending = []
    if isinstance(model, ServedModel):
        _judge_build(subject, model, later, doubts, budget)
        return
    if budget:
        run.notice('--fix repairs an RKNN build, and this script has none. Change the script as the report says.')
    run_later_stages(later, subject.checker, subject.source)


def _judge_build(
    subject: Subject, model: ServedModel, later: list, doubts: Sequence[Limit], budget: Budget | None
) -> None:
    run, built = subject.run, subject.built
    repairing = Repairing(run, run.folder.path, budget, written_names(built.build.onnx_file.name)) if budget else None
    if not repairing:
        mention_earlier_repair(run, run.folder.path)
    made = Built(model.simulator, model.file, model.crash, rebuilt=model.record is not None)
    calling = replace(subject.calling, doubts=doubts)
    simulation = simulate(subject.checker, built, subject.source, calling, Board(), later=later, made=made)
    if simulation.evidence and simulation.result.verdict == 'inconclusive' and not subject.sources:
        count = plural(len(subject.checker.samples), 'sample')
        run.notice(f'The build was judged on what the script has fed it, which is {count}. --inputs gives it more.')
    if repairing:
        repairing.repair(SettingsConversion(simulation))
