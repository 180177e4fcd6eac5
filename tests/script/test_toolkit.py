"""The stand-in for the toolkit and for the board's runtime, with the real simulator behind it."""

import ast
import inspect
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from mmdeploy_parity.runtimes.rknn.record import find_record
from mmdeploy_parity.upstream.site.parity_stand_in import toolkit
from tests.script.scripts import edited, run_script, run_source, save_convolution
from tests.zoo import FEW_IMAGES, IMAGES, Outcome, run

pytestmark = pytest.mark.slow

HYBRID = """\
import numpy as np
from rknn.api import RKNN

rknn = RKNN()
rknn.config(mean_values=[[0, 0, 0]], std_values=[[255, 255, 255]], target_platform='rk3588')
rknn.load_onnx('model.onnx')
assert rknn.hybrid_quantization_step1('calibration.txt') == 0
rknn.release()
plan = open('model.quantization.cfg').read()
open('model.quantization.cfg', 'w').write(plan.replace('custom_quantize_layers: {}', 'custom_quantize_layers: {output0: float16}'))
rknn = RKNN()
assert rknn.hybrid_quantization_step2('model.model', 'model.data', 'model.quantization.cfg') == 0
rknn.export_rknn('hybrid.rknn')
rknn.init_runtime()
np.save('output.npy', rknn.inference([np.random.default_rng(0).integers(0, 255, (1, 192, 192, 3), np.uint8)])[0])
"""  # noqa: E501
CLASS = """
import cv2
import numpy as np
from rknnlite.api import RKNNLite

class Detector:
    def __init__(self, model):
        self.runtime = RKNNLite()
        self.runtime.load_rknn(model)
        self.runtime.init_runtime()

    def run(self, path):
        global session
        session = self
        return detect(path)
"""


def mend_demo():
    back = 'np.c_[corners, corners + sizes][kept]'
    changes = {'[canvas[None]]': '[canvas[None, ..., ::-1]]', back: f'({back} - [left, top] * 2)'}
    Path('demo.py').write_text(edited(Path('demo.py').read_text(), changes))


def test_the_stand_in_has_the_toolkits_signatures_and_defaults():
    source = metadata.distribution('rknn-toolkit2').locate_file('rknn/api/rknn.py').read_text(encoding='utf-8')
    (real,) = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    methods = {node.name: node.args for node in real.body if isinstance(node, ast.FunctionDef)}
    assert tuple(argument.arg for argument in methods.pop('config').args[1:11]) == toolkit._CONFIG
    served = [name for name in methods if hasattr(toolkit.RKNN, name)]
    assert len(served) >= 12
    for name in served:
        ours = [one for one in inspect.signature(getattr(toolkit.RKNN, name)).parameters.values() if one.kind < 2]
        assert [one.name for one in ours] == [argument.arg for argument in methods[name].args]
        defaults = [ast.unparse(value).replace('NPU_CORE_AUTO', '0') for value in methods[name].defaults]
        assert [repr(one.default) for one in ours if one.default is not one.empty] == defaults


def test_a_boards_script_is_answered_from_the_record_of_a_file_that_was_moved_and_renamed(converted):
    Path('model.rknn').rename('other.rknn')
    mend_demo()
    outcome = run_script('demo.py', '--model', 'other.rknn', '--folder', IMAGES)
    build, script = outcome.report['stages']
    assert (build['runtime'], build['precision'], build['rebuilt']) == ('rknn-simulator', 'int8', True)
    # int8 with boxes and scores in one output finds nothing, and a right script must not hide that.
    assert (outcome.exit_code, build['verdict']) == (1, 'fail')
    assert script['verdict'] != 'fail'


def test_a_record_serves_no_other_file_and_no_changed_model(converted):
    assert find_record(Path('model.rknn')).changed_file() is None
    with open('model.rknn', 'ab') as file:
        file.write(b'\0')
    assert find_record(Path('model.rknn')) is None


def test_a_changed_onnx_file_is_not_rebuilt_in_the_place_of_the_saved_model(empty, capfd):
    save_convolution('model.onnx')
    start = 'from rknn.api import RKNN\nrknn = RKNN()\n'
    build = 'rknn.config(target_platform="rk3588"); rknn.load_onnx("model.onnx"); rknn.build(False)\n'
    assert run_source(f'{start}{build}rknn.export_rknn("a.rknn")').exit_code == 3
    save_convolution('model.onnx', ('other',))
    assert run_source(f'{start}rknn.load_rknn("a.rknn")').exit_code == 2
    assert 'has since been changed' in ' '.join(capfd.readouterr().err.split())


def test_failures_have_the_toolkits_return_values(empty):
    save_convolution('model.onnx')
    source = """\
        import numpy as np
        from rknn.api import RKNN
        from rknnlite.api import RKNNLite
        assert RKNNLite().load_rknn('absent.rknn') == RKNNLite().init_runtime() == -1
        rknn = RKNN()
        assert rknn.config(target_platform='rk3588') == rknn.load_onnx('model.onnx') == rknn.build(False) == 0
        pixels = np.random.default_rng(0).normal(size=(1, 32, 32, 3))
        assert rknn.inference([np.float32(pixels)]) is None
        assert rknn.init_runtime('rk3588') == 0
        assert rknn.inference([pixels]) is None
        assert rknn.inference([np.float32(pixels)])[0].shape == (1, 8, 30, 30)
        np.save('input.npy', np.float32(pixels.transpose(0, 3, 1, 2)))
        assert rknn.accuracy_analysis(['input.npy'], target='rk3588') == 0
        open('finished', 'w')
    """
    outcome = run_source(source)
    assert Path('finished').exists() and any(Path('snapshot').iterdir())
    assert [stage['verdict'] for stage in outcome.report['stages']] == ['pass', 'inconclusive']
    assert 'load_rknn failed at script.py:4' in outcome.stage['reason']


@pytest.mark.thorough
def test_a_hybrid_build_gives_what_the_plain_toolkit_gives_and_is_rebuilt_the_same(yolo):
    Path('script.py').write_text(HYBRID)
    subprocess.run([sys.executable, 'script.py'], check=True, capture_output=True)
    plain = np.load('output.npy')
    run_script('script.py', flags=['--no-explain'])
    assert np.array_equal(np.load('output.npy'), plain)
    assert find_record(Path('hybrid.rknn')).build.fp16_tensors == ['output0']
    Path('output.npy').unlink()
    later = (
        HYBRID[: HYBRID.index('rknn.config')] + "rknn.load_rknn('hybrid.rknn')\n" + HYBRID[HYBRID.index('rknn.init') :]
    )
    run_source(later, '--no-explain')
    assert np.array_equal(np.load('output.npy'), plain)


@pytest.mark.thorough
def test_following_the_advice_ends_in_a_pass_of_the_users_own_script(yolo):
    fixed = run_script('convert.py', 'model.onnx', 'rk3588', 'i8', flags=['--inputs', IMAGES, '--fix'])
    assert (fixed.report['verdict'], fixed.exit_code) == ('fail', 0)
    model = fixed.report['repair']['model_files'][0]
    faulty = run_script('demo.py', '--model', model, '--folder', IMAGES)
    assert faulty.causes() == {'input_channel_order', 'app_rescale'}
    mend_demo()
    assert run_script('demo.py', '--model', model, '--folder', IMAGES).exit_code == 0
    shutil.copytree('parity/fixed', 'shipped')
    assert run_script('shipped/infer.py', *sorted(IMAGES.iterdir())).exit_code == 0


def test_an_app_may_be_a_method_that_calls_the_boards_runtime(yolo):
    run_script('convert.py', 'model.onnx', 'rk3588', 'fp')
    call = "session.run(None, {'images': np.float32(canvas.transpose(2, 0, 1)[None] / 255)})"
    Path('app.py').write_text(
        edited(Path('app.py').read_text(), {call: 'session.runtime.inference([canvas[None]])'}) + CLASS
    )
    app = "app.py:Detector('model.rknn').run"
    code = run(
        'tensors', 'model.onnx', '--inputs', *FEW_IMAGES, '--task', 'detection', '--app', app, '--report-dir', 'out'
    )
    outcome = Outcome(code, Path('out'))
    assert (code, outcome.stage['precision'], outcome.causes()) == (1, 'fp16', {'input_channel_order'})
