"""Trials on the zoo's detectors. Each model's stock causes are accepted, so that only the planted fault is left."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from mmdeploy.core import FUNCTION_REWRITER
from mmdet.models import YOLOV3Neck
from mmdet.registry import MODELS as MODULES
from onnx import helper, numpy_helper

from benchmarks.score.trial import UNKNOWN_CAUSE, Trial, boxes_differ
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.host import DeployedDetector
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.models.preprocessing import Pipelines
from mmdeploy_parity.samples.images import ImageSample
from tests.zoo import EXPORT_IMAGE, IMAGES, ROOT, ZOO, Case, Outcome, scaled_pipeline

STOCK = {name: case for name, case in json.loads((ZOO / 'expected.json').read_text()).items() if name == case['model']}
MODELS = ('atss', 'faster_rcnn_hrnet', 'gfl', 'retinanet', 'rtmdet', 'ssd', 'yolov3', 'yolox')
_STOCK_PLACES = dict(rpn='rpn_head', cascade='mask_head', clamp='End2EndModel')
_IMAGES_PER_TRIAL = 5
_TEST, _NMS = 'model.test_cfg', 'codebase_config.post_processing'
_exports = tempfile.TemporaryDirectory()


def _case(model: str) -> Case:
    return Case.of(model, Path(STOCK[model]['deploy']).stem)


def _accepting(model: str, *more: str) -> list[str]:
    causes = [*STOCK[model]['causes'], *more]
    return ['--accept', *causes] if causes else []


def some_images(rng: np.random.Generator) -> list[Path]:
    return [EXPORT_IMAGE, *(IMAGES / f'{n:02d}.jpg' for n in rng.choice(range(1, 24), _IMAGES_PER_TRIAL - 1, False))]


@cache
def exported(model: str) -> Path:
    _case(model).deploy(Path(_exports.name, model), '--no-explain', images=[EXPORT_IMAGE])
    return Path(_exports.name, model, 'end2end.onnx')


def _check(model: str, graph: onnx.ModelProto, images: list[Path], folder: Path) -> Outcome:
    onnx.save(graph, folder / 'model.onnx')
    return _case(model).check([folder / 'model.onnx'], folder / 'report', *_accepting(model), images=images)


def _change_weights(graph: onnx.GraphProto, node: onnx.NodeProto, rng: np.random.Generator) -> None:
    weight = next(tensor for tensor in graph.initializer if tensor.name == node.input[1])
    values = numpy_helper.to_array(weight)
    noise = rng.normal(1, 10 ** rng.uniform(-1.7, -0.3), values.shape).astype(np.float32)
    weight.CopyFrom(numpy_helper.from_array(values * noise, weight.name))


def _change_operator(_: onnx.GraphProto, node: onnx.NodeProto, rng: np.random.Generator) -> None:
    if node.op_type == 'Resize':
        mode = next(attribute for attribute in node.attribute if attribute.name == 'mode')
        mode.s = b'nearest' if mode.s == b'linear' else b'linear'
    else:
        node.op_type = 'LeakyRelu' if node.op_type != 'LeakyRelu' else 'Elu'
        del node.attribute[:]
        node.attribute.append(helper.make_attribute('alpha', rng.uniform(0.05, 0.4)))


def _insert_after(graph: onnx.GraphProto, node: onnx.NodeProto, steps: Callable[[str, str], list]) -> None:
    position, result = list(graph.node).index(node), node.output[0]
    node.output[0] = f'{result}/before'
    for offset, added in enumerate(steps(node.output[0], result), 1):
        added.name = f'{node.name}/added_{offset}'.replace('/added', '_added')
        graph.node.insert(position + offset, added)


def _mix_batch(graph: onnx.GraphProto, node: onnx.NodeProto, _: np.random.Generator) -> None:
    def steps(source: str, result: str) -> list[onnx.NodeProto]:
        return [
            helper.make_node('ReduceMean', [source], ['mixed'], axes=[0]),
            helper.make_node('Mean', [source, 'mixed'], [result]),
        ]

    _insert_after(graph, node, steps)


def _batches_differ(model: str, graph: onnx.ModelProto, images: list[Path]) -> bool:
    """Run every image alone, and behind itself upside down."""
    engine, feed = OnnxEngine(graph), DeployedDetector(Deployment.load(*_case(model).arguments), Pipelines()).feed

    def last_image(*batch: np.ndarray) -> np.ndarray:
        dets, labels = engine([np.concatenate(batch)])
        return np.column_stack([dets[-1], labels[-1]])

    tensors = (feed(ImageSample(image, image.name)) for image in images)
    return boxes_differ((last_image(tensor), last_image(tensor[..., ::-1, :], tensor)) for tensor in tensors)


def _module_of(node: onnx.NodeProto) -> str:
    """Read a module's path off a node's name, such as /neck/fpn_convs.0/conv_1/Conv."""
    path: list[str] = []
    for scope in node.name.split('/')[1:-1]:
        path = [*path[:-1], scope] if path and scope.startswith(f'{path[-1]}.') else [*path, scope]
    return re.sub(r'_\d+$', '', '.'.join(path))


def _graph_faults(rng: np.random.Generator, repeats: int) -> Iterator[Trial]:
    kinds = [
        ('changed weights', 'checkpoint_mismatch', ('Conv',), _change_weights, 3),
        ('another activation', 'operator_mismatch', ('Relu', 'LeakyRelu', 'HardSigmoid'), _change_operator, 2),
        ('another Resize mode', 'operator_mismatch', ('Resize',), _change_operator, 1),
        ('batch crosstalk', 'batch_crosstalk', ('Conv',), _mix_batch, 1),
    ]
    for kind, cause, operators, plant, weight in kinds:
        for _ in range(weight * repeats):
            nodes: list[onnx.NodeProto] = []
            while not nodes:
                model = str(rng.choice(MODELS))
                graph = onnx.load(exported(model))
                # A head shares its layers among the levels, which makes a node's name no unique place.
                nodes = [
                    n for n in graph.graph.node if n.op_type in operators and n.name.startswith(('/backbone', '/neck'))
                ]
            node = nodes[rng.integers(len(nodes))]
            place = 'batch axis' if cause == 'batch_crosstalk' else _module_of(node)
            plant(graph.graph, node, rng)
            images = some_images(rng)
            matters = partial(_batches_differ, model, graph, images) if cause == 'batch_crosstalk' else None
            yield Trial(kind, partial(_check, model, graph, images), {cause: place}, matters=matters)


def _deploy(model: str, images: list[Path], model_cfg: dict, deploy_cfg: dict, folder: Path) -> Outcome:
    case = _case(model).changed(folder, model=model_cfg, deploy=deploy_cfg)
    return case.deploy(folder / 'work', *_accepting(model), images=images)


def _setting_faults(rng: np.random.Generator) -> Iterator[Trial]:
    def number(low: int, high: int) -> int:
        return int(rng.integers(low, high + 1))

    side = 32 * number(6, 7)
    fixed_shape = {'onnx_config.input_shape': [side, side], 'onnx_config.dynamic_axes': None}
    settings: list[tuple[str, tuple[str, ...], dict, dict]] = [
        ('per_class_cap', ('ssd', 'gfl', 'retinanet'), {}, {f'{_NMS}.max_output_boxes_per_class': number(1, 2)}),
        ('pre_top_k', ('ssd', 'rtmdet', 'yolox'), {}, {f'{_NMS}.pre_top_k': number(3, 9)}),
        ('keep_top_k', ('yolox',), {}, {f'{_NMS}.keep_top_k': number(2, 4)}),
        ('min_bbox_size_ignored', ('atss', 'rtmdet', 'yolov3'), {f'{_TEST}.min_bbox_size': number(45, 70)}, {}),
        ('score_thr_after_centerness', ('atss', 'fcos'), {f'{_TEST}.score_thr': rng.uniform(0.4, 0.55)}, {}),
        ('nms_pre_per_anchor', ('atss', 'fcos'), {f'{_TEST}.nms_pre': number(2, 6)}, {}),
        ('softmax_double_slice', ('ssd', 'retinanet_softmax'), {f'{_TEST}.nms_pre': number(2, 6)}, {}),
        (
            'class_agnostic_ignored',
            ('gfl', 'yolox'),
            {f'{_TEST}.nms.class_agnostic': True, f'{_TEST}.nms.iou_threshold': 0.02},
            {},
        ),
        ('yolov3_thresholds_ignored', ('yolov3',), {f'{_TEST}.conf_thr': rng.uniform(0.93, 0.98)}, {}),
        ('nms_options_ignored', ('ssd', 'gfl'), {f'{_TEST}.nms.max_num': number(1, 3)}, {}),
        ('nms_pre_ignored', ('rtmdet',), {f'{_TEST}.nms_pre': number(2, 6)}, {}),
        ('test_pipeline_differs', ('ssd',), {'test_pipeline': scaled_pipeline('ssd', (side, side))}, {}),
        ('keep_ratio_dropped', ('gfl', 'yolov3', 'yolox'), {}, fixed_shape),
        ('input_size_changed', ('ssd',), {}, fixed_shape),
    ]
    for cause, models, model_cfg, deploy_cfg in settings:
        run = partial(_deploy, str(rng.choice(models)), some_images(rng), model_cfg, deploy_cfg)
        place = 'test_pipeline' if deploy_cfg is fixed_shape or 'test_pipeline' in model_cfg else 'bbox_head'
        # A low nms_pre shows both ways in which the export counts it differently.
        yield Trial(
            'an ignored setting or a cap', run, {cause: place}, {'nms_pre_per_anchor'} if 'softmax' in cause else ()
        )


def scaled_neck(self: Any, inputs: Any) -> Any:
    context = FUNCTION_REWRITER.get_context()
    return tuple(level * context.gain for level in context.origin_func(self, inputs))


def _with_rewriter(model: str, target: str, gain: float, images: list[Path], folder: Path) -> Outcome:
    FUNCTION_REWRITER.register_rewriter(target, gain=gain)(scaled_neck)
    try:
        return _deploy(model, images, {}, {}, folder)
    finally:
        FUNCTION_REWRITER._registry.remove_record(scaled_neck)


@MODULES.register_module(force=True)
class SizeBoundNeck(YOLOV3Neck):
    """Turns a size into a Python number, which tracing then keeps as a constant."""

    def __init__(self, strength: float, **settings: Any):
        super().__init__(**settings)
        self.strength = strength

    def forward(self, features: Any) -> Any:
        return super().forward([level * (1 + self.strength * (int(features[0].shape[3]) - 24)) for level in features])


def _swapped_outputs(model: str) -> onnx.ModelProto:
    graph = onnx.load(exported(model))
    for node in graph.graph.node:
        node.output[:] = [{'dets': 'labels', 'labels': 'dets'}.get(name, name) for name in node.output]
    graph.graph.output[0].name, graph.graph.output[1].name = 'labels', 'dets'
    return graph


def _stock(model: str, folder: Path) -> Outcome:
    return _case(model).check([exported(model)], folder / 'report')


def faults(rng: np.random.Generator, repeats: int) -> Iterator[Trial]:
    yield from _graph_faults(rng, repeats)
    yield from _setting_faults(rng)
    for model, case in STOCK.items():
        if case['causes']:
            places = {cause: _STOCK_PLACES.get(cause.partition('_')[0], 'bbox_head') for cause in case['causes']}
            yield Trial("stock mmdeploy's own", partial(_stock, model), places)
    model = str(rng.choice(['ssd', 'yolov3', 'yolox']))
    swapped = partial(_check, model, _swapped_outputs(model), some_images(rng))
    yield Trial('swapped outputs', swapped, {'output_order': 'bbox_head'})
    neck = {'model.neck.type': 'SizeBoundNeck', 'model.neck.strength': rng.uniform(0.005, 0.02)}
    yield Trial(
        'a traced size', partial(_deploy, 'yolov3', some_images(rng), neck, {}), {'traced_shape_constant': 'neck'}
    )
    for model, neck in (('retinanet', 'fpn.FPN'), ('yolox', 'yolox_pafpn.YOLOXPAFPN'), ('ssd', 'ssd_neck.SSDNeck')):
        target = f'mmdet.models.necks.{neck}.forward'
        run = partial(_with_rewriter, model, target, rng.uniform(1.02, 1.3), some_images(rng))
        yield Trial('an unknown rewriter', run, {UNKNOWN_CAUSE: target})


def _on_rknn(model: str, precision: str, folder: Path) -> Outcome:
    case = Case(ROOT / 'configs' / f'rknn_{precision}_{model}.py', ZOO / model / 'model.py', ZOO / model / 'model.pth')
    case = case.changed(folder, deploy={'onnx_config.input_shape': [192, 192]})
    calibration = ['--quant-image-dir', ZOO / 'calibration'] if precision == 'int8' else []
    return case.deploy(folder / 'work', '--accept', 'keep_ratio_dropped', *calibration)


def healthy(rng: np.random.Generator) -> Iterator[Trial]:
    for model in STOCK:
        yield Trial('healthy detector', partial(_check, model, onnx.load(exported(model)), some_images(rng)))
    for model, precision in (('rtmdet', 'fp16'), ('yolox', 'fp16'), ('yolov3', 'int8'), ('retinanet', 'int8')):
        yield Trial('healthy detector', partial(_on_rknn, model, precision))
