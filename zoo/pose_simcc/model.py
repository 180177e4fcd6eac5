# The heatmap model with RTMPose's head.
_base_ = ['../pose_heatmap/model.py']
codec = dict(_delete_=True, type='SimCCLabel', input_size=(48, 64), sigma=(3.0, 3.0), normalize=False)
model = dict(
    head=dict(
        _delete_=True,
        type='RTMCCHead',
        in_channels=16,
        out_channels=4,
        input_size=(48, 64),
        in_featuremap_size=(6, 8),
        final_layer_kernel_size=3,
        gau_cfg=dict(
            hidden_dims=32,
            s=16,
            expansion_factor=2,
            dropout_rate=0.0,
            drop_path=0.0,
            act_fn='SiLU',
            use_rel_bias=False,
            pos_enc=False,
        ),
        loss=dict(type='KLDiscretLoss', use_target_weight=True, beta=10.0, label_softmax=True),
        decoder=dict(type='SimCCLabel', input_size=(48, 64), sigma=(3.0, 3.0), normalize=False),
    ),
    test_cfg=dict(_delete_=True, flip_test=False),
)
