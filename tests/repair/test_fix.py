"""``--fix`` on detectors: what it hands back matches PyTorch, on images that it never saw too."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmengine import Config

from mmdeploy_parity.files import file_digest
from tests.zoo import FEW_IMAGES, IMAGES, ROOT, ZOO, Case, scaled_pipeline

pytestmark = pytest.mark.slow


TEST = 'model.test_cfg'
SETTINGS = {
    'ssd': {f'{TEST}.nms_pre': 3, f'{TEST}.nms.max_num': 4, f'{TEST}.nms.offset': 1},
    'fcos': {f'{TEST}.nms_pre': 4, f'{TEST}.score_thr': 0.5},
    'rtmdet': {f'{TEST}.nms_pre': 20, f'{TEST}.nms.class_agnostic': True},
    'yolox': {},
    'yolov3': {f'{TEST}.conf_thr': 0.5, f'{TEST}.nms_pre': 9},
    'faster_rcnn_hrnet': {f'{TEST}.rpn.min_bbox_size': 12, f'{TEST}.rcnn.score_thr': 0.005},
}


@pytest.mark.parametrize('model', SETTINGS)
def test_the_faithful_rewriters_work_without_fix_and_down_to_the_lowest_scores(model, tmp_path):
    switch = {
        'custom_imports': dict(imports=['mmdeploy_parity.repair.faithful']),
        'codebase_config.faithful': True,
        'onnx_config.opset_version': 16 if 'rcnn' in model else 11,
        'parity_config': dict(score_threshold=0.012),
    }
    changes = {**SETTINGS[model], 'model.data_preprocessor.pad_value': -1e-12}
    outcome = (
        Case.of(model).changed(tmp_path, model=changes, deploy=switch).deploy(tmp_path / 'work', images=FEW_IMAGES)
    )
    assert outcome.exit_code == 0, outcome.stage['reason']
    assert {probe['verdict'] for probe in outcome.stage['probes']} == {'pass'}
    assert outcome.report['notices'] == []


def test_the_rewriters_leave_other_exports_alone(tmp_path):
    import mmdeploy_parity.repair.faithful  # noqa: F401

    assert Case.of('retinanet').deploy(tmp_path / 'work').causes() == {'clip_to_padded'}


@pytest.mark.thorough
def test_caps_are_repaired_in_the_config_alone(tmp_path):
    crowded = scaled_pipeline('yolox', (768, 768))
    pipelines = {'test_pipeline': crowded, 'test_dataloader.dataset.pipeline': crowded}
    case = Case.of('yolox').changed(
        tmp_path, model=pipelines, deploy={'codebase_config.post_processing.keep_top_k': 20}
    )
    before = [file_digest(file) for file in case.arguments]
    outcome = case.deploy(tmp_path / 'work', '--fix', images=[ZOO / 'crowded'])
    repair = outcome.report['repair']
    assert (outcome.exit_code, repair['applied']) == (0, ['keep_top_k'])
    assert [(change['key'], change['before'], change['after']) for change in repair['changes']] == [
        ('codebase_config.post_processing.keep_top_k', '20', '-1')
    ]
    assert [file_digest(file) for file in case.arguments] == before


def test_a_one_class_softmax_head_is_explained_and_then_exported(tmp_path):
    case = Case.of('retinanet_softmax').changed(tmp_path, model={'model.bbox_head.num_classes': 1})
    weights = torch.load(case.checkpoint)['state_dict']
    for key in ('bbox_head.retina_cls.weight', 'bbox_head.retina_cls.bias'):
        weights[key] = weights[key].unflatten(0, (-1, 4))[:, [0, 3]].flatten(0, 1)
    case.checkpoint = tmp_path / 'one_class.pth'
    torch.save(weights, case.checkpoint)
    outcome = case.deploy(tmp_path / 'work', '--fix', images=FEW_IMAGES)
    assert 'softmax_double_slice' in outcome.stage['error']
    assert (outcome.exit_code, outcome.report['repair']['applied']) == (0, ['softmax_double_slice'])


def test_soft_nms_is_explained_and_has_no_repair(tmp_path):
    case = Case.of('retinanet').changed(tmp_path, model={f'{TEST}.nms.type': 'soft_nms'})
    outcome = case.deploy(tmp_path / 'work', '--fix', images=FEW_IMAGES)
    assert 'cannot export soft_nms' in outcome.stage['error']
    assert (outcome.exit_code, outcome.report['repair']['applied']) == (3, [])


def test_a_fixed_shape_that_cannot_hold_the_resize_remains_with_its_reason(tmp_path, capfd):
    outcome = Case.of('retinanet', 'ort_static_192').deploy(tmp_path / 'work', '--fix', images=FEW_IMAGES)
    repair = outcome.report['repair']
    assert (outcome.exit_code, repair['remaining']) == (1, ['keep_ratio_dropped'])
    assert 'cannot hold' in repair['reasons']['keep_ratio_dropped']
    assert '--accept keep_ratio_dropped' in ' '.join(capfd.readouterr().out.split())


def test_a_black_border_is_not_taken_for_padding_when_the_mean_is_0(tmp_path):
    case = Case.of('retinanet').changed(tmp_path, model={'model.data_preprocessor.mean': [0, 0, 0]})
    for image in FEW_IMAGES:
        pixels = cv2.imread(str(image))
        pixels[-12:], pixels[:, -12:], pixels[:2], pixels[:, :2] = 0, 0, 0, 0
        cv2.imwrite(str(tmp_path / f'{image.stem}.png'), pixels)
    bordered = [tmp_path / '*.png']
    outcome = case.deploy(tmp_path / 'work', '--fix', images=[IMAGES])
    assert outcome.report['repair']['applied'] == ['clip_to_padded']
    fixed, files = case.repaired(outcome)
    assert fixed.check(files, tmp_path / 'marked', images=bordered).exit_code == 0
    # Fed with the original padding, the file cannot find the edge, and clips no box that PyTorch does not.
    assert case.check(files, tmp_path / 'plain', '--accept', 'clip_to_padded', images=bordered).exit_code == 0


PLAIN_RUNTIME = """
import sys
import numpy as np
import onnxruntime
dets, labels = onnxruntime.InferenceSession(sys.argv[1]).run(None, {'input': np.load(sys.argv[2])})
assert not [name for name in sys.modules if name.startswith(('mm', 'torch'))]
np.savez(sys.argv[3], dets=dets[0], labels=labels[0])
"""


def test_the_repaired_file_runs_in_plain_onnx_runtime(exported, tmp_path):
    from mmdet.apis import init_detector
    from mmengine.dataset import Compose, pseudo_collate

    case = Case.of('retinanet')
    outcome = case.check([exported('retinanet')], tmp_path / 'report', '--fix', images=FEW_IMAGES)
    file = outcome.report['repair']['model_files'][0]
    assert file == str(tmp_path / 'report' / 'fixed' / 'end2end.onnx')

    model = init_detector(str(case.model_cfg), str(case.checkpoint), device='cpu', palette='random')
    steps = [step for step in Config.fromfile(case.model_cfg).test_pipeline if step.type != 'LoadAnnotations']
    data = model.data_preprocessor(pseudo_collate([Compose(steps)(dict(img_path=str(IMAGES / '09.jpg'), img_id=0))]))
    with torch.no_grad():
        expected = model.predict(data['inputs'], data['data_samples'], rescale=False)[0].pred_instances
    np.save(tmp_path / 'input.npy', data['inputs'].numpy())
    subprocess.run(
        [sys.executable, '-c', PLAIN_RUNTIME, file, tmp_path / 'input.npy', tmp_path / 'out.npz'], check=True
    )
    found = np.load(tmp_path / 'out.npz')
    kept = found['dets'][:, 4] > 0
    assert len(expected) > 2
    np.testing.assert_allclose(found['dets'][kept, :4], expected.bboxes, atol=0.01)
    np.testing.assert_allclose(found['dets'][kept, 4], expected.scores, atol=1e-4)
    np.testing.assert_array_equal(found['labels'][kept], expected.labels)


def test_a_budget_of_no_builds_converts_nothing(exported, tmp_path):
    outcome = Case.of('retinanet').check([exported('retinanet')], tmp_path / 'work', '--fix', '--fix-builds', '0')
    assert (outcome.exit_code, outcome.report['repair']['remaining']) == (1, ['clip_to_padded'])
    assert not (tmp_path / 'work' / 'fixed').exists()


def test_a_folder_of_someone_elses_is_not_written_to(tmp_path):
    (tmp_path / 'work' / 'fixed').mkdir(parents=True)
    (tmp_path / 'work' / 'fixed' / 'end2end.onnx').write_text('mine')
    assert Case.of('retinanet').deploy(tmp_path / 'work', '--fix').exit_code == 2
    assert (tmp_path / 'work' / 'fixed' / 'end2end.onnx').read_text() == 'mine'


@pytest.mark.thorough
def test_rtmdet_int8_is_letterboxed_and_calibrated_through_its_own_pipeline(tmp_path):
    flags = ['--fix', '--quant-image-dir', ZOO / 'calibration']
    outcome = Case.of('rtmdet', 'rknn_int8_rtmdet').deploy(tmp_path / 'work', *flags)
    repair = outcome.report['repair']
    assert (outcome.exit_code, repair['applied']) == (0, ['keep_ratio_dropped'])
    assert repair['model_files'][0] == str(tmp_path / 'work' / 'fixed' / 'model.rknn')
    assert [(stage['precision'], stage['causes']) for stage in repair['stages']] == [('fp32', []), ('int8', [])]


@pytest.mark.thorough
def test_stock_int8_calibration_gets_the_right_channel_order(tmp_path):
    outcome = Case.of('rtmdet', 'rknn_int8_rtmdet').deploy(tmp_path / 'work', '--fix')
    assert outcome.exit_code == 0
    assert outcome.causes('suspected') == {'calibration_too_small', 'calibration_channel_order'}
    assert {'keep_ratio_dropped', 'calibration_channel_order'} <= set(outcome.report['repair']['applied'])


def rescaled_channel(case, folder, factor):
    """Make one channel inside the head huge, and undo that in the next layer. In fp32 nothing changes."""
    weights = torch.load(case.checkpoint)['state_dict']
    tower = 'bbox_head.cls_convs.0.conv'
    weights[f'{tower}.weight'][0] *= factor
    weights[f'{tower}.bias'][0] *= factor
    following = next(key for key in ('bbox_head.cls_convs.1.conv', 'bbox_head.retina_cls') if f'{key}.bias' in weights)
    weights[f'{following}.weight'][:, 0] /= factor
    torch.save(weights, folder / 'rescaled.pth')
    return Case(case.deploy_cfg, case.model_cfg, folder / 'rescaled.pth')


@pytest.mark.thorough
def test_a_detectors_uneven_channels_are_equalised_and_its_configs_convert_again(tmp_path):
    case = Case(ROOT / 'configs' / 'rknn_int8_retinanet.py', *Case.of('retinanet').arguments[1:])
    case = rescaled_channel(case.changed(tmp_path, deploy={'onnx_config.input_shape': [192, 192]}), tmp_path, 1000)
    flags = ['--fix', '--quant-image-dir', ZOO / 'calibration', '--accept', 'keep_ratio_dropped']
    outcome = case.deploy(tmp_path / 'work', *flags)
    repair = outcome.report['repair']
    assert (outcome.report['verdict'], outcome.exit_code) == ('fail', 0)
    assert repair['stages'][-1]['summary']['samples'] == outcome.stage['summary']['samples']
    assert [build['name'] for build in repair['builds'] if build['chosen']] == ['int8']
    assert Path(repair['convert_script']).is_file()
    fixed = Case(Path(repair['deploy_cfg']), Path(repair['model_cfg']), case.checkpoint)
    assert fixed.deploy(tmp_path / 'again', '--accept', 'keep_ratio_dropped').exit_code == 0


def test_a_detectors_fp16_overflow_is_edited_out_of_its_graph(tmp_path):
    case = Case(ROOT / 'configs' / 'rknn_fp16_retinanet.py', *Case.of('retinanet').arguments[1:])
    case = rescaled_channel(case.changed(tmp_path, deploy={'onnx_config.input_shape': [192, 192]}), tmp_path, 1e5)
    outcome = case.deploy(tmp_path / 'work', '--fix', '--accept', 'keep_ratio_dropped', images=FEW_IMAGES)
    (cause,) = (cause for cause in outcome.stage['causes'] if cause['status'] != 'accepted')
    assert (cause['id'], cause['status']) == ('fp16_overflow', 'proven')
    assert 'bbox_head.cls_convs.0' in cause['where']
    assert (outcome.exit_code, outcome.report['repair']['applied']) == (0, ['fp16_overflow'])
