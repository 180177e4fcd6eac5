"""Fit a repair of a failed build to a part of a stage's samples, and keep the others to judge it."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.repair.holdout import hold_out
from mmdeploy_parity.runtimes.rknn.repair.edits import BuildEditor, EditedBuild
from mmdeploy_parity.runtimes.rknn.repair.mend import Mended, mend
from mmdeploy_parity.runtimes.rknn.simulated import SimulatedModel
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.samples.names import Sample, seeded_subset

# Each build of the search runs on all of them.
_MAX_FITTED = 128


def fit_repair(
    evidence: Evidence,
    proven: Collection[str],
    scratch: Path,
    budget: Budget,
    *,
    may_split: bool,
    python: Path | None,
    progress: Progress,
) -> tuple[Mended, set[str]] | None:
    """Return the best build that was found, and the names of the samples that it has seen.

    Returns None for a stage that judged no simulated build beside its ONNX model.
    """
    model, source = evidence.converted.model, evidence.source
    if not isinstance(model, SimulatedModel) or source is None:
        return None

    def fails(sample: Sample) -> bool:
        return evidence.comparator.judge([sample.name], source.predictions, evidence.converted.predictions).fails

    fitted = seeded_subset(hold_out(model.at_one_shape(evidence, source).samples, fails)[0], _MAX_FITTED)
    case = model.case(replace(evidence, samples=fitted), source)
    mended = mend(case, proven, scratch, budget, may_split=may_split, python=python, progress=progress)
    return mended, {sample.name for sample in fitted}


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
    editor = BuildEditor(model.case(replace(evidence, samples=samples), source), scratch, may_split=False)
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
