"""The zoo's files, and running the product on them."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from mmdeploy_parity.cli.main import main

ROOT = Path(__file__).resolve().parent.parent
ZOO = ROOT / 'zoo'
IMAGES = ZOO / 'images'
EXPORT_IMAGE = IMAGES / '00.jpg'
FEW_IMAGES = [IMAGES / f'{index:02d}.jpg' for index in range(1, 7)]


@dataclass
class Outcome:
    exit_code: int
    report_dir: Path

    @property
    def report(self):
        return json.loads((self.report_dir / 'report.json').read_text(encoding='utf-8'))

    @property
    def stage(self):
        return self.report['stages'][-1]

    def causes(self, status='proven'):
        return {cause['id'] for cause in self.stage['causes'] if cause['status'] == status}


def derive_config(base, path, overrides):
    """Write a config that changes some dotted keys of another."""
    from mmengine import Config

    config = Config.fromfile(base, import_custom_modules=False)
    config.merge_from_dict(overrides)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(repr_config(config.to_dict()), encoding='utf-8')
    return path


def repr_config(values):
    return ''.join(f'{key} = {value!r}\n' for key, value in values.items())


@dataclass
class Case:
    """A zoo model with a deploy config."""

    deploy_cfg: Path
    model_cfg: Path
    checkpoint: Path

    @classmethod
    def of(cls, model, deploy='ort_dynamic'):
        return cls(ZOO / 'deploy' / f'{deploy}.py', ZOO / model / 'model.py', ZOO / model / 'model.pth')

    def changed(self, folder, *, model=None, deploy=None):
        deploy_cfg = derive_config(self.deploy_cfg, folder / 'deploy_cfg.py', deploy) if deploy else self.deploy_cfg
        model_cfg = derive_config(self.model_cfg, folder / 'model_cfg.py', model) if model else self.model_cfg
        return Case(deploy_cfg, model_cfg, self.checkpoint)

    def repaired(self, outcome):
        """Return the case and the model files that ``--fix`` handed back."""
        repair = outcome.report['repair']
        return Case(Path(repair['deploy_cfg']), Path(repair['model_cfg']), self.checkpoint), repair['model_files']

    @property
    def arguments(self):
        return [self.deploy_cfg, self.model_cfg, self.checkpoint]

    def deploy(self, work_dir, *flags, images=(IMAGES,), export_image=EXPORT_IMAGE):
        test_images = ['--test-img', *images] if images else []
        code = run('deploy', *self.arguments, export_image, '--work-dir', work_dir, *test_images, *flags)
        return Outcome(code, work_dir.with_name(f'{work_dir.name}_parity'))

    def check(self, files, report_dir, *flags, images=(IMAGES,)):
        test_images = ['--test-img', *images] if images else []
        arguments = ['--model', *files, '--report-dir', report_dir, *test_images, *flags]
        return Outcome(run('check', *self.arguments, *arguments), report_dir)


def run(*arguments):
    """Run the command line in this process, which saves importing torch again."""
    return main([str(argument) for argument in arguments])


def scaled_pipeline(model, scale):
    """Return a zoo model's test pipeline at another scale."""
    from mmengine import Config

    steps = Config.fromfile(ZOO / model / 'model.py').to_dict()['test_pipeline']
    for step in steps:
        step.update({key: scale for key in ('scale', 'size') if key in step})
    return steps


def thorough_among(names, *costly):
    """Return the names as parameters, of which only `make test-all` runs the costly ones."""
    return [pytest.param(name, marks=[pytest.mark.thorough] * (name in costly)) for name in names]
