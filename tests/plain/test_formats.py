"""Each of YOLO's formats is recognised and read, and what is unclear is refused."""

import runpy

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from scipy.special import logit

from mmdeploy_parity.drivers.plain.options import PlainOptions
from mmdeploy_parity.drivers.plain.yolo import Yolo
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.programs.handout.interface import Interface
from mmdeploy_parity.programs.handout.script import Script
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.programs.yolo.observation import Metadata
from mmdeploy_parity.programs.yolo.scale import InputScale
from tests.plain import formats
from tests.plain.formats import BOXES, FORMATS, HEIGHT, LABELS, NAMES, POINTS, SCORES, WIDTH

# Half of this image's size fits the input, with 2 px of padding at the left.
IMAGE = (2 * WIDTH - 8, 2 * HEIGHT)
FEED = ModelInput(resize='letterbox_center').resizing((WIDTH, HEIGHT))


def recognised(outputs, metadata=None, **options):
    rows = [[np.zeros((1, 3, HEIGHT, WIDTH), np.float32)]]
    arrays = [output.astype(np.float32) for output in outputs]
    return Yolo.from_arrays(lambda _: arrays, rows, Metadata(metadata or {}), PlainOptions('detection', **options))


@pytest.mark.parametrize('metadata', [{}, NAMES], ids=['bare', 'named'])
@pytest.mark.parametrize('name', FORMATS)
def test_a_format_gives_the_objects_in_the_image(name, metadata):
    family, outputs = FORMATS[name]
    yolo = recognised(outputs, metadata)
    found = yolo.program(FEED).detect(outputs, IMAGE)
    assert (yolo.layout.family, found.labels.tolist()) == (family, LABELS)
    np.testing.assert_allclose(found.boxes, (BOXES - [2, 0, 2, 0]) * 2, atol=0.01)
    np.testing.assert_allclose(found.scores, SCORES, atol=1e-4)
    assert (found.masks is not None, found.keypoints is not None) == ('seg' in name, 'pose' in name)
    if 'pose' in name:
        np.testing.assert_allclose(found.keypoints, (POINTS - [2, 0, 0]) * [2, 2, 1], atol=0.01)
    if 'seg' in name:
        upper_parts = (BOXES[:, 2] - BOXES[:, 0]) * (np.minimum(BOXES[:, 3], HEIGHT / 2) - BOXES[:, 1]) * 4
        assert [mask.area for mask in found.masks] == upper_parts.tolist()


@pytest.mark.parametrize('name', FORMATS)
def test_the_script_gives_the_same_from_an_array_and_survives_a_sliver(name, tmp_path):
    outputs = FORMATS[name][1]
    program, file = recognised(outputs).program(FEED), tmp_path / 'infer.py'
    script = Script(program, Interface('x', [], (WIDTH, HEIGHT), clip='image'), tmp_path / 'a', tmp_path / 'a', [])
    file.write_text(script.source(tmp_path), encoding='utf-8')
    detect = runpy.run_path(str(file))['detect']
    detect.__globals__['load'] = lambda _: lambda pixels: outputs
    found, expected = detect(np.zeros((*IMAGE[::-1], 3), np.uint8)), program.detect(outputs, IMAGE)
    np.testing.assert_allclose(found['boxes'], expected.boxes, atol=0.01)
    assert [mask.sum() for mask in found.get('masks', ())] == [mask.area for mask in expected.masks or ()]
    assert np.array_equal(found.get('keypoints'), expected.keypoints)
    assert len(detect(np.zeros((2000, 4), np.uint8), score_threshold=0.75)['scores']) == 2


def test_a_table_that_may_have_objectness_or_one_more_class_is_asked_about():
    outputs = [formats.table(lambda v: [v.centres, v.sizes, v.objectness, v.classes])]
    with pytest.raises(InputError, match=r'several ways.*--decode yolov8.*--decode yolov5.*--decode yolox'):
        recognised(outputs)
    assert recognised(outputs, decode='YOLOX').program(FEED).detect(outputs, IMAGE).labels.tolist() == LABELS


@pytest.mark.parametrize(
    ('outputs', 'metadata'),
    [
        (
            formats.split(lambda v: np.hstack([formats.joined(v), v.points / 50 - 1])),
            dict(task='pose', kpt_shape='[2, 3]'),
        ),
        (formats.split(lambda v: np.hstack([formats.joined(v), v.points[:, :4] / 50 - 1])), {}),
        ([formats.table(lambda v: [v.centres, v.sizes, logit(v.scores)]).transpose(0, 2, 1)], NAMES),
        ([formats.table(lambda v: [v.centres, v.sizes, v.scores, v.weights[:, :1]]).transpose(0, 2, 1)], {}),
        ([formats.v8()], dict(task='obb')),
        ([formats.v8()], dict(names="{0: 'face'}")),
        ([np.random.default_rng(0).random((1, 8, 252))], {}),
        ([np.zeros((1, 1000))], {}),
    ],
    ids=['landmarks', 'bare landmarks', 'logits', 'angle', 'rotated', 'other classes', 'noise', 'classifier'],
)
def test_what_fits_no_format_is_refused_with_the_choices(outputs, metadata):
    with pytest.raises(InputError, match=r'fit none.*yolov5, yolov8.*FILE\.py:FUNCTION'):
        recognised(outputs, metadata)


def test_a_name_that_the_outputs_deny_is_refused():
    with pytest.raises(InputError, match=r'not those of yolov5\. They fit --decode yolox'):
        recognised(FORMATS['x'][1], decode='yolov5')
    with pytest.raises(InputError, match="Did you mean 'yolov8'"):
        PlainOptions('detection', 'yolv8')


def test_anchors_come_from_numbers_or_from_a_file_as_windows_saves_it(tmp_path):
    outputs, halved = FORMATS['v5 split'][1], formats.ANCHORS / 2
    (tmp_path / 'anchors.txt').write_text('\r\n'.join(map(str, halved.ravel())), encoding='utf-16')
    for anchors in (halved, ', '.join(map(str, halved.ravel())), str(tmp_path / 'anchors.txt')):
        yolo = recognised(outputs, anchors=anchors)
        boxes = yolo.program(FEED).detect(outputs, IMAGE).boxes
        np.testing.assert_allclose(boxes[:, 2:] - boxes[:, :2], BOXES[:, 2:] - BOXES[:, :2], atol=0.01)
        assert 'anchors' not in yolo.assumptions(114)
    assert 'anchors for COCO' in recognised(outputs).assumptions(114)
    with pytest.raises(InputError, match='Give --anchors 18 numbers'):
        recognised(outputs, anchors='1,2,3')


def stem(gain, divisor=None):
    weights = [numpy_helper.from_array(np.full((4, 3, 1, 1), gain, np.float32), 'w')]
    weights.append(numpy_helper.from_array(np.float32(divisor or 1), 'd'))
    nodes = [helper.make_node('Div' if divisor else 'Identity', ['x', 'd'][: 1 + bool(divisor)], ['in'])]
    nodes.append(helper.make_node('Conv', ['in', 'w'], ['y']))
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in 'xy')
    model = helper.make_model(helper.make_graph(nodes, '', *ends, weights), opset_imports=[helper.make_opsetid('', 13)])
    return InputScale(model, np.random.default_rng(0).integers(0, 256, (1, 3, 16, 16)))


def test_the_first_convolution_confirms_or_denies_a_conventions_scale():
    assert (stem(5).std_for('A', 255), stem(5 / 255).std_for('A', 1), stem(5, 255).std_for('A', 255)) == (255, 1, 1)
    for gain, std in ((5, 1), (5 / 255, 255)):
        with pytest.raises(InputError, match='--model-input: std=255'):
            stem(gain).std_for('A', std)
