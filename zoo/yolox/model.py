default_scope = 'mmdet'
model = dict(
    backbone=dict(
        act_cfg=dict(type='Swish'),
        deepen_factor=0.33,
        norm_cfg=dict(eps=0.001, momentum=0.03, type='BN'),
        out_indices=(
            2,
            3,
            4,
        ),
        spp_kernal_sizes=(
            5,
            9,
            13,
        ),
        type='CSPDarknet',
        use_depthwise=False,
        widen_factor=0.125,
    ),
    bbox_head=dict(
        act_cfg=dict(type='Swish'),
        feat_channels=32,
        in_channels=32,
        loss_bbox=dict(eps=1e-16, loss_weight=5.0, mode='square', reduction='sum', type='IoULoss'),
        loss_cls=dict(loss_weight=1.0, reduction='sum', type='CrossEntropyLoss', use_sigmoid=True),
        loss_l1=dict(loss_weight=1.0, reduction='sum', type='L1Loss'),
        loss_obj=dict(loss_weight=1.0, reduction='sum', type='CrossEntropyLoss', use_sigmoid=True),
        norm_cfg=dict(eps=0.001, momentum=0.03, type='BN'),
        num_classes=3,
        stacked_convs=1,
        strides=(
            8,
            16,
            32,
        ),
        type='YOLOXHead',
        use_depthwise=False,
    ),
    data_preprocessor=dict(batch_augments=None, pad_size_divisor=32, type='DetDataPreprocessor'),
    neck=dict(
        act_cfg=dict(type='Swish'),
        in_channels=[
            32,
            64,
            128,
        ],
        norm_cfg=dict(eps=0.001, momentum=0.03, type='BN'),
        num_csp_blocks=1,
        out_channels=32,
        type='YOLOXPAFPN',
        upsample_cfg=dict(mode='nearest', scale_factor=2),
        use_depthwise=False,
    ),
    test_cfg=dict(nms=dict(iou_threshold=0.65, type='nms'), score_thr=0.01),
    train_cfg=dict(assigner=dict(center_radius=2.5, type='SimOTAAssigner')),
    type='YOLOX',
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
            dict(backend_args=None, type='LoadImageFromFile'),
            dict(
                keep_ratio=True,
                scale=(
                    192,
                    192,
                ),
                type='Resize',
            ),
            dict(
                pad_to_square=True,
                pad_val=dict(
                    img=(
                        114.0,
                        114.0,
                        114.0,
                    )
                ),
                type='Pad',
            ),
            dict(type='LoadAnnotations', with_bbox=True),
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
test_evaluator = dict(ann_file='annotations.json', metric='bbox', type='CocoMetric')
test_pipeline = [
    dict(backend_args=None, type='LoadImageFromFile'),
    dict(
        keep_ratio=True,
        scale=(
            192,
            192,
        ),
        type='Resize',
    ),
    dict(
        pad_to_square=True,
        pad_val=dict(
            img=(
                114.0,
                114.0,
                114.0,
            )
        ),
        type='Pad',
    ),
    dict(type='LoadAnnotations', with_bbox=True),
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
val_cfg = dict(type='ValLoop')
val_dataloader = dict(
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
            dict(backend_args=None, type='LoadImageFromFile'),
            dict(
                keep_ratio=True,
                scale=(
                    192,
                    192,
                ),
                type='Resize',
            ),
            dict(
                pad_to_square=True,
                pad_val=dict(
                    img=(
                        114.0,
                        114.0,
                        114.0,
                    )
                ),
                type='Pad',
            ),
            dict(type='LoadAnnotations', with_bbox=True),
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
val_evaluator = dict(ann_file='annotations.json', metric='bbox', type='CocoMetric')
visualizer = dict(
    name='visualizer',
    type='DetLocalVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ],
)
