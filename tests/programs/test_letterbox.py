"""The programs around mmyolo's detectors: infer.py, the user's own, and the SDK."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from mmengine import Config

from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.host import DeployedDetector
from mmdeploy_parity.models.preprocessing import Pipelines
from mmdeploy_parity.programs.from_configs.pipeline import read_feed
from mmdeploy_parity.samples.images import write_image
from tests.programs.apps import proven, results_of, write_results
from tests.zoo import FEW_IMAGES, ROOT, ZOO, Case

pytestmark = pytest.mark.slow

LOAD, KEEP_RATIO, LETTERBOX, _, PACK = Config.fromfile(ZOO / 'yolov5/model.py').to_dict()['test_pipeline']


def case_of(model, config='onnxruntime_mmyolo'):
    return Case(ROOT / 'configs' / f'{config}.py', ZOO / model / 'model.py', ZOO / model / 'model.pth')


def pipeline(*steps):
    return {key: [LOAD, *steps, PACK] for key in ('test_pipeline', 'test_dataloader.dataset.pipeline')}


@pytest.fixture(scope='module')
def converted(tmp_path_factory):
    """The folder of YOLOv5's stock export, with the repaired one in fixed/."""
    folder = tmp_path_factory.mktemp('yolov5') / 'out'
    return folder, case_of('yolov5').deploy(folder, '--fix', images=FEW_IMAGES)


@pytest.fixture(scope='module')
def with_a_small_image(tmp_path_factory):
    file = tmp_path_factory.mktemp('small') / 'small.png'
    cv2.imwrite(str(file), cv2.resize(cv2.imread(str(FEW_IMAGES[0])), (150, 113)))
    return [*FEW_IMAGES, file]


def write_app(folder, model, habits):
    source = Path(__file__).with_name('users_letterbox.py').read_text(encoding='utf-8')
    (folder / 'app.py').write_text(f'{source}\nMODEL, HABITS = {str(model)!r}, {set(habits)!r}\n', encoding='utf-8')
    return folder / 'app.py'


@pytest.mark.parametrize(
    'steps',
    [
        [KEEP_RATIO, LETTERBOX],
        [{**KEEP_RATIO, 'scale': (192, 128)}, {**LETTERBOX, 'scale': (192, 128)}],
        [KEEP_RATIO, {**LETTERBOX, 'scale': (256, 224), 'allow_scale_up': True}],
        [LETTERBOX],
        [dict(type='LetterResize', scale=(128, 192))],
    ],
    ids=['stock', 'wide', 'enlarged', 'alone', 'alone and tall'],
)
def test_the_feed_is_mmyolos_at_any_size(steps, tmp_path):
    deployment = Deployment.load(*case_of('yolov5').changed(tmp_path, model=pipeline(*steps)).arguments)
    detector, random = DeployedDetector(deployment, Pipelines()), np.random.default_rng(0)
    feed = read_feed(detector.steps, deployment)
    for index, shape in enumerate([(192, 192), (384, 257), (259, 384), *random.integers(40, 500, (30, 2))]):
        image = random.integers(0, 256, (*shape, 3), np.uint8)
        expected = detector.feed(write_image(tmp_path / f'{index}.png', image))
        np.testing.assert_allclose(feed.tensor(image), expected, atol=1e-6)


def test_the_script_gives_pytorchs_boxes_before_and_after_the_repair(converted, with_a_small_image, tmp_path):
    folder, first = converted
    for case, files in ((case_of('yolov5'), [folder / 'end2end.onnx']), case_of('yolov5').repaired(first)):
        app = f'{Path(files[0]).with_name("infer.py")}:detect'
        stage = case.check(files, tmp_path, '--app', app, images=with_a_small_image).stage
        assert (stage['runtime'], stage['verdict']) == ('application', 'pass')


@pytest.mark.parametrize(
    ('model', 'shape', 'changes'),
    [
        pytest.param('yolov5', [192, 192], {}, marks=pytest.mark.thorough),
        pytest.param(
            'yolov5',
            [192, 192],
            {**pipeline(LETTERBOX), 'model.test_cfg.multi_label': False},
            marks=pytest.mark.thorough,
        ),
        ('yolov8', [192, 128], pipeline({**KEEP_RATIO, 'scale': (192, 128)}, {**LETTERBOX, 'scale': (192, 128)})),
    ],
    ids=['yolov5', 'best class', 'yolov8 wide'],
)
def test_the_script_decodes_a_raw_head(model, shape, changes, with_a_small_image, tmp_path):
    deploy = {'onnx_config.input_shape': shape, 'parity_config.score_threshold': 0.01}
    case = case_of(model, f'rknn_fp16_{model}').changed(tmp_path, model=changes, deploy=deploy)
    case.deploy(tmp_path / 'out', '--no-explain', images=FEW_IMAGES[:3])
    files, script = [tmp_path / 'out/end2end.onnx'], tmp_path / 'out/infer.py'
    outcome = case.check(files, tmp_path / 'report', '--app', f'{script}:detect_onnx', images=with_a_small_image)
    assert (outcome.exit_code, outcome.stage['runtime']) == (0, 'application')

    careless = Path(shutil.copy(script, script.with_name('careless.py')))
    careless.write_text(script.read_text().replace('boxes.clip(0, np.tile(image_size, 2))', 'boxes'))
    outcome = case.check(files, tmp_path / 'report', '--app', f'{careless}:detect_onnx', images=FEW_IMAGES)
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'app_clip'}, False)


@pytest.mark.parametrize(
    ('habits', 'causes'),
    [
        ([], set()),
        (['bilinear'], {'app_resize'}),
        (['black', 'offset'], {'app_padding', 'app_rescale'}),
        (['unclipped'], {'boxes_not_clipped'}),
    ],
    ids=['right', 'bilinear', 'black and offset', 'unclipped'],
)
def test_a_users_letterbox_is_explained(habits, causes, converted, tmp_path):
    model = converted[0] / 'end2end.onnx'
    app = write_app(tmp_path, model, habits)
    flags = '--app', f'{app}:detect', '--results', write_results(tmp_path, results_of(app, FEW_IMAGES))
    outcome = case_of('yolov5').check([model], tmp_path / 'report', *flags, images=FEW_IMAGES)
    for stage in outcome.report['stages'][1:]:
        assert (stage['verdict'], proven(stage), stage['unexplained']) == ('fail' if causes else 'pass', causes, False)
    accepted = '--max-accepted-loss', 1, '--accept', *causes | {'boxes_not_clipped'}
    assert case_of('yolov5').check([model], tmp_path / 'report', *flags, *accepted, images=FEW_IMAGES).exit_code == 0


def test_bars_without_the_mark_undo_the_repair(converted, tmp_path):
    case, files = case_of('yolov5').repaired(converted[1])
    app = write_app(tmp_path, files[0], ['unclipped'])
    outcome = case.check(files, tmp_path / 'report', '--app', f'{app}:detect', images=FEW_IMAGES)
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'app_padding'}, False)


def test_the_sdk_letterboxes_in_its_own_way(converted, with_a_small_image, tmp_path):
    files = [converted[0] / 'end2end.onnx']
    outcome = case_of('yolov5').check(files, tmp_path, '--sdk', images=with_a_small_image)
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'sdk_letterbox', 'sdk_clip'}, False)
    flags = '--sdk', '--accept', 'boxes_not_clipped', *outcome.causes()
    assert case_of('yolov5').check(files, tmp_path, *flags, images=with_a_small_image).exit_code == 0
