import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.zoo import FEW_IMAGES, Case

CASE = Case.of('ssd')


@pytest.fixture(scope='module')
def exported(tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('ssd') / 'out'
    assert CASE.deploy(work_dir, images=FEW_IMAGES[:1]).exit_code == 0
    return work_dir / 'end2end.onnx'


def check_scaled(exported, folder, factors):
    """Check a copy of the model whose ``(x1, y1, x2, y2, score)`` are multiplied by ``factors``."""
    model = onnx.load(exported)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ['unscaled' if name == 'dets' else name for name in names]
    model.graph.initializer.append(numpy_helper.from_array(np.float32(factors), 'factors'))
    model.graph.node.append(helper.make_node('Mul', ['unscaled', 'factors'], ['dets']))
    onnx.save(model, folder / 'edited.onnx')
    return CASE.check([folder / 'edited.onnx'], folder / 'report', '--no-explain', images=FEW_IMAGES)


def test_the_given_file_is_what_is_judged(exported, tmp_path):
    assert check_scaled(exported, tmp_path, [1, 1, 1, 1, 1]).exit_code == 0
    outcome = check_scaled(exported, tmp_path, [1, 1, 1.02, 1, 1])
    assert outcome.exit_code == 1
    assert outcome.stage['summary']['shifted'] == outcome.stage['summary']['reference_count'] > 0


def test_a_model_that_finds_nothing_fails(exported, tmp_path):
    outcome = check_scaled(exported, tmp_path, [0, 0, 0, 0, 0])
    assert outcome.exit_code == 1
    assert outcome.stage['summary']['missing'] == outcome.stage['summary']['reference_count'] > 0


@pytest.mark.parametrize('factors', [[1, 1, 1, 1, np.nan], [1, 1, np.inf, 1, 1]])
def test_non_finite_outputs_fail(exported, tmp_path, factors):
    outcome = check_scaled(exported, tmp_path, factors)
    assert outcome.exit_code == 1
    assert outcome.stage['summary']['non_finite_samples'] == len(FEW_IMAGES)


def test_a_file_cut_short_is_bad_input(exported, tmp_path, capfd):
    (tmp_path / 'cut.onnx').write_bytes(exported.read_bytes()[:9999])
    assert CASE.check([tmp_path / 'cut.onnx'], tmp_path / 'report').exit_code == 2
    assert 'not a whole ONNX file' in capfd.readouterr().err
