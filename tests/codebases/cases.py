"""The zoo's models of other codebases, and changes to their configs."""

import subprocess
import sys

import cv2
import numpy as np
from mmengine import Config

from tests.zoo import ROOT, ZOO, Case


def case_of(model, deploy, checkpoint=None):
    return Case(ROOT / 'configs' / f'{deploy}.py', ZOO / model / 'model.py', checkpoint or ZOO / model / 'model.pth')


SEGMENTOR = case_of('segmentor', 'onnxruntime_segmentation')
HEATMAP = case_of('pose_heatmap', 'onnxruntime_pose')
SIMCC = case_of('pose_simcc', 'onnxruntime_pose_simcc')

KEYPOINTS = [ZOO / 'keypoints.json']
SCORES = {'codebase_config.with_argmax': False}
FLIP = {'model.test_cfg.flip_test': True}
APPS = ROOT / 'tests' / 'codebases' / 'apps.py'


def with_step(case, position, **changes):
    steps = Config.fromfile(case.model_cfg).to_dict()['test_dataloader']['dataset']['pipeline']
    steps[position].update(changes)
    return {'test_pipeline': steps, 'test_dataloader.dataset.pipeline': steps}


def with_codec(**changes):
    codec = {**Config.fromfile(HEATMAP.model_cfg).to_dict()['codec'], **changes}
    return {'codec': codec, 'model.head.decoder': codec}


def on_rknn(width, height, *, int8):
    backend = dict(
        type='rknn',
        input_size_list=[[3, height, width]],
        common_config=dict(target_platform='rk3588'),
        quantization_config=dict(do_quantization=int8, dataset=None),
    )
    return {'onnx_config.input_shape': [width, height], 'onnx_config.dynamic_axes': None, 'backend_config': backend}


def findings(stages):
    """Return each stage's verdict and proven causes. Nothing may be unexplained or merely suspected."""
    assert not any(stage['unexplained'] or stage['error'] for stage in stages)
    assert not any(cause['status'] == 'suspected' for stage in stages for cause in stage['causes'])
    return [(stage['verdict'], {one['id'] for one in stage['causes'] if one['status'] == 'proven'}) for stage in stages]


def metric(stage, name):
    return next(row['values'] for row in stage['metrics'] if row['name'] == name)


def script_check(stages):
    """Return what the report says of infer.py, after its path."""
    (text,) = (item['text'] for stage in stages for item in stage['attachments'] if item['title'] == 'infer.py')
    return text.partition('\n')[2] or text


def run_script(script, folder):
    """Return the lines that infer.py prints for an image of 2000 by 4."""
    cv2.imwrite(str(folder / 'sliver.png'), np.full((4, 2000, 3), 128, np.uint8))
    command = [sys.executable, script, folder / 'sliver.png', '--score-threshold=-100']
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
