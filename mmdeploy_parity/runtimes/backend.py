"""The converting half of a runtime: from a deploy config and an export to a `ConvertedModel`."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmdeploy.apis.utils import to_backend
from mmdeploy.backend.base import get_backend_manager
from mmdeploy.backend.ncnn.init_plugins import get_onnx2ncnn_path

from mmdeploy_parity.check.interfaces import ConvertedModel, Runner, Task, engine_runner
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.compare.comparator import P
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute
from mmdeploy_parity.models import export
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.host import HostModel
from mmdeploy_parity.runtimes import onnxruntime
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel, fingerprint_of
from mmdeploy_parity.settings import ParitySettings, Step
from mmdeploy_parity.store.work_dir import WorkDir
from mmdeploy_parity.upstream.mmdeploy_fixes import without_hooks


@dataclass(frozen=True)
class DeployOptions:
    """The flags of ``tools/deploy.py`` that only pass through to mmdeploy."""

    dump_info: bool = False
    quant: bool = False
    calib_dataset_cfg: str | None = None
    log_level: int = logging.INFO
    uri: str | None = None


class NotRunnableError(Exception):
    """Saved files cannot be run here, and nothing that can would stand for them."""


def returned_files(files: Sequence[str | None]) -> list[Path]:
    """Return the paths that ``to_backend`` gave. TVM has None in the place of a second file that it does not need."""
    return [absolute(file) for file in files if file]


class ManagedModel(ConvertedModel):
    """A backend's files, which run through mmdeploy's manager for that backend."""

    def __init__(self, deployment: Deployment, files: Sequence[Path], source: ConvertedModel | None):
        super().__init__(deployment.backend, deployment.backend_precision, files, source)
        self._deployment = deployment

    def open(self, task: Task[P]) -> Runner[P]:
        return engine_runner(task, HostModel(self._deployment).open_backend(self.files), task.cache_keys.of_model(self))

    def fingerprint(self, digest: Callable[[Path], str]) -> object | None:
        return fingerprint_of(self.files, digest)

    def not_checked(self) -> list[str]:
        return [f"Any other device than this machine's {self._deployment.device}."]


class Backend(ExitStack):
    """Converts and loads with mmdeploy's own manager. Its models can run until its ``with`` block ends.

    Args:
        export_image: The image that the model is traced with, where it is known.

    Attributes:
        step: The name of its conversion step.
        runs_stages_itself: Whether, under mmdeploy's own scripts, its manager runs the stages and no hook does.
    """

    step: Step = 'to_backend'
    runs_stages_itself = False

    def __init__(self, deployment: Deployment, settings: ParitySettings, run: Run, export_image: Path | None):
        super().__init__()
        self.deployment = deployment
        self.settings = settings
        self.run = run
        self.export_image = export_image

    @property
    def default_steps(self) -> list[Step]:
        """The steps that a stage follows when ``parity_config`` names none."""
        # The other backends' rewriters put operators into the graph that ONNX Runtime does not have.
        if self.deployment.backend != onnxruntime.RUNTIME:
            return [self.step]
        return ['torch2onnx'] if self.deployment.backend_precision == 'fp32' else ['torch2onnx', self.step]

    def refuse_to_convert(self, options: DeployOptions) -> None:
        """Raise `InputError` if this package cannot drive the conversion."""
        name = self.deployment.backend
        if name == 'vacc' or (name == 'ncnn' and options.quant):
            raise InputError(
                f"This {name} conversion needs scripts from mmdeploy's repository. Run its tools/deploy.py "
                "with custom_imports = dict(imports=['mmdeploy_parity.hooks']) in the deploy config."
            )
        if not get_backend_manager(name).is_available():
            raise InputError(f'The deploy config is for {name}, which mmdeploy cannot find. Install it.')
        if name == 'ncnn' and not get_onnx2ncnn_path():
            raise InputError(
                "ncnn's converter, mmdeploy_onnx2ncnn, is not in mmdeploy's wheel. Build mmdeploy from source with "
                'its ncnn backend, and put that program on PATH. check needs no converter.'
            )

    def refuse_settings(self) -> None:
        """Raise `InputError`, before the export, for what the converter would refuse after it."""

    def record_inputs(self) -> None:
        """Tell the run of the files that only the conversion reads, so that nothing replaces them."""

    def written_names(self, exported: Sequence[str]) -> list[str]:
        """Return the names of the files that `convert` is known to write, from those of the export."""
        return []

    def unconverted(self, files: Sequence[Path] = ()) -> ConvertedModel:
        """Name the model of a stage that has none to run."""
        return ConvertedModel(self.deployment.backend, self.deployment.backend_precision, files)

    def convert(self, ir_files: Sequence[Path], work_dir: WorkDir, options: DeployOptions) -> Iterator[ConvertedModel]:
        """Convert as stock mmdeploy does. Each model can run until the next is asked for."""
        deployment, source = self.deployment, self.keep_export(ir_files, work_dir)
        export.write_calibration_data(deployment, work_dir.path, options.calib_dataset_cfg)
        with export.converting('to_backend'):
            if deployment.backend == 'ascend' and options.dump_info:
                from mmdeploy.backend.ascend import update_sdk_pipeline

                update_sdk_pipeline(str(work_dir.path))
            files = self.call_converter(
                deployment.backend,
                list(map(str, ir_files)),
                work_dir=str(work_dir.path),
                deploy_cfg=without_hooks(deployment.deploy_cfg),
                log_level=options.log_level,
                device=deployment.device,
                **({'uri': options.uri} if options.uri else {}),
            )
        yield self.model_of(returned_files(files), source)

    def call_converter(self, *arguments: Any, **options: Any) -> Sequence[str | None]:
        return to_backend(*arguments, **options)

    def keep_export(self, ir_files: Sequence[Path], work_dir: WorkDir) -> Path | None:
        """Return the ONNX file as it is before the backend's step. ONNX Runtime's fp16 step overwrites it."""
        if ir_files[0].suffix != '.onnx':
            return None
        if self.deployment.backend != onnxruntime.RUNTIME or self.deployment.backend_precision == 'fp32':
            return ir_files[0]
        copy = work_dir.private / f'{ir_files[0].stem}_fp32.onnx'
        self.run.files.inputs.protect([copy])
        copy.parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copyfile(ir_files[0], copy))

    def model_of(self, files: Sequence[Path], onnx_file: Path | None) -> ConvertedModel:
        """Describe what ``to_backend`` has returned."""
        source = OnnxModel([onnx_file], precision='fp32') if onnx_file else None
        if self.deployment.backend == onnxruntime.RUNTIME:
            return OnnxModel(files, source, precision=self.deployment.backend_precision)
        return ManagedModel(self.deployment, files, source)

    def refuse_files(self, files: Sequence[Path]) -> None:
        """Raise `InputError` for saved files, none of them ONNX, that cannot be this backend's."""
        if self.deployment.backend == onnxruntime.RUNTIME:
            raise InputError(f'{files[0]} is no .onnx file, and does not go with this deploy config and these models.')

    def adopt(self, files: Sequence[Path], onnx_file: Path | None) -> ConvertedModel:
        """Make saved files ready to run, or raise `NotRunnableError`. Nothing is written beside them."""
        return self.model_of(files, onnx_file)

    def reopen(self, files: Sequence[Path], details: Mapping[str, Any]) -> ConvertedModel:
        """In another rank, open the model whose `ConvertedModel.for_other_ranks` gave ``details``."""
        return self.model_of(files, None)
