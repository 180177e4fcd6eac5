"""The causes of any model, on a detector and judged on its detections."""

import pytest

from tests.zoo import Case

pytestmark = pytest.mark.slow


def test_stock_int8_is_calibrated_on_the_wrong_colours(tmp_path):
    outcome = Case.of('rtmdet', 'rknn_int8_rtmdet').deploy(tmp_path / 'out', '--accept', 'keep_ratio_dropped')
    assert outcome.causes() - {'calibration_too_small'} == {'calibration_channel_order'}, outcome.stage['notes']
    assert not outcome.stage['unexplained']
    assert any(layer['module'].startswith('backbone.stage') for layer in outcome.stage['layers'])
