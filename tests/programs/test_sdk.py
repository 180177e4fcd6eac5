"""mmdeploy's real C++ SDK."""

import json

import cv2
import numpy as np
import pytest

from mmdeploy_parity.programs.sdk.model import SdkModel
from tests.programs.apps import proven
from tests.zoo import FEW_IMAGES, Case, scaled_pipeline

pytestmark = pytest.mark.slow

YOLOX = Case.of('yolox')
CLIP = ('--sdk', '--accept', 'sdk_clip')


def with_step(model, kind, scale, **changes):
    steps = scaled_pipeline(model, scale)
    next(step for step in steps if step['type'] == kind).update(changes)
    return {'test_pipeline': steps, 'test_dataloader.dataset.pipeline': steps}


def test_yolox_fails_by_the_clip_alone(exported, tmp_path):
    outcome = YOLOX.check([exported('yolox')], tmp_path, '--sdk')
    assert (outcome.exit_code, outcome.causes(), outcome.stage['unexplained']) == (1, {'sdk_clip'}, False)
    assert (outcome.stage['runtime'], outcome.stage['summary']['matched']) == ('mmdeploy-sdk', 93)
    accepted = YOLOX.check([exported('yolox')], tmp_path, *CLIP)
    assert (accepted.exit_code, accepted.stage['summary']['matched']) == (0, 126)


def test_the_files_that_ship_are_what_runs(tmp_path):
    case = Case.of('ssd')
    assert 'SDK' in case.deploy(tmp_path / 'out', '--dump-info', images=FEW_IMAGES).stage['not_checked'][-1]
    file = tmp_path / 'out/pipeline.json'
    pipeline = json.loads(file.read_text())
    pipeline['pipeline']['tasks'][0]['transforms'][1]['interpolation'] = 'nearest'
    file.write_text(json.dumps(pipeline))
    outcome = case.check([tmp_path / 'out'], tmp_path / 'report', *CLIP, images=FEW_IMAGES)
    assert (outcome.exit_code, outcome.stage['unexplained']) == (1, True)


def test_lost_settings_are_proven_and_repaired(tmp_path):
    model = with_step(
        'yolox', 'Pad', (192, 192), pad_to_square=False, size=(200, 200), pad_val=dict(img=(20, 114, 230))
    )
    model.update({'model.data_preprocessor.pad_value': 250, 'model.data_preprocessor.rgb_to_bgr': True})
    outcome = YOLOX.changed(tmp_path, model=model).deploy(tmp_path / 'out', *CLIP, '--fix', images=FEW_IMAGES)
    lost = {'sdk_pad_channel', 'sdk_pad_value', 'sdk_channel_order'}
    assert (outcome.causes(), outcome.stage['unexplained']) == (lost, False)
    assert (outcome.exit_code, set(outcome.report['repair']['applied'])) == (0, lost)


def test_a_segfault_costs_no_other_stage_and_is_repaired(exported, tmp_path):
    case = YOLOX.changed(tmp_path, model=with_step('yolox', 'Pad', (192, 192), pad_val=dict(img=114)))
    outcome = case.check([exported('yolox')], tmp_path / 'report', *CLIP, '--fix', images=FEW_IMAGES)
    assert [stage['verdict'] for stage in outcome.report['stages']] == ['pass', 'inconclusive']
    assert ('the SDK crashed' in outcome.stage['error'], outcome.exit_code) == (True, 0)


def test_its_resize_is_explained(exported, tmp_path):
    case = YOLOX.changed(tmp_path, model=with_step('yolox', 'Resize', (192, 192), backend='pillow'))
    outcome = case.check([exported('yolox')], tmp_path / 'report', *CLIP, images=FEW_IMAGES)
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'sdk_resize_backend'}, False)


def test_its_rounding_of_a_resize_is_explained(exported, tmp_path):
    width, height = 1408, 825  # 825 * 192 / 1408 is 112.5, which float32 misses.
    for image in FEW_IMAGES[:3]:
        cv2.imwrite(str(tmp_path / f'{image.stem}.png'), cv2.resize(cv2.imread(str(image)), (width, height)))
    outcome = YOLOX.check([exported('yolox')], tmp_path / 'report', *CLIP, images=[tmp_path / '*.png'])
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'sdk_resize_rounding'}, False)


def test_it_applies_the_size_limit_of_proposals_to_boxes(tmp_path):
    case = Case.of('faster_rcnn_hrnet').changed(tmp_path, model={'model.test_cfg.rpn.min_bbox_size': 40})
    outcome = case.deploy(tmp_path / 'out', *CLIP, images=FEW_IMAGES[:3])
    assert 'sdk_min_bbox_size' in outcome.causes()


def test_a_race_that_spoils_a_call_is_proven(exported, tmp_path, monkeypatch):
    """The real race needs a busy machine. Here each image's second call with masks loses boxes as well."""
    call, counts = SdkModel._call, {}

    def racing(self, sample, folder):
        found = call(self, sample, folder)
        counts[sample, folder] = counts.get((sample, folder), 0) + 1
        return found.take(np.arange(0)) if folder == self._folder and counts[sample, folder] == 2 else found

    monkeypatch.setattr(SdkModel, '_call', racing)
    flags = (
        '--sdk',
        '--accept',
        'clip_to_padded',
        'rpn_nms_across_levels',
        'rpn_score_thr',
        'sdk_clip',
        'sdk_mask_paste',
    )
    case, model = Case.of('mask_rcnn', 'ort_masks'), exported('mask_rcnn', 'ort_masks')
    stage = case.check([model], tmp_path, *flags, images=FEW_IMAGES[:3]).stage
    assert (stage['verdict'], proven(stage), stage['unexplained']) == ('fail', {'sdk_mask_race'}, False)
    assert any('from call to call' in note for note in stage['notes'])


def test_another_backend_is_refused(tmp_path):
    outcome = Case.of('rtmdet', 'rknn_fp16_rtmdet').deploy(tmp_path / 'out', '--sdk')
    assert (outcome.exit_code, '--results' in outcome.report['error']) == (2, True)
