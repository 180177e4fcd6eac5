"""Every case of the zoo gets its verdict, its figures, exactly its causes, and its repair."""

import json
from pathlib import Path

import onnx
import pytest

from tests.zoo import ZOO, Case, thorough_among

EXPECTED = json.loads((ZOO / 'expected.json').read_text())
COSTLY = ('cascade_mask_rcnn', 'gfl', 'atss', 'fcos', 'yolox.static', 'rtmdet.static', 'retinanet.class_agnostic')

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module', params=thorough_among(EXPECTED, *COSTLY))
def converted(request, tmp_path_factory):
    expected, folder = EXPECTED[request.param], tmp_path_factory.mktemp('case')
    case = Case.of(expected['model'], Path(expected['deploy']).stem).changed(folder, model=expected.get('overrides'))
    return expected, case, folder, case.deploy(folder / 'work', '--fix')


def test_verdict_and_figures(converted):
    expected, _, _, outcome = converted
    summary = outcome.stage['summary']
    assert outcome.report['verdict'] == expected['verdict']
    assert summary['reference_count'] == expected['reference_count']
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


def interface(file):
    graph = onnx.load(file).graph
    return [(value.name, value.type.tensor_type.elem_type) for value in (*graph.input, *graph.output)]


def test_the_repaired_file_is_a_drop_in_that_passes_on_new_images(converted):
    expected, case, folder, outcome = converted
    repair = outcome.report['repair']
    if 'clamp_negative_coords' in expected['causes']:
        assert (outcome.exit_code, repair['remaining']) == (1, ['clamp_negative_coords'])
        assert 'outside the model file' in repair['reasons']['clamp_negative_coords']
        return
    assert (outcome.exit_code, set(repair['applied']), repair['remaining']) == (0, set(expected['causes']), [])
    if not expected['causes']:
        assert not (folder / 'work' / 'fixed').exists()
        return
    assert repair['stages'][0]['summary']['reference_count'] == expected['reference_count']
    fixed, files = case.repaired(outcome)
    assert files == [str(folder / 'work' / 'fixed' / 'end2end.onnx')]
    assert interface(files[0]) == interface(folder / 'work' / 'end2end.onnx')
    assert {node.domain for node in onnx.load(files[0]).graph.node} == {''}
    on_new_images = fixed.check(files, folder / 'new', images=[ZOO / 'calibration'])
    assert on_new_images.exit_code == 0
    assert on_new_images.stage['summary']['max_shift_px'] < 0.01
