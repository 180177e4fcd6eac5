# mmdeploy's default RKNN values, with the chip and the partition a user fills in.
_base_ = ['./ort_static_192.py']
codebase_config = dict(model_type='rknn')
backend_config = dict(
    type='rknn',
    input_size_list=[[3, 192, 192]],
    common_config=dict(target_platform='rk3588', optimization_level=1),
    quantization_config=dict(do_quantization=True, dataset=None, pre_compile=False, rknn_batch_size=-1),
)
partition_config = dict(
    type='rknn',
    apply_marks=True,
    partition_cfg=[
        dict(
            save_file='model.onnx',
            start=['detector_forward:input'],
            end=['rtmdet_head:output'],
            output_names=[f'pred_maps.{i}' for i in range(6)],
        )
    ],
)
