"""The published models, and what each was trained on. None of them took part in choosing the default limits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.int8 import decoders as yolo
from benchmarks.published import decoders

_IMAGENET_MEAN, _IMAGENET_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
_ULTRALYTICS_8_4 = dict(is_cut=True, crashing_rules=('seperate_conv_rs_split',))


@dataclass(frozen=True)
class Model:
    """A model and its right settings.

    Attributes:
        source: The name of an ONNX file in the user's folder, or ``timm/NAME`` for a model on Hugging Face.
        size: The input's height and width.
        is_cut: Whether the build ends at the last convolutions and the host runs the rest, as int8 needs for YOLO.
        samples: ``photographs``, or rendered ``pages``, ``lines`` or ``turned lines`` of text.
        crashing_rules: The rules of the toolkit's optimiser that crash on the model unless it is cut.
    """

    source: str
    task: str
    size: tuple[int, int]
    model_input: dict[str, Any]
    decode: Callable | None = None
    is_cut: bool = False
    samples: str = 'photographs'
    crashing_rules: tuple[str, ...] = ()

    @property
    def is_on_hub(self) -> bool:
        return self.source.startswith('timm/')


def _stated(order: str, mean: float | list[float], std: float | list[float], resize: str) -> dict[str, Any]:
    mean, std = (values if isinstance(values, list) else [values] * 3 for values in (mean, std))
    return dict(channel_order=order, mean=mean, std=std, resize=resize)


def _detector(file: str, side: int, decode: Callable, stated: tuple = ('rgb', 0, 255), **more: Any) -> Model:
    return Model(file, 'detection', (side, side), _stated(*stated, 'letterbox'), partial(decode, side=side), **more)


def _timm(name: str, task: str) -> Model:
    return Model(f'timm/{name}', task, (224, 224), _stated('rgb', _IMAGENET_MEAN, _IMAGENET_STD, 'stretch'))


def _ocr(file: str, task: str, size: tuple[int, int], samples: str, **more: Any) -> Model:
    return Model(file, task, size, _stated('bgr', 127.5, 127.5, 'stretch'), samples=samples, **more)


# The order decides which mistake each model gets, so add new ones at the end.
MODELS = {
    'yolo-fastestv2': _detector('yolo-fastestv2.onnx', 352, decoders.fastest_v2, ('bgr', 0, 255)),
    'ultraface-slim': Model(
        'version-slim-320_without_postprocessing.onnx',
        'detection',
        (240, 320),
        _stated('rgb', 127, 128, 'stretch'),
        decoders.ultraface,
    ),
    'ppocr-direction': _ocr('ch_ppocr_mobile_v2.0_cls_infer.onnx', 'classification', (48, 192), 'turned lines'),
    'ppocr3-detection': _ocr('ch_PP-OCRv3_det_infer.onnx', 'segmentation', (160, 192), 'pages'),
    'yolov8n': _detector('yolov8n.onnx', 320, yolo.yolov8, **_ULTRALYTICS_8_4),
    'nanodet-m': _detector(
        'nanodet_m_320.onnx', 320, decoders.distributions, ('bgr', _IMAGENET_MEAN[::-1], _IMAGENET_STD[::-1])
    ),
    'picodet-s': _detector(
        'picodet_s_320_coco.onnx', 320, decoders.distributions, ('rgb', _IMAGENET_MEAN, _IMAGENET_STD)
    ),
    'resnet18-tv': _timm('resnet18.tv_in1k', 'classification'),
    'yolov8n-seg': _detector('yolov8n-seg.onnx', 320, partial(decoders.yolov8_boxes, classes=80), **_ULTRALYTICS_8_4),
    'ppocr3-recognition': _ocr(
        'ch_PP-OCRv3_rec_infer.onnx',
        'text',
        (48, 192),
        'lines',
        crashing_rules=('fuse_exmatmul_add_mul_exsoftmax13_exmatmul_to_sdpa',),
    ),
    'mobilenetv2': _timm('mobilenetv2_100.ra_in1k', 'classification'),
    'mobilenetv3-small': _timm('mobilenetv3_small_100.lamb_in1k', 'classification'),
    'resnet18-tv-features': _timm('resnet18.tv_in1k', 'embedding'),
    'mobilenetv2-features': _timm('mobilenetv2_100.ra_in1k', 'embedding'),
    'yolox-nano': _detector('yolox_nano.onnx', 416, yolo.yolox, ('bgr', 0, 1), is_cut=True),
    'efficientnet-b0': _timm('efficientnet_b0.ra_in1k', 'classification'),
    'resnet34': _timm('resnet34.a1_in1k', 'classification'),
    'scrfd-500m': _detector('scrfd_500m_kps.onnx', 640, decoders.scrfd, ('rgb', 127.5, 128)),
    'yolov5n': _detector('yolov5n.onnx', 640, yolo.yolov5, is_cut=True),
    'yolo26n': _detector('yolo26n.onnx', 640, yolo.yolo26, is_cut=True),
    'yolo11n-pose': _detector('yolo11n-pose.onnx', 640, partial(decoders.yolov8_boxes, classes=1), is_cut=True),
    'yolov8-lite-t': _detector('yolov8-lite-t.onnx', 640, decoders.yolov8_face),
    'scrfd-2.5g': _detector('scrfd_2.5g_kps.onnx', 640, decoders.scrfd, ('rgb', 127.5, 128)),
    'resnet50': _timm('resnet50.a1_in1k', 'classification'),
}
