from types import SimpleNamespace

import pytest
import torch
from mmengine.hooks import EMAHook

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.models.checkpoint import load_model
from mmdeploy_parity.models.deployment import Deployment
from tests.zoo import EXPORT_IMAGE, FEW_IMAGES, Case

SSD = Case.of('ssd')
WEIGHTS = torch.load(SSD.checkpoint)['state_dict']


def prefixed(prefix):
    return {prefix + key: value for key, value in WEIGHTS.items()}


def load(checkpoint):
    return load_model(Deployment.load(SSD.deploy_cfg, SSD.model_cfg, checkpoint))


def has_the_weights(module):
    return all(torch.equal(value, WEIGHTS[key].to(value.dtype)) for key, value in module.state_dict().items())


ORDINARY = {
    'no metadata': WEIGHTS,
    'empty metadata': dict(state_dict=WEIGHTS, meta=None),
    'from DataParallel': dict(state_dict=prefixed('module.')),
    "mmdet 2's EMA buffers": {**WEIGHTS, **{f'ema_{key}'.replace('.', '_'): value for key, value in WEIGHTS.items()}},
}


@pytest.mark.parametrize('name', ORDINARY)
def test_ordinary_checkpoints_load_whole(tmp_path, name):
    torch.save(ORDINARY[name], tmp_path / 'model.pth')
    model = load(tmp_path / 'model.pth')
    assert has_the_weights(model.module)
    assert model.mismatch is None


def test_the_reference_and_the_export_both_take_the_averaged_weights(tmp_path):
    runner = SimpleNamespace(model=load(SSD.checkpoint).module)
    hook = EMAHook()
    hook.before_run(runner)
    for parameter in runner.model.parameters():
        parameter.data.zero_()  # Training moves on, and the average stays behind.
    content = dict(state_dict=runner.model.state_dict())
    hook.before_save_checkpoint(runner, content)
    with open(tmp_path / 'ema.pth', 'wb') as stream:
        torch.save(content, stream)
    assert has_the_weights(load(tmp_path / 'ema.pth').module)
    outcome = Case(SSD.deploy_cfg, SSD.model_cfg, tmp_path / 'ema.pth').deploy(tmp_path / 'out', images=FEW_IMAGES[:2])
    assert outcome.exit_code == 0
    assert outcome.stage['summary']['reference_count'] > 0


UNUSABLE = {
    "under 'model'": dict(model=WEIGHTS, epoch=3),
    "prefix '_orig_mod.'": prefixed('_orig_mod.'),
    'no dict of weights': torch.nn.Linear(1, 1),
    'has the shape': {key: value[:1] if 'cls_convs' in key and value.ndim else value for key, value in WEIGHTS.items()},
    'cut short': SSD.checkpoint.read_bytes()[:50_000],
    'The order is': EXPORT_IMAGE.read_bytes(),
}


@pytest.mark.parametrize('message', UNUSABLE)
def test_an_unusable_checkpoint_is_refused_with_the_reason(tmp_path, message):
    content, file = UNUSABLE[message], tmp_path / 'model.pth'
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    with pytest.raises(InputError, match=message):
        load(file)
