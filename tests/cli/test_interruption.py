import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from examples.similarity import Similarity, pairs
from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.results.report import StageResult
from tests.custom_stages import toolkit_workers, with_stages
from tests.tensor_cases import TensorCase, each, nhwc, plain
from tests.zoo import EXPORT_IMAGE, ROOT, Case, Outcome, run

pytestmark = pytest.mark.slow


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail('It never happened.')


def has_ended(process_id):
    try:
        return 'State:\tZ' in Path(f'/proc/{process_id}/status').read_text()
    except OSError:
        return True


@pytest.mark.parametrize(('how', 'exit_code'), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_leaves_no_pass_no_orphan_and_no_lock(tmp_path, capfd, how, exit_code):
    work_dir, report_dir = tmp_path / 'out', tmp_path / 'out_parity'
    with open_run(report_dir) as earlier:
        passed = StageResult(type='Any', after='torch2onnx', runtime='onnxruntime', precision='fp32', verdict='pass')
        earlier.finish(passed)
    case = Case.of('rtmdet', 'rknn_fp16_rtmdet').changed(tmp_path, deploy=with_stages(('Waits', 'torch2onnx')))
    process = subprocess.Popen(
        [sys.executable, ROOT / 'tools/deploy_parity.py', *case.arguments, EXPORT_IMAGE, '--work-dir', work_dir],
        # A shell's background job, which the tests may be, ignores Ctrl-C and passes that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: (report_dir / 'waiting').exists() or process.poll() is not None)
        (worker,) = toolkit_workers(process.pid)
        for flags in ([], ['--report-dir', tmp_path / 'elsewhere']):
            assert Case.of('ssd').deploy(work_dir, *flags).exit_code == 2
            assert 'Another run is using' in capfd.readouterr().err
        process.send_signal(how)
        assert process.wait() == exit_code
    finally:
        process.kill()
    assert Outcome(exit_code, report_dir).report['verdict'] == 'inconclusive'
    wait_until(lambda: has_ended(worker))
    with open_run(report_dir):
        pass


def test_a_run_terminated_during_the_search_keeps_its_verdict(tmp_path):
    case = TensorCase.write(tmp_path, lambda: Similarity(12), pairs(3), feed=each(nhwc))
    outcome = Outcome(130, tmp_path / 'report')
    process = subprocess.Popen(
        [sys.executable, '-m', 'mmdeploy_parity', *case.arguments()], stdout=subprocess.PIPE, cwd=ROOT
    )
    try:
        assert process.stdout.readline().startswith(b'FAIL')
        wait_until(outcome.causes)
        process.terminate()
        process.communicate()
    finally:
        process.kill()
    assert (process.returncode, outcome.report['verdict']) == (130, 'fail')
    assert 'input_normalized_twice' in outcome.causes()
    assert run('judge', outcome.report_dir) == 1


def test_a_search_with_no_time_keeps_the_verdict(tmp_path, exported):
    tensors = TensorCase.write(tmp_path, plain, feed=each(nhwc)).check('--explain-seconds', 0)
    detector = Case.of('retinanet').check([exported('retinanet')], tmp_path / 'detector', '--explain-seconds', 0)
    for outcome in (tensors, detector):
        assert (outcome.exit_code, outcome.causes(), outcome.stage['unexplained']) == (1, set(), True)
        assert any('no time for' in note for note in outcome.stage['notes'])
