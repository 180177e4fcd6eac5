"""Accepting a cause excuses a difference and never a broken model."""

import re
from html import unescape

import cv2
import numpy as np
import pytest

from tests.tensor_cases import TensorCase, calibration_pixels, each, fused_head, nhwc, plain
from tests.zoo import FEW_IMAGES, Case, run

FORMS = ('summary.md', 'junit.xml', 'report.html')


def in_words(text):
    return ' '.join(unescape(text).replace('\\', '').split())


def test_an_accepted_cause_shows_what_the_file_that_ships_loses(exported, tmp_path, capfd):
    case, model = Case.of('retinanet', 'ort_static_192'), exported('retinanet', 'ort_static_192')
    flags = ('--accept', 'keep_ratio_dropped', 'clip_to_padded')
    outcome = case.check([model], tmp_path / 'run', *flags, images=FEW_IMAGES)
    stage, shipped = outcome.stage, outcome.stage['as_shipped']['harm']
    assert (outcome.exit_code, stage['summary']['share']) == (0, 1)
    assert 0 < stage['accepted_loss'] < 0.5 and shipped['overlap_error']['value'] > 0.02
    assert 'keep_ratio_dropped' in stage['reason']
    assert f'{shipped["kept"]} of {shipped["objects"]} kept' in stage['reason']
    texts = [capfd.readouterr().out, *((outcome.report_dir / name).read_text(encoding='utf-8') for name in FORMS)]
    assert all(stage['reason'] in in_words(text) for text in texts)
    strict = case.check([model], tmp_path / 'strict', *flags, '--max-accepted-loss', 0, images=FEW_IMAGES)
    assert (strict.exit_code, strict.stage['unexplained']) == (1, False)


@pytest.mark.slow
def test_a_dead_int8_model_fails_whatever_is_accepted(tmp_path, capfd):
    outcome = TensorCase.write(tmp_path, fused_head, calibration=calibration_pixels()).check(
        '--accept', 'shared_quant_scale'
    )
    assert (outcome.exit_code, outcome.causes('accepted')) == (1, {'shared_quant_scale'})
    assert outcome.stage['accepted_loss'] > 0.5
    assert 'Run again with --fix, and without accepting shared_quant_scale' in in_words(capfd.readouterr().out)
    assert run('judge', outcome.report_dir) == 1
    assert run('judge', outcome.report_dir, '--tolerance', 'max_accepted_loss=1') == 0


@pytest.mark.slow
def test_a_right_model_that_is_fed_wrongly_is_not_called_repaired(tmp_path, capfd):
    outcome = TensorCase.write(tmp_path, plain, feed=each(lambda x: nhwc(x[:, ::-1] * 255))).check('--fix')
    printed = capfd.readouterr().out
    assert (outcome.exit_code, outcome.report['repair']['changes_model']) == (0, False)
    assert 'your program must change' in in_words(printed) and 'repaired model' not in printed

    class Recorder:
        def inference(self, inputs, **_):
            return inputs

    code = '\n'.join(re.findall(r'^ {8}(.*)', printed.partition('Calling code')[2], re.M))
    scope = dict(cv2=cv2, rknn=Recorder(), path=str(FEW_IMAGES[0]))
    exec(code, scope)
    in_rgb = cv2.resize(cv2.imread(scope['path']), (48, 32))[None, ..., ::-1]
    assert scope['outputs'][0].dtype == np.uint8 and np.array_equal(scope['outputs'][0], in_rgb)
