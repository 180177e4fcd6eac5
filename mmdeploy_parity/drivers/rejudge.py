"""Verdicts from stored runs. No model runs, and no deep-learning package is imported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Optional

from mmdeploy_parity.check.conclude import conclude
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.compare.kinds import comparator_of
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.files import file_digest
from mmdeploy_parity.report.wording import other_notes
from mmdeploy_parity.results.base import Verdict, worst_verdict
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.report import Limit, StageResult
from mmdeploy_parity.settings import Fraction, Settings, Step, Tolerance
from mmdeploy_parity.store.folder import WORST_SAMPLES, save_thumbnail
from mmdeploy_parity.store.stored_run import StoredRun

UNSTATED = 'Unknown: the stored run does not say.'
UNPRICED = 'What the accepted causes harm: the stored figures are without them. Run the check again.'

_MENDED = '_accepted.npz'


class Changes(Settings):
    """What replaces the stored settings, for the stages after one step or for all."""

    tolerance: Optional[Tolerance] = None
    score_threshold: Optional[Fraction] = None
    max_map_drop: Optional[Fraction] = None
    after: Optional[Step] = None

    def apply(self, stage: StageResult) -> None:
        stage.tolerance = (stage.tolerance or Tolerance.for_precision(stage.precision)).changed(self.tolerance)
        if stage.summary.kind == 'detections' and self.score_threshold is not None:
            stage.score_threshold = self.score_threshold
        if (stage.summary.kind == 'detections' or stage.metrics) and self.max_map_drop is not None:
            stage.max_map_drop = self.max_map_drop


def rejudge_run(stored: StoredRun, changes: Changes, run: Run) -> None:
    """Fill ``run`` with the stored stages, judged anew. What kept the stored run from passing still does."""
    take_over(stored, changes, run)
    run.report.stages = [_rejudge_stage(old, stored, changes, run) for old in stored.report.stages]


def take_over(stored: StoredRun, changes: Changes, run: Run) -> None:
    """Carry over what a stored run says about itself."""
    old, report = stored.report, run.report
    if changes.after and all(stage.after != changes.after for stage in old.stages):
        raise InputError(f'The run in {stored.folder} has no stage after {changes.after}.')
    if changes.max_map_drop is not None and not any(stage.accuracy or stage.metrics for stage in old.stages):
        raise InputError(f'--max-map-drop needs mAP, and the run in {stored.folder} has none. Run it with annotations.')
    _refuse_unused_limits(old.stages, changes)
    report.pending, report.class_names = old.pending, old.class_names
    report.notices, report.skipped_samples = list(old.notices), old.skipped_samples
    report.provenance.files += old.provenance.files
    run.depend_on('stored run', stored.folder / 'report.json')
    if old.interrupted and not old.pending:
        run.notice('The stored run was stopped, after all its stages had a verdict.')
    else:
        report.error = old.error
    if old.repair:
        run.notice('This verdict is for the model as converted. To judge the repaired one, run check on it.')


def _refuse_unused_limits(stages: Sequence[StageResult], changes: Changes) -> None:
    """A limit that no stage goes by would look as if it had been met."""
    changed = [
        stage for stage in stages if stage.tolerance and not stage.error and changes.after in (None, stage.after)
    ]
    comparators = [comparator_of(stage) for stage in changed]
    if not comparators:
        return
    unused = set.intersection(*(set(comparator.unused_limits(changes.tolerance)) for comparator in comparators))
    if unused:
        raise InputError(f'--tolerance: {comparators[-1].describe_unused(sorted(unused))}')


def _rejudge_stage(old: StageResult, stored: StoredRun, changes: Changes, run: Run) -> StageResult:
    stage = _carried_over(old)
    if old.error or not old.tolerance:  # A crash, or a stage that keeps nothing to judge.
        return stage
    if changes.after in (None, stage.after):
        changes.apply(stage)
    comparator, limits = comparator_of(stage), list(old.limits)
    if not comparator.packs_all:
        for thumbnail in filter(None, (shown.thumbnail for shown in old.worst_samples)):
            stored.copy(thumbnail, run.files)
    if comparator.packs_all and stage.outputs:
        for file in (stage.outputs.reference, stage.outputs.converted, stage.outputs.samples, shipped_file(stage)):
            stored.copy(file, run.files)
        sides = (stored.predictions(file, comparator) for file in (stage.outputs.reference, stage.outputs.converted))
        judgement = judge_stored(stage, *sides, stored=stored, run=run)
    elif stage.tolerance == old.tolerance:
        return stage
    else:
        judgement = comparator.judge_figures(stage.summary)
        limits = limits or _unrecorded_limits(old)
    stage.notes = other_notes(old)
    explanation = _what_still_holds(old, stage, judgement, conclude(stage, judgement, limits).verdict)
    _note_changed_settings(old, stage, explanation)
    return conclude(stage, judgement, limits, explanation)


def _carried_over(old: StageResult) -> StageResult:
    """Return a copy without the attached files, which also says what the stored run has left unsaid."""
    stage = old.model_copy(deep=True)
    stage.not_checked = old.not_checked or [UNSTATED]
    if old.causes_with('accepted') and old.as_shipped is None and UNPRICED not in old.not_checked:
        stage.not_checked = [UNPRICED, *stage.not_checked]
    stage.attachments = [item for item in old.attachments if item.text]
    return stage


def _unrecorded_limits(old: StageResult) -> list[Limit]:
    """The first release stored no limits. A verdict that is worse than its figures shows that there was one."""
    on_figures = comparator_of(old).judge_figures(old.summary).verdict
    is_held_down = worst_verdict([on_figures, old.verdict]) != on_figures and not old.loses_too_much
    return [Limit(verdict=old.verdict, reason=old.reason)] if is_held_down else []


def _what_still_holds(old: StageResult, stage: StageResult, judgement: Judgement, verdict: Verdict) -> Explanation:
    """Return the stored explanation as far as it applies. Causes were proven only for the stored settings' gap."""
    proven = old.causes_with('proven')
    failed_only_by_loss = old.loses_too_much and not (old.unexplained or proven)
    if verdict == 'pass' and old.verdict != 'pass' and not failed_only_by_loss:
        explanation, stage.attachments = Explanation(old.causes_with('accepted')), []
        if named := ', '.join(cause.id for cause in proven):
            explanation.notes.append(f'The model still has {named}, but within this tolerance.')
        return explanation
    widened = getattr(judgement.summary, 'disagreeing', 0) > getattr(old.summary, 'disagreeing', 0)
    explanation = Explanation(old.causes, old.ladder, old.layers)
    explanation.unexplained = old.verdict != 'fail' or old.unexplained or widened
    if verdict == 'fail' and explanation.unexplained and not old.unexplained:
        explanation.notes.append('To seek the causes of what fails now, run the check again with these settings.')
    return explanation


def _note_changed_settings(old: StageResult, stage: StageResult, explanation: Explanation) -> None:
    """Drop or reword what the stored settings gave, and what cannot be measured again."""
    if (stage.tolerance, stage.score_threshold) != (old.tolerance, old.score_threshold):
        if stage.summary.kind == 'detections':
            stage.versus_onnx = None
        if stage.probes:
            explanation.notes.append('The probes were judged with the stored settings.')
    if stage.score_threshold != old.score_threshold:
        before, now = (f'Scores below {threshold or 0:g}' for threshold in (old.score_threshold, stage.score_threshold))
        stage.not_checked = [text.replace(before, now) for text in stage.not_checked]


def shipped_file(stage: StageResult) -> str:
    """Name the converted model's own results. Under accepted causes, the verdict rests on a mended copy of them."""
    assert stage.outputs
    mended = stage.outputs.converted
    return f'{mended.removesuffix(_MENDED)}.npz' if mended.endswith(_MENDED) else mended


def judge_stored(
    stage: StageResult, reference: Mapping, converted: Mapping, *, stored: StoredRun, run: Run
) -> Judgement:
    """Judge predictions by a stage's criteria, and give it their worst samples. ``stored`` knows their images."""
    comparator, left_out = comparator_of(stage, run.report.class_names), set(stage.left_out)
    names = [name for name in converted if name not in left_out]
    if not reference.keys() >= set(names):
        raise InputError(f'The files under {stored.folder / "run"} are not from one run. Run the check again.')
    judgement = comparator.judge(names, reference, converted)
    stage.worst_samples = []
    for name in reversed(judgement.ranked[-WORST_SAMPLES:]):
        picture = _picture(name, stage, stored, run)
        drawn = picture and comparator.draw(picture, reference[name], converted[name])
        stage.worst_samples += [drawn] if drawn else []
    return judgement


def _picture(name: str, stage: StageResult, stored: StoredRun, run: Run) -> SampleResult | None:
    """Return the stored thumbnail, or make one if the image is still what and where it was."""
    for shown in (sample for old in stored.report.stages for sample in old.worst_samples):
        if shown.name == name and shown.thumbnail and stored.copy(shown.thumbnail, run.files):
            return shown
    from mmdeploy_parity.samples.images import ImageSample  # Only this needs OpenCV.

    with suppress(InputError, KeyError, OSError):
        path, digest = stored.samples(stage.outputs.samples if stage.outputs else '')[name]
        if Path(path).is_file() and file_digest(Path(path)) == digest:
            pixels = ImageSample(Path(path), name).read()
            thumbnail = save_thumbnail(run.files, name, pixels)
            return SampleResult(name=name, width=pixels.shape[1], height=pixels.shape[0], thumbnail=thumbnail, boxes=[])
    return None
