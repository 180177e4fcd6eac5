"""How each of mmdet's and mmyolo's stock configs is shrunk and trained.

Widths, anchor sizes and the input size shrink. ``test_cfg``, the data preprocessor and the shape of the test
pipeline stay stock, since they are what a conversion gets wrong.
"""

from __future__ import annotations

import copy
import math
from typing import Callable, NamedTuple

from mmengine import ConfigDict
from scenes import CLASSES

GROUP_NORM = dict(type='GN', num_groups=2)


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
    model.bbox_head.norm_cfg = GROUP_NORM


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
        for head in as_list(roi_head.mask_head):
            head.update(in_channels=16, conv_out_channels=16, num_convs=1)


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


def faster_rcnn_dcn(model: ConfigDict) -> None:
    two_stage(model)
    # Only the bottleneck block has a deformable form.
    model.backbone.update(depth=50, base_channels=4, stage_with_dcn=(False, False, False, True))
    model.neck.in_channels = [16, 32, 64, 128]


def htc(model: ConfigDict) -> None:
    cascade_mask_rcnn(model)
    model.roi_head.semantic_roi_extractor.out_channels = 16
    model.roi_head.semantic_head.update(in_channels=16, conv_out_channels=16, num_convs=1)
    # This head knows only the shapes, so the background and the padding are ignored.
    model.roi_head.semantic_head.loss_seg.ignore_index = model.data_preprocessor.seg_pad_value = len(CLASSES)


def swin(model: ConfigDict) -> None:
    backbone = copy.deepcopy(model.backbone)
    two_stage(model)
    backbone.update(embed_dims=8, depths=[2, 2, 1, 1], num_heads=[1, 1, 2, 2], mlp_ratio=2, drop_path_rate=0.0)
    model.backbone = backbone


def panoptic_fpn(model: ConfigDict) -> None:
    two_stage(model)
    model.semantic_head.update(in_channels=16, inner_channels=16, norm_cfg=GROUP_NORM)


def fovea(model: ConfigDict) -> None:
    dense(model)
    model.bbox_head.sigma = 0.6


def reppoints(model: ConfigDict) -> None:
    dense(model, 16)
    model.bbox_head.point_feat_channels = 16


def rtmdet_ins(model: ConfigDict) -> None:
    rtmdet(model)
    model.bbox_head.stacked_convs = 1


def condinst(model: ConfigDict) -> None:
    group_norm_head(model)
    model.mask_head.max_masks_to_train = 16
    model.mask_head.mask_feature_head.update(in_channels=16, feat_channels=16, num_stacked_convs=1)


def solo(model: ConfigDict) -> None:
    resnet_fpn(model, 16)
    head = model.mask_head
    head.update(in_channels=16, feat_channels=16, stacked_convs=2, norm_cfg=GROUP_NORM, num_grids=[12, 10, 8, 6, 4])
    head.scale_ranges = ((1, 32), (24, 56), (48, 96), (96, 192), (192, 512))
    if 'mask_feature_head' in head:
        head.mask_feature_head.update(feat_channels=16, out_channels=16, norm_cfg=GROUP_NORM)


def set_everywhere(node: object, **values: object) -> None:
    """Replace the value of each of these keys, wherever a config has it."""
    if isinstance(node, dict):
        node.update({key: value for key, value in values.items() if key in node})
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, (list, tuple)) else ():
        set_everywhere(child, **values)


def transformer(model: ConfigDict, width: int) -> None:
    resnet(model)
    set_everywhere(model, embed_dims=width, num_feats=width // 2, feedforward_channels=64, num_layers=1)
    set_everywhere(model, dropout=0.0, ffn_drop=0.0, attn_drop=0.0, num_queries=10, num_dn_queries=10)


def detr(model: ConfigDict, width: int = 32) -> None:
    kept_share = model.test_cfg.max_per_img / model.num_queries
    transformer(model, width)
    model.neck.update(in_channels=[8 * 2**stage for stage in model.backbone.out_indices], out_channels=width)
    model.decoder.num_layers = 2
    model.bbox_head.embed_dims = width
    model.test_cfg.max_per_img = math.ceil(kept_share * model.num_queries)
    set_everywhere(model, num_groups=2)


def wide_detr(model: ConfigDict) -> None:
    # These decoders encode positions in 256 channels, whatever the config says.
    detr(model, 256)


def maskformer(model: ConfigDict) -> None:
    transformer(model, 32)
    model.data_preprocessor.batch_augments = None
    model.panoptic_head.update(in_channels=[8, 16, 32, 64], feat_channels=32, out_channels=32)
    set_everywhere(model, num_groups=2, num_points=4, max_per_image=10)
    if 'num_points' in model.train_cfg:
        model.train_cfg.num_points = 512


def mmyolo(model: ConfigDict, widen_factor: float = 0.0625) -> None:
    set_everywhere(model, widen_factor=widen_factor, deepen_factor=0.1, stacked_convs=1, batch_augments=None)


def yolov5(model: ConfigDict) -> None:
    mmyolo(model)
    head = model.bbox_head
    head.prior_generator.base_sizes = [
        [(24, 24), (36, 22), (22, 36)],
        [(44, 44), (56, 32), (32, 56)],
        [(64, 64), (80, 56), (56, 80)],
    ]
    head.loss_bbox.loss_weight = 0.2


def yolov6(model: ConfigDict) -> None:
    mmyolo(model)
    model.train_cfg.initial_epoch = 0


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
    package: str = 'mmdet'


def mmyolo_family(stock_config: str, shrink: Callable[[ConfigDict], None], steps: int) -> Family:
    return Family(stock_config, shrink, SQUARE, steps, 6, 1e-2, 128, SMALL, 'mmyolo')


RETINANET = 'retinanet/retinanet_r50_fpn_1x_coco.py'
WIDE = (224, 160)
SQUARE = (192, 192)
SMALL = (20, 66)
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
    'cascade_rcnn': Family('cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py', cascade_mask_rcnn, WIDE, 300, 3, 5e-3),
    'condinst': Family('condinst/condinst_r50_fpn_ms-poly-90k_coco_instance.py', condinst, WIDE, 350, 3, 6e-3),
    'conditional_detr': Family('conditional_detr/conditional-detr_r50_8xb2-50e_coco.py', wide_detr, WIDE, 200, 3, 1e-3),
    'dab_detr': Family('dab_detr/dab-detr_r50_8xb2-50e_coco.py', detr, WIDE, 250, 3, 2e-3),
    'deformable_detr': Family('deformable_detr/deformable-detr_r50_16xb2-50e_coco.py', detr, WIDE, 200, 3, 2e-3),
    'detr': Family('detr/detr_r50_8xb2-150e_coco.py', detr, WIDE, 250, 3, 2e-3),
    'dino': Family('dino/dino-4scale_r50_8xb2-12e_coco.py', wide_detr, WIDE, 150, 2, 1e-3, 128),
    'faster_rcnn_dcn': Family('dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py', faster_rcnn_dcn, WIDE, 250, 2, 5e-3),
    'fovea': Family('foveabox/fovea_r50_fpn_4xb4-1x_coco.py', fovea, WIDE, 300, 4, 6e-3),
    'fsaf': Family('fsaf/fsaf_r50_fpn_1x_coco.py', dense, WIDE, 300, 4, 6e-3),
    'htc': Family('htc/htc_r50_fpn_1x_coco.py', htc, WIDE, 250, 2, 5e-3),
    'mask2former': Family(
        'mask2former/mask2former_r50_8xb2-lsj-50e_coco-panoptic.py', maskformer, WIDE, 250, 2, 3e-3, 128
    ),
    'maskformer': Family('maskformer/maskformer_r50_ms-16xb1-75e_coco.py', maskformer, WIDE, 250, 2, 3e-3, 128),
    'panoptic_fpn': Family('panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py', panoptic_fpn, WIDE, 300, 2, 5e-3),
    'reppoints': Family('reppoints/reppoints-moment_r50_fpn_1x_coco.py', reppoints, WIDE, 250, 3, 6e-3),
    'rtmdet_ins': Family('rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py', rtmdet_ins, SQUARE, 350, 4, 8e-3, 128, SMALL),
    'solo': Family('solo/solo_r50_fpn_1x_coco.py', solo, WIDE, 350, 3, 8e-3),
    'solov2': Family('solov2/solov2_r50_fpn_1x_coco.py', solo, WIDE, 350, 3, 8e-3),
    'swin': Family('swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py', swin, WIDE, 300, 2, 4e-3),
    'vfnet': Family('vfnet/vfnet_r50_fpn_1x_coco.py', group_norm_head, WIDE, 250, 3, 6e-3),
    'mmyolo_rtmdet': mmyolo_family('rtmdet/rtmdet_tiny_syncbn_fast_8xb32-300e_coco.py', mmyolo, 400),
    'mmyolo_yolox': mmyolo_family('yolox/yolox_s_fast_8xb8-300e_coco.py', mmyolo, 400),
    'yolov5': mmyolo_family('yolov5/yolov5_s-v61_syncbn_8xb16-300e_coco.py', yolov5, 700),
    'yolov6': mmyolo_family('yolov6/yolov6_n_syncbn_fast_8xb32-300e_coco.py', yolov6, 400),
    'yolov8': mmyolo_family('yolov8/yolov8_n_syncbn_fast_8xb16-500e_coco.py', mmyolo, 500),
}
