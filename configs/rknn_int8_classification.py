# An mmpretrain classifier with a crop of 224x224 in int8. Give --quant-image-dir.
_base_ = ['./onnxruntime_classification.py']

onnx_config = dict(input_shape=[224, 224])
backend_config = dict(
    type='rknn',
    input_size_list=[[3, 224, 224]],
    common_config=dict(target_platform='rk3588', optimization_level=1),
    quantization_config=dict(do_quantization=True, dataset=None),
)
