"""The steps of a conversion up to the backend's, each done by mmdeploy's own function."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mmdeploy import apis
from mmdeploy.apis.core.pipeline_manager import no_mp
from mmdeploy.utils import get_calib_filename, get_partition_config

from mmdeploy_parity.errors import ConversionError, InputError, ParityError, describe
from mmdeploy_parity.files import staging
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.upstream.mmdeploy_fixes import private_copy, reset_marks, without_hooks

_SDK_FILES = ('deploy.json', 'detail.json', 'pipeline.json')


@contextmanager
def converting(step: str) -> Iterator[None]:
    """Run a step of mmdeploy's in this process. Some of them report a failure by calling ``exit``."""
    try:
        with no_mp():
            yield
    except ParityError:
        raise
    except subprocess.CalledProcessError as error:  # mmdeploy keeps what a converter such as mo has said to itself.
        said = b''.join(stream for stream in (error.stdout, error.stderr) if isinstance(stream, bytes))
        lines = said.decode(errors='replace').splitlines()
        print(*lines, sep='\n', file=sys.stderr)
        errors = [line for line in lines if 'error' in line.lower()] or lines[-3:]
        raise ConversionError(f'{step} failed: {" ".join(errors)[:600] or describe(error)}') from error
    except (Exception, SystemExit) as error:
        raise ConversionError(f'{step} failed: {describe(error)}') from error


def dump_info(deployment: Deployment, work_dir: Path) -> None:
    """Write the files that mmdeploy's SDK reads."""
    from mmdeploy.backend.sdk.export_info import export2SDK

    with converting('--dump-info'):
        deploy_cfg, model_cfg = without_hooks(deployment.deploy_cfg), private_copy(deployment.model_cfg)
        export2SDK(deploy_cfg, model_cfg, str(work_dir), pth=deployment.checkpoint, device=deployment.device)


def export_ir(
    deployment: Deployment, image: Path, work_dir: Path, before_replacing: Callable[[], None] = lambda: None
) -> list[Path]:
    """Export to ONNX or TorchScript, and return the files that the backend converts.

    Args:
        before_replacing: Called once the export has succeeded, while an earlier model is still in its place.
    """
    is_onnx = deployment.ir_config.get('type', 'onnx') == 'onnx'
    export = apis.torch2onnx if is_onnx else apis.torch2torchscript
    save_file = deployment.ir_config['save_file']
    reset_marks()
    # A full disk or a kill must not put half a model in place of the last whole one.
    with staging(work_dir) as folder, converting(export.__name__):
        deploy_cfg, model_cfg = without_hooks(deployment.deploy_cfg), private_copy(deployment.model_cfg)
        export(str(image), str(folder), save_file, deploy_cfg, model_cfg, deployment.checkpoint, deployment.device)
        before_replacing()
    return partition(deployment, exported_file(work_dir, save_file, '.onnx' if is_onnx else '.pt'), work_dir)


def exported_names(deployment: Deployment, *, dump_info: bool) -> list[str]:
    """Return the names of the files that an export writes into its work dir."""
    suffix = '.onnx' if deployment.ir_config.get('type', 'onnx') == 'onnx' else '.pt'
    names = [exported_file(Path(), deployment.ir_config['save_file'], suffix).name]
    parts = (get_partition_config(deployment.deploy_cfg) or {}).get('partition_cfg') or ()
    names += [part['save_file'] for part in parts if 'save_file' in part]
    return [*names, *_SDK_FILES] if dump_info else names


def exported_file(work_dir: Path, save_file: str, suffix: str = '.onnx') -> Path:
    """Return where mmdeploy really writes: it keeps only the stem of ``save_file``."""
    return work_dir / f'{Path(save_file).stem}{suffix}'


def partition(deployment: Deployment, exported: Path, folder: Path) -> list[Path]:
    """Cut the parts that ``partition_config`` names out of an export. With no such config, the export is the part."""
    config = get_partition_config(deployment.deploy_cfg)
    if config is None:
        return [exported]
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    with converting('Partitioning'):
        parts = config.get('partition_cfg') or apis.get_predefined_partition_cfg(deployment.deploy_cfg, config['type'])
        for part in parts:
            files.append(folder / part['save_file'])
            axes = part.get('dynamic_axes')
            model = apis.extract_model(str(exported), part['start'], part['end'], None, None, axes, str(files[-1]))
            if not model.graph.output:
                raise ConversionError(
                    f"The export has no mark {part['end']}. Use the partition_config that fits this model's head."
                )
            _require_a_name_for_each(len(model.graph.output), part)
    return files


def _require_a_name_for_each(count: int, part: dict) -> None:
    names = part.get('output_names')
    if names is not None and len(names) != count:
        raise InputError(
            f'The partition {part["save_file"]} has {count} outputs, but its output_names lists {len(names)}. '
            'Give a name for each, under partition_config.partition_cfg.'
        )


def write_calibration_data(deployment: Deployment, work_dir: Path, dataset_cfg: str | None) -> None:
    """Write the data that ``calib_config`` asks for, as TensorRT's int8 build needs."""
    name = get_calib_filename(deployment.deploy_cfg)
    if name is not None:
        with converting('create_calib_input_data'):
            apis.create_calib_input_data(
                str(work_dir / name),
                without_hooks(deployment.deploy_cfg),
                private_copy(deployment.model_cfg),
                deployment.checkpoint,
                dataset_cfg=dataset_cfg,
                dataset_type='val',
                device=deployment.device,
            )
