# A detector on ONNX Runtime, for one input size. Set input_shape to the model's test scale, as [width, height].
_base_ = ['./_base_/onnx.py']

onnx_config = dict(input_shape=[640, 640])
backend_config = dict(type='onnxruntime')
