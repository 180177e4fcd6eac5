"""Repair a failed build: first its proven causes, and then what int8 still loses."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, ModelResults
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.repair.holdout import hold_out
from mmdeploy_parity.runtimes.rknn.repair.edits import BuildEditor, EditedBuild, repaired_by
from mmdeploy_parity.runtimes.rknn.repair.int8.choice import Choice
from mmdeploy_parity.runtimes.rknn.repair.int8.search import search_int8
from mmdeploy_parity.runtimes.rknn.repair.int8.trials import BuildTrials, Exam
from mmdeploy_parity.runtimes.rknn.repair.mend import Mended, mend
from mmdeploy_parity.runtimes.rknn.simulated import SimulatedModel
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.samples.names import Sample, seeded_subset
from mmdeploy_parity.settings import Precision
from mmdeploy_parity.store.spool import Spool

# Each build of a search runs on all of them.
_MAX_FITTED, _MAX_JUDGED = 128, 256


@dataclass(frozen=True)
class Fit:
    """The best build that was found.

    Attributes:
        passes: Whether it passed in the search. Only a check of the saved files gives its verdict.
        repaired: The causes whose repairs it has.
        fitted: The names of the test samples that it was fitted to, which cannot judge it.
        choice: The builds that it was chosen from, if int8 was searched.
    """

    edited: EditedBuild
    passes: bool
    repaired: list[str]
    fitted: set[str]
    choice: Choice | None = None


def fit_repair(
    evidence: Evidence,
    proven: Collection[str],
    scratch: Path,
    budget: Budget,
    *,
    doomed: Path,
    may_cut: bool,
    python: Path | None,
    progress: Progress,
) -> Fit | None:
    """Repair a stage's build. Return None if the stage judged no simulated build beside its ONNX model.

    Args:
        doomed: A folder that is about to be emptied. The result has no file in it.
        may_cut: Whether the repaired model may have other outputs.
    """
    model, source = evidence.converted.model, evidence.source
    if not isinstance(model, SimulatedModel) or source is None:
        return None

    def fails(sample: Sample) -> bool:
        return evidence.comparator.judge([sample.name], source.predictions, evidence.converted.predictions).fails

    samples = model.at_one_shape(evidence, source).samples
    offered = seeded_subset(hold_out(samples, fails)[0], _MAX_FITTED)
    mended = mend(model.case(replace(evidence, samples=offered), source), proven, scratch, budget, python=python)
    edited = replace(mended.edited_build, build=moved_out_of(doomed, mended.edited_build.build, scratch))
    fitted = {sample.name for sample in offered if edited.is_fitted}
    direct = Fit(edited, mended.passes, mended.repaired, fitted)
    has_faulty_operator = any(find_cause(cause).family == 'operator' for cause in mended.open)
    if mended.passes or has_faulty_operator or budget.exhausted or not edited.build.quantises:
        return direct
    unseen = seeded_subset([sample for sample in samples if sample.name not in fitted] or samples, _MAX_JUDGED)
    with closing(
        BuildTrials(_exam(replace(evidence, samples=unseen), source), scratch, budget, python, progress)
    ) as trials:
        choice = search_int8(edited, trials, may_cut=may_cut)
    if choice is None or not choice.chosen.candidate.edited.changes:
        return direct
    return _fit_of(choice, mended, fitted)


def _fit_of(choice: Choice, mended: Mended, fitted: set[str]) -> Fit:
    """Return the build that the int8 search has chosen, with the causes that it and the direct repairs are rid of."""
    chosen = choice.chosen
    repaired = [*mended.repaired, *repaired_by('search', mended.open)]
    if not chosen.candidate.edited.build.quantises:  # What is wrong with its calibration is gone too.
        repaired += [cause for cause in mended.open if find_cause(cause).family == 'calibration']
        fitted = set()
    return Fit(chosen.candidate.edited, chosen.judgement.passes, repaired, fitted, choice)


def _exam(evidence: Evidence, source: ModelResults) -> Exam:
    """Judge as the check of the saved files will: a build in fp16 by the limits of fp16."""
    stage = evidence.converted.model

    def judge(outputs: Sequence[Arrays], precision: Precision) -> Judgement:
        comparator = evidence.comparator
        if precision != stage.precision:
            comparator = evidence.task.comparator(ConvertedModel(stage.runtime, precision, [], stage.source), None)
            tolerance = comparator.criteria.tolerance
            comparator.criteria = replace(evidence.comparator.criteria, tolerance=tolerance)
        return comparator.judge(evidence.names, source.predictions, evidence.decoded(outputs))

    return Exam(Spool(map(evidence.task.feed, evidence.samples)), judge, evidence.comparator.kind)


def recalibrate(evidence: Evidence, warned: Collection[str], scratch: Path) -> tuple[EditedBuild, set[str]] | None:
    """Return a build without the calibration faults that did no harm, and the names of the samples that it has seen.

    No search can tell whether such a repair helps, so it is simply made.
    """
    model, source = evidence.converted.model, evidence.source
    if not isinstance(model, SimulatedModel) or source is None:
        return None
    samples = model.at_one_shape(evidence, source).samples
    spends = any(find_cause(cause_id).spends_samples for cause_id in warned)
    samples = seeded_subset(hold_out(samples)[0] if spends else samples, _MAX_FITTED)
    editor = BuildEditor(model.case(replace(evidence, samples=samples), source), scratch)
    return editor.convert(warned), {sample.name for sample in samples if spends}


def moved_out_of(folder: Path, build: RknnBuild, scratch: Path) -> RknnBuild:
    """Return the build with copies of its files that lie in a folder, which is about to be emptied."""

    def safe(file: Path) -> Path:
        if folder not in file.parents:
            return file
        copy = scratch / 'earlier' / file.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copyfile(file, copy))

    calibration = [list(map(safe, row)) for row in build.calibration]
    return build.model_copy(update=dict(onnx_file=safe(build.onnx_file), calibration=calibration))
