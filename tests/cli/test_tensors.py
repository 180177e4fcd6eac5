"""The tensors command: its settings, its samples, its refusals, and the example of the manual."""

import json
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest

from examples.similarity import pictures
from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
from tests.tensor_cases import IMAGENET, TensorCase, each, nhwc, plain, two_way

CHIP = dict(target_platform='rk3588')


@pytest.fixture
def case(tmp_path):
    return TensorCase.write(tmp_path, plain)


def refusal(case, *flags, **files):
    outcome = case.check(*flags, **files)
    assert (outcome.exit_code, outcome.report['verdict']) == (2, 'inconclusive')
    return outcome.report['error']


def write_settings(case, **settings):
    (case.folder / 'rknn.json').write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ('settings', 'advice'),
    [
        (dict(config=dict(CHIP, reorder_channel='2 1 0')), 'reverse the channels before the call'),
        (dict(config=dict(target_platform='rv1126')), 'cannot build for this chip'),
        (dict(config=dict(target_platform=['rk3588'])), 'one name, not a list'),
        (dict(config=dict(CHIP, quantized_dtype='asymmetric_quantized-u8')), "use 'w8a8'"),
        (dict(config=CHIP, load_onnx=dict(inputs=['x'], input_size_list=[[3, 32, 48]])), '[1, 3, 32, 48]'),
        (dict(config=dict(target_platform='rv1109'), build=dict(pre_compile=True)), '(2) config.target_platform'),
        (dict(config={}), 'name no chip'),
        (dict(config=dict(target_platform='rv1106')), 'cannot run fp16'),
        (dict(target_platform='rk3588'), "no section 'target_platform'"),
        (dict(config=CHIP, build=dict(do_quantisation=True)), "Did you mean 'do_quantization'"),
        (dict(config=CHIP, build=dict(do_quantization=True)), 'needs calibration data'),
        (dict(config=CHIP, build=dict(dataset='absent.txt')), 'absent.txt'),
        (dict(config=dict(CHIP, mean_values=[[0, 0]])), 'needs 3 numbers'),
        (dict(config=dict(CHIP, mean_values=[[0, 0, 0]] * 2)), 'one entry for each'),
        (dict(config=dict(CHIP, std_values=[[1, 0, 1]])), 'holds a 0'),
        (dict(config=CHIP, load_onnx=dict(outputs=['nowhere'])), "no tensor 'nowhere'"),
    ],
)
def test_bad_settings_are_refused_with_advice(case, settings, advice):
    write_settings(case, **settings)
    assert advice in refusal(case)


@pytest.mark.parametrize(
    ('arrays', 'advice'),
    [
        (dict(x=np.zeros((1, 32, 48, 3))), 'belongs under --fed'),
        (dict(a=np.zeros(1), b=np.zeros(1)), "the model has ['x']"),
        (dict(x=np.full((1, 3, 32, 48), np.nan)), 'NaN'),
        (dict(x=np.array([{}], object)), 'pickled objects are never loaded'),
        (dict(x=np.array(['text'])), 'real numbers'),
    ],
)
def test_bad_samples_are_refused_with_advice(case, arrays, advice):
    np.savez(case.folder / 'input_1.npz', **arrays)
    assert advice in refusal(case)


def test_other_bad_input(case):
    assert "Did you mean 'fp16_overflow'" in refusal(case, '--accept', 'fp16_overflo')
    assert 'matches' in refusal(case, inputs='absent.npz')
    assert 'by position' in refusal(case, '--fed', case.folder / 'input_0.npz')
    np.savez(case.folder / 'doubles.npz', x=np.zeros((1, 32, 48, 3)))
    assert 'float64' in refusal(case, '--fed', case.folder / 'doubles.npz', inputs='input_0.npz')
    (case.folder / 'input_0.npz').write_bytes((case.folder / 'input_0.npz').read_bytes()[:200])
    assert 'Cannot read' in refusal(case)


@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16', 'gbk'])
@pytest.mark.parametrize(('name', 'text'), [('a.py', f'config = {CHIP}'), ('a.yaml', f'config: {CHIP}')])
def test_settings_in_any_editors_encoding(case, name, text, encoding):
    (case.folder / name).write_bytes(f'# 配置\r\n\r\n{text}\r\n'.encode(encoding))
    assert read_build(case.folder / name, case.folder / 'model.onnx').config == CHIP


def test_an_array_past_the_limit_is_refused_unread(case):
    with open(case.folder / 'huge.npy', 'wb') as stream:
        stream.truncate(5 << 30)
    assert 'more than 4 GB' in refusal(case, inputs='huge.npy')


@pytest.mark.slow
def test_the_toolkit_runs_in_a_second_interpreter(case, monkeypatch):
    monkeypatch.chdir(case.folder)
    for name, flags in (('with', ['--system-site-packages']), ('without', [])):
        subprocess.run([sys.executable, '-m', 'venv', '--without-pip', *flags, name], check=True)
    assert 'cannot import the RKNN toolkit' in refusal(case, '--rknn-python', 'without/bin/python')
    record = next(case.folder.glob('with/lib/*/site-packages')) / 'rknn_toolkit2-9.9.dist-info'
    record.mkdir()
    (record / 'METADATA').write_text('Name: rknn-toolkit2\nVersion: 9.9\n')
    outcome = case.check('--rknn-python', 'with/bin/python')
    assert (outcome.exit_code, outcome.report['provenance']['versions']['rknn-toolkit2']) == (0, '9.9')


@pytest.mark.slow
def test_images_with_python_settings_and_a_calibration_list_beside_them(case):
    folder = case.folder / 'my settings'
    folder.mkdir()
    for number, picture in enumerate(pictures(8, size=(64, 80))):
        cv2.imwrite(str(folder / f'{number} a.png'), nhwc(picture)[0, ..., ::-1] * 255)
    (folder / 'list.txt').write_text(''.join(f'{number} a.png\n' for number in range(6)))
    config = dict(CHIP, mean_values=[IMAGENET['mean']], std_values=[IMAGENET['std']])
    (folder / 'rknn.py').write_text(f'config = {config}\nbuild = dict(do_quantization=True, dataset="list.txt")\n')
    outcome = case.check(settings='my settings/rknn.py', inputs='my settings')
    assert (outcome.exit_code, outcome.stage['precision']) == (0, 'int8')
    assert (outcome.stage['summary']['samples'], len(outcome.stage['left_out'])) == (2, 6)
    assert 'NHWC [1, 32, 48, 3], uint8' in outcome.stage['attachments'][0]['text']


@pytest.mark.slow
def test_npy_files_with_yaml_settings_that_cut_and_reorder_the_outputs(tmp_path):
    case = TensorCase.write(tmp_path, two_way, [dict(x=pictures(1)[0], y=pictures(1, seed=1)[0])])
    for name, picture in zip('ab', pictures(2)):
        np.save(tmp_path / f'{name}.npy', picture[0])
    names = [node for node in onnx.load(tmp_path / 'model.onnx').graph.node if node.op_type == 'Relu']
    outputs = [names[-1].output[0], names[0].output[0]]
    text = f'config:\n  target_platform: rk3566\nload_onnx:\n  outputs: {outputs}\ninference:\n  data_format: nchw\n'
    (tmp_path / 'rknn.yaml').write_text(text)
    outcome = case.check(settings='rknn.yaml', inputs='*.npy')
    assert outcome.exit_code == 0
    assert [output['name'] for output in outcome.stage['summary']['outputs']] == outputs


@pytest.mark.slow
def test_the_calling_code_makes_the_right_feed(tmp_path):
    raw = pictures(1)[0] * 255
    sample = dict(
        x=np.float32((raw - np.reshape(IMAGENET['mean'], (3, 1, 1))) / np.reshape(IMAGENET['std'], (3, 1, 1)))
    )
    outcome = TensorCase.write(tmp_path, plain, [sample], feed=each(nhwc), **IMAGENET).check('--no-explain')
    assert (outcome.exit_code, outcome.stage['causes']) == (1, [])
    code = next(item['text'] for item in outcome.stage['attachments'] if item['title'] == 'Calling code')
    scope = dict(np=np, onnx_inputs=sample)
    exec(code.rpartition('\n')[0], scope)
    assert scope['inputs'][0].dtype == np.uint8
    assert np.array_equal(scope['inputs'][0], np.rint(nhwc(raw)))
