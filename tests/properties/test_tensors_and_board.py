"""Through `tensors` and `--recorded`. The model copies its input, so the simulator is right and the board is not."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.results.explanation import Experiment, Finding
from mmdeploy_parity.results.tensors import TensorSummary
from mmdeploy_parity.runtimes.recorded import RecordedModel
from tests.properties.results import MAKERS, corruptions, right_results
from tests.zoo import Outcome, run

pytestmark = pytest.mark.slow

DECODER = f'{Path(__file__).with_name("results.py")}:decode_detections'


def write_case(folder, right, ceiling=1e4):
    """Return the command for a model that copies each sample's arrays, as far as they are under ``ceiling``."""
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, *right.shape[1:]])] for name in 'xy']
    weights = [helper.make_tensor('ceiling', TensorProto.FLOAT, [], [ceiling])]
    nodes = [helper.make_node('Min', ['x', 'ceiling'], ['y'])]
    graph = helper.make_graph(nodes, 'copy', *ports, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid('', 13)], ir_version=8), folder / 'm.onnx')
    (folder / 'rknn.json').write_text(json.dumps(dict(config=dict(target_platform='rk3588'))))
    for number, arrays in enumerate(right):
        np.save(folder / f'{number:02}.npy', arrays[None].astype(np.float32))
    inputs = sorted(folder.glob('*.npy'))
    return [
        'tensors',
        folder / 'm.onnx',
        '--rknn',
        folder / 'rknn.json',
        '--report-dir',
        folder / 'report',
        '--inputs',
        *inputs,
    ]


def record(folder, outputs):
    folder.mkdir()
    for number, arrays in enumerate(outputs):
        arrays.astype(np.float32).tofile(folder / f'{number}_0.bin')
    return folder


@pytest.mark.parametrize(('seed', 'task'), list(enumerate(MAKERS)))
def test_the_simulator_passes_and_a_corrupted_recording_does_not(seed, task, tmp_path):
    right = right_results(task, seed)
    # The tasks take turns at the corruptions and at --accept, since each run is a build.
    choices = list(corruptions(task).values())
    flags = ['--recorded', record(tmp_path / 'board', choices[seed % len(choices)](right)), '--task', task]
    flags += ['--decode', DECODER] if task == 'detection' else []
    flags += ['--accept', 'output_order'] if seed % 2 else ['--no-explain']
    outcome = Outcome(run(*write_case(tmp_path, right), *flags), tmp_path / 'report')
    assert [stage['verdict'] for stage in outcome.report['stages']] == ['pass', 'fail']
    assert run('judge', outcome.report_dir) == outcome.exit_code == 1


def test_dumps_beside_an_older_archive_are_refused(tmp_path):
    right = right_results('classification', 0, 1)
    folder = record(tmp_path / 'board', 0 * right)
    np.savez(folder / '0.npz', right)
    outcome = Outcome(run(*write_case(tmp_path, right), '--recorded', folder), tmp_path / 'report')
    assert (outcome.exit_code, 'both 0.npz and 0_0.bin' in outcome.report['error']) == (2, True)


@pytest.mark.parametrize(('board', 'status'), [(1.5, 'suspected'), (np.nan, 'proven')])
def test_a_board_has_the_simulators_proof_only_if_it_has_its_fault(board, status):
    with_nan = TensorSummary(samples=1, non_finite_samples=1)
    experiment = Experiment(method='', gap_with=with_nan, gap_without=TensorSummary(samples=1))
    finding = Finding(id='fp16_overflow', status='proven', where='', experiment=experiment)
    model = RecordedModel(SimpleNamespace(outputs={'one': [np.array([board])]}), 'fp16', None)
    assert [one.status for one in model.inherited(Explanation([finding])).findings] == [status]


@pytest.mark.parametrize('count', [1, 3])
def test_an_export_that_ignores_its_input_does_not_pass(count, tmp_path):
    command = write_case(tmp_path, right_results('classification', 0, count), ceiling=-100)
    outcome = Outcome(run(*command, '--no-explain'), tmp_path / 'report')
    assert (outcome.exit_code, 'input' in outcome.stage['reason']) == (3, True)
