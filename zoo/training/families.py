"""How each of mmdet's stock configs is shrunk and trained.

Widths, anchor sizes and the input size shrink. ``test_cfg``, the data preprocessor and the shape of the test
pipeline stay stock, since they are what a conversion gets wrong.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

from mmengine import ConfigDict


def resnet(model: ConfigDict) -> None:
    model.backbone.update(depth=18, base_channels=8, frozen_stages=-1, norm_eval=False, norm_cfg=dict(type='BN'))


def resnet_fpn(model: ConfigDict, width: int) -> None:
    resnet(model)
    model.neck.update(in_channels=[8, 16, 32, 64], out_channels=width)


def dense(model: ConfigDict, width: int = 32) -> None:
    resnet_fpn(model, width)
    model.bbox_head.update(in_channels=width, feat_channels=width, stacked_convs=1)


def retinanet(model: ConfigDict) -> None:
    dense(model)
    model.bbox_head.anchor_generator.octave_base_scale = 3


def retinanet_softmax(model: ConfigDict) -> None:
    retinanet(model)
    model.bbox_head.loss_cls = dict(type='CrossEntropyLoss', use_sigmoid=False)


def group_norm_head(model: ConfigDict) -> None:
    dense(model, 16)
    model.bbox_head.norm_cfg = dict(type='GN', num_groups=2)


def fcos(model: ConfigDict) -> None:
    group_norm_head(model)
    # The stock preprocessor leaves a range of 255, which suits only pretrained Caffe weights.
    model.data_preprocessor.std = [57.0, 57.0, 57.0]
    model.bbox_head.update(norm_on_bbox=True, centerness_on_reg=True, loss_bbox=dict(type='GIoULoss'))


def atss(model: ConfigDict) -> None:
    group_norm_head(model)
    model.bbox_head.anchor_generator.octave_base_scale = 4


def ssd(model: ConfigDict) -> None:
    model.backbone = dict(type='ResNet', out_indices=(2, 3))
    resnet(model)
    model.backbone.base_channels = 12
    channels = (48, 96, 32, 32, 32, 32)
    model.neck.update(in_channels=channels[:2], out_channels=channels)
    model.bbox_head.in_channels = channels
    model.bbox_head.anchor_generator.update(
        strides=[16, 32, 53, 80, 160, 160],
        min_sizes=[28, 50, 75, 101, 126, 152],
        max_sizes=[50, 75, 101, 126, 152, 160],
    )


def yolox(model: ConfigDict) -> None:
    model.data_preprocessor.batch_augments = None
    model.backbone.widen_factor = 0.125
    model.neck.update(in_channels=[32, 64, 128], out_channels=32)
    model.bbox_head.update(in_channels=32, feat_channels=32, stacked_convs=1)


def yolov3(model: ConfigDict) -> None:
    model.backbone = dict(type='ResNet', out_indices=(1, 2, 3))
    resnet(model)
    model.neck.update(in_channels=[64, 32, 16], out_channels=[8, 8, 8])
    model.bbox_head.update(in_channels=[8, 8, 8], out_channels=[24, 24, 24])
    model.bbox_head.anchor_generator.base_sizes = [
        [(64, 64), (80, 56), (56, 80)],
        [(44, 44), (56, 32), (32, 56)],
        [(24, 24), (36, 22), (22, 36)],
    ]


def rtmdet(model: ConfigDict) -> None:
    norm = dict(type='BN')
    model.backbone.update(widen_factor=0.125, norm_cfg=norm)
    model.neck.update(in_channels=[32, 64, 128], out_channels=32, norm_cfg=norm)
    model.bbox_head.update(in_channels=32, feat_channels=32, norm_cfg=norm)


def centernet(model: ConfigDict) -> None:
    resnet(model)
    model.backbone.out_indices = (2,)
    model.backbone.update(num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), base_channels=12)
    model.neck.update(in_channels=48, num_deconv_filters=(24, 16), num_deconv_kernels=(4, 4), use_dcn=False)
    model.bbox_head.update(in_channels=16, feat_channels=16)


def as_list(value: object) -> list:
    return value if isinstance(value, list) else [value]


def two_stage(model: ConfigDict, fc_width: int = 96, rois: int = 32) -> None:
    resnet_fpn(model, 16)
    model.rpn_head.update(in_channels=16, feat_channels=16)
    roi_head = model.roi_head
    roi_head.bbox_roi_extractor.out_channels = 16
    for head in as_list(roi_head.bbox_head):
        head.update(in_channels=16, fc_out_channels=fc_width)
    for stage in as_list(model.train_cfg.rcnn):
        stage.sampler.num = rois
    model.train_cfg.rpn_proposal.update(nms_pre=100, max_per_img=100)
    model.train_cfg.rpn.update(allowed_border=-1)
    model.train_cfg.rpn.sampler.num = 64
    if 'mask_head' in roi_head:
        roi_head.mask_roi_extractor.out_channels = 16
        roi_head.mask_head.update(in_channels=16, conv_out_channels=16, num_convs=1)


def cascade_mask_rcnn(model: ConfigDict) -> None:
    two_stage(model, fc_width=32, rois=24)


def faster_rcnn_hrnet(model: ConfigDict) -> None:
    two_stage(model)
    for key in ('depth', 'base_channels', 'frozen_stages'):
        model.backbone.pop(key)
    widths = (8, 16, 24, 32)
    model.backbone.extra.stage1.update(num_blocks=(1,), num_channels=(8,))
    for branches in (2, 3, 4):
        stage = model.backbone.extra[f'stage{branches}']
        stage.update(num_modules=1, num_blocks=(1,) * branches, num_channels=widths[:branches])
    model.neck.in_channels = list(widths)


class Family(NamedTuple):
    stock_config: str
    shrink: Callable[[ConfigDict], None]
    test_scale: tuple[int, int]
    steps: int
    batch_size: int
    learning_rate: float
    # The side of square training images. Without it they take test-like shapes, which train the top levels.
    train_side: int | None = None
    shape_sizes: tuple[int, int] = (20, 70)


RETINANET = 'retinanet/retinanet_r50_fpn_1x_coco.py'
WIDE = (224, 160)
FAMILIES = {
    'atss': Family('atss/atss_r50_fpn_1x_coco.py', atss, WIDE, 500, 4, 6e-3),
    'cascade_mask_rcnn': Family(
        'cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py', cascade_mask_rcnn, WIDE, 600, 3, 4e-3
    ),
    'centernet': Family(
        'centernet/centernet_r18_8xb16-crop512-140e_coco.py', centernet, WIDE, 700, 5, 8e-3, 160, (30, 100)
    ),
    'faster_rcnn_hrnet': Family('hrnet/faster-rcnn_hrnetv2p-w18-1x_coco.py', faster_rcnn_hrnet, WIDE, 650, 3, 4e-3),
    'fcos': Family('fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py', fcos, WIDE, 600, 4, 6e-3),
    'gfl': Family('gfl/gfl_r50_fpn_1x_coco.py', atss, WIDE, 500, 4, 6e-3),
    'mask_rcnn': Family('mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py', two_stage, WIDE, 600, 3, 4e-3),
    'retinanet': Family(RETINANET, retinanet, WIDE, 700, 4, 5e-3),
    'retinanet_softmax': Family(RETINANET, retinanet_softmax, WIDE, 700, 4, 5e-3),
    'rtmdet': Family('rtmdet/rtmdet_tiny_8xb32-300e_coco.py', rtmdet, (192, 192), 750, 5, 6e-3, 160, (20, 76)),
    'ssd': Family('ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py', ssd, (160, 160), 850, 6, 8e-3, 160, (20, 76)),
    'yolov3': Family('yolo/yolov3_d53_8xb8-320-273e_coco.py', yolov3, (192, 192), 900, 6, 1e-2, 128, (20, 66)),
    'yolox': Family('yolox/yolox_s_8xb8-300e_coco.py', yolox, (192, 192), 400, 6, 8e-3, 128, (20, 66)),
}
