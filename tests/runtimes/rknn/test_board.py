"""The round trip to a board. There is none, so the simulator's outputs stand in for its runtime's."""

import json
import runpy
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from examples.similarity import pictures
from tests.tensor_cases import TensorCase, nhwc, two_way

pytestmark = pytest.mark.slow

SAMPLES = [dict(x=x, y=y) for x, y in zip(pictures(2), pictures(2, seed=1))]


@pytest.fixture(scope='module')
def bundled(tmp_path_factory):
    case = TensorCase.write(tmp_path_factory.mktemp('board'), two_way, SAMPLES)
    outcome = case.check('--bundle', case.folder / 'bundle')
    assert outcome.exit_code == 0
    with np.load(outcome.report_dir / outcome.stage['outputs']['converted']) as stored:
        return case, [[stored[f'{number}_{slot}'] for slot in range(2)] for number in range(2)]


@pytest.fixture
def recorded(bundled, tmp_path, monkeypatch):
    """Run the bundle's script, away from where it was written."""
    case, outputs = bundled
    folder, calls = shutil.copytree(case.folder / 'bundle', tmp_path / 'on board'), iter(zip(SAMPLES, outputs))

    def inference(inputs, data_format):
        sample, result = next(calls)
        assert data_format == ['nhwc', 'nhwc']
        assert all(np.array_equal(fed, np.rint(nhwc(x) * 255)) for fed, x in zip(inputs, sample.values()))
        return result

    def load(path):
        with open(path, 'rb') as model:
            return 0 if model.read(4) == b'RKNN' else -1

    runtime = SimpleNamespace(load_rknn=load, init_runtime=lambda: 0, inference=inference, release=lambda: None)
    monkeypatch.setitem(sys.modules, 'rknnlite.api', SimpleNamespace(RKNNLite=lambda: runtime))
    runpy.run_path(str(folder / 'run_on_board.py'), run_name='__main__')
    return folder


def dump(outputs, folder, dtype=np.float32):
    for number, row in enumerate(outputs):
        for slot, array in enumerate(row):
            array.astype(dtype).tofile(folder / f'{number}_{slot}.bin')
    return folder


def test_what_the_script_records_is_judged(bundled, recorded):
    outcome = bundled[0].check('--recorded', recorded)
    assert outcome.exit_code == 0
    assert [stage['runtime'] for stage in outcome.report['stages']] == ['rknn-simulator', 'recorded']
    assert outcome.stage['ladder'][0]['gap']['max_relative_l2'] == 0
    assert json.loads((recorded / 'manifest.json').read_text())['samples'][0]['inputs'][0]['dtype'] == 'uint8'


def test_a_recording_of_other_inputs_is_refused(bundled, recorded):
    outcome = bundled[0].check('--recorded', recorded / 'outputs', inputs='input_1.npz')
    assert outcome.exit_code == 2
    assert 'other inputs' in outcome.report['error']


def test_a_board_that_departs_fails_a_model_that_the_simulator_passes(bundled, tmp_path):
    case, outputs = bundled
    outcome = case.check('--recorded', dump([[first * 1.1, second] for first, second in outputs], tmp_path))
    assert (outcome.exit_code, [stage['verdict'] for stage in outcome.report['stages']]) == (1, ['pass', 'fail'])
    assert outcome.stage['ladder'][0]['differs']
    assert outcome.stage['unexplained']


def test_dumps_in_another_order_prove_output_order(bundled, tmp_path):
    case, outputs = bundled
    outcome = case.check('--recorded', dump([row[::-1] for row in outputs], tmp_path))
    assert (outcome.exit_code, outcome.causes(), outcome.stage['unexplained']) == (1, {'output_order'}, False)
    accepting = '--recorded', tmp_path, '--accept', 'output_order'
    assert [case.check(*accepting, *more).exit_code for more in ((), ('--max-accepted-loss', '1'))] == [1, 0]


def test_bad_folders_are_refused(bundled, tmp_path):
    case, outputs = bundled
    assert 'Record every sample' in case.check('--recorded', tmp_path).report['error']
    assert 'want_float' in case.check('--recorded', dump(outputs, tmp_path, np.int8)).report['error']
    assert 'neither empty' in case.check('--bundle', tmp_path).report['error']


def another_build(case, folder):
    other = TensorCase(shutil.copytree(case.folder, folder, ignore=shutil.ignore_patterns('report', 'bundle')))
    settings = json.loads((folder / 'rknn.json').read_text())
    settings['config']['optimization_level'] = 1
    (folder / 'rknn.json').write_text(json.dumps(settings))
    return other


def test_a_recording_of_another_build_is_refused(bundled, recorded, tmp_path):
    case, outputs = bundled
    other, dumps = another_build(case, tmp_path / 'other'), tmp_path / 'dumps'
    dumps.mkdir()
    shutil.copy(recorded / 'build.sha256', dump(outputs, dumps))
    for folder in (shutil.copytree(recorded / 'outputs', tmp_path / 'alone'), dumps):
        outcome = other.check('--recorded', folder)
        assert (outcome.exit_code, 'another build' in outcome.report['error']) == (2, True)
    assert case.check('--recorded', dumps).report['notices'] == []


def test_a_recording_of_the_first_format_opens_with_a_warning(bundled, recorded):
    (recorded / 'build.sha256').unlink()
    for file in (recorded / 'outputs').iterdir():
        arrays = dict(np.load(file))
        del arrays['build_sha256']
        np.savez(file, **arrays)
    outcome = bundled[0].check('--recorded', recorded)
    assert outcome.exit_code == 0
    assert 'do not say which build' in outcome.report['notices'][0]
    assert 'this very build' in outcome.stage['not_checked'][0]


def test_a_new_bundle_replaces_the_old_one_and_keeps_what_was_recorded(bundled, recorded):
    assert bundled[0].check('--bundle', recorded, inputs='input_0.npz').exit_code == 0
    assert sorted(file.name for file in (recorded / 'inputs').iterdir()) == ['0_0.bin', '0_1.bin']
    assert len(list((recorded / 'outputs').iterdir())) == 2


def test_a_bundle_has_what_the_chips_c_api_takes(bundled, tmp_path):
    from mmdeploy_parity.runtimes.rknn.bundle import Bundle
    from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
    from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
    from mmdeploy_parity.store.owner import InputFiles

    folder = bundled[0].folder
    settings = json.loads((folder / 'rknn.json').read_text())
    settings['config']['target_platform'] = 'rv1106'
    settings['inference'] = dict(data_format=['nchw', 'nchw'], inputs_pass_through=[0, 1])
    build = read_build(folder / 'rknn.json', folder / 'model.onnx', InputFiles())
    model = RknnModel(build.model_copy(update={key: settings[key] for key in ('config', 'inference')}))
    fed = model.right_feed(list(SAMPLES[0].values()))
    text = Bundle(tmp_path, InputFiles()).write(folder / 'bundle/model.rknn', model, ['first'], [fed]).text
    assert ('attributes.json' in text, (tmp_path / 'run_on_board.py').exists()) == (True, False)
    assert json.loads((tmp_path / 'manifest.json').read_text())['inference'] == dict(data_format=['nhwc', 'nhwc'])
    for name in ('0_0.bin', '0_1.bin'):
        assert (tmp_path / 'inputs' / name).read_bytes() == (folder / 'bundle/inputs' / name).read_bytes()
