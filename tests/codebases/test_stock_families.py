"""Stock configs of mmseg, mmpose and mmpretrain, shrunk as the families benchmark does."""

import importlib
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from mmengine import Config

from benchmarks.families import codebases
from benchmarks.families.stock import Stock, write_model
from tests.codebases.cases import APPS, findings, on_rknn
from tests.zoo import ROOT, ZOO, Case

pytestmark = pytest.mark.slow

STOCK = {case.model: case.stock for case in (*codebases.SEGMENTATION, *codebases.POSE, *codebases.CLASSIFICATION)}
NARROW = dict(depth=18, stem_channels=8, base_channels=8)
CSRA = Stock('mmpretrain', 'csra/resnet101-csra_1xb16_voc07-448px', dict(backbone=NARROW, head=dict(in_channels=64)))
RLE = Stock(
    'mmpose',
    'body_2d_keypoint/topdown_regression/coco/td-reg_res50_rle-8xb64-210e_coco-256x192',
    dict(backbone=NARROW, head=dict(in_channels=64)),
)
PEOPLE = {
    'onnx_config.output_names': ['dets', 'keypoints'],
    'onnx_config.dynamic_axes': None,
    'codebase_config.post_processing': dict(
        score_threshold=0.05, iou_threshold=0.5, max_output_boxes_per_class=200, pre_top_k=2000, keep_top_k=50
    ),
}


@pytest.fixture(scope='module')
def images(tmp_path_factory):
    """Two landscapes and a portrait."""
    folder = tmp_path_factory.mktemp('images')
    for number, size in enumerate([(200, 150), (120, 180), (200, 120)]):
        cv2.imwrite(str(folder / f'{number}.png'), cv2.resize(cv2.imread(str(ZOO / 'images' / f'0{number}.jpg')), size))
    return folder


@pytest.fixture
def convert(images, tmp_path):
    def convert(stock, config, *flags, model=None, deploy=None):
        write_model(stock._replace(is_trained=False), ZOO, tmp_path)
        case = Case(ROOT / 'configs' / f'onnxruntime_{config}.py', tmp_path / 'model.py', tmp_path / 'model.pth')
        case = case.changed(tmp_path, model=model, deploy=deploy)
        return case.deploy(tmp_path / 'out', *flags, images=[images], export_image=images / '0.png').report

    return convert


def repaired(report):
    assert report['repair']['verdict'] == 'pass', report['repair']['reason']
    return set(report['repair']['applied'])


def test_a_multi_label_classifier_keeps_every_label_in_the_repaired_sdk(convert):
    repair = convert(CSRA, 'classification', '--sdk', '--fix')['repair']
    pipeline = json.loads(Path(repair['model_files'][0]).with_name('pipeline.json').read_text())
    assert pipeline['pipeline']['tasks'][-1]['component'] == 'MultiLabelLinearClsHead'
    assert [(stage['verdict'], stage['summary']['kind']) for stage in repair['stages']] == [('pass', 'multi_label')] * 2


def test_the_sigmoid_of_rle_is_restored(convert):
    report = convert(RLE, 'pose', '--fix', model={'model.test_cfg.flip_test': False})
    assert findings(report['stages']) == [('fail', {'head_activation_dropped'})]
    assert repaired(report) == {'head_activation_dropped'}


@pytest.mark.thorough
def test_the_flip_test_of_a_regression_head_is_restored(convert):
    assert repaired(convert(RLE, 'pose', '--fix')) == {'head_activation_dropped', 'flip_test_dropped'}


@pytest.mark.thorough
def test_a_classifiers_own_activation_is_restored(convert):
    importlib.import_module('tests.codebases.tempered_head')
    report = convert(STOCK['resnet'], 'classification', '--fix', model={'model.head.type': 'TemperedClsHead'})
    assert findings(report['stages']) == [('fail', {'head_activation_dropped'})]
    assert repaired(report) == {'head_activation_dropped'}


@pytest.mark.thorough
@pytest.mark.parametrize(('family', 'config'), [('mspn', 'pose'), ('rtmpose', 'pose_simcc')])
def test_the_flip_test_is_restored_for_stages_and_combined_datasets(convert, family, config):
    assert repaired(convert(STOCK[family], config, '--fix')) == {'flip_test_dropped'}


def test_rtmo_is_judged_on_its_people_and_repaired(convert):
    deploy = {**PEOPLE, 'codebase_config.post_processing.keep_top_k': 2}
    report = convert(STOCK['rtmo']._replace(people=0), 'pose', '--fix', deploy=deploy)
    assert findings(report['stages']) == [('fail', {'keep_top_k', 'boxes_not_clipped'})]
    assert {'keep_top_k', 'boxes_not_clipped'} <= repaired(report)


@pytest.mark.thorough
def test_the_last_anchor_of_yolox_pose_comes_twice(convert):
    stock = STOCK['yolox_pose']._replace(changes={**STOCK['yolox_pose'].changes, 'test_cfg.nms_thr': 0.01}, people=10)
    report = convert(stock, 'pose', '--fix', deploy={**PEOPLE, 'codebase_config.post_processing.keep_top_k': 500})
    assert 'empty_row_kept' in findings(report['stages'])[0][1] & repaired(report)


@pytest.mark.thorough
def test_segformer_gets_a_higher_opset_and_then_every_size(convert):
    report = convert(STOCK['segformer'], 'segmentation', '--fix')
    assert 'raises the opset' in report['stages'][0]['error']
    assert repaired(report) >= {'opset_too_low', 'traced_shape_constant'}


@pytest.mark.thorough
def test_a_file_of_one_size_is_given_dynamic_axes(convert):
    report = convert(STOCK['fcn'], 'segmentation', '--fix', deploy={'onnx_config.dynamic_axes': None})
    assert findings(report['stages']) == [('fail', {'fixed_input_shape', 'argmax_before_resize'})]
    assert 'fixed_input_shape' in repaired(report)


@pytest.mark.thorough
def test_pooling_that_crashes_the_export_of_dmnet_is_named_and_repaired(convert):
    report = convert(STOCK['dmnet'], 'segmentation', '--fix')
    assert 'imitates adaptive_pool_approximated' in report['stages'][0]['error']
    assert repaired(report) >= {'adaptive_pool_approximated', 'kernel_shape_unknown'}


@pytest.mark.thorough
def test_a_segmentor_on_rknn_is_exact_for_images_of_one_proportion(tmp_path):
    case = Case(
        ROOT / 'configs' / 'onnxruntime_segmentation.py', *(ZOO / 'segmentor' / n for n in ('model.py', 'model.pth'))
    )
    case = case.changed(tmp_path, deploy={**on_rknn(96, 96, int8=False), 'codebase_config.with_argmax': False})
    alike = [
        file
        for file in sorted((ZOO / 'images').iterdir())
        if cv2.imread(str(file)).shape[:2] in ((240, 320), (250, 333))
    ]
    report = case.deploy(tmp_path / 'out', '--fix', images=alike).report
    assert repaired(report) == {'keep_ratio_dropped', 'argmax_before_resize'}
    assert Config.fromfile(report['repair']['deploy_cfg']).onnx_config.input_shape == [160, 120]


def test_swin_still_runs_after_its_export(convert):
    report = convert(STOCK['swin_transformer'], 'classification', deploy={'onnx_config.dynamic_axes': None})
    assert findings(report['stages']) == [('pass', set())]


@pytest.mark.thorough
def test_a_classifiers_program_that_counts_from_one_is_found_out(images, tmp_path, monkeypatch):
    write_model(STOCK['resnet']._replace(is_trained=False, crop=224), ZOO, tmp_path)
    case = Case(ROOT / 'configs' / 'onnxruntime_classification.py', tmp_path / 'model.py', tmp_path / 'model.pth')
    monkeypatch.setenv('MODEL', str(tmp_path / 'out' / 'end2end.onnx'))
    monkeypatch.setenv('SLIPS', 'offset')
    outcome = case.deploy(tmp_path / 'out', '--app', f'{APPS}:classify', images=[images])
    assert findings(outcome.report['stages'])[-1] == ('fail', {'app_label_offset'})


def rewritten(case, backend, **options):
    from mmdeploy_parity.models.checkpoint import load_model
    from mmdeploy_parity.models.deployment import Deployment
    from mmdeploy_parity.models.rewritten import RewrittenModel

    deployment = Deployment.load(*case.arguments)
    model = load_model(deployment).module
    data, tensor = deployment.task.create_input(str(ZOO / 'images' / '00.jpg'), None, model.data_preprocessor)
    deployment.deploy_cfg.backend_config = dict(type=backend)  # mmdeploy builds no task for TensorRT on a CPU.
    copy = RewrittenModel(deployment, model, **options)
    with copy.active():
        return copy.forward([tensor.numpy()], data['data_samples'])


def test_ncnns_attention_is_computed_and_not_drawn_at_random(tmp_path):
    write_model(STOCK['vision_transformer'], ZOO, tmp_path)
    case = Case(ROOT / 'configs' / 'onnxruntime_classification.py', tmp_path / 'model.py', tmp_path / 'model.pth')
    np.testing.assert_allclose(rewritten(case, 'ncnn')[0], rewritten(case, 'onnxruntime')[0], atol=1e-5)


def test_tensorrts_nms_is_computed_or_refused():
    from mmdeploy_parity.errors import RunnerError

    case = Case.of('yolox')
    np.testing.assert_allclose(
        rewritten(case, 'tensorrt')[0][:, :3], rewritten(case, 'onnxruntime')[0][:, :3], atol=1e-3
    )
    with pytest.raises(RunnerError, match='returns random numbers'):
        rewritten(case, 'tensorrt', keeps_shapes=True)
