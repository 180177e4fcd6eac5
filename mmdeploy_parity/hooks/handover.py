"""Carry a run from one step of mmdeploy's to the next, which may be in another process and gets fewer arguments."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Optional

import numpy as np
from mmengine import Config
from pydantic import BaseModel, ConfigDict

from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, write_text
from mmdeploy_parity.hooks.script import ending_the_script
from mmdeploy_parity.models.deployment import Deployment, read_config
from mmdeploy_parity.runtimes.rknn.toolkit.client import reusing_workers
from mmdeploy_parity.samples.images import ImageSample, write_image
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.stages.job import Job, read_settings
from mmdeploy_parity.stages.plan import Plan
from mmdeploy_parity.store.folder import ReportFolder, configured_report_dir, default_report_dir
from mmdeploy_parity.store.work_dir import WorkDir

_RECORD = 'handover'


class Handover(BaseModel):
    """The export's arguments, and the run that they began."""

    model_config = ConfigDict(protected_namespaces=())

    model_cfg: Path
    checkpoint: str
    device: str = 'cpu'
    export_image: Optional[Path] = None
    run_id: Optional[str] = None


def participating(deploy_cfg: Any) -> Config | None:
    """Return a copy of the deploy config if it asks for the stages."""
    if deploy_cfg is None:
        return None
    config = read_config(deploy_cfg, 'deploy config')
    imports = (config.get('custom_imports') or {}).get('imports') or ()
    return config if 'parity_config' in config or 'mmdeploy_parity.hooks' in imports else None


def report_folder(deploy_cfg: Config, work_dir: WorkDir) -> ReportFolder:
    return ReportFolder(configured_report_dir(deploy_cfg) or default_report_dir(work_dir.path))


def record_export(work_dir: WorkDir, image: Any, model_cfg: Any, checkpoint: Any, device: str) -> Handover:
    """Turn the export's arguments into files, where they were objects."""
    if checkpoint is None:
        raise InputError('The parity stages need a checkpoint: without one, each copy of the model has other weights.')
    if not isinstance(model_cfg, (str, Path)):
        text = read_config(model_cfg, 'model config').pretty_text
        model_cfg = work_dir.private / 'model_cfg.py'
        write_text(model_cfg, text)
    if isinstance(image, (list, tuple)):
        image = image[0]
    if isinstance(image, np.ndarray):
        image = write_image(work_dir.private / 'export_image.png', image).path
    return Handover(
        model_cfg=absolute(model_cfg),
        checkpoint=str(checkpoint) if '://' in str(checkpoint) else str(absolute(checkpoint)),
        device=device,
        export_image=absolute(image) if isinstance(image, (str, Path)) else None,
    )


def find_handover(settings: ParitySettings, *work_dirs: WorkDir, model_cfg: Any = None) -> Handover:
    """Return what the export left in a work dir. ``model_cfg`` and ``checkpoint`` in ``parity_config`` outrank it."""
    found = next(filter(None, (work_dir.load(_RECORD, Handover) for work_dir in work_dirs)), None)
    values = found.model_dump() if found else {}
    if settings.model_cfg:
        values['model_cfg'] = absolute(settings.model_cfg)
    elif not found and isinstance(model_cfg, (str, Path)):
        values['model_cfg'] = absolute(model_cfg)
    if settings.checkpoint:
        values['checkpoint'] = (
            settings.checkpoint if '://' in settings.checkpoint else str(absolute(settings.checkpoint))
        )
    if not {'model_cfg', 'checkpoint'} <= values.keys():
        raise InputError(
            f'The parity stages cannot tell which PyTorch model {work_dirs[0].path} was exported from. '
            'Set model_cfg and checkpoint in parity_config.'
        )
    handover = Handover(**values)
    # The export's stages judged another model, so their results do not belong in this report.
    return handover if handover == found else handover.model_copy(update={'run_id': None})


@contextmanager
def open_plan(deploy_cfg: Config, work_dir: WorkDir, handover: Handover, *, summarise: bool = True) -> Iterator[Plan]:
    """Go on with the handover's run, or begin one, and leave the handover for the next step."""
    folder = report_folder(deploy_cfg, work_dir)
    with (
        ending_the_script(folder),
        work_dir.claim(),
        open_run(folder.path, resume=handover.run_id) as run,
        reusing_workers(),
    ):
        run.mention_fallback(work_dir.path)
        settings = read_settings(deploy_cfg)
        handover.run_id = run.report.provenance.run_id
        work_dir.save(_RECORD, handover)
        deployment = Deployment.load(deploy_cfg, handover.model_cfg, handover.checkpoint, handover.device)
        image = ImageSample(handover.export_image, handover.export_image.name) if handover.export_image else None
        job = Job(deployment, settings, run, image)
        job.work_dir = work_dir
        with job.new_backend() as backend:
            yield Plan(job, backend)
        if summarise:
            run.terminal.summary(run.report, folder.page)
