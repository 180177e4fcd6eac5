# The NPU runs the network up to the head's raw outputs. Decoding and NMS stay on the host.
_base_ = ['./onnx.py']

codebase_config = dict(model_type='rknn')
backend_config = dict(
    type='rknn',
    common_config=dict(target_platform='rk3588', optimization_level=1),
    quantization_config=dict(do_quantization=True, dataset=None),
)
