"""Verdicts from stored runs. No model runs, and no deep-learning package is imported."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Optional

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.compare.detections import judge, summarise_and_rank
from mmdeploy_parity.compare.limits import hold_down
from mmdeploy_parity.compare.matching import Criteria, compare_image
from mmdeploy_parity.compare.tensors import judge_tensors
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import file_digest
from mmdeploy_parity.report.accuracy_wording import summary_notes
from mmdeploy_parity.results.base import worst_verdict
from mmdeploy_parity.results.detections import SampleResult, SelectionRules
from mmdeploy_parity.results.report import Limit, StageResult
from mmdeploy_parity.settings import Fraction, Settings, Step, Tolerance
from mmdeploy_parity.store.folder import WORST_SAMPLES, thumbnail_key
from mmdeploy_parity.store.stored_run import StoredRun

Outputs = dict[str, Detections]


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
        if stage.summary.kind == 'detections' and self.max_map_drop is not None:
            stage.max_map_drop = self.max_map_drop


def rejudge_run(stored: StoredRun, changes: Changes, run: Run) -> None:
    """Fill ``run`` with the stored stages, judged anew. What kept the stored run from passing still does."""
    take_over(stored, changes, run)
    stages = []
    for old in stored.report.stages:
        stage = old.model_copy(deep=True)
        stage.attachments = [item for item in stage.attachments if not item.path]
        if changes.after in (None, stage.after) and not stage.error and stage.tolerance:
            changes.apply(stage)
        if stage.error or not old.tolerance:
            pass  # A crash, or a stage that keeps nothing to judge.
        elif stage.summary.kind == 'tensors':
            _rejudge_tensors(old, stage)
        elif stage.outputs:
            for file in (stage.outputs.reference, stage.outputs.converted, stage.outputs.samples):
                stored.copy(file, run.folder.path)
            reference, converted = map(stored.detections, (stage.outputs.reference, stage.outputs.converted))
            judge_detections(stage, reference, converted, stored, run)
            stage.notes += _lasting_notes(old)
        _keep_true_findings(old, stage)
        stages.append(stage)
    run.report.stages = stages


def take_over(stored: StoredRun, changes: Changes, run: Run) -> None:
    """Carry over what a stored run says about itself."""
    old, report = stored.report, run.report
    if changes.after and all(stage.after != changes.after for stage in old.stages):
        raise InputError(f'The run in {stored.folder} has no stage after {changes.after}.')
    if changes.max_map_drop is not None and not any(stage.accuracy for stage in old.stages):
        raise InputError(f'--max-map-drop needs mAP, and the run in {stored.folder} has none. Run it with annotations.')
    report.pending, report.error, report.class_names = old.pending, old.error, old.class_names
    report.notices, report.skipped_samples = list(old.notices), old.skipped_samples
    report.provenance.files += old.provenance.files
    run.depend_on('stored run', stored.folder / 'report.json')
    if old.repair:
        run.notice('This verdict is for the model as converted. To judge the repaired one, run check on it.')


def _lasting_notes(old: StageResult) -> list[str]:
    if old.summary.kind != 'detections':
        return old.notes
    rewritten = summary_notes(old.summary, old.score_threshold or 0, len(old.left_out))
    return [note for note in old.notes if note not in rewritten]


def _rejudge_tensors(old: StageResult, stage: StageResult) -> None:
    if stage.summary.kind != 'tensors' or not old.tolerance or not stage.tolerance or stage.tolerance == old.tolerance:
        return
    on_figures = judge_tensors(stage.summary, old.tolerance)[0]
    if worst_verdict([on_figures, old.verdict]) != on_figures:
        stage.limits.append(Limit(verdict=old.verdict, reason=old.reason))
    stage.verdict, stage.reason = judge_tensors(stage.summary, stage.tolerance)
    hold_down(stage)


def _keep_true_findings(old: StageResult, stage: StageResult) -> None:
    """Causes were proven for the gap that the stored settings showed, and only for that one."""
    if stage.verdict == 'pass' and old.verdict != 'pass':
        named = ', '.join(cause.id for cause in stage.causes if cause.status == 'proven')
        stage.notes += [f'The model still has {named}, but within this tolerance.'] if named else []
        stage.causes = [cause for cause in stage.causes if cause.status == 'accepted']
        stage.ladder, stage.layers, stage.attachments = [], [], []
    widened = getattr(stage.summary, 'disagreeing', 0) > getattr(old.summary, 'disagreeing', 0)
    stage.unexplained = stage.verdict == 'fail' and (old.verdict != 'fail' or old.unexplained or widened)
    if stage.unexplained and not old.unexplained:
        stage.notes.append('To seek the causes of what fails now, run the check again with these settings.')
    if (stage.tolerance, stage.score_threshold) != (old.tolerance, old.score_threshold):
        stage.versus_onnx = stage.versus_onnx if stage.summary.kind == 'tensors' else None
        stage.notes += ['The probes were judged with the stored settings.'] if stage.probes else []


def judge_detections(stage: StageResult, reference: Outputs, converted: Outputs, stored: StoredRun, run: Run) -> None:
    """Base a stage's verdict on these outputs. ``stored`` knows their images."""
    threshold = Criteria.score_threshold if stage.score_threshold is None else stage.score_threshold
    criteria = Criteria(stage.tolerance or Tolerance(), threshold, stage.selection_rules or SelectionRules())
    left_out = set(stage.left_out)
    names = [name for name in converted if name not in left_out]
    if not reference.keys() >= set(names):
        raise InputError(f'The files under {stored.folder / "run"} are not from one run. Run the check again.')
    summary, ranked = summarise_and_rank(names, reference, converted, criteria)
    stage.summary, stage.notes = summary, summary_notes(summary, threshold, len(left_out))
    stage.verdict, stage.reason = judge(summary, criteria)
    hold_down(stage)
    pictures = [_picture(name, stage, stored, run) for name in ranked[::-1][:WORST_SAMPLES]]
    stage.worst_samples = list(filter(None, pictures))
    for sample in stage.worst_samples:
        sample.boxes = compare_image(reference[sample.name], converted[sample.name], criteria).box_results()


def _picture(name: str, stage: StageResult, stored: StoredRun, run: Run) -> SampleResult | None:
    """Return the stored thumbnail, or make one if the image is still what and where it was."""
    for shown in (sample for old in stored.report.stages for sample in old.worst_samples):
        if shown.name == name and stored.copy(shown.thumbnail, run.folder.path):
            return shown.model_copy()
    from mmdeploy_parity.samples.images import ImageSample  # Only this needs OpenCV.

    with suppress(InputError, KeyError, OSError):
        path, digest = stored.samples(stage.outputs.samples if stage.outputs else '')[name]
        if Path(path).is_file() and file_digest(Path(path)) == digest:
            pixels = ImageSample(Path(path), name).read()
            thumbnail = run.folder.save_thumbnail(thumbnail_key(name), pixels)
            return SampleResult(name=name, width=pixels.shape[1], height=pixels.shape[0], thumbnail=thumbnail, boxes=[])
    return None
