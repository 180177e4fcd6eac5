"""The part of ``--fix`` that no change of the export can do: fp16 graph edits, and the search within int8."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from mmdeploy_parity.explain.causes.detector import Repair
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.repair.holdout import hold_out
from mmdeploy_parity.repair.recipe import Recipe
from mmdeploy_parity.runtimes.rknn.repair.edits import save_calibration
from mmdeploy_parity.runtimes.rknn.repair.mend import BUILD_CAUSES, mend
from mmdeploy_parity.samples.datasets import seeded_subset
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.recheck import found_causes
from mmdeploy_parity.store.work_dir import WorkDir

# Each build of the search runs on all of them.
_MAX_FITTED = 128


@dataclass(frozen=True)
class BuildRepair:
    """What the next conversion needs beside its configs.

    Attributes:
        held_out: The samples that the repair never saw.
        graph: The edited ONNX file that takes the export's place, if there is one.
    """

    held_out: list[ImageSample]
    graph: Path | None
    changes: list[str]


def repair_build(job: Job, recipe: Recipe, folder: WorkDir, scratch: Path, budget: Budget) -> BuildRepair | None:
    """Find a build that passes where the job's RKNN stage has failed, and add its settings to the recipe."""
    failed = [stage for stage in job.run.report.stages if stage.after != 'torch2onnx' and stage.verdict == 'fail']
    proven = found_causes(failed, 'accepted')
    if not (job.rknn_case and failed and (failed[-1].unexplained or set(proven) & set(BUILD_CAUSES))):
        return None
    fitted, held_out = hold_out(job.samples)
    with job.run.terminal.step('Repairing the RKNN build'):
        case = job.rknn_case(seeded_subset(fitted, _MAX_FITTED))
        # mmdeploy's post-processing reads the outputs as they are, so they cannot be split.
        mended = mend(case, proven, scratch, budget, may_split=False, python=job.settings.rknn_python)
    if not (mended.passes and mended.edited_build.changes):
        recipe.reasons.update(dict.fromkeys(set(proven) & set(BUILD_CAUSES), 'No build that was tried passes.'))
        return None
    before, build = case.model.build, mended.edited_build.build
    settings = {f'common_config.{key}': new for key, new in build.config.items() if before.config.get(key) != new}
    if build.fp16_tensors:
        settings['quantization_config.fp16_tensors'] = build.fp16_tensors
    if build.quantises:
        folder.private.mkdir(parents=True, exist_ok=True)
        dataset = save_calibration(build.calibration, folder.path / 'calibration')
        settings['quantization_config.dataset'] = str(dataset)
        recipe.calibration = 'saved'
    recipe.deploy_cfg.update({f'backend_config.{key}': value for key, value in settings.items()})
    for cause in mended.repaired:
        recipe.add(cause, Repair())
    graph = build.onnx_file if build.onnx_file != before.onnx_file else None
    return BuildRepair(held_out, graph, list(mended.edited_build.changes))
