"""``--fix`` for a model with mmdeploy configs: repair the proven causes, convert again, check again, and repeat."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from pathlib import Path

from mmdeploy_parity.drivers.deploy import DeployOptions, deploy
from mmdeploy_parity.errors import ConversionError, InputError, RunnerError, ToolkitError
from mmdeploy_parity.explain.causes.crashes import foretell_crash
from mmdeploy_parity.explain.causes.detector import faithful_repair
from mmdeploy_parity.files import write_text
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.repair.holdout import hold_out
from mmdeploy_parity.repair.price import latency_ms
from mmdeploy_parity.repair.recipe import Recipe
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import Price, RepairResult
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.runners.host import DeployedDetector
from mmdeploy_parity.runners.onnx import OnnxEngine
from mmdeploy_parity.samples.datasets import seeded_subset
from mmdeploy_parity.samples.images import ImageSample, find_images
from mmdeploy_parity.stages import rknn
from mmdeploy_parity.stages.build_fix import BuildRepair, repair_build
from mmdeploy_parity.stages.calibration import write_calibration
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.stages.recheck import (
    NO_SAMPLE_LEFT,
    NOTHING_TRIED,
    OUT_OF_BUDGET,
    UNCONFIRMED,
    Recheck,
    begin_repair,
    found_causes,
)
from mmdeploy_parity.store.work_dir import WorkDir

_MAX_ADDED_TO_CALIBRATION = 200


def fix(job: Job, folder: WorkDir, options: DeployOptions, budget: Budget) -> None:
    """Repair what the job's stages have found, and put the outcome into its report."""
    report, result = job.run.report, begin_repair(job.run)
    if result is None:
        return
    recipe, latest = Recipe(), job
    news = _mend_crash(recipe, job) if not any(stage.summary.samples for stage in report.stages) else False
    while (recipe.extend(found_causes(latest.run.report.stages), latest.export) or news) and not budget.exhausted:
        with budget.spending():
            latest, news = _convert(job, recipe, folder, options), False
    with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch:
        build = None if budget.exhausted else repair_build(latest, recipe, folder, Path(scratch), budget)
        if build:
            latest = _convert(job, recipe, folder, options, build)
            result.attachments.append(Attachment(title='Changes to the build', text='\n'.join(build.changes)))
    _conclude(result, recipe, job, latest)
    if build and not build.held_out and result.verdict == 'pass':
        result.verdict, result.reason, result.applied = 'inconclusive', NO_SAMPLE_LEFT, []
    if budget.exhausted and result.verdict != 'pass':
        job.run.notice(OUT_OF_BUDGET)


def _mend_crash(recipe: Recipe, job: Job) -> bool:
    crash = foretell_crash(job.export) if job.deployment.is_detector else None
    return bool(crash and crash.cause and recipe.add(crash.cause, faithful_repair(job.export, job.export.heads[-1])))


def _convert(
    job: Job, recipe: Recipe, folder: WorkDir, options: DeployOptions, build: BuildRepair | None = None
) -> Job:
    """Convert from the saved configs, which shows that they reproduce the result."""
    original = job.deployment
    folder.private.mkdir(parents=True, exist_ok=True)

    def saved_deployment() -> Deployment:
        return Deployment.load(*recipe.write(original, folder.path), original.checkpoint, original.device)

    run = Recheck(job.run)
    deployment = saved_deployment()
    images = _calibration_images(job, recipe)
    if images:
        rows = write_calibration(images, rknn.calibration_feed(deployment), folder.path / 'calibration', run)
        dataset = folder.path / 'calibration' / 'dataset.txt'
        write_text(dataset, ''.join(f'{row[0].name}\n' for row in rows))
        recipe.deploy_cfg['backend_config.quantization_config.dataset'] = str(dataset)
        deployment = saved_deployment()
    repaired = job.for_repair(deployment, run)
    if build and build.held_out:
        repaired.samples = build.held_out
    # A crash is in the recheck's stages or its log, and the original's verdict stands either way.
    try:
        deploy(
            repaired, (job.export_image or job.samples[0]).path, folder, options, graph=build.graph if build else None
        )
    except (ConversionError, InputError, ToolkitError) as error:
        run.report.error = run.explain_error(error)
    return repaired


def _calibration_images(job: Job, recipe: Recipe) -> list[ImageSample]:
    """Return the images to pass through the repaired pipeline. With none, the calibration stays as it was."""
    if job.deployment.backend != 'rknn' or job.deployment.backend_precision != 'int8' or recipe.calibration == 'saved':
        return []
    if job.settings.quant_image_dir:
        images = find_images([job.settings.quant_image_dir])
    elif recipe.calibration == 'stock':
        return []
    else:
        listed = [row[0] for row in rknn.configured_calibration(job.deployment.deploy_cfg) if row[0].suffix != '.npy']
        images = find_images(listed) or [job.export_image or job.samples[0]]
    if recipe.calibration == 'with samples':
        # The verdict leaves calibration images out, so it rests on the third that is held back.
        images += seeded_subset(hold_out(job.samples)[0], _MAX_ADDED_TO_CALIBRATION)
    return images


def _conclude(result: RepairResult, recipe: Recipe, job: Job, latest: Job) -> None:
    recheck = latest.run.report
    failed = [stage for stage in recheck.stages if stage.verdict != 'pass']
    result.verdict = recheck.verdict
    remaining = found_causes(recheck.stages, 'suspected')
    if latest is job:
        result.reason = NOTHING_TRIED
    else:
        result.stages, result.changes = recheck.stages, recipe.changes(job.deployment)
        result.reason = recheck.error or (failed or recheck.stages)[-1].reason
        result.deploy_cfg = str(latest.deployment.deploy_cfg.filename)
        result.model_cfg = str(latest.deployment.model_cfg.filename)
        files = (file for stage in recheck.stages[::-1] for file in stage.model_files)
        result.model_files = list(dict.fromkeys(files))
        result.price = _price(job, latest)
        # A repair counts only if the recheck passes, or fails for nothing but known causes.
        counts = not recheck.error and all(stage.verdict == 'fail' and not stage.unexplained for stage in failed)
        remaining = remaining if counts else list(dict.fromkeys([*recipe.causes, *remaining]))
        result.applied = [cause for cause in recipe.causes if cause not in remaining]
    result.remaining = remaining
    for cause in remaining:
        tried = cause in recipe.causes and latest is not job
        otherwise = UNCONFIRMED if tried else 'It was not repaired.'
        result.reasons[cause] = recipe.reasons.get(cause, otherwise)


def _price(job: Job, repaired: Job) -> Price:
    price = Price()
    pairs = [[Path(file) for stage in side.run.report.stages for file in stage.model_files] for side in (job, repaired)]
    if not all(pairs):
        return price
    price.file_bytes = pairs[0][-1].stat().st_size, pairs[1][-1].stat().st_size
    record = rknn.find_record(pairs[1][-1]) if pairs[1][-1].suffix == '.rknn' else None
    if record and record.build.quantises:
        price.layers_out_of_int8 = record.fp16_layers
    if job.deployment.is_detector and all(files[0].suffix == '.onnx' and files[0].exists() for files in pairs):
        with suppress(RunnerError):
            feeds = [DeployedDetector(side.deployment, job.pipelines).feed(job.samples[0]) for side in (job, repaired)]
            before, after = latency_ms([(OnnxEngine(files[0]), [feed]) for files, feed in zip(pairs, feeds)])
            price.onnxruntime_latency_ms = before, after
    return price
