"""A detector from a deploy config, with a calibration fault that does too little harm to fail it."""

import pytest

from tests.zoo import ZOO, Case

pytestmark = pytest.mark.slow


@pytest.mark.thorough
def test_calibration_in_the_wrong_colours_is_warned_of_and_repaired(tmp_path):
    listing = tmp_path / 'dataset.txt'
    listing.write_text(''.join(f'{file}\n' for file in sorted((ZOO / 'calibration').iterdir())))
    case = Case.of('rtmdet', 'rknn_int8_rtmdet')
    case = case.changed(tmp_path, deploy={'backend_config.quantization_config.dataset': str(listing)})
    outcome = case.deploy(tmp_path / 'work', '--fix', '--accept', 'keep_ratio_dropped')
    assert outcome.report['verdict'] != 'fail'
    assert (outcome.causes(), outcome.causes('suspected')) == (set(), {'calibration_channel_order'})
    repair = outcome.report['repair']
    assert (outcome.exit_code, repair['applied'], repair['remaining']) == (0, ['calibration_channel_order'], [])
