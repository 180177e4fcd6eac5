# A detector on ONNX Runtime in half precision. The conversion needs onnxconverter-common 1.14.
_base_ = ['./onnxruntime_dynamic.py']

backend_config = dict(precision='fp16', common_config=dict(keep_io_types=False))
