"""Convert to RKNN with the settings that stock mmdeploy would use, but in a worker and with the build kept alive."""

from __future__ import annotations

import copy
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmdeploy.utils import get_common_config, get_quantization_config
from mmengine import Config

from mmdeploy_parity.check.calibration import write_calibration
from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, file_digest
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.host import HostModel
from mmdeploy_parity.models.precision import rknn_quantises
from mmdeploy_parity.runtimes.backend import Backend, DeployOptions, NotRunnableError
from mmdeploy_parity.runtimes.rknn.edited import replace_with_edited
from mmdeploy_parity.runtimes.rknn.record import find_record, save_record
from mmdeploy_parity.runtimes.rknn.simulated import HostedModel
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild, read_dataset
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME, Simulator, check_config
from mmdeploy_parity.samples.images import ImageSample, find_images
from mmdeploy_parity.settings import Step, parse_settings
from mmdeploy_parity.store.work_dir import WorkDir
from mmdeploy_parity.upstream.mmdeploy_fixes import normalisation

_HYBRID_KEYS = ('fp16_tensors', 'tensor_ranges')
_BUILD_KEYS = (
    'do_quantization',
    'dataset',
    'pre_compile',
    'rknn_batch_size',
    'auto_hybrid',
    *_HYBRID_KEYS,
    'edited_onnx',
)


class PlannedBuild(NamedTuple):
    """A build, and whether the host still has to apply mean and std for it."""

    build: RknnBuild
    host_normalises: bool


class RknnBackend(Backend):
    step = 'onnx2rknn'
    runs_stages_itself = True

    @property
    def default_steps(self) -> list[Step]:
        return ['torch2onnx', self.step]

    def refuse_to_convert(self, options: DeployOptions) -> None:
        """The toolkit may live in another interpreter, so its worker has the word on whether it is there."""

    def refuse_settings(self) -> None:
        deployment, images = self.deployment, self.settings.quant_image_dir
        check_config(self._worker, self._toolkit_config(), quantises=self._quantises)
        if deployment.ir_config.get('dynamic_axes'):
            raise InputError('RKNN needs a fixed shape. Set dynamic_axes=None and an input_shape in onnx_config.')
        for key in get_quantization_config(deployment.deploy_cfg).keys() - set(_BUILD_KEYS):
            raise InputError(f'quantization_config has no setting {key!r}. Its settings are: {", ".join(_BUILD_KEYS)}.')
        if images and not self._quantises:
            self.run.notice('The calibration images are not used, since do_quantization is off.')
        self.record_inputs()

    def record_inputs(self) -> None:
        edited = get_quantization_config(self.deployment.deploy_cfg).get('edited_onnx')
        if edited and not self.run.prefix:
            self.run.files.inputs.add([absolute(edited)])
        if self._quantises and self.settings.quant_image_dir:
            self.run.files.inputs.add(image.path for image in find_images([self.settings.quant_image_dir]))
        elif self._quantises:
            self.configured_calibration()

    def written_names(self, exported: Sequence[str]) -> list[str]:
        parts = [name for name in exported if name.endswith('.onnx')]
        return [f'{name.removesuffix(".onnx")}.rknn' for name in parts[1:] or parts]

    def unconverted(self, files: Sequence[Path] = ()) -> ConvertedModel:
        return ConvertedModel(RUNTIME, self.deployment.backend_precision, files)

    def convert(self, ir_files: Sequence[Path], work_dir: WorkDir, options: DeployOptions) -> Iterator[ConvertedModel]:
        listed = self.configured_calibration() if self._quantises and not self.settings.quant_image_dir else []
        stock = listed or ([[self.export_image]] if self.export_image else [])
        for onnx_file in ir_files:
            yield self.convert_file(onnx_file, onnx_file.with_suffix('.rknn'), stock)

    def convert_file(
        self, onnx_file: Path, rknn_file: Path, calibration: Sequence[list[Path]], *, inject_normalisation: bool = True
    ) -> ConvertedModel:
        """Build and save one model, and return it with the very build that wrote the file."""
        if edited := get_quantization_config(self.deployment.deploy_cfg).get('edited_onnx'):
            replace_with_edited(onnx_file, absolute(edited))
        build, host_normalises = self._plan(onnx_file, calibration, WorkDir(rknn_file.parent), inject_normalisation)
        with self.run.terminal.step(f'Building the RKNN model ({build.precision})'):
            simulator = Simulator(self._worker, build)
            simulator.export(rknn_file)
        save_record(rknn_file, simulator, host_normalises=host_normalises, model_input=self._model_input())
        return HostedModel(simulator, [rknn_file], self.settings, host_normalises=host_normalises)

    def refuse_files(self, files: Sequence[Path]) -> None:
        with open(files[0], 'rb') as stream:
            if len(files) > 1 or stream.read(4) != b'RKNN':
                raise InputError(f'--model takes one .rknn file and its ONNX file, not {", ".join(map(str, files))}.')

    def adopt(self, files: Sequence[Path], onnx_file: Path | None) -> ConvertedModel:
        if onnx_file is None:
            raise NotRunnableError(
                'A saved .rknn file cannot run in the simulator. Add the ONNX file that it was made from to --model.'
            )
        self.refuse_settings()
        build, host_normalises = self._plan_rebuild(files[0], onnx_file)
        with self.run.terminal.step('Rebuilding the RKNN model'):
            simulator = Simulator(self._worker, build)
        return HostedModel(simulator, files, self.settings, host_normalises=host_normalises, rebuilt=True)

    def reopen(self, files: Sequence[Path], details: Mapping[str, Any]) -> ConvertedModel:
        # A saved .rknn file cannot be simulated, so each rank makes the same build.
        simulator = Simulator(self._worker, RknnBuild.model_validate(details['build']))
        return HostedModel(simulator, files, self.settings, host_normalises=details['host_normalises'])

    def configured_calibration(self, fallback: str | None = None) -> list[list[Path]]:
        """Return the rows of the deploy config's ``dataset``, or else of the list file ``fallback``."""
        dataset = get_quantization_config(self.deployment.deploy_cfg).get('dataset') or fallback
        if not dataset:
            return []
        rows = read_dataset(absolute(dataset))
        if not self.run.prefix:  # A repair's calibration data is its own to replace.
            self.run.files.inputs.add([absolute(dataset), *(file for row in rows for file in row)])
        return rows

    @cached_property
    def _worker(self) -> Worker:
        return self.enter_context(Worker(self.settings.rknn_python))

    @property
    def _quantises(self) -> bool:
        return rknn_quantises(self.deployment.deploy_cfg.backend_config)

    def _model_input(self) -> dict[str, Any]:
        """Return what a script that loads the file is to be held to."""
        model_cfg = self.deployment.model_cfg
        if re.search('normalize|rgb', repr(model_cfg.get('test_pipeline')), re.IGNORECASE):
            return {}  # The preprocessor's settings are then not the whole of it.
        settings = normalisation(copy.deepcopy(model_cfg))
        stated: dict[str, Any] = {key: np.ravel(settings[key]).tolist() for key in ('mean', 'std')}
        if swaps := [settings[flag] for flag in ('bgr_to_rgb', 'rgb_to_bgr', 'to_rgb') if flag in settings]:
            stated['channel_order'] = 'rgb' if any(swaps) else 'bgr'
        return stated

    def _toolkit_config(self) -> dict[str, Any]:
        return Config(dict(get_common_config(self.deployment.deploy_cfg))).to_dict()

    def _plan_rebuild(self, rknn_file: Path, onnx_file: Path) -> PlannedBuild:
        record = find_record(rknn_file)
        if record and record.onnx_sha256 != file_digest(onnx_file):
            raise NotRunnableError(
                f'{rknn_file.name} was not made from {onnx_file.name} as it is now, '
                'so a rebuild would be another model.'
            )
        if record and all(file.is_file() for row in record.build.calibration for file in row):
            self.run.notice(f'{rknn_file.name} is rebuilt with the settings and calibration recorded when it was made.')
            return PlannedBuild(record.build.model_copy(update={'onnx_file': onnx_file}), record.host_normalises)
        calibration = self.configured_calibration()
        if self._quantises and not calibration and not self.settings.quant_image_dir:
            raise NotRunnableError(
                'An int8 model cannot be rebuilt without its calibration images. Give them with --quant-image-dir.'
            )
        scratch = Path(self.run.cleanup.enter_context(tempfile.TemporaryDirectory(prefix='mmdeploy_parity_')))
        return self._plan(onnx_file, calibration, WorkDir(scratch), inject_normalisation=True)

    def _plan(
        self, onnx_file: Path, calibration: Sequence[list[Path]], work_dir: WorkDir, inject_normalisation: bool
    ) -> PlannedBuild:
        """Return the build that stock mmdeploy would make.

        Args:
            calibration: The files that stock mmdeploy would calibrate on. ``quant_image_dir`` takes their place.
            inject_normalisation: Whether an int8 build gets the model's mean and std, as it does in ``deploy.py``.
        """
        config = self._toolkit_config()
        arguments = {**get_quantization_config(self.deployment.deploy_cfg)}
        arguments.pop('dataset', None)
        arguments.pop('pre_compile', None)
        arguments.pop('edited_onnx', None)
        hybrid = {key: arguments.pop(key) for key in _HYBRID_KEYS if key in arguments}
        if arguments.get('rknn_batch_size') == -1:
            self.run.notice('rknn_batch_size=-1, which toolkit2 refuses, was read as "no batching".')
            arguments['rknn_batch_size'] = None
        if self._quantises and inject_normalisation:
            settings = normalisation(self.deployment.model_cfg)
            config.update(mean_values=[list(settings['mean'])], std_values=[list(settings['std'])])
        rows = self._calibration(calibration, work_dir) if self._quantises else []
        arguments['do_quantization'] = bool(rows)
        model_normalises = self._quantises and (bool(rows) or 'mean_values' in config or 'std_values' in config)
        fields = dict(hybrid, onnx_file=onnx_file, config=config, build=arguments, calibration=rows)
        return PlannedBuild(parse_settings(RknnBuild, fields, 'quantization_config'), not model_normalises)

    def _calibration(self, stock: Sequence[list[Path]], work_dir: WorkDir) -> list[list[Path]]:
        if self.settings.quant_image_dir:
            images, files = find_images([self.settings.quant_image_dir]), work_dir.calibration(self.run.files.inputs)
            files.clear()
            return write_calibration(images, calibration_feed(self.deployment), files, '', self.run)
        if not stock:
            self.run.notice('With no calibration data the build is fp16, not int8, as in stock mmdeploy.')
        elif list(stock) == [[self.export_image]]:
            self.run.notice(
                "int8 is calibrated on the export image's file alone, as in stock mmdeploy. The toolkit reads it as "
                "RGB and skips the model's resize and padding. Give --quant-image-dir "
                '(quant_image_dir in parity_config).'
            )
        return list(stock)


def calibration_feed(deployment: Deployment) -> Callable[[ImageSample], np.ndarray]:
    """Return what makes an image into the tensor that an int8 model is fed, which is not normalised."""
    host = HostModel(deployment, normalises=False)
    return lambda image: host.feed(image)[0]
