"""The repair of a model with mmdeploy configs: first by changing those, then by fitting its RKNN build."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mmdeploy_parity.check.calibration import write_calibration, write_dataset_list
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.deploy import deploy, written_names
from mmdeploy_parity.drivers.repair.handover import Handover, save_calibration
from mmdeploy_parity.drivers.repair.loop import Conversion, Repairing, found_causes
from mmdeploy_parity.drivers.repair.programs import USERS_PROGRAMS, keep_programs_open
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.causes.crashes import expected_crash
from mmdeploy_parity.explain.causes.detector import faithful_repair
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.programs.sdk import model as sdk
from mmdeploy_parity.programs.sdk import sdk_files
from mmdeploy_parity.repair.holdout import hold_out
from mmdeploy_parity.repair.price import latency_ms
from mmdeploy_parity.repair.recipe import CONFIG_NAMES, Recipe
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import Price, RepairResult, Report, StageResult
from mmdeploy_parity.runtimes import recorded
from mmdeploy_parity.runtimes.backend import DeployOptions
from mmdeploy_parity.runtimes.rknn import convert_script
from mmdeploy_parity.runtimes.rknn.backend import RknnBackend, calibration_feed
from mmdeploy_parity.runtimes.rknn.record import find_record
from mmdeploy_parity.runtimes.rknn.repair.fit import Fit, fit_repair
from mmdeploy_parity.runtimes.rknn.simulated import SimulatedModel
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.samples.images import ImageSample, find_images
from mmdeploy_parity.samples.names import seeded_subset
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.store.fixed_dir import FixedDir

_MAX_ADDED_TO_CALIBRATION = 200
_CALIBRATION = 'calibration'
_EDITED_GRAPH = 'edited.onnx'
_QUANTISATION = 'backend_config.quantization_config'
_HOST_NORMALISES = 'As in stock mmdeploy, the host applies mean and std for an fp16 model: see its infer.py.'


class ConfigConversion(Conversion):
    def __init__(self, job: Job, options: DeployOptions):
        self._job = self._latest = job
        self._options = options
        self._recipe = Recipe()
        self.reasons = self._recipe.reasons
        self.causes = self._recipe.causes
        self._build: RknnBuild | None = None
        self._graph: Path | None = None
        self._build_changes: list[str] = []
        self._fitted: set[str] = set()
        self._files = Handover()

    @property
    def written_names(self) -> list[str]:
        script = [convert_script.NAME] if isinstance(self._job.new_backend(), RknnBackend) else []
        return [*CONFIG_NAMES, *script, *written_names(self._job, self._options)]

    def propose(self, latest: Report, repair: Repairing) -> bool:
        if self._build:  # It was fitted to this very export, which no further change may touch.
            return False
        has_compared = any(stage.summary.samples for stage in latest.stages)
        avoids_crash = not has_compared and self._avoid_crash(latest)
        has_news = self._recipe.extend(
            found_causes(_of_the_model(latest)), self._latest.export, _own_repairs(self._latest)
        )
        has_news = has_news or self._may_be_stale(latest)
        return avoids_crash or has_news or self._avoids_sdk_crash(latest) or self._fit_build(latest, repair)

    def save_and_check(self, recheck: Run, folder: FixedDir) -> None:
        job = self._job
        # The edits for fp16 are fitted to the test samples, and no other input can show that they are still exact.
        if self._graph and (self._files.choice or not self._fitted):
            with folder.writing(_EDITED_GRAPH) as file:
                shutil.copyfile(self._graph, file)
            self._recipe.deploy_cfg[f'{_QUANTISATION}.edited_onnx'] = str(folder.path / _EDITED_GRAPH)
        dataset = self._save_calibration(recheck, folder)
        if dataset:
            self._recipe.deploy_cfg[f'{_QUANTISATION}.dataset'] = str(dataset)
        deployment = self._save_configs(folder)
        settings = job.settings.model_copy(update=dict(quant_image_dir=None, app=None, results=None, recorded=None))
        image = job.export_image or job.samples[0]
        self._latest = Job(deployment, settings, recheck, image, original=job, fitted=self._fitted)
        with folder.lending(written_names(self._latest, self._options)):
            deploy(self._latest, image.path, folder.work_dir, self._options, graph=self._graph)
        self._save_script(recheck, folder, dataset)

    def _save_calibration(self, recheck: Run, folder: FixedDir) -> Path | None:
        if self._build:
            return save_calibration(self._build, folder)
        images = self._calibration_images()
        if not images:
            return None
        rows = write_calibration(images, calibration_feed(self._save_configs(folder)), folder, _CALIBRATION, recheck)
        return write_dataset_list(rows, folder, _CALIBRATION)

    def _save_script(self, recheck: Run, folder: FixedDir, dataset: Path | None) -> None:
        files = [Path(file) for stage in recheck.report.stages for file in stage.model_files if file.endswith('.rknn')]
        record = find_record(files[0]) if len(set(files)) == 1 else None
        if record:
            self._files.save(record.build, record.edits, folder, dataset or save_calibration(record.build, folder))

    def describe(self, result: RepairResult) -> None:
        result.changes = self._recipe.changes(self._job.deployment)
        if self._latest is not self._job:
            result.deploy_cfg = str(self._latest.deployment.deploy_cfg.filename)
            result.model_cfg = str(self._latest.deployment.model_cfg.filename)
            result.price = _price(self._job, self._latest)
            result.price.notes = self._recipe.prices
        self._files.describe(result)
        if self._build_changes:
            result.attachments.append(Attachment(title='Changes to the build', text='\n'.join(self._build_changes)))
        if self._latest.pipeline_changes:
            lines = [*self._latest.pipeline_changes, 'Ship this file: converting the configs again loses these edits.']
            result.attachments.append(Attachment(title='Changes to pipeline.json', text='\n'.join(lines)))
        result.attachments += [item for stage in result.stages for item in stage.attachments if item.is_handout]
        keep_programs_open(self._job.run.report, result, self.reasons)

    def _save_configs(self, folder: FixedDir) -> Deployment:
        original = self._job.deployment
        return Deployment.load(*self._recipe.write(original, folder), original.checkpoint, original.device)

    def _avoid_crash(self, latest: Report) -> bool:
        job = self._latest
        is_stock_detector = job is self._job and job.deployment.is_detector
        crash = job.crash or (expected_crash(job.export) if is_stock_detector else None)
        if crash is None and job.codebase_task:  # The export may have succeeded, and its file been refused.
            crash = job.codebase_task.named_crash(' '.join(stage.error or '' for stage in latest.stages))
        if not (crash and crash.cause):
            return False
        return self._recipe.add(crash.cause, crash.repair or faithful_repair(job.export, job.export.heads[-1]))

    def _may_be_stale(self, latest: Report) -> bool:
        """Whether the user's file departs at a known place for no known cause, which a fresh export may end."""
        exports = [stage for stage in latest.stages if stage.after == 'torch2onnx' and stage.unexplained]
        return self._latest is self._job and any(layer.departs for stage in exports for layer in stage.layers)

    def _avoids_sdk_crash(self, latest: Report) -> bool:
        """Whether the SDK has crashed on something in its pipeline that a repaired conversion edits."""
        pipeline, task = self._job.sdk_pipeline, self._job.codebase_task
        has_crashed = any(stage.runtime == sdk.RUNTIME and stage.error for stage in latest.stages)
        if not (has_crashed and pipeline and self._latest is self._job):
            return False
        return sdk_files.has_bare_pad_colour(pipeline) or bool(task and task.mends_sdk_crash(pipeline))

    def _calibration_images(self) -> list[ImageSample]:
        """Return the images to pass through the repaired pipeline. With none, the calibration stays as it was."""
        job, wanted = self._job, self._recipe.calibration
        backend = job.new_backend()
        if not isinstance(backend, RknnBackend) or job.deployment.backend_precision != 'int8':
            return []
        if job.settings.quant_image_dir:
            images = find_images([job.settings.quant_image_dir])
        elif wanted == 'stock':
            return []
        else:
            listed = [row[0] for row in backend.configured_calibration() if row[0].suffix != '.npy']
            images = find_images(listed) or [job.export_image or job.samples[0]]
        if wanted == 'with samples':
            added = seeded_subset(hold_out(job.samples)[0], _MAX_ADDED_TO_CALIBRATION)
            self._fitted = {sample.name for sample in added}
            images += added
        return images

    def _fit_build(self, latest: Report, repair: Repairing) -> bool:
        """Do what no change of the export can: edit the graph for fp16, or search within int8."""
        evidence = self._latest.evidence
        failed = _failed_builds(latest)
        proven = [cause for cause in found_causes(failed, 'accepted') if find_cause(cause).family != 'imitated']
        model = evidence.converted.model if evidence else None
        if not (evidence and failed and isinstance(model, SimulatedModel)):
            return False
        of_build = [cause for cause in proven if model.has_build_repair(find_cause(cause))]
        if not (of_build or failed[-1].unexplained or failed[-1].leans_to_fail):
            return False
        with repair.run.terminal.step('Repairing the RKNN build'):
            fit = fit_repair(
                evidence,
                proven,
                repair.scratch,
                repair.budget,
                doomed=repair.folder.path,
                may_cut=False,  # mmdeploy's post-processing reads the outputs as they are.
                python=self._job.settings.rknn_python,
                progress=Progress(repair.run.terminal),
            )
        if fit is None or not _is_worth_taking(fit):
            self.reasons.update(dict.fromkeys(of_build, 'No build that was tried passes.'))
            return False
        self._take(fit, model.built.build)
        return True

    def _take(self, fit: Fit, before: RknnBuild) -> None:
        build, settings = fit.edited.build, self._recipe.deploy_cfg
        for key, value in build.config.items():
            if before.config.get(key) != value:
                settings[f'backend_config.common_config.{key}'] = value
        for key in ('fp16_tensors', 'tensor_ranges'):
            if getattr(build, key) != getattr(before, key):
                settings[f'{_QUANTISATION}.{key}'] = getattr(build, key)
        self._files.choice = fit.choice
        if fit.choice and not build.quantises:
            settings.update({f'{_QUANTISATION}.do_quantization': False, f'{_QUANTISATION}.dataset': None})
            self._files.choice = replace(fit.choice, reason=f'{fit.choice.reason} {_HOST_NORMALISES}')
        for cause in fit.repaired:
            self._recipe.add(cause, Repair())
        self._graph = build.onnx_file if fit.edited.has_new_graph else None
        self._build, self._build_changes = build, list(fit.edited.changes)
        self._fitted = self._fitted | fit.fitted if build.quantises or not fit.choice else set()


def _own_repairs(job: Job) -> Mapping[str, Repair | NoRepair]:
    return job.codebase_task.repairs(job.sdk_pipeline) if job.codebase_task else {}


def _of_the_model(report: Report) -> list[StageResult]:
    return [stage for stage in report.stages if stage.runtime not in USERS_PROGRAMS]


def _failed_builds(report: Report) -> list[StageResult]:
    """Return the backend's stages that fail or lean to. A board's are left out, since no rebuild can be tried there."""
    builds = [stage for stage in _of_the_model(report) if stage.after != 'torch2onnx']
    failed = [stage for stage in builds if stage.verdict == 'fail' or stage.leans_to_fail]
    return [stage for stage in failed if stage.runtime != recorded.RUNTIME]


def _is_worth_taking(fit: Fit) -> bool:
    return bool((fit.passes or fit.choice) and fit.edited.changes)


def _price(job: Job, repaired: Job) -> Price:
    price = Price()
    before, after = (
        [Path(file) for stage in side.run.report.stages for file in stage.model_files] for side in (job, repaired)
    )
    if not (before and after):
        return price
    price.file_bytes = before[-1].stat().st_size, after[-1].stat().st_size
    record = find_record(after[-1]) if after[-1].suffix == '.rknn' else None
    if record and record.build.quantises:
        price.layers_out_of_int8 = record.fp16_layers
    if job.support and before[0].suffix == after[0].suffix == '.onnx':
        with suppress(RunnerError):  # A graph for another backend can hold its own operators.
            feeds = [side.task(job.support.task).feed(job.samples[0]) for side in (job, repaired)]
            stock, mended = latency_ms([(OnnxEngine(files[0]), feed) for files, feed in zip((before, after), feeds)])
            price.onnxruntime_latency_ms = stock, mended
    return price
