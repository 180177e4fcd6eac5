default_scope = 'mmdet'
model = dict(
    backbone=dict(
        base_channels=8,
        depth=18,
        frozen_stages=-1,
        init_cfg=None,
        norm_cfg=dict(requires_grad=True, type='BN'),
        norm_eval=False,
        num_stages=4,
        out_indices=(
            0,
            1,
            2,
            3,
        ),
        style='pytorch',
        type='ResNet',
    ),
    bbox_head=dict(
        center_sampling=True,
        centerness_on_reg=True,
        conv_bias=True,
        dcn_on_last_conv=False,
        feat_channels=16,
        in_channels=16,
        loss_bbox=dict(loss_weight=1.0, type='GIoULoss'),
        loss_centerness=dict(loss_weight=1.0, type='CrossEntropyLoss', use_sigmoid=True),
        loss_cls=dict(alpha=0.25, gamma=2.0, loss_weight=1.0, type='FocalLoss', use_sigmoid=True),
        norm_cfg=dict(num_groups=2, type='GN'),
        norm_on_bbox=True,
        num_classes=3,
        num_params=169,
        stacked_convs=1,
        strides=[
            8,
            16,
            32,
            64,
            128,
        ],
        type='CondInstBboxHead',
    ),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        pad_mask=True,
        pad_size_divisor=32,
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='DetDataPreprocessor',
    ),
    mask_head=dict(
        feat_channels=8,
        loss_mask=dict(activate=True, eps=5e-06, loss_weight=1.0, type='DiceLoss', use_sigmoid=True),
        mask_feature_head=dict(
            end_level=2,
            feat_channels=16,
            in_channels=16,
            mask_stride=8,
            norm_cfg=dict(requires_grad=True, type='BN'),
            num_stacked_convs=1,
            out_channels=8,
            start_level=0,
        ),
        mask_out_stride=4,
        max_masks_to_train=16,
        num_layers=3,
        size_of_interest=8,
        type='CondInstMaskHead',
    ),
    neck=dict(
        add_extra_convs='on_output',
        in_channels=[
            8,
            16,
            32,
            64,
        ],
        num_outs=5,
        out_channels=16,
        relu_before_extra_convs=True,
        start_level=1,
        type='FPN',
    ),
    test_cfg=dict(
        mask_thr=0.5,
        max_per_img=100,
        min_bbox_size=0,
        nms=dict(iou_threshold=0.6, type='nms'),
        nms_pre=1000,
        score_thr=0.05,
    ),
    type='CondInst',
)
test_cfg = dict(type='TestLoop')
test_dataloader = dict(
    batch_size=1,
    dataset=dict(
        ann_file='annotations.json',
        data_prefix=dict(img='images/'),
        metainfo=dict(
            classes=(
                'box',
                'disc',
                'wedge',
            )
        ),
        pipeline=[
            dict(backend_args=None, imdecode_backend='pillow', type='LoadImageFromFile'),
            dict(
                backend='pillow',
                keep_ratio=True,
                scale=(
                    224,
                    160,
                ),
                type='Resize',
            ),
            dict(poly2mask=False, type='LoadAnnotations', with_bbox=True, with_mask=True),
            dict(
                meta_keys=(
                    'img_id',
                    'img_path',
                    'ori_shape',
                    'img_shape',
                    'scale_factor',
                ),
                type='PackDetInputs',
            ),
        ],
        test_mode=True,
        type='CocoDataset',
    ),
    num_workers=0,
    sampler=dict(shuffle=False, type='DefaultSampler'),
)
test_evaluator = dict(
    ann_file='annotations.json',
    metric=[
        'bbox',
        'segm',
    ],
    type='CocoMetric',
)
test_pipeline = [
    dict(backend_args=None, imdecode_backend='pillow', type='LoadImageFromFile'),
    dict(
        backend='pillow',
        keep_ratio=True,
        scale=(
            224,
            160,
        ),
        type='Resize',
    ),
    dict(poly2mask=False, type='LoadAnnotations', with_bbox=True, with_mask=True),
    dict(
        meta_keys=(
            'img_id',
            'img_path',
            'ori_shape',
            'img_shape',
            'scale_factor',
        ),
        type='PackDetInputs',
    ),
]
visualizer = dict(
    name='visualizer',
    type='DetLocalVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ],
)
