"""Every case of the zoo gets its verdict, its figures and exactly its causes."""

import json
from pathlib import Path

import pytest

from tests.zoo import ZOO, Case

EXPECTED = json.loads((ZOO / 'expected.json').read_text())
TWO_STAGE = ('faster_rcnn_hrnet', 'mask_rcnn', 'cascade_mask_rcnn')

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module', params=EXPECTED)
def converted(request, tmp_path_factory):
    expected, folder = EXPECTED[request.param], tmp_path_factory.mktemp('case')
    case = Case.of(expected['model'], Path(expected['deploy']).stem).changed(folder, model=expected.get('overrides'))
    return expected, case, folder, case.deploy(folder / 'work')


def test_verdict_and_figures(converted):
    expected, _, _, outcome = converted
    summary = outcome.stage['summary']
    assert outcome.report['verdict'] == expected['verdict']
    assert outcome.exit_code == {'pass': 0, 'fail': 1}[expected['verdict']]
    assert summary['reference_count'] == expected['reference_count']
    if expected['model'] not in TWO_STAGE:
        assert summary['max_shift_px'] == pytest.approx(expected['max_shift_px'], rel=0.05, abs=0.01)


def test_exactly_the_known_causes_are_proven(converted):
    expected, _, _, outcome = converted
    assert {cause['id']: cause['status'] for cause in outcome.stage['causes']} == dict.fromkeys(
        expected['causes'], 'proven'
    )
    assert not outcome.stage['unexplained']
    for cause in outcome.stage['causes']:
        assert cause['experiment']['gap_with']['share'] < cause['experiment']['gap_without']['share'] == 1


def test_the_exporter_is_not_blamed(converted):
    expected, _, _, outcome = converted
    blamed = {step['step'] for step in outcome.stage['ladder'] if step['differs']}
    assert 'exporter or runtime' not in blamed
    assert ('preprocessing' in blamed) == ('keep_ratio_dropped' in expected['causes'])
    assert ('host post-processing' in blamed) == ('clamp_negative_coords' in expected['causes'])
    assert bool(blamed) == (expected['verdict'] == 'fail')


def test_passes_with_its_causes_accepted(converted):
    expected, case, folder, _ = converted
    flags = ['--accept', *expected['causes']] if expected['causes'] else []
    outcome = case.check([folder / 'work' / 'end2end.onnx'], folder / 'accepted', *flags)
    assert outcome.exit_code == 0
    assert outcome.causes('accepted') == set(expected['causes'])
    assert outcome.stage['summary']['max_shift_px'] < 0.01
