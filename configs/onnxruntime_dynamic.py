# A detector on ONNX Runtime, for images of any size.
_base_ = ['./_base_/onnx.py']

onnx_config = dict(
    dynamic_axes=dict(
        input={0: 'batch', 2: 'height', 3: 'width'},
        dets={0: 'batch', 1: 'num_dets'},
        labels={0: 'batch', 1: 'num_dets'},
    )
)
backend_config = dict(type='onnxruntime')
