"""Bare scripts that do a job without this package, and the pieces of this package that are timed alone.

Each runs in a process of its own: ``python -m benchmarks.speed.baselines NAME ARGUMENT ...``.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed.process import CPU_TIME


def _stop_idle_threads_from_spinning() -> None:
    """They would count as the bare loop's processor time, and flatter the check, whose threads never spin."""
    import onnxruntime

    stock = onnxruntime.SessionOptions

    def options() -> onnxruntime.SessionOptions:
        made = stock()
        made.add_session_config_entry('session.intra_op.allow_spinning', '0')
        return made

    onnxruntime.SessionOptions = options


def run_models(deploy_cfg: str, model_cfg: str, checkpoint: str, onnx_file: str, images: str, sides: str) -> None:
    """Load the backend model, and PyTorch's if ``sides`` is "both", and run them as mmdeploy's API does."""
    import torch
    from mmcv.transforms import Compose
    from mmdeploy.apis.utils import build_task_processor
    from mmdeploy.utils import load_config
    from mmengine.dataset import pseudo_collate

    if CPU_TIME in os.environ:
        _stop_idle_threads_from_spinning()
    configs = load_config(model_cfg, deploy_cfg)
    task = build_task_processor(*configs, 'cpu')
    models = [task.build_backend_model([onnx_file])]
    if sides == 'both':
        models.append(task.build_pytorch_model(checkpoint))
    pipeline = Compose([step for step in configs[0].test_pipeline if step.type != 'LoadAnnotations'])
    with torch.no_grad():
        for image in sorted(Path(images).iterdir()):
            for model in models:
                model.test_step(pseudo_collate([pipeline(dict(img_path=str(image), img_id=0))]))


def export_and_run(deploy_cfg: str, model_cfg: str, checkpoint: str, onnx_file: str, images: str) -> None:
    from mmdeploy.apis import torch2onnx
    from mmdeploy.apis.core.pipeline_manager import no_mp

    image, file = str(min(Path(images).iterdir())), Path(onnx_file)
    with no_mp():
        torch2onnx(image, str(file.parent), file.name, deploy_cfg, model_cfg, checkpoint, 'cpu')
    run_models(deploy_cfg, model_cfg, checkpoint, onnx_file, images, 'both')


def build_and_run(folder: str) -> None:
    """Build an int8 model with the toolkit alone, and run it and ONNX Runtime on the images."""
    import cv2
    import onnxruntime
    from rknn.api import RKNN

    model, settings = f'{folder}/model.onnx', json.loads(Path(folder, 'rknn.json').read_bytes())
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        toolkit, session = RKNN(), onnxruntime.InferenceSession(model)
        toolkit.config(**settings['config'])
        toolkit.load_onnx(model)
        toolkit.build(do_quantization=True, dataset=f'{folder}/list.txt')
        toolkit.export_rknn('model.rknn')
        toolkit.init_runtime()
        for file in Path(folder, 'test').iterdir():
            pixels = cv2.imread(str(file))[None]
            toolkit.inference([pixels])
            session.run(None, {'x': np.float32(pixels / 127.5 - 1).transpose(0, 3, 1, 2)})


def build_and_run_pairs(folder: str) -> None:
    """Build an fp16 model of two images with the toolkit alone, and run it and ONNX Runtime on the samples."""
    import onnxruntime
    from rknn.api import RKNN

    _stop_idle_threads_from_spinning()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        toolkit, session = RKNN(), onnxruntime.InferenceSession(f'{folder}/model.onnx', onnxruntime.SessionOptions())
        toolkit.config(**json.loads(Path(folder, 'rknn.json').read_bytes())['config'])
        toolkit.load_onnx(f'{folder}/model.onnx')
        toolkit.build(do_quantization=False)
        toolkit.export_rknn('model.rknn')
        toolkit.init_runtime()
        for file in Path(folder).glob('input_*.npz'):
            inputs = dict(np.load(file))
            toolkit.inference([np.rint(255 * array.transpose(0, 2, 3, 1)) for array in inputs.values()])
            session.run(None, inputs)


def trace_layers(deploy_cfg: str, model_cfg: str, checkpoint: str, onnx_file: str, image: str) -> None:
    """Trace as the explanation of a failure does, and print the seconds from loading the graph on."""
    from mmdeploy_parity.explain.trace.tracer import Tracer
    from mmdeploy_parity.models.checkpoint import load_model
    from mmdeploy_parity.models.deployment import Deployment
    from mmdeploy_parity.models.host import DeployedDetector
    from mmdeploy_parity.models.onnx import load_graph
    from mmdeploy_parity.models.preprocessing import Pipelines
    from mmdeploy_parity.models.rewritten import RewrittenModel
    from mmdeploy_parity.samples.images import ImageSample

    deployment = Deployment.load(deploy_cfg, model_cfg, checkpoint)
    rewritten = RewrittenModel(deployment, load_model(deployment).module)
    data = DeployedDetector(deployment, Pipelines()).preprocess(ImageSample(Path(image), 'image'))
    run = partial(rewritten.forward, data_samples=data['data_samples']), [data['inputs'].numpy()]
    start = time.perf_counter()
    with rewritten.active():
        tracer = Tracer(rewritten.model, load_graph(Path(onnx_file)), *run)
        tracer.add_sample(*run)
    if tracer.departures() or list(run[1][0].shape[2:]) != [480, 640]:
        sys.exit(f'A healthy model at 480x640 was expected: {[layer.module for layer in tracer.departures()]}')
    print(time.perf_counter() - start)


def scan_ranges(folder: str) -> None:
    """Print the seconds that it takes to find the first tensor that fp16 cannot hold."""
    from mmdeploy_parity.graph.parts import FixedGraph
    from mmdeploy_parity.models.onnx import load_graph
    from mmdeploy_parity.runtimes.rknn.explain.fp16 import scan

    start, sample = time.perf_counter(), list(np.load(Path(folder, 'input_0.npz')).values())
    if not scan(FixedGraph(load_graph(Path(folder, 'model.onnx')), sample), [sample]):
        sys.exit('No overflow was found.')
    print(time.perf_counter() - start)


def accuracy_analysis(folder: str) -> None:
    """Print the seconds of the toolkit's own analysis in the simulator, without the build that it needs."""
    from rknn.api import RKNN

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        toolkit = RKNN()
        toolkit.config(**json.loads(Path(folder, 'rknn.json').read_bytes())['config'])
        toolkit.load_onnx(str(Path(folder, 'model.onnx')))
        toolkit.build(do_quantization=False)
        inputs = [255 * array for array in np.load(Path(folder, 'input_0.npz')).values()]
        start = time.perf_counter()
        toolkit.accuracy_analysis(inputs=inputs, output_dir='snapshot', target=None)
        print(f'\n{time.perf_counter() - start}')


if __name__ == '__main__':
    globals()[sys.argv[1]](*sys.argv[2:])
