"""What ``deploy`` and ``check`` share: a job made from a deploy config, a model config and a checkpoint."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mmdeploy_parity.cli.common import add_common_arguments, given_settings, repair_budget
from mmdeploy_parity.errors import ConversionError, InputError, ToolkitError
from mmdeploy_parity.files import absolute, require_file
from mmdeploy_parity.versions import OLDEST, require_recent

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run
    from mmdeploy_parity.runtimes.backend import DeployOptions
    from mmdeploy_parity.stages.job import Job

_SETTINGS = (
    *('images', 'test_dataloader', 'image_root', 'subset', 'seed', 'max_map_drop', 'quant_image_dir'),
    *('app', 'results', 'sdk', 'bundle', 'recorded'),
)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('deploy_cfg', help='the deploy config')
    parser.add_argument('model_cfg', help='the model config')
    parser.add_argument('checkpoint', help="the model's weights")
    parser.add_argument(
        '--test-img',
        dest='images',
        nargs='+',
        action='extend',
        metavar='IMAGES',
        help='image files, folders, glob patterns, list files (.txt) or a COCO annotation file (.json) to compare on '
        '(default: images in parity_config, or the export image)',
    )
    parser.add_argument('--quant-image-dir', type=Path, metavar='DIR', help='calibration images for an int8 RKNN build')
    parser.add_argument('--device', default='cpu', help='the device of the PyTorch model (default: cpu)')
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='overrides in the deploy config, as in backend_config.common_config.target_platform=rk3566',
    )
    group = parser.add_argument_group('datasets')
    group.add_argument(
        '--test-dataloader', action='store_const', const=True, help="compare on the model config's test set"
    )
    group.add_argument('--image-root', type=Path, metavar='DIR', help='where the paths in a list or COCO file start')
    group.add_argument('--subset', type=int, metavar='N', help='compare on N images drawn at random')
    group.add_argument('--seed', type=int, metavar='N', help='of that draw (default: 0)')
    group.add_argument(
        '--max-map-drop',
        '--max-metric-drop',
        type=float,
        metavar='DROP',
        help='fail if mAP, mIoU or top-1 accuracy falls by more, on a scale of 0 to 1',
    )
    group.add_argument(
        '--launcher',
        choices=('none', 'pytorch', 'slurm'),
        default='none',
        help="share the images among a launcher's ranks",
    )
    group = parser.add_argument_group('what ships')
    group.add_argument(
        '--app', metavar='FILE.py:FUNCTION', help='also judge your own function from an image path to its result'
    )
    group.add_argument('--results', type=Path, metavar='FILE.json', help='also judge a COCO results file')
    group.add_argument('--sdk', action='store_const', const=True, help="also run the model in mmdeploy's C++ SDK")
    group.add_argument('--bundle', type=Path, metavar='DIR', help='write the .rknn file and its inputs for a board')
    group.add_argument('--recorded', type=Path, metavar='DIR', help='also judge the outputs that a board gave for them')
    add_common_arguments(parser)


def choose_report_dir(options: argparse.Namespace, model_dir: Path) -> Path:
    """Return ``--report-dir``, else the deploy config's ``report_dir``, else the folder next to the model's."""
    from mmdeploy_parity.store.folder import configured_report_dir, default_report_dir

    if options.report_dir:
        return options.report_dir
    try:
        from mmdeploy_parity.upstream.config_files import load_config, override

        deploy_cfg = load_config(absolute(options.deploy_cfg), 'deploy config', import_custom_modules=False)
        override(deploy_cfg, options.cfg_options, imports=False)
        configured = configured_report_dir(deploy_cfg)
    except (ImportError, InputError):  # `open_job` loads the config again, and then says what is wrong with it.
        configured = None
    return configured or default_report_dir(model_dir)


def open_job(options: argparse.Namespace, run: Run, export_image: str | None = None) -> Job:
    """Check what is cheap to check, and only then import the OpenMMLab packages."""
    from mmdeploy_parity.programs.process import Entry
    from mmdeploy_parity.samples.datasets import check_sources
    from mmdeploy_parity.samples.images import ImageSample

    require_file(options.deploy_cfg, 'deploy config')
    require_file(options.model_cfg, 'model config')
    if '://' not in options.checkpoint:
        require_file(options.checkpoint, 'checkpoint')
    image = None
    if export_image is not None:
        image = ImageSample(require_file(export_image, 'export image'), Path(export_image).name)
        image.read()
    check_sources(options.images or ())
    if options.app is not None:
        Entry.parse(options.app)
    if options.results:
        require_file(options.results, 'results file')
    if importlib.util.find_spec('mmdeploy') is None:
        raise InputError(
            'This command needs mmdeploy and the codebase of your model. docs/installation.md has the steps.'
        )
    require_recent(*OLDEST)

    from mmdeploy_parity.models.deployment import Deployment, read_config
    from mmdeploy_parity.stages.job import Job, read_settings
    from mmdeploy_parity.upstream.config_files import override

    deploy_cfg = read_config(options.deploy_cfg, 'deploy config')
    override(deploy_cfg, options.cfg_options)
    deployment = Deployment.load(deploy_cfg, options.model_cfg, options.checkpoint, options.device)
    settings = read_settings(deployment.deploy_cfg, given_settings(options, *_SETTINGS))
    job = Job(deployment, settings, run, image)
    if ranks := getattr(options, 'ranks', None):
        job.sharing = partial(ranks.sharing, job)
    return job


@contextmanager
def repairing(
    options: argparse.Namespace, job: Job, parent: Path, passed_on: DeployOptions | None = None
) -> Iterator[None]:
    """With ``--fix``, repair what the block finds, into ``fixed/`` under ``parent``. Some crashes have a repair too."""
    from mmdeploy_parity.drivers.repair.configs import ConfigConversion
    from mmdeploy_parity.drivers.repair.loop import Repairing, mention_earlier_repair
    from mmdeploy_parity.runtimes.backend import DeployOptions

    budget = repair_budget(options)
    if budget is None:
        mention_earlier_repair(job.run, parent)
        yield
        return
    conversion = ConfigConversion(job, passed_on or DeployOptions())
    job.new_backend().record_inputs()
    repairing = Repairing(job.run, parent, budget, conversion.written_names)
    try:
        yield
    except (ConversionError, ToolkitError) as error:
        job.run.report.error = job.run.explain_error(error)
    repairing.repair(conversion)
