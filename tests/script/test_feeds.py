"""What a script feeds a model that is no detector."""

import pytest

from tests.script.scripts import edited, run_source, save_convolution
from tests.zoo import FEW_IMAGES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures('empty')]

STATED = ('--model-input', 'channel_order=rgb', 'mean=0', 'std=255')
SESSION = """\
import sys
import cv2
import numpy as np
import onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession(open('model.onnx', 'rb').read())
for path in sys.argv[1:]:
    pixels = cv2.resize(cv2.imread(path), (32, 32))[..., ::-1]
    session.run(None, {'x': np.float32(pixels.transpose(2, 0, 1)[None] / 255)})
"""
READ = 'cv2.resize(cv2.imread(path), (32, 32))[..., ::-1]'
CROPPED = """np.asarray(Image.open(path).resize((36 * Image.open(path).width // min(Image.open(path).size),
        36 * Image.open(path).height // min(Image.open(path).size)), Image.BICUBIC))
    top, left = (round((side - 32) / 2) for side in pixels.shape[:2])
    pixels = pixels[top : top + 32, left : left + 32]"""
# As in the report that the project grew from: two images, in BGR, divided by 255 although the build does that too.
SIMILARITY = """\
import sys
import cv2
import numpy as np
from rknn.api import RKNN

rknn = RKNN()
rknn.config(mean_values=[[0] * 3] * 2, std_values=[[255] * 3] * 2, target_platform='rk3588')
rknn.load_onnx('model.onnx', inputs=['a', 'b'], input_size_list=[[1, 3, 32, 32]] * 2, outputs=['y'])
rknn.build(do_quantization=False)
rknn.init_runtime(target='rk3588', device_id='0123')
images = [cv2.resize(cv2.imread(path), (32, 32)) for path in sys.argv[1:3]]
print(rknn.inference(inputs=[np.float32(image[None]) / 255 for image in images]))
"""


def test_both_faults_of_a_script_with_two_images_are_proven_and_its_build_passes():
    save_convolution('model.onnx', ('a', 'b'))
    outcome = run_source(SIMILARITY, '--model-input', 'channel_order=rgb')
    assert (outcome.exit_code, outcome.causes()) == (1, {'input_normalized_twice', 'input_channel_order'})
    stages = [(stage['runtime'], stage['verdict']) for stage in outcome.report['stages']]
    assert stages == [('rknn-simulator', 'pass'), ('application', 'fail')]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ('fed', 'causes'),
    [
        ('image[None, ..., ::-1]', set()),
        ('image[None, ..., ::-1].transpose(0, 3, 1, 2)', {'input_layout'}),
        ('image[None, ..., ::-1].astype(np.int8)', {'input_dtype'}),
    ],
)
def test_arrays_are_read_as_the_runtime_reads_them(fed, causes):
    save_convolution('model.onnx', ('a', 'b'))
    outcome = run_source(edited(SIMILARITY, {'np.float32(image[None]) / 255': fed}), *STATED)
    assert (outcome.exit_code, outcome.causes()) == (int(bool(causes)), causes)


def test_wrong_settings_are_blamed_on_the_build_and_not_on_a_script_that_feeds_pixels():
    save_convolution('model.onnx', ('a', 'b'))
    changes = {'np.float32(image[None]) / 255': 'image[None, ..., ::-1]', '[[255] * 3]': '[[1] * 3]'}
    build, script = run_source(edited(SIMILARITY, changes), *STATED).report['stages']
    assert ([cause['id'] for cause in build['causes']], script['verdict']) == (['input_mean_std'], 'pass')


@pytest.mark.parametrize(
    ('changes', 'flags', 'exit_code', 'words'),
    [
        ({}, (), 3, 'Nothing says which mean and std'),
        ({'[..., ::-1]': ''}, STATED[:1] + STATED[2:], 3, 'It feeds BGR, and nothing says'),
        ({READ: f'np.rot90({READ})'}, STATED, 3, 'is none of the images that it has read'),
        ({READ: f'255 * ({READ} / 255) ** 0.6'}, (*STATED,), 3, 'in some unknown way'),
        ({READ: CROPPED}, STATED, 0, 'Only its input was checked'),
    ],
    ids=['nothing stated', 'colours unstated', 'turned', 'gamma', 'cropped with Pillow'],
)
def test_a_feed_passes_only_against_what_is_known(changes, flags, exit_code, words):
    save_convolution('model.onnx')
    outcome = run_source(edited(SESSION, changes), *flags)
    assert outcome.exit_code == exit_code
    assert words in outcome.stage['reason']


def test_a_stated_crop_convicts_a_stretch():
    save_convolution('model.onnx')
    assert run_source(SESSION, *STATED, 'resize=center_crop').causes() == {'app_resize'}


def test_a_graph_that_takes_nhwc_has_its_colours_checked():
    save_convolution('model.onnx', shape=(1, 32, 32, 3), channels_last=True)
    source = edited(SESSION, {'.transpose(2, 0, 1)': '', '[..., ::-1]': ''})
    assert run_source(source, *STATED).causes() == {'input_channel_order'}


def test_a_grey_input_has_its_scale_checked():
    save_convolution('model.onnx', shape=(1, 1, 32, 32))
    source = edited(SESSION, {READ: 'cv2.resize(cv2.imread(path, 0), (32, 32))[..., None]'})
    assert run_source(source, *STATED).exit_code == 0
    assert run_source(edited(source, {' / 255': ''}), *STATED).causes() == {'input_not_normalized'}


def test_a_second_model_keeps_the_run_from_a_pass_until_one_is_chosen():
    for name in ('model.onnx', 'other.onnx'):
        save_convolution(name)
    source = edited(SESSION, {"open('model.onnx', 'rb').read()": "'model.onnx'"})
    source += (
        "    onnxruntime.InferenceSession('other.onnx').run(None, {'x': np.float32([pixels.transpose(2, 0, 1)])})\n"
    )
    arguments = dict(arguments=FEW_IMAGES[:2])
    assert 'also uses other.onnx' in run_source(source, *STATED, **arguments).stage['reason']
    assert run_source(source, *STATED, '--model', 'other.onnx', **arguments).causes() == {'input_not_normalized'}
