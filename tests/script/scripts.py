"""Scripts as people write them, and `mmdeploy-parity run` on them in the current folder."""

import textwrap
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.zoo import FEW_IMAGES, Outcome, run

# A right script around the example's YOLO in ONNX Runtime, which spares the tests a build. They plant the mistakes.
DETECTOR = """\
import sys
import cv2
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession('model.onnx')

def detect(image):
    height, width = image.shape[:2]
    ratio = 192 / max(height, width)
    columns, rows = round(width * ratio), round(height * ratio)
    left, top = (192 - columns) // 2, (192 - rows) // 2
    canvas = np.full((192, 192, 3), 114, np.uint8)
    canvas[top : top + rows, left : left + columns] = cv2.resize(image, (columns, rows))
    tensor = np.float32(canvas[..., ::-1].transpose(2, 0, 1)[None] / 255)
    table = session.run(None, {'images': tensor})[0][0].T
    scores, labels = table[:, 4:].max(axis=1), table[:, 4:].argmax(axis=1)
    corners, sizes = table[:, :2] - table[:, 2:4] / 2, table[:, 2:4]
    kept = np.array(cv2.dnn.NMSBoxesBatched(np.c_[corners, sizes], scores, labels, 0.25, 0.45), int)
    boxes = (np.c_[corners, corners + sizes][kept] - [left, top] * 2) / ratio
    return boxes.astype(int).tolist()

def draw(image, boxes):
    for x1, y1, x2, y2 in boxes:
        cv2.rectangle(image, (x1, y1), (x2, y2), (0, 255, 0), 2)
        cv2.rectangle(image, (x1, y1 - 12), (x1 + 30, y1), (0, 255, 0), -1)

for path in sys.argv[1:]:
    image = cv2.imread(path)
    draw(image, detect(image))
"""
LOOP = DETECTOR[DETECTOR.index('for path in') :]


def edited(source, changes):
    for old, new in changes.items():
        assert old in source, old
        source = source.replace(old, new)
    return source


def line_of(source, words):
    return next(number for number, line in enumerate(source.splitlines(), 1) if words in line)


def run_script(*command, flags=()):
    return Outcome(run('run', *flags, '--', *command), Path('parity').absolute())


def run_source(source, *flags, arguments=FEW_IMAGES):
    Path('script.py').write_text(textwrap.dedent(source), encoding='utf-8')
    return run_script('script.py', *arguments, flags=flags)


def save_convolution(file, inputs=('x',), shape=(1, 3, 32, 32), *, channels_last=False):
    """Write a small model that responds to the scale and to the colours of each of its inputs."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for name in inputs:
        kernel = rng.normal(0, 0.3, (8, shape[3 if channels_last else 1], 3, 3)).astype(np.float32)
        weights.append(numpy_helper.from_array(kernel, f'{name}_kernel'))
        nodes.append(
            helper.make_node('Transpose', [name], [f'{name}_t'], perm=[0, 3, 1, 2] if channels_last else range(4))
        )
        nodes.append(helper.make_node('Conv', [f'{name}_t', f'{name}_kernel'], [f'{name}_map']))
    last = helper.make_node('Add', [f'{inputs[0]}_map', f'{inputs[-1]}_map'], ['y'])
    values = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in inputs]
    output = helper.make_tensor_value_info('y', onnx.TensorProto.FLOAT, (1, 8, 30, 30))
    graph = helper.make_graph([*nodes, last], 'convolution', values, [output], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid('', 13)], ir_version=7), file)
