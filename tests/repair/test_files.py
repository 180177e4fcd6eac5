"""``--fix`` costs the user no file, and leaves none of an earlier repair."""

import json
import shutil

import pytest

from mmdeploy_parity.files import file_digest
from tests.tensor_cases import TensorCase, calibration_pixels, each, nhwc, plain
from tests.zoo import EXPORT_IMAGE, FEW_IMAGES, ZOO, Case, run

pytestmark = pytest.mark.slow


def visible(folder):
    return {file.name for file in folder.iterdir() if not file.name.startswith('.')}


@pytest.mark.thorough
def test_calibration_photographs_inside_fixed_are_kept(tmp_path):
    photographs = shutil.copytree(ZOO / 'calibration', tmp_path / 'out/fixed/calibration')
    before = {file: file_digest(file) for file in photographs.iterdir()}
    outcome = Case.of('rtmdet', 'rknn_int8_rtmdet').deploy(tmp_path / 'out', '--fix', '--quant-image-dir', photographs)
    assert (outcome.exit_code, outcome.report['repair']['applied']) == (0, ['keep_ratio_dropped'])
    assert {file: file_digest(file) for file in before} == before


def test_a_later_repair_takes_the_earlier_one_away_and_a_plain_check_does_not(tmp_path):
    work_dir, images = tmp_path / 'out', FEW_IMAGES
    assert Case.of('retinanet').deploy(work_dir, '--fix').report['repair']['applied']
    shutil.copy(EXPORT_IMAGE, work_dir / 'fixed')
    unrepaired = Case.of('ssd').deploy(work_dir, images=images)
    assert 'end2end.onnx' in visible(work_dir / 'fixed')
    assert any('repair of an earlier run' in notice for notice in unrepaired.report['notices'])
    assert Case.of('ssd').deploy(work_dir, '--fix', images=images).exit_code == 0
    assert visible(work_dir / 'fixed') == {EXPORT_IMAGE.name}


def test_two_models_in_one_folder_and_a_photograph_among_the_calibration_data(tmp_path):
    case = TensorCase.write(tmp_path, plain, feed=each(nhwc), calibration=calibration_pixels())
    fixed = tmp_path / 'report/fixed'
    assert case.check('--fix').exit_code == 0
    shutil.copy(EXPORT_IMAGE, fixed / 'calibration')
    arguments = case.arguments('--fix')
    arguments[1] = shutil.copy(arguments[1], tmp_path / 'second.onnx')
    assert run(*arguments) == 0
    assert visible(fixed) == {'second.onnx', 'second.rknn', 'rknn.json', 'convert.py', 'calibration'}
    assert EXPORT_IMAGE.name in visible(fixed / 'calibration')

    # The repair's own calibration data is now an input, which another repair would replace.
    settings = json.loads((tmp_path / 'rknn.json').read_text())
    settings['build']['dataset'] = 'report/fixed/calibration/dataset.txt'
    (tmp_path / 'rknn.json').write_text(json.dumps(settings))
    outcome = case.check('--fix')
    assert (outcome.exit_code, 'This run reads' in outcome.report['error']) == (2, True)
    assert 'dataset.txt' in visible(fixed / 'calibration')


def test_an_export_does_not_overwrite_the_checkpoint(tmp_path):
    case = Case(ZOO.parent / 'configs/torchscript.py', ZOO / 'ssd/model.py', tmp_path / 'out/end2end.pt')
    (tmp_path / 'out').mkdir()
    shutil.copyfile(ZOO / 'ssd/model.pth', case.checkpoint)
    assert case.deploy(tmp_path / 'out').exit_code == 2
    assert file_digest(case.checkpoint) == file_digest(ZOO / 'ssd/model.pth')
