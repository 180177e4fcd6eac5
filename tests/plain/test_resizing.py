"""Each resize of ``model_input``, in the check, in the calling code and in ``infer.py``."""

import runpy

import cv2
import numpy as np
import PIL.Image
import pytest
from torchvision import transforms

from mmdeploy_parity.compare.measures.base import View
from mmdeploy_parity.programs.from_description import task_program
from mmdeploy_parity.programs.handout.interface import Interface
from mmdeploy_parity.programs.handout.script import Script
from mmdeploy_parity.programs.handout.snippet import resizing_code
from mmdeploy_parity.programs.model_input import ModelInput

SHAPES = [(75, 50), (41, 99), (2000, 4), (20, 20)]


def picture(shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def script_for(kind, feed, outputs, folder):
    program = task_program(kind, feed, outputs, View(input=(32, 48)))
    script = Script(program, Interface('x', [], None), folder / 'a', folder / 'a', [])
    (folder / 'infer.py').write_text(script.source(folder), encoding='utf-8')
    function = runpy.run_path(str(folder / 'infer.py'))[script.function]
    function.__globals__['load'] = lambda _: lambda pixels: outputs
    return function


@pytest.mark.parametrize('shape', SHAPES)
def test_a_centre_crop_is_torchvisions(shape):
    image = picture(shape)
    expected = transforms.CenterCrop(28)(transforms.Resize(32)(PIL.Image.fromarray(image)))
    feed = ModelInput(resize='center_crop', interpolation='Pillow_bilinear').resizing((28, 28))
    assert np.array_equal(feed.pixels(image), expected)


@pytest.mark.parametrize('interpolation', ['bilinear', 'area', 'pillow_bicubic'])
@pytest.mark.parametrize('resize', ['stretch', 'letterbox', 'letterbox_center', 'center_crop'])
def test_the_calling_code_and_the_script_make_the_pixels_that_were_checked(resize, interpolation, tmp_path):
    feed = ModelInput(resize=resize, interpolation=interpolation, pad_value=7).resizing((48, 32))
    prepare = script_for('classification', feed, [np.float32([[1, 2]])], tmp_path).__globals__['prepare']
    for image in map(picture, SHAPES):
        scope = dict(image=image, cv2=cv2, np=np, PIL=PIL)
        exec('\n'.join(resizing_code(feed)), scope)
        assert np.array_equal(scope['image'], feed.pixels(image))
        assert np.array_equal(prepare(image)[0], feed.pixels(image))
        assert np.array_equal(feed.tensor(image)[0].transpose(1, 2, 0), feed.pixels(image))


def test_maps_and_points_come_back_from_a_centred_letterbox(tmp_path):
    feed, image = ModelInput(resize='letterbox_center').resizing((48, 32)), picture((64, 64))
    maps = np.full((1, 2, 32, 48), -2.5, np.float32)
    maps[0, 0], maps[0, 1, 8:16, 8:24] = 0, 2.5
    labels = script_for('segmentation', feed, [maps], tmp_path)(image)
    assert (labels.shape, labels[17:31, :31].min(), np.count_nonzero(labels)) == ((64, 64), 1, 16 * 32)
    assert (script_for('segmentation', feed, [maps], tmp_path)(image, score_threshold=0.99) == -1).all()
    heat = np.zeros((1, 1, 16, 24), np.float32)
    heat[0, 0, 4, 10] = 0.8
    found = script_for('keypoints', feed, [heat], tmp_path)(image)
    np.testing.assert_allclose([*found['keypoints'][0], *found['scores']], [24, 16, 0.8], 1e-6)
    in_box = script_for('keypoints', feed, [heat], tmp_path)(image, [32, 0, 64, 32])
    np.testing.assert_allclose(in_box['keypoints'][0], [44, 8])
