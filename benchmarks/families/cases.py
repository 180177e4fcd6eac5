"""The detector families that mmdeploy and mmyolo list for ONNX Runtime or RKNN, each with its deploy config."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.families.stock import Stock


class Case(NamedTuple):
    """One conversion.

    Attributes:
        model: Its name. A detector has that name in ``zoo/training/families.py``.
        config: ``OWNER:PATH``, a path under the deploy configs of mmdeploy, of mmyolo or of this project.
        size: For a static config, the input's width and height. The configs' own suit full-size models.
        stock: What any other model than a detector is made from.
        one_proportion: Whether its images all have the same proportions, as those of one camera do.
    """

    family: str
    model: str
    config: str
    size: tuple[int, int] | None = None
    stock: Stock | None = None
    one_proportion: bool = False

    @property
    def is_rknn(self) -> bool:
        return 'rknn' in self.config

    @property
    def name(self) -> str:
        return f'{self.model}_{"rknn" if self.is_rknn else "ort"}{"_4x3" if self.one_proportion else ""}'

    @property
    def runtime(self) -> str:
        return ('RKNN fp16' if self.is_rknn else 'ONNX Runtime') + (', 4:3 images' if self.one_proportion else '')


_BOXES = 'mmdeploy:mmdet/detection/detection_onnxruntime_dynamic.py'
_MASKS = 'mmdeploy:mmdet/instance-seg/instance-seg_onnxruntime_dynamic.py'
_RTMDET_INS = 'mmdeploy:mmdet/instance-seg/instance-seg_rtmdet-ins_onnxruntime_static-640x640.py'
_PANOPTIC_FPN = 'mmdeploy:mmdet/panoptic-seg/panoptic-seg_panoptic-fpn_onnxruntime_dynamic.py'
_MASKFORMER = 'mmdeploy:mmdet/panoptic-seg/panoptic-seg_maskformer_onnxruntime_dynamic.py'
_RKNN = 'mmdeploy:mmdet/detection/detection_rknn-fp16_static-320x320.py'
_YOLO = 'mmyolo:detection_onnxruntime_dynamic.py'
_YOLO_RKNN = 'mmyolo:detection_rknn-fp16_static-320x320.py'

DETECTION = [
    Case('ATSS', 'atss', _BOXES),
    Case('Cascade Mask R-CNN', 'cascade_mask_rcnn', _MASKS),
    Case('Cascade R-CNN', 'cascade_rcnn', _BOXES),
    Case('CenterNet', 'centernet', _BOXES),
    Case('CondInst', 'condinst', _MASKS),
    Case('Conditional DETR', 'conditional_detr', _BOXES),
    Case('DAB-DETR', 'dab_detr', _BOXES),
    Case('Deformable DETR', 'deformable_detr', _BOXES),
    Case('DETR', 'detr', _BOXES),
    Case('DINO', 'dino', _BOXES),
    Case('Faster R-CNN', 'faster_rcnn_hrnet', _BOXES),
    Case('Faster R-CNN + DCN', 'faster_rcnn_dcn', _BOXES),
    Case('FCOS', 'fcos', _BOXES),
    Case('FoveaBox', 'fovea', _BOXES),
    Case('FSAF', 'fsaf', _BOXES),
    Case('GFL', 'gfl', _BOXES),
    Case('HTC', 'htc', _MASKS),
    Case('Mask R-CNN', 'mask_rcnn', _MASKS),
    Case('Mask R-CNN, Swin', 'swin', _MASKS),
    Case('Mask2Former', 'mask2former', _MASKFORMER),
    Case('MaskFormer', 'maskformer', _MASKFORMER),
    Case('Panoptic FPN', 'panoptic_fpn', _PANOPTIC_FPN),
    Case('RepPoints', 'reppoints', _BOXES),
    Case('RetinaNet', 'retinanet', _BOXES),
    Case('RTMDet', 'rtmdet', _BOXES),
    Case('RTMDet-Ins', 'rtmdet_ins', _RTMDET_INS),
    Case('SOLO', 'solo', _MASKS),
    Case('SOLOv2', 'solov2', _MASKS),
    Case('SSD', 'ssd', _BOXES),
    Case('VFNet', 'vfnet', _BOXES),
    Case('YOLOv3', 'yolov3', _BOXES),
    Case('YOLOX', 'yolox', _BOXES),
    Case('mmyolo RTMDet', 'mmyolo_rtmdet', _YOLO),
    Case('mmyolo YOLOv5', 'yolov5', _YOLO),
    Case('mmyolo YOLOv6', 'yolov6', _YOLO),
    Case('mmyolo YOLOv8', 'yolov8', _YOLO),
    Case('mmyolo YOLOX', 'mmyolo_yolox', _YOLO),
    Case('FSAF', 'fsaf', _RKNN, (224, 224)),
    Case('RetinaNet', 'retinanet', _RKNN, (224, 224)),
    Case('SSD', 'ssd', _RKNN, (160, 160)),
    # mmdeploy's config has the partitions of these three only as comments.
    Case('RTMDet', 'rtmdet', 'ours:rknn_fp16_rtmdet.py', (192, 192)),
    Case('YOLOv3', 'yolov3', 'ours:rknn_fp16_yolov3.py', (192, 192)),
    Case('YOLOX', 'yolox', 'ours:rknn_fp16_yolox.py', (192, 192)),
    Case('mmyolo YOLOv5', 'yolov5', _YOLO_RKNN, (192, 192)),
    Case('mmyolo YOLOv8', 'yolov8', _YOLO_RKNN, (192, 192)),
]
