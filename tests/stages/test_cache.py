"""Nothing is computed twice, and nothing stale is served."""

import shutil
from collections import Counter

import pytest
import torch

from mmdeploy_parity.models.host import DeployedDetector
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.models.reference import ReferenceDetector
from mmdeploy_parity.tasks import probing
from tests.zoo import FEW_IMAGES, Case

YOLOX = Case.of('yolox')


@pytest.fixture
def check(exported, tmp_path, monkeypatch):
    """Return a function that checks three images, and tells on how many of them each model was run."""
    file, runs = exported('yolox'), Counter()
    monkeypatch.setenv('MMDEPLOY_PARITY_CACHE', str(tmp_path / 'cache'))
    (tmp_path / 'images').mkdir()
    for image in FEW_IMAGES[:3]:
        shutil.copyfile(image, tmp_path / 'images' / image.name)
    interrupt_at = []

    def counting(kind):
        stock = kind.run

        def run(self, sample, *arguments):
            if sample.name in interrupt_at:
                raise KeyboardInterrupt
            decodes_only = kind is DeployedDetector and not isinstance(arguments[0], OnnxEngine)
            runs[kind] += sample.path.parent.name == 'images' and not decodes_only
            return stock(self, sample, *arguments)

        monkeypatch.setattr(kind, 'run', run)

    counting(ReferenceDetector), counting(DeployedDetector)

    def check(*flags, case=YOLOX, interrupt=()):
        runs.clear()
        interrupt_at[:] = interrupt
        check.outcome = case.check([file], tmp_path / 'report', '--no-explain', *flags, images=[tmp_path / 'images'])
        return runs[ReferenceDetector], runs[DeployedDetector]

    return check


def test_the_reference_runs_once_and_the_converted_model_every_time(check):
    assert check() == (3, 3)
    summary = check.outcome.stage['summary']
    assert check() == (0, 3)
    assert check.outcome.stage['summary'] == summary
    assert check('--no-cache') == (3, 3)


def test_a_probe_that_has_passed_runs_again_only_for_other_images(check, tmp_path, monkeypatch):
    check()
    probes, calls = check.outcome.stage['probes'], []
    stock = probing.probe_batch
    monkeypatch.setattr(probing, 'probe_batch', lambda *arguments: calls.append(1) or stock(*arguments))
    check()
    assert (check.outcome.stage['probes'], bool(probes), calls) == (probes, True, [])
    shutil.copyfile(FEW_IMAGES[4], tmp_path / 'images' / FEW_IMAGES[0].name)
    check()
    assert calls == [1]


def test_any_change_to_what_the_reference_depends_on_is_a_miss(check, tmp_path):
    check()
    shutil.copyfile(FEW_IMAGES[4], tmp_path / 'images' / FEW_IMAGES[0].name)
    assert check()[0] == 1
    assert check('--accept', 'multi_label')[0] == 3
    assert check(case=YOLOX.changed(tmp_path, model={'model.test_cfg.score_thr': 0.02}))[0] == 3
    checkpoint = torch.load(YOLOX.checkpoint)
    checkpoint['state_dict']['bbox_head.multi_level_conv_reg.0.bias'] += 0.5
    torch.save(checkpoint, tmp_path / 'other.pth')
    assert check(case=Case(YOLOX.deploy_cfg, YOLOX.model_cfg, tmp_path / 'other.pth'))[0] == 3
    assert check.outcome.exit_code == 1


def test_an_interrupted_run_resumes(check):
    assert check(interrupt=[FEW_IMAGES[2].name]) == (2, 2)
    assert (check.outcome.exit_code, check.outcome.report['verdict']) == (130, 'inconclusive')
    assert check() == (1, 1)
    assert check.outcome.exit_code == 0


def test_a_damaged_cache_is_computed_again(check, tmp_path):
    check()
    for file in (tmp_path / 'cache').rglob('*.npz'):
        file.write_bytes(file.read_bytes()[:300])
    assert (check(), check.outcome.exit_code) == ((3, 3), 0)
