"""A detector's round trip to a board. There is none, so the simulator stands in for its runtime."""

import json
import runpy
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from mmdeploy_parity.runtimes.rknn.record import find_record
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from tests.programs.apps import proven, results_of, write_results
from tests.zoo import IMAGES, ZOO, Case

pytestmark = pytest.mark.slow

CASE = Case.of('rtmdet', 'rknn_int8_rtmdet')
FLAGS = ('--accept', 'keep_ratio_dropped', '--quant-image-dir', ZOO / 'calibration')
ALL_IMAGES = sorted(IMAGES.glob('*.jpg'))


@pytest.fixture(scope='module')
def trip(tmp_path_factory, worker):
    """Convert, and run the bundle's script and infer.py as a board would."""
    folder = tmp_path_factory.mktemp('trip')
    deployed = CASE.deploy(folder / 'out', *FLAGS, '--no-explain', '--bundle', folder / 'bundle')
    simulator = Simulator(worker, find_record(folder / 'out/model.rknn').build)
    runtime = SimpleNamespace(load_rknn=lambda _: 0, init_runtime=lambda: 0, inference=simulator.infer, release=list)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, 'rknnlite.api', SimpleNamespace(RKNNLite=lambda: runtime))
        runpy.run_path(str(folder / 'bundle/run_on_board.py'), run_name='__main__')
        entries = results_of(folder / 'out/infer.py', ALL_IMAGES)
    return SimpleNamespace(folder=folder, deployed=deployed, entries=entries)


def check(trip, folder, *flags):
    return CASE.check([trip.folder / 'out' / name for name in ('model.rknn', 'model.onnx')], folder, *FLAGS, *flags)


def recorded_outputs(trip):
    for number in range(len(ALL_IMAGES)):
        with np.load(trip.folder / f'bundle/outputs/{number}.npz') as archive:
            yield [archive[f'arr_{slot}'] for slot in range(6)]


def test_the_bundle_holds_the_file_that_ships(trip):
    assert (trip.folder / 'bundle/model.rknn').read_bytes() == (trip.folder / 'out/model.rknn').read_bytes()


def test_the_boards_outputs_and_its_programs_boxes_are_the_simulators(trip, tmp_path):
    flags = ('--recorded', trip.folder / 'bundle/outputs', '--results', write_results(tmp_path, trip.entries))
    outcome = CASE.deploy(tmp_path / 'out', *FLAGS, *flags)
    _, simulated, recorded, results = outcome.report['stages']
    assert (outcome.exit_code, recorded['runtime'], results['precision']) == (0, 'recorded', 'int8')
    assert recorded['summary'] == simulated['summary']
    assert (recorded['ladder'][-1]['step'], recorded['ladder'][-1]['gap']['max_shift_px']) == ('simulator to board', 0)


def test_native_int8_dumps_are_read(trip, tmp_path):
    outputs, attributes = list(recorded_outputs(trip)), []
    for slot, fmt in enumerate(['NC1HWC2', 'NHWC', 'NCHW'] * 2):
        levels = np.unique([row[slot] for row in outputs]).astype(np.float64)
        scale = np.ptp(levels) / round(np.ptp(levels) / np.diff(levels).min())
        zero = -128 - round(levels[0] / scale)
        for number, row in enumerate(outputs):
            buffer = (np.rint(row[slot] / scale) + zero).astype(np.int8)
            if fmt == 'NC1HWC2':
                buffer = np.pad(buffer, [(0, 0), (0, -buffer.shape[1] % 2), (0, 0), (0, 3)])
                buffer = buffer.reshape(1, -1, 2, *buffer.shape[2:]).transpose(0, 1, 3, 4, 2)
            buffer = buffer.transpose(0, 2, 3, 1) if fmt == 'NHWC' else buffer
            buffer.tofile(tmp_path / f'{number}_{slot}.bin')
        attributes.append(dict(type='INT8', fmt=fmt, dims=buffer.shape, zp=zero, scale=scale))
    shutil.copy(trip.folder / 'bundle/build.sha256', tmp_path)
    (tmp_path / 'attributes.json').write_text(json.dumps(attributes), encoding='utf-8-sig')
    outcome = check(trip, tmp_path / 'report', '--recorded', tmp_path)
    assert (outcome.exit_code, outcome.stage['runtime']) == (0, 'recorded')
    assert outcome.stage['ladder'][-1]['gap']['max_shift_px'] < 1e-3


@pytest.mark.thorough
def test_a_board_that_departs_and_a_program_that_faults_both_fail(trip, tmp_path):
    for number, row in enumerate(recorded_outputs(trip)):
        for slot, array in enumerate(row):
            (array * (1 if slot < 3 else 1.6)).tofile(tmp_path / f'{number}_{slot}.bin')
    corners = [[*one['bbox'][:2], *np.add(one['bbox'][:2], one['bbox'][2:])] for one in trip.entries]
    results = write_results(tmp_path, [{**one, 'bbox': box} for one, box in zip(trip.entries, corners)])
    outcome = check(trip, tmp_path / 'report', '--recorded', tmp_path, '--results', results)
    _, simulated, recorded, program = outcome.report['stages']
    assert (simulated['verdict'], recorded['verdict'], recorded['ladder'][-1]['differs']) == ('pass', 'fail', True)
    assert (proven(program), program['unexplained']) == ({'app_box_format'}, False)


@pytest.mark.parametrize('flag', ['--bundle', '--recorded'])
def test_they_are_for_rknn(tmp_path, flag):
    outcome = Case.of('ssd').deploy(tmp_path / 'out', flag, tmp_path / 'board')
    assert (outcome.exit_code, 'is for RKNN' in outcome.report['error']) == (2, True)
