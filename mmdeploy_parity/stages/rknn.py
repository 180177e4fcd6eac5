"""Convert to RKNN with the settings that stock mmdeploy would use, but in a worker and with the build kept alive."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdeploy.utils import get_common_config, get_quantization_config
from mmengine import Config
from pydantic import BaseModel

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, file_digest
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.runners.host import HostModel
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild, read_dataset
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME, Simulator, check_config
from mmdeploy_parity.samples.images import ImageSample, find_images
from mmdeploy_parity.stages.base import ConvertedModel
from mmdeploy_parity.stages.calibration import Feed, write_calibration
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.store.work_dir import WorkDir
from mmdeploy_parity.upstream.mmdeploy_fixes import normalisation

_BUILD_KEYS = ('do_quantization', 'dataset', 'pre_compile', 'rknn_batch_size', 'auto_hybrid', 'fp16_tensors')


class BuildRecord(BaseModel):
    """How a ``.rknn`` file was made. The file cannot be simulated, so it is built again from this."""

    build: RknnBuild
    host_normalises: bool
    onnx_sha256: str
    rknn_sha256: str
    fp16_layers: int = 0


def find_record(rknn_file: Path) -> BuildRecord | None:
    """Return the record of exactly this file, if this package made it."""
    record = WorkDir(rknn_file.parent).load(rknn_file.name, BuildRecord)
    return record if record and record.rknn_sha256 == file_digest(rknn_file) else None


def check_settings(job: Job, worker: Worker) -> None:
    """Stop before the export if the toolkit would refuse the settings after it."""
    deployment = job.deployment
    quantises = deployment.backend_precision == 'int8'
    check_config(worker, _toolkit_config(deployment.deploy_cfg), quantises=quantises)
    if deployment.ir_config.get('dynamic_axes'):
        raise InputError('RKNN needs a fixed shape. Set dynamic_axes=None and an input_shape in onnx_config.')
    quantisation = get_quantization_config(deployment.deploy_cfg)
    for key in quantisation.keys() - set(_BUILD_KEYS):
        raise InputError(f'quantization_config has no setting {key!r}. Its settings are: {", ".join(_BUILD_KEYS)}.')
    if quantises and job.settings.quant_image_dir:
        find_images([job.settings.quant_image_dir])
    elif quantises:
        configured_calibration(deployment.deploy_cfg)
    elif job.settings.quant_image_dir:
        job.run.notice('The calibration images are not used, since do_quantization is off.')


def configured_calibration(deploy_cfg: Config, fallback: str | None = None) -> list[list[Path]]:
    """Return the rows of the deploy config's ``dataset``, or else of the list file ``fallback``."""
    dataset = get_quantization_config(deploy_cfg).get('dataset') or fallback
    return read_dataset(absolute(dataset)) if dataset else []


def _toolkit_config(deploy_cfg: Config) -> dict[str, Any]:
    return Config(dict(get_common_config(deploy_cfg))).to_dict()


def plan_build(
    job: Job, onnx_file: Path, calibration: Sequence[list[Path]], scratch: Path, *, inject_normalisation: bool
) -> tuple[RknnBuild, bool]:
    """Return the build that stock mmdeploy would make, and whether the host still has to normalise for it.

    Args:
        calibration: The files that stock mmdeploy would calibrate on. ``quant_image_dir`` takes their place.
        scratch: A folder for the calibration tensors.
        inject_normalisation: Whether an int8 build gets the model's mean and std, as it does in ``deploy.py``.
    """
    deployment, notice = job.deployment, job.run.notice
    config = _toolkit_config(deployment.deploy_cfg)
    build = {**get_quantization_config(deployment.deploy_cfg)}
    build.pop('dataset', None)
    build.pop('pre_compile', None)
    kept = list(build.pop('fp16_tensors', ()))
    if build.get('rknn_batch_size') == -1:
        notice('rknn_batch_size=-1, which toolkit2 refuses, was read as "no batching".')
        build['rknn_batch_size'] = None

    asked_for_int8 = deployment.backend_precision == 'int8'
    if asked_for_int8 and inject_normalisation:
        settings = normalisation(deployment.model_cfg)
        config.update(mean_values=[list(settings['mean'])], std_values=[list(settings['std'])])
    rows = _calibration(job, calibration, scratch) if asked_for_int8 else []
    build['do_quantization'] = bool(rows)
    host_normalises = not asked_for_int8 or not (rows or 'mean_values' in config or 'std_values' in config)
    return RknnBuild(
        onnx_file=onnx_file, config=config, build=build, calibration=rows, fp16_tensors=kept
    ), host_normalises


def _calibration(job: Job, stock: Sequence[list[Path]], scratch: Path) -> list[list[Path]]:
    if job.settings.quant_image_dir:
        images = find_images([job.settings.quant_image_dir])
        return write_calibration(images, calibration_feed(job.deployment), scratch / 'calibration', job.run)
    if not stock:
        job.run.notice('With no calibration data the build is fp16, not int8, as in stock mmdeploy.')
    elif job.export_image and list(stock) == [[job.export_image.path]]:
        job.run.notice(
            "int8 is calibrated on the export image's file alone, as in stock mmdeploy. The toolkit reads it as RGB "
            "and skips the model's resize and padding. Give --quant-image-dir (quant_image_dir in parity_config)."
        )
    return list(stock)


def calibration_feed(deployment: Deployment) -> Feed:
    """Return what makes an image into the tensor that an int8 model is fed, which is not normalised."""
    host = HostModel(deployment, normalises=False)

    def feed(image: ImageSample) -> np.ndarray:
        image.read()
        batch, _ = host.task.create_input(str(image.path), deployment.input_shape)
        return host.preprocess(batch)['inputs'].cpu().numpy()

    return feed


def convert(job: Job, worker: Worker, build: RknnBuild, host_normalises: bool, rknn_file: Path) -> ConvertedModel:
    """Build and save the model, and return it with the very build that wrote the file."""
    with job.run.terminal.step(f'Building the RKNN model ({build.precision})'):
        simulator = Simulator(worker, build)
        simulator.export(rknn_file)
    record = BuildRecord(
        build=build,
        host_normalises=host_normalises,
        onnx_sha256=file_digest(build.onnx_file),
        rknn_sha256=file_digest(rknn_file),
        fp16_layers=len(simulator.kept_in_fp16),
    )
    WorkDir(rknn_file.parent).save(rknn_file.name, record)
    return ConvertedModel(
        RUNTIME, build.precision, [rknn_file], build.onnx_file, simulator, host_normalises=host_normalises
    )
