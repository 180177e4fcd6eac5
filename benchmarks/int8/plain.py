"""Build and run one model with the toolkit alone: ``python -m benchmarks.int8.plain CASE METHOD RESULT.json``.

METHOD is one of the toolkit's options, or the path of a convert.py. Nothing of the product is imported.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
from rknn.api import RKNN

from benchmarks.int8 import counts, decoders

_LETTERBOX_GREY = 114


def build_with_option(folder: Path, settings: dict[str, Any], option: str) -> RKNN:
    algorithm = option if option in ('kl_divergence', 'mmse') else 'normal'
    rknn = RKNN()
    rknn.config(**settings['config'], quantized_algorithm=algorithm)
    rknn.load_onnx(str(folder / 'model.onnx'))
    dataset = str(folder / settings['build']['dataset'])
    if rknn.build(do_quantization=option != 'fp16', dataset=dataset, auto_hybrid=option == 'auto_hybrid'):
        sys.exit(f'The toolkit cannot build {folder.name} with {option}.')
    return rknn


def pixels(image: np.ndarray, height: int, width: int, stated: dict[str, Any]) -> np.ndarray:
    """Return a BGR image as the model takes it, in NHWC."""
    image = image if stated['channel_order'] == 'bgr' else image[..., ::-1]
    if stated.get('resize') != 'letterbox':
        return cv2.resize(image, (width, height))[None]
    scale = min(height / image.shape[0], width / image.shape[1])
    resized = cv2.resize(image, (round(image.shape[1] * scale), round(image.shape[0] * scale)))
    canvas = np.full((1, height, width, 3), _LETTERBOX_GREY, np.uint8)
    canvas[0, : resized.shape[0], : resized.shape[1]] = resized
    return canvas


def measure(folder: Path, method: str) -> dict[str, float]:
    case, settings = (json.loads((folder / name).read_bytes()) for name in ('case.json', 'rknn.json'))
    stated, files = settings['model_input'], sorted((folder / case['inputs']).iterdir())
    session = onnxruntime.InferenceSession(str(folder / 'model.onnx'))
    (port,) = session.get_inputs()
    images = [cv2.imread(str(file)) for file in files]
    fed = [pixels(image, *port.shape[2:], stated) for image in images]

    def read(outputs: list[np.ndarray], image: np.ndarray) -> Any:
        return getattr(decoders, case['decode'])(outputs, image.shape[:2]) if 'decode' in case else outputs[0]

    rknn = runpy.run_path(method)['build']() if method.endswith('.py') else build_with_option(folder, settings, method)
    rknn.init_runtime()
    found = [read(rknn.inference([array], data_format='nhwc'), image) for array, image in zip(fed, images)]
    seconds = time.process_time()
    inputs = (np.float32((array - np.float32(stated['mean'])) / stated['std']).transpose(0, 3, 1, 2) for array in fed)
    expected = [read(session.run(None, {port.name: array}), image) for array, image in zip(inputs, images)]
    count = dict(detection=counts.detections, classification=counts.classes, text=counts.texts)[case['task']]
    result = dict(count(expected, found), cpu_seconds=seconds)
    if 'annotations' in case:
        result['ap'] = counts.average_precision(folder / case['annotations'], files, found)
        result['onnx_ap'] = counts.average_precision(folder / case['annotations'], files, expected)
    return result


if __name__ == '__main__':
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # The toolkit litters.
        Path(sys.argv[3]).write_text(json.dumps(measure(Path(sys.argv[1]), sys.argv[2])), encoding='utf-8')
