# A detector of mmyolo's on ONNX Runtime, for images of any size.
_base_ = ['./onnxruntime_dynamic.py']

codebase_config = dict(type='mmyolo', module=['mmyolo.deploy'])
