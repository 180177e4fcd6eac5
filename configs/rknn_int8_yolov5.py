# mmyolo's YOLOv5 on RKNN in int8. Set input_shape to the model's test scale, as [width, height].
_base_ = ['./_base_/rknn.py']

# mmyolo's export stops at the head's raw outputs, so it needs no partition. One map for each of 3 levels.
onnx_config = dict(input_shape=[640, 640], output_names=[f'pred_maps.{index}' for index in range(3)])
codebase_config = dict(type='mmyolo', module=['mmyolo.deploy'])
