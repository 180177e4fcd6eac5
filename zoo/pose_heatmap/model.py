# Finds four points of a shape in its box: the top, the two lower corners and the centre.
default_scope = 'mmpose'
codec = dict(type='MSRAHeatmap', input_size=(48, 64), heatmap_size=(12, 16), sigma=1.5)
model = dict(
    type='TopdownPoseEstimator',
    data_preprocessor=dict(type='PoseDataPreprocessor', mean=[120, 115, 110], std=[60, 58, 56], bgr_to_rgb=True),
    backbone=dict(
        type='ResNet',
        depth=18,
        stem_channels=8,
        base_channels=8,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(1,),
    ),
    head=dict(
        type='HeatmapHead',
        in_channels=16,
        out_channels=4,
        deconv_out_channels=(16,),
        deconv_kernel_sizes=(4,),
        decoder=codec,
    ),
    test_cfg=dict(flip_test=False, flip_mode='heatmap', shift_heatmap=True),
)
metainfo = dict(
    dataset_name='shapes',
    keypoint_info={
        0: dict(name='top', id=0, swap=''),
        1: dict(name='left', id=1, swap='right'),
        2: dict(name='right', id=2, swap='left'),
        3: dict(name='centre', id=3, swap=''),
    },
    skeleton_info={},
    joint_weights=[1, 1, 1, 1],
    sigmas=[0.05, 0.05, 0.05, 0.05],
)
test_dataloader = dict(
    dataset=dict(
        type='CocoDataset',
        metainfo=metainfo,
        ann_file='zoo/keypoints.json',
        data_prefix=dict(img='zoo/images'),
        test_mode=True,
        pipeline=[
            dict(type='LoadImage'),
            dict(type='GetBBoxCenterScale'),
            dict(type='TopdownAffine', input_size=(48, 64)),
            dict(type='PackPoseInputs'),
        ],
    )
)
test_evaluator = dict(type='CocoMetric', ann_file='zoo/keypoints.json')
