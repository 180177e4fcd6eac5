default_scope = 'mmyolo'
model = dict(
    backbone=dict(
        act_cfg=dict(inplace=True, type='SiLU'),
        arch='P5',
        deepen_factor=0.1,
        last_stage_out_channels=1024,
        norm_cfg=dict(eps=0.001, momentum=0.03, type='BN'),
        type='YOLOv8CSPDarknet',
        widen_factor=0.0625,
    ),
    bbox_head=dict(
        bbox_coder=dict(type='DistancePointBBoxCoder'),
        head_module=dict(
            act_cfg=dict(inplace=True, type='SiLU'),
            featmap_strides=[
                8,
                16,
                32,
            ],
            in_channels=[
                256,
                512,
                1024,
            ],
            norm_cfg=dict(eps=0.001, momentum=0.03, type='BN'),
            num_classes=3,
            reg_max=16,
            type='YOLOv8HeadModule',
            widen_factor=0.0625,
        ),
        loss_bbox=dict(
            bbox_format='xyxy', iou_mode='ciou', loss_weight=7.5, reduction='sum', return_iou=False, type='IoULoss'
        ),
        loss_cls=dict(loss_weight=0.5, reduction='none', type='mmdet.CrossEntropyLoss', use_sigmoid=True),
        loss_dfl=dict(loss_weight=0.375, reduction='mean', type='mmdet.DistributionFocalLoss'),
        prior_generator=dict(
            offset=0.5,
            strides=[
                8,
                16,
                32,
            ],
            type='mmdet.MlvlPointGenerator',
        ),
        type='YOLOv8Head',
    ),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            0.0,
            0.0,
            0.0,
        ],
        std=[
            255.0,
            255.0,
            255.0,
        ],
        type='YOLOv5DetDataPreprocessor',
    ),
    neck=dict(
        act_cfg=dict(inplace=True, type='SiLU'),
        deepen_factor=0.1,
        in_channels=[
            256,
            512,
            1024,
        ],
        norm_cfg=dict(eps=0.001, momentum=0.03, type='BN'),
        num_csp_blocks=3,
        out_channels=[
            256,
            512,
            1024,
        ],
        type='YOLOv8PAFPN',
        widen_factor=0.0625,
    ),
    test_cfg=dict(
        max_per_img=300, multi_label=True, nms=dict(iou_threshold=0.7, type='nms'), nms_pre=30000, score_thr=0.001
    ),
    train_cfg=dict(
        assigner=dict(
            alpha=0.5, beta=6.0, eps=1e-09, num_classes=3, topk=10, type='BatchTaskAlignedAssigner', use_ciou=True
        )
    ),
    type='YOLODetector',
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
                scale=(
                    192,
                    192,
                ),
                type='YOLOv5KeepRatioResize',
            ),
            dict(
                allow_scale_up=False,
                pad_val=dict(img=114),
                scale=(
                    192,
                    192,
                ),
                type='LetterResize',
            ),
            dict(_scope_='mmdet', type='LoadAnnotations', with_bbox=True),
            dict(
                meta_keys=(
                    'img_id',
                    'img_path',
                    'ori_shape',
                    'img_shape',
                    'scale_factor',
                    'pad_param',
                ),
                type='mmdet.PackDetInputs',
            ),
        ],
        test_mode=True,
        type='YOLOv5CocoDataset',
    ),
    num_workers=0,
    sampler=dict(shuffle=False, type='DefaultSampler'),
)
test_evaluator = dict(ann_file='annotations.json', metric='bbox', type='mmdet.CocoMetric')
test_pipeline = [
    dict(backend_args=None, type='LoadImageFromFile'),
    dict(
        scale=(
            192,
            192,
        ),
        type='YOLOv5KeepRatioResize',
    ),
    dict(
        allow_scale_up=False,
        pad_val=dict(img=114),
        scale=(
            192,
            192,
        ),
        type='LetterResize',
    ),
    dict(_scope_='mmdet', type='LoadAnnotations', with_bbox=True),
    dict(
        meta_keys=(
            'img_id',
            'img_path',
            'ori_shape',
            'img_shape',
            'scale_factor',
            'pad_param',
        ),
        type='mmdet.PackDetInputs',
    ),
]
visualizer = dict(
    name='visualizer',
    type='mmdet.DetLocalVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ],
)
