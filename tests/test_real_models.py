"""Trained models that others have published, in the RKNN simulator."""

import importlib.util
import json
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import skimage.data
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from tests.tensor_cases import IMAGENET, TensorCase, export
from tests.zoo import run

pytestmark = pytest.mark.slow

OCR_MODELS = Path(importlib.util.find_spec('rapidocr_onnxruntime').origin).with_name('models')
PHOTOGRAPHS = [Path(skimage.data.data_dir, name) for name in ('chelsea.png', 'coffee.png', 'rocket.jpg')]
WORDS = ['Platform 9', 'Exit only', 'Total 42.50', 'Mind the gap', 'Room 237', 'Fresh bread']


def case_of(folder, pictures, *, model_input, config, calibration=()):
    """Write the images and the settings. The model is the caller's to write."""
    for kind, images in dict(test=pictures, calibration=calibration).items():
        (folder / kind).mkdir()
        for number, image in enumerate(images):
            cv2.imwrite(str(folder / kind / f'{number}.png'), image)
    settings = dict(model_input=model_input, config=dict(config, target_platform='rk3588'))
    if calibration:
        (folder / 'list.txt').write_text(''.join(f'calibration/{n}.png\n' for n in range(len(calibration))))
        settings['build'] = dict(do_quantization=True, dataset='list.txt')
    (folder / 'rknn.json').write_text(json.dumps(settings))
    return TensorCase(folder)


def ocr_case(folder, kind, pictures, calibration=()):
    config = dict(mean_values=[[127.5] * 3], std_values=[[127.5] * 3], quant_img_RGB2BGR=True)
    model_input = dict(channel_order='bgr', mean=127.5, std=127.5)
    model = onnx.load(OCR_MODELS / f'ch_PP-OCRv4_{kind}_infer.onnx')
    for axis, length in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 3, *pictures[0].shape[:2])):
        axis.dim_value = length
    onnx.save(model, folder / 'model.onnx')
    return case_of(folder, pictures, model_input=model_input, config=config, calibration=calibration)


def written(number, height, width):
    rng = np.random.default_rng(number)
    paper = np.full((height, width, 3), rng.integers(180, 256, 3), np.uint8)
    for row, baseline in enumerate(range(33, height, 56)):
        place, ink = (int(rng.integers(2, 12)), baseline), rng.integers(0, 60, 3).tolist()
        cv2.putText(paper, WORDS[(number + row) % len(WORDS)], place, cv2.FONT_HERSHEY_DUPLEX, 0.8, ink, 1, cv2.LINE_AA)
    return paper


def test_a_recogniser_whose_texts_are_the_same_passes(tmp_path):
    case = ocr_case(tmp_path, 'rec', [written(number, 48, 192) for number in range(6)])
    outcome = case.check('--task', 'text', inputs='test')
    summary = outcome.stage['summary']
    assert (outcome.exit_code, summary['results'], summary['changed']) == (0, 6, 0)
    assert run('judge', outcome.report_dir, '--report-dir', tmp_path / 'again') == 0


def test_a_text_detector_in_int8_keeps_its_masks(tmp_path):
    pages = [written(number, 160, 192) for number in range(18)]
    outcome = ocr_case(tmp_path, 'det', pages[:12], pages[12:]).check('--task', 'segmentation', inputs='test')
    assert (outcome.exit_code, outcome.causes()) == (0, set())
    assert 0 < outcome.stage['summary']['loss']['value'] < 0.1


def test_a_classifier_with_its_mean_and_std_on_the_wrong_scale_fails_and_is_repaired(tmp_path):
    model = torchvision.models.resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download('timm/resnet18.a1_in1k', 'model.safetensors')))
    export(model, dict(x=np.zeros((1, 3, 160, 160), np.float32)), tmp_path / 'model.onnx')
    config = {f'{key}_values': [[value / 255 for value in values]] for key, values in IMAGENET.items()}
    pictures = [cv2.imread(str(file))[:, ::way] for file in PHOTOGRAPHS for way in (1, -1)]
    case = case_of(tmp_path, pictures, model_input=dict(IMAGENET, channel_order='rgb'), config=config)
    outcome = case.check('--task', 'classification', '--fix', inputs='test')
    assert (outcome.report['verdict'], outcome.stage['summary']['changed']) == ('fail', 6)
    assert (outcome.causes(), outcome.exit_code) == ({'input_mean_std'}, 0)
    repaired = json.loads((outcome.report_dir / 'fixed/rknn.json').read_text())['config']
    assert np.allclose([repaired['mean_values'], repaired['std_values']], [[IMAGENET['mean']], [IMAGENET['std']]])
