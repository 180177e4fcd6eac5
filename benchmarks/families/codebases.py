"""The families that mmdeploy lists for ONNX Runtime or RKNN under mmseg, mmpose and mmpretrain."""

from __future__ import annotations

from typing import Any

from benchmarks.families.cases import Case
from benchmarks.families.stock import Stock

_ALL = ('backbone', 'neck', 'decode_head', 'head')
_CITYSCAPES = 'cityscapes-512x1024'


def _segmentor(config: str, **changes: Any) -> Stock:
    return Stock('mmseg', config, changes, _ALL)


def _on_resnet50(folder: str, name: str = '', schedule: str = '40k') -> Stock:
    return _segmentor(f'{folder}/{name or folder}_r50-d8_4xb2-{schedule}_{_CITYSCAPES}')


def _on_resnet18(name: str) -> Stock:
    return _segmentor(f'{name}/{name}_r18-d8_4xb2-80k_{_CITYSCAPES}')


def _hrnet(widths: tuple[int, ...]) -> dict[str, Any]:
    stages = {
        f'stage{count}': dict(num_modules=1, num_blocks=(1,) * count, num_channels=widths[:count])
        for count in (1, 2, 3, 4)
    }
    return {'backbone.extra': stages}


def _on_vit(config: str, layers: int, stride: int, **changes: Any) -> Stock:
    backbone = dict(img_size=(96, 96), embed_dims=24, num_layers=layers, num_heads=3, out_indices=list(range(layers)))
    test_cfg = dict(crop_size=(96, 96), stride=(stride, stride))
    return _segmentor(config, backbone=backbone, test_cfg=test_cfg, **changes)


def _estimator(config: str, changes: dict[str, Any], narrows: tuple[str, ...] = ()) -> Stock:
    return Stock('mmpose', f'body_2d_keypoint/{config}', changes, narrows)


def _classifier(config: str, changes: dict[str, Any] | None = None, narrows: tuple[str, ...] = ()) -> Stock:
    return Stock('mmpretrain', config, changes or {}, narrows)


_OCR_WIDTHS = (4, 8, 12, 16)
_SEGMENTORS = {
    'ANN': _on_resnet50('ann'),
    'APCNet': _on_resnet50('apcnet'),
    'BiSeNetV1': _segmentor('bisenetv1/bisenetv1_r18-d32_4xb4-160k_cityscapes-1024x1024'),
    'BiSeNetV2': _segmentor('bisenetv2/bisenetv2_fcn_4xb8-160k_cityscapes-1024x1024'),
    'CGNet': _segmentor(f'cgnet/cgnet_fcn_4xb8-60k_{_CITYSCAPES}', backbone=dict(num_blocks=(2, 3), reductions=(2, 4))),
    'DANet': _on_resnet50('danet'),
    'DeepLabV3': _on_resnet18('deeplabv3'),
    'DeepLabV3+': _on_resnet18('deeplabv3plus'),
    'DMNet': _on_resnet50('dmnet'),
    'DNLNet': _on_resnet50('dnlnet', 'dnl'),
    'EMANet': _on_resnet50('emanet', schedule='80k'),
    'EncNet': _on_resnet50('encnet'),
    'ERFNet': _segmentor(
        f'erfnet/erfnet_fcn_4xb4-160k_{_CITYSCAPES}',
        backbone=dict(enc_downsample_channels=(4, 8, 16), enc_stage_non_bottlenecks=(1, 4)),
    ),
    'Fast-SCNN': _segmentor(f'fastscnn/fast_scnn_8xb4-160k_{_CITYSCAPES}'),
    'FastFCN': _segmentor(f'fastfcn/fastfcn_r50-d32_jpu_psp_4xb2-80k_{_CITYSCAPES}'),
    'FCN': _on_resnet18('fcn'),
    'GCNet': _on_resnet50('gcnet'),
    'ICNet': _segmentor('icnet/icnet_r18-d8_4xb2-80k_cityscapes-832x832'),
    'ISANet': _on_resnet50('isanet'),
    'NonLocal Net': _on_resnet50('nonlocal_net', 'nonlocal'),
    'OCRNet': _segmentor(
        f'ocrnet/ocrnet_hr18s_4xb2-40k_{_CITYSCAPES}',
        **_hrnet(_OCR_WIDTHS),
        **{f'decode_head.{stage}.in_channels': _OCR_WIDTHS for stage in (0, 1)},
    ),
    'PointRend': _segmentor(
        f'point_rend/pointrend_r50_4xb2-80k_{_CITYSCAPES}', test_cfg=dict(subdivision_num_points=2048)
    ),
    'PSPNet': _on_resnet18('pspnet'),
    'SegFormer': _segmentor(
        'segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512', backbone=dict(num_layers=[1, 1, 1, 1])
    ),
    'Segmenter': _on_vit('segmenter/segmenter_vit-t_mask_8xb1-160k_ade20k-512x512', 1, 90),
    'Semantic FPN': _segmentor(f'sem_fpn/fpn_r50_4xb2-80k_{_CITYSCAPES}'),
    'SETR': _on_vit('setr/setr_vit-l_naive_8xb2-160k_ade20k-512x512', 4, 64, decode_head=dict(in_channels=24)),
    'STDC': _segmentor(f'stdc/stdc1_4xb12-80k_{_CITYSCAPES}'),
    'UNet': _segmentor(f'unet/unet-s5-d16_fcn_4xb4-160k_{_CITYSCAPES}'),
    'UPerNet': _segmentor(f'upernet/upernet_r18_4xb2-40k_{_CITYSCAPES}'),
}
# mmdeploy's manual says that these need a static config.
_STATIC = ('ANN', 'Fast-SCNN', 'ICNet', 'ISANet', 'PointRend', 'PSPNet', 'SegFormer', 'Segmenter', 'UPerNet')
_SEGMENTORS_ON_RKNN = (
    *('APCNet', 'BiSeNetV1', 'CGNet', 'ERFNet', 'Fast-SCNN', 'FCN', 'ISANet'),
    *('OCRNet', 'PSPNet', 'Semantic FPN', 'STDC', 'UNet', 'UPerNet'),
)

_HEATMAPS = 'topdown_heatmap/coco/td-hm'
_LITE_STAGES = dict(num_modules=(1, 1, 1), num_blocks=(1, 1, 1))
# For each family, the part of its deploy config's name that tells it from the others, and its model.
_ESTIMATORS = {
    'Hourglass': (
        'onnxruntime_static',
        _estimator(
            f'{_HEATMAPS}_hourglass52_8xb32-210e_coco-256x256',
            dict(
                backbone=dict(
                    downsample_times=2, stage_channels=(256, 16, 16), stage_blocks=(1, 1, 1), feat_channel=16
                ),
                head=dict(in_channels=16),
            ),
        ),
    ),
    'HRNet': (
        'onnxruntime_static',
        _estimator(
            f'{_HEATMAPS}_hrnet-w32_8xb64-210e_coco-256x192', {**_hrnet((8, 12, 16, 20)), 'head.in_channels': 8}
        ),
    ),
    'LiteHRNet': (
        'onnxruntime_static',
        _estimator(f'{_HEATMAPS}_litehrnet-18_8xb64-210e_coco-256x192', {'backbone.extra.stages_spec': _LITE_STAGES}),
    ),
    'MSPN': (
        'onnxruntime_static',
        _estimator(
            f'{_HEATMAPS}_mspn50_8xb32-210e_coco-256x192',
            dict(backbone=dict(unit_channels=16, num_blocks=[1, 1, 1, 1]), head=dict(unit_channels=16)),
        ),
    ),
    'RTMO': (
        'rtmo_onnxruntime_dynamic',
        _estimator(
            'rtmo/coco/rtmo-s_8xb32-600e_coco-640x640',
            {
                'backbone.widen_factor': 0.0625,
                'head.head_module_cfg': dict(channels_per_group=4),
                'test_cfg.input_size': (128, 128),
            },
            ('neck', 'head'),
        ),
    ),
    'RTMPose': (
        'simcc_onnxruntime_dynamic',
        _estimator(
            'rtmpose/body8/rtmpose-t_8xb1024-700e_body8-halpe26-256x192',
            {'backbone.widen_factor': 0.125, 'head.in_channels': 128},
        ),
    ),
    'SimCC': (
        'simcc_onnxruntime_dynamic',
        _estimator('simcc/coco/simcc_mobilenetv2_wo-deconv-8xb64-210e_coco-256x192', {'backbone.widen_factor': 0.25}),
    ),
    'YOLOX-Pose': (
        'yolox-pose_onnxruntime_dynamic',
        _estimator(
            'yoloxpose/coco/yoloxpose_s_8xb32-300e_coco-640', {'backbone.widen_factor': 0.0625}, ('neck', 'head')
        ),
    ),
}

_CLASSIFIERS = {
    'Conformer': _classifier(
        'conformer/conformer-tiny-p16_8xb128_in1k',
        {
            'backbone.arch': dict(_delete_=True, embed_dims=24, channel_ratio=1, num_heads=2, depths=6),
            'head.in_channels': [256, 24],
        },
    ),
    'EfficientFormer': _classifier(
        'efficientformer/efficientformer-l1_8xb128_in1k',
        {
            'backbone.arch': dict(
                _delete_=True,
                layers=[1, 1, 1, 2],
                embed_dims=[8, 16, 24, 32],
                downsamples=[False, True, True, True],
                vit_num=1,
            ),
            'head.in_channels': 32,
        },
    )._replace(crop=224),
    'EfficientNet': _classifier('efficientnet/efficientnet-b0_8xb32_in1k'),
    'MobileNetV2': _classifier('mobilenet_v2/mobilenet-v2_8xb32_in1k', {'backbone.widen_factor': 0.25}),
    'MobileNetV3': _classifier('mobilenet_v3/mobilenet-v3-small_8xb128_in1k'),
    'MobileOne': _classifier(
        'mobileone/mobileone-s0_8xb32_in1k',
        {
            'backbone.arch': dict(
                _delete_=True,
                num_blocks=[1, 1, 2, 1],
                width_factor=[0.25] * 4,
                num_conv_branches=[2] * 4,
                num_se_blocks=[0] * 4,
            ),
            'head.in_channels': 128,
        },
    ),
    'ResNet': _classifier('resnet/resnet18_8xb32_in1k', narrows=_ALL),
    'ResNeXt': _classifier(
        'resnext/resnext50-32x4d_8xb32_in1k',
        dict(backbone=dict(stem_channels=8, base_channels=8, groups=4, width_per_group=4)),
        _ALL,
    ),
    'SE-ResNet': _classifier('seresnet/seresnet50_8xb32_in1k', narrows=_ALL),
    'ShuffleNetV1': _classifier(
        'shufflenet_v1/shufflenet-v1-1x_16xb64_in1k', {'backbone.widen_factor': 0.5, 'head.in_channels': 480}
    ),
    'ShuffleNetV2': _classifier('shufflenet_v2/shufflenet-v2-1x_16xb64_in1k', {'backbone.widen_factor': 0.5}),
    'Swin Transformer': _classifier(
        'swin_transformer/swin-tiny_16xb64_in1k',
        {
            'backbone.arch': dict(_delete_=True, embed_dims=16, depths=[2, 2], num_heads=[2, 4]),
            'backbone.img_size': 56,
            'backbone.out_indices': (1,),
            'head.in_channels': 32,
        },
    )._replace(crop=56),
    'Vision Transformer': _classifier(
        'vision_transformer/vit-base-p16_64xb64_in1k',
        {
            'backbone.arch': dict(_delete_=True, embed_dims=24, num_layers=2, num_heads=3, feedforward_channels=48),
            'backbone.img_size': 64,
            'head': dict(in_channels=24, hidden_dim=48),
        },
    ),
}
_CLASSIFIERS_ON_RKNN = ('MobileNetV2', 'ResNet', 'ResNeXt', 'SE-ResNet', 'ShuffleNetV1', 'ShuffleNetV2')


def _case(family: str, stock: Stock, config: str, size: tuple[int, int] | None = None) -> Case:
    name = family.lower().replace('+', '_plus').replace('-', '_').replace(' ', '_')
    stock = stock._replace(is_trained=family in _SEGMENTORS_ON_RKNN + _CLASSIFIERS_ON_RKNN)
    return Case(family, name, f'mmdeploy:{stock.package}/{config}.py', size, stock)


def _segmentor_case(family: str, stock: Stock) -> Case:
    if family in _STATIC:
        return _case(family, stock, 'segmentation_onnxruntime_static-512x512', (96, 96))
    return _case(family, stock, 'segmentation_onnxruntime_dynamic')


_ON_RKNN = [
    _case(one, _SEGMENTORS[one], 'segmentation_rknn-fp16_static-320x320', (96, 96)) for one in _SEGMENTORS_ON_RKNN
]
SEGMENTATION = [
    *(_segmentor_case(family, stock) for family, stock in _SEGMENTORS.items()),
    *(case._replace(one_proportion=True) for case in _ON_RKNN),
    *_ON_RKNN,
]
POSE = [_case(family, stock, f'pose-detection_{kind}') for family, (kind, stock) in _ESTIMATORS.items()]
CLASSIFICATION = [
    *(_case(family, stock, 'classification_onnxruntime_dynamic') for family, stock in _CLASSIFIERS.items()),
    *(
        _case(one, _CLASSIFIERS[one], 'classification_rknn-fp16_static-224x224', (64, 64))
        for one in _CLASSIFIERS_ON_RKNN
    ),
]
