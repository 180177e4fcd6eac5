onnx_config = dict(
    type='onnx',
    save_file='end2end.onnx',
    opset_version=11,
    optimize=True,
    export_params=True,
    keep_initializers_as_inputs=False,
    input_shape=None,
    input_names=['input'],
    output_names=['output'],
)
backend_config = dict(type='onnxruntime')
