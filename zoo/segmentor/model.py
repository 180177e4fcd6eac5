# An FCN for the zoo's scenes. Label 0 is the background.
default_scope = 'mmseg'
data_preprocessor = dict(type='SegDataPreProcessor', mean=[120, 115, 110], std=[60, 58, 56], bgr_to_rgb=True)
model = dict(
    type='EncoderDecoder',
    data_preprocessor=data_preprocessor,
    backbone=dict(
        type='ResNet',
        depth=18,
        stem_channels=8,
        base_channels=8,
        num_stages=2,
        strides=(1, 1),
        dilations=(1, 2),
        out_indices=(1,),
    ),
    decode_head=dict(type='FCNHead', in_channels=16, channels=16, num_classes=4, norm_cfg=dict(type='BN')),
    test_cfg=dict(mode='whole'),
)
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(256, 120), keep_ratio=True),
    dict(type='LoadAnnotations'),
    dict(type='PackSegInputs'),
]
test_dataloader = dict(
    dataset=dict(
        type='BaseSegDataset',
        metainfo=dict(classes=('background', 'box', 'disc', 'wedge')),
        data_prefix=dict(img_path='zoo/images', seg_map_path='zoo/label_maps'),
        pipeline=test_pipeline,
    )
)
test_evaluator = dict(type='IoUMetric', iou_metrics=['mIoU'])
