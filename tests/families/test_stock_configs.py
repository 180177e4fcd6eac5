"""Stock settings that go wrong get the right name, and the printed advice leads to a pass."""

import pytest

from tests.advice import deploy_and_follow, follow_advice, printed_advice
from tests.zoo import FEW_IMAGES, ROOT, ZOO, Case

pytestmark = pytest.mark.slow

IMAGES = FEW_IMAGES[:3]
PORTRAIT = ZOO / 'images' / '02.jpg'


def shipped(model, config):
    return Case(ROOT / 'configs' / f'{config}.py', *Case.of(model).arguments[1:])


@pytest.mark.thorough
def test_a_file_that_is_fixed_at_the_export_images_size(tmp_path, capfd):
    flags = '--cfg-options', 'onnx_config.dynamic_axes=None'
    first, followed = deploy_and_follow(Case.of('retinanet'), tmp_path, capfd, *flags, images=[PORTRAIT])
    assert first.causes() - {'clip_to_padded'} == {'fixed_input_shape'}
    assert not first.stage['unexplained']
    assert first.report['notices'][0].startswith('fixed_input_shape')
    assert followed.advice == ['Add --fix to repair the conversion.']
    assert followed.outcome.exit_code == 0


@pytest.mark.thorough
def test_a_letterbox_that_pads_further_is_kept_and_can_be_accepted(tmp_path, capfd):
    case, flags = Case.of('retinanet', 'ort_static_192'), ['--cfg-options', 'onnx_config.input_shape=[224,224]']
    first = case.deploy(tmp_path / 'work', *flags, '--fix', images=IMAGES)
    repair = first.report['repair']
    assert 'keep_ratio_dropped' in repair['applied']
    assert repair['remaining'] == ['pad_enlarged']

    def run_again(_, *more):
        return case.check(
            [tmp_path / 'work' / 'end2end.onnx'], tmp_path / 'again', *flags, '--fix', *more, images=IMAGES
        )

    followed = follow_advice(first, run_again, capfd)
    assert (followed.flags, followed.outcome.exit_code) == (['--accept', 'pad_enlarged'], 0)


def test_an_rknn_model_with_no_partition_has_causes_and_is_repaired_by_one(tmp_path):
    model = {'model.test_cfg.min_bbox_size': 50, 'model.test_cfg.score_thr': 0.02, 'model.test_cfg.max_per_img': 3}
    deploy = {'partition_config': None, 'onnx_config.input_shape': [160, 160]}
    outcome = (
        shipped('ssd', 'rknn_fp16_ssd')
        .changed(tmp_path, model=model, deploy=deploy)
        .deploy(tmp_path / 'work', '--fix', images=FEW_IMAGES)
    )
    export = outcome.report['stages'][0]
    assert {cause['id'] for cause in export['causes']} == {'min_bbox_size_ignored', 'host_nms_defaults'}
    assert not export['unexplained']
    assert [change['key'] for change in outcome.report['repair']['changes']] == ['partition_config']
    assert outcome.report['repair']['stages'][0]['verdict'] == 'pass'


def test_a_partition_with_too_few_names_stops_before_the_build(tmp_path, capfd):
    flags = '--cfg-options', 'onnx_config.input_shape=[192,192]', 'partition_config.partition_cfg.0.output_names=[a,b]'
    assert shipped('yolov3', 'rknn_fp16_yolov3').deploy(tmp_path / 'work', *flags, images=IMAGES).exit_code == 2
    assert 'has 3 outputs, but its output_names lists 2' in capfd.readouterr().err
    assert not list(tmp_path.rglob('*.rknn'))


@pytest.mark.parametrize(
    ('option', 'complaint'),
    [
        ('backend_config.common_config.target_platform=rk9999', 'rk3588'),
        ('backend_confg.type=rknn', "Did you mean 'backend_config'"),
        ('model.test_cfg.score_thr=0.1', "changes the deploy config, which has no 'model'"),
        ('onnx_config.input_shape', 'KEY=VALUE'),
        ('partition_config.partition_cfg.3.save_file=a.onnx', 'cannot set'),
        ('partition_config=None', 'configs/rknn_int8_yolov3.py'),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_export(option, complaint, tmp_path, capfd):
    assert shipped('yolov3', 'rknn_fp16_yolov3').deploy(tmp_path / 'work', '--cfg-options', option).exit_code == 2
    assert complaint in capfd.readouterr().err
    assert not list(tmp_path.rglob('*.onnx'))


def test_no_explain_says_that_nothing_was_sought(exported, tmp_path, capfd):
    files = [exported('retinanet')]
    Case.of('retinanet').check(files, tmp_path, '--no-explain')
    assert printed_advice(capfd) == 'No cause was sought. Run again without --no-explain.'
    assert 'unexplained' not in (tmp_path / 'report.html').read_text(encoding='utf-8')
