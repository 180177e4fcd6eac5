"""However a script ends, the user is told how, and no process is left."""

from pathlib import Path

import psutil
import pytest

from tests.script.scripts import run_script, run_source, save_convolution
from tests.zoo import EXPORT_IMAGE, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures('empty')]


def is_alive(pid_file):
    pid = int(Path(pid_file).read_text())
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_a_script_has_its_own_arguments_and_folder_and_nothing_blocks_it():
    source = """\
        import sys, cv2, PIL.Image
        image = cv2.imread(sys.argv[1])
        assert (image == cv2.imdecode(__import__('numpy').fromfile(sys.argv[1], 'uint8'), 1)).all()
        assert cv2.imread('absent.jpg') is None and not cv2.VideoCapture('absent.mp4').isOpened()
        assert PIL.Image.open(sys.argv[1]).convert('L').size == image.shape[1::-1]
        cv2.namedWindow('a')
        while cv2.waitKey(0) != 27:
            cv2.imshow('a', image)
        input('Press Enter')
        open('own.txt', 'w').write(repr([__name__, *sys.argv[2:]]))
        print('all done')
    """
    outcome = run_source(source, arguments=[EXPORT_IMAGE, '--fix', '--', 'a b'])
    assert Path('own.txt').read_text() == "['__main__', '--fix', '--', 'a b']"
    assert 'all done' in Path('parity/script_output.txt').read_text()
    assert (outcome.exit_code, outcome.stage['error']) == (3, None)
    assert 'neither built nor run a model' in outcome.stage['reason']


def test_an_exception_is_shown_with_the_scripts_own_traceback(capfd):
    outcome = run_source('import cv2\ncv2.rectangle(None, 1)\n')
    printed = capfd.readouterr().out
    assert (outcome.exit_code, outcome.stage['error']) == (3, 'script.py exited with code 1.')
    assert 'script.py", line 2' in printed and 'cv2.error' in printed and 'parity_stand_in' not in printed


def test_a_script_that_hangs_is_stopped_with_all_that_it_has_started(capfd):
    source = """\
        import subprocess, sys, time
        start = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True).pid)"
        subprocess.run([sys.executable, '-c', start], stdout=open('pid', 'w'))
        time.sleep(600)
    """
    outcome = run_source(source, '--script-seconds', 3)
    assert outcome.exit_code == 3 and '--script-seconds' in outcome.stage['error']
    assert 'script.py", line 4' in capfd.readouterr().out
    assert not is_alive('pid')


def test_a_crash_after_a_right_feed_is_no_pass():
    save_convolution('model.onnx')
    source = """\
        import os, sys, cv2, numpy as np, onnxruntime
        pixels = cv2.resize(cv2.imread(sys.argv[1]), (32, 32))[..., ::-1].transpose(2, 0, 1)
        onnxruntime.InferenceSession('model.onnx').run(None, {'x': np.float32([pixels])})
        os.abort()
    """
    outcome = run_source(source, '--model-input', 'std=1')
    assert outcome.exit_code == 3 and 'crashed (Aborted)' in outcome.stage['reason']


def test_a_process_that_the_script_starts_has_the_stand_in_too():
    Path('child.py').write_text('from rknn.api import RKNN\nopen("seen", "w").write(RKNN().get_sdk_version())\n')
    run_source('import subprocess, sys\nsubprocess.run([sys.executable, "child.py"])\n')
    assert 'simulator' in Path('seen').read_text()


@pytest.mark.parametrize(
    ('call', 'words'),
    [
        ('load_pytorch("a.pt", [[1, 3, 8, 8]])', 'cannot serve load_pytorch'),
        ('eval_perf()', 'cannot serve eval_perf. It needs a board'),
        ('load_rknn("script.py")', 'mmdeploy-parity run -- convert.py'),
        ('config(reorder_channel="0 1 2"); rknn.load_onnx("model.onnx"); rknn.build(pre_compile=True)', 'toolkit 1'),
    ],
)
def test_a_call_that_cannot_be_served_is_named_even_if_the_script_catches_errors(call, words, capfd):
    save_convolution('model.onnx')
    source = f'from rknn.api import RKNN\nrknn = RKNN()\ntry:\n    rknn.{call}\nexcept BaseException:\n    pass\n'
    assert run_source(source).exit_code == 2
    printed = ' '.join(capfd.readouterr().err.split())
    assert words in printed and 'script.py:4' in printed


@pytest.mark.parametrize('command', [[], ['absent.py'], ['python', '-I', 'script.py']])
def test_a_command_without_a_script_that_can_be_watched_is_refused(command):
    Path('script.py').write_text('open("ran", "w")\n')
    assert run_script(*command).exit_code == 2
    assert not Path('ran').exists()


def test_a_script_in_the_place_of_the_settings_is_not_run(capfd):
    save_convolution('model.onnx')
    Path('convert.py').write_text('open("ran", "w")\nfrom rknn.api import RKNN\nrknn = RKNN()\n')
    assert run('tensors', 'model.onnx', '--rknn', 'convert.py', '--inputs', EXPORT_IMAGE, '--report-dir', 'out') == 2
    assert 'run --inputs IMAGES -- convert.py' in ' '.join(capfd.readouterr().err.split())
    assert not Path('ran').exists()
