default_scope = 'mmdet'
model = dict(
    backbone=dict(
        base_channels=12,
        depth=18,
        dilations=(
            1,
            1,
            1,
        ),
        frozen_stages=-1,
        init_cfg=None,
        norm_cfg=dict(type='BN'),
        norm_eval=False,
        num_stages=3,
        out_indices=(2,),
        strides=(
            1,
            2,
            2,
        ),
        type='ResNet',
    ),
    bbox_head=dict(
        feat_channels=16,
        in_channels=16,
        loss_center_heatmap=dict(loss_weight=1.0, type='GaussianFocalLoss'),
        loss_offset=dict(loss_weight=1.0, type='L1Loss'),
        loss_wh=dict(loss_weight=0.1, type='L1Loss'),
        num_classes=3,
        type='CenterNetHead',
    ),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='DetDataPreprocessor',
    ),
    neck=dict(
        in_channels=48,
        num_deconv_filters=(
            24,
            16,
        ),
        num_deconv_kernels=(
            4,
            4,
        ),
        type='CTResNetNeck',
        use_dcn=False,
    ),
    test_cfg=dict(local_maximum_kernel=3, max_per_img=100, topk=100),
    train_cfg=None,
    type='CenterNet',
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
            dict(backend_args=None, to_float32=True, type='LoadImageFromFile'),
            dict(
                border=None,
                mean=[
                    0,
                    0,
                    0,
                ],
                ratios=None,
                std=[
                    1,
                    1,
                    1,
                ],
                test_mode=True,
                test_pad_add_pix=1,
                test_pad_mode=[
                    'logical_or',
                    31,
                ],
                to_rgb=True,
                type='RandomCenterCropPad',
            ),
            dict(type='LoadAnnotations', with_bbox=True),
            dict(
                meta_keys=(
                    'img_id',
                    'img_path',
                    'ori_shape',
                    'img_shape',
                    'border',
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
test_evaluator = dict(ann_file='annotations.json', metric='bbox', type='CocoMetric')
test_pipeline = [
    dict(backend_args=None, to_float32=True, type='LoadImageFromFile'),
    dict(
        border=None,
        mean=[
            0,
            0,
            0,
        ],
        ratios=None,
        std=[
            1,
            1,
            1,
        ],
        test_mode=True,
        test_pad_add_pix=1,
        test_pad_mode=[
            'logical_or',
            31,
        ],
        to_rgb=True,
        type='RandomCenterCropPad',
    ),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(
        meta_keys=(
            'img_id',
            'img_path',
            'ori_shape',
            'img_shape',
            'border',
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
