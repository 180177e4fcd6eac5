"""ImageNet ResNet-18 under mmpretrain's own config, on scikit-image's photographs."""

import cv2
import pytest
from skimage import data

from tests.codebases.cases import APPS, case_of, findings, metric, on_rknn, run_script, script_check, with_step
from tests.zoo import Case
from tools.imagenet_resnet import save_checkpoint

pytestmark = pytest.mark.slow

# Sizes at which the SDK's resize or crop departs, and ImageNet's labels for tabby cat and espresso.
PHOTOS = [('chelsea', (333, 250), 281), ('coffee', (500, 375), 967), ('coffee', (427, 640), 967)]
PHOTOS += [('chelsea', (341, 256), 281)]


@pytest.fixture(scope='module')
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp('photos')
    for number, (name, size, _) in enumerate(PHOTOS):
        cv2.imwrite(str(folder / f'{number}.png'), cv2.resize(getattr(data, name)()[..., ::-1], size))
    (folder / 'labels.txt').write_text(''.join(f'{n}.png {label}\n' for n, (*_, label) in enumerate(PHOTOS)))
    return folder


@pytest.fixture(scope='module')
def resnet(tmp_path_factory):
    checkpoint = save_checkpoint(tmp_path_factory.mktemp('resnet') / 'model.pth')
    return case_of('resnet18', 'onnxruntime_classification', checkpoint)


@pytest.fixture(scope='module')
def stock(resnet, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp('stock')
    dataset = {'type': 'CustomDataset', 'data_root': str(photos), 'ann_file': 'labels.txt', '_delete_': True}
    dataset['pipeline'] = with_step(resnet, 0)['test_pipeline']
    case = resnet.changed(folder, model={'test_dataloader.dataset': dataset})
    return case.deploy(
        folder / 'out', '--test-dataloader', '--sdk', '--fix', images=[]
    ), folder / 'out' / 'end2end.onnx'


def test_it_agrees_in_onnx_runtime_and_is_repaired_for_the_sdk(stock):
    report = stock[0].report
    assert findings(report['stages']) == [('pass', set()), ('fail', {'sdk_resize_edge', 'sdk_center_crop'})]
    assert report['stages'][0]['summary']['figures']['largest change of a score'] < 1e-5
    assert list(metric(report['stages'][1], 'accuracy/top5').values()) == [100, 100, 100]
    assert all(cause['can_fix'] for cause in report['stages'][1]['causes'])
    assert (report['repair']['verdict'], report['notices']) == ('pass', [])


def test_its_script_is_checked_and_names_the_best_five(stock, tmp_path):
    assert script_check(stock[0].report['stages']).startswith('Checked')
    assert len(run_script(stock[1].with_name('infer.py'), tmp_path)) == 5


def test_pillows_bicubic_resize_is_lost_in_the_sdk(resnet, stock, photos, tmp_path):
    (tmp_path / 'end2end.onnx').symlink_to(stock[1])
    case = resnet.changed(tmp_path, model=with_step(resnet, 1, backend='pillow', interpolation='bicubic'))
    flags = ('--sdk', '--accept', 'sdk_resize_edge', 'sdk_center_crop')
    outcome = case.check([tmp_path / 'end2end.onnx'], tmp_path / 'r', *flags, images=[photos / '0.png'])
    assert findings(outcome.report['stages']) == [
        ('pass', set()),
        ('fail', {'sdk_resize_backend', 'sdk_interpolation'}),
    ]


def test_configs_whose_two_halves_differ(resnet, stock, photos, tmp_path):
    own = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=False)
    changes = {'model.data_preprocessor': own, 'test_pipeline': with_step(resnet, 1, scale=232)['test_pipeline']}
    outcome = resnet.changed(tmp_path, model=changes).check([stock[1]], tmp_path / 'r', images=[photos / '0.png'])
    assert findings(outcome.report['stages']) == [('fail', {'preprocessor_differs', 'test_pipeline_differs'})]


@pytest.mark.parametrize(
    ('faults', 'expected'),
    [('', ('pass', set())), ('stretch', ('fail', {'app_resize'})), ('softmax', ('fail', {'app_softmax'}))],
)
def test_an_application_that_gives_its_best_three_or_all_scores(
    faults, expected, resnet, stock, photos, tmp_path, monkeypatch
):
    monkeypatch.setenv('MODEL', str(stock[1]))
    monkeypatch.setenv('SLIPS', faults)
    outcome = resnet.check([stock[1]], tmp_path, '--app', f'{APPS}:classify', images=[photos / '[01].png'])
    assert findings([outcome.stage]) == [expected]


def test_it_passes_in_rknn(resnet, photos, tmp_path):
    case = resnet.changed(tmp_path, deploy=on_rknn(224, 224, int8=False))
    outcome = case.deploy(tmp_path / 'out', images=[photos])
    assert (outcome.exit_code, outcome.stage['runtime']) == (0, 'rknn-simulator')
    assert 0 < outcome.stage['summary']['figures']['largest change of a score'] < 0.02


def test_a_head_that_the_sdk_lacks_is_foretold_and_mended(photos, tmp_path):
    import torch
    from mmpretrain.models import ImageClassifier

    backbone = dict(type='mmpretrain.ResNet', depth=18, stem_channels=4, base_channels=4, num_stages=1)
    backbone.update(strides=(1,), dilations=(1,), out_indices=(0,))
    parts = dict(backbone=backbone, neck=dict(type='GlobalAveragePooling'))
    parts['head'] = dict(type='VisionTransformerClsHead', num_classes=3, in_channels=4)
    torch.save(ImageClassifier(**parts).state_dict(), tmp_path / 'model.pth')
    case = case_of('resnet18', 'onnxruntime_classification')
    case = case.changed(tmp_path, model={'model': dict(parts, type='ImageClassifier', _delete_=True)})
    case = Case(case.deploy_cfg, case.model_cfg, tmp_path / 'model.pth')
    flags = ('--sdk', '--fix', '--accept', 'sdk_center_crop')
    outcome = case.deploy(tmp_path / 'out', *flags, images=[photos / '[012].png'])
    assert "crashes on the name of this classifier's head" in outcome.report['notices'][0]
    assert (outcome.stage['verdict'], outcome.exit_code) == ('inconclusive', 0)
